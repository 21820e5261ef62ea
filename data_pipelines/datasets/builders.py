"""TFDS builders that pack a local copy of a data set into ArrayRecord files, without TensorFlow.

One record is one frame, so that training reads a few frames of a video and not all of it. Frames
and masks stay the bytes of their files: TFDS's `Image` feature would lose a mask's palette ids.
"""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import tensorflow_datasets as tfds
from etils import epath
from tensorflow_datasets.core.dataset_builder import ShardBasedBuilder

from data_pipelines.datasets import Dataset, Sequence, open_dataset, prepared
from data_pipelines.datasets.layout import find, subfolders
from data_pipelines.errors import InputError

FRAMES_PER_SHARD = 2000  # TFDS holds one shard in memory

_Examples = Iterator[tuple[int, dict[str, Any]]]


class _LocalInfo(tfds.core.DatasetInfo):
    def initialize_from_bucket(self) -> None:
        """TFDS would look for a published data set of the same name, and wait when offline."""


# Not a GeneratorBasedBuilder: past 1 GB, that needs TensorFlow and sorts the split in memory.
class _FrameBuilder(ShardBasedBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Video frames, with the masks of those that are annotated."""

    VERSION = tfds.core.Version(prepared.VERSION)
    code_path = epath.Path(__file__)  # the default needs a package that TFDS does not install

    def __init__(self, splits: Mapping[str, Dataset], data_dir: str):
        self._splits = splits
        super().__init__(data_dir=data_dir, file_format="array_record")

    @staticmethod
    def find_splits(root: Path) -> list[str]:
        raise NotImplementedError

    def _info(self) -> tfds.core.DatasetInfo:
        index = {
            split: list(map(prepared.describe_sequence, data))
            for split, data in self._splits.items()
        }
        keys = ("sequence", "frame_name", "frame", "mask")  # "mask" is b"" for a frame without one
        return _LocalInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict({key: tfds.features.Text() for key in keys}),
            metadata=tfds.core.MetadataDict(sequences=index),
            disable_shuffling=True,
        )

    def _shard_iterators_per_split(self, dl_manager: object) -> dict[str, Any]:
        return {split: _create_shards(dataset) for split, dataset in self._splits.items()}


def _create_shards(dataset: Dataset) -> list[Callable[[], _Examples]]:
    frames = [(sequence, index) for sequence in dataset for index in range(len(sequence))]
    starts = range(0, len(frames), FRAMES_PER_SHARD)
    return [
        partial(_generate_examples, frames[start : start + FRAMES_PER_SHARD], start)
        for start in starts
    ]


def _generate_examples(frames: list[tuple[Sequence, int]], start: int) -> _Examples:
    for key, (sequence, index) in enumerate(frames, start):
        record = {
            "sequence": sequence.name,
            "frame_name": sequence.frame_names[index],
            "frame": sequence.frames[index].read_bytes(),
            "mask": sequence.masks[index].read_bytes() if index in sequence.masks else b"",
        }
        yield key, record


class Davis17(_FrameBuilder):
    """DAVIS 2017 at 480p (Pont-Tuset et al. 2017)."""

    @staticmethod
    def find_splits(root: Path) -> list[str]:
        return sorted(path.stem for path in find(root, "ImageSets/2017").glob("[!.]*.txt"))


class Ytvos18(_FrameBuilder):
    """YouTube-VOS 2018 (Xu et al. 2018)."""

    @staticmethod
    def find_splits(root: Path) -> list[str]:
        find(root, "train/meta.json", "valid/meta.json", "test/meta.json")
        return [name for name in subfolders(root) if (root / name / "meta.json").is_file()]


class Ytvos19(Ytvos18):
    """YouTube-VOS 2019."""


BUILDERS = {builder.name: builder for builder in (Davis17, Ytvos18, Ytvos19)}


def prepare_dataset(
    name: str, root: Path, output: str, splits: tuple[str, ...] = ()
) -> dict[str, Dataset]:
    """Packs a data set as ArrayRecord files, and returns its raw splits by name.

    Args:
      name: a key of `BUILDERS`.
      root: the data set as downloaded.
      output: a TFDS data directory, local or `gs://...`.
      splits: the splits to pack; by default all that `root` has.
    """
    if name not in BUILDERS:
        raise InputError(f"cannot prepare {name!r}; choose from {', '.join(BUILDERS)}")
    target = prepared.get_data_directory(output, name)
    if prepared.is_prepared(output, name):
        split_names = ", ".join(prepared.read_index(output, name))
        raise InputError(
            f"{target} already holds {split_names}; remove it, or choose another --output"
        )
    splits = splits or tuple(BUILDERS[name].find_splits(root))
    for split in splits:
        if split.lower() == "all" or not re.fullmatch(r"[\w-]+", split):
            raise InputError(f"TFDS cannot name a split {split!r}; rename it, or give --split")
    datasets = {split: open_dataset(name, root, split) for split in splits}
    if not datasets:
        raise InputError(f"{root} has no split of {name}")
    for dataset in datasets.values():
        dataset.require_files()
    if "://" not in output:
        _build_dataset(name, datasets, output)
        return datasets
    # ArrayRecord reads from a bucket, but cannot write to one.
    with tempfile.TemporaryDirectory() as staging:
        _build_dataset(name, datasets, staging)
        target.mkdir(parents=True, exist_ok=True)
        files = prepared.get_data_directory(staging, name).iterdir()
        for file in sorted(files, key=lambda file: file.name == prepared.INFO):
            with file.open("rb") as source, (target / file.name).open("wb") as copy:
                shutil.copyfileobj(source, copy)
    return datasets


def _build_dataset(name: str, datasets: Mapping[str, Dataset], data_dir: str) -> None:
    offline_config = tfds.download.DownloadConfig(try_download_gcs=False)
    with tempfile.TemporaryDirectory() as download_directory:
        builder = BUILDERS[name](datasets, data_dir)
        builder.download_and_prepare(
            download_dir=download_directory, download_config=offline_config
        )
