"""Finds what a table of scores would conceal: identical masks, and training on the scored data."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from data_pipelines.errors import InputError
from data_pipelines.images import open_image
from vos_jax.comparison.overlap import format_names
from vos_jax.comparison.runs import Run
from vos_jax.evaluation.training_overlap import find_training_overlap
from vos_jax.settings import split_settings


def list_caveats(rows: Mapping[str, list[Run]]) -> list[str]:
    """Returns notes on the runs of each row, by row name. All runs have the same sequences."""
    notes = _describe_identical_masks(rows)
    for name, runs in rows.items():
        for key, verb in (("trained_on", "trained"), ("validated_on", "validated")):
            if sequence_names := find_overlapping_sequences(runs, key):
                notes.append(
                    f"{name}: its weights were {verb} on {len(sequence_names)} of the scored "
                    f"sequences ({format_names(sequence_names)})."
                )
        if sections := sorted(_collect_overlap(runs, "unchecked")):
            notes.append(
                f"{name}: its weights may have been trained on the scored sequences, because "
                f"{format_names(sections)} could not be opened."
            )
        if any(log.seconds is None for run in runs for log in run.logs.values()):
            notes.append(f"{name}: its recorded time includes compilation, so it has no Frames/s.")
    return notes


def find_overlapping_sequences(runs: list[Run], key: str) -> list[str]:
    """Returns the scored sequences that any of `runs` lists under `key` of `training_overlap`."""
    return sorted(_collect_overlap(runs, key).intersection(runs[0].sequence_names))


def add_training_overlap(run: Run) -> Run:
    """Returns `run` with `training_overlap`, which releases up to 0.4 did not record."""
    training, _ = split_settings(run.settings, "training")
    if run.training_overlap is not None or not any(x.endswith(".dataset") for x in training):
        return run
    try:
        dataset = run.dataset.open_dataset().select_sequences(tuple(run.sequence_names))
        settings = {name.removeprefix("training."): value for name, value in training.items()}
        overlap = find_training_overlap(dataset, settings)
    except (InputError, OSError):  # the root may be on another machine
        overlap = {"unchecked": [run.dataset.root]}
    return dataclasses.replace(run, training_overlap=overlap)


def _collect_overlap(runs: list[Run], key: str) -> set[str]:
    return {name for run in runs for name in (run.training_overlap or {}).get(key, ())}


def _describe_identical_masks(rows: Mapping[str, list[Run]]) -> list[str]:
    groups: list[list[tuple[str, Run]]] = []
    for name, runs in rows.items():
        for index, run in enumerate(runs, 1):
            item = (name if len(runs) == 1 else f"run {index} of {name}", run)
            if group := next((x for x in groups if _has_identical_masks(x[0][1], run)), None):
                group.append(item)
            else:
                groups.append([item])
    return [
        f"{', '.join(labels[:-1])} and {labels[-1]} have identical masks."
        for labels in ([label for label, _ in group] for group in groups)
        if len(labels) > 1
    ]


def _has_identical_masks(first: Run, second: Run) -> bool:
    """Compares the scores first, so that different runs cost no file access."""
    if any((a.j, a.f) != (b.j, b.f) for a, b in zip(first.objects, second.objects, strict=True)):
        return False
    for name in first.sequence_names:
        digests = [run.logs[name].masks_sha256 for run in (first, second) if name in run.logs]
        if len(digests) == 2 and all(digests):
            is_identical = digests[0] == digests[1]
        else:
            is_identical = _has_identical_files(
                first.mask_directory / name, second.mask_directory / name
            )
        if not is_identical:
            return False
    return True


def _has_identical_files(first: Path, second: Path) -> bool:
    """Returns whether two directories have masks in common, and those have equal pixels."""

    def is_identical(path: Path) -> bool:
        a, b = ((directory / path).read_bytes() for directory in (first, second))
        return a == b or np.array_equal(np.asarray(open_image(a)), np.asarray(open_image(b)))

    a, b = ({x.relative_to(root) for x in root.rglob("*.png")} for root in (first, second))
    try:
        return bool(a & b) and all(map(is_identical, a & b))
    except (InputError, OSError):  # a file that is not scored may be unreadable
        return False
