"""Winograd's F(4x4, 3x3) convolution (Lavin and Gray 2016), and its gradients, for CPUs.

It needs a quarter of the multiplications. Images are [y, x, channel], zero padded by one pixel,
and are processed in strips of 4x4 tiles that stay in cache.
"""

import dataclasses
from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

# Each matrix transforms one axis; its Kronecker square transforms a flattened tile.
_INPUT, _KERNEL, _OUTPUT = (
    np.kron(matrix, matrix).astype(np.float32)
    for matrix in (
        [
            [4, 0, -5, 0, 1, 0],
            [0, -4, -4, 1, 1, 0],
            [0, 4, -4, -1, 1, 0],
            [0, -2, -1, 2, 1, 0],
            [0, 2, -1, -2, 1, 0],
            [0, 4, 0, -5, 0, 1],
        ],
        np.array([[6, 0, 0], [-4, -4, -4], [-4, 4, -4], [1, 2, 4], [1, -2, 4], [0, 0, 24]]) / 24,
        [[1, 1, 1, 1, 1, 0], [0, 1, -1, 2, -2, 0], [0, 1, 1, 4, 4, 0], [0, 1, -1, 8, -8, 1]],
    )
)
_STRIP_TILES = 160


@jax.jit
def transform_kernel(kernel: Array) -> Array:
    """Returns the spectrum [36, in, out] of `kernel` [3, 3, in, out]."""
    return _transform_first_axis(_KERNEL, kernel.reshape(9, *kernel.shape[2:]))


@jax.custom_vjp
def apply_convolution(x: Array, kernel: Array, spectrum: Array) -> Array:
    """Convolves an image, and returns [y, x, out].

    Args:
      x: [y, x, in].
      kernel: [3, 3, in, out]. Only the backward pass reads it, and it receives the gradient.
      spectrum: `transform_kernel(kernel)`.
    """
    return _convolve_strips(x, spectrum)


def _compute_forward(x: Array, kernel: Array, spectrum: Array) -> tuple[Array, tuple[Array, Array]]:
    return _convolve_strips(x, spectrum), (x, kernel)


def _compute_backward(residuals: tuple[Array, Array], dy: Array) -> tuple[Array, Array, None]:
    x, kernel = residuals
    return (
        _convolve_strips(dy, transform_kernel(kernel[::-1, ::-1].mT)),
        _compute_kernel_gradient(x, dy),
        None,
    )


apply_convolution.defvjp(_compute_forward, _compute_backward)


@dataclasses.dataclass(frozen=True)
class _Strips:
    count: int
    rows: int  # of tiles, in each strip
    columns: int

    @classmethod
    def from_image(cls, x: Array) -> Self:
        rows, columns = -(-x.shape[0] // 4), -(-x.shape[1] // 4)
        count = -(-rows // max(1, round(_STRIP_TILES / columns)))
        return cls(count, -(-rows // count), columns)

    def make_tile_reader(self, x: Array, border: int) -> Callable[[Array], Array]:
        """Returns a function from a strip's index to its tiles, [pixel, tile, channel]."""
        height, width = 4 * self.rows * self.count + border, 4 * self.columns + border
        x = jnp.pad(x, ((border, height - x.shape[0]), (border, width - x.shape[1]), (0, 0)))
        side, stride, pixels = 4 + 2 * border, x.shape[1], x.reshape(-1, x.shape[2])
        dy, dx, row, column = np.ogrid[:side, :side, : self.rows, : self.columns]
        first = ((4 * row + dy) * stride + 4 * column + dx).reshape(side**2, -1)
        return lambda strip: pixels.at[first + strip * 4 * self.rows * stride].get(
            mode="promise_in_bounds"
        )

    def fold_strips(self, function: Callable[[Array, Array], Array], start: Array) -> Array:
        # With a constant count of 1, XLA would recompute the input inside each tile.
        return lax.fori_loop(0, lax.optimization_barrier(self.count), function, start)


@jax.jit  # layers of one shape then share a trace
@sequential_vmap  # a batch of strips would not stay in cache
def _convolve_strips(x: Array, spectrum: Array) -> Array:
    strips = _Strips.from_image(x)
    tiles, shape = (
        strips.make_tile_reader(x, border=1),
        (strips.rows, 4, strips.columns, 4, spectrum.shape[2]),
    )

    def write_strip(strip: Array, y: Array) -> Array:
        block = _transform_first_axis(
            _OUTPUT, _transform_first_axis(_INPUT, tiles(strip)) @ spectrum
        )
        block = block.reshape(4, 4, strips.rows, strips.columns, -1).transpose(2, 0, 3, 1, 4)
        return lax.dynamic_update_index_in_dim(y, block, strip, 0)

    y = strips.fold_strips(write_strip, jnp.zeros((strips.count, *shape), x.dtype))
    return y.reshape(-1, 4 * strips.columns, shape[-1])[: x.shape[0], : x.shape[1]]


@jax.jit
@sequential_vmap
def _compute_kernel_gradient(x: Array, dy: Array) -> Array:
    strips = _Strips.from_image(x)
    inputs, outputs = strips.make_tile_reader(x, border=1), strips.make_tile_reader(dy, border=0)

    def add_strip(strip: Array, total: Array) -> Array:
        return total + _transform_first_axis(_INPUT, inputs(strip)).mT @ _transform_first_axis(
            _OUTPUT.T, outputs(strip)
        )

    spectrum = strips.fold_strips(add_strip, jnp.zeros((36, x.shape[2], dy.shape[2]), x.dtype))
    return _transform_first_axis(_KERNEL.T, spectrum).reshape(3, 3, *spectrum.shape[1:])


def _transform_first_axis(matrix: np.ndarray, x: Array) -> Array:
    """Multiplies `matrix` with the first axis of `x`, as one flat product."""
    return jnp.dot(matrix, x.reshape(len(x), -1)).reshape(-1, *x.shape[1:])
