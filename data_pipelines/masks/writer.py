"""Encodes object ids as a PNG that reads back unchanged."""

import zlib

import numpy as np
from PIL import Image, PngImagePlugin

from data_pipelines.errors import InputError
from data_pipelines.images import encode_png
from data_pipelines.masks.palette import DEFAULT_PALETTE, pad_palette

# A PNG text chunk which declares that every value, 255 included, is an object id. It holds the
# palette's checksum, so that it lapses if an editor keeps the chunk but rebuilds the palette.
_MARKER_KEY = "vos-jax object ids"


def encode_mask(
    ids: np.ndarray, palette: np.ndarray | None = None, *, has_void: bool = False
) -> bytes:
    """Encodes ids as a palette PNG, or as a 16-bit grayscale PNG if an id exceeds 255.

    Args:
      ids: integer [H, W], from 0 to 65535.
      palette: uint8 [n, 3], the color of each id. The default is the DAVIS palette.
      has_void: whether to write a plain data set annotation, in which 255 is void. By default,
        `read_mask` returns exactly `ids`.
    """
    min_id, max_id = ids.min(), ids.max()
    if not 0 <= min_id <= max_id < 2**16:
        raise InputError(f"a PNG holds ids from 0 to 65535, not {min_id} to {max_id}")
    image = Image.fromarray(ids.astype(np.uint16 if max_id > 255 else np.uint8, copy=False))
    if max_id <= 255:
        image.putpalette(pad_palette(DEFAULT_PALETTE if palette is None else palette).tobytes())
    metadata = PngImagePlugin.PngInfo()
    if not has_void:
        metadata.add_text(_MARKER_KEY, _compute_palette_checksum(image))
    return encode_png(image, pnginfo=metadata, compress_type=zlib.Z_RLE)


def has_id_marker(image: Image.Image) -> bool:
    """Returns whether `encode_mask` wrote `image`, so that its values are literal ids."""
    return (
        _MARKER_KEY in image.info
        and image.mode in ("P", "I;16")
        and image.info[_MARKER_KEY] == _compute_palette_checksum(image)
    )


def _compute_palette_checksum(image: Image.Image) -> str:
    return f"{zlib.crc32(bytes(image.getpalette() or ())):08x}"
