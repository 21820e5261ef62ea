"""Decoded images with their stored bit depth and their alpha channel."""

from typing import NamedTuple

import cv2
import numpy as np
from PIL import ExifTags, Image, ImageOps

from data_pipelines.images import (
    ImageSource,
    decode_with_opencv,
    describe_source,
    open_image,
    translate_image_errors,
)
from data_pipelines.tiff import is_opencv_tiff

_WHITE_IS_ZERO = 0  # a TIFF's photometric interpretation, usual for radiographs and scans


class RawFrame(NamedTuple):
    """A frame before its conversion to RGB uint8.

    Attributes:
      samples: RGB uint8 [H, W, 3], or [H, W, 1 or 3] of a wider integer or float type.
      alpha: uint8 [H, W], or None if the frame is opaque.
    """

    samples: np.ndarray
    alpha: np.ndarray | None = None


def split_alpha(rgba: np.ndarray) -> RawFrame:
    """Returns the color and alpha channels of `rgba`, uint8 or uint16 [H, W, 4]."""
    rgb = cv2.cvtColor(rgba, cv2.COLOR_RGBA2RGB)
    alpha = (rgba[..., 3] >> 8 * (rgba.itemsize - 1)).astype(np.uint8)
    # Screen recorders leave the fourth channel at 0 throughout an image that has content.
    is_padding = not alpha.any() and (rgb != rgb[0, 0]).any()
    return RawFrame(rgb, None if is_padding or alpha.min() == 255 else alpha)


def convert_image_to_raw_frame(image: Image.Image) -> RawFrame:
    """Returns the pixels of a Pillow image of any mode, with its EXIF orientation applied."""
    tags = getattr(image, "tag_v2", {})  # a copy of the image lacks them
    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode[0] in "IF":
        samples = np.asarray(image)[..., None]
        if tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO:
            samples = (
                1 if image.mode == "F" else 2**16 - 1
            ) - samples  # Pillow inverts 8 bits only
        return RawFrame(samples)
    if image.has_transparency_data:
        return split_alpha(np.asarray(image.convert("RGBA")))
    return RawFrame(np.array(image if image.mode == "RGB" else image.convert("RGB")))


def read_raw_frame(source: ImageSource, name: str | None = None) -> RawFrame:
    """Decodes the image file `source`, a path or its content; `name` labels it in errors."""
    label = describe_source(source, name)
    with translate_image_errors(label):
        if is_opencv_tiff(source, label):
            return RawFrame(decode_with_opencv(source, name))
    image = open_image(source, name)
    frame = convert_image_to_raw_frame(image)
    if image.info["has_16_bit_color"]:
        return frame._replace(samples=decode_with_opencv(source, name))
    return frame
