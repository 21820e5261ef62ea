import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tensorflow_datasets as tfds
from array_record.python.array_record_data_source import ArrayRecordDataSource
from etils.epath import backend
from fsspec.implementations.memory import MemoryFileSystem
from tensorflow_datasets.core import shuffle

from data_pipelines.datasets import builders, open_dataset
from data_pipelines.datasets.prepared import describe_sequence
from data_pipelines.errors import InputError
from tests.helpers.fake_datasets import make_box_labels, write_davis, write_youtube_vos
from vos_jax.cli import main

VIDEOS = {"b": make_box_labels(7, {1: 0, 3: 2}), "a": make_box_labels(12, {1: 0, 255: 0})}


def run_prepare(name, root, output, *more):
    return main(["prepare", f"--dataset={name}", f"--root={root}", f"--output={output}", *more])


def assert_same_dataset(raw, packed):
    assert list(map(describe_sequence, raw)) == list(map(describe_sequence, packed))
    assert (packed.rules, packed.missing_files()) == (raw.rules, [])
    for expected, actual in zip(raw, pickle.loads(pickle.dumps(packed)), strict=True):
        for index in range(len(expected)):
            np.testing.assert_array_equal(expected.frame(index), actual.frame(index))
        for index in expected.annotated:
            np.testing.assert_array_equal(expected.mask(index).ids, actual.mask(index).ids)
            np.testing.assert_array_equal(expected.mask(index).void, actual.mask(index).void)


def test_davis_reads_and_scores_the_same_when_prepared(tmp_path):
    raw, packed = write_davis(tmp_path / "raw", VIDEOS), tmp_path / "packed"
    write_davis(raw, {"c": VIDEOS["b"]}, "test-dev", only=[0])
    assert run_prepare("davis17", raw, packed) == 0
    for split in ("val", "test-dev"):
        assert_same_dataset(
            open_dataset("davis17", raw, split), open_dataset("davis17", packed, split)
        )
    shifted = {name: np.roll(ids * (ids == 1), 2, axis=2) for name, ids in VIDEOS.items()}
    results = write_davis(tmp_path / "results", shifted) / "Annotations/480p"
    for root in (raw, packed):
        paths = [f"--root={root}", f"--results={results}", f"--output={root}/scores"]
        assert main(["score", "--dataset=davis17", "--split=val", *paths]) == 0
    assert (raw / "scores/scores.json").read_text() == (packed / "scores/scores.json").read_text()
    assert "tensorflow" not in sys.modules


def test_youtube_vos_reads_the_same_when_prepared(tmp_path):
    videos = dict.fromkeys("xyz", VIDEOS["b"])
    for split in ("train", "valid"):
        write_youtube_vos(tmp_path / "raw", split, videos, {("x", 3): "okapi"})
    assert run_prepare("ytvos19", tmp_path / "raw", tmp_path / "packed") == 0
    for split in ("train", "valid", "holdout", "train-rest-1"):
        assert_same_dataset(
            *(open_dataset("ytvos19", tmp_path / at, split) for at in ("raw", "packed"))
        )


def test_a_prepared_hold_out_opens_without_train(tmp_path):
    raw = write_youtube_vos(tmp_path / "raw", "train", dict.fromkeys("xyz", VIDEOS["b"]))
    assert run_prepare("ytvos19", raw, tmp_path, "--split", "holdout") == 0
    assert_same_dataset(*(open_dataset("ytvos19", root, "holdout") for root in (raw, tmp_path)))


