"""How input masks override predictions, and when they contradict the memory."""

import jax.numpy as jnp
from jax import Array, lax

from vos_jax.slots import ABSENT

INPUT_MASK_LOGIT = 32.0  # its softmax is one-hot in float32
_ERROR_CELL_SIDE = 4  # pixels; a thinner error is an imprecise boundary, not another object
_MIN_AREA_RATIO = 0.8  # of an object in one frame to itself in the previous frame


def apply_input_masks(logits: Array, masks: Array, overlaps: Array | None = None) -> Array:
    """Overrides `logits` [1 + object, y, x] with each non-empty `masks` [object, y, x].

    Args:
      logits: the prediction.
      masks: bool.
      overlaps: bool [object, object]; the pairs of which neither takes pixels from the other.
    """
    is_given, is_covered = masks.any((1, 2), keepdims=True), masks.any(0)
    if overlaps is not None:
        is_covered = jnp.tensordot(~jnp.pad(overlaps, ((1, 0), (0, 0))), masks, 1)
    # XLA may round the maximum differently in two places, which would give a gradient of 0 / 0.
    max_logit = lax.stop_gradient(logits.max(0))
    # Pixels that a correction removes from an object, or that no slot predicts, become background.
    is_unassigned = (is_given & (logits[1:] == max_logit)).any(0) | (max_logit == ABSENT)
    logits = logits.at[0].set(jnp.where(is_unassigned, jnp.maximum(logits[0], 0), logits[0]))
    suppressed = jnp.maximum(logits - jnp.maximum(max_logit, 0) - INPUT_MASK_LOGIT, ABSENT)
    logits = jnp.where(is_covered, suppressed, logits)
    return logits.at[1:].set(jnp.where(is_given, convert_mask_to_logits(masks), logits[1:]))


def convert_mask_to_logits(mask: Array) -> Array:
    """Returns saturated logits with the shape of the bool `mask`."""
    return jnp.where(mask, INPUT_MASK_LOGIT, -INPUT_MASK_LOGIT)


def remove_overlaps(masks: Array) -> Array:
    """Assigns each pixel of bool `masks` [object, y, x] to the smallest mask that contains it."""
    areas = jnp.where(masks, masks.sum((1, 2), keepdims=True), masks[0].size + 1)
    return masks & (areas.argmin(0) == jnp.arange(len(masks))[:, None, None])


def measure_corrections(
    predicted: Array, corrected: Array, previous_areas: Array, outside_fractions: Array
) -> Array:
    """Returns float32 [object]: the fraction of each object that the input masks changed.

    Args:
      predicted: bool [object, y, x]; the masks before the input masks were applied.
      corrected: the same, after.
      previous_areas: float32 [object]; the previous frame's masks, as fractions of these planes.
      outside_fractions: float32 [object]; how much of their boxes lies outside these planes. A
        window is cut around the input mask, so it may lack the part that a correction removes.
    """
    cell = (1, _ERROR_CELL_SIDE, _ERROR_CELL_SIDE)
    is_changed = lax.reduce_window(predicted != corrected, True, lax.bitwise_and, cell, cell)
    union_area = (predicted | corrected).sum((1, 2))
    changed_area = is_changed.sum((1, 2)) * _ERROR_CELL_SIDE**2
    previous_area = previous_areas * predicted[0].size
    unseen_area = jnp.clip(
        _MIN_AREA_RATIO * previous_area - union_area, 0, outside_fractions * previous_area
    )
    return (changed_area + unseen_area) / jnp.maximum(union_area + unseen_area, 1)
