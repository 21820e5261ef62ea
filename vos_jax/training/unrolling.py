"""The loss of a clip that is tracked with `inference.step` (`clip.unroll`)."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from data_pipelines.errors import InputError
from data_pipelines.masks import VOID
from data_pipelines.sampling.clips import Clip
from vos_jax import inference
from vos_jax.model import Model
from vos_jax.networks.base import Network
from vos_jax.networks.training_mode import fold_in_frame
from vos_jax.slots import ABSENT
from vos_jax.training.losses import LossInputs, compute_losses
from vos_jax.training.objective import LossOutput
from vos_jax.training.sequential_loss import sum_losses_sequentially
from vos_jax.types import Variables

type _ReduceFn[T] = Callable[[inference.Output, Array, Array], T]


class _Carry(NamedTuple):
    state: inference.State
    has_started: Array  # bool [object]


class _Item(NamedTuple):
    frame_index: Array  # int32 []
    frame: Array  # uint8 [y, x, 3]
    labels: Array  # uint8 [y, x]


@dataclasses.dataclass(frozen=True)
class UnrolledObjective:
    """The mean loss of the frames after the first, with gradients through every memory write.

    Each object's input mask is its ground truth on the first frame that shows it. The backward pass
    recomputes each step, so only the states between steps are stored.

    Attributes:
      model: the network and the policy, with the settings that track.
      max_objects: the object count to pad to. Padding does not affect the loss.
      loss_weights: as for `compute_losses`.
      truncate_every: gradients do not flow into the state before every n-th frame; None has no
        truncation. With 1, each step is differentiated at once, and none is recomputed.
    """

    model: Model
    max_objects: int
    loss_weights: Mapping[str, float]
    truncate_every: int | None = None

    def __call__(self, variables: Variables, clip: Clip) -> LossOutput:
        if self.truncate_every == 1:
            return self._compute_sequential_loss(variables, clip)
        return self._compute_rematerialized_loss(variables, clip)

    def _compute_rematerialized_loss(self, variables: Variables, clip: Clip) -> LossOutput:
        losses, labels = self.track_clip(variables, clip, self._compute_frame_loss)
        return LossOutput(jax.tree.map(lambda x: x[1:].mean(), losses), labels[1:])

    def _compute_sequential_loss(self, variables: Variables, clip: Clip) -> LossOutput:
        def compute_scaled_loss(
            variables: Variables, carry: _Carry, item: _Item
        ) -> tuple[Array, tuple[_Carry, LossOutput]]:
            carry, output = self._run_step(variables, self._compute_frame_loss, carry, item)
            weight = (item.frame_index > 0) / (len(clip.frames) - 1)
            return weight * output.losses["loss"], (carry, output)

        total, (losses, labels) = sum_losses_sequentially(
            compute_scaled_loss, variables, *self._create_loop_inputs(clip)
        )
        losses = jax.tree.map(lambda x: x[1:].mean(), losses)
        return LossOutput(losses | {"loss": total}, labels[1:])

    def track_clip[T](self, variables: Variables, clip: Clip, reduce_output: _ReduceFn[T]) -> T:
        """Tracks `clip`, and returns the results of `reduce_output`, stacked over all its frames.

        Args:
          variables: the weights.
          clip: one example.
          reduce_output: takes a step's output, the frame's labels [y, x], and bool [object], the
            objects that started on an earlier frame.
        """

        def run_step(carry: _Carry, item: _Item) -> tuple[_Carry, T]:
            if self.truncate_every is not None:
                is_boundary = item.frame_index % self.truncate_every == 0
                carry = jax.tree.map(
                    lambda x: jnp.where(is_boundary, lax.stop_gradient(x), x), carry
                )
            return self._run_step(variables, reduce_output, carry, item)

        rematerialized_step = jax.checkpoint(run_step, prevent_cse=False)
        return lax.scan(rematerialized_step, *self._create_loop_inputs(clip))[1]

    @property
    def _unchunked_model(self) -> Model:
        """A chunked read is a loop of dynamic length, which has no reverse-mode gradient."""
        return Model(self.model.network, dataclasses.replace(self.model.bank, chunk=None))

    def _create_loop_inputs(self, clip: Clip) -> tuple[_Carry, _Item]:
        """Returns the carry before the first frame, and the stacked items of all frames."""
        model, (frame_count, height, width) = self._unchunked_model, clip.labels.shape
        state = inference.init(model, (height, width), self.max_objects)
        # Reads visit every row, so omit the rows that the clip cannot fill before its last read.
        row_count = (frame_count - 1) * math.prod(model.get_grid((height, width)))
        state = state.replace(bank=jax.tree.map(lambda x: x[:, :row_count], state.bank))
        items = _Item(jnp.arange(frame_count), jnp.asarray(clip.frames), jnp.asarray(clip.labels))
        return _Carry(state, jnp.zeros(self.max_objects, bool)), items

    def _run_step[T](
        self, variables: Variables, reduce_output: _ReduceFn[T], carry: _Carry, item: _Item
    ) -> tuple[_Carry, T]:
        (state, has_started), (index, frame, labels) = carry, item
        object_numbers = jnp.arange(1, 1 + self.max_objects)[:, None, None]
        input_masks = (labels == object_numbers) & ~has_started[:, None, None]
        mask = jnp.where(input_masks.any(0), labels, 0)
        state, output = inference.step(
            self._unchunked_model, fold_in_frame(variables, index), state, frame, mask
        )
        result = reduce_output(output, labels, has_started)
        return _Carry(state, has_started | input_masks.any((1, 2))), result

    def _compute_frame_loss(
        self, output: inference.Output, labels: Array, has_started: Array
    ) -> LossOutput:
        inputs = self._create_loss_inputs(output, labels, has_started)
        losses = compute_losses(inputs, self.loss_weights, {})
        return LossOutput(losses, output.labels.astype(jnp.uint8))

    def _create_loss_inputs(
        self, output: inference.Output, labels: Array, has_started: Array
    ) -> LossInputs:
        inputs = LossInputs(output.logits, labels, jnp.append(True, has_started), output.details)
        is_predicted = has_started
        if "ungated_logits" in output.details:
            # Predicted presence has no gradient, so the ground truth's selects the objects.
            inputs = inputs._replace(logits=output.details["ungated_logits"])
            is_predicted &= inputs.masks.any((1, 2))
        elif type(network := self.model.network).supervise is not Network.supervise:
            raise InputError(
                f"clip.unroll does not call the `supervise` of network.name={network.name}: return "
                "its logits as Prediction.ungated_logits, and register its losses in LOSSES"
            )
        logits = jnp.where(jnp.append(True, is_predicted)[:, None, None], inputs.logits, ABSENT)
        # Ignore pixels whose label cannot be predicted: in an input mask, or outside a window.
        true_logits = jnp.take_along_axis(logits, labels[None], 0, mode="fill", fill_value=ABSENT)
        labels = jnp.where(true_logits[0] > ABSENT / 2, labels, VOID)
        return inputs._replace(logits=logits, labels=labels)
