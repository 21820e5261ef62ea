"""Gives a network's layers `train`, random keys and mutable collections during training.

The mode is an entry of `variables`, so the code between the trainer and `Network.run` passes it on
unchanged. Updates of mutable collections return the same way, as that entry's cotangent, because a
side output cannot leave `jit`, `vmap` or `scan`.
"""

import inspect
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.traverse_util import flatten_dict
from jax import Array

from vos_jax.networks.parameters import skip_initializers
from vos_jax.types import Variables

CLIP_AXIS, DEVICE_AXIS = "clips", "devices"
BATCH_AXES = (CLIP_AXIS, DEVICE_AXIS)  # the `axis_name` of statistics over a whole microbatch
IMMUTABLE_COLLECTIONS = ("params", "constants", "prompts", "tuned")
_MODE_ENTRY = "training_mode"


class UpdateSum(NamedTuple):
    """The updates of one mutable tensor, summed over the calls that affect the loss."""

    change: Array  # the sum of (new value - old value)
    call_count: Array  # float32 []: the number of calls


type UpdateSums = dict[str, UpdateSum]  # by dotted path, as "batch_stats.norm.mean"


class _TrainingMode(NamedTuple):
    key: Array
    update_sums: UpdateSums


def enable_training(variables: Variables, key: Array, update_sums: UpdateSums) -> Variables:
    """Returns `variables` in training mode.

    Args:
      variables: the Flax collections.
      key: the random key of one clip.
      update_sums: zeros for each mutable tensor to update. The gradient of the loss with respect to
        this argument is the sum of the updates.
    """
    return variables | {_MODE_ENTRY: _TrainingMode(key, update_sums)}


def fold_in_frame(variables: Variables, frame_index: Array | int) -> Variables:
    """Returns `variables` with the key of one frame. Outside training they are unchanged."""
    if (mode := variables.get(_MODE_ENTRY)) is None:
        return variables
    return enable_training(variables, jax.random.fold_in(mode.key, frame_index), mode.update_sums)


def get_training_key(variables: Variables) -> Array | None:
    """Returns the random key of the current step, clip and frame, or None outside training."""
    return variables[_MODE_ENTRY].key if _MODE_ENTRY in variables else None


def apply_layers(layers: nn.Module, method: str, variables: Variables, *arguments: Any) -> Any:
    """Calls a method of a Flax module, in the mode of `variables`.

    Args:
      layers: the module. In training, `make_rng` works for a stream of any name.
      method: the method's name. If it has a parameter named `train`, that receives the mode.
      variables: the Flax collections.
      *arguments: the method's positional arguments.
    """
    collections = dict(variables)
    mode = collections.pop(_MODE_ENTRY, None)
    parameter_names = list(inspect.signature(getattr(layers, method)).parameters)
    has_train = "train" in parameter_names[len(arguments) :]
    options: dict[str, Any] = {"train": mode is not None} if has_train else {}
    with skip_initializers():
        if mode is None:
            return layers.apply(collections, *arguments, method=method, **options)
        mutable = [name for name in collections if name not in IMMUTABLE_COLLECTIONS]
        outputs, updated = layers.apply(
            collections, *arguments, method=method, rngs=mode.key, mutable=mutable, **options
        )
    old = flatten_dict(collections, sep=".")
    changes = {
        path: x - old[path]
        for path, x in flatten_dict(updated, sep=".").items()
        if path in mode.update_sums and x is not old[path]
    }
    if not changes:
        return outputs
    return _attach_changes(outputs, {path: mode.update_sums[path] for path in changes}, changes)


@jax.custom_vjp
def _attach_changes(outputs: Any, update_sums: UpdateSums, changes: dict[str, Array]) -> Any:
    """Returns `outputs`. The backward pass returns `changes` as the cotangent of `update_sums`."""
    return outputs


def _compute_backward(changes: dict[str, Array], cotangents: Any) -> tuple[Any, UpdateSums, None]:
    # A padded slot has zero cotangents, and must not enter the statistics.
    is_used = jnp.array(
        [(x != 0).any() for x in jax.tree.leaves(cotangents) if x.dtype != jax.dtypes.float0]
    ).any()
    update_sums = {
        path: UpdateSum(jnp.where(is_used, x, 0), jnp.float32(is_used))
        for path, x in changes.items()
    }
    return cotangents, update_sums, None


_attach_changes.defvjp(lambda outputs, _, changes: (outputs, changes), _compute_backward)
