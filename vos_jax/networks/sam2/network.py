"""SAM 2.1 as a `Network`. Each object has a slot, and the background has none."""

import dataclasses
import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Self

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from data_pipelines.errors import InputError
from vos_jax.networks.base import (
    NETWORKS,
    Memory,
    Network,
    PointLabel,
    Prediction,
    PromptableNetwork,
)
from vos_jax.networks.common.refinement import compute_slot_probabilities, compute_uncertainty
from vos_jax.networks.sam2.appearance import BIN_COUNT, compute_color_histogram
from vos_jax.networks.sam2.key_mappings import TRANSFORMERS_MAPPING
from vos_jax.networks.sam2.layers import Features, Sam2Layers
from vos_jax.networks.sam2.memory_encoder import ENTRY_WIDTH
from vos_jax.networks.sam2.pointers import Pointers
from vos_jax.networks.sam2.presets import PRESETS, REFINEMENT_WEIGHTS_PATH, REPOSITORIES
from vos_jax.networks.sam2.refinement_head import RefinementHead
from vos_jax.networks.sam2.sizes import SIZES, SizeName
from vos_jax.networks.sam2.thinning import compute_token_weights
from vos_jax.networks.state_dict import Shapes
from vos_jax.ops.resampling import upsample_bilinear
from vos_jax.ops.target import compute_if
from vos_jax.policies import Policy, RecentAndAdaptive
from vos_jax.settings import check_setting
from vos_jax.slots import Slots, compute_max_other_logits, prepend_background, select_by_slot
from vos_jax.types import Size, Variables

_MIN_RETAINED_FRACTION = 0.25
_PROMPT_SIDE = 1024  # SAM 2.1's training size. It costs one frame, and all later masks depend on it

# Training writes only an input mask, which `thin` does not subsample: it only weights the entries
# as default tracking does. The presence threshold has no gradient.
_TRAINING_VALUES: dict[str, Any] = {"thin": True, "caution": 0.0, "check_colours": False}


