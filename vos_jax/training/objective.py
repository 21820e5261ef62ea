"""The loss of one sample: a clip, for any network, or a patch, for a refinement alone."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from data_pipelines.errors import InputError
from data_pipelines.masks import VOID
from data_pipelines.sampling.clips import Clip
from data_pipelines.sampling.patches import Patch
from vos_jax import inference
from vos_jax.bank import Bank
from vos_jax.model import Model
from vos_jax.networks.base import CoarseToFineNetwork, Memory, Network
from vos_jax.networks.training_mode import fold_in_frame
from vos_jax.ops.target import is_cpu_target
from vos_jax.slots import ABSENT, Slots
from vos_jax.training.losses import LossInputs, compute_losses
from vos_jax.training.sequential_loss import sum_losses_sequentially
from vos_jax.types import Variables


class LossOutput(NamedTuple):
    losses: dict[str, Array]  # scalars: the terms, and their weighted sum as "loss"
    labels: Array  # uint8 [T - 1, y, x]: the predicted object numbers


@dataclasses.dataclass(frozen=True)
class ClipObjective:
    """The loss of a clip. Its first frame is written to the bank, and the others read the bank.

    Nothing is detached, so gradients reach the memory encoder through the bank.

    Attributes:
      model: the network, which is used through `adapt_for_training`, and the policy.
      max_objects: the object count to pad to. Padding does not affect the loss.
      loss_weights: as for `compute_losses`.
    """

    model: Model
    max_objects: int
    loss_weights: Mapping[str, float]

    def __call__(self, variables: Variables, clip: Clip) -> LossOutput:
        network = self.model.network.adapt_for_training()
        frames, labels = jnp.asarray(clip.frames) / 255, jnp.asarray(clip.labels)
        object_numbers = jnp.arange(1 + self.max_objects)
        active = object_numbers <= clip.objects  # [1 + object]
        first_slot = int(not network.has_background)
        masks = labels[:, None] == object_numbers[1:, None, None]  # [T, object, y, x]
        memory = self._create_memory(
            network, fold_in_frame(variables, 0), frames[0], masks[0], Slots(active[first_slot:])
        )

        def compute_frame_loss(
            shared: tuple[Variables, Memory, Array], carry: None, item: tuple[Array, ...]
        ) -> tuple[Array, tuple[None, LossOutput]]:
            (variables, memory, active), (index, frame, labels, is_visible) = shared, item
            variables, slots = fold_in_frame(variables, index), Slots(active[first_slot:])
            features = network.encode(variables, frame)
            prediction = network.predict(variables, features, memory.replace(frame=index), slots)
            logits, auxiliary_losses = network.supervise(
                variables, features, prediction, slots, is_visible
            )
            inputs = LossInputs(logits, labels, active, prediction.details)
            losses = compute_losses(inputs, self.loss_weights, auxiliary_losses)
            predicted = prediction.logits.argmax(0).astype(jnp.uint8)
            return losses["loss"] / (len(frames) - 1), (carry, LossOutput(losses, predicted))

        shared = variables, memory, active
        items = jnp.arange(1, len(frames)), frames[1:], labels[1:], masks[1:].any((2, 3))
        if is_cpu_target() and len(frames) > 2:  # a batch of frames is no faster there
            total, (losses, predicted) = sum_losses_sequentially(
                compute_frame_loss, shared, None, items
            )
            losses["loss"] = total  # only this output of the loop is differentiable
        else:
            compute_frame_losses = jax.vmap(compute_frame_loss, (None, None, 0))
            _, (_, (losses, predicted)) = compute_frame_losses(shared, None, items)
        return LossOutput(jax.tree.map(jnp.mean, losses), predicted)

    def _create_memory(
        self, network: Network, variables: Variables, frame: Array, masks: Array, slots: Slots
    ) -> Memory:
        """Returns a memory of `frame` and its `masks` [object, y, x], which is read unchunked."""
        given = slots.active
        policy = dataclasses.replace(self.model.bank, chunk=None, top_k=None)
        entries = jax.tree.map(lambda x: jnp.tile(x, (len(given), 1, 1)), network.blank_entry())
        empty_bank = Bank.from_frame(entries, 0, jnp.zeros_like(given), given)
        memory = Memory(empty_bank, network.initial_state(len(given)), jnp.int32(0), policy)

        # Every object has an input mask, so only the prediction's shapes are needed.
        features = network.encode(variables, frame)
        shapes = jax.eval_shape(lambda: network.predict(variables, features, memory, slots))
        # Without the barrier, XLA spends seconds on constant folding, and logs a warning.
        blank = jax.lax.optimization_barrier(jax.tree.map(jnp.zeros_like, shapes))
        ground_truth = blank._replace(
            logits=inference.apply_input_masks(blank.logits + ABSENT, masks)
        )
        entries, state = network.memorize(variables, features, ground_truth, memory, slots, given)
        return memory.replace(bank=Bank.from_frame(entries, 0, given, given), state=state)


@dataclasses.dataclass(frozen=True)
class PatchObjective:
    """The loss of one patch of cached low-resolution logits, after the refinement.

    Attributes:
      model: its network must be a `CoarseToFineNetwork` with the refinement enabled.
      loss_weights: as for `compute_losses`. A patch has no details.
    """

    model: Model
    loss_weights: Mapping[str, float]

    def __post_init__(self) -> None:
        require_refinement(self.model.network)

    def __call__(self, variables: Variables, patch: Patch) -> LossOutput:
        network = require_refinement(self.model.network.adapt_for_training())
        image, coarse_logits = jnp.asarray(patch.frames[0]) / 255, jnp.float32(patch.coarse)
        logits, _ = network.upsample_and_refine_logits(
            variables, image, coarse_logits, Slots(jnp.asarray(patch.present))
        )
        active = jnp.append(True, patch.present)
        # Ignore the pixels of objects that were predicted absent: the refinement cannot add them.
        labels = jnp.where(active.at[patch.labels[0]].get(fill_value=False), patch.labels[0], VOID)
        losses = compute_losses(LossInputs(logits, labels, active, {}), self.loss_weights, {})
        return LossOutput(losses, logits.argmax(0).astype(jnp.uint8)[None])


def require_refinement(network: Network) -> CoarseToFineNetwork:
    """Returns `network`, or raises InputError if it has no separately trainable refinement."""
    if not (isinstance(network, CoarseToFineNetwork) and network.has_refinement):
        raise InputError(
            "head.clips trains a refinement on cached logits, which this network lacks: "
            f"network.name={network.name} has no such module, or its settings disable it"
        )
    return network
