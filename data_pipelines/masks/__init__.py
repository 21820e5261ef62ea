"""Conversion between mask files and object ids. docs/masks.md states the rules."""

from data_pipelines.masks.mask import VOID, Mask, make_literal_mask
from data_pipelines.masks.reader import MASK_FORMATS, MaskFormat, interpret_mask_image, read_mask
from data_pipelines.masks.writer import encode_mask

__all__ = [
    "MASK_FORMATS",
    "VOID",
    "Mask",
    "MaskFormat",
    "encode_mask",
    "interpret_mask_image",
    "make_literal_mask",
    "read_mask",
]
