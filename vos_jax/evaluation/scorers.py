"""Each benchmark's definitions of its metrics, which reproduce its official tool's numbers."""

import dataclasses
import itertools
import math
from collections.abc import Callable, Mapping

import numpy as np
from PIL import Image

from vos_jax.evaluation.metrics import (
    METRICS,
    Metric,
    compute_f,
    compute_j,
    compute_j_and_f,
    describe_j_and_f,
    describe_statistics,
    get_boundary_tolerance,
)
from vos_jax.settings import make_unknown_name_error

_DAVIS_COLUMNS = ("J&F-Mean", "J-Mean", "J-Recall", "J-Decay", "F-Mean", "F-Recall", "F-Decay")
_YOUTUBE_VOS_SHORT_SIDE = 360


@dataclasses.dataclass(frozen=True)
class Scorer:
    """How a benchmark scores. The defaults are those of DAVIS.

    Attributes:
      main_metrics: the summary's keys that papers report. The first that a run has is its headline.
      columns: the summary's keys in the official tool's table.
      compute_j_and_f: returns J and F from an object's ground truth and result, both bool [H, W].
      metrics: the scores other than J and F.
      averages_groups: whether a mean is that of the seen group's mean and the unseen group's.
    """

    main_metrics: tuple[str, ...] = ("J&F-Mean", "J-Mean", "F-Mean", "G")
    columns: tuple[str, ...] = _DAVIS_COLUMNS
    compute_j_and_f: Callable[[np.ndarray, np.ndarray], tuple[float, float]] = compute_j_and_f
    metrics: tuple[Metric, ...] = ()
    averages_groups: bool = False


def get_scorer(name: str) -> Scorer:
    """Returns the scorer that a `Rules.scorer` names."""
    if name not in _SCORERS:
        raise make_unknown_name_error("scorer", name, _SCORERS)
    return _SCORERS[name]


@METRICS.register("adaptive_boundary")
class AdaptiveBoundary(Metric):
    """MOSEv2's F, whose radius shrinks with the object, and its scores around disappearances."""

    def score_frame(self, ground_truth: np.ndarray, result: np.ndarray) -> tuple[float, bool]:
        radius = _compute_adaptive_radius(ground_truth)
        return compute_f(ground_truth, result, radius), bool(ground_truth.any())

    def score_object(
        self, values: list[tuple[float, bool]], j: np.ndarray, f: np.ndarray
    ) -> Mapping[str, float | None]:
        adaptive_f, is_visible = map(np.array, zip(*values, strict=True))
        j_and_f = (j + adaptive_f) / 2
        scores = {"J&F_new": j_and_f.mean(), "F_new": adaptive_f.mean()}
        # Each run of frames that starts with a change of visibility has the same weight.
        starts = np.flatnonzero(np.diff(is_visible)) + 1
        runs = list(itertools.pairwise([*starts, len(j)]))
        for name, visibility in (("disappear", False), ("reappear", True)):
            means = [j_and_f[a:b].mean() for a, b in runs if is_visible[a] == visibility]
            scores[f"{name}_J&F_new"] = np.mean(means) if means else None
        return scores


@METRICS.register("j_last")
class LastQuarterJ(Metric):
    """VOST's J on the last quarter of the scored frames, after the object's transformation."""

    def score_object(self, values: list[None], j: np.ndarray, f: np.ndarray) -> Mapping[str, float]:
        return describe_statistics("J_last", j[3 * len(j) // 4 :])


@METRICS.register("deviation")
class Deviation(Metric):
    """LVOS's V: the standard deviation of J&F over frames. Its tool rounds the variance."""

    def score_object(self, values: list[None], j: np.ndarray, f: np.ndarray) -> Mapping[str, float]:
        return {"V-Mean": math.sqrt(round(np.var((j + f) / 2), 4))}


class _FromFirstAppearance(Metric):
    """SA-V's J and F, which omit the frames before either mask first shows the object."""

    def score_frame(self, ground_truth: np.ndarray, result: np.ndarray) -> bool:
        return bool(ground_truth.any() or result.any())

    def score_object(self, values: list[bool], j: np.ndarray, f: np.ndarray) -> Mapping[str, float]:
        start = np.argmax(values)
        return describe_j_and_f(j[start:], f[start:])


def _compute_adaptive_radius(ground_truth: np.ndarray) -> float:
    radius = math.ceil(0.1 * math.sqrt(np.count_nonzero(ground_truth)))
    return min(radius, get_boundary_tolerance(ground_truth.shape))


def _compute_mosev2_j_and_f(ground_truth: np.ndarray, result: np.ndarray) -> tuple[float, float]:
    """MOSEv2's tool smooths J, and rounds F's radius up only if the adaptive radius is smaller."""
    radius = get_boundary_tolerance(ground_truth.shape)
    if _compute_adaptive_radius(ground_truth) < radius:
        radius = math.ceil(radius)
    return compute_j(ground_truth, result, smoothing=1), compute_f(ground_truth, result, radius)


def _compute_youtube_vos_j_and_f(
    ground_truth: np.ndarray, result: np.ndarray
) -> tuple[float, float]:
    """Returns J at the original size, and F at a short side of 360."""
    height, width = ground_truth.shape
    scale = _YOUTUBE_VOS_SHORT_SIDE / min(height, width)
    size = int(width * scale), int(height * scale)
    expected, actual = (
        np.asarray(Image.fromarray(mask.view(np.uint8)).resize(size, Image.Resampling.NEAREST)) > 0
        for mask in (ground_truth, result)
    )
    radius = math.ceil(get_boundary_tolerance(expected.shape))
    return compute_j(ground_truth, result), compute_f(expected, actual, radius)


_LVOS_POOLED = ("J&F-Pooled", "J-Pooled", "F-Pooled")  # without the list of unseen videos
_MOSEV2_COLUMNS = (
    *("J&F_new", "J-Mean", "F_new", "disappear_J&F_new", "reappear_J&F_new"),
    *("F-Mean", "J&F-Mean"),
)
_SCORERS = {
    "davis": Scorer(),
    "ytvos": Scorer(
        main_metrics=("G", "J&F-Mean", "J-Seen", "F-Seen", "J-Unseen", "F-Unseen"),
        compute_j_and_f=_compute_youtube_vos_j_and_f,
    ),
    "lvos": Scorer(
        main_metrics=(
            *("J&F-Mean", "J-seen-Mean", "F-seen-Mean", "J-unseen-Mean", "F-unseen-Mean"),
            *_LVOS_POOLED,
        ),
        columns=(
            "J&F-Mean",
            *(f"{name}{group}-Mean" for name in "JFV" for group in ("", "-seen", "-unseen")),
            *_LVOS_POOLED,
        ),
        metrics=(Deviation(),),
        averages_groups=True,
    ),
    "mosev2": Scorer(
        _MOSEV2_COLUMNS, _MOSEV2_COLUMNS, _compute_mosev2_j_and_f, (AdaptiveBoundary(),)
    ),
    "vost": Scorer(
        main_metrics=("J_last-Mean", "J-Mean"),
        columns=tuple(f"{x}-{y}" for x in ("J", "J_last") for y in ("Mean", "Recall", "Decay")),
        metrics=(LastQuarterJ(),),
    ),
    "sav": Scorer(metrics=(_FromFirstAppearance(),)),
}
