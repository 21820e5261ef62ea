"""Finds the evaluated sequences that the weights were trained or validated on."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from data_pipelines.datasets import LAYOUTS, Dataset, Sequence
from data_pipelines.errors import InputError
from data_pipelines.sampling.dataset_config import DatasetConfig
from vos_jax.weights.workdir_format import find_workdir, read_recorded_settings

_THUMBNAIL_SIZE = (16, 16)
# The mean absolute difference of 8-bit thumbnails up to which two files show the same frame.
_MAX_THUMBNAIL_DIFFERENCE = 3


def find_training_overlap(dataset: Dataset, training: Mapping[str, Any]) -> dict[str, list[str]]:
    """Compares `dataset` with the data sets of a training run, and of the runs it started from.

    Two sequences are the same if they have the same name and show the same frame, at any
    resolution and under any root.

    Args:
      dataset: the evaluated sequences.
      training: the run's settings by dotted name, such as "sources.mine.root".

    Returns:
      Sequence names under "trained_on" and "validated_on", and under "unchecked" the sections, such
      as "sources.mine", whose data cannot be read.
    """
    sequences = {sequence.name: sequence for sequence in dataset}
    matches: dict[str, set[str]] = {"trained_on": set(), "validated_on": set(), "unchecked": set()}
    sections = [
        (settings, name.removesuffix(".dataset"))
        for settings in _iterate_lineage(training)
        for name in settings
        if name.endswith(".dataset")
    ]
    for settings, section in sections:
        config = _get_dataset_config(settings, section)
        is_static = config.dataset in LAYOUTS and LAYOUTS[config.dataset].is_static
        is_unused = not config.dataset or settings.get(f"{section}.weight") == 0
        if is_unused or (is_static and config.dataset != dataset.name):
            continue
        try:
            matches["validated_on" if section == "validation" else "trained_on"] |= {
                other.name
                for other in config.open(section)
                if other.name in sequences and _is_same_video(other, sequences[other.name])
            }
        except (InputError, OSError):  # the root may be on another machine
            matches["unchecked"].add(section)
    return {key: sorted(names) for key, names in matches.items()}


def _iterate_lineage(training: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    """Yields `training`, then the settings of each local run that `start_from` leads to."""
    visited_workdirs = set()
    settings: Mapping[str, Any] | None = training
    while settings:
        yield settings
        if not (source := settings.get("start_from")):
            return
        if (workdir := find_workdir(Path(source))) in visited_workdirs:
            return
        visited_workdirs.add(workdir)
        try:
            settings = read_recorded_settings(workdir)
        except (InputError, OSError):  # config.json may be another program's
            return


def _get_dataset_config(training: Mapping[str, Any], section: str) -> DatasetConfig:
    defaults = vars(DatasetConfig())
    return DatasetConfig(**{k: training.get(f"{section}.{k}", v) for k, v in defaults.items()})


def _is_same_video(first: Sequence, second: Sequence) -> bool:
    """Compares the earliest frames that have the same name, or else the first frames."""
    indices = {name: index for index, name in enumerate(second.frame_names)}
    pairs = ((i, indices[name]) for i, name in enumerate(first.frame_names) if name in indices)
    a, b = (
        cv2.resize(sequence.frame(index), _THUMBNAIL_SIZE, interpolation=cv2.INTER_AREA)
        for sequence, index in zip((first, second), next(pairs, (0, 0)), strict=True)
    )
    return bool(np.mean(cv2.absdiff(a, b)) <= _MAX_THUMBNAIL_DIFFERENCE)
