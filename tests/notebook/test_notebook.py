"""`vos_jax.notebook`. `.ci/notebooks` executes the notebooks themselves."""

from html.parser import HTMLParser

import numpy as np
import pytest

from data_pipelines.datasets import open_dataset
from vos_jax import InputError, Prompt, Tracker, notebook, read_mask


def test_run_raises_if_the_command_fails(tmp_path, capsys):
    with pytest.raises(RuntimeError, match="convert exited with code 1"):
        notebook.run("convert", tmp_path / "take (1).pth", tmp_path / "out.safetensors")
    assert "take (1).pth" in capsys.readouterr().err


def test_draw_frame_draws_prompts_in_pixel_coordinates():
    frame = np.zeros((48, 64, 3), np.uint8)
    prompts = {1: Prompt(box=(4, 8, 30, 20), exclude=[(5, 9)]), 7: Prompt(points=[(50, 40)])}
    prompts[8] = Prompt(exclude=[(2, 3)])
    (axes,) = notebook.draw_frame(frame, prompts=prompts).axes
    assert (axes.get_xlim(), axes.get_ylim()) == ((0, 64), (48, 0))
    assert axes.patches[0].get_bbox().extents.tolist() == [4, 8, 30, 20]
    assert [line.get_xydata().tolist() for line in axes.lines] == [[[5, 9]], [[50, 40]], [[2, 3]]]
    with pytest.raises(InputError, match="the mask is 48x64"):
        notebook.draw_frame(frame, np.zeros((64, 48), np.uint8))


def test_report_is_escaped_into_one_iframe(tmp_path):
    page = '<p class="note">J&amp;F ± 1</p></iframe>'
    (tmp_path / "report.html").write_text(page, encoding="utf-8")
    parser, tags = HTMLParser(), []
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)["srcdoc"]))
    parser.feed(notebook.Report(tmp_path / "report.html")._repr_html_())
    assert tags == [("iframe", page)]


def test_sample_dataset_has_disjoint_splits_and_is_written_atomically(tmp_path, monkeypatch):
    first_mask = read_mask(notebook.DEMO_MASK).ids

    class ConstantTracker:
        def step(self, frame, mask):
            return first_mask

    root = tmp_path / "sample"
    with pytest.raises(InputError, match="no such weights"):
        notebook.sample_dataset(root, tmp_path / "missing")
    assert not any(tmp_path.iterdir())
    monkeypatch.setattr(Tracker, "load", lambda weights: ConstantTracker())
    notebook.sample_dataset(root)
    (train,), (val,) = (open_dataset("folders", root, split) for split in ("train", "val"))
    assert int(train.frame_names[-1]) + 4 < int(val.frame_names[0])
    assert len(val.annotated) == len(val)
    assert np.array_equal(train.frame(1), notebook.read_frames(notebook.DEMO_VIDEO, 2, every=2)[1])
    monkeypatch.delattr(Tracker, "load")
    assert notebook.sample_dataset(root) == root  # an existing root needs no tracker
