"""The parameter-free parts of uncertain-region refinement. Equation numbers are AFB-URR's."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

_WINDOW_SIDE = 7


def compute_slot_probabilities(probabilities: Array, active: Array) -> Array:
    """Returns `M` [slot, y, x]: the softmax of `probabilities` across the active slots.

    A softmax of probabilities is nearly uniform, but the released weights were trained with it.

    Args:
      probabilities: [slot, y, x], the foreground probability of each slot.
      active: bool [slot].
    """
    return jax.nn.softmax(probabilities, axis=0, where=active[:, None, None])


def compute_uncertainty(masks: Array) -> Array:
    """Eq. 7: maps `M` [slot, y, x] to `U` [y, x], which is 1 where the top two slots tie."""
    best, second = masks[0], jnp.zeros_like(masks[0])
    for mask in masks[1:]:
        second = jnp.maximum(second, jnp.minimum(best, mask))
        best = jnp.maximum(best, mask)
    return jnp.exp(1 - best / (second + 1e-8))


def compute_local_reference(features: Array, mask: Array) -> tuple[Array, Array]:
    """Eq. 10 and 11: pools `features` under `mask` in a window around each pixel.

    Args:
      features: [y, x, channel].
      mask: [y, x], in [0, 1].

    Returns:
      The weighted mean feature [y, x, channel], and the window's maximum of `mask` [y, x].
    """
    area = _WINDOW_SIDE**2
    weights = mask[..., None]
    total = _reduce_windows(features * weights, 0.0, lax.add) / area
    reference = total / (_reduce_windows(weights, 0.0, lax.add) / area + 1e-8)
    return reference.astype(features.dtype), _reduce_windows(weights, -jnp.inf, lax.max)[..., 0]


def _reduce_windows(x: Array, identity: float, reduce: Callable[[Array, Array], Array]) -> Array:
    """Reduces each square window, one axis at a time."""
    for shape in ((_WINDOW_SIDE, 1, 1), (1, _WINDOW_SIDE, 1)):
        x = lax.reduce_window(x, identity, reduce, shape, (1, 1, 1), "SAME")
    return x
