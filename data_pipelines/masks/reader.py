"""Reads a mask file or image, in any of Pillow's modes. docs/masks.md states the rules."""

import dataclasses
import typing

import numpy as np
from PIL import Image, ImageFile, ImageOps

from data_pipelines.errors import InputError
from data_pipelines.image_pages import list_frame_pages
from data_pipelines.images import (
    ImageSource,
    decode_with_opencv,
    describe_source,
    has_16_bit_color,
    open_image,
    translate_image_errors,
)
from data_pipelines.masks.artifacts import has_interpolated_ids, is_dithered
from data_pipelines.masks.background import Color, parse_color
from data_pipelines.masks.high_bit_depth import interpret_deep_gray, interpret_deep_rgb
from data_pipelines.masks.indexed import WEB_PALETTE_STEP, interpret_indexed
from data_pipelines.masks.layers import interpret_rgba
from data_pipelines.masks.mask import INTERPOLATED_IDS_MESSAGE, AmbiguousMaskError, Mask
from data_pipelines.masks.palette import MAX_COLOR_COUNT, is_grayscale, unpack_colors
from data_pipelines.masks.pixels import MaskFormat, ReadOptions, interpret_pixels
from data_pipelines.masks.writer import has_id_marker
from data_pipelines.tiff import is_opencv_tiff

MASK_FORMATS: tuple[str, ...] = typing.get_args(MaskFormat.__value__)


def read_mask(
    source: ImageSource,
    name: str | None = None,
    *,
    mask_format: MaskFormat | None = None,
    background: Color | None = None,
    is_prediction: bool = False,
) -> Mask:
    """Reads the objects of a label image, a binary mask or a painted mask.

    Args:
      source: the file's path or content.
      name: what error messages call the file. The default is its path.
      mask_format: `segment --mask-format`, one of `MASK_FORMATS`. With "ids", the palette index or
        gray level is the id; with "colors", every distinct color is an object; with "binary", all
        that is not background is one object. None infers the format.
      background: `segment --mask-background`: a color name, "#rrggbb", "R,G,B", an RGB tuple or a
        gray level. None infers the background.
      is_prediction: whether the file is a method's result, to be scored. Soft grays are then
        probabilities, cut at 0.5, and a palette file with only 0 and 255 is a binary mask.

    Raises:
      InputError: if the file is unreadable, or has several readings. The message names the
        option that selects one.
    """
    options = _make_options(mask_format, background, is_prediction)
    label = describe_source(source, name)
    with translate_image_errors(label):
        is_tiff = is_opencv_tiff(source, label)
    image = _decode_tiff(source, label) if is_tiff else open_image(source, label)
    # A PNG's frame count is known already, so `score` opens it no further time.
    is_still_png = image.format == "PNG" and not getattr(image, "is_animated", False)
    if not is_still_png and (page_count := len(list_frame_pages(source, label))) > 1:
        raise InputError(
            f"{label} holds {page_count} images, which could be frames or objects; "
            "save one mask file for each frame"
        )
    deep_rgb = decode_with_opencv(source, label) if image.info.get("has_16_bit_color") else None
    return _interpret_or_raise(image, options, label, deep_rgb)


def interpret_mask_image(
    image: Image.Image, *, mask_format: MaskFormat | None = None, background: Color | None = None
) -> Mask:
    """Applies the rules of `read_mask` to a Pillow image, which is not modified.

    Args:
      image: a mask in any mode.
      mask_format: as in `read_mask`.
      background: as in `read_mask`.
    """
    filename = getattr(image, "filename", None)
    # Only an image that is not loaded yet has tiles; its low bytes are still in the file.
    if filename and isinstance(image, ImageFile.ImageFile) and has_16_bit_color(image):
        return read_mask(filename, mask_format=mask_format, background=background)
    upright = ImageOps.exif_transpose(image)
    upright.format = image.format
    options = _make_options(mask_format, background, is_prediction=False)
    return _interpret_or_raise(upright, options, str(filename or "the mask image"))


def _make_options(
    mask_format: MaskFormat | None, background: Color | None, is_prediction: bool
) -> ReadOptions:
    if mask_format not in (None, *MASK_FORMATS):
        raise InputError(f"the mask format {mask_format!r} is not one of {', '.join(MASK_FORMATS)}")
    if mask_format == "ids" and background is not None:
        raise InputError("the mask format 'ids' takes no background color: id 0 is the background")
    color = None if background is None else parse_color(background)
    return ReadOptions(mask_format, color, is_prediction)


def _decode_tiff(source: ImageSource, label: str) -> Image.Image:
    """Returns a TIFF whose sample type Pillow lacks, such as float64, in mode "F" or "RGB"."""
    samples = decode_with_opencv(source, label).astype(np.float32)
    if samples.shape[2] == 1 or is_grayscale(samples):
        return Image.fromarray(samples[..., 0])
    if not 0 <= samples.min() <= samples.max() <= 255:
        raise InputError(f"the colors of {label} must range from 0 to 1, or from 0 to 255")
    scale = 255 if samples.max() <= 1 else 1
    return Image.fromarray((scale * samples).round().astype(np.uint8))


def _interpret_or_raise(
    image: Image.Image, options: ReadOptions, name: str, deep_rgb: np.ndarray | None = None
) -> Mask:
    """Dispatches on the image's mode, and names the image in the error if it is ambiguous."""
    is_lossy = image.format in ("AVIF", "JPEG", "MPO") or image.info.get("compression") == "jpeg"
    options = dataclasses.replace(options, is_lossy=is_lossy, may_be_lossy=image.format == "WEBP")
    is_checked = not (options.mask_format or options.is_prediction or has_id_marker(image))
    try:
        if image.mode == "P":
            mask = interpret_indexed(image, options)
        elif image.mode[0] in "IF":
            mask = interpret_deep_gray(np.asarray(image), options, has_id_marker(image))
        elif deep_rgb is not None:
            mask = interpret_deep_rgb(deep_rgb, np.asarray(image.convert("RGBA")), options)
        elif image.has_transparency_data:
            mask = interpret_rgba(np.asarray(image.convert("RGBA")), options)
        else:
            opaque = image if image.mode == "L" else image.convert(Image.getmodebase(image.mode))
            mask = interpret_pixels(np.asarray(opaque), options)
        colors = [mask.background, *mask.colors] if image.mode == "P" else []
        contrast = np.ptp(unpack_colors(np.array(colors)), axis=0).max() if colors[1:] else 0
        may_be_dithered = is_checked and (image.mode == "1" or contrast == WEB_PALETTE_STEP)
        if may_be_dithered and is_dithered(mask.ids > 0):
            raise AmbiguousMaskError(
                "it is dithered, as after conversion to 1 bit or to a fixed palette; save the "
                "original mask, or pass --mask-format binary (mask_format= in Python) to keep dots"
            )
        if len(mask.colors) > MAX_COLOR_COUNT:
            raise AmbiguousMaskError(f"it has {len(mask.colors)} colors, like a photograph")
        has_ids = not mask.colors or mask.has_palette_indices
        if is_checked and has_ids and mask.ids.max() > 1 and has_interpolated_ids(mask.ids):
            raise AmbiguousMaskError(INTERPOLATED_IDS_MESSAGE)
    except AmbiguousMaskError as cause:
        raise InputError(f"cannot determine the objects in {name}: {cause}") from None
    return mask
