"""Reads what `builders.prepare_dataset` wrote, as the sequences that the raw directories give."""

import dataclasses
import functools
import json
import os
import queue
from typing import Any

from etils import epath

from data_pipelines.datasets.sequence import Sequence, Target
from data_pipelines.errors import InputError

VERSION = "1.0.0"
INFO = "dataset_info.json"  # written last, so it marks a complete directory


def get_data_directory(root: str, name: str) -> epath.Path:
    """Returns the directory of data set `name` under the TFDS data directory `root`."""
    return epath.Path(root) / name / VERSION


def is_prepared(root: str, name: str) -> bool:
    return (get_data_directory(root, name) / INFO).exists()


def has_split(root: str, name: str, split: str) -> bool:
    return is_prepared(root, name) and split in read_index(root, name)


def describe_sequence(sequence: Sequence) -> dict[str, Any]:
    """Returns a sequence's entry in the index: everything except its pixels."""
    return {
        "name": sequence.name,
        "frame_names": sequence.frame_names,
        "annotated": sequence.annotated,
        "targets": [dataclasses.asdict(target) for target in sequence.targets or ()],
        "required": sequence.required,
    }


def read_index(root: str, name: str) -> dict[str, list[dict[str, Any]]]:
    """Returns each split's sequences, in the order of their records."""
    path = get_data_directory(root, name) / "metadata.json"
    try:
        return json.loads(path.read_bytes())["sequences"]
    except (ValueError, KeyError):
        raise InputError(f"{path} is damaged; prepare {name} again") from None


def read_prepared_split(root: str, name: str, split: str) -> list[Sequence]:
    directory, index = str(get_data_directory(root, name)), read_index(root, name)
    if split not in index:
        raise InputError(f"expected the split {split} in {directory}; found {', '.join(index)}")
    sequences, start = [], 0
    for entry in index[split]:
        names, required = entry["frame_names"], entry["required"]
        frames = tuple(
            _RecordField(directory, split, start + offset, "frame", f"{entry['name']}/{frame}")
            for offset, frame in enumerate(names)
        )
        sequences.append(
            Sequence(
                name=entry["name"],
                frame_names=tuple(names),
                frames=frames,
                masks={i: dataclasses.replace(frames[i], key="mask") for i in entry["annotated"]},
                targets=tuple(map(_parse_target, entry["targets"])) or None,
                required=None if required is None else tuple(required),
            )
        )
        start += len(names)
    return sequences


def _parse_target(fields: dict[str, Any]) -> Target:
    target = Target(**fields)  # "scored" is absent in data that vos-jax 0.4 or earlier prepared
    if target.scored is None:
        return target
    return dataclasses.replace(target, scored=tuple(target.scored))


@dataclasses.dataclass(frozen=True, slots=True)
class _RecordField:
    """The frame or the mask of one record."""

    directory: str
    split: str
    record: int
    key: str
    name: str

    def read_bytes(self) -> bytes:
        try:
            return _read_record(self.directory, self.split, self.record)[self.key]
        except (RuntimeError, IndexError) as error:
            raise InputError(f"cannot read {self}: {error}") from None

    def is_file(self) -> bool:
        return _has_all_shards(self.directory, self.split)

    def __str__(self) -> str:
        return f"{self.directory} ({self.split} {self.key} {self.name})"


@functools.cache
def _load_builder(directory: str) -> Any:
    import tensorflow_datasets as tfds

    return tfds.builder_from_directory(directory)


@functools.cache
def _has_all_shards(directory: str, split: str) -> bool:
    return all(shard.exists() for shard in _load_builder(directory).info.splits[split].filepaths)


@functools.lru_cache(maxsize=16)  # a frame and its mask are one record, and are read together
def _read_record(directory: str, split: str, index: int) -> dict[str, bytes]:
    """Reads with an idle reader or a new one: a reader serves one thread at a time."""
    idle_readers = _get_idle_readers(directory, split, os.getpid())
    try:
        reader = idle_readers.get_nowait()
    except queue.Empty:
        reader = _load_builder(directory).as_data_source(split)
    record = reader[index]
    idle_readers.put(reader)
    return record


@functools.cache
def _get_idle_readers(directory: str, split: str, process_id: int) -> queue.SimpleQueue[Any]:
    """Returns one pool per process, because a forked worker must not share open files."""
    return queue.SimpleQueue()
