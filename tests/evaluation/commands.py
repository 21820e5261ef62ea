"""The data, weights and commands that the tests of `evaluate` share."""

import json

import numpy as np

from tests.helpers.fake_datasets import make_box_labels, read_results
from tests.helpers.tiny import make_tiny_weights

VIDEOS = {
    name: make_box_labels(frame_count, {1: 0, 3: 0})
    for name, frame_count in zip("abcd", (7, 6, 5, 4), strict=True)
}


def make_weights():
    return make_tiny_weights("paper", {"bank.budget": 120})


def make_command(workspace, output, *flags, dataset="davis17", root=None, split="val"):
    data_flags = [
        f"--dataset={dataset}",
        f"--root={root or workspace / 'davis'}",
        f"--split={split}",
    ]
    weights_flag = f"--weights={workspace}/tiny.safetensors"
    return ["evaluate", *data_flags, weights_flag, f"--output={output}", *flags]


def read_json(path):
    return json.loads(path.read_text())


def read_files(directory):
    """Returns the content of every file under `directory`, by relative path."""
    files = filter(lambda path: path.is_file(), directory.rglob("*"))
    return {str(file.relative_to(directory)): file.read_bytes() for file in files}


def assert_same_masks(run, other):
    np.testing.assert_equal(read_results(run / "masks"), read_results(other / "masks"))


def assert_same_run(run, other):
    assert_same_masks(run, other)
    digests, other_digests = (read_json(x / "run.json")["masks_sha256"] for x in (run, other))
    assert digests == other_digests
    assert read_json(run / "scores.json") == read_json(other / "scores.json")
