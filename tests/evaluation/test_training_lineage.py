"""Training data of the runs that a run started from."""

import json

import pytest

from data_pipelines.datasets import open_dataset
from tests.evaluation.commands import VIDEOS
from tests.helpers.fake_datasets import write_davis
from vos_jax.evaluation.training_overlap import find_training_overlap
from vos_jax.weights.workdir_format import RECORD, WORKDIR_FORMAT


@pytest.mark.parametrize("suffix", ["", "best.safetensors", "checkpoints/3"])
def test_overlap_includes_the_initial_weights(tmp_path, suffix):
    dataset = open_dataset("davis17", write_davis(tmp_path / "davis", VIDEOS), "val")
    (tmp_path / "first/checkpoints/3").mkdir(parents=True)
    start = {"start_from": str(tmp_path / "first" / suffix)}
    source = {"dataset": "davis17", "root": dataset.root, "split": "val", "sequences": ["a"]}
    # This run also names itself in `start_from`, which must not loop.
    settings = start | {f"sources.davis.{name}": value for name, value in source.items()}
    record = WORKDIR_FORMAT.add_version({"settings": settings, "initial_model": {}})
    (tmp_path / "first" / RECORD).write_text(json.dumps(record))
    assert find_training_overlap(dataset, start)["trained_on"] == ["a"]