@NETWORKS.register("sam2")
@dataclasses.dataclass(frozen=True)
class Sam2(PromptableNetwork):
    """SAM 2.1. The defaults are SAM 2.1-tiny at half its training resolution.

    Attributes:
      size: the model size.
      side: the side of the square input image. SAM 2.1 was trained at 1024.
      zoom: the maximum magnification of the window around an object; 1 uses whole frames.
      compete: write the softmax across objects to memory, and treat an object that loses most of
        its mask as absent. SAM 2.1 writes independent sigmoids. For one object the two are equal.
      thin: far from the object, write only one cell in four.
      refine: whether to apply the local refinement of uncertain regions.
      caution: the object score logit that a mask needs if its colors differ from the object's.
      check_colours: whether to apply `caution`.
    """

    has_background = False
    has_independent_objects = True
    merge_on = "token"
    merge_in_place = True  # keys are rotated by their position
    backbones = ("image_encoder",)
    tracking_settings = tuple(f"network.{name}" for name in _TRAINING_VALUES)
    legacy_settings: ClassVar = {
        "network.thin": False,
        "network.check_colours": False,
        "bank.pointers": 15,
    }
    presets = PRESETS
    small_settings: ClassVar = {"network.size": "toy", "network.side": 64}
    seeded_settings: ClassVar = {"network.check_colours": False}  # it rejects random masks
    seeded_means: ClassVar = {"params/mask_decoder/presence/out/bias": 3}  # objects are present
    state_dict_mapping = TRANSFORMERS_MAPPING
    refinement_python_module = RefinementHead.__module__

    size: SizeName = "tiny"
    side: int = 512
    zoom: float = 3.0
    compete: bool = True
    thin: bool = True
    refine: bool = True
    caution: float = 4.5
    check_colours: bool = True

    def __post_init__(self) -> None:
        check_setting(
            self.side > 0 and self.side % 32 == 0, "network.side", self.side, "a multiple of 32"
        )
        check_setting(1 <= self.zoom <= 8, "network.zoom", self.zoom, "from 1 to 8")
        check_setting(self.caution >= 0, "network.caution", self.caution, "0 or more")

    @property
    def layers(self) -> nn.Module:
        caution = self.caution * self.check_colours
        return Sam2Layers(SIZES[self.size], self.side, self.dtype, self.refine, caution)

    def default_policy(self) -> Policy:
        return RecentAndAdaptive()

    def working_size(self, size: Size) -> Size:
        return size if self.has_window(size) else self.view_size(size)

    def has_window(self, size: Size) -> bool:
        return self.zoom > 1

    def get_min_window_size(self, size: Size) -> tuple[float, float]:
        return self.side / self.zoom, self.side / self.zoom

    def view_size(self, size: Size) -> Size:
        return self.side, self.side

    def resized(self, scale: float) -> Self:
        return dataclasses.replace(self, side=32 * max(1, round(self.side * scale / 32)))

    # Tracking.

    def blank_entry(self) -> dict[str, Array]:
        entry = {"token": jnp.zeros(ENTRY_WIDTH, jnp.bfloat16)}
        return entry | {"count": jnp.zeros(1)} if self.thin else entry

    def initial_state(self, slots: int) -> Pointers:
        return Pointers.create_empty(slots, SIZES[self.size].width)

    def encode(self, variables: Variables, frame: Array) -> Features:
        if frame.shape[:2] != (self.side, self.side):
            raise InputError(f"sam2 takes {self.side}x{self.side} frames, not {frame.shape[:2]}")
        return self.run(variables, "encode_image", frame)

    def predict(
        self, variables: Variables, features: Features, memory: Memory, slots: Slots
    ) -> Prediction:
        track_object = functools.partial(self.run, variables, "track_object", features, memory)
        output, hits = slots.map(track_object, slots.indices)
        present_slots = slots.select_slots(output.object_score_margin > 0)
        logits, uncertainty = self.upsample_and_refine_logits(
            variables, features.image, output.logits, present_slots
        )
        details = {
            "logits": output.logits,
            "presence": output.object_score_margin,
            "needed": output.presence_threshold,
            "quality": output.predicted_iou,
            "pointer": output.pointer,
            "uncertainty": jnp.broadcast_to(uncertainty, (len(slots.active), *uncertainty.shape)),
        }
        unrefined = _upsample_logits(output.logits, 4, slots)
        return Prediction(
            logits,
            hits,
            details,
            trust=output.predicted_iou * present_slots.active,
            presence=nn.sigmoid(output.object_score_margin),
            candidates=output.candidates,
            ungated_logits=select_by_slot(present_slots.active, logits[1:], unrefined),
        )

    def upsample_and_refine_logits(
        self, variables: Variables, image: Array, coarse_logits: Array, present_slots: Slots
    ) -> tuple[Array, Array]:
        half_logits = _upsample_logits(coarse_logits, 2, present_slots)
        logits = _upsample_logits(coarse_logits, 4, present_slots)
        masks = nn.softmax(prepend_background(half_logits), axis=0)
        uncertainty = compute_uncertainty(
            compute_slot_probabilities(masks, jnp.append(True, present_slots.active))
        )
        if self.refine:
            features = self.run(variables, "encode_refinement_features", image)
            predict_residual = functools.partial(self.run, variables, "predict_residual", features)
            logits += upsample_bilinear(uncertainty) * present_slots.map(
                predict_residual, half_logits, compute_max_other_logits(half_logits)
            )
        return prepend_background(logits), uncertainty

    def memorize(
        self,
        variables: Variables,
        features: Features,
        prediction: Prediction,
        memory: Memory,
        slots: Slots,
        given: Array,
    ) -> tuple[dict[str, Array], Pointers]:
        is_present = given | (prediction.details["presence"] > 0)
        logits, tracked_pointers = prediction.logits, prediction.details["pointer"]
        if self.refine:  # write unrefined masks, or the refinement's errors would accumulate
            coarse_logits = prediction.details["logits"]
            unrefined = _upsample_logits(coarse_logits, 4, slots.select_slots(is_present))
            logits = jnp.concatenate([logits[:1], select_by_slot(given, logits[1:], unrefined)])
        masks = (nn.softmax(logits, axis=0) if self.compete else nn.sigmoid(logits))[1:]
        entries = slots.map(
            lambda *arguments: self.run(variables, "encode_memory", features, *arguments),
            masks,
            is_present,
        )
        if self.thin:
            entries["count"] = compute_token_weights(masks, memory.frame, given)[..., None]

        def compute_pointer(mask: Array) -> Array:
            return self.run(variables, "compute_object_pointer", features, mask)

        def replace_input_pointers() -> Array:
            return jnp.where(
                given[:, None],
                slots.select_slots(given).map(compute_pointer, masks),
                tracked_pointers,
            )

        vectors = tracked_pointers
        if memory.may_have_input_mask:
            vectors = compute_if(given.any(), replace_input_pointers, tracked_pointers)
        compute_histograms = jax.vmap(compute_color_histogram, (None, 0))
        histograms = compute_histograms(features.image, masks[:, 2::4, 2::4] > 0.5)
        write_pointers = jax.vmap(Pointers.write_pointer, in_axes=(0, 0, 0, None, 0))
        return entries, write_pointers(memory.state, vectors, histograms, memory.frame, given)

    def keeps(self, entries: dict[str, Array], prediction: Prediction) -> Array | bool:
        # A mask that only `caution` rejected is not written as background: that would suppress the
        # object in later frames, and so confirm a wrong rejection.
        margin, threshold = (prediction.details[name][:, None] for name in ("presence", "needed"))
        is_decided = (margin > 0) | (margin <= -threshold)
        return is_decided & (entries["count"][..., 0] > 0 if self.thin else True)

    @property
    def min_retained_fraction(self) -> float:
        return _MIN_RETAINED_FRACTION if self.compete else 0.0

    def prune_state(self, memory: Memory, is_contradicted: Array) -> Pointers:
        max_ages = jnp.where(is_contradicted, 0, memory.policy.pointers)
        return memory.state.prune_rows(memory.bank, memory.frame, max_ages)

    def migrate_state(self, tensors: dict[str, Any]) -> dict[str, Any]:
        if "pointers/birth" not in tensors:
            return tensors
        # Up to version 2, only the latest input mask and the latest prediction had a histogram.
        birth = tensors["pointers/birth"]
        histograms = np.zeros((*birth.shape, BIN_COUNT), np.float32)
        if "colours/given" in tensors:
            histograms[:, 0] = tensors["colours/given"]
            histograms[:, 1:] = tensors["colours/latest"][:, None]
        return {"vectors": tensors["pointers/vectors"], "histograms": histograms, "birth": birth}

    # Training.

    def adapt_for_training(self) -> Self:
        return dataclasses.replace(self, **_TRAINING_VALUES)

    def supervise(
        self,
        variables: Variables,
        features: Features,
        prediction: Prediction,
        slots: Slots,
        is_visible: Array,
    ) -> tuple[Array, dict[str, Array]]:
        # `presence > 0` is not differentiable, so objects are selected by the ground truth.
        logits, _ = self.upsample_and_refine_logits(
            variables, features.image, prediction.details["logits"], slots.select_slots(is_visible)
        )
        return logits, {}

    @property
    def has_refinement(self) -> bool:
        return self.refine

    def get_coarse_tracking_settings(self, side: int) -> dict[str, Any]:
        # SAM 2.1 as published. Clips are already cropped, so they need no window.
        return PRESETS["sam2-exact"] | {"network.side": side}

    def get_coarse_logits(self, details: Mapping[str, Array]) -> tuple[Array, Array]:
        return details["logits"], details["presence"] > 0

    # Weights.

    def get_pretrained_source(self) -> str:
        if self.size not in REPOSITORIES:
            raise InputError(f"network.size={self.size} has no published weights")
        return f"hf://{REPOSITORIES[self.size]}/model.safetensors"

    def get_bundled_weights_path(self) -> Path | None:
        return REFINEMENT_WEIGHTS_PATH if self.refine else None

    # Prompts.

    @classmethod
    def create_prompt_network(cls, tracking_network: Network) -> PromptableNetwork:
        if isinstance(tracking_network, Sam2) and tracking_network.size in REPOSITORIES:
            return Sam2(
                size=tracking_network.size, side=_PROMPT_SIDE, refine=tracking_network.refine
            )
        # Without the refinement, whose license is more restrictive than SAM 2.1's.
        return Sam2(side=_PROMPT_SIDE, refine=False)

    def get_prompt_shapes(self) -> Shapes:
        width = SIZES[self.size].width
        return {"params/marks": (max(PointLabel) + 1, width), "params/no_memory": (width,)}

    def decode_prompt(
        self,
        variables: Variables,
        features: Features,
        points: Array,
        labels: Array,
        previous_logits: Array | None,
    ) -> Array:
        return self.run(variables, "decode_points", features, points, labels, previous_logits)

    def condition_features(
        self, variables: Variables, features: Features, memory: Memory, slot: Array
    ) -> tuple[Features, Array]:
        return self.run(variables, "condition_features", features, memory, slot)


def _upsample_logits(logits: Array, factor: int, present_slots: Slots) -> Array:
    return present_slots.mask(jax.vmap(lambda x: upsample_bilinear(x, factor))(logits))
