"""Decides whether an image's colors are all objects, or include artifacts.

The evidence is the runs of equal pixels in rows and columns.
"""

from typing import Literal, NamedTuple

import cv2
import numpy as np

from data_pipelines.masks.mask import list_values
from data_pipelines.masks.palette import (
    MAX_COLOR_COUNT,
    MAX_ROUNDING_ERROR,
    MIN_VISIBLE_LEVEL,
    compute_color_distance,
    compute_min_distance,
    fit_blend,
    pack_colors,
)

MIN_COUNT = 4  # fewer pixels or edges than this occur by chance
_MAX_NARROW_LENGTH = 4  # pixels: an intermediate id, after an enlargement by 8
_MIN_ELONGATION = 12  # run count squared over area: 4 for a square, and 5 for a disk
_MIN_BLEND_FRACTION = 0.4  # of the runs or edges: the others lie along an edge, or missed a blend
_MIN_ARTIFACT_FRACTION = 1 / 32  # of the edges: an occluded object can leave a few slivers
_MAX_POSTERIZED_COUNT = 16  # more colors than this, with blends among them, are a gradient
_CELL_SIZE = 4  # pixels: a downscaled mask has a blend at least this often along an edge
_MIN_DITHER_AREA = 256  # pixels: the gaps of a small object may be its shape
_MAX_JPEG_MISMATCH = 1 / 32  # of the pixels: clipping at 0 changes a few


def index_colors(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns labels [H, W] and the sorted distinct colors [n, C] of `pixels` [H, W, C]."""
    values = pack_colors(pixels)
    if values.dtype == np.uint8:
        levels = list_values(values)
        if len(levels) <= 2:  # a comparison is faster than a lookup
            return (values > levels[0]).view(np.uint8), levels[:, None]
        return cv2.LUT(values, np.uint8(levels.searchsorted(np.arange(256)))), levels[:, None]
    starts, lengths = find_runs(values)
    _, first_runs, labels = np.unique(values.take(starts), return_index=True, return_inverse=True)
    labels = labels.astype(np.min_scalar_type(len(first_runs) - 1)).repeat(lengths)
    return labels.reshape(values.shape), pixels[np.divmod(starts[first_runs], values.shape[1])]


def find_runs(lines: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the flat index and the length of each run of equal values in `lines` [line, x]."""
    if lines.flags.f_contiguous and lines.dtype == np.uint8:
        lines = cv2.transpose(lines.T)  # comparing a transposed view is several times slower
    is_start = np.ones(lines.shape, bool)
    is_start[:, 1:] = lines[:, 1:] != lines[:, :-1]
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=lines.size)


class _Runs(NamedTuple):
    """The runs of equal labels in a set of lines. Each field is [run]."""

    labels: np.ndarray
    lengths: np.ndarray
    lines: np.ndarray
    offsets: np.ndarray  # of the run in its line
    is_edge: np.ndarray  # whether a run precedes it in its line
    steps: np.ndarray  # the change in the sum of the channels from that run
    is_ramp: np.ndarray  # narrow, and a blend of its neighbors
    is_noise: np.ndarray  # narrow, and a ripple or dither
    is_transition: np.ndarray  # a ramp, noise, or a wide blend


def _classify_runs(lines: np.ndarray, colors: np.ndarray) -> _Runs:
    """Finds the runs of `lines` [line, x], which index `colors` [n, C]."""
    starts, lengths = find_runs(lines)
    line_indices, offsets = np.divmod(starts, lines.shape[1])
    labels = lines[line_indices, offsets]
    colors = colors[labels]
    before, after = np.roll(colors, 1, axis=0), np.roll(colors, -1, axis=0)
    weight, error = fit_blend(colors, before, after)
    contrast, is_narrow = compute_color_distance(before, after), lengths <= _MAX_NARROW_LENGTH
    is_inner = (offsets > 0) & (offsets + lengths < lines.shape[1])
    is_ramp = is_inner & is_narrow & (error <= (contrast + 2) / 4)  # allows for overshoot
    # Any two gray levels have a blend between them, so a wide gray band must be near the midpoint.
    max_offset = 0.15 if colors.shape[1] == 1 else 0.45
    is_band = is_inner & (abs(weight - 0.5) < max_offset) & (error <= contrast / 8)
    is_faint = 4 * np.maximum(error, contrast) <= colors.max()
    is_ripple = is_faint & (before.max(axis=1) >= MIN_VISIBLE_LEVEL)
    is_dither = np.roll(is_narrow, 1) & np.roll(is_narrow, -1) & (colors.max() >= MIN_VISIBLE_LEVEL)
    is_noise = is_inner & is_narrow & (is_ripple | is_dither)
    steps = colors.sum(axis=1, dtype=int) - before.sum(axis=1, dtype=int)
    is_transition = is_ramp | is_noise | is_band
    return _Runs(
        labels, lengths, line_indices, offsets, offsets > 0, steps, is_ramp, is_noise, is_transition
    )


