"""One convolution layer for all networks, which selects the fastest algorithm for the target."""

import functools
import itertools
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import traverse_util
from jax import Array, lax

from vos_jax.ops import winograd
from vos_jax.ops.precision import multiply_matrices, round_operand
from vos_jax.ops.target import is_cpu_target, prevent_fusion
from vos_jax.types import Variables

# With fewer channels, Winograd's transforms cost more than they save. XLA's gradients are slower.
_MIN_WINOGRAD_CHANNELS, _MIN_WINOGRAD_CHANNELS_IN_TRAINING = 128, 32
# Up to this many output channels, a CPU is faster projecting for each tap and then shifting.
_MAX_PER_TAP_FEATURES = 2


class Conv(nn.Module):
    """A convolution of one image [y, x, channel]. The result has the dtype of the input.

    Attributes:
      features: the number of output channels.
      size: the kernel's side. Odd kernels are zero-padded by `size // 2`, as in PyTorch; even
        kernels are not padded.
      stride: along both axes.
      use_bias: whether to add a bias.
      depthwise: whether each channel is convolved separately.
    """

    features: int
    size: int = 3
    stride: int = 1
    use_bias: bool = True
    depthwise: bool = False

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (self.size, self.size, 1 if self.depthwise else x.shape[-1], self.features)
        he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        kernel = self.param("kernel", he_normal, shape).astype(x.dtype)
        is_tunable = self.stride == 1 and is_cpu_target()
        # XLA's GPU compiler in JAX 0.11 aborts on a strided slice that it fuses into a product.
        if self.size == 1 and (self.stride == 1 or is_cpu_target()):
            y = multiply_matrices(x[:: self.stride, :: self.stride], kernel[0, 0])
        elif is_tunable and x.dtype == jnp.float32 and self.has_variable("tuned", "kernel"):
            y = winograd.apply_convolution(x, kernel, self.get_variable("tuned", "kernel"))
        elif is_tunable and self.depthwise:  # XLA's grouped convolution is slow on a CPU
            y = _sum_shifted_taps(x, self.size, lambda x, dy, dx: x * kernel[dy, dx, 0])
        elif is_tunable and self.features <= _MAX_PER_TAP_FEATURES:
            taps = x @ kernel.transpose(2, 0, 1, 3).reshape(x.shape[-1], -1)
            taps = taps.reshape(*x.shape[:2], self.size, self.size, -1)
            y = _sum_shifted_taps(taps, self.size, lambda taps, dy, dx: taps[:, :, dy, dx])
        else:
            y = lax.conv_general_dilated(
                round_operand(x[None]),
                round_operand(kernel),
                (self.stride, self.stride),
                [(self.size // 2, self.size // 2)] * 2 if self.size % 2 else "VALID",
                dimension_numbers=("NHWC", "HWIO", "NHWC"),
                feature_group_count=self.features if self.depthwise else 1,
            )[0]
        if self.use_bias:
            y += self.param("bias", nn.initializers.zeros, (self.features,))
        return y.astype(x.dtype)  # after the bias, whose gradient is then summed in float32


def tune(variables: Variables, training: bool = False) -> Variables:
    """Adds Winograd-transformed kernels, which make float32 convolutions faster on a CPU.

    Call it again whenever `params` change. Variables on an accelerator are returned unchanged.

    Args:
      variables: a network's Flax collections.
      training: also transform narrower kernels, which pays when they are differentiated.
    """
    min_channels = _MIN_WINOGRAD_CHANNELS_IN_TRAINING if training else _MIN_WINOGRAD_CHANNELS
    params = traverse_util.flatten_dict(variables["params"])
    if any(map(_is_on_accelerator, params.values())):
        return variables
    tuned = {
        path: winograd.transform_kernel(kernel)
        for path, kernel in params.items()
        if kernel.ndim == 4 and kernel.shape[:2] == (3, 3) and min(kernel.shape[2:]) >= min_channels
    }
    return variables | {"tuned": traverse_util.unflatten_dict(tuned)}


def _is_on_accelerator(x: Array) -> bool:
    """A tracer has no device. On an accelerator, its transform is removed as dead code."""
    is_concrete = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
    return is_concrete and any(device.platform != "cpu" for device in x.devices())


def _sum_shifted_taps(x: Array, size: int, get_tap: Callable[[Array, int, int], Array]) -> Array:
    """Sums `get_tap(x shifted by (dy, dx), dy, dx)` over a square kernel, in one fused loop."""
    padded = prevent_fusion(jnp.pad(x, [(size // 2, size // 2)] * 2 + [(0, 0)] * (x.ndim - 2)))
    terms = [
        get_tap(padded[dy : dy + len(x), dx : dx + x.shape[1]], dy, dx)
        for dy, dx in itertools.product(range(size), repeat=2)
    ]
    return functools.reduce(lax.add, terms)
