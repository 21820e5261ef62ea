"""`paper`: AFB-URR (Liang et al. 2020), as its authors released it.

`PaperLayers.encode` holds all slot-independent computation: the decoder's skip branches, and the
image channels of each convolution whose input concatenates image and slot features.
"""

import dataclasses
import math
from typing import Any, ClassVar, NamedTuple, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import Array

from vos_jax.bank import Bank
from vos_jax.matching import Tokens
from vos_jax.networks.base import (
    CELL_SIDE,
    NETWORKS,
    BackboneCheckpoint,
    Memory,
    Network,
    Prediction,
)
from vos_jax.networks.common.normalization import normalize_image
from vos_jax.networks.common.refinement import (
    compute_local_reference,
    compute_slot_probabilities,
    compute_uncertainty,
)
from vos_jax.networks.common.residual import Residual
from vos_jax.networks.paper.key_mappings import AUTHORS_MAPPING, TORCHVISION_MAPPING
from vos_jax.networks.paper.resnet import ResNet
from vos_jax.ops.convolution import Conv
from vos_jax.ops.resampling import upsample_bilinear
from vos_jax.policies import Adaptive, Policy
from vos_jax.settings import check_setting
from vos_jax.slots import Slots
from vos_jax.types import Size, Variables

# The released code clamps probabilities to [1e-7, 1 - 1e-7], and float32 rounds the upper bound.
_LOGIT_RANGE = math.log(1e-7), math.log(2**23 - 1)


class Features(NamedTuple):
    """The slot-independent features of one frame. Maps are [y, x, channel] of the padded frame."""

    frame: Array  # [y, x, 3], unpadded
    key: Array  # [cell, 128]
    query: Array  # stride 16: the query value's term of the decoder's first convolution
    skip3: Array  # stride 8
    skip2: Array  # stride 4
    r1: Array  # stride 2
    local: Array  # stride 2: `r1`'s term of the refinement's first convolution
    memory_stem: Array  # stride 2


class MaskHead(nn.Module):
    """Returns logits [y, x]: the difference of two channels, which determines their softmax."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = Conv(2, name="conv")(nn.relu(x)).astype(jnp.float32)
        return y[..., 1] - y[..., 0]


class Decoder(nn.Module):
    width: int

    def setup(self) -> None:
        self.fuse_readout, self.fuse_query = Conv(self.width, use_bias=False), Conv(self.width)
        self.skip3, self.skip3_block = Conv(self.width), Residual()
        self.skip2, self.skip2_block = Conv(self.width), Residual()
        self.block4, self.block3, self.block2 = Residual(), Residual(), Residual()
        self.head = MaskHead()

    def compute_skip_features(
        self, value: Array, r3: Array, r2: Array
    ) -> tuple[Array, Array, Array]:
        return (
            self.fuse_query(value),
            self.skip3_block(self.skip3(r3)),
            self.skip2_block(self.skip2(r2)),
        )

    def __call__(self, features: Features, readout: Array) -> Array:
        x = self.block4(self.fuse_readout(readout) + features.query)
        x = self.block3(features.skip3 + upsample_bilinear(x))
        x = self.block2(features.skip2 + upsample_bilinear(x))
        return upsample_bilinear(self.head(x))


class LocalRefinement(nn.Module):
    """Eq. 11: compares each pixel with the slot's local reference."""

    width: int

    def setup(self) -> None:
        self.fuse_pixel, self.fuse_reference = Conv(self.width), Conv(self.width, use_bias=False)
        self.block = Residual()
        self.head = MaskHead()

    def __call__(self, features: Features, mask: Array) -> Array:
        reference, confidence = compute_local_reference(features.r1, mask)
        return confidence * self.head(self.block(features.local + self.fuse_reference(reference)))


