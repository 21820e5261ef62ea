"""Decoders for data sets that define their own mask convention, so that none is inferred."""

import numpy as np

from data_pipelines.errors import InputError
from data_pipelines.images import open_image
from data_pipelines.masks import Mask, make_literal_mask, read_mask
from data_pipelines.masks.mask import list_values
from data_pipelines.masks.palette import DEFAULT_PALETTE

_MIN_SALIENT_LEVEL = 128


def read_binary_mask(data: bytes, name: str) -> Mask:
    """Merges all objects of the file content `data`, which errors call `name`, into id 1."""
    mask = read_mask(data, name)
    return Mask((mask.ids > 0).astype(np.uint8), mask.void, DEFAULT_PALETTE)


def read_id_mask(data: bytes, name: str) -> Mask:
    """Reads each stored value as an object id, 255 included."""
    return make_literal_mask(np.asarray(open_image(data, name)), has_void=False)


def read_object_mask(data: bytes, name: str) -> np.ndarray:
    """Returns bool [H, W], the nonzero pixels of a file that holds a single object."""
    image = open_image(data, name)
    if len(image.getbands()) == 1:
        values = np.asarray(image)
    else:
        pixels = np.asarray(image.convert("RGBA"))
        values = pixels[..., :3].max(axis=2) * (pixels[..., 3] > 0)
    if np.count_nonzero(distinct_values := list_values(values)) > 1:
        raise InputError(
            f"{name} has {len(distinct_values)} distinct values, but the mask of a single object "
            "has only 0 and one other"
        )
    return values > 0


def read_salient_mask(data: bytes, name: str) -> Mask:
    """Reads a saliency map as one object: the pixels of level 128 or more."""
    return make_literal_mask((_read_gray_levels(data, name) >= _MIN_SALIENT_LEVEL).astype(np.uint8))


def read_saliency_levels(data: bytes, name: str) -> Mask:
    """Reads a PASCAL-S map: each level of 128 or more is an object.

    An object's level is the fraction of viewers who selected it, times 255.
    """
    levels = _read_gray_levels(data, name)
    salient_levels = np.unique(levels[levels >= _MIN_SALIENT_LEVEL])
    return make_literal_mask(np.searchsorted(salient_levels, levels, side="right").astype(np.uint8))


def _read_gray_levels(data: bytes, name: str) -> np.ndarray:
    return np.asarray(open_image(data, name).convert("L"))
