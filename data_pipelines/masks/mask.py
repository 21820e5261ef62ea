"""The decoded form of a mask file."""

import dataclasses

import numpy as np

from data_pipelines.masks.palette import (
    DEFAULT_PALETTE,
    INVISIBLE_DISTANCE,
    WHITE,
    compute_color_distance,
    is_grayscale,
    pack_colors,
    pad_palette,
)

VOID = 255
_MAX_SINGLE_LABEL_ID = 63  # the later palette entries are dense enough to match paint by chance


class AmbiguousMaskError(Exception):
    """States why an image has no single reading, and the option that selects one."""


INTERPOLATED_IDS_MESSAGE = (
    "its edges pass through intermediate ids, as after an interpolating resize; resize with "
    "nearest-neighbor sampling, or pass --mask-format ids or binary (mask_format= in Python)"
)


@dataclasses.dataclass(frozen=True)
class Mask:
    """The objects of one mask file.

    Attributes:
      ids: uint8 [H, W], or int32 if an id exceeds 255. Background and void are 0.
      void: bool [H, W], the unlabeled pixels.
      palette: uint8 [256, 3], the color of each id.
      colors: if the file identifies its objects by color, their 0xRRGGBB in ascending order of
        id; `(WHITE,)` for a binary mask. Empty if the file stores ids.
      has_palette_indices: whether `ids` are palette indices although `colors` is set, because
        either the indices or the colors may be the ones that are stable across files.
      has_estimated_colors: whether `colors` were recovered from blended or noisy pixels.
      background: 0xRRGGBB of the file's background, or of the entire image if it is uniform.
    """

    ids: np.ndarray
    void: np.ndarray
    palette: np.ndarray
    colors: tuple[int, ...] = ()
    has_palette_indices: bool = False
    has_estimated_colors: bool = False
    background: int = 0


def make_literal_mask(
    ids: np.ndarray, has_void: bool = True, palette: np.ndarray = DEFAULT_PALETTE
) -> Mask:
    """Wraps an id array without interpreting it.

    Args:
      ids: integer [H, W].
      has_void: whether 255 marks void instead of an object.
      palette: uint8 [256, 3], the color of each id.
    """
    if not has_void:
        return Mask(ids, np.zeros(ids.shape, bool), palette)
    void = ids == VOID
    return Mask(ids * ~void, void, palette)


def make_binary_mask(foreground: np.ndarray, background: int = 0) -> Mask:
    """Returns a mask whose only object, id 1, is `foreground` (bool [H, W])."""
    colors = (WHITE,) if foreground.any() else ()
    void = np.zeros(foreground.shape, bool)
    return Mask(foreground.view(np.uint8), void, DEFAULT_PALETTE, colors, background=background)


def number_colors(
    labels: np.ndarray, colors: np.ndarray, background: int | None, is_estimated: bool = False
) -> Mask:
    """Assigns ids to `colors` [n, 3], which `labels` [H, W] index, except to `background`."""
    packed = pack_colors(colors)
    objects = np.array([label for label in np.argsort(packed) if label != background], int)
    tolerance = INVISIBLE_DISTANCE if is_estimated else 1  # DAVIS 2017 has 191 for 192
    distances = compute_color_distance(colors[objects, None], DEFAULT_PALETTE)
    default_ids = distances.argmin(axis=1)
    is_default = distances.min(axis=1) <= tolerance
    is_void = np.zeros(len(colors), bool)
    if len(objects) > 1 and has_void_id(default_ids[is_default]):
        is_void[objects] = is_default & (default_ids == VOID)
    has_default_ids = (
        len(set(default_ids)) == len(objects) and (is_default & (default_ids > 0)).all()
    )
    is_label_image = has_default_ids and len(objects) > 1
    # A single color may be paint, so it keeps its color too, and yields its id if that is in use.
    is_single_label = (
        has_default_ids
        and len(objects) == 1
        and default_ids[0] <= _MAX_SINGLE_LABEL_ID
        and not is_grayscale(colors)
        and packed[background or 0] == 0
    )
    keeps_ids = is_label_image or is_single_label
    kept = objects[~is_void[objects]]
    object_ids = default_ids[~is_void[objects]] if keeps_ids else 1 + np.arange(len(kept))
    table = np.zeros(len(colors), np.uint8 if len(kept) < 256 else np.int32)
    table[kept] = object_ids
    palette = DEFAULT_PALETTE
    if not keeps_ids:
        palette = pad_palette(np.insert(colors[kept[:255]], 0, 0, axis=0))
    return Mask(
        table[labels],
        is_void[labels],
        palette,
        () if is_label_image else tuple(packed[kept].tolist()),
        has_palette_indices=bool(is_single_label),
        has_estimated_colors=is_estimated,
        background=int(packed[background or 0]),
    )


def has_void_id(ids: np.ndarray) -> bool:
    """Returns whether the distinct `ids` include 255, and not as the end of a numbering."""
    return VOID in ids and VOID - 1 not in ids


def list_values(values: np.ndarray) -> np.ndarray:
    """Returns the sorted distinct values of `values` [H, W], looking only at the ends of runs."""
    flat = values.ravel()
    size = flat.nbytes // 8 * 8 // flat.itemsize
    words = flat[:size].view(np.uint64)  # compares several values at once
    run_ends = words[np.flatnonzero(words[1:] != words[:-1])]
    samples = np.concatenate([run_ends.view(flat.dtype), flat[max(size - 8, 0) :]])
    if samples.dtype == np.uint8:  # counting is several times faster than `np.unique`
        return np.flatnonzero(np.bincount(samples)).astype(np.uint8)
    return np.unique(samples)
