"""The losses that `losses.<name>` selects. Each maps one frame of any network to a scalar."""

import abc
from collections.abc import Mapping
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import Array, lax

from data_pipelines.errors import InputError
from data_pipelines.masks import VOID
from vos_jax.networks.common.refinement import compute_slot_probabilities, compute_uncertainty
from vos_jax.registry import Registrable, Registry


class LossInputs(NamedTuple):
    """One frame's prediction and ground truth.

    Attributes:
      logits: float32 [1 + object, y, x], with the background first. Inactive planes are `ABSENT`.
      labels: int [y, x], the ground-truth index into `logits`, or `VOID` for a pixel to ignore.
      active: bool [1 + object]; false for padding, and for an object that is not tracked yet.
      details: the prediction's, such as `sam2`'s "presence" and "quality" [object].
    """

    logits: Array
    labels: Array
    active: Array
    details: Mapping[str, Array]

    @property
    def masks(self) -> Array:
        """bool [object, y, x]: the ground truth of each object."""
        return self.labels == jnp.arange(1, len(self.logits))[:, None, None]

    @property
    def probabilities(self) -> Array:
        """[object, y, x]: the soft mask of each object."""
        return jax.nn.softmax(self.logits, axis=0)[1:]

    def average_pixels(self, values: Array) -> Array:
        """Returns the mean [...] of `values` [..., y, x] over the pixels that are not void."""
        is_labeled = self.labels != VOID
        return jnp.sum(values, (-2, -1), where=is_labeled) / jnp.maximum(is_labeled.sum(), 1)

    def average_objects(self, values: Array, where: Array | bool = True) -> Array:
        """Returns the mean of `values` [object] over the active objects that `where` selects."""
        is_selected = self.active[1:] & where
        return jnp.sum(values, where=is_selected) / jnp.maximum(is_selected.sum(), 1)


class Loss(Registrable, abc.ABC):
    """A term of the training loss.

    Attributes:
      required_details: the keys of `LossInputs.details` that it reads.
    """

    required_details: ClassVar[tuple[str, ...]] = ()

    @abc.abstractmethod
    def __call__(self, inputs: LossInputs) -> Array:
        """Returns the loss of one frame, a scalar."""


LOSSES = Registry[Loss]("losses", "LOSSES")
# The other keys under which two losses are logged.
_METRIC_NAMES = {"confidence": "confidence_loss", "presence": "presence_loss"}


@LOSSES.register("cross_entropy")
class CrossEntropy(Loss):
    """Eq. 2 of AFB-URR."""

    def __call__(self, inputs: LossInputs) -> Array:
        return inputs.average_pixels(_compute_pixel_losses(inputs))


@LOSSES.register("confidence")
class Confidence(Loss):
    """Eq. 8 of AFB-URR: the root mean square of the uncertainty."""

    def __call__(self, inputs: LossInputs) -> Array:
        masks = compute_slot_probabilities(jax.nn.sigmoid(inputs.logits), inputs.active)
        # With no object or only void pixels the mean is 0, where the square root has no gradient.
        return jnp.sqrt(jnp.maximum(inputs.average_pixels(compute_uncertainty(masks) ** 2), 1e-24))


@LOSSES.register("bootstrapped_cross_entropy")
class BootstrappedCrossEntropy(Loss):
    """The mean cross-entropy of the `fraction` of the pixels where it is highest."""

    fraction = 0.15

    def __call__(self, inputs: LossInputs) -> Array:
        is_labeled, losses = inputs.labels != VOID, _compute_pixel_losses(inputs)
        count = jnp.maximum(jnp.round(self.fraction * is_labeled.sum()), 1).astype(jnp.int32)
        # Void pixels have a loss of 0, so they sort last.
        threshold = jnp.sort(lax.stop_gradient(losses).ravel())[-count]
        # This form is exact with ties at the threshold.
        return threshold + jax.nn.relu(losses - threshold).sum() / count