def test_a_large_split_is_written_shard_by_shard_and_opens_in_plain_tfds(tmp_path, monkeypatch):
    monkeypatch.setattr(shuffle, "MAX_MEM_BUFFER_SIZE", 0)  # as for a split of over 1 GB
    monkeypatch.setattr(builders, "FRAMES_PER_SHARD", 5)
    raw = write_davis(tmp_path / "raw", VIDEOS)
    assert run_prepare("davis17", raw, tmp_path) == 0
    assert_same_dataset(*(open_dataset("davis17", root, "val") for root in (raw, tmp_path)))
    builder = tfds.builder_from_directory(tmp_path / "davis17/1.0.0")
    assert builder.info.splits["val"].shard_lengths == [5, 5, 5, 4]
    assert builder.as_data_source("val")[10] == {
        "sequence": b"a",
        "frame_name": b"00003",
        "frame": (raw / "JPEGImages/480p/a/00003.jpg").read_bytes(),
        "mask": (raw / "Annotations/480p/a/00003.png").read_bytes(),
    }


def test_records_are_read_concurrently(tmp_path, monkeypatch):
    raw = write_davis(tmp_path / "raw", VIDEOS)
    assert run_prepare("davis17", raw, tmp_path) == 0
    sequences = [open_dataset("davis17", root, "val")[1] for root in (raw, tmp_path)]
    barrier, readers = threading.Barrier(2, timeout=60), []
    read_record = ArrayRecordDataSource.__getitem__

    def read_with_another_thread(reader, index):
        readers.append(reader)
        barrier.wait()
        return read_record(reader, index)

    monkeypatch.setattr(ArrayRecordDataSource, "__getitem__", read_with_another_thread)
    with ThreadPoolExecutor(2) as executor:
        np.testing.assert_equal(*(list(executor.map(s.frame, range(4))) for s in sequences))
    sequences[1].mask(3)  # from the record that held the frame
    assert (len(readers), len(set(map(id, readers)))) == (4, 2)


@pytest.mark.parametrize("split", ["all", "val copy"])
def test_a_split_that_tfds_cannot_name_is_refused(tmp_path, capsys, split):
    assert run_prepare("davis17", write_davis(tmp_path / "raw", VIDEOS, split), tmp_path) == 1
    assert f"cannot name a split {split!r}" in capsys.readouterr().err


def test_what_is_missing_or_already_there_is_named(tmp_path, capsys):
    raw, packed = write_davis(tmp_path / "raw", VIDEOS), tmp_path / "packed"
    write_davis(raw, {"c": VIDEOS["b"]}, "train")
    (raw / "JPEGImages/480p/c/00001.jpg").unlink()
    assert run_prepare("davis17", raw, packed) == 1
    assert "c/00001.jpg is missing" in capsys.readouterr().err
    assert run_prepare("davis17", raw, packed, "--split", "val") == 0
    assert run_prepare("davis17", raw, packed, "--split", "train") == 1
    assert "already holds val" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"expected the split train in .*; found val"):
        open_dataset("davis17", packed, "train")
    next(packed.rglob("*.array_record*")).write_bytes(b"cut")
    with pytest.raises(InputError, match=r"cannot read .*val frame b/00000"):
        open_dataset("davis17", packed, "val")[0].frame(0)


class FakeBucket(MemoryFileSystem):
    """An in-memory fake of Cloud Storage."""

    @classmethod
    def _strip_protocol(cls, path):
        return super()._strip_protocol(str(path).removeprefix("gs:/"))


def test_prepared_data_goes_to_a_bucket(tmp_path, monkeypatch):
    bucket = FakeBucket()
    monkeypatch.setenv("EPATH_USE_TF", "false")
    monkeypatch.setattr(type(backend.fsspec_backend), "_get_filesystem", lambda *_: bucket)
    raw = write_davis(tmp_path / "raw", VIDEOS)
    assert run_prepare("davis17", raw, "gs://in-memory/prepared") == 0
    listed = open_dataset("davis17", "gs://in-memory/prepared", "val")
    assert list(map(describe_sequence, listed)) == list(
        map(describe_sequence, open_dataset("davis17", raw, "val"))
    )
    # ArrayRecord reads buckets with a separate client, so the records are read from a copy.
    bucket.get("/in-memory/prepared", str(tmp_path / "copy"), recursive=True)
    assert_same_dataset(
        *(open_dataset("davis17", root, "val") for root in (raw, tmp_path / "copy"))
    )
