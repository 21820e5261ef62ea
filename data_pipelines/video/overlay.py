"""Drawing masks over their frames."""

import functools
import itertools

import cv2
import numpy as np

from data_pipelines.masks.palette import DEFAULT_PALETTE

_OPACITY = 0.4

# The least Euclidean RGB distance from the colors in use at which a palette entry is accepted.
_MIN_PAINTED_DISTANCE, _MIN_DEFAULT_DISTANCE = 32, 100
_MIN_BRIGHTNESS = 128  # of the largest channel of a color that the user did not paint


def draw_overlay(
    frame: np.ndarray, ids: np.ndarray, palette: np.ndarray | None = None
) -> np.ndarray:
    """Returns a copy of `frame` on which each object is tinted and outlined in a distinct color.

    Args:
      frame: RGB uint8 [H, W, 3].
      ids: integer object ids [H, W]; 0 is the background. Ids over 255 reuse the 255 colors.
      palette: uint8 [up to 256, 3], the color of each id in the user's mask.
    """
    image = np.array(frame, order="C")
    if ids.dtype != np.uint8 and ids.max() > 255:
        ids = np.where(ids > 255, ids % 255 + 1, ids)
    ids = np.ascontiguousarray(ids, np.uint8)
    left, top, width, height = cv2.boundingRect(ids)
    if not width:
        return image
    # One pixel of background around the objects suffices to detect their outer edges.
    box = np.s_[max(top - 1, 0) : top + height + 1, max(left - 1, 0) : left + width + 1]
    kernel_size = 2 * max(1, round(min(ids.shape) / 300)) + 1
    ids, region = ids[box], image[box]
    palette_bytes = np.asarray(DEFAULT_PALETTE if palette is None else palette, np.uint8).tobytes()
    colors = cv2.applyColorMap(ids, _create_color_table(palette_bytes))
    edges = cv2.morphologyEx(ids, cv2.MORPH_GRADIENT, np.ones((kernel_size, kernel_size), np.uint8))
    cv2.copyTo(cv2.addWeighted(region, 1 - _OPACITY, colors, _OPACITY, 0), ids, region)
    cv2.copyTo(colors, cv2.min(edges, ids), region)
    return image


@functools.lru_cache(maxsize=16)
def _create_color_table(palette_bytes: bytes) -> np.ndarray:
    """Returns uint8 [256, 1, 3]: a distinct color for each id, which depends only on the palette.

    Painted colors are assigned first and are kept. The data sets' dark defaults are hard to see,
    so they are brightened. An id whose color is in use gets the one farthest from all in use.
    """
    entries = np.frombuffer(palette_bytes, np.uint8).reshape(-1, 3)
    palette = np.concatenate([entries, DEFAULT_PALETTE[len(entries) :]]).astype(np.float32)
    # Some DAVIS files have 191 for 192, and unused entries are commonly (id, id, id) or black.
    is_default = (
        (abs(palette - DEFAULT_PALETTE) <= 1).all(axis=1)
        | ((palette == np.arange(256)[:, None]).all(axis=1) & (palette[:, 0] < 255))
        | ~palette.any(axis=1)
    )
    grid = np.float32(list(itertools.product(np.linspace(0, 255, 8).round(), repeat=3)))
    spare_colors = grid[grid.max(axis=1) >= _MIN_BRIGHTNESS]
    spare_distances = np.full(len(spare_colors), np.inf)
    table = np.full((256, 3), np.inf, np.float32)
    for object_id in sorted(range(1, 256), key=lambda object_id: is_default[object_id]):
        color = palette[object_id]
        candidates, min_distance = [color], _MIN_PAINTED_DISTANCE
        if is_default[object_id]:
            brightened = np.rint(color * 255 / max(color.max(), 1))
            candidates = [c for c in (brightened, color) if c.max() >= _MIN_BRIGHTNESS]
            min_distance = _MIN_DEFAULT_DISTANCE
        distinct = [c for c in candidates if _compute_distances(table, c).min() >= min_distance]
        table[object_id] = distinct[0] if distinct else spare_colors[spare_distances.argmax()]
        distances = _compute_distances(spare_colors, table[object_id])
        spare_distances = np.minimum(spare_distances, distances)
    table[0] = 0
    return table.astype(np.uint8)[:, None]


def _compute_distances(colors: np.ndarray, color: np.ndarray) -> np.ndarray:
    return np.linalg.norm(colors - color, axis=1)
