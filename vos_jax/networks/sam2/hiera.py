"""SAM 2.1's image encoder: Hiera (Ryali et al. 2023) and a feature pyramid."""

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from vos_jax.networks.sam2.blocks import Mlp, apply_dense, apply_gelu, apply_layer_norm
from vos_jax.networks.sam2.sizes import Dimensions
from vos_jax.ops.attention import compute_attention
from vos_jax.ops.convolution import Conv
from vos_jax.ops.precision import multiply_matrices, use_precision
from vos_jax.ops.target import prevent_fusion


class HieraBlock(nn.Module):
    width: int
    heads: int
    window: int | None  # the window's side; None selects global attention

    @nn.compact
    def __call__(self, x: Array) -> Array:
        """Maps `x` [y, x, channel] to `width` channels, and halves its size if that widens it."""
        window = self.window or len(x)
        y = apply_layer_norm(x, "norm1", 1e-6)
        # SAM 2.1 pads windows with zeros before this projection, which maps them to the bias.
        # Projecting first and padding with the bias gives the same result with fewer operations.
        kernel = self.param(
            "qkv_kernel", nn.linear.default_kernel_init, (y.shape[-1], 3 * self.width)
        )
        bias = self.param("qkv_bias", nn.initializers.zeros, (3 * self.width,))
        q, k, v = jnp.split(multiply_matrices(y, kernel), 3, axis=-1)
        query_window = window
        if x.shape[-1] != self.width:
            x, q, query_window = (
                _pool_2x2(apply_dense(y, self.width, "shortcut")),
                _pool_2x2(q),
                window // 2,
            )
        q_bias, k_bias, v_bias = jnp.split(bias.astype(y.dtype), 3)
        y = compute_attention(
            _partition_windows(q, query_window) + q_bias,
            _partition_windows(k, window) + k_bias,
            _partition_windows(v, window) + v_bias,
            self.heads,
        )
        x = prevent_fusion(
            x + apply_dense(_merge_windows(y, query_window, len(x)), self.width, "out")
        )
        y = Mlp((4 * self.width, self.width), apply_gelu, name="mlp")(
            apply_layer_norm(x, "norm2", 1e-6)
        )
        return prevent_fusion(x + y)


class ImageEncoder(nn.Module):
    size: Dimensions

    @nn.compact
    def __call__(self, image: Array, skip4: Conv, skip8: Conv) -> tuple[Array, Array, Array]:
        """Returns features [y, x, channel] at strides 4, 8 and 16.

        Args:
          image: normalized and square, [y, x, 3].
          skip4: the mask decoder's 1x1 convolution of the features at stride 4.
          skip8: the same at stride 8.
        """
        size = self.size
        x = Conv(size.encoder_width, 7, 4, name="patches")(image)
        x += self._compute_position_embedding(len(x)).astype(x.dtype)
        stages, index = [], 0
        for stage, blocks in enumerate(size.blocks):
            for block in range(blocks):
                window = size.windows[stage - 1 if stage and not block else stage]
                x = HieraBlock(
                    size.encoder_width << stage,
                    size.heads << stage,
                    None if index in size.global_blocks else window,
                    name=f"blocks_{index}",
                )(x)
                index += 1
            stages.append(x)
        neck32, neck16, neck8, neck4 = (Conv(size.width, 1, name=f"neck_{i}") for i in range(4))
        features_stride16 = neck16(stages[2]) + neck32(stages[3]).repeat(2, 0).repeat(2, 1)
        return (
            _apply_fused_convs(neck4, skip4, stages[0]),
            _apply_fused_convs(neck8, skip8, stages[1]),
            features_stride16,
        )

    def _compute_position_embedding(self, side: int) -> Array:
        """Returns [side, side, channel]: a resized global embedding plus a repeating one."""
        width, window = self.size.encoder_width, self.size.windows[0]
        normal = nn.initializers.normal(0.02)
        global_embedding = self.param("positions", normal, (width, *[self.size.position_side] * 2))
        window_embedding = self.param("window_positions", normal, (width, window, window))
        resize_weights = _compute_bicubic_weights(self.size.position_side, side)
        tiles = jnp.tile(window_embedding.transpose(1, 2, 0), (side // window, side // window, 1))
        return (
            jnp.einsum("yi,xj,cij->yxc", resize_weights, resize_weights, global_embedding) + tiles
        )


def _apply_fused_convs(first: Conv, second: Conv, x: Array) -> Array:
    """Applies two 1x1 convolutions as one, derived from their outputs on the basis and on zero."""
    with use_precision("highest", "float32"):
        responses = second(first(jnp.eye(x.shape[-1] + 1, x.shape[-1])[None]))[0]
    kernel, bias = responses[:-1] - responses[-1], responses[-1]
    return (multiply_matrices(x, kernel) + bias).astype(x.dtype)


def _compute_bicubic_weights(source: int, target: int) -> np.ndarray:
    """Returns PyTorch's bicubic weights [target, source] (a = -0.75, clamped), not JAX's."""
    centers = (np.arange(target)[:, None] + 0.5) * source / target - 0.5
    taps = np.floor(centers).astype(int) + np.arange(-1, 3)
    d = np.abs(centers - taps)
    weights = np.where(d <= 1, (1.25 * d - 2.25) * d * d + 1, -0.75 * (d - 1) * (d - 2) ** 2)
    one_hot = np.eye(source)[taps.clip(0, source - 1)]
    return np.einsum("tk,tks->ts", weights, one_hot).astype(np.float32)


def _pool_2x2(x: Array) -> Array:
    rows = jnp.maximum(x[::2], x[1::2])
    return jnp.maximum(rows[:, ::2], rows[:, 1::2])


def _partition_windows(x: Array, window: int) -> Array:
    """Reshapes [y, x, channel] to [window, token, channel], padded with zeros."""
    count = -(-len(x) // window)
    x = jnp.pad(x, [(0, count * window - len(x))] * 2 + [(0, 0)])
    return (
        x.reshape(count, window, count, window, -1).swapaxes(1, 2).reshape(count**2, window**2, -1)
    )


def _merge_windows(x: Array, window: int, side: int) -> Array:
    count = -(-side // window)
    x = x.reshape(count, count, window, window, -1).swapaxes(1, 2)
    return x.reshape(count * window, count * window, -1)[:side, :side]
