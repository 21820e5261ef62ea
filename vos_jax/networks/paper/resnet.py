"""torchvision's ResNet-50 up to its third stage, with batch norm on stored statistics."""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array, lax

from vos_jax.ops.convolution import Conv
from vos_jax.ops.resampling import apply_max_pool
from vos_jax.ops.target import prevent_fusion


class FrozenBatchNorm(nn.Module):
    """Batch normalization with a trainable scale and bias, and constant statistics."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = x.shape[-1:]
        mean = self.variable("constants", "mean", jnp.zeros, shape).value
        variance = self.variable("constants", "variance", jnp.ones, shape).value
        scale = self.param("scale", nn.initializers.ones, shape) * lax.rsqrt(variance + 1e-5)
        bias = self.param("bias", nn.initializers.zeros, shape) - mean * scale
        return (x * scale + bias).astype(x.dtype)


class Bottleneck(nn.Module):
    width: int
    stride: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        def apply_conv_norm(
            x: Array, name: str, features: int, size: int, stride: int = 1
        ) -> Array:
            x = Conv(features, size, stride, use_bias=False, name=f"conv{name}")(x)
            return FrozenBatchNorm(name=f"bn{name}")(x)

        y = nn.relu(apply_conv_norm(x, "1", self.width, 1))
        y = nn.relu(apply_conv_norm(y, "2", self.width, 3, self.stride))
        y = apply_conv_norm(y, "3", 4 * self.width, 1)
        if x.shape != y.shape:
            x = apply_conv_norm(x, "_shortcut", 4 * self.width, 1, self.stride)
        return prevent_fusion(nn.relu(x + y))


class ResNet(nn.Module):
    """The caller applies `stem`, so that the memory encoder computes it once for all slots."""

    width: int
    blocks: tuple[int, ...]

    def setup(self) -> None:
        self.stem = Conv(self.width, 7, 2, use_bias=False)
        self.stem_bn = FrozenBatchNorm()
        self.stages = [
            [Bottleneck(self.width << stage, 2 if stage and not i else 1) for i in range(blocks)]
            for stage, blocks in enumerate(self.blocks)
        ]

    def __call__(self, stem: Array) -> list[Array]:
        """Maps the stem's output to `r1` to `r4`, each [y, x, channel], at strides 2 to 16."""
        features = [nn.relu(self.stem_bn(stem))]
        x = apply_max_pool(features[0])
        for stage in self.stages:
            for block in stage:
                x = block(x)
            features.append(x)
        return features
