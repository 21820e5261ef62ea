"""The training state, and the two pure functions of a step, which every device runs."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import struct
from flax.traverse_util import flatten_dict, unflatten_dict
from jax import Array

from data_pipelines.errors import InputError
from data_pipelines.sampling.clips import Clip
from vos_jax.model import Model
from vos_jax.networks.training_mode import (
    CLIP_AXIS,
    IMMUTABLE_COLLECTIONS,
    UpdateSum,
    UpdateSums,
    enable_training,
)
from vos_jax.ops.convolution import tune
from vos_jax.ops.target import is_cpu_target, use_device
from vos_jax.training import parallel
from vos_jax.training.config import TrainConfig
from vos_jax.training.cpu_loops import call_with_canonical_convolutions
from vos_jax.training.freezing import select_frozen_tensors
from vos_jax.training.objective import ClipObjective, LossOutput, PatchObjective
from vos_jax.training.optimizer import get_moving_average
from vos_jax.training.unrolling import UnrolledObjective
from vos_jax.types import Variables
from vos_jax.weights.parts import REFINEMENT_MODULE, select_module_tensors
from vos_jax.weights.storage import Weights

type Tensors = dict[str, Array]  # by path in the variables, as "params.decoder.head.conv.bias"
type Examples = Any  # a batch of the objective's input: a `Clip` or a `Patch`
type Objective = ClipObjective | UnrolledObjective | PatchObjective


class TrainState(struct.PyTreeNode):
    """All state of a run. Its input depends only on the seed and the step.

    Attributes:
      step: int32 [], the number of finished steps.
      trained: the trainable parameters.
      fixed: the tensors without gradients: frozen parameters, constants and mutable collections.
      optimizer: the optimizer's state, including any moving average of `trained`.
    """

    step: Array
    trained: Tensors
    fixed: Tensors
    optimizer: optax.OptState

    @property
    def variables(self) -> Variables:
        return unflatten_dict(self.trained | self.fixed, sep=".")


class MicrobatchGradients(NamedTuple):
    """The terms that one microbatch adds to a device's gradients, losses and updates."""

    gradients: Tensors
    losses: dict[str, Array]
    update_sums: UpdateSums  # of the mutable collections


class StepOutput(NamedTuple):
    """The results of a step, identical on every device."""

    metrics: dict[str, Array]  # scalars
    should_stop: Array  # bool []: whether any host requested a stop