@LOSSES.register("focal")
class Focal(Loss):
    """Cross-entropy, with each pixel weighted by (1 - its true label's probability) ** `gamma`."""

    gamma = 2

    def __call__(self, inputs: LossInputs) -> Array:
        losses = _compute_pixel_losses(inputs)
        return inputs.average_pixels((-jnp.expm1(-losses)) ** self.gamma * losses)


@LOSSES.register("dice")
class Dice(Loss):
    """1 minus the soft Dice coefficient, smoothed by one pixel, as a mean over the objects."""

    def __call__(self, inputs: LossInputs) -> Array:
        intersection, total = _measure_overlap(inputs, inputs.probabilities)
        return inputs.average_objects(1 - (2 * intersection + 1) / (total + 1))


@LOSSES.register("presence")
class Presence(Loss):
    """Binary cross-entropy of the logit that an object is visible."""

    required_details = ("presence",)

    def __call__(self, inputs: LossInputs) -> Array:
        logits, is_visible = inputs.details["presence"], inputs.masks.any((1, 2))
        return inputs.average_objects(optax.sigmoid_binary_cross_entropy(logits, is_visible))


@LOSSES.register("predicted_iou")
class PredictedIou(Loss):
    """SAM 2's: the absolute error of each visible object's predicted intersection over union."""

    required_details = ("quality",)

    def __call__(self, inputs: LossInputs) -> Array:
        predicted_masks = inputs._replace(labels=inputs.logits.argmax(0)).masks
        intersection, total = _measure_overlap(inputs, predicted_masks.astype(jnp.float32))
        errors = inputs.details["quality"] - intersection / jnp.maximum(total - intersection, 1)
        return inputs.average_objects(jnp.abs(errors), where=inputs.masks.any((1, 2)))


def compute_losses(
    inputs: LossInputs, weights: Mapping[str, float], auxiliary_losses: Mapping[str, Array]
) -> dict[str, Array]:
    """Returns each term by name, and their weighted sum as "loss".

    Args:
      inputs: one frame.
      weights: by name in `LOSSES`. "presence" defaults to 1 if `inputs.details` has that key.
      auxiliary_losses: from `Network.supervise`. Each has the weight 1, unless a named loss
        replaces it.
    """
    weights = {"presence": 1.0, **weights} if "presence" in inputs.details else weights
    terms = {name: _compute_named_loss(name, inputs) for name in weights}
    # A term of weight 0 is only logged, and needs no backward pass.
    total = sum(weight * terms[name] for name, weight in weights.items() if weight)
    terms |= {key: terms[name] for name, key in _METRIC_NAMES.items() if name in terms}
    other_terms = {name: x for name, x in auxiliary_losses.items() if name not in terms}
    return terms | other_terms | {"loss": jnp.float32(total + sum(other_terms.values()))}


def _compute_named_loss(name: str, inputs: LossInputs) -> Array:
    loss = LOSSES.create(name)
    for key in loss.required_details:
        if key not in inputs.details:
            raise InputError(f"losses.{name} needs details[{key!r}], which this network lacks")
    if jnp.ndim(value := loss(inputs)):
        raise InputError(f"losses.{name} must return a scalar, not the shape {value.shape}")
    return value


def _compute_pixel_losses(inputs: LossInputs) -> Array:
    """Returns the cross-entropy [y, x], which is 0 at void pixels."""
    ground_truth = jax.nn.one_hot(inputs.labels, len(inputs.logits), axis=0)
    return -jnp.sum(ground_truth * jax.nn.log_softmax(inputs.logits, axis=0), axis=0)


def _measure_overlap(inputs: LossInputs, predicted_masks: Array) -> tuple[Array, Array]:
    """Returns [object]: the intersection with the ground truth, and the sum of the two areas."""
    is_labeled = inputs.labels != VOID
    total = jnp.sum(predicted_masks + inputs.masks, (1, 2), where=is_labeled)
    return jnp.sum(predicted_masks * inputs.masks, (1, 2)), total
