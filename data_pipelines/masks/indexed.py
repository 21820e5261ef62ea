"""Interprets a palette image: by index if its palette was made for ids, and else by color."""

import dataclasses

import numpy as np
from PIL import Image

from data_pipelines.masks.antialiasing import HARD_EDGES_REMEDY
from data_pipelines.masks.artifacts import has_artifacts
from data_pipelines.masks.background import find_dominant_label
from data_pipelines.masks.layers import interpret_rgba
from data_pipelines.masks.mask import (
    VOID,
    AmbiguousMaskError,
    Mask,
    has_void_id,
    list_values,
    make_binary_mask,
    make_literal_mask,
)
from data_pipelines.masks.palette import (
    DEFAULT_PALETTE,
    INVISIBLE_DISTANCE,
    WHITE,
    compute_color_distance,
    is_grayscale,
    pack_colors,
    pad_palette,
    unpack_colors,
)
from data_pipelines.masks.pixels import ReadOptions, interpret_pixels
from data_pipelines.masks.writer import has_id_marker

WEB_PALETTE_STEP = 51  # between the 6 levels of each channel in Pillow's `convert("P")`
_MIN_ENTRIES_PER_COLOR = 3  # with fewer, a quantizer shares entries between objects and blends


def interpret_indexed(image: Image.Image, options: ReadOptions) -> Mask:
    """Interprets an `image` of mode "P"."""
    indices = np.array(image)
    used = list_values(indices)
    entries = np.frombuffer(bytes(image.getpalette() or ()), np.uint8).reshape(-1, 3)
    palette = pad_palette(entries)
    is_inferred = options.mask_format is None and options.background is None
    if options.is_prediction and used[used > 0].tolist() == [VOID] and not palette[0].any():
        return make_binary_mask(indices > 0)
    if has_id_marker(image) and (is_inferred or options.mask_format == "ids"):
        return make_literal_mask(indices, has_void=False, palette=palette)

    rgba = np.asarray(image.convert("RGBA")) if image.has_transparency_data else None
    if rgba is None and used[-1] > 0 and (palette[used] == used[:, None]).all():
        return interpret_pixels(indices, options)  # the palette is a gray ramp
    is_layer = rgba is not None and (rgba[..., 3][(indices > 0) & (indices != VOID)] == 0).any()
    if options.mask_format == "ids" or (
        is_inferred and not is_layer and _is_label_palette(entries, indices, used)
    ):
        return _interpret_indices(indices, used, palette)

    is_web_palette = _is_web_palette(entries)
    options = dataclasses.replace(options, is_lossy=is_web_palette and len(used) > 2)  # dithered
    mask = (
        interpret_pixels(palette[indices], options)
        if rgba is None
        else interpret_rgba(rgba, options)
    )
    label_count = len(list_values(mask.ids))
    if is_web_palette or mask.colors == (WHITE,):
        return mask
    # A quantizer that lacks entries averages blends into the background's color too.
    offsets = compute_color_distance(unpack_colors(mask.background), np.array([[0], [255]]))
    has_blends = mask.has_estimated_colors or 0 < offsets.min() <= INVISIBLE_DISTANCE
    if has_blends and not options.mask_format and len(used) < _MIN_ENTRIES_PER_COLOR * label_count:
        raise AmbiguousMaskError(
            f"it has soft edges and only {len(used)} colors, so quantization may have merged or "
            f"split objects; {HARD_EDGES_REMEDY}"
        )
    has_one_object_per_index = label_count == len(used) and ((mask.ids > 0) == (indices > 0)).all()
    if not is_inferred or not has_one_object_per_index:
        return mask
    # A program may have chosen the indices as ids, or a quantizer may have chosen them per file.
    colors = tuple(pack_colors(palette[used[used > 0]]).tolist())
    return Mask(
        indices, mask.void, palette, colors, has_palette_indices=True, background=mask.background
    )


def _is_web_palette(entries: np.ndarray) -> bool:
    """Returns whether `entries` [n, 3] hold the 6x6x6 color cube of Pillow's `convert("P")`."""
    return not (entries[:226] % WEB_PALETTE_STEP).any() and len(set(pack_colors(entries))) >= 216


def _is_label_palette(entries: np.ndarray, indices: np.ndarray, used: np.ndarray) -> bool:
    """Returns whether a palette is independent of its image, with the background at index 0.

    A quantizer's palette has only the image's colors, and its indices differ from file to file.

    Args:
      entries: uint8 [n, 3], the palette.
      indices: uint8 [H, W].
      used: the distinct `indices`.
    """
    palette = pad_palette(entries)
    # DAVIS's palettes differ from VOC's, and from each other, after 8 entries.
    if np.array_equal(entries[:8], DEFAULT_PALETTE[:8]):
        return True
    colors = pack_colors(palette)
    is_invisible = len(used) > 1 and len(set(colors[used])) == 1
    if is_invisible or np.array_equal(palette[used], DEFAULT_PALETTE[used]):
        return True
    if len(set(colors[: len(entries)])) <= 2 * len(used) or _is_web_palette(entries):
        return False
    if colors[0] != 0 and (colors[used] == 0).any():
        return False
    dominant = find_dominant_label(indices) if colors[0] != 0 or WHITE in colors[used] else None
    if dominant and (colors[0] != 0 or colors[dominant] == WHITE):
        return False
    # Blends use many entries. With few, thin objects are the likelier explanation.
    return len(used) <= 16 or not has_artifacts(indices, palette)


def _interpret_indices(indices: np.ndarray, used: np.ndarray, palette: np.ndarray) -> Mask:
    """Reads `indices` [H, W], whose distinct values are `used`, as ids."""
    objects = used[used > 0]
    # A lone 255 is void only in void's color, as in a frame where all objects are occluded.
    if objects.tolist() == [VOID] and not np.array_equal(palette[VOID], DEFAULT_PALETTE[VOID]):
        return make_binary_mask(indices > 0)
    if len(set(pack_colors(palette[used]))) < len(used) or is_grayscale(palette):
        palette = DEFAULT_PALETTE  # the file's palette would not distinguish the objects
    return make_literal_mask(indices, has_void_id(used), palette)
