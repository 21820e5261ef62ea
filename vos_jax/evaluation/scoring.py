"""Scores masks against a data set's ground truth, per frame and object, and averages the scores."""

import dataclasses
import itertools
import math
import os
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm

from data_pipelines.errors import InputError, format_size
from data_pipelines.images import open_image
from data_pipelines.masks import VOID, Mask, make_literal_mask, read_mask
from data_pipelines.masks.mask import list_values
from vos_jax.evaluation import stability
from vos_jax.evaluation.metrics import METRICS, Metric, describe_j_and_f
from vos_jax.evaluation.protocol import Task
from vos_jax.evaluation.results import ResultReader, get_mask_path
from vos_jax.evaluation.scorers import get_scorer

_ALLOCATOR_THRESHOLD = 2**24  # bytes

type FrameScores = dict[int, tuple[Any, ...]]  # by object id: J, F, and each metric's value


@dataclasses.dataclass(frozen=True)
class ObjectScores:
    """One object's scores, as `scores.json` stores them.

    Attributes:
      sequence: the sequence's name.
      id: the object's id in the ground truth.
      frames: the names of the scored frames.
      j: region similarity on each of `frames`.
      f: boundary accuracy on each of `frames`.
      seen: whether the object's category occurs in the training split; None if unknown.
      t: temporal stability; None if it was not requested or is undefined.
      scorer: the `Rules.scorer` that defines `j`, `f` and the means.
      metrics: the scores of the scorer's `Metric`s, by name.
      requested: the scores of the `Metric`s that `--metrics` names.
      name: the object's directory, in a data set that has one for each object.
    """

    sequence: str
    id: int
    frames: list[str]
    j: list[float]
    f: list[float]
    seen: bool | None = None
    t: float | None = None
    scorer: str = "davis"
    metrics: dict[str, float] = dataclasses.field(default_factory=dict)
    requested: dict[str, float] = dataclasses.field(default_factory=dict)
    name: str | None = None

    def summarize(self) -> dict[str, float]:
        """Returns "J&F-Mean", "J-Mean", "F-Mean" and this object's other scores."""
        summary = describe_j_and_f(np.array(self.j), np.array(self.f)) | self.metrics
        return summary | self.requested | ({} if self.t is None else {"T-Mean": self.t})


def create_metrics(names: Iterable[str]) -> tuple[Metric, ...]:
    """Instantiates the metrics that are registered as `names`, or raises InputError."""
    return tuple(map(METRICS.create, dict.fromkeys(names)))


def score_directory(
    tasks: list[Task],
    masks_directory: Path,
    temporal: bool = False,
    metric_names: Sequence[str] = (),
) -> list[ObjectScores]:
    """Calls `score_sequences` with the same `masks_directory` for all `tasks`."""
    directories = {task.sequence.name: masks_directory for task in tasks}
    return score_sequences(tasks, directories, temporal, metric_names)


def score_sequences(
    tasks: list[Task],
    masks_directories: Mapping[str, Path],
    temporal: bool = False,
    metric_names: Sequence[str] = (),
) -> list[ObjectScores]:
    """Scores mask files on all CPUs: decoding and OpenCV release the GIL.

    Args:
      tasks: the sequences to score.
      masks_directories: by sequence name, the `masks_directory` of `get_mask_path`.
      temporal: whether to also measure temporal stability T.
      metric_names: the registered metrics to compute beside the benchmark's.
    """
    metrics = create_metrics(metric_names)
    paths = dict.fromkeys(
        get_mask_path(masks_directories[task.sequence.name], task, index, object_id)
        for task in tasks
        for index, object_ids in task.scored.items()
        for object_id in object_ids
    )
    if missing := [path for path in paths if not path.is_file()]:
        raise InputError(f"the results lack {missing[0]} ({len(missing)} of {len(paths)} masks)")
    # Freeing a block raises glibc's mmap and trim thresholds to its size (see mallopt(3)). At the
    # defaults, every frame's arrays are returned to the kernel and page-faulted in again.
    np.empty(_ALLOCATOR_THRESHOLD, np.uint8)
    scores = []
    with ThreadPoolExecutor(_count_usable_cpus()) as executor:
        for task in tqdm(tasks, "scoring", unit="sequence", leave=False, disable=None):
            directory = masks_directories[task.sequence.name]
            reader = ResultReader(directory, _skip_redundant_artifact_checks(task))
            frames = executor.map(partial(_score_file, reader, metrics), task.scored)
            objects = group_scores_by_object(
                task, dict(zip(task.scored, frames, strict=True)), metrics
            )
            scores += _add_stability(objects, reader, executor) if temporal else objects
    return scores