def _has_ramps_on_all_sides(directions: list[_Runs], min_fraction: float) -> bool:
    """Returns whether `min_fraction` of the rising and of the falling edges are ramps."""
    fractions = [
        (runs.is_ramp | np.roll(runs.is_ramp, 1))[is_side].mean()
        for runs in directions
        for is_side in runs.is_edge & np.stack([runs.steps > 0, runs.steps <= 0])
        if is_side.sum() > MIN_COUNT
    ]
    return len(fractions) > 2 and min(fractions) > min_fraction  # a grid of ids rises on two sides


def has_interpolated_ids(ids: np.ndarray) -> bool:
    """Returns whether the edges of `ids` [H, W] pass through other ids, or are lined with them."""
    soft_side_count = 0
    for lines in (ids, ids.T):
        sample = np.ascontiguousarray(lines[:: 1 + len(lines) // 64])
        starts, lengths = find_runs(sample)
        labels, is_narrow = sample.take(starts), lengths[1:-1] <= _MAX_NARROW_LENGTH
        # A reduction leaves intermediate ids on few edges, but scatters them, unlike a thin object.
        slivers = labels[1:-1][is_narrow & (labels[:-2] != labels[2:])]
        run_counts = np.bincount(labels)
        is_sliver = np.bincount(slivers, None, len(run_counts)) > _MIN_BLEND_FRACTION * run_counts
        if any(_is_scattered(ids == label) for label in 1 + np.flatnonzero(is_sliver[1:])):
            return True
        for is_side in (labels[1:] > labels[:-1], labels[1:] < labels[:-1]):
            edge_count = int(is_side.sum())
            ramp_count = int(np.sum(is_narrow & is_side[1:] & is_side[:-1]))  # of two steps
            soft_side_count += 2 * ramp_count > max(_MIN_BLEND_FRACTION * edge_count, MIN_COUNT)
        if not soft_side_count:
            break
    return soft_side_count > 2  # a grid of ids rises on two sides


def _is_scattered(region: np.ndarray) -> bool:
    """Returns whether `region`, bool [H, W], has many components, all of them one pixel thick."""
    is_thin = not cv2.erode(region.view(np.uint8), np.ones((2, 2)), borderValue=0).any()
    return is_thin and cv2.connectedComponents(region.view(np.uint8))[0] > MIN_COUNT**2


def has_artifacts(labels: np.ndarray, colors: np.ndarray) -> bool:
    """Returns whether `classify_edges` finds the edges of `labels` and `colors` soft."""
    return classify_edges(labels, colors) == "soft"


def classify_edges(labels: np.ndarray, colors: np.ndarray) -> Literal["hard", "mixed", "soft"]:
    """Looks for colors that exist only as transitions: elongated or scattered blends, or noise.

    In contrast, a tiny object is compact, and a thin one is seldom a blend of its two sides.

    Args:
      labels: integer [H, W], indices into `colors`.
      colors: [n, C].

    Returns:
      "hard" without such colors. "soft" if they are spread over the edges, as after resampling or
      compression. "mixed" if they are confined to a part of the edges, as thin objects are too.
    """
    if not 2 < len(colors) <= 16 * MAX_COLOR_COUNT:
        return "soft" if len(colors) > 2 else "hard"
    rows, columns = directions = [_classify_runs(lines, colors) for lines in (labels, labels.T)]
    has_both_directions = all(
        runs.is_transition.sum() >= min(_MIN_ARTIFACT_FRACTION * runs.is_edge.sum(), MIN_COUNT)
        for runs in directions
    )
    areas = np.bincount(rows.labels, rows.lengths, len(colors))
    is_photograph = np.count_nonzero(areas == 1) > 256  # its colors do not recur
    if has_both_directions and (is_photograph or _has_ramps_on_all_sides(directions, 0.75)):
        return "soft"
    runs = _Runs(*map(np.concatenate, zip(*directions, strict=True)))
    run_counts, narrow_counts, transition_counts = (
        np.bincount(runs.labels, weights, len(colors))
        for weights in (None, runs.is_ramp | runs.is_noise, runs.is_transition)
    )
    is_elongated = run_counts**2 > _MIN_ELONGATION * areas
    is_artifact = narrow_counts > _MIN_BLEND_FRACTION * run_counts
    is_artifact |= transition_counts > 2 * _MIN_BLEND_FRACTION * run_counts
    is_artifact &= is_elongated
    if (
        run_counts[is_artifact].sum() <= _MIN_ARTIFACT_FRACTION * runs.is_edge.sum()
        or 2 * is_artifact.sum() < is_elongated.sum() - MIN_COUNT
    ):
        return "hard"
    if not has_both_directions:
        return "mixed"
    visible = colors[colors.max(axis=1) >= MIN_VISIBLE_LEVEL]
    if len(colors) > _MAX_POSTERIZED_COUNT or compute_min_distance(visible) <= MAX_ROUNDING_ERROR:
        return "soft"
    # One connected region of one color is likelier an object, unless it is a complete outline.
    region_count = cv2.connectedComponents(is_artifact[labels].view(np.uint8))[0] - 1
    min_coverage = 0.9 if is_artifact.sum() == region_count == 1 else 0.5
    is_blend = is_artifact[runs.labels] & runs.is_transition
    y, x = np.r_[rows.lines, columns.offsets], np.r_[rows.offsets, columns.lines]
    cells = y // _CELL_SIZE * labels.shape[1] + x // _CELL_SIZE
    return "soft" if _compute_edge_coverage(runs, is_blend, cells) >= min_coverage else "mixed"


def _compute_edge_coverage(runs: _Runs, is_blend: np.ndarray, cells: np.ndarray) -> float:
    """Returns the fraction of edge contrast in the `cells` [run] that have an `is_blend` run."""
    is_soft = is_blend | np.roll(is_blend, 1)  # the edges on both sides of a run
    # A step of 1 has no room for a blend, so it is no evidence of a hard edge.
    weights = abs(runs.steps) * runs.is_edge * (is_soft | (abs(runs.steps) > 1))
    return weights[np.isin(cells, cells[is_soft])].sum() / max(weights.sum(), 1)


def is_dithered(foreground: np.ndarray) -> bool:
    """Returns whether `foreground`, bool [H, W], is a field of dots instead of solid regions."""
    closed = cv2.morphologyEx(foreground.view(np.uint8), cv2.MORPH_CLOSE, np.ones((5, 5)))
    area = np.count_nonzero(foreground)
    return bool(np.count_nonzero(closed) - area > max(area / 4, _MIN_DITHER_AREA))


def is_decoded_jpeg(levels: np.ndarray, is_soft: bool) -> bool:
    """Returns whether JPEG encoding reproduces the edges of `levels`, uint8 [H, W].

    Encoding a decoded 8x8 block again at its quality reproduces it, and alters a drawn one. The
    exceptions, which need an overshoot as further evidence, are blocks with two levels and, above
    quality 90, boxes. Those qualities also reproduce any image that `is_soft`.
    """
    height, width = (size // 8 for size in levels.shape)
    grid = levels[: 8 * height, : 8 * width].reshape(height, 8, width, 8)
    tiles = np.ascontiguousarray(grid.swapaxes(1, 2)).reshape(-1, 64)
    patterns = np.unique(tiles[(tiles != tiles[:, :1]).any(axis=1)].view("V64"))
    strip = patterns[:: 1 + len(patterns) // 32].copy().view(np.uint8).reshape(-1, 8)
    level_counts = 1 + np.count_nonzero(np.diff(np.sort(strip.reshape(-1, 64))), axis=1)
    has_three_levels = bool((level_counts > 2).any())
    # An overshoot is a thin highest id, beside the previous id and within a block of its edge.
    peak = int(levels.max())
    is_peak, is_previous = levels == peak, (levels == peak - 1).view(np.uint8)
    has_overshoot = cv2.dilate(is_previous, np.ones((3, 3)))[is_peak].all() and (
        cv2.erode(levels, np.ones((17, 17)))[is_peak].max() < peak - 1
    )
    if not len(strip) or not (has_three_levels or has_overshoot):
        return False
    is_curved = np.diff(strip.reshape(-1, 8, 8), axis=1).any(axis=2).sum(axis=1).max() >= MIN_COUNT
    is_noisy = (is_curved and np.mean(level_counts > 2) > 1 / 4) or has_overshoot
    max_quality = 98 if has_three_levels and is_noisy and not is_soft else 90
    max_mismatch = _MAX_JPEG_MISMATCH * strip.size * has_three_levels
    qualities = range(30, max_quality + 1)
    files = (cv2.imencode(".jpg", strip, [cv2.IMWRITE_JPEG_QUALITY, q])[1] for q in qualities)
    decoded = (cv2.imdecode(file, cv2.IMREAD_GRAYSCALE) for file in files)
    return any(np.count_nonzero(x != strip) <= max_mismatch for x in decoded)
