"""SAM 2.1's Flax module, which processes one frame and one object."""

import functools
from typing import ClassVar, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jax import Array

from vos_jax.bank import Bank
from vos_jax.networks.base import CELL_SIDE, Memory, PointLabel
from vos_jax.networks.common.normalization import normalize_image
from vos_jax.networks.sam2.appearance import compute_presence_threshold
from vos_jax.networks.sam2.blocks import Mlp
from vos_jax.networks.sam2.hiera import HieraBlock, ImageEncoder
from vos_jax.networks.sam2.mask_decoder import (
    Attention,
    DecoderOutput,
    MaskDecoder,
    PromptEncoder,
    ThresholdFn,
    TwoWayBlock,
    compute_fourier_encoding,
)
from vos_jax.networks.sam2.memory_attention import (
    BankAttention,
    FeedForward,
    MemoryAttention,
    SelfAttention,
)
from vos_jax.networks.sam2.memory_encoder import ConvNextBlock, MemoryEncoder
from vos_jax.networks.sam2.pointers import Pointers
from vos_jax.networks.sam2.refinement_head import RefinementHead
from vos_jax.networks.sam2.sizes import Dimensions
from vos_jax.ops.convolution import Conv
from vos_jax.policies import FirstAndLatest
from vos_jax.slots import ABSENT

_MAX_PROMPT_LOGIT = 32.0  # as in SAM 2.1


class Features(NamedTuple):
    """The object-independent features of one frame."""

    image: Array  # RGB [y, x, 3] in [0, 1]
    features_stride4: Array  # [y / 4, x / 4, channel], for the mask decoder
    features_stride8: Array  # [y / 8, x / 8, channel], for the mask decoder
    image_embeddings: Array  # [cell, channel], at stride 16
    queries: Array  # [cell, channel], for the memory attention
    pixel_features: Array  # [y / 16, x / 16, channel], for the memory encoder


