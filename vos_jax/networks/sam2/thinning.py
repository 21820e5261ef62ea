"""Background subsampling (`network.thin`): far from the object, store one cell of each 2x2 block.

Neighboring background cells receive similar attention, so one cell with weight 4 gives a similar
readout. The stored cell cycles with the frame index, so a long-term memory accumulates all four.
There, a static background has more weight than without subsampling.
"""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from vos_jax.networks.base import CELL_SIDE

_TRAINING_GRID_SIDE = 64  # in cells
_MARGIN = 2  # cells within this distance of the object are all stored
_FOREGROUND_THRESHOLD = 0.3  # the mask probability above which a pixel is part of the object


def compute_token_weights(masks: Array, frame: Array, given: Array) -> Array:
    """Returns each entry's multiplicity in the attention softmax, [slot, cell]; 0 drops it.

    The unit is a cell of SAM 2.1's training grid, so that at any side the entries have the same
    total weight relative to the object pointers as in training.

    Args:
      masks: [slot, y, x], in [0, 1].
      frame: int32 scalar, the frame index.
      given: bool [slot], the slots with an input mask, which are not subsampled.
    """
    side = masks.shape[1] // CELL_SIDE
    cells = masks.reshape(-1, side, CELL_SIDE, side, CELL_SIDE).max((2, 4))
    dilated = nn.max_pool(cells[..., None], (2 * _MARGIN + 1,) * 2, padding="SAME")[..., 0]
    phase = np.tile([[0, 1], [2, 3]], (side // 2, side // 2))
    weights = jnp.where(
        (dilated > _FOREGROUND_THRESHOLD) | given[:, None, None], 1, 4 * (phase == frame % 4)
    )
    return weights.reshape(len(masks), -1).astype(jnp.float32) * (_TRAINING_GRID_SIDE / side) ** 2
