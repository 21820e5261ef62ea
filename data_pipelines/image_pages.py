"""Which pages of a multi-page TIFF or an animated image are frames."""

import io
import math
import re

from PIL import Image, TiffImagePlugin, UnidentifiedImageError

from data_pipelines.errors import InputError
from data_pipelines.images import ImageSource, describe_source, translate_image_errors
from data_pipelines.tiff import iterate_tiff_tags

# Besides TIFF, the formats whose pages are frames. Other pages are layers (PSD) or previews (MPO).
_ANIMATION_FORMATS = ("AVIF", "GIF", "PNG", "WEBP")

_TIFF_SUBFILE_TYPE = 254
_TIFF_AUXILIARY_PAGE = 0b101  # the subfile type's bits for a thumbnail and a transparency mask

# Matches the length of each axis of the pages, in an ImageJ or OME description.
_STACK_AXIS = re.compile(r'(?:\n(?:channels|slices|frames)=| Size[CTZ]=")(\d+)')
_IMAGEJ_IMAGE_COUNT = re.compile(r"ImageJ=.*\nimages=(\d+)")


def list_frame_pages(source: ImageSource, name: str | None = None) -> list[int]:
    """Returns the indices of the pages that are frames; none if the format has no such pages.

    Args:
      source: the file's path, or its content.
      name: the image's label in error messages.
    """
    label = describe_source(source, name)
    with translate_image_errors(label):
        if pages := _list_tiff_pages(source, label):
            return pages
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        try:
            image = Image.open(file, formats=_ANIMATION_FORMATS)
        except UnidentifiedImageError:
            return []
        with image:
            first_page = int(bool(image.info.get("default_image")))  # an APNG's static fallback
            return list(range(first_page, getattr(image, "n_frames", 1))) or [0]


def _list_tiff_pages(source: ImageSource, label: str) -> list[int]:
    """Returns the pages that are frames, after checking the description; none if it is no TIFF."""
    pages, description = [], None
    for page, tags in enumerate(iterate_tiff_tags(source)):
        if description is None:
            description = str(tags.get(TiffImagePlugin.IMAGEDESCRIPTION, ""))
        if not tags.get(_TIFF_SUBFILE_TYPE, 0) & _TIFF_AUXILIARY_PAGE:
            pages.append(page)
    if description is None:
        return []
    if (match := _IMAGEJ_IMAGE_COUNT.match(description)) and int(match[1]) > len(pages):
        raise InputError(
            f"{label} lists only {len(pages)} of its {match[1]} images, as ImageJ does above 4 GB; "
            "save it as an image sequence"
        )
    lengths = [length for length in map(int, _STACK_AXIS.findall(description)) if length > 1]
    # OME also counts interleaved RGB as channels, in which case the product is larger.
    if len(lengths) > 1 and math.prod(lengths) == len(pages):
        raise InputError(
            f"{label} is a hyperstack of {' x '.join(map(str, lengths))} images, so its pages are "
            "not frames; save one channel and one slice of it, or an RGB projection"
        )
    return pages or [0]