class PaperLayers(nn.Module):
    config: "Paper"

    def setup(self) -> None:
        width, blocks = self.config.width, self.config.blocks
        self.query_encoder, self.memory_encoder = ResNet(width, blocks), ResNet(width, blocks)
        self.mask_stem = Conv(width, 7, 2, use_bias=False)
        self.others_stem = Conv(width, 7, 2, use_bias=False)
        self.key, self.value = Conv(2 * width), Conv(8 * width)
        self.decoder = Decoder(4 * width)
        self.refinement = LocalRefinement(width // 2)

    def encode(self, frame: Array) -> Features:
        x = normalize_image(_pad_to_grid(frame)).astype(self.config.dtype)
        r1, r2, r3, r4 = self.query_encoder(self.query_encoder.stem(x))
        query, skip3, skip2 = self.decoder.compute_skip_features(self.value(r4), r3, r2)
        local = self.refinement.fuse_pixel(r1) if self.config.refine else r1
        key = _flatten_cells(self.key(r4))
        return Features(frame, key, query, skip3, skip2, r1, local, self.memory_encoder.stem(x))

    def decode(self, features: Features, readout: Array) -> Array:
        """Maps one slot's `readout` [cell, 512] to its coarse logits [y / 2, x / 2]."""
        return self.decoder(features, readout.reshape(*features.query.shape[:2], -1))

    def refine(self, features: Features, mask: Array) -> Array:
        """Maps one slot's `M` to the residual `e` of its logits, both [y / 2, x / 2]."""
        return self.refinement(features, mask)

    def memorize(self, features: Features, mask: Array) -> dict[str, Array]:
        """Maps one slot's soft `mask` [y, x] to its entries, each [cell, channel]."""
        mask = _pad_to_grid(mask[..., None]).astype(self.config.dtype)
        stem = features.memory_stem + self.mask_stem(mask) + self.others_stem(1 - mask)
        r4 = self.memory_encoder(stem)[-1]
        entries = {"key": self.key(r4), "value": self.value(r4)}
        return {name: _flatten_cells(x).astype(jnp.float32) for name, x in entries.items()}

    def __call__(self, frame: Array) -> None:
        features = self.encode(frame)
        value = self.memorize(features, frame[..., 0])["value"]
        coarse = self.decode(features, value)
        if self.config.refine:
            self.refine(features, coarse)


@NETWORKS.register("paper")
@dataclasses.dataclass(frozen=True)
class Paper(Network):
    """AFB-URR. The defaults are those of the released network.

    Attributes:
      short_side: larger frames are downscaled to this shorter side.
      refine: whether to apply the local refinement of uncertain regions.
      width: the channel count of the ResNet stems. All other widths are proportional to it.
      blocks: the block count of each ResNet stage.
    """

    has_background = True
    merge_on = "key"
    backbones = ("query_encoder", "memory_encoder")
    small_settings: ClassVar = {"network.width": 4, "network.blocks": (1, 1, 1)}
    state_dict_mapping = AUTHORS_MAPPING
    imagenet_backbone = BackboneCheckpoint(
        "hf://timm/resnet50.tv_in1k/model.safetensors", TORCHVISION_MAPPING
    )
    weights_hint = (
        "Its authors publish theirs at https://huggingface.co/xmlyqing00/AFB-URR: pass one as "
        "--weights FILE.pth, or as --weights hf://xmlyqing00/AFB-URR/FILE.pth"
    )

    short_side: int = 480
    refine: bool = True
    width: int = 64
    blocks: tuple[int, ...] = (3, 4, 6)

    def __post_init__(self) -> None:
        check_setting(self.short_side >= 16, "network.short_side", self.short_side, "at least 16")
        check_setting(self.width >= 2, "network.width", self.width, "at least 2")
        has_three_stages = len(self.blocks) == 3 and min(self.blocks) >= 1
        check_setting(has_three_stages, "network.blocks", self.blocks, "three positive counts")

    @property
    def layers(self) -> nn.Module:
        return PaperLayers(self)

    def default_policy(self) -> Policy:
        return Adaptive()

    def working_size(self, size: Size) -> Size:
        scale = min(1, self.short_side / min(size))
        return round(size[0] * scale), round(size[1] * scale)

    def resized(self, scale: float) -> Self:
        return dataclasses.replace(self, short_side=round(self.short_side * scale))

    def blank_entry(self) -> dict[str, Array]:
        return {"key": jnp.zeros(2 * self.width), "value": jnp.zeros(8 * self.width)}

    def encode(self, variables: Variables, frame: Array) -> Features:
        return self.run(variables, "encode", frame)

    def predict(
        self, variables: Variables, features: Features, memory: Memory, slots: Slots
    ) -> Prediction:
        def create_tokens(rows: Bank) -> Tokens:
            return Tokens(rows.entries["key"], rows.entries["value"], rows.valid)

        def decode_slot(slot: Array) -> tuple[Array, Array]:
            readout = memory.read(slot, features.key, create_tokens)
            return self.run(variables, "decode", features, readout.values), readout.hits

        coarse, hits = slots.map(decode_slot, slots.indices)
        masks = compute_slot_probabilities(nn.sigmoid(coarse), slots.active)
        uncertainty = compute_uncertainty(masks)
        logits = coarse
        if self.refine:  # Eq. 12
            logits += uncertainty * slots.map(
                lambda m: self.run(variables, "refine", features, m), masks
            )

        height, width, _ = features.frame.shape
        top, left = _compute_padding(height)[0], _compute_padding(width)[0]
        logits = jax.vmap(upsample_bilinear)(logits)[:, top : top + height, left : left + width]
        details = {"coarse": coarse, "uncertainty": uncertainty}
        return Prediction(slots.mask(jnp.clip(logits, *_LOGIT_RANGE)), hits, details)

    def memorize(
        self,
        variables: Variables,
        features: Features,
        prediction: Prediction,
        memory: Memory,
        slots: Slots,
        given: Array,
    ) -> tuple[dict[str, Array], Any]:
        masks = nn.softmax(prediction.logits, axis=0)
        entries = slots.map(lambda mask: self.run(variables, "memorize", features, mask), masks)
        return entries, memory.state


def _compute_padding(length: int) -> tuple[int, int]:
    """Returns (before, after) to reach the next multiple of 16. More would change the results."""
    missing = -length % CELL_SIDE
    return missing // 2, missing - missing // 2


def _pad_to_grid(x: Array) -> Array:
    return jnp.pad(x, (_compute_padding(x.shape[0]), _compute_padding(x.shape[1]), (0, 0)))


def _flatten_cells(x: Array) -> Array:
    return x.reshape(-1, x.shape[-1])
