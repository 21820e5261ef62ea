"""Region similarity J and boundary accuracy F, and the base class of further metrics."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from vos_jax.registry import Registrable, Registry

_BOUNDARY_TOLERANCE = 0.008  # of the frame's diagonal
_CHUNK_SIZE = 2**11  # boundary pixels that are matched at once, which limits memory


class Metric(Registrable):
    """A score of one object. Register a subclass in `METRICS`, and name it after `--metrics`."""

    def score_frame(self, ground_truth: np.ndarray, result: np.ndarray) -> Any:
        """Returns the object's value on one frame; None by default. Threads call it concurrently.

        Args:
          ground_truth: bool [H, W].
          result: bool [H, W].
        """

    def score_object(
        self, values: list[Any], j: np.ndarray, f: np.ndarray
    ) -> float | Mapping[str, float | None] | None:
        """Returns the object's score, several scores by name, or None if it is undefined.

        By default, it is the mean of the `values` that are not None.

        Args:
          values: the result of `score_frame` on each scored frame, in time order.
          j: float [frame], J on the same frames.
          f: float [frame], F on the same frames.
        """
        defined_values = [value for value in values if value is not None]
        return float(np.mean(defined_values)) if defined_values else None


METRICS = Registry[Metric]("metric", "METRICS")


class Statistics(NamedTuple):
    mean: float
    recall: float  # the fraction of frames above 0.5
    decay: float  # the first quarter's mean minus the last quarter's


def compute_j_and_f(ground_truth: np.ndarray, result: np.ndarray) -> tuple[float, float]:
    """Returns the DAVIS 2017 tool's J and F of one object, from two bool [H, W] masks."""
    radius = math.ceil(get_boundary_tolerance(ground_truth.shape))
    expected, actual = _crop_masks(ground_truth, result)
    return compute_j(expected, actual), _compute_boundary_f(expected, actual, radius)


def compute_j(ground_truth: np.ndarray, result: np.ndarray, smoothing: int = 0) -> float:
    """Returns the intersection over the union, or 1 if both are empty.

    Args:
      ground_truth: bool [H, W].
      result: bool [H, W].
      smoothing: the pixel count that is added to both the intersection and the union.
    """
    union = np.count_nonzero(ground_truth | result) + smoothing
    return float((np.count_nonzero(ground_truth & result) + smoothing) / union) if union else 1.0


def compute_f(ground_truth: np.ndarray, result: np.ndarray, radius: float) -> float:
    """Returns the F-measure of the boundary pixels, or 1 if both masks are empty.

    Args:
      ground_truth: bool [H, W].
      result: bool [H, W].
      radius: the distance in pixels within which boundaries match.
    """
    return _compute_boundary_f(*_crop_masks(ground_truth, result), radius)


def get_boundary_tolerance(shape: tuple[int, ...]) -> float:
    """Returns F's radius in pixels for a frame of `shape` [H, W], before it is rounded up."""
    return _BOUNDARY_TOLERANCE * math.sqrt(shape[0] ** 2 + shape[1] ** 2)


def describe_statistics(name: str, scores: Sequence[float] | np.ndarray) -> dict[str, float]:
    """Returns `compute_statistics(scores)` as "<name>-Mean", "<name>-Recall" and "<name>-Decay"."""
    return {f"{name}-{k.title()}": v for k, v in compute_statistics(scores)._asdict().items()}


def describe_j_and_f(j: np.ndarray, f: np.ndarray) -> dict[str, float]:
    """Returns the DAVIS tool's seven columns from one object's `j` and `f`, both [frame]."""
    statistics = describe_statistics("J", j) | describe_statistics("F", f)
    return {"J&F-Mean": (statistics["J-Mean"] + statistics["F-Mean"]) / 2} | statistics


def compute_statistics(scores: Sequence[float] | np.ndarray) -> Statistics:
    """Returns the mean, recall and decay of one object's per-frame scores."""
    values = np.asarray(scores)
    edges = _compute_quarter_edges(len(values))
    decay = values[: edges[1] + 1].mean() - values[edges[3] :].mean()
    return Statistics(float(values.mean()), float((values > 0.5).mean()), float(decay))


@functools.cache
def _compute_quarter_edges(frame_count: int) -> list[int]:
    """Returns the five inclusive edges of the official tool's bins."""
    return (np.round(np.linspace(1, frame_count, 5) + 1e-10).astype(int) - 1).tolist()


def _crop_masks(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Crops two bool [H, W] masks to a box that contains both of their boundaries."""
    x, y, width, height = cv2.boundingRect((first | second).view(np.uint8))
    box = np.s_[max(y - 1, 0) : y + height + 1, max(x - 1, 0) : x + width + 1]
    return first[box], second[box]


def _compute_boundary_f(ground_truth: np.ndarray, result: np.ndarray, radius: float) -> float:
    expected, actual = _find_boundary(ground_truth), _find_boundary(result)
    if not expected.any() or not actual.any():
        return float(expected.any() == actual.any())
    precision = _compute_matched_fraction(actual, expected, radius)
    recall = _compute_matched_fraction(expected, actual, radius)
    return 2 * precision * recall / (precision + recall) if precision + recall else 0.0


def _find_boundary(mask: np.ndarray) -> np.ndarray:
    """Returns bool [H, W]: the pixels that differ from their east, south or southeast neighbor."""
    boundary = np.zeros(mask.shape, bool)
    boundary[:, :-1] = mask[:, :-1] ^ mask[:, 1:]
    boundary[:-1] |= mask[:-1] ^ mask[1:]
    boundary[:-1, :-1] |= mask[:-1, :-1] ^ mask[1:, 1:]
    return boundary


def _compute_matched_fraction(boundary: np.ndarray, other: np.ndarray, radius: float) -> float:
    """Returns the fraction of the pixels of `boundary` within `radius` of a pixel of `other`.

    This equals a dilation of `other` by a disk, which would cost the disk's area for every pixel.
    """
    size, rows, columns, weights = _compute_disk_corners(radius)
    margins = (size // 2, (size - 1) // 2) * 2
    integral = cv2.integral(cv2.copyMakeBorder(other.view(np.uint8), *margins, cv2.BORDER_CONSTANT))
    offsets = rows * integral.shape[1] + columns
    indices = np.flatnonzero(boundary > other)  # the remaining pixels match themselves
    indices += indices // boundary.shape[1] * size  # the rows of `integral` are longer
    unmatched_count = 0
    for start in range(0, len(indices), _CHUNK_SIZE):
        corners = integral.take(offsets[:, None] + indices[start : start + _CHUNK_SIZE])
        unmatched_count += int(np.count_nonzero(np.einsum("c,cp->p", weights, corners) == 0))
    pixel_count = np.count_nonzero(boundary)
    return float((pixel_count - unmatched_count) / pixel_count)


@functools.cache
def _compute_disk_corners(radius: float) -> tuple[int, np.ndarray, np.ndarray, np.ndarray]:
    """Returns the size of a disk, and the rows, columns and weights [corner] of its corners.

    The weighted sum of an integral image at the corners is the image's sum over the disk. The disk
    is scikit-image's, which is off-center for a fractional `radius`.
    """
    offsets = np.arange(-radius, radius + 1)
    disk = (offsets**2 + offsets[:, None] ** 2 <= radius**2).astype(np.int32)
    weights = np.diff(np.diff(np.pad(disk, 1), axis=0), axis=1)
    rows, columns = np.nonzero(weights)
    return len(disk), rows, columns, weights[rows, columns]