def score_frame(
    task: Task, index: int, results: Mapping[int, np.ndarray], metrics: Sequence[Metric] = ()
) -> FrameScores:
    """Scores one frame. Void pixels count as background.

    Args:
      task: the sequence and its objects.
      index: a key of `task.scored`.
      results: the predicted bool mask [H, W] of each id in `task.scored[index]`.
      metrics: the metrics to compute beside the benchmark's.
    """
    scorer, scores = get_scorer(task.scorer), {}
    for object_id, expected in task.sequence.read_object_masks(index, task.scored[index]).items():
        result = results[object_id]
        if result.shape != expected.shape:
            raise InputError(
                f"the result for {task.sequence.masks[index]} is {format_size(result.shape)}, "
                f"but that ground truth is {format_size(expected.shape)}"
            )
        scores[object_id] = (
            *scorer.compute_j_and_f(expected, result),
            *(metric.score_frame(expected, result) for metric in (*scorer.metrics, *metrics)),
        )
    return scores


def group_scores_by_object(
    task: Task, frames: Mapping[int, FrameScores], metrics: Sequence[Metric] = ()
) -> list[ObjectScores]:
    """Regroups a sequence's scores by object. An object with no scored frame is left out.

    Args:
      task: the sequence and its objects.
      frames: the result of `score_frame` for each index of `task.scored`.
      metrics: those that `score_frame` was given.
    """
    scorer_metrics, objects = get_scorer(task.scorer).metrics, []
    for target in task.targets:
        if not (indices := [index for index, ids in task.scored.items() if target.id in ids]):
            continue
        j, f, *columns = map(list, zip(*(frames[i][target.id] for i in indices), strict=True))
        names = [task.sequence.frame_names[index] for index in indices]
        scores = ObjectScores(
            task.sequence.name, target.id, names, j, f, target.seen, None, task.scorer
        )
        for metric, values in zip(scorer_metrics, columns, strict=False):
            scores.metrics.update(_score_object(metric, values, scores))
        for metric, values in zip(metrics, columns[len(scorer_metrics) :], strict=True):
            requested, existing = _score_object(metric, values, scores), scores.summarize()
            if names := [x for x, value in requested.items() if existing.get(x, value) != value]:
                raise InputError(f"the metric {metric.name!r} redefines the score {names[0]!r}")
            scores.requested.update(requested)
        objects.append(dataclasses.replace(scores, name=target.name))
    return objects


def summarize_scores(objects: list[ObjectScores]) -> dict[str, float]:
    """Returns the means of `ObjectScores.summarize`, as the benchmark's tool takes and names them.

    If categories are known, it adds the means of the seen and of the unseen objects.
    """
    scorer, rows = get_scorer(objects[0].scorer), [scores.summarize() for scores in objects]
    summary = _average_rows(rows)
    groups = {
        name: _average_rows([row for x, row in zip(objects, rows, strict=True) if x.seen is seen])
        for name, seen in (("Seen", True), ("Unseen", False))
    }
    groups = {name: means for name, means in groups.items() if means}
    if not scorer.averages_groups:
        means = {f"{x}-{name}": groups[name][f"{x}-Mean"] for name in groups for x in "JF"}
        summary |= ({"G": sum(means.values()) / 4} if len(groups) == 2 else {}) | means
    elif groups:
        summary = _average_rows(list(groups.values())) | {
            f"{x}-{name.lower()}-Mean": groups[name][f"{x}-Mean"] for name in groups for x in "JFV"
        }
    else:  # the official names would misstate these means
        summary = {
            name.replace("-Mean", "-Pooled") if name in scorer.columns else name: value
            for name, value in summary.items()
        }
    first_names = (scorer.main_metrics[0], *scorer.columns)
    return {name: summary[name] for name in first_names if name in summary} | summary


def list_main_metrics(objects: list[ObjectScores]) -> list[str]:
    """Returns the keys of `summarize_scores` for a table: the headline first, requested last."""
    requested = (name for scores in objects for name in scores.requested)
    names = dict.fromkeys((*get_scorer(objects[0].scorer).main_metrics, *requested))
    summary = summarize_scores(objects)
    return [name for name in names if name in summary]


