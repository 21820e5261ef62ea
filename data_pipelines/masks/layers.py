"""Interprets images with transparency: painted layers, cut-outs and transparent margins."""

import cv2
import numpy as np

from data_pipelines.masks.antialiasing import compute_local_range
from data_pipelines.masks.artifacts import has_artifacts, index_colors
from data_pipelines.masks.mask import Mask, make_binary_mask, number_colors
from data_pipelines.masks.palette import (
    DISTINCT_DISTANCE,
    INVISIBLE_DISTANCE,
    MAX_ROUNDING_ERROR,
    MIN_VISIBLE_LEVEL,
    compute_color_coverage,
    compute_color_distance,
    is_grayscale,
)
from data_pipelines.masks.pixels import (
    ReadOptions,
    find_foreground,
    interpret_pixels,
    remove_artifacts,
)

_MIN_TEXTURE_AREA = 256  # pixels
_MIN_RECTANGLE_FRACTION = 0.98  # of the bounding box: allows for soft corners


def interpret_rgba(rgba: np.ndarray, options: ReadOptions) -> Mask:
    """Interprets uint8 [H, W, 4]: transparent pixels are background, and the rest are paint."""
    rgb, alpha = rgba[..., :3], np.ascontiguousarray(rgba[..., 3])
    if alpha.min() == alpha.max():
        return interpret_pixels(rgb, options)
    if alpha.min() > INVISIBLE_DISTANCE:
        return interpret_pixels(alpha if (rgb == rgb[0, 0]).all() else rgb, options)
    is_painted = find_foreground(alpha - alpha.min())
    canvas_color = _find_canvas_color(rgb, is_painted, options)
    if canvas_color is not None:
        return interpret_pixels(np.where(is_painted[..., None], rgb, canvas_color), options)
    paint = rgb[is_painted]
    if options.mask_format == "binary" or not paint.any():
        return make_binary_mask(is_painted)
    if is_grayscale(paint) and paint.min() > 0 and paint.max() < MIN_VISIBLE_LEVEL:
        return interpret_pixels(rgb[..., 0] * is_painted, options)
    has_one_color = (paint == paint[0]).all()
    opacity = np.uint8(255) * is_painted
    if not (has_one_color or options.mask_format) and has_artifacts(*index_colors(rgba[..., 3:])):
        opacity = cv2.normalize(alpha, opacity, 0, 255, cv2.NORM_MINMAX)
    pixels = cv2.cvtColor(np.dstack([rgb, opacity]), cv2.COLOR_RGBA2mRGBA)  # blends become linear
    labels, colors = index_colors(pixels)
    if _is_photograph(rgb, is_painted) and has_artifacts(labels, colors):
        return make_binary_mask(is_painted)
    labels, colors, is_estimated = remove_artifacts(pixels, labels, colors, options)
    colors = cv2.cvtColor(colors[None], cv2.COLOR_mRGBA2RGBA)[0]
    colors = np.where(colors[:, 3:] > DISTINCT_DISTANCE, colors | np.uint8([0, 0, 0, 255]), 0)
    if is_estimated:  # one color at several opacities is one object
        is_same = compute_color_distance(colors[:, None], colors) <= DISTINCT_DISTANCE
        kept, table = np.unique(is_same.argmax(axis=1), return_inverse=True)
        labels, colors = table[labels], colors[kept]
    # Black paint becomes #000001, which distinguishes it from the background in an output palette.
    colors[(colors == (0, 0, 0, 255)).all(axis=1), 2] = 1
    background = None if colors[:, 3].all() else int(colors[:, 3].argmin())
    return number_colors(labels, colors[:, :3], background, is_estimated)


def _is_photograph(rgb: np.ndarray, is_painted: np.ndarray) -> bool:
    """Returns whether the interior of `is_painted` [H, W] is textured, as in a cut-out."""
    is_interior = cv2.erode(is_painted.view(np.uint8), np.ones((9, 9), np.uint8)) > 0
    if np.count_nonzero(is_interior) < _MIN_TEXTURE_AREA:
        return False
    ranges = compute_local_range(np.ascontiguousarray(rgb), 1)[is_interior]
    # Paint has few textured pixels, and its 8 most frequent colors cover most of it.
    coverage = compute_color_coverage(rgb[is_interior], 8)
    return bool(np.mean(ranges > MAX_ROUNDING_ERROR) > coverage + 0.1)


def _find_canvas_color(
    rgb: np.ndarray, is_painted: np.ndarray, options: ReadOptions
) -> np.ndarray | None:
    """Returns the opaque background color [3] of an image with a transparent margin, if any."""
    if options.background is not None:
        distances = compute_color_distance(rgb[is_painted], options.background)
        return options.background if distances.min() <= DISTINCT_DISTANCE else None
    is_rim = is_painted & (cv2.erode(is_painted.view(np.uint8), np.ones((3, 3))) == 0)
    color = np.sort(rgb[is_rim], axis=0)[np.count_nonzero(is_rim) // 2]
    is_canvas = is_painted & (compute_color_distance(rgb, color) <= DISTINCT_DISTANCE)
    if is_canvas[is_rim].mean() < 0.5:
        return None
    _, _, width, height = cv2.boundingRect(is_painted.view(np.uint8))
    is_rectangle = is_painted.sum() >= _MIN_RECTANGLE_FRACTION * width * height
    has_content = (rgb[is_painted] != color).any()
    is_black = color.max() <= DISTINCT_DISTANCE
    is_large = is_canvas.sum() >= np.count_nonzero(~is_painted)
    # Any two of these also describe a painted object.
    return color if np.count_nonzero([has_content, is_black, is_rectangle, is_large]) > 2 else None
