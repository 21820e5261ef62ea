"""Merges the stray pixels that an eraser or rounding leaves in a mask with hard edges."""

import numpy as np

from data_pipelines.masks.artifacts import MIN_COUNT, find_runs
from data_pipelines.masks.palette import (
    DISTINCT_DISTANCE,
    INVISIBLE_DISTANCE,
    MAX_ROUNDING_ERROR,
    MIN_VISIBLE_LEVEL,
    compute_color_distance,
    compute_min_distance,
)

RESIDUE_AREA_FRACTION = 0.01  # of the smallest object


def remove_residue(
    labels: np.ndarray, colors: np.ndarray, may_be_lossy: bool = False
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Merges stray colors into similar ones.

    Args:
      labels: integer [H, W], indices into `colors`.
      colors: [n, C].
      may_be_lossy: whether large areas near black may be rounding errors too, and not ids.

    Returns:
      The remaining labels and colors, and whether one of them is ambiguous: residue or an object.
    """
    if not 2 < len(colors) <= 64:  # with more colors, similar ones are noise or ids
        return labels, colors, False
    count, distances = len(colors), compute_color_distance(colors[:, None], colors)
    starts, lengths = find_runs(labels)
    rows = labels.take(starts)
    areas = np.bincount(rows, lengths)
    has_small_ids = distances.max() <= INVISIBLE_DISTANCE
    if has_small_ids and areas.min() >= MIN_COUNT:
        return labels, colors, False
    columns = labels.T.take(find_runs(labels.T)[0])
    runs = np.concatenate([rows, columns], dtype=int)
    contacts = np.bincount(runs[1:] * count + runs[:-1], minlength=count**2).reshape(count, count)
    contacts = (contacts + contacts.T) * (distances > 0)
    if has_small_ids:  # resampling leaves a few pixels that are off by 1 on the edge of an object
        is_target = (contacts > 1) & (distances == 1) & (areas > MIN_COUNT**2) & colors.any(axis=1)
        is_stray = (areas < MIN_COUNT) & is_target.any(axis=1) & (np.sign(contacts).sum(axis=1) > 1)
        return labels, colors, bool(is_stray.any())
    run_counts = np.bincount(rows), np.bincount(columns)
    is_speckle = areas < 1.25 * np.minimum(*run_counts)
    is_binary = distances.max() == 255 and np.count_nonzero(~is_speckle) == 2
    tolerances = np.where(is_speckle & is_binary, MIN_VISIBLE_LEVEL - 1, INVISIBLE_DISTANCE)
    # A faint color is thin or tiny, and lies mostly inside a similar one.
    max_areas = np.maximum(2 * np.maximum(*run_counts), RESIDUE_AREA_FRACTION * np.sort(areas)[-2])
    is_inside = 2 * contacts > contacts.sum(axis=1, keepdims=True)
    is_faint = (areas <= max_areas)[:, None] & is_inside & (distances <= DISTINCT_DISTANCE)
    targets = np.argmax(((distances <= tolerances[:, None]) | is_faint) * areas, axis=1)
    heads, table = np.unique(targets, return_inverse=True)
    # Residue requires a few clearly distinct colors, which were chosen for display.
    if not 1 < len(heads) < count or compute_min_distance(colors[heads]) <= DISTINCT_DISTANCE:
        return labels, colors, False
    errors = distances[np.arange(count), targets]
    is_small = areas < max(MIN_COUNT, RESIDUE_AREA_FRACTION * areas[heads].min())
    is_stray = (errors == 0) | (is_small & (errors <= tolerances))
    if is_stray.all():
        return np.uint8(table)[rows].repeat(lengths).reshape(labels.shape), colors[heads], False
    # Consecutive levels are ids, unless they are paint: a visible color, or white.
    min_level = MIN_VISIBLE_LEVEL if colors.shape[1] > 1 else 255 - MAX_ROUNDING_ERROR
    is_paint = may_be_lossy | (colors[:, :3].max(axis=1) >= min_level)
    is_explained = is_stray | is_faint.any(axis=1) | (is_paint & (errors <= MAX_ROUNDING_ERROR))
    is_numbering = INVISIBLE_DISTANCE < errors.max() < count
    return labels, colors, bool(is_explained.all() and not is_numbering)
