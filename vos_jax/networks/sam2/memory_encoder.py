"""SAM 2.1's memory encoder: computes bank entries from image features and an object's mask."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vos_jax.networks.sam2.blocks import Mlp, apply_gelu, apply_layer_norm
from vos_jax.ops.convolution import Conv

ENTRY_WIDTH = 64


class ConvNextBlock(nn.Module):
    @nn.compact
    def __call__(self, x: Array) -> Array:
        width = x.shape[-1]
        y = apply_layer_norm(Conv(width, 7, depthwise=True, name="depthwise")(x), "norm", 1e-6)
        y = Mlp((4 * width, width), apply_gelu, name="mlp")(y)
        return x + self.param("gain", nn.initializers.constant(1e-6), (width,)).astype(x.dtype) * y


class MemoryEncoder(nn.Module):
    @nn.compact
    def __call__(self, features: Array, mask: Array, is_present: Array) -> Array:
        """Returns the entries [cell, ENTRY_WIDTH].

        Args:
          features: [y / 16, x / 16, channel].
          mask: [y, x], in [0, 1].
          is_present: bool scalar; if false, the occlusion embedding is added.
        """
        x = (20 * mask - 10)[..., None].astype(features.dtype)
        for index in range(4):
            x = Conv(4 * x.shape[-1], 3, 2, name=f"shrink_{index}")(x)
            x = apply_gelu(apply_layer_norm(x, f"norm_{index}", 1e-6))
        x = features + Conv(features.shape[-1], 1, name="mask_out")(x)
        for index in range(2):
            x = ConvNextBlock(name=f"blocks_{index}")(x)
        x = Conv(ENTRY_WIDTH, 1, name="out")(x).reshape(-1, ENTRY_WIDTH)
        occluded = self.param("occluded", nn.initializers.zeros, (ENTRY_WIDTH,))
        return x + jnp.where(is_present, 0, occluded)