@dataclasses.dataclass(frozen=True)
class Trainer:
    """The static part of a training step.

    Attributes:
      objective: the loss of one example.
      optimizer: updates `TrainState.trained`.
      schedule: the learning rate by step.
      microbatch_count: the number of microbatches whose gradients each device accumulates.
      seed: the seed of the network's random keys.
      mutable_paths: the keys of `TrainState.fixed` that the network's layers update.
    """

    objective: Objective
    optimizer: optax.GradientTransformationExtraArgs
    schedule: optax.Schedule
    microbatch_count: int
    seed: int
    mutable_paths: tuple[str, ...]

    @classmethod
    def create(
        cls, config: TrainConfig, model: Model, variables: Variables
    ) -> tuple[Self, TrainState]:
        """Returns a trainer, and its state before the first step.

        Args:
          config: selects the objective, the optimizer and the frozen modules.
          model: the model to train.
          variables: its initial variables.
        """
        objective, tensors = _create_objective(config, model), flatten_dict(variables, sep=".")
        frozen = select_frozen_tensors(config.frozen, tensors)
        if config.head.clips:
            frozen |= tensors.keys() - select_frozen_tensors([REFINEMENT_MODULE], tensors)
        trained = {k: x for k, x in tensors.items() if k.startswith("params.") and k not in frozen}
        if not trained:
            raise InputError(
                f"no trainable parameters remain with frozen={config.frozen} and "
                f"head.clips={config.head.clips}; remove a module from frozen"
            )
        fixed = {name: x for name, x in tensors.items() if name not in trained}
        schedule = config.optimizer.create_schedule(config.batch, config.clips)
        backbone_names = select_module_tensors(model.network.backbones, tensors)
        optimizer = config.optimizer.create_optimizer(schedule, backbone_names)
        state = TrainState(jnp.int32(0), trained, fixed, jax.jit(optimizer.init)(trained))
        mutable_paths = tuple(
            path
            for path in fixed.keys() - frozen
            if path.split(".")[0] not in IMMUTABLE_COLLECTIONS
        )
        trainer = cls(objective, optimizer, schedule, config.accumulate, config.seed, mutable_paths)
        return trainer, state

    def get_weights(self, state: TrainState) -> Weights:
        """Returns the weights to validate and export, from an unreplicated `state`."""
        trained = state.trained | get_moving_average(state.optimizer)
        return Weights(self.objective.model, state.replace(trained=trained).variables)

    def compute_gradients(
        self, state: TrainState, examples: Examples, indices: Array | None = None
    ) -> tuple[MicrobatchGradients, Array]:
        """Differentiates the loss of one device's microbatch.

        Args:
          state: this device's replica.
          examples: `[example, ...]` arrays.
          indices: int [example], each example's index in the batch of all hosts, from which its
            random key is derived. By default they count from 0.

        Returns:
          Its gradients and losses, and the first example's predicted labels: uint8 [frame, y, x].
        """
        example_count = len(examples.frames)
        step_key = jax.random.fold_in(jax.random.key(self.seed), state.step)

        def compute_loss(trained: Tensors, update_sums: UpdateSums) -> tuple[Array, LossOutput]:
            variables = tune(state.replace(trained=trained).variables, training=True)
            # The convolutions pass their gradients to the kernels in "params".
            variables["tuned"] = jax.lax.stop_gradient(variables.get("tuned", {}))

            def compute_example_loss(example: Examples, index: Array) -> LossOutput:
                key = jax.random.fold_in(step_key, index)
                return self.objective(enable_training(variables, key, update_sums), example)

            losses, labels = _map_examples(
                compute_example_loss,
                (examples, jnp.arange(example_count) if indices is None else indices),
            )
            # A sum: `sum_losses_sequentially` would scale its part of `update_sums` with a mean.
            losses = jax.tree.map(jnp.sum, losses)
            return losses["loss"], LossOutput(losses, labels[0])

        differentiate = jax.grad(compute_loss, (0, 1), has_aux=True)
        if is_cpu_target():
            differentiate = functools.partial(call_with_canonical_convolutions, differentiate)
        zeros = {
            path: UpdateSum(jnp.zeros_like(state.fixed[path]), jnp.zeros(()))
            for path in self.mutable_paths
        }
        (gradients, update_sums), (losses, labels) = differentiate(state.trained, zeros)
        scale = 1 / (example_count * self.microbatch_count)
        gradients, losses = optax.tree.scale(scale, (gradients, losses))
        return MicrobatchGradients(gradients, losses, update_sums), labels

    def apply_gradients(
        self, state: TrainState, accumulated: MicrobatchGradients, requests_stop: Array
    ) -> tuple[TrainState, StepOutput]:
        """Updates the state with the mean gradients of all devices.

        Args:
          state: this device's replica.
          accumulated: the sum over this device's microbatches.
          requests_stop: bool []. It is reduced too, so that all hosts stop after the same step.
        """
        gradients, losses, update_sums = parallel.average_over_devices(accumulated)
        try:
            updates, optimizer_state = self.optimizer.update(
                gradients, state.optimizer, state.trained, value=losses["loss"]
            )
        except TypeError as error:  # a line search needs `value_fn`, for example
            raise InputError(f"cannot apply the optimizer of optimizer.name: {error}") from error
        trained = optax.apply_updates(state.trained, updates)
        fixed = state.fixed | {
            path: state.fixed[path] + jnp.where(count > 0, change / count, 0).astype(change.dtype)
            for path, (change, count) in update_sums.items()
        }
        metrics = losses | {
            "gradient_norm": optax.tree.norm(gradients),
            "weight_norm": optax.tree.norm(trained),
            "learning_rate": self.schedule(state.step),
        }
        should_stop = parallel.average_over_devices(requests_stop.astype(jnp.float32)) > 0
        state = TrainState(state.step + 1, trained, fixed, optimizer_state)
        return state, StepOutput(metrics, should_stop)

    def make_parallel_step(
        self,
    ) -> Callable[[TrainState, Examples, bool], tuple[TrainState, StepOutput, Array]]:
        """Returns the step over all devices.

        It takes a replicated state, which it donates, this host's examples, and whether this host
        requests a stop. It returns the state, the output and the predicted labels, each with a
        leading device axis.
        """
        add_gradients = parallel.map_over_devices(optax.tree.add, donate=True)
        apply_gradients = parallel.map_over_devices(self.apply_gradients, donate=True)

        @functools.cache
        def make_gradient_fn(object_count: int | None) -> Callable[..., Any]:
            objective: Any = self.objective
            if object_count:
                objective = dataclasses.replace(objective, max_objects=object_count)
            trainer = dataclasses.replace(self, objective=objective)
            return parallel.map_over_devices(trainer.compute_gradients)

        def run_step(
            state: TrainState, examples: Examples, requests_stop: bool
        ) -> tuple[TrainState, StepOutput, Array]:
            # Hosts take the examples of a batch in turn.
            indices = np.arange(len(examples.frames)) * jax.process_count() + jax.process_index()
            first, *remaining = parallel.split_microbatches(
                (examples, indices), self.microbatch_count
            )
            stop_flags = np.full(jax.local_device_count(), requests_stop)
            with use_device(jax.local_devices()[0]):
                accumulated, labels = make_gradient_fn(_count_objects(first[0]))(state, *first)
                for microbatch in remaining:
                    gradient_fn = make_gradient_fn(_count_objects(microbatch[0]))
                    accumulated = add_gradients(accumulated, gradient_fn(state, *microbatch)[0])
                return *apply_gradients(state, accumulated, stop_flags), labels

        return run_step


def _create_objective(config: TrainConfig, model: Model) -> Objective:
    clip, weights = config.clip, config.loss_weights
    if config.head.clips:
        return PatchObjective(model, weights)
    if clip.unroll:
        return UnrolledObjective(model, clip.max_objects, weights, clip.truncate_every)
    return ClipObjective(model, clip.max_objects, weights)


def _map_examples[T](function: Callable[..., T], arguments: tuple[Examples, Array]) -> T:
    """Maps `function` over the first axis of `arguments`, which it can name as `CLIP_AXIS`."""
    # A conditional with a batched predicate runs both branches, so a single example is not batched.
    # Several devices must run both: a branch may contain a collective.
    if len(arguments[1]) > 1 or jax.device_count() > 1:
        return jax.vmap(function, axis_name=CLIP_AXIS)(*arguments)
    single_example = jax.tree.map(lambda x: x[0], arguments)
    return jax.vmap(lambda: function(*single_example), axis_name=CLIP_AXIS, axis_size=1)()


def _count_objects(examples: Examples) -> int | None:
    """Returns the number of object slots that a microbatch needs, or None to keep them all.

    Each count is compiled once. Several hosts keep all slots, since they must run one program.
    """
    if isinstance(examples, Clip) and jax.process_count() == 1:
        return max(int(examples.objects.max()), 1)
    return None
