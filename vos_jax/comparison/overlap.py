"""Finds the sequences that all runs have scored against the same ground truth."""

import contextlib
import zlib
from collections.abc import Iterable

from data_pipelines.errors import InputError
from data_pipelines.images import open_image
from vos_jax.comparison.runs import DatasetLocation, Run

_MAX_LISTED_NAMES = 5


def require_same_dataset(dataset_names: Iterable[str]) -> None:
    """Raises InputError unless all `dataset_names` are equal."""
    if len(names := list(dict.fromkeys(dataset_names))) > 1:
        raise InputError(f"cannot compare runs on different data sets: {' and '.join(names)}")


def find_common_sequences(
    runs: list[Run], requested_names: list[str]
) -> tuple[list[str], list[str]]:
    """Returns the names of the sequences to compare, and notes for the report.

    Args:
      runs: the scored runs.
      requested_names: sequences that every run must have. If empty, all common ones are used.

    Raises:
      InputError: if there is no common sequence, or the runs disagree on a sequence's objects,
        scored frames or ground truth.
    """
    require_same_dataset(run.dataset.name for run in runs)
    _require_same_scorer(runs)
    frames_by_run = [_group_scored_frames(run) for run in runs]
    for run, frames in zip(runs, frames_by_run, strict=True):
        if missing_names := [name for name in requested_names if name not in frames]:
            raise InputError(f"{run.name} has no scores for the sequence {missing_names[0]!r}")
    common_names = [
        name
        for name in frames_by_run[0]
        if (not requested_names or name in requested_names)
        and all(name in frames for frames in frames_by_run)
    ]
    if not common_names:
        listing = "; ".join(f"{run.name} has {format_names(run.sequence_names)}" for run in runs)
        raise InputError(f"the runs have no sequence in common: {listing}")
    _require_same_numbering(runs, common_names)
    for name in common_names:
        for run, frames in zip(runs, frames_by_run, strict=True):
            if frames[name] != frames_by_run[0][name]:
                raise InputError(
                    f"{runs[0].name} and {run.name} scored different objects or frames of {name!r}"
                )
    notes = [
        f"{run.name}: excluded {len(excluded_names)} of its {len(frames)} sequences, which not "
        f"every run has ({format_names(excluded_names)})."
        for run, frames in zip(runs, frames_by_run, strict=True)
        if not requested_names and (excluded_names := sorted(frames.keys() - set(common_names)))
    ]
    return common_names, notes + _check_ground_truth(runs, common_names)


def _group_scored_frames(run: Run) -> dict[str, dict[int, list[str]]]:
    """Returns the names of the scored frames, by sequence name and object id."""
    frames: dict[str, dict[int, list[str]]] = {}
    for scores in run.objects:
        frames.setdefault(scores.sequence, {})[scores.id] = scores.frames
    return frames


def _require_same_scorer(runs: list[Run]) -> None:
    """Raises InputError if the runs were scored by different benchmarks' rules."""
    runs_by_scorer = {run.objects[0].scorer: run for run in runs}
    if len(runs_by_scorer) > 1:
        run = runs_by_scorer.get("davis", runs[0])  # the only scorer up to 0.4
        raise InputError(
            f"the runs were scored by different rules ({', '.join(runs_by_scorer)}); rescore "
            f"{run.name} with `vos-jax score --results {run.mask_directory}` and a new --output"
        )


def _require_same_numbering(runs: list[Run], sequence_names: list[str]) -> None:
    """Raises InputError if runs of 0.2.0 and of a later release may number objects differently."""
    runs_by_numbering = {run.has_palette_ids: run for run in runs}
    if len(runs_by_numbering) == 1:
        return
    legacy_run, current_run = runs_by_numbering[False], runs_by_numbering[True]
    frames = _group_scored_frames(current_run)
    names = tuple(name for name in sequence_names if list(frames[name]) != [1])
    rgb_names = []
    for location in dict.fromkeys(run.dataset for run in runs if names):
        with contextlib.suppress(InputError, OSError):  # `root` may be on another machine
            rgb_names += [
                sequence.name
                for sequence in location.open_dataset().select_sequences(names)
                if open_image(sequence.masks[min(sequence.masks)].read_bytes()).mode[:3] == "RGB"
            ]
    if rgb_names:
        raise InputError(
            f"{legacy_run.name} was scored by vos-jax 0.2.0, which numbered the objects in the RGB "
            f"ground truth of {rgb_names[0]!r} differently; rescore it with `vos-jax score "
            f"--results {legacy_run.mask_directory}` and a new --output"
        )


def _check_ground_truth(runs: list[Run], sequence_names: list[str]) -> list[str]:
    """Raises InputError if a sequence's first mask differs between the runs' data sets.

    Two roots may hold copies of one data set, or different videos with the same names. Mask options
    may read one file in two ways.

    Returns:
      A note for each root that cannot be opened.
    """
    locations = {_describe_location(run.dataset): run.dataset for run in runs}
    if len(locations) == 1:
        return []
    checksums_by_root = {}
    for root, location in locations.items():
        with contextlib.suppress(InputError, OSError):  # `root` may be on another machine
            checksums_by_root[root] = {
                sequence.name: zlib.crc32(sequence.mask(min(sequence.masks)).ids.tobytes())
                for sequence in location.open_dataset().select_sequences(tuple(sequence_names))
                if sequence.masks
            }
    for name in sequence_names:
        if len({checksums.get(name) for checksums in checksums_by_root.values()}) > 1:
            roots = " and ".join(checksums_by_root)
            raise InputError(f"the sequence {name!r} has different ground truth in {roots}")
    return [
        f"The data set in {root} cannot be opened, so it was matched by sequence names only."
        for root in locations
        if root not in checksums_by_root
    ]


def _describe_location(location: DatasetLocation) -> str:
    options = ", ".join(f"{name}={value}" for name, value in location.mask_options)
    return f"{location.root} (read with {options})" if options else location.root


def format_names(names: list[str]) -> str:
    """Joins the first few `names`."""
    suffix = ", ..." if len(names) > _MAX_LISTED_NAMES else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix
