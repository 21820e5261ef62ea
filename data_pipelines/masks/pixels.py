"""Interprets opaque gray and RGB pixel arrays as objects."""

import dataclasses
from typing import Literal

import cv2
import numpy as np

from data_pipelines.masks.antialiasing import compute_local_range, recover_flat_colors
from data_pipelines.masks.artifacts import (
    classify_edges,
    has_artifacts,
    index_colors,
    is_decoded_jpeg,
)
from data_pipelines.masks.background import find_background
from data_pipelines.masks.mask import (
    INTERPOLATED_IDS_MESSAGE,
    VOID,
    AmbiguousMaskError,
    Mask,
    has_void_id,
    list_values,
    make_binary_mask,
    make_literal_mask,
    number_colors,
)
from data_pipelines.masks.palette import (
    DISTINCT_DISTANCE,
    INVISIBLE_DISTANCE,
    MAX_ROUNDING_ERROR,
    MIN_VISIBLE_LEVEL,
    compute_color_distance,
    is_grayscale,
    pack_colors,
)
from data_pipelines.masks.residue import RESIDUE_AREA_FRACTION, remove_residue

type MaskFormat = Literal["ids", "colors", "binary"]

_MIN_PROBABILITY_LEVEL_COUNT = 12  # a result with fewer levels has ids, some of them thin
_MAX_OUTLINE_WIDTH = 7  # pixels: PASCAL VOC outlines its objects with 5 pixels of void
_MIN_OUTLINE_FRACTION = 0.9  # of void: VOC also marks a few difficult regions

_ALTERED_IDS_MESSAGE = (
    "JPEG compression or interpolation may have altered its ids; save the original mask as a PNG, "
    "or pass --mask-format binary or ids (mask_format= in Python)"
)
_RESIDUE_MESSAGE = (
    "a thin line, or a color or level that is close to another, could be an object, a soft edge "
    "or residue; pass --mask-format colors, ids or binary (mask_format= in Python)"
)


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """What is known about an image besides its pixels.

    Attributes:
      mask_format: see `read_mask`.
      background: uint8 [3], or None to infer it.
      is_prediction: see `read_mask`.
      is_lossy: whether the pixels are known to have artifacts.
      may_be_lossy: whether the file format has both a lossy and a lossless mode.
    """

    mask_format: MaskFormat | None = None
    background: np.ndarray | None = None
    is_prediction: bool = False
    is_lossy: bool = False
    may_be_lossy: bool = False


def interpret_pixels(pixels: np.ndarray, options: ReadOptions) -> Mask:
    """Interprets uint8 `pixels`: gray levels [H, W], which are usually ids, or RGB [H, W, 3]."""
    is_rgb = pixels.ndim == 3
    if not is_rgb or is_grayscale(pixels):
        pixels = np.ascontiguousarray(np.atleast_3d(pixels)[..., :1])
    is_gray = pixels.shape[2] == 1
    if options.mask_format == "binary":
        color = np.zeros(3, np.uint8) if options.background is None else options.background
        contrast = compute_color_distance(pixels, color).astype(np.uint8)
        foreground = find_foreground(contrast, options.is_lossy)
        return make_binary_mask(foreground, int(pack_colors(color)))
    if is_gray and (options.mask_format == "ids" or options.is_prediction):
        present = list_values(pixels)
        is_numbering = present[0] == 0 and present[-1] < _MIN_PROBABILITY_LEVEL_COUNT - 1
        is_inferred = options.mask_format is None and options.background is None
        if options.mask_format == "ids" or (is_numbering and is_inferred and not options.is_lossy):
            has_void = len(present) > 2 and has_void_id(present)
            return make_literal_mask(pixels[..., 0].copy(), has_void)
    labels, colors = index_colors(pixels)
    is_map = is_gray and options.is_prediction and len(colors) >= _MIN_PROBABILITY_LEVEL_COUNT
    if is_map and not options.mask_format and (options.is_lossy or has_artifacts(labels, colors)):
        return make_binary_mask(pixels[..., 0] > 127)
    labels, colors, is_estimated = remove_artifacts(pixels, labels, colors, options)
    levels, colors = colors[:, 0], np.broadcast_to(colors, (len(colors), 3))
    background = find_background(labels, colors, options.background, options.is_prediction)
    if not is_gray:
        return number_colors(labels, colors, background, is_estimated)

    is_object = np.arange(len(levels)) != background
    objects, background_level = levels[is_object], int(levels[background or 0])
    has_zero_background = background is None or background_level == 0
    min_white_level = 255 - DISTINCT_DISTANCE * is_estimated
    if len(objects) == 1 and (objects[0] >= min_white_level or not has_zero_background):
        return make_binary_mask(labels == int(is_object.argmax()), 0x010101 * background_level)
    # A visible gray is paint, not an id, if it is an estimate or alone in a color image.
    is_paint = is_estimated or (is_rgb and len(levels) == 2 and not options.mask_format)
    if not has_zero_background or (is_paint and levels.max() >= MIN_VISIBLE_LEVEL):
        return number_colors(labels, colors, background, is_estimated)
    is_binary = len(levels) == 2 and levels[0] == 0  # a product is faster than a lookup
    ids = labels * levels[1] if is_binary else cv2.LUT(labels, np.resize(levels, 256))
    mask = make_literal_mask(ids, _has_void_level(ids, objects, options))
    return dataclasses.replace(mask, background=0x010101 * background_level)


def remove_artifacts(
    pixels: np.ndarray, labels: np.ndarray, colors: np.ndarray, options: ReadOptions
) -> tuple[np.ndarray, np.ndarray, bool]:
    """Reduces the colors of an image to those of its objects and its background.

    Args:
      pixels: uint8 [H, W, C].
      labels: integer [H, W], indices into `colors`.
      colors: uint8 [n, C], the distinct `pixels`.
      options: what is known about the image.

    Returns:
      The new labels, the new colors, and whether those colors are estimates.
    """
    peak, is_gray = int(colors.max()), pixels.shape[2] == 1
    has_ids = peak < MIN_VISIBLE_LEVEL
    has_predicted_ids = has_ids and options.is_prediction and not options.is_lossy
    if options.mask_format or has_predicted_ids or peak == 0:
        return labels, colors, False
    if has_ids and options.is_lossy:
        raise AmbiguousMaskError(_ALTERED_IDS_MESSAGE)
    may_have_residue = False
    if not options.is_lossy:
        labels, colors, may_have_residue = remove_residue(labels, colors, options.may_be_lossy)
    if len(colors) <= 2:
        return labels, colors, False
    edges = "soft" if options.is_lossy else classify_edges(labels, colors)
    is_soft = edges == "soft"
    # The errors of JPEG and of rounding in ids this small look like other ids.
    has_small_ids = is_gray and peak <= 2 * INVISIBLE_DISTANCE
    is_jpeg = has_small_ids and is_decoded_jpeg(pixels[..., 0], is_soft)
    if is_jpeg or (has_ids and is_soft and not is_gray):
        raise AmbiguousMaskError(_ALTERED_IDS_MESSAGE)
    if is_soft:
        return *_fit_flat_colors(pixels, options.is_lossy), True
    if not options.is_prediction and (
        may_have_residue or (edges == "mixed" and _has_soft_reading(pixels, len(colors)))
    ):
        raise AmbiguousMaskError(_RESIDUE_MESSAGE)
    return labels, colors, False


def _fit_flat_colors(pixels: np.ndarray, is_lossy: bool) -> tuple[np.ndarray, np.ndarray]:
    """Applies `recover_flat_colors` to uint8 `pixels` [H, W, C], which may be ids."""
    peak = int(pixels.max())
    has_ids = peak < MIN_VISIBLE_LEVEL
    gain = np.uint8(255 // peak if has_ids else 1)  # makes small ids distinct
    labels, colors = recover_flat_colors(gain * pixels)
    colors = (colors / gain).round().astype(np.uint8)
    if pixels.shape[2] == 1 and not is_lossy:  # a constant patch is an object, however faint
        # The patch is wider than a ramp's step, and for visible levels than a JPEG block.
        radius, tolerance = (1 + (peak > 8), 0) if has_ids else (4, MAX_ROUNDING_ERROR)
        errors = cv2.absdiff(colors[labels], pixels).reshape(labels.shape)
        is_hard = errors.max() <= INVISIBLE_DISTANCE  # without blends, any flat level is an id
        level_count = len(np.unique(pixels[compute_local_range(pixels, 2) == 0])) if is_hard else 0
        is_flat = compute_local_range(pixels, radius) == 0
        if level_count > len(colors) or (errors[is_flat] > tolerance).any():
            raise AmbiguousMaskError(INTERPOLATED_IDS_MESSAGE)
    if not has_ids:  # compression moves saturated channels inward
        colors[colors <= INVISIBLE_DISTANCE], colors[colors >= 255 - INVISIBLE_DISTANCE] = 0, 255
    return labels, colors


def _has_soft_reading(pixels: np.ndarray, color_count: int) -> bool:
    """Returns whether fewer than `color_count` flat colors explain lossless `pixels` [H, W, C]."""
    try:
        return len(_fit_flat_colors(pixels, is_lossy=False)[1]) < color_count
    except AmbiguousMaskError:
        return False


def find_foreground(contrast: np.ndarray, is_lossy: bool = False) -> np.ndarray:
    """Returns bool [H, W]: where `contrast`, uint8 [H, W], is nonzero. Soft edges are halved."""
    labels, levels, _ = remove_residue(*index_colors(contrast[..., None]))
    if not is_lossy and not has_artifacts(labels, levels):
        return (levels[:, 0] > (INVISIBLE_DISTANCE if levels.max() == 255 else 0))[labels]
    smooth = cv2.medianBlur(contrast, 3)  # without overshoot
    local_peak = cv2.dilate(smooth, np.ones((33, 33), np.uint8))  # the reach of a soft brush
    return (contrast >= local_peak / np.float32(2)) & (contrast > smooth.max() // 8)  # not ringing


def _has_void_level(levels: np.ndarray, objects: np.ndarray, options: ReadOptions) -> bool:
    """Returns whether level 255 is void: beside small ids, or as an outline of other objects."""
    if options.mask_format == "colors" or not has_void_id(objects) or len(objects) < 2:
        return False
    is_white, is_other = levels == VOID, (levels > 0) & (levels < VOID)
    distances = cv2.distanceTransform((~is_other).view(np.uint8), cv2.DIST_C, 3)
    is_thin = np.mean(distances[is_white] <= _MAX_OUTLINE_WIDTH) > _MIN_OUTLINE_FRACTION
    if objects[-2] < MIN_VISIBLE_LEVEL and is_thin and is_white[distances == 1].mean() > 0.5:
        return True
    has_small_ids = bool(objects[-2] <= INVISIBLE_DISTANCE + len(objects))
    is_small = is_other.sum() < 10 * RESIDUE_AREA_FRACTION * is_white.sum()
    if has_small_ids and is_small and not options.is_prediction:
        raise AmbiguousMaskError(_RESIDUE_MESSAGE)
    return has_small_ids
