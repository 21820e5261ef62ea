"""Decides which of a mask's colors is the background."""

import re

import numpy as np
from PIL import ImageColor

from data_pipelines.errors import InputError
from data_pipelines.masks.mask import AmbiguousMaskError
from data_pipelines.masks.palette import (
    DISTINCT_DISTANCE,
    INVISIBLE_DISTANCE,
    MIN_VISIBLE_LEVEL,
    compute_color_distance,
    is_grayscale,
    pack_colors,
)

type Color = str | int | tuple[int, int, int]

_VIRIDIS_ZERO = np.array([68, 1, 84])  # the color of 0 in Matplotlib's default colormap
_DOMINANT_FRACTION = 2 / 3  # of the border: leaves room for objects that the image's edge cuts
_NEGLIGIBLE_BORDER_FRACTION = 0.15  # a background touches more of the border than this


def parse_color(color: Color) -> np.ndarray:
    """Converts a name, "#rrggbb", "R,G,B", an RGB tuple or a gray level to uint8 [3]."""
    text = re.sub(r"[\s()\[\]]", "", str(np.asarray(color).tolist()))
    if text.isdecimal():
        text = f"{text},{text},{text}"
    try:
        rgb = ImageColor.getrgb(f"rgb({text})" if text[:1].isdecimal() else str(color))[:3]
        return np.array(rgb, np.uint8)
    except (ValueError, OverflowError):
        raise InputError(
            f"the mask background {color!r} is not a color; give a name such as white, "
            "'#1e1e1e', '30,30,30', or a gray level from 0 to 255"
        ) from None


def _format_color(rgb: np.ndarray) -> str:
    return f"#{int(pack_colors(rgb)):06x}"


def _get_border(array: np.ndarray) -> np.ndarray:
    """Returns the outermost pixels of `array` [H, W, ...], as [pixel, ...]."""
    return np.concatenate([array[0], array[-1], array[:, 0], array[:, -1]])


def find_dominant_label(labels: np.ndarray) -> int | None:
    """Returns the value of `labels` [H, W] that has two thirds of the border, if any."""
    counts = np.bincount(_get_border(labels))
    return int(counts.argmax()) if counts.max() >= _DOMINANT_FRACTION * counts.sum() else None


def _find_color(
    colors: np.ndarray, color: np.ndarray, tolerance: int = DISTINCT_DISTANCE
) -> int | None:
    """Returns the index in `colors` [n, 3] of the closest match of `color` [3], if any."""
    distances = compute_color_distance(colors, color)
    return int(distances.argmin()) if distances.min() <= tolerance else None


def find_background(
    labels: np.ndarray, colors: np.ndarray, given_color: np.ndarray | None, is_prediction: bool
) -> int | None:
    """Returns the background's label, or None if objects cover the image.

    Args:
      labels: integer [H, W], indices into `colors`.
      colors: uint8 [n, 3], each of which occurs.
      given_color: uint8 [3], the user's background color, or None to infer it.
      is_prediction: whether 0 or black wins where the background is ambiguous.
    """
    if given_color is not None:
        label = _find_color(colors, given_color)
        if label is None and len(colors) > 1:
            examples = ", ".join(map(_format_color, colors[:8]))
            raise AmbiguousMaskError(
                f"--mask-background {_format_color(given_color)} is not one of its colors "
                f"({examples})"
            )
        return label
    levels = colors[:, 0]
    zero = None if levels.all() else int(levels.argmin())
    if not is_grayscale(colors) or not _has_id_levels(np.sort(levels)):
        return _infer_background(labels, colors, is_prediction)
    is_decided = zero is not None or len(levels) == 1 or is_prediction
    if not is_decided and (dominant := find_dominant_label(labels)) is not None:
        raise AmbiguousMaskError(
            f"it has no level 0, so level {levels[dominant]} could be an object or the background; "
            f"pass --mask-format ids or --mask-background {levels[dominant]} "
            "(mask_format= or background= in Python)"
        )
    return zero


def _has_id_levels(levels: np.ndarray) -> bool:
    """Returns whether the sorted, distinct gray `levels` are ids, and not chosen for display."""
    if len(levels) <= 2:
        return bool(levels[-1] <= INVISIBLE_DISTANCE)
    has_dark_levels = levels[-1 if levels[0] else -2] < MIN_VISIBLE_LEVEL  # the last may be void
    return bool(has_dark_levels or np.diff(levels).max() == 1)


def _infer_background(labels: np.ndarray, colors: np.ndarray, is_prediction: bool) -> int | None:
    """Weighs a color that conventionally means 0 against the color that dominates the border.

    If they conflict, only white around a smaller, interior black is unambiguous.
    """
    border, inset = _get_border(labels), min(labels.shape) // 50
    crop = slice(inset, -inset or None)
    inner = None if is_prediction else find_dominant_label(labels[crop, crop])
    if not colors[0].any() and 2 * np.count_nonzero(border) <= len(border) and not inner:
        return 0  # the usual mask
    black, white = _find_color(colors, np.zeros(3)), _find_color(colors, np.full(3, 255))
    viridis_zero = _find_color(colors, _VIRIDIS_ZERO, INVISIBLE_DISTANCE)
    dominant = find_dominant_label(labels)
    is_viridis = black is None or (dominant is not None and dominant == viridis_zero)
    conventional = viridis_zero if is_viridis else black
    if len(colors) == 1:
        return conventional
    if conventional is None:
        if dominant is not None:
            return dominant
        if white is not None and np.bincount(border).argmax() == white:
            return white
        raise AmbiguousMaskError(
            "it has no black or transparent background, and no color dominates its border; "
            "name the background with --mask-background COLOR (background= in Python)"
        )
    # The image's edge cuts large objects mostly at the bottom, so the other sides must agree.
    upper_border = np.concatenate([labels[0], labels[:, 0], labels[:, -1]])
    if dominant is None and min(np.mean(x == white) for x in (border, upper_border)) > 0.5:
        dominant = white
    dominant = inner if dominant == conventional else dominant  # a thin margin is no evidence
    if dominant in (None, conventional):
        return conventional
    is_interior = np.mean(border == conventional) < _NEGLIGIBLE_BORDER_FRACTION
    if dominant == white and is_interior and np.bincount(labels.ravel()).argmax() == white:
        return white
    if is_prediction:
        return conventional
    raise AmbiguousMaskError(
        f"its background could be {_format_color(colors[conventional])} or "
        f"{_format_color(colors[dominant])}, which covers most of its border; "
        "select one with --mask-background COLOR (background= in Python)"
    )
