"""Runs a network on one object at a time, each in its own view."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from vos_jax.inference.cropping import uncrop_logits
from vos_jax.inference.input_masks import INPUT_MASK_LOGIT, convert_mask_to_logits
from vos_jax.inference.joint import Assignment, JointRunner
from vos_jax.networks.base import Memory, Prediction
from vos_jax.ops.resampling import upsample_bilinear
from vos_jax.slots import ABSENT, Slots, prepend_background, select_by_slot

_PROJECTION_STRIDE = 4  # of the planes that are compared across views, for each pair of objects
_MIN_NESTED_FRACTION = 0.5  # of the smaller mask; less is an error of the tracked mask


@dataclasses.dataclass(frozen=True)
class IndependentRunner(JointRunner):
    """The network sees one slot, and its rivals as background. Objects may overlap."""

    def encode_views(self, slots: Slots) -> Any:
        images, sources = self.views.images, self.views.sources
        if len(images) == 1:
            return super().encode_views(slots)
        is_used = ((sources[:, None] == slots.indices) & slots.active[:, None]).any(0)
        return dataclasses.replace(slots, active=is_used).map(self._encode_image, images)

    def predict_masks(self, features: Any, slots: Slots) -> Prediction:
        def predict_object(slot: Array, *arguments: Any) -> Prediction:
            prediction = self.network.predict(self.variables, *arguments)
            logits = prediction.logits[1:] - prediction.logits[:1]
            return prediction._replace(logits=logits, trust=jnp.ones(1) * prediction.trust)

        prediction = self._map_objects(predict_object, features, slots)
        return prediction._replace(logits=prepend_background(slots.mask(prediction.logits)))

    def assign_pixels(self, logits: Array, overlaps: Array, slots: Slots) -> Assignment:
        rival_logits = self._compute_max_logits(logits[1:], _get_rivals(overlaps), slots)
        return Assignment(logits, jnp.maximum(rival_logits, 0), overlaps)

    def apply_masks(
        self, predicted: Assignment, masks: Array, is_new: Array, slots: Slots
    ) -> Assignment:
        given = masks.any((1, 2))
        logits = select_by_slot(given, convert_mask_to_logits(masks), predicted.logits[1:])
        new_overlaps = self._find_new_overlaps(logits, given, is_new, slots)
        overlaps = self.views.overlaps | new_overlaps
        rivals, is_covered = _get_rivals(overlaps), self.views.rival_masks
        assert is_covered is not None
        # `rival_masks` is exact, but includes the new masks that this object turned out to overlap.
        is_near_rival = self._compute_max_logits(logits, rivals & given, slots) > 0
        is_covered &= is_near_rival | ~new_overlaps.any(1)[:, None, None]
        logits = jnp.where(is_covered, jnp.minimum(logits, -INPUT_MASK_LOGIT), logits)
        rival_logits = self._compute_max_logits(logits, rivals & ~given & ~given[:, None], slots)
        rival_logits = jnp.maximum(rival_logits, INPUT_MASK_LOGIT * is_covered)
        return Assignment(prepend_background(logits), rival_logits, overlaps)

    def memorize_masks(
        self, features: Any, prediction: Prediction, result: Assignment, slots: Slots, given: Array
    ) -> tuple[dict[str, Array], Any, Array]:
        def memorize_object(slot: Array, features: Any, memory: Memory, single: Slots) -> Any:
            logits = jnp.stack([result.rival_logits[slot], result.logits[1 + slot]])
            sliced = _slice_slot(prediction._replace(logits=None), slot)  # type: ignore[arg-type]
            return self._memorize(
                features, sliced._replace(logits=logits), memory, single, given[slot][None]
            )

        entries, state, is_kept = self._map_objects(memorize_object, features, slots)
        return entries, select_by_slot(slots.active, state, self.memory.state), is_kept

    def compute_probabilities(self, result: Assignment) -> Array:
        return jax.nn.sigmoid(result.logits[1:] - result.rival_logits)

    def _map_objects[T](self, function: Callable[..., T], features: Any, slots: Slots) -> T:
        """Joins the results [1, ...] of `function(slot, its features, its memory, one slot)`."""

        def run_object(slot: Array) -> T:
            view_features, memory = features, self.memory
            if len(self.views.images) > 1:
                view_features = jax.tree.map(lambda x: x[self.views.sources[slot]], features)
            bank, state = _slice_slot((memory.bank, memory.state), slot)
            single = dataclasses.replace(slots, active=jnp.ones(1, bool))
            result = function(slot, view_features, memory.replace(bank=bank, state=state), single)
            return jax.tree.map(lambda x: x[0], result)

        return slots.map(run_object, slots.indices)

    def _compute_max_logits(self, logits: Array, is_selected: Array, slots: Slots) -> Array:
        """Returns, in each view, the maximum of the `logits` that `is_selected` [view, object]."""

        def compute_maximum(slot: Array, planes: Array) -> Array:
            maximum = planes.max(0, where=is_selected[slot][:, None, None], initial=ABSENT)
            return upsample_bilinear(maximum, logits.shape[1] // len(maximum))

        slots = slots.select_slots((is_selected & slots.active).any(1))
        return slots.mask(self._map_projections(compute_maximum, logits, slots))

    def _find_new_overlaps(self, logits: Array, given: Array, is_new: Array, slots: Slots) -> Array:
        """Returns bool [object, object]: where a new object's mask overlaps a tracked one."""

        def compute_covered_fractions(slot: Array, planes: Array) -> Array:
            is_inside = planes[slot] > 0
            return ((planes > 0) & is_inside).sum((1, 2)) / jnp.maximum(is_inside.sum(), 1)

        slots = slots.select_slots(self.views.may_overlap)
        fractions = self._map_projections(compute_covered_fractions, logits, slots)
        is_pair = is_new & ~given[:, None]
        return (jnp.maximum(fractions, fractions.T) > _MIN_NESTED_FRACTION) & (is_pair | is_pair.T)

    def _map_projections(
        self, function: Callable[[Array, Array], Array], logits: Array, slots: Slots
    ) -> Array:
        """Maps `function(slot, all of logits [object, y, x] in its view)` over `slots`."""
        if len(self.views.images) == 1:
            return slots.map(lambda slot: function(slot, logits), slots.indices)
        stride, windows = _PROJECTION_STRIDE, self.views.windows
        size = logits.shape[1] // stride, logits.shape[2] // stride
        coarse = logits.reshape(-1, size[0], stride, size[1], stride).mean((2, 4))

        def run_in_view(slot: Array) -> Array:
            start, stop = windows[slot]
            project = jax.vmap(lambda plane, x: uncrop_logits(plane, x, size))
            return function(slot, project(coarse, (windows - start) / (stop - start)))

        return slots.map(run_in_view, slots.indices)


def _get_rivals(overlaps: Array) -> Array:
    return ~overlaps & ~jnp.eye(len(overlaps), dtype=bool)


def _slice_slot[T](tree: T, slot: Array) -> T:
    return jax.tree.map(lambda x: x[slot][None], tree)
