"""Refines a large view only in the tiles near the mask's boundary, so that a click is faster."""

import itertools
from collections.abc import Callable

import numpy as np
from jax import Array

from vos_jax.tracking import resizing

_STRIDE = 4  # pixels per cell of the coarse logits
_MAX_UNTILED_SIDE = 128  # cells
_TILE_SIDE, _HALO = 32, 6  # cells; the halo is the context that the refinement sees around a tile
_CERTAIN_LOGIT = 2.0  # a tile whose logits are all beyond it, with one sign, has no boundary


def refine_boundary_tiles(
    refine: Callable[[np.ndarray, np.ndarray], Array], image: np.ndarray, coarse_logits: np.ndarray
) -> np.ndarray:
    """Returns float32 [y, x]: refined logits near the boundary, and upsampled ones elsewhere.

    Args:
      refine: maps a crop of `image` and of `coarse_logits` to that crop's logits. All crops have
        one shape, so it compiles once.
      image: RGB [y, x, 3].
      coarse_logits: float32 [y / 4, x / 4].
    """
    size = coarse_logits.shape
    if min(size) <= _MAX_UNTILED_SIDE:
        return np.asarray(refine(image, coarse_logits))
    crop_side, tiles = _TILE_SIDE + 2 * _HALO, []
    for corner in map(np.array, itertools.product(*(range(0, x, _TILE_SIDE) for x in size))):
        cells = coarse_logits[_get_square(np.maximum(corner - 1, 0), _TILE_SIDE + 2)]
        if cells.max() > -_CERTAIN_LOGIT and cells.min() < _CERTAIN_LOGIT:
            start = np.clip(corner - _HALO, 0, np.subtract(size, crop_side))
            crop = image[_get_square(start, crop_side, _STRIDE)]
            tiles.append(
                (corner, start, refine(crop, coarse_logits[_get_square(start, crop_side)]))
            )
    logits = resizing.resize_logits(coarse_logits, (image.shape[0], image.shape[1]))
    for corner, start, refined in tiles:  # read only now, so that the device never idles
        tile = np.asarray(refined)[_get_square(corner - start, _TILE_SIDE, _STRIDE)]
        logits[_get_square(corner, _TILE_SIDE, _STRIDE)] = tile
    return logits


def _get_square(corner: np.ndarray, side: int, scale: int = 1) -> tuple[slice, ...]:
    return tuple(slice(scale * x, scale * (x + side)) for x in corner)
