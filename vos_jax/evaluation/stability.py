"""Temporal stability T (Perazzi et al. 2016): how much a contour changes from frame to frame."""

import cv2
import numpy as np

_SPACING = 3  # pixels between contour points, and the tolerance of the polygon approximation
_MAX_POINTS = 200  # matching takes time quadratic in the point count
_ANGLES = 12
_RADII = np.geomspace(1 / 8, 2, 5)  # the rings' outer edges, in mean distances between points


def compute_shape_contexts(mask: np.ndarray) -> np.ndarray | None:
    """Returns [point, 60]: a log-polar histogram of the longest contour around each point.

    Returns None if `mask` (bool [H, W]) has no contour of at least three points.
    """
    points = _sample_contour_points(mask)
    if points is None:
        return None
    offsets = points[None] - points[:, None]
    distances = np.abs(offsets)
    ring = np.searchsorted(_RADII, distances / distances.mean())
    # Straight edges lie exactly between two sectors: rounding must not decide their side.
    sector = np.floor(np.angle(offsets) / (2 * np.pi) * _ANGLES + 1e-6).astype(int) % _ANGLES
    is_counted = (ring < len(_RADII)) & ~np.eye(len(points), dtype=bool)
    counts = np.zeros((len(points), len(_RADII) * _ANGLES), np.float32)
    np.add.at(counts, (np.nonzero(is_counted)[0], (ring * _ANGLES + sector)[is_counted]), 1)
    return counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def compute_matching_cost(previous: np.ndarray, current: np.ndarray) -> float:
    """Returns the mean chi-squared cost, from 0 to 1, of matching two [point, 60] arrays."""
    a, b = previous[:, None], current[None]
    costs = 0.5 * ((a - b) ** 2 / (a + b + 1e-12)).sum(axis=2, dtype=np.float64)
    # Contours are closed: start at the cyclic shift with the lowest cost under uniform alignment.
    rows, columns = costs.shape
    aligned_columns = (np.arange(rows) * columns // rows + np.arange(columns)[:, None]) % columns
    start = int(costs[np.arange(rows), aligned_columns].sum(axis=1).argmin())
    return compute_warping_cost(np.roll(costs, -start, axis=1))


def compute_warping_cost(costs: np.ndarray) -> float:
    """Returns the mean of `costs` [row, column] along the optimal dynamic time warping path."""
    total = np.full((len(costs) + 1, costs.shape[1] + 1), np.inf)
    total[0, 0] = 0
    for row, cost in enumerate(costs):
        entry_cost = np.minimum(total[row, :-1], total[row, 1:]) + cost
        cumulative_cost = np.cumsum(cost)  # turns the steps within a row into a running minimum
        total[row + 1, 1:] = cumulative_cost + np.minimum.accumulate(entry_cost - cumulative_cost)
    (i, j), pair_count = costs.shape, 0
    while i or j:
        i, j = min((i - 1, j - 1), (i - 1, j), (i, j - 1), key=total.__getitem__)
        pair_count += 1
    return float(total[-1, -1] / pair_count)


def _sample_contour_points(mask: np.ndarray) -> np.ndarray | None:
    """Returns evenly spaced points x + iy on the longest contour, or None for under three."""
    contours, _ = cv2.findContours(mask.view(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_NONE)
    if not contours:
        return None
    polygon = cv2.approxPolyDP(max(contours, key=len), _SPACING, closed=True)[:, 0]
    corners = np.append(polygon, polygon[:1], axis=0) @ np.array([1, 1j])
    arc_lengths = np.append(0, np.cumsum(np.abs(np.diff(corners))))
    count = min(int(arc_lengths[-1] / _SPACING), _MAX_POINTS)
    if count < 3:
        return None
    return np.interp(np.linspace(0, arc_lengths[-1], count, endpoint=False), arc_lengths, corners)
