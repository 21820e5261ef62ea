"""The stream of training batches, on grain. Clip n depends only on the seed and n."""

import dataclasses
import functools
import multiprocessing
import os
import signal
import threading
import zlib
from collections.abc import Mapping
from typing import NamedTuple, Self

import cv2
import grain
import numpy as np

from data_pipelines.datasets import Dataset, Sequence
from data_pipelines.sampling.clips import Clip, ClipConfig, sample_clip
from data_pipelines.sampling.dataset_config import TrainingDatasetConfig
from data_pipelines.sampling.pasting import paste_object
from data_pipelines.sampling.patches import Patch

_PREFETCH_BATCHES = 4  # per worker
_MAX_CLIP_COUNT = 2**48  # grain's length for an infinite stream overflows in batches of 1


class Batch(NamedTuple):
    """Stacked examples, and the name of each."""

    clips: Clip | Patch
    names: list[str]


@dataclasses.dataclass(frozen=True)
class Mixture:
    """The data sets that a run samples from.

    Attributes:
      sources: the settings of each, by name.
      datasets: the opened data sets, by the same names.
    """

    sources: Mapping[str, TrainingDatasetConfig]
    datasets: Mapping[str, Dataset]

    @classmethod
    def open(cls, sources: Mapping[str, TrainingDatasetConfig]) -> Self:
        """Opens those of `sources` whose weight is not 0."""
        active = {name: source for name, source in sorted(sources.items()) if source.weight}
        return cls(
            active, {name: source.open(f"sources.{name}") for name, source in active.items()}
        )

    def compute_fractions(self) -> dict[str, float]:
        """Returns the fraction of all clips that each source supplies."""
        sizes = {
            name: self.sources[name].weight * len(dataset)
            for name, dataset in self.datasets.items()
        }
        return {name: size / sum(sizes.values()) for name, size in sizes.items()}

    def count_annotated_frames(self) -> dict[str, int]:
        """Returns the number of annotated frames in each source."""
        return {
            name: sum(len(sequence.masks) for sequence in dataset)
            for name, dataset in self.datasets.items()
        }

    def describe_sources(self) -> str:
        """Returns a line for the log, with the size and the fraction of each source."""
        return "training on " + ", ".join(
            f"{name} ({len(self.datasets[name])} sequences, {fraction:.0%} of clips)"
            for name, fraction in self.compute_fractions().items()
        )

    def create_clip_stream(
        self, config: ClipConfig, seed: int
    ) -> grain.MapDataset[tuple[Clip, str]]:
        """Returns an infinite stream of named clips. Each source is reshuffled every epoch."""
        streams = [
            grain.MapDataset.source(dataset.sequences)
            .seed(zlib.crc32(f"{seed} {name}".encode()))
            .shuffle()
            .repeat()
            .random_map(
                functools.partial(_sample_named_clip, name, self.sources[name], dataset, config)
            )
            for name, dataset in self.datasets.items()
        ]
        return grain.MapDataset.mix(streams, list(self.compute_fractions().values()))


def iterate_batches(
    clips: grain.MapDataset[tuple[Clip, str]] | grain.MapDataset[tuple[Patch, str]],
    batch_size: int,
    first_step: int = 0,
    host_index: int = 0,
    host_count: int = 1,
    workers: int = 0,
) -> grain.DatasetIterator[Batch]:
    """Returns a prefetching iterator over one host's shard of each batch. Close it after use.

    Args:
      clips: an infinite stream of named examples.
      batch_size: the number of examples per step, over all hosts.
      first_step: the number of batches to skip.
      host_index: this host's index.
      host_count: the number of hosts. It must divide `batch_size`.
      workers: the number of worker processes; 0 uses a thread.
    """
    shard = clips[first_step * batch_size + host_index : _MAX_CLIP_COUNT : host_count]
    batches = shard.batch(batch_size // host_count, batch_fn=_stack_examples)
    prefetched = batches.to_iter_dataset(
        grain.ReadOptions(num_threads=1, prefetch_buffer_size=_PREFETCH_BATCHES)
    )
    options = grain.MultiprocessingOptions(
        num_workers=workers, per_worker_buffer_size=_PREFETCH_BATCHES
    )
    return prefetched.mp_prefetch(options, worker_init_fn=_initialize_worker).__iter__()


def _sample_named_clip(
    name: str,
    source: TrainingDatasetConfig,
    dataset: Dataset,
    config: ClipConfig,
    sequence: Sequence,
    rng: np.random.Generator,
) -> tuple[Clip, str]:
    clip, clip_name = sample_clip(sequence, rng, config, source.augment, source.max_gap)
    if source.paste and clip.objects < config.max_objects and rng.random() < source.paste:
        donor = dataset.sequences[rng.integers(len(dataset))]
        foreground, donor_name = sample_clip(donor, rng, config, source.augment, source.max_gap)
        clip, clip_name = paste_object(clip, foreground, rng), f"{clip_name}+{donor_name}"
    return clip, f"{name}/{clip_name}"


def _stack_examples(examples: list[tuple[Clip | Patch, str]]) -> Batch:
    clips, names = zip(*examples, strict=True)
    return Batch(type(clips[0])(*map(np.stack, zip(*clips, strict=True))), list(names))


def _initialize_worker(index: int, count: int) -> None:
    cv2.setNumThreads(1)
    # Schedulers and terminals signal the whole process group, and the trainer needs input until it
    # has saved. A worker therefore ignores these signals, and exits when its parent does.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, daemon=True).start()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(0)
