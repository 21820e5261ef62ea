"""Crop windows that follow the objects, so that a network's input resolution is spent on them.

A window or a box is float32 [2, 2]: its top left and bottom right corners, each (y, x) as fractions
of the frame. Its size depends on the object's size in pixels, and not on the frame's.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vos_jax.ops.target import get_scan_unroll
from vos_jax.slots import select_by_slot

FULL_FRAME_WINDOW = np.array([[0, 0], [1, 1]], np.float32)

# The margin on each side, as fractions of a box's extent and of the square root of its area.
_EXTENT_MARGIN, _CONTEXT_MARGIN = 0.12, 0.2
_MAX_ASPECT_RATIO = 2.4  # holds a whole frame of cinema footage
_MIN_SHRINK_FACTOR = 0.9  # per frame; a partly occluded object soon needs its full extent again
SEARCH_PERIOD = 2  # frames, from one search of the whole frame to the next
_SEARCH_GROWTH_FACTOR = 1.25
_MAX_GROUP_AREA_RATIO = 2.0  # of a shared window to the smallest window that it replaces


class Geometry(NamedTuple):
    """The pixel dimensions that windows depend on.

    Attributes:
      frame_size: float32 [2]; the frame's height and width.
      min_extent: float32 [2]; those of the smallest window.
    """

    frame_size: Array
    min_extent: Array

    def choose_windows(self, windows: Array, missed_frames: Array) -> Array:
        """Returns the windows [object, 2, 2] in which to look for the objects, inside the frame.

        A missing object is searched for near its latest mask and in the whole frame, alternately.
        A frame that is too elongated for one window is searched in tiles, the nearest first.

        Args:
          windows: [object, 2, 2], from `update_windows`.
          missed_frames: int32 [object]; the number of frames since the object's latest mask.
        """
        tile_extent = jnp.minimum(_MAX_ASPECT_RATIO * self.frame_size[::-1] / self.frame_size, 1)
        tile_count = jnp.ceil(1 / tile_extent - 1e-3)
        tile_index = (missed_frames[:, None] // SEARCH_PERIOD - 1) % (tile_count + 1)
        tile_start = jnp.where(
            tile_index == 0,
            jnp.clip(windows.mean(1) - tile_extent / 2, 0, 1 - tile_extent),
            (1 - tile_extent) * (tile_index - 1) / jnp.maximum(tile_count - 1, 1),
        )
        tiles = jnp.stack([tile_start, tile_start + tile_extent], 1)
        growth = jnp.where(missed_frames > 0, _SEARCH_GROWTH_FACTOR, 1)[:, None]
        nearby = self._fit_windows(windows.mean(1), _get_extent(windows) * growth)
        return select_by_slot(
            (missed_frames > 0) & (missed_frames % SEARCH_PERIOD == 0), tiles, nearby
        )

    def enclose_boxes(self, boxes: Array) -> Array:
        """Returns windows inside the frame for `boxes` [object, 2, 2], with their margins."""
        return self._fit_windows(boxes.mean(1), self._add_margin(boxes))

    def update_windows(self, windows: Array, boxes: Array, is_continued: Array) -> Array:
        """Returns windows [object, 2, 2] centered on the masks. They may exceed the frame.

        Args:
          windows: the previous result. An object whose mask is empty keeps it.
          boxes: [object, 2, 2]; from `locate_masks`.
          is_continued: bool [object]; whether the mask was tracked from the previous frame.
        """
        center = boxes.mean(1)
        motion = jnp.abs(center - windows.mean(1))
        extent = self._add_margin(boxes)
        smoothed = jnp.maximum(extent + motion, _MIN_SHRINK_FACTOR * _get_extent(windows))
        extent = select_by_slot(is_continued, smoothed, extent)
        updated = jnp.stack([center - extent / 2, center + extent / 2], 1)
        return select_by_slot(compute_area(boxes) > 0, updated, windows)

    def _add_margin(self, boxes: Array) -> Array:
        """Returns the extents [object, 2] of the windows for `boxes` [object, 2, 2]."""
        pixels = _get_extent(boxes) * self.frame_size
        context = jnp.sqrt(pixels.prod(1, keepdims=True))
        pixels += 2 * (_EXTENT_MARGIN * pixels + _CONTEXT_MARGIN * context)
        return jnp.maximum(pixels, self.min_extent) / self.frame_size

    def _fit_windows(self, center: Array, extent: Array) -> Array:
        """Returns windows inside the frame, for `center` and `extent` [object, 2]."""
        pixels = jnp.minimum(extent, 1) * self.frame_size
        pixels = jnp.maximum(pixels, pixels[:, ::-1] / _MAX_ASPECT_RATIO)
        extent = jnp.minimum(pixels / self.frame_size, 1)
        start = jnp.clip(center - extent / 2, 0, 1 - extent)
        return jnp.stack([start, start + extent], 1)


def group_windows(windows: Array, active: Array) -> tuple[Array, Array]:
    """Replaces similar windows by their union, so that their objects share one view.

    Args:
      windows: [object, 2, 2].
      active: bool [object]; the others join no group.

    Returns:
      The windows [object, 2, 2], and int32 [object]: the first object of each one's group.
    """

    def assign_object(groups: tuple[Array, Array], index: Array) -> tuple[tuple, Array]:
        unions, min_areas = groups  # by first object; the area is 0 where no group starts
        area = compute_area(windows[index])
        candidates = _compute_union(unions, windows[index])
        ratios = compute_area(candidates) / jnp.minimum(min_areas, area)
        is_joined = active[index] & (ratios.min() <= _MAX_GROUP_AREA_RATIO)
        group = jnp.where(is_joined, ratios.argmin(), index)
        is_updated = (indices == group) & active[index]
        min_area = jnp.where(is_joined, jnp.minimum(min_areas, area), area)
        unions = select_by_slot(is_updated, candidates, unions)
        return (unions, jnp.where(is_updated, min_area, min_areas)), group

    indices, initial = jnp.arange(len(windows)), (windows, jnp.zeros(len(windows)))
    (unions, _), sources = lax.scan(assign_object, initial, indices, unroll=get_scan_unroll())
    return unions[sources], sources


def merge_windows(windows: Array, active: Array) -> Array:
    """Replaces each of `windows` [object, 2, 2] by the union of the `active` [object] ones."""
    included = (active | ~active.any())[:, None]
    start = windows[:, 0].min(0, where=included, initial=1)
    stop = windows[:, 1].max(0, where=included, initial=0)
    return jnp.broadcast_to(jnp.stack([start, stop]), windows.shape)


def compute_box(mask: Array) -> Array:
    """Returns the smallest box that contains the set pixels of `mask` [y, x]; zeros if none."""
    projections = mask.any(1), mask.any(0)
    ends = [jnp.stack([line.argmax(), len(line) - line[::-1].argmax()]) for line in projections]
    return jnp.stack(ends, 1) * projections[0].any() / jnp.array(mask.shape, jnp.float32)


def locate_masks(masks: Array, windows: Array) -> Array:
    """Returns the boxes in the frame of bool `masks` [object, y, x], which cover `windows`."""
    return windows[:, :1] + jax.vmap(compute_box)(masks) * _get_extent(windows)[:, None]


def compute_outside_fraction(boxes: Array, windows: Array) -> Array:
    """Returns [object]: the fraction of each of `boxes` [object, 2, 2] outside its window."""
    inside = jnp.clip(boxes, windows[:, :1], windows[:, 1:])
    return 1 - compute_area(inside) / jnp.maximum(compute_area(boxes), 1e-12)


def compute_area(windows: Array) -> Array:
    """Returns the fraction of the frame that each of `windows` [..., 2, 2] covers."""
    return _get_extent(windows).prod(-1)


def _get_extent(windows: Array) -> Array:
    return windows[..., 1, :] - windows[..., 0, :]


def _compute_union(first: Array, second: Array) -> Array:
    return jnp.stack(
        [jnp.minimum(first, second)[..., 0, :], jnp.maximum(first, second)[..., 1, :]], -2
    )
