"""Flattens masks that may overlap into one id map."""

from collections.abc import Mapping

import numpy as np


def flatten_masks(masks: Mapping[int, np.ndarray], shape: tuple[int, ...]) -> np.ndarray:
    """Returns the ids [H, W] of bool `masks` of that `shape`, by id. The smaller is on top."""
    ids = np.zeros(shape, np.min_scalar_type(max(masks, default=0)))
    for object_id in sorted(masks, key=lambda key: -np.count_nonzero(masks[key])):
        ids[masks[object_id]] = object_id
    return ids
