"""Runs a network on all objects at once, in one view."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from vos_jax.inference.input_masks import apply_input_masks, remove_overlaps
from vos_jax.inference.views import Views, get_intensity_scale
from vos_jax.networks.base import Memory, Network, Prediction
from vos_jax.slots import Slots, compute_max_other_logits
from vos_jax.types import Variables


class Assignment(NamedTuple):
    """The objects' masks, each in its view.

    Attributes:
      logits: float32 [1 + object, y, x].
      rival_logits: float32 [object, y, x]; the highest logit of the background and of the objects
        that it competes with.
      overlaps: bool [object, object]; the pairs of objects that do not compete.
    """

    logits: Array
    rival_logits: Array
    overlaps: Array

    @property
    def masks(self) -> Array:
        """bool [object, y, x]."""
        return self.logits[1:] > self.rival_logits


@dataclasses.dataclass(frozen=True)
class JointRunner:
    """Calls the network's methods for one frame. Every pixel belongs to at most one object."""

    network: Network
    variables: Variables
    views: Views
    memory: Memory

    def encode_views(self, slots: Slots) -> Any:
        """Returns the features that the other methods take for `slots`."""
        return self._encode_image(self.views.images[0])

    def predict_masks(self, features: Any, slots: Slots) -> Prediction:
        """Returns `Network.predict` for `slots`."""
        return self.network.predict(self.variables, features, self.memory, slots)

    def assign_pixels(self, logits: Array, overlaps: Array, slots: Slots) -> Assignment:
        """Lets the objects of `slots` compete for the pixels of `logits` [1 + object, y, x]."""
        return Assignment(logits, compute_max_other_logits(logits)[1:], overlaps)

    def apply_masks(
        self, predicted: Assignment, masks: Array, is_new: Array, slots: Slots
    ) -> Assignment:
        """Overrides `predicted` with the input `masks`.

        Args:
          predicted: from `assign_pixels`.
          masks: bool [object, y, x].
          is_new: bool [object]; whether this is the object's first mask.
          slots: the tracked and the new objects.
        """
        logits = apply_input_masks(predicted.logits, remove_overlaps(masks))
        return self.assign_pixels(logits, predicted.overlaps, slots)

    def memorize_masks(
        self, features: Any, prediction: Prediction, result: Assignment, slots: Slots, given: Array
    ) -> tuple[dict[str, Array], Any, Array]:
        """Returns the results of `Network.memorize`, and of `Network.keeps`."""
        return self._memorize(
            features, prediction._replace(logits=result.logits), self.memory, slots, given
        )

    def compute_probabilities(self, result: Assignment) -> Array:
        """Returns float32 [slot, y, x]."""
        return jax.nn.softmax(result.logits, axis=0)[1 - self.network.has_background :]

    def _encode_image(self, image: Array) -> Any:
        return self.network.encode(self.variables, image / get_intensity_scale(image))

    def _memorize(
        self, features: Any, prediction: Prediction, memory: Memory, slots: Slots, given: Array
    ) -> tuple[dict[str, Array], Any, Array]:
        network = self.network
        entries, state = network.memorize(
            self.variables, features, prediction, memory, slots, given
        )
        shape = next(iter(entries.values())).shape[:2]
        return entries, state, jnp.broadcast_to(network.keeps(entries, prediction), shape)
