"""Selects the pixels that a corrective click may change. All planes have the frame's size."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np

from data_pipelines.prompts import Point

_MAX_REMOVED_LOGIT_RATIO = 1.1  # of a removed pixel's tracked logit to the clicked pixel's
_MAX_RIVAL_LOGIT_RATIO = 2 / 3  # of another object's scaled logit to the proposal's, at a click
_MAX_UNCERTAIN_FRACTION = 0.05  # of a mask; changing it cannot lower the mask's IoU by more


def merge_clicked_region(mask: np.ndarray, proposal: np.ndarray, click: Point) -> np.ndarray:
    """Returns `mask` with the connected addition or removal of `proposal` that contains `click`.

    Args:
      mask: bool [y, x].
      proposal: bool [y, x].
      click: a pixel (x, y) of both.
    """
    unclicked = (mask != proposal) * (mask + np.uint8(1))  # 1 for an addition, 2 for a removal
    if get_pixel(unclicked, click):
        cv2.floodFill(unclicked, None, (int(click[0]), int(click[1])), (0,), flags=8)
    return np.where(unclicked, mask, proposal)


def find_certain_pixels(logits: np.ndarray, click: Point) -> np.ndarray:
    """Returns bool [y, x]: the pixels that the negative `click` may not remove.

    A click on an uncertain pixel is no evidence against the confident part of the mask.

    Args:
      logits: [y, x]; the tracked logits.
      click: a pixel (x, y) of `logits`.
    """
    return logits > _MAX_REMOVED_LOGIT_RATIO * max(get_pixel(logits, click), 0)


def find_rival_pixels(logits: np.ndarray, rival_logits: np.ndarray, click: Point) -> np.ndarray:
    """Returns bool [y, x]: the pixels that the positive `click` may not take from another object.

    The higher logit wins, as in tracking. If `click` is on the rival, the rival's logits are scaled
    down until it loses the clicked pixel by a margin. So a confident proposal takes a whole part,
    and an uncertain one only the pixels that the rival holds about as weakly as the clicked pixel.

    Args:
      logits: [y, x]; the clicked object's, after the click.
      rival_logits: [y, x]; the other object's tracked logits.
      click: a pixel (x, y) of both.
    """
    weight = 1.0
    if (rival_logit := get_pixel(rival_logits, click)) > 0:
        weight = np.clip(_MAX_RIVAL_LOGIT_RATIO * get_pixel(logits, click) / rival_logit, 0, 1)
    margins = logits - weight * rival_logits
    return margins < min(get_pixel(margins, click), 0)


def limit_uncertain_edit(mask: np.ndarray, edited: np.ndarray, click: Point) -> np.ndarray:
    """Returns `mask` with a bounded number of the changes in `edited`: the nearest to `click`.

    The bound is `_MAX_UNCERTAIN_FRACTION` of `mask`. A click far outside `mask` shows that much of
    the object is missing, so it may add the area of the disk that reaches `mask`.

    Args:
      mask: bool [y, x].
      edited: bool [y, x]; `mask` after `click`, which changed its own pixel.
      click: a pixel (x, y) of both.
    """
    max_area = _MAX_UNCERTAIN_FRACTION * np.count_nonzero(mask)
    if not get_pixel(mask, click):
        max_area = max(max_area, np.pi * measure_depth(mask, click) ** 2)
    if np.count_nonzero(is_changed := edited != mask) <= max_area:
        return edited
    distances = _compute_squared_distances(mask.shape, click)
    is_near = distances < max(np.sort(distances[is_changed])[int(max_area)], 1)
    return merge_clicked_region(mask, np.where(is_near, edited, mask), click)


def find_nearest_pixels(
    size: tuple[int, ...], click: Point, other_clicks: Sequence[Point]
) -> np.ndarray:
    """Returns bool `size`: the pixels that are nearer to `click` than to all `other_clicks`."""
    distances, is_nearest = _compute_squared_distances(size, click), np.ones(size, bool)
    for other_click in other_clicks:
        is_nearest &= distances < _compute_squared_distances(size, other_click)
    return is_nearest


def measure_depth(mask: np.ndarray, click: Point) -> float:
    """Returns the distance in pixels from `click` to the boundary of bool `mask`, or FLT_MAX."""
    region = (mask == get_pixel(mask, click)).astype(np.uint8)
    return float(get_pixel(cv2.distanceTransform(region, cv2.DIST_L2, 3), click))


def get_pixel(plane: np.ndarray, point: Point) -> Any:
    """Returns the value of `plane` [y, x] at `point` (x, y)."""
    return plane[int(point[1]), int(point[0])]


def _compute_squared_distances(size: tuple[int, ...], point: Point) -> np.ndarray:
    y, x = np.indices(size, np.int32, sparse=True)
    return (y - int(point[1])) ** 2 + (x - int(point[0])) ** 2
