"""Interprets masks with 16-bit, 32-bit or floating-point values."""

import dataclasses

import numpy as np

from data_pipelines.masks.artifacts import has_artifacts, index_colors
from data_pipelines.masks.layers import interpret_rgba
from data_pipelines.masks.mask import (
    INTERPOLATED_IDS_MESSAGE,
    AmbiguousMaskError,
    Mask,
    list_values,
    make_binary_mask,
    make_literal_mask,
)
from data_pipelines.masks.palette import MIN_VISIBLE_LEVEL, is_grayscale
from data_pipelines.masks.pixels import ReadOptions, interpret_pixels
from data_pipelines.masks.residue import RESIDUE_AREA_FRACTION

_WHITE = 2**16 - 1


def interpret_deep_gray(values: np.ndarray, options: ReadOptions, is_marked: bool = False) -> Mask:
    """Interprets [H, W] of 16 bits or more: integers are ids, and 0 to 1 is black to white."""
    if is_marked and options.mask_format != "binary":
        return make_literal_mask(values.astype(np.int32), has_void=False)
    if not np.isfinite(values).all() or values.min() <= -0.5 or values.max() >= 2**16:
        raise AmbiguousMaskError(
            f"its values range from {values.min()} to {values.max()}, but ids range from 0 to "
            "65535 and probabilities from 0 to 1"
        )
    has_fractions = (values % 1).any()
    if has_fractions and values.max() < 1.5:  # resampling overshoots 1
        if options.is_prediction:
            return make_binary_mask(values > 0.5)
        levels = (255 * values.clip(0) / max(values.max(), 1)).round().astype(np.uint8)
        return interpret_pixels(levels, options)
    if has_fractions and values.max() < MIN_VISIBLE_LEVEL and not options.mask_format:
        raise AmbiguousMaskError(
            "it has fractions above 1, which are neither ids nor probabilities; save whole "
            "numbers, or pass --mask-format ids (mask_format= in Python) to round them"
        )
    values = values.round().astype(np.int32)
    if values.max() <= 255:
        return interpret_pixels(values.astype(np.uint8), options)
    if options.mask_format == "ids":
        return make_literal_mask(values, has_void=False)
    levels, present = (values >> 8).astype(np.uint8), list_values(values)
    is_stretched = not (present % 257).any()  # an editor multiplies 8-bit levels by 257
    has_gray_background = present[0] > 255 and len(list_values(levels)) == len(present) > 1
    is_soft = has_artifacts(*index_colors(values[..., None]))
    is_white = values == _WHITE
    is_binary = np.count_nonzero(values[~is_white]) < RESIDUE_AREA_FRACTION * is_white.sum()
    has_levels = is_stretched or has_gray_background or is_soft or is_binary
    if levels.max() >= MIN_VISIBLE_LEVEL and has_levels:
        mask = interpret_pixels(levels, options)
        if is_stretched and not mask.colors:
            return dataclasses.replace(mask, ids=257 * mask.ids.astype(np.int32))
        return mask
    if options.background is not None:
        return interpret_pixels(levels, options)
    if options.mask_format == "binary":
        return make_binary_mask(values > 0)
    if options.mask_format is None and is_soft:
        raise AmbiguousMaskError(INTERPOLATED_IDS_MESSAGE)
    return make_literal_mask(values, has_void=False)


def interpret_deep_rgb(rgb: np.ndarray, rgba: np.ndarray, options: ReadOptions) -> Mask:
    """Interprets uint16 `rgb` [H, W, 3], of which `rgba` [H, W, 4] has the high bytes and alpha."""
    alpha = rgba[..., 3:]
    is_visible = rgba[..., :3].max() >= MIN_VISIBLE_LEVEL
    if is_grayscale(rgb) and (alpha.min() == alpha.max() or (not is_visible and rgb.any())):
        return interpret_deep_gray(rgb[..., 0] * (alpha[..., 0] >= alpha.max() / 2), options)
    values = np.union1d(list_values(rgb.transpose(2, 0, 1)), [0])
    if not is_visible and len(values) > 256:
        raise AmbiguousMaskError("it has over 255 ids in 16-bit color; save it as grayscale")
    if not is_visible or (len(values) <= 64 and not has_artifacts(*index_colors(rgba[..., :3]))):
        # The low bytes may hold ids: keep small values, and round the others to distinct levels.
        levels = np.where((values < MIN_VISIBLE_LEVEL) | (values[-1] <= 255), values, values >> 8)
        ranks = np.arange(len(values))
        levels = ranks + np.maximum.accumulate(levels - ranks).clip(max=256 - len(values))
        rgba = np.dstack([levels.astype(np.uint8)[values.searchsorted(rgb)], alpha])
    return interpret_rgba(rgba, options)
