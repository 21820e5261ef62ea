"""TIFF files whose sample type Pillow rejects or misreads, which OpenCV decodes instead."""

import contextlib
import io
from collections.abc import Generator
from pathlib import Path

from PIL import TiffImagePlugin as tiff

from data_pipelines.errors import InputError
from data_pipelines.images import ImageSource

_SAMPLE_KINDS = {1: "uint", 2: "int", 3: "float"}  # by the value of the SampleFormat tag
_PILLOW_GRAY_TYPES = ("int16", "int32", "float32")
_OPENCV_TYPES = ("int8", "int16", "int32", "uint32", "int64", "uint64", "float32", "float64")
_OPENCV_LAYOUTS = ((1, 1), (2, 3))  # (photometric interpretation, channel count): gray and RGB


def iterate_tiff_tags(source: ImageSource) -> Generator[tiff.ImageFileDirectory_v2]:
    """Yields the tags of each page of `source`, a path or its content; none if it is no TIFF.

    Values are read lazily, so they are available only until the generator is closed.
    """
    with io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb") as file:
        header = file.read(16)
        if header[:4] not in tiff.PREFIXES:
            return
        header = header if b"+" in header[2:4] else header[:8]  # "+" marks BigTIFF
        offset, visited_offsets = tiff.ImageFileDirectory_v2(header).next, set()
        while offset:
            if offset in visited_offsets:  # `load` leaves `next` at the first page if it fails
                raise OSError("its list of pages is truncated or damaged")
            visited_offsets.add(offset)
            file.seek(offset)
            tags = tiff.ImageFileDirectory_v2(header)
            tags.load(file)
            yield tags
            offset = tags.next


def is_opencv_tiff(source: ImageSource, label: str) -> bool:
    """Returns whether `source` is a TIFF whose first page only OpenCV decodes correctly.

    Raises:
      InputError: neither library decodes that page. The message calls the file `label`.
    """
    with contextlib.closing(iterate_tiff_tags(source)) as pages:
        tags = next(pages, None)
        return tags is not None and _is_opencv_page(tags, label)


def _is_opencv_page(tags: tiff.ImageFileDirectory_v2, label: str) -> bool:
    kind = _SAMPLE_KINDS.get(tags.get(tiff.SAMPLEFORMAT, (1,))[0], "uint")
    bit_count = tags.get(tiff.BITSPERSAMPLE, (1,))[0]
    sample_type, channel_count = f"{kind}{bit_count}", tags.get(tiff.SAMPLESPERPIXEL, 1)
    is_planar = channel_count > 1 and tags.get(tiff.PLANAR_CONFIGURATION) == 2
    if kind == "uint" and bit_count <= (8 if is_planar else 16):
        return False
    if channel_count == 1 and sample_type in _PILLOW_GRAY_TYPES:
        return False
    layout = tags.get(tiff.PHOTOMETRIC_INTERPRETATION), channel_count
    if is_planar or sample_type not in _OPENCV_TYPES or layout not in _OPENCV_LAYOUTS:
        raise InputError(
            f"cannot decode {label}, a TIFF with {channel_count} {'planar ' * is_planar}"
            f"{sample_type} channel(s) and photometric interpretation {layout[0]}; save it as "
            "grayscale or interleaved RGB, in uint16 or float32"
        )
    return True
