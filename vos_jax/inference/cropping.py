"""Resampling between a frame and a window of it.

A window is float32 [2, 2]: its top left and bottom right corners, each (y, x) as fractions of the
frame.
"""

import math

import jax.numpy as jnp
from jax import Array

from vos_jax.ops.target import prevent_fusion
from vos_jax.slots import ABSENT
from vos_jax.types import Size


def crop_image(x: Array, window: Array, size: Size) -> Array:
    """Resamples the part of `x` [y, x, ...] inside `window` to float32 [*size, ...]."""
    for axis, length in enumerate(size):  # always along rows: gathering single pixels is slow
        start, stop = window[:, axis] * len(x)
        x = _resample_axis(x, 0, start, (stop - start) / length, length, len(x) / length)
        x = prevent_fusion(x.swapaxes(0, 1))
    return x


def crop_mask(mask: Array, window: Array, size: Size) -> Array:
    """Crops bool `mask` [y, x] to `size`. It keeps at least one pixel."""
    coverage = crop_image(mask, window, size)
    # A coverage of exactly one half is common, and must not be decided by the device's rounding.
    return (coverage > 0) & (coverage >= 0.4999 * coverage.max())


def uncrop_logits(logits: Array, window: Array, size: Size) -> Array:
    """Resamples a window's `logits` [y, x] bilinearly to a frame of `size`; ABSENT outside it."""
    is_inside = {}
    for axis, length in reversed(list(enumerate(size))):
        start, stop = window[:, axis] * length
        step = logits.shape[axis] / (stop - start)
        logits = _resample_axis(logits, axis, -start * step, step, length, max_step=1)
        centers = jnp.arange(length) + 0.5
        is_inside[axis] = (start <= centers) & (centers <= stop)
    return jnp.where(is_inside[0][:, None] & is_inside[1], logits, ABSENT)


def _resample_axis(
    x: Array, axis: int, start: Array, step: Array, count: int, max_step: float
) -> Array:
    """Takes `count` bilinear samples from `start`, antialiased for a `step` up to `max_step`."""
    centers = start + (jnp.arange(count) + 0.5) * step - 0.5
    radius = math.ceil(max_step)
    taps = jnp.floor(centers) + jnp.arange(1 - radius, radius + 1)[:, None]  # [tap, sample]
    weights = jnp.maximum(1 - jnp.abs(taps - centers) / jnp.clip(step, 1, radius), 0)
    weights = (weights / weights.sum(0)).reshape(-1, count, *[1] * (x.ndim - axis - 1))
    taps = jnp.clip(taps, 0, x.shape[axis] - 1).astype(jnp.int32)
    terms = [jnp.take(x, tap, axis, mode="clip") * w for tap, w in zip(taps, weights, strict=True)]
    return prevent_fusion(sum(terms[1:], terms[0]))