class Sam2Layers(nn.Module):
    """All of SAM 2.1's modules, and the refinement head.

    Attributes:
      repeated_modules: the classes whose equal instances are traced once; see `share_traces`.
      dimensions: the hyperparameters of `network.size`.
      side: the side of the square input image.
      dtype: the computation's dtype.
      has_refinement: whether initialization creates the refinement's parameters.
      caution: `network.caution`.
    """

    repeated_modules: ClassVar = (
        *(HieraBlock, SelfAttention, BankAttention, FeedForward),
        *(TwoWayBlock, Attention, ConvNextBlock, Mlp, nn.LayerNorm),
    )

    dimensions: Dimensions
    side: int
    dtype: str
    has_refinement: bool
    caution: float

    def setup(self) -> None:
        width = self.dimensions.width
        self.image_encoder = ImageEncoder(self.dimensions)
        self.skip4, self.skip8 = Conv(width // 8, 1), Conv(width // 4, 1)
        self.memory_attention = MemoryAttention(
            self.side // CELL_SIDE, self.dimensions.memory_layers
        )
        self.prompt_encoder = PromptEncoder(width)
        self.mask_decoder = MaskDecoder()
        self.memory_projection = Conv(width, 1)
        self.memory_encoder = MemoryEncoder()
        self.refinement = RefinementHead()

    def encode_image(self, image: Array) -> Features:
        """Encodes an RGB `image` [side, side, 3] in [0, 1]."""
        normalized = normalize_image(image).astype(self.dtype)
        stride4, stride8, stride16 = self.image_encoder(normalized, self.skip4, self.skip8)
        image_embeddings = stride16.reshape(-1, stride16.shape[-1])
        queries = self.memory_attention.compute_queries(image_embeddings)
        pixel_features = self.memory_projection(stride16)
        return Features(image, stride4, stride8, image_embeddings, queries, pixel_features)

    def track_object(
        self, features: Features, memory: Memory, slot: Array
    ) -> tuple[DecoderOutput, Array]:
        """Returns one object's mask and scores, and the hits [row] of its bank entries.

        Args:
          features: from `encode_image`.
          memory: the bank and the `Pointers`.
          slot: int32 scalar, the object's slot.
        """
        pointers = memory.state
        references = pointers.histograms[slot] * (pointers.birth[slot] >= 0)[:, None]
        threshold_fn = functools.partial(
            compute_presence_threshold, self.caution, features.image, references
        )
        embeddings, hits = self.memory_attention(features.queries, memory, slot)
        return self._decode_mask(features, embeddings, None, threshold_fn), hits

    def compute_object_pointer(self, features: Features, mask: Array) -> Array:
        """Returns the object pointer [channel] of an input `mask` [y, x]."""
        return self._decode_mask(features, features.image_embeddings, mask, None).pointer

    def encode_memory(self, features: Features, mask: Array, is_present: Array) -> dict[str, Array]:
        """Returns one object's entries [cell, channel], in bfloat16 as SAM 2.1 stores them.

        Args:
          features: from `encode_image`.
          mask: [y, x], in [0, 1].
          is_present: bool scalar.
        """
        tokens = self.memory_encoder(features.pixel_features, mask, is_present)
        return {"token": tokens.astype(jnp.bfloat16)}

    def encode_refinement_features(self, image: Array) -> Array:
        """Maps an RGB `image` [y, x, 3] in [0, 1] to features [y / 2, x / 2, channel]."""
        return self.refinement.encode_image(image, self.dtype)

    def predict_residual(
        self, local_features: Array, object_logits: Array, max_other_logits: Array
    ) -> Array:
        """Calls `RefinementHead`, which documents the arguments."""
        return self.refinement(local_features, object_logits, max_other_logits)

    def condition_features(
        self, features: Features, memory: Memory, slot: Array
    ) -> tuple[Features, Array]:
        """Returns the features for `decode_points`, and the tracked logits [y / 4, x / 4]."""
        embeddings, _ = self.memory_attention(features.queries, memory, slot)
        output = self._decode_mask(features, embeddings, None, None)
        embeddings -= self.get_variable("params", "no_memory")  # `decode_points` adds it
        logits = jnp.where(output.object_score_margin > 0, output.logits, ABSENT)
        return features._replace(image_embeddings=embeddings), logits

    def decode_points(
        self, features: Features, coords: Array, labels: Array, previous_logits: Array | None
    ) -> Array:
        """Returns one object's logits [y / 4, x / 4].

        It reads the parameters `marks` and `no_memory`, which initialization does not create.

        Args:
          features: from `encode_image` or `condition_features`.
          coords: [point, 2], (x, y) in [0, 1].
          labels: int [point], each a `PointLabel`.
          previous_logits: [y / 4, x / 4], the mask to refine; or None.
        """
        if previous_logits is not None:
            previous_logits = jnp.clip(previous_logits, -_MAX_PROMPT_LOGIT, _MAX_PROMPT_LOGIT)
        padding, dense, image_pe = self.prompt_encoder(self.side // CELL_SIDE, previous_logits)
        fourier: Array = self.prompt_encoder.get_variable("constants", "fourier")
        marks = jnp.take(self.get_variable("params", "marks"), labels, 0)
        is_valid = labels != PointLabel.PADDING.value
        return self.mask_decoder(
            jnp.concatenate([compute_fourier_encoding(coords, fourier) + marks, padding[:1]]),
            features.image_embeddings + self.get_variable("params", "no_memory") + dense,
            image_pe,
            features.features_stride8,
            features.features_stride4,
            multimask_output=is_valid.sum() == 1,
            is_valid=jnp.append(is_valid, True),
        ).logits

    def _decode_mask(
        self,
        features: Features,
        embeddings: Array,
        mask: Array | None,
        threshold_fn: ThresholdFn | None,
    ) -> DecoderOutput:
        tokens, dense_embedding, image_pe = self.prompt_encoder(self.side // CELL_SIDE, mask)
        return self.mask_decoder(
            tokens,
            embeddings + dense_embedding.astype(embeddings.dtype),
            image_pe.astype(embeddings.dtype),
            features.features_stride8,
            features.features_stride4,
            threshold_fn,
            multimask_output=mask is None,
        )

    def __call__(self, image: Array) -> None:
        """Calls every module once, to create its parameters."""
        features, mask, all_true = self.encode_image(image), image[..., 0], jnp.ones(1, bool)
        self.compute_object_pointer(features, mask)
        entries = {"token": self.encode_memory(features, mask, all_true)["token"][None]}
        bank = Bank.from_frame(entries, 0, all_true, all_true)
        state = Pointers.create_empty(1, self.dimensions.width)
        memory = Memory(bank, state, jnp.int32(1), FirstAndLatest())
        self.track_object(features, memory, jnp.int32(0))
        if self.has_refinement:
            local_features = self.encode_refinement_features(image)
            self.predict_residual(local_features, mask[::2, ::2], mask[::2, ::2])
