"""Uncertain-region refinement for `sam2`: restores detail in masks decoded at stride 4.

Its inputs are only the image and the logits, so one head serves every side and size of SAM 2.1.
"""

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vos_jax.networks.common.normalization import normalize_image
from vos_jax.networks.common.refinement import compute_local_reference
from vos_jax.networks.common.residual import Residual
from vos_jax.ops.convolution import Conv
from vos_jax.ops.resampling import upsample_bilinear

_FINE_WIDTH, _COARSE_WIDTH = 16, 48  # channels at strides 2 and 4
_LOGIT_SCALE = 8.0  # the approximate magnitude at which SAM 2.1's logits saturate


class RefinementHead(nn.Module):
    def setup(self) -> None:
        self.stem, self.stem_out = Conv(_FINE_WIDTH, 4, 2), Conv(_FINE_WIDTH)
        self.fuse = Conv(_FINE_WIDTH, 1)
        self.down, self.up = Conv(_COARSE_WIDTH, 2, 2), Conv(_FINE_WIDTH, 1)
        self.coarse_blocks = [Residual() for _ in range(2)]
        self.fine_block = Residual()
        # Zero initialization, so that training starts from SAM 2.1's unrefined masks.
        self.out = nn.Dense(4, kernel_init=nn.initializers.zeros)

    def encode_image(self, image: Array, dtype: str) -> Array:
        """Maps an RGB `image` [y, x, 3] in [0, 1] to features [y / 2, x / 2, channel]."""
        x = jnp.pad(normalize_image(image).astype(dtype), ((1, 1), (1, 1), (0, 0)))
        return self.stem_out(nn.relu(self.stem(x)))

    def __call__(
        self, local_features: Array, object_logits: Array, max_other_logits: Array
    ) -> Array:
        """Returns the residual [y, x] of one object's logits.

        Args:
          local_features: [y / 2, x / 2, channel], from `encode_image`.
          object_logits: [y / 2, x / 2].
          max_other_logits: [y / 2, x / 2], the maximum of the other objects' logits.
        """
        logit_margin = object_logits - jnp.maximum(max_other_logits, 0)
        mask = nn.sigmoid(logit_margin)
        (inside, inside_confidence), (outside, outside_confidence) = (
            compute_local_reference(local_features, weights) for weights in (mask, 1 - mask)
        )
        # A reference is undefined where its window has no pixel of that region, so mask it.
        inside_distance = jnp.abs(local_features - inside) * inside_confidence[..., None]
        outside_distance = jnp.abs(local_features - outside) * outside_confidence[..., None]
        logit_features = [
            mask - 0.5,
            *(jnp.tanh(x / _LOGIT_SCALE) for x in (object_logits, max_other_logits)),
        ]
        x = jnp.concatenate(
            [local_features, inside_distance, outside_distance, jnp.stack(logit_features, -1)], -1
        )
        x = self.fuse(x.astype(local_features.dtype))

        context = self.down(nn.relu(x))
        for block in self.coarse_blocks:
            context = block(context)
        x = self.fine_block(x + upsample_bilinear(self.up(context)))
        subpixels = self.out(nn.relu(x)).reshape(*object_logits.shape, 2, 2)
        return _LOGIT_SCALE * subpixels.swapaxes(1, 2).reshape(2 * len(object_logits), -1)
