"""Upsampling and pooling of feature maps."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def upsample_bilinear(x: Array, factor: int = 2) -> Array:
    """Upsamples `x` [y, x, ...] by `factor`, with half-pixel centers and clamped edges."""
    offsets = (np.arange(factor) + 0.5) / factor - 0.5
    for axis in (1, 0):
        length = x.shape[axis]
        before = jnp.take(x, np.maximum(np.arange(length) - 1, 0), axis, mode="clip")
        after = jnp.take(x, np.minimum(np.arange(length) + 1, length - 1), axis, mode="clip")
        weights = np.maximum(-offsets, 0), 1 - np.abs(offsets), np.maximum(offsets, 0)
        phases = sum(
            jnp.expand_dims(neighbor, axis + 1)
            * weight.reshape(-1, *[1] * (x.ndim - axis - 1)).astype(x.dtype)
            for neighbor, weight in zip((before, x, after), weights, strict=True)
        )
        x = jnp.reshape(phases, (*x.shape[:axis], length * factor, *x.shape[axis + 1 :]))
    return x


@upsample_bilinear.defjvp
def _compute_upsample_jvp(
    factor: int, inputs: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    """Uses two matrix products. The derived rule's transpose would have scatters."""
    y = upsample_bilinear(inputs[0], factor)
    return y, jax.image.resize(tangents[0], y.shape, "linear")


def apply_max_pool(x: Array) -> Array:
    """Pools non-negative `x` [y, x, channel] 3x3 with stride 2. Slices have fast gradients."""
    for axis in (0, 1):
        length = x.shape[axis]
        x = jnp.pad(x, [(int(axis == other),) * 2 for other in range(3)])
        a, b, c = (lax.slice_in_dim(x, start, start + length, 2, axis) for start in range(3))
        x = jnp.maximum(jnp.maximum(a, b), c)
    return x
