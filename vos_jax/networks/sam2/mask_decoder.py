"""SAM 2.1's prompt encoder and mask decoder, for one object."""

from collections.abc import Callable
from typing import NamedTuple

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jax import Array

from vos_jax.networks.sam2.blocks import Mlp, apply_dense, apply_gelu, apply_layer_norm
from vos_jax.ops.attention import compute_attention
from vos_jax.ops.convolution import Conv
from vos_jax.ops.precision import multiply_exactly

_HEAD_COUNT = 8
_MASK_COUNT = 4  # the single-mask output, then the three multimask outputs
_EMBEDDING_INIT = nn.initializers.normal(1.0)

# Maps mask logits [y, x] to the threshold of the object score logit.
type ThresholdFn = Callable[[Array], Array]


class DecoderOutput(NamedTuple):
    logits: Array  # float32 [y, x], at stride 4
    object_score_margin: Array  # float32: the object score logit minus `presence_threshold`
    presence_threshold: Array  # float32: the object is present if its score logit exceeds this
    predicted_iou: Array  # float32: the mask's predicted intersection over union
    pointer: Array  # float32 [channel]: the object pointer
    candidates: Array  # float32 [3, y, x]: the logits of the multimask outputs, the best first


def compute_fourier_encoding(coords: Array | np.ndarray, fourier: Array) -> Array:
    """Encodes `coords` [point, 2], (x, y) in [0, 1], with `fourier` [2, channel / 2]."""
    angles = 2 * np.pi * multiply_exactly(coords * 2 - 1, fourier)
    return jnp.concatenate([jnp.sin(angles), jnp.cos(angles)], 1)


