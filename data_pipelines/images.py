"""Listing, decoding and encoding image files."""

import contextlib
import io
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from data_pipelines.errors import InputError

# Pillow identifies these formats, but cannot decode them by itself.
_UNDECODABLE_FORMATS = ("BUFR", "EPS", "GRIB", "HDF5", "MPEG", "WMF")

Image.preinit()  # `Image.open` tries formats in the order of registration: put common ones first
IMAGE_SUFFIXES = tuple(
    suffix
    for suffix, image_format in Image.registered_extensions().items()
    if image_format in Image.OPEN and image_format not in _UNDECODABLE_FORMATS
)

# Matches the decoder arguments of a 16-bit PNG, TIFF or PPM file with several channels.
_16_BIT_COLOR_TILE = re.compile(r"(RGB.?|LA);16[BLN]|'RGB', 65535")

# Matches the start of a JPEG 2000 codestream, and captures its first channel's bit depth minus 1.
_JPEG_2000_BIT_DEPTH = re.compile(rb"\xff\x4f\xff\x51.{38}(.)", re.DOTALL)

type ImageSource = str | os.PathLike[str] | bytes  # a file's path, or its content


def get_natural_sort_key(name: str) -> tuple[list[str | int], str]:
    """Returns a key that compares runs of digits as integers, so `f_2` sorts before `f_10`."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if part.isdecimal() else part for part in parts], name


def list_images(directory: str | os.PathLike[str]) -> list[Path]:
    """Returns a directory's images in natural order, without hidden files such as `._001.jpg`."""
    images = [
        path
        for path in Path(directory).iterdir()
        if path.suffix.lower() in IMAGE_SUFFIXES
        and not path.name.startswith(".")
        and not path.is_dir()
    ]
    return sorted(images, key=lambda path: get_natural_sort_key(path.stem))


def describe_source(source: ImageSource, name: str | None = None) -> str:
    """Returns the label of `source` in error messages: `name` if given, otherwise its path."""
    if not isinstance(source, str | os.PathLike | bytes):
        raise InputError(f"expected an image file's path or bytes, not a {type(source).__name__}")
    return name or ("image" if isinstance(source, bytes) else os.fspath(source))


@contextlib.contextmanager
def translate_image_errors(label: str) -> Iterator[None]:
    """Raises any exception of Pillow in the block as an `InputError` about the image `label`."""
    try:
        yield
    except InputError:
        raise
    except FileNotFoundError:
        raise InputError(f"no such file: {label}") from None
    except UnidentifiedImageError:
        raise InputError(f"{label} is not a readable image") from None
    except Exception as error:  # the type depends on the plugin and on the corruption
        raise InputError(f"cannot read {label}: {error}") from None


def has_16_bit_color(image: Image.Image) -> bool:
    """Returns whether Pillow will reduce `image`, which is not loaded yet, to 8 bits a channel."""
    file = getattr(image, "fp", None)
    if file and image.format == "JPEG2000" and image.mode in ("LA", "RGB", "RGBA"):
        file.seek(0)  # Pillow does not report the bit depth
        match = _JPEG_2000_BIT_DEPTH.search(file.read())
        return match is not None and match[1][0] & 0x7F >= 8
    return bool(_16_BIT_COLOR_TILE.search(str(getattr(image, "tile", ""))))


def open_image(source: ImageSource, name: str | None = None) -> Image.Image:
    """Decodes an image and applies its EXIF orientation.

    Args:
      source: the file's path, or its content.
      name: the image's label in error messages.

    Returns:
      The loaded image. `info["has_16_bit_color"]` is true if the file has 16-bit color channels, of
      which Pillow keeps the high 8 bits.

    Raises:
      InputError: the file is missing, is not an image, or is corrupt.
    """
    file = io.BytesIO(source) if isinstance(source, bytes) else source
    with translate_image_errors(describe_source(source, name)):
        with Image.open(file) as image:
            image.info["has_16_bit_color"] = has_16_bit_color(image)
            ImageOps.exif_transpose(image, in_place=True)
        if image.format == "PNG":  # decoding skips the chunk checksums
            with Image.open(file) as unloaded_image:
                unloaded_image.verify()
        return image


def decode_with_opencv(
    source: ImageSource, name: str | None = None, page_index: int = 0
) -> np.ndarray:
    """Decodes 16-bit color, of which Pillow discards the low 8 bits, and other TIFF samples.

    Args:
      source: the file's path, or its content.
      name: the image's label in error messages.
      page_index: the page of a multi-page file.

    Returns:
      Gray or RGB [H, W, 1 or 3] of the stored type, with the EXIF orientation applied.
    """
    content = (
        np.frombuffer(source, np.uint8)
        if isinstance(source, bytes)
        else np.memmap(Path(source), np.uint8, "r")  # a page does not need the whole file
    )
    flags = cv2.IMREAD_ANYCOLOR | cv2.IMREAD_ANYDEPTH
    is_decoded, pages = cv2.imdecodemulti(content, flags, range=(page_index, page_index + 1))
    if not is_decoded:
        raise InputError(
            f"cannot decode the high-bit-depth samples of {describe_source(source, name)}"
        )
    return np.ascontiguousarray(np.atleast_3d(pages[0])[..., ::-1])


def encode_png(image: Image.Image, **options: Any) -> bytes:
    """Returns `image` as the content of a PNG file. `options` are passed to `Image.save`."""
    file = io.BytesIO()
    image.save(file, "PNG", **options)
    return file.getvalue()
