"""Layers and position encodings shared by SAM 2.1's modules. Layers keep their input's dtype."""

from collections.abc import Callable

import flax.linen as nn
import numpy as np
from jax import Array, lax

from vos_jax.ops.precision import multiply_matrices


def apply_dense(x: Array, features: int, name: str) -> Array:
    def multiply_kernel(x: Array, kernel: Array, *_: object, **__: object) -> Array:
        return multiply_matrices(x, kernel)

    return nn.Dense(features, dtype=x.dtype, dot_general=multiply_kernel, name=name)(x)


def apply_layer_norm(x: Array, name: str, epsilon: float = 1e-5) -> Array:
    return nn.LayerNorm(epsilon, dtype=x.dtype, use_fast_variance=False, name=name)(x)


def apply_gelu(x: Array) -> Array:
    """Applies the exact GELU. Flax's uses `erfc`, which takes over twice as long on a CPU."""
    return x * 0.5 * (1 + lax.erf(x * 0.5**0.5))


class Mlp(nn.Module):
    widths: tuple[int, ...]
    activation: Callable[[Array], Array] = nn.relu

    @nn.compact
    def __call__(self, x: Array) -> Array:
        for index, width in enumerate(self.widths[:-1]):
            x = self.activation(apply_dense(x, width, f"hidden_{index}"))
        return apply_dense(x, self.widths[-1], "out")


def compute_sine_frequencies(count: int) -> np.ndarray:
    """Returns float32 [count], with each frequency twice, as in SAM 2.1's sine encoding."""
    return (10_000.0 ** -(np.arange(count) // 2 * 2 / count)).astype(np.float32)


def compute_sine_position_encoding(side: int, channels: int) -> np.ndarray:
    """Returns [side * side, channels]: each cell's row encoding, then its column encoding."""
    coordinates = np.arange(1, side + 1) / (side + 1e-6) * 2 * np.pi
    angles = coordinates[:, None] * compute_sine_frequencies(channels // 2)
    encoding = np.where(np.arange(channels // 2) % 2, np.cos(angles), np.sin(angles))
    rows, columns = np.divmod(np.arange(side * side), side)
    return np.concatenate([encoding[rows], encoding[columns]], 1).astype(np.float32)
