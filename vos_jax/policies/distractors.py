"""A policy that selects frames by their scores: the worked example of `Policy.review`."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array

from data_pipelines.errors import InputError
from vos_jax.bank import Bank
from vos_jax.policies.adaptive import RecentAndAdaptive
from vos_jax.policies.base import POLICIES, Observation
from vos_jax.window import compute_area, compute_box


@POLICIES.register("distractor_aware")
@dataclasses.dataclass(frozen=True)
class DistractorAware(RecentAndAdaptive):
    """Retains the reliable frames that show a distractor, after DAM4SAM (Videnovic et al. 2025).

    Attributes:
      min_confidence: the predicted IoU that such a frame must exceed.
      max_area_change: its mask's largest difference from the recent mean area, as a fraction.
      max_box_ratio: a candidate mask shows a distractor if the mask's box is less than this
        fraction of the box around both.
    """

    min_confidence: float = 0.8
    max_area_change: float = 0.2
    max_box_ratio: float = 0.7

    def notes(self, new: Bank, confidence: Array) -> dict[str, Array]:
        return super().notes(new, confidence) | {"area": jnp.zeros(new.valid.shape)}

    def review(self, bank: Bank, new: Bank, observation: Observation) -> Bank:
        if observation.candidates is None:
            raise InputError(f"bank.policy={self.name} needs a network with candidate masks")
        masks, area = observation.candidates > 0, observation.area
        mask_box, union_box = (jax.vmap(compute_box)(x) for x in (masks[:, 0], masks.any(1)))
        has_distractor = compute_area(mask_box) < self.max_box_ratio * compute_area(union_box)
        is_recent = bank.valid & self.find_recent_entries(bank, new.birth[0, 0], self.recent)
        recent_area = bank.notes["area"].sum(1, where=is_recent) / jnp.maximum(is_recent.sum(1), 1)
        is_stable = jnp.abs(area - recent_area) <= self.max_area_change * recent_area
        is_anchor = has_distractor & is_stable & (observation.predicted_iou > self.min_confidence)
        notes = new.notes | {
            "lasting": new.given | is_anchor[:, None],
            "area": jnp.broadcast_to(area[:, None], new.valid.shape),
        }
        return super().review(bank, new.replace(notes=notes), observation)
