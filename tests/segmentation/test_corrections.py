"""A run with changed inputs recomputes only from the first frame that they affect."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from data_pipelines.storage.atomic import write_file_atomically
from tests.helpers.media import encode_image, save_video
from tests.segmentation.helpers import (
    FRAMES,
    LEFT,
    RIGHT,
    list_names,
    read_tree,
    write_json,
    write_mask,
    write_object_masks,
)
from vos_jax.segmentation import state_cache

STATES = Path("out/.segment-states")
OPTIONS = ("--prompts", "p.json", "--soft", "--per-object")
CLICK = {"frame": 5, "exclude": [9, 9]}


def write_prompts(**fields):
    write_json("p.json", {"objects": [{"id": 7} | fields]})


@pytest.fixture
def count_steps(run_segment, tracker_inputs, monkeypatch):
    """Returns the steps of a run with a state every 2 frames, which must equal a first run."""
    monkeypatch.setattr(state_cache, "MIN_INTERVAL", 2)
    write_mask("given/00000.png", LEFT)
    write_prompts()

    def run_and_compare(*options, **paths):
        paths = {"mask": "given"} | paths
        shutil.rmtree("reference", ignore_errors=True)
        assert run_segment(*options, **paths, output="reference") == 0
        tracker_inputs.clear()
        assert run_segment(*options, **paths) == 0
        assert read_tree("out") == read_tree("reference")
        return len(tracker_inputs)

    return run_and_compare


def paint_late_object():
    image = (RIGHT > 0)[..., None] * np.uint8([250, 120, 10])
    write_file_atomically("given/00004.png", encode_image(image))


@pytest.mark.parametrize(
    ("change_files", "step_count"),
    [
        (lambda: write_mask("given/00004.png", LEFT[::-1]), 2),
        (lambda: write_mask("given/00003.png", LEFT[::-1]), 4),
        (paint_late_object, 2),
        (lambda: write_prompts(name="dog", prompts=[CLICK]), 2),
        (lambda: write_prompts(absent=[[3, 4]]), 4),
        (lambda: write_prompts(remove=4), 2),
        (lambda: write_mask("given/00000.png", LEFT[::-1]), 6),
        (lambda: write_file_atomically("frames/00001.png", encode_image(FRAMES[5])), 6),
        (lambda: Path("out/soft/7/00003.png").unlink(), 4),
    ],
    ids=["mask", "mask 3", "object", "click", "absence", "removal", "mask 0", "frame", "deleted"],
)
def test_rerun_resumes_before_the_change(run_segment, count_steps, change_files, step_count):
    assert run_segment(*OPTIONS, mask="given") == 0
    change_files()
    assert count_steps(*OPTIONS) == step_count


def test_withdrawn_option_and_overwrite(count_steps):
    save_video(Path("v.mp4"), FRAMES)
    write_mask("late.png", RIGHT)
    options = ("--mask", "late.png", "--mask-frame", "5", "--no-overlay")
    assert count_steps(*options, video="v.mp4") == 6
    assert count_steps("--no-overlay", video="v.mp4") == 2
    assert count_steps("--no-overlay", video="v.mp4") == 0
    assert count_steps("--no-overlay", "--overwrite", video="v.mp4") == 6


def test_backward_pass_and_overlaps_are_reused(run_segment, count_steps):
    write_object_masks("parts", {"1/00001": LEFT, "2/00002": LEFT * (LEFT[::-1] > 0)})
    assert run_segment("--backward", "--soft", mask="parts") == 0
    assert Path("out/overlaps/1/00002.png").exists()
    write_object_masks("parts", {"1/00005": RIGHT})
    assert count_steps("--backward", "--soft", mask="parts") == 2
    write_object_masks("parts", {"2/00002": RIGHT})
    assert count_steps("--backward", "--soft", mask="parts") == 3 + 6


def test_interrupted_runs_are_reused_and_lose_nothing(count_steps, interrupt_run):
    interrupt_run("00005.png", mask="given")
    masks = read_tree("out/masks")
    write_mask("given/00004.png", LEFT[::-1])
    interrupt_run("masks/00001.png", mask="given")
    assert read_tree("out/masks") == masks
    assert count_steps() == 2


def test_damaged_state_falls_back_to_an_earlier_one(run_segment, count_steps):
    assert run_segment(mask="given") == 0
    max(STATES.iterdir()).write_bytes(b"?")
    write_mask("given/00005.png", LEFT)
    assert count_steps() == 4


def test_states_are_limited_in_count_and_in_bytes(run_segment, monkeypatch):
    monkeypatch.setattr(state_cache, "MIN_INTERVAL", 1)
    assert run_segment("--no-overlay") == 0
    sizes = [file.stat().st_size for file in STATES.iterdir()]
    assert len(sizes) == 5
    monkeypatch.setattr(state_cache, "MAX_STATE_COUNT", 2)
    assert run_segment("--no-overlay", "--overwrite") == 0
    assert [name[:6] for name in list_names(STATES)] == ["000003"]
    monkeypatch.setattr(state_cache, "MAX_STATE_COUNT", 6)
    monkeypatch.setattr(state_cache, "MAX_BYTES", sum(sizes) // 2)
    assert run_segment("--no-overlay", "--overwrite") == 0
    assert 0 < sum(file.stat().st_size for file in STATES.iterdir()) <= sum(sizes) // 2