def compute_headline_terms(objects: list[ObjectScores]) -> tuple[np.ndarray, np.ndarray]:
    """Returns values and weights, both float [object], whose weighted mean is the headline."""
    headline = list_main_metrics(objects)[0]
    values = [row.get(headline, row["J&F-Mean"]) for row in map(ObjectScores.summarize, objects)]
    weights = np.ones(len(objects))
    if headline == "G" or get_scorer(objects[0].scorer).averages_groups:
        is_seen = np.array([scores.seen is True for scores in objects])
        weights /= np.where(is_seen, is_seen.sum(), (~is_seen).sum())
    return np.array(values), weights


def _average_rows(rows: list[dict[str, float]]) -> dict[str, float]:
    """Returns the mean of each key over the rows that have it."""
    names = dict.fromkeys(name for row in rows for name in row)
    return {name: float(np.mean([row[name] for row in rows if name in row])) for name in names}


def _skip_redundant_artifact_checks(task: Task) -> Task:
    """Skips the search for artifacts in gray files that have only the first annotation's ids.

    The search costs several times the decoding. It is skipped only if it found no artifact in the
    first annotation, which would share the later ones' resampling or compression.
    """
    sequence = task.sequence
    if sequence.decode_mask is not read_mask or task.has_overlaps or len(task.targets) < 2:
        return task
    source = sequence.masks[sequence.annotated[0]]
    first_image = open_image(source.read_bytes(), str(source))
    if first_image.mode != "L":
        return task
    first_mask, first_levels = sequence.mask(sequence.annotated[0]), np.asarray(first_image)
    if not np.array_equal(np.where(first_mask.void, VOID, first_mask.ids), first_levels):
        return task
    known_levels, has_void = set(list_values(first_levels)), bool(first_mask.void.any())

    def decode_mask(data: bytes, name: str) -> Mask:
        image = open_image(data, name)
        if (image.mode, image.format) == ("L", first_image.format):
            levels = np.asarray(image)
            if known_levels.issuperset(list_values(levels)):
                return make_literal_mask(levels, has_void)
        return read_mask(data, name)

    decode_result = sequence.decode_result or partial(read_mask, is_prediction=True)
    sequence = dataclasses.replace(sequence, decode_mask=decode_mask, decode_result=decode_result)
    return dataclasses.replace(task, sequence=sequence)


def _score_file(reader: ResultReader, metrics: Sequence[Metric], index: int) -> FrameScores:
    results = reader.read_masks(index, reader.task.scored[index])
    return score_frame(reader.task, index, results, metrics)


def _score_object(metric: Metric, values: list[Any], scores: ObjectScores) -> dict[str, float]:
    """Returns the finite scores of `metric` by name, from its per-frame `values`."""
    result = metric.score_object(values, np.array(scores.j), np.array(scores.f))
    results = result if isinstance(result, Mapping) else {metric.name: result}
    if not all(isinstance(k, str) and isinstance(v, Real | None) for k, v in results.items()):
        raise InputError(
            f"score_object of the metric {metric.name!r} must return a number, a dict of numbers "
            f"by name, or None, not {result!r}"
        )
    return {k: float(v) for k, v in results.items() if v is not None and math.isfinite(v)}


def _add_stability(
    objects: list[ObjectScores], reader: ResultReader, executor: Executor
) -> list[ObjectScores]:
    """Adds T, over consecutive results from an object's first scored frame to its last."""
    task = reader.task

    def measure_stability(scores: ObjectScores) -> ObjectScores:
        first, last = (task.sequence.frame_names.index(scores.frames[end]) for end in (0, -1))
        indices = (index for index in task.sequence.result_frames if first <= index <= last)
        masks = (reader.read_masks(index, [scores.id])[scores.id] for index in indices)
        costs = [
            stability.compute_matching_cost(previous, current)
            for previous, current in itertools.pairwise(
                map(stability.compute_shape_contexts, masks)
            )
            if previous is not None and current is not None
        ]
        return dataclasses.replace(scores, t=float(np.mean(costs)) if costs else None)

    return list(executor.map(measure_stability, objects))


def _count_usable_cpus() -> int:
    """Returns the size of this process's CPU affinity set, which a scheduler may restrict."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
