"""Optax's optimizers and schedules. Schedules count clips, so they do not depend on the batch."""

import dataclasses
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple

import optax

from data_pipelines.errors import InputError
from vos_jax.settings import check_setting
from vos_jax.training.callables import import_function

_BUILT_IN_SCHEDULES = ("constant", "halving", "cosine")


@dataclasses.dataclass(frozen=True)
class OptimizerConfig:
    """The `optimizer.*` settings.

    Attributes:
      learning_rate: the peak learning rate.
      backbone_factor: the backbones' learning rate, as a multiple of `learning_rate`.
      schedule: the factor of `learning_rate` by clip count: "constant", "halving", "cosine", which
        reaches 0 at the end of the run, or a function in `optax.schedules`, or "MODULE:FUNCTION".
      halve_every: the interval of the "halving" schedule, in clips.
      warmup: the length of a linear warm-up, in clips.
      weight_decay: decoupled from the gradient, as in AdamW.
      max_gradient_norm: the global norm to which gradients are clipped; None does not clip.
      decay_vectors: whether weight decay also applies to the tensors with fewer than two axes:
        biases, and the scales of norms.
      ema_decay: the decay per step of a moving average of the weights, which is then validated and
        exported in their place; None keeps no average.
      name: a function in `optax` or `optax.contrib`, or "MODULE:FUNCTION".
      options: its keyword arguments, except `learning_rate`.
      schedule_options: the keyword arguments of a `schedule` that names a function.
    """

    learning_rate: float = 1e-5
    backbone_factor: float = 1.0
    schedule: str = "constant"
    halve_every: int = 100_000
    warmup: int = 0
    weight_decay: float = 0.01
    max_gradient_norm: float | None = None
    decay_vectors: bool = False
    ema_decay: float | None = None
    name: str = "adamw"
    options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    schedule_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("learning_rate", "backbone_factor", "halve_every", "max_gradient_norm"):
            value = getattr(self, name)
            check_setting(value is None or value > 0, f"optimizer.{name}", value, "positive")
        for name in ("warmup", "weight_decay"):
            value = getattr(self, name)
            check_setting(value >= 0, f"optimizer.{name}", value, "0 or more")
        is_valid = self.ema_decay is None or 0 < self.ema_decay < 1
        check_setting(is_valid, "optimizer.ema_decay", self.ema_decay, "between 0 and 1")
        if self.schedule_options and self.schedule in _BUILT_IN_SCHEDULES:
            raise InputError(f"optimizer.schedule={self.schedule} takes no schedule_options")

    @property
    def depends_on_run_length(self) -> bool:
        """Whether the learning rate of a step changes with `clips`."""
        return self.schedule == "cosine"

    def create_schedule(self, batch_size: int, total_clips: int) -> optax.Schedule:
        """Returns the learning rate by step, counted from 0, for a run of `total_clips`."""
        if self.schedule in _BUILT_IN_SCHEDULES:
            decay = {
                "constant": optax.constant_schedule(1.0),
                "halving": optax.exponential_decay(1.0, self.halve_every, 0.5, staircase=True),
                "cosine": optax.cosine_decay_schedule(1.0, total_clips),
            }[self.schedule]
        else:
            factory = import_function(
                "optimizer.schedule",
                self.schedule,
                optax.schedules,
                other_names=_BUILT_IN_SCHEDULES,
            )
            decay = _call_factory(factory, self.schedule_options, "optimizer.schedule_options")
        warmup = optax.linear_schedule(0.0, 1.0, max(self.warmup, 1))
        return lambda step: (
            self.learning_rate * warmup((step + 1) * batch_size) * decay(step * batch_size)
        )

    def create_optimizer(
        self, schedule: optax.Schedule, backbone_names: Collection[str]
    ) -> optax.GradientTransformationExtraArgs:
        """Returns the optimizer of a flat dict of tensors.

        Checkpoints store the state of this chain, so its structure is part of their format.

        Args:
          schedule: the result of `create_schedule`.
          backbone_names: the keys of the tensors to which `backbone_factor` applies.
        """
        max_norm = self.max_gradient_norm
        return optax.chain(
            optax.clip_by_global_norm(max_norm) if max_norm else optax.identity(),
            self._create_update_rule(schedule),
            optax.masked(
                optax.scale(self.backbone_factor),
                lambda tensors: {name: name in backbone_names for name in tensors},
            ),
            *([_track_moving_average(self.ema_decay)] if self.ema_decay else []),
        )

    def _create_update_rule(self, schedule: optax.Schedule) -> optax.GradientTransformation:
        factory = import_function("optimizer.name", self.name, optax, optax.contrib)
        parameters = inspect.signature(factory).parameters
        mask = None if self.decay_vectors else _select_matrices
        options = {"learning_rate": schedule, **self.options}
        for name in {"learning_rate", "weight_decay"} & self.options.keys():
            raise InputError(f"set optimizer.{name}, not optimizer.options.{name}")
        if {"weight_decay", "mask"} <= parameters.keys():
            options |= {"weight_decay": self.weight_decay, "mask": mask}
            return _call_factory(factory, options, "optimizer.options")
        if "weight_decay" in parameters:  # it would apply to every tensor
            options["weight_decay"] = 0.0
        return optax.chain(
            _call_factory(factory, options, "optimizer.options"),
            optax.add_decayed_weights(lambda step: -self.weight_decay * schedule(step), mask),
        )


class _MovingAverageState(NamedTuple):
    averaged_tensors: optax.Params


def get_moving_average(state: optax.OptState) -> dict[str, Any]:
    """Returns the averaged tensors in a state of `create_optimizer`; none without `ema_decay`."""
    return getattr(state[-1], "averaged_tensors", {})


def _track_moving_average(decay: float) -> optax.GradientTransformation:
    def update_average(updates: Any, state: Any, params: Any = None) -> tuple[Any, Any]:
        new_params = optax.apply_updates(params, updates)
        average = optax.incremental_update(new_params, state.averaged_tensors, 1 - decay)
        return updates, _MovingAverageState(average)

    return optax.GradientTransformation(_MovingAverageState, update_average)


def _select_matrices(tensors: Mapping[str, Any]) -> dict[str, bool]:
    return {name: x.ndim >= 2 for name, x in tensors.items()}


def _call_factory(factory: Callable[..., Any], options: Mapping[str, Any], setting: str) -> Any:
    def restore_integer_keys(value: Any) -> Any:  # settings store the keys of a dict as strings
        is_dict = isinstance(value, dict)
        return {int(k) if k.isdecimal() else k: x for k, x in value.items()} if is_dict else value

    try:
        return factory(**{name: restore_integer_keys(value) for name, value in options.items()})
    except (TypeError, ValueError) as error:
        raise InputError(f"invalid {setting}: {error}") from error
