"""`evaluate` on SA-V, whose objects may overlap."""

import shutil
import types

import numpy as np
import pytest
from PIL import Image

from data_pipelines.datasets import open_dataset
from data_pipelines.storage.atomic import write_file_atomically
from tests.evaluation.benchmark_trees import write_sav_masks
from tests.evaluation.commands import VIDEOS, make_command, make_weights, read_json
from tests.helpers.fake_datasets import write_frames
from vos_jax import Tracker
from vos_jax.cli import main
from vos_jax.evaluation.ensemble import EnsembleResult
from vos_jax.evaluation.tracking import validate_weights

MASKS = {1: VIDEOS["a"] > 0, 2: VIDEOS["a"] == 3}  # a whole, and one of its parts


@pytest.fixture
def run_evaluate(workspace, tmp_path):
    """Evaluates an SA-V tree in `tmp_path`; returns the masks by "<object>/<frame>"."""
    write_file_atomically(tmp_path / "sav_val.txt", b"a")
    write_frames(tmp_path / "JPEGImages_24fps/a", VIDEOS["a"])
    write_sav_masks(tmp_path / "Annotations_6fps/a", MASKS, step=2)

    def run_command(*flags):
        command = make_command(workspace, tmp_path / "run", *flags, dataset="sav", root=tmp_path)
        assert main(command) == 0
        paths = (tmp_path / "run/masks/a").glob("0*/*.png")
        return {f"{x.parent.name}/{x.stem}": np.asarray(Image.open(x)) > 0 for x in paths}

    return run_command


def test_each_object_has_the_trackers_mask_on_the_annotated_frames(run_evaluate, tmp_path):
    dataset, tracker, expected = open_dataset("sav", tmp_path, "val"), Tracker(make_weights()), {}
    for index in range(7):
        tracker.step(dataset[0].frame(index), None if index else {i: MASKS[i][0] for i in MASKS})
        if index % 2 == 0:
            expected |= {f"{i - 1:03d}/{index:05d}": x for i, x in tracker.get_masks().items()}
    np.testing.assert_equal(run_evaluate(), expected)
    np.testing.assert_equal(
        [expected[f"00{i - 1}/00000"] for i in MASKS], [MASKS[1][0], MASKS[2][0]]
    )
    scores = read_json(tmp_path / "run/run.json")["scores"]
    assert validate_weights(make_weights(), dataset) == scores


def test_flip_keeps_input_masks_and_a_late_object_is_empty_at_first(run_evaluate, tmp_path):
    (tmp_path / "Annotations_6fps/a/001/00000.png").unlink()
    masks = run_evaluate("--config.flip=true")
    assert not masks["001/00000"].any()
    np.testing.assert_equal([masks["000/00000"], masks["001/00002"]], [MASKS[1][0], MASKS[2][2]])


def test_ensemble_gives_a_pixel_to_its_best_object_and_to_every_probable_one():
    views = [
        types.SimpleNamespace(restore_probabilities=lambda *_, x=x: np.float32(x)[:, None])
        for x in (  # [1 + object, pixel]
            [[0.0, 0.3, 0.1, 0.4], [0.9, 0.4, 0.9, 0.6], [0.8, 0.3, 0.6, 0.0]],
            [[0.0, 0.3, 0.1, 0.9], [0.9, 0.4, 0.9, 0.1], [0.6, 0.3, 0.2, 0.0]],
        )
    ]
    results = 2 * [types.SimpleNamespace(ids=np.array([0, 4, 7]))]
    masks = EnsembleResult(views, results, (1, 4), None).get_masks()
    np.testing.assert_equal(masks, {4: [[1, 1, 1, 0]], 7: [[1, 0, 0, 0]]})


def test_overwrite_removes_a_stale_object_and_keeps_other_files(run_evaluate, tmp_path):
    run_evaluate()
    write_file_atomically(tmp_path / "run/masks/a/overlays/00000.png", b"mine")
    shutil.move(tmp_path / "Annotations_6fps/a/001", tmp_path / "Annotations_6fps/a/005")
    run_evaluate("--overwrite")
    names = sorted(path.name for path in (tmp_path / "run/masks/a").iterdir())
    assert names == ["000", "005", "overlays"]
