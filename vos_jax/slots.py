"""Maps a function over the slots that are in use."""

import dataclasses
from collections.abc import Callable
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from vos_jax.ops.target import is_cpu_target

ABSENT = -1024.0  # the logit of an inactive slot; unlike -inf, it has finite gradients


@dataclasses.dataclass(frozen=True)
class Slots:
    """The slots that take part in a computation, and how to iterate over them.

    Attributes:
      active: bool [slot].
      is_sequential: run the slots in a loop that skips inactive ones and keeps temporaries in
        cache, which suits inference on a CPU. Otherwise run them as one batch, which suits
        accelerators and gradients.
    """

    active: Array
    is_sequential: bool = False

    @classmethod
    def for_target(cls, active: Array) -> Self:
        """Returns the `active` slots, iterated as suits the device that will run the program."""
        return cls(active, is_sequential=is_cpu_target())

    @property
    def indices(self) -> Array:
        """int32 [slot]."""
        return jnp.arange(len(self.active))

    def select_slots(self, selected: Array) -> Self:
        """Returns the active slots for which `selected` (bool [slot]) is set."""
        return dataclasses.replace(self, active=self.active & selected)

    def map[T](self, function: Callable[..., T], *arguments: Any) -> T:
        """Maps `function` over the first axis of `arguments`. Inactive slots give zeros."""
        function = jax.jit(function)  # `eval_shape` and the call then share one trace

        def apply_if_active(active: Array, *arguments: Any) -> T:
            zeros = jax.tree.map(jnp.zeros_like, jax.eval_shape(function, *arguments))
            if self.is_sequential:
                return lax.cond(active, lambda: function(*arguments), lambda: zeros)
            return jax.tree.map(lambda x, y: jnp.where(active, x, y), function(*arguments), zeros)

        if self.is_sequential and len(self.active) == 1:  # a loop would only add compile time
            row = jax.tree.map(lambda x: x[0], (self.active, *arguments))
            return jax.tree.map(lambda x: x[None], apply_if_active(*row))
        if self.is_sequential:
            return lax.map(lambda row: apply_if_active(*row), (self.active, *arguments))
        return jax.vmap(apply_if_active)(self.active, *arguments)

    def mask(self, logits: Array) -> Array:
        """Sets the inactive slots of `logits` [slot, y, x] to `ABSENT`."""
        return jnp.where(self.active[:, None, None], logits, ABSENT)


def select_by_slot[T](condition: Array, if_true: T, if_false: T) -> T:
    """Selects between two pytrees of [slot, ...] by bool `condition` [slot]."""

    def select_rows(x: Array, y: Array) -> Array:
        return jnp.where(condition.reshape(-1, *[1] * (x.ndim - 1)), x, y)

    return jax.tree.map(select_rows, if_true, if_false)


def prepend_background(object_logits: Array) -> Array:
    """Adds a background plane of 0 to [object, y, x], so that the argmax thresholds at 0."""
    return jnp.concatenate([jnp.zeros_like(object_logits[:1]), object_logits])


def compute_max_other_logits(logits: Array) -> Array:
    """Returns, for each plane of `logits` [plane, y, x], the maximum of the other planes."""
    padded = jnp.pad(logits, ((1, 1), (0, 0), (0, 0)), constant_values=-1e4)
    before = lax.associative_scan(jnp.maximum, padded[:-2])
    after = lax.associative_scan(jnp.maximum, padded[2:], reverse=True)
    return jnp.maximum(before, after)