class PromptEncoder(nn.Module):
    width: int

    @nn.compact
    def __call__(self, side: int, mask: Array | None) -> tuple[Array, Array, Array]:
        """Encodes a mask prompt, or no prompt.

        Args:
          side: the grid's side.
          mask: an input mask [16 * side, 16 * side], logits [4 * side, 4 * side], or None.

        Returns:
          Two padding tokens [2, channel], the prompt's embedding ([cell, channel], or [channel]
          without a mask), and the grid's position encoding [cell, channel].
        """
        fourier = self.variable(
            "constants", "fourier", lambda: _EMBEDDING_INIT(self.make_rng(), (2, self.width // 2))
        ).value
        centers = (np.arange(side, dtype=np.float32) + 0.5) / side
        coords = np.stack(np.meshgrid(centers, centers), -1).reshape(-1, 2)
        image_pe = compute_fourier_encoding(coords, fourier)
        tokens = jnp.tile(self.param("no_point", _EMBEDDING_INIT, (self.width,)), (2, 1))
        if mask is None:
            return tokens, self.param("no_mask", _EMBEDDING_INIT, (self.width,)), image_pe
        x = mask[..., None]
        if len(x) > 4 * side:
            x = Conv(1, 4, 4, name="shrink")(x)
        x = apply_gelu(apply_layer_norm(Conv(4, 2, 2, name="conv1")(x), "norm1", 1e-6))
        x = apply_gelu(apply_layer_norm(Conv(16, 2, 2, name="conv2")(x), "norm2", 1e-6))
        return tokens, Conv(self.width, 1, name="conv3")(x).reshape(-1, self.width), image_pe


class Attention(nn.Module):
    inner_width: int

    @nn.compact
    def __call__(
        self, queries: Array, keys: Array, values: Array, is_valid: Array | None = None
    ) -> Array:
        q = apply_dense(queries, self.inner_width, "query")
        k = apply_dense(keys, self.inner_width, "key")
        v = apply_dense(values, self.inner_width, "value")
        attended = compute_attention(q, k, v, _HEAD_COUNT, is_valid)
        return apply_dense(attended, queries.shape[-1], "out")


class TwoWayBlock(nn.Module):
    """Token self-attention, token-to-image attention, an MLP, and image-to-token attention."""

    is_first: bool

    @nn.compact
    def __call__(
        self,
        tokens: Array,
        image_embeddings: Array,
        query_pe: Array,
        image_pe: Array,
        is_valid: Array | None,
    ) -> tuple[Array, Array]:
        width = tokens.shape[-1]
        self_attention = Attention(width, name="self_attention")
        if self.is_first:
            tokens = self_attention(tokens, tokens, tokens, is_valid)
        else:
            tokens += self_attention(tokens + query_pe, tokens + query_pe, tokens, is_valid)
        tokens = apply_layer_norm(tokens, "norm1")
        image_keys = image_embeddings + image_pe
        tokens += Attention(width // 2, name="to_image")(
            tokens + query_pe, image_keys, image_embeddings
        )
        tokens = apply_layer_norm(tokens, "norm2")
        tokens = apply_layer_norm(tokens + Mlp((8 * width, width), name="mlp")(tokens), "norm3")
        image_embeddings += Attention(width // 2, name="to_tokens")(
            image_keys, tokens + query_pe, tokens, is_valid
        )
        return tokens, apply_layer_norm(image_embeddings, "norm4")


class Upscale(nn.Module):
    """A 2x2 transposed convolution with stride 2, as one matrix product."""

    features: int

    @nn.compact
    def __call__(self, x: Array) -> Array:
        shape = (2, 2, self.features, x.shape[-1])
        kernel = self.param("kernel", nn.initializers.lecun_normal(-1, -2), shape)
        bias = self.param("bias", nn.initializers.zeros, (self.features,))
        y = jnp.einsum("yxi,aboi->yaxbo", x, kernel.astype(x.dtype)) + bias.astype(x.dtype)
        return y.reshape(2 * x.shape[0], 2 * x.shape[1], self.features)


class MaskDecoder(nn.Module):
    @nn.compact
    def __call__(
        self,
        prompt: Array,
        image_embeddings: Array,
        image_pe: Array,
        features_stride8: Array,
        features_stride4: Array,
        threshold_fn: ThresholdFn | None = None,
        multimask_output: Array | bool = True,
        is_valid: Array | None = None,
    ) -> DecoderOutput:
        """Decodes one object's mask.

        Args:
          prompt: [token, channel].
          image_embeddings: [cell, channel], at stride 16.
          image_pe: [cell, channel], their position encoding.
          features_stride8: [y / 8, x / 8, channel / 4].
          features_stride4: [y / 4, x / 4, channel / 8].
          threshold_fn: computes the presence threshold; None means 0.
          multimask_output: select among three masks by predicted IoU. SAM 2.1 does so except for
            a box or several points.
          is_valid: bool [token]; false for the tokens of `prompt` that are padding.
        """
        width, side = image_embeddings.shape[-1], len(features_stride8) // 2
        counts = {"presence_token": 1, "quality_token": 1, "mask_tokens": _MASK_COUNT}
        outputs = [self.param(name, _EMBEDDING_INIT, (n, width)) for name, n in counts.items()]
        tokens = query_pe = jnp.concatenate([*outputs, prompt]).astype(image_embeddings.dtype)
        if is_valid is not None:
            is_valid = jnp.pad(is_valid, (len(tokens) - len(prompt), 0), constant_values=True)
        for index in range(2):
            block = TwoWayBlock(is_first=index == 0, name=f"blocks_{index}")
            tokens, image_embeddings = block(tokens, image_embeddings, query_pe, image_pe, is_valid)
        final_attention = Attention(width // 2, name="to_image")
        tokens += final_attention(tokens + query_pe, image_embeddings + image_pe, image_embeddings)
        tokens = apply_layer_norm(tokens, "norm")

        x = image_embeddings.reshape(side, side, width)
        x = Upscale(width // 4, name="upscale1")(x) + features_stride8
        x = apply_gelu(apply_layer_norm(x, "upscale_norm", 1e-6))
        x = apply_gelu(Upscale(width // 8, name="upscale2")(x) + features_stride4)

        def apply_head(name: str, features: int, token: Array) -> Array:
            return Mlp((width, width, features), name=name)(token).astype(jnp.float32)

        predicted_ious = nn.sigmoid(apply_head("quality", _MASK_COUNT, tokens[1]))
        mask_index = (1 + predicted_ious[1:].argmax()) * multimask_output
        filters = jnp.stack(
            [apply_head(f"filters_{i}", width // 8, tokens[2 + i]) for i in range(_MASK_COUNT)]
        )
        logits = multiply_exactly(x, filters[mask_index])
        presence_threshold = threshold_fn(logits) if threshold_fn else jnp.zeros(())
        score_margin = apply_head("presence", 1, tokens[0])[0] - presence_threshold
        no_object = self.param("no_object", _EMBEDDING_INIT, (width,))
        pointer = jnp.where(
            score_margin > 0, apply_head("pointer", width, tokens[2 + mask_index]), no_object
        )
        return DecoderOutput(
            logits,
            score_margin,
            presence_threshold,
            predicted_ious[mask_index],
            pointer,
            jnp.moveaxis(multiply_exactly(x, jnp.roll(filters[1:], 1 - mask_index, 0).T), -1, 0),
        )
