"""Data parallelism over every device of every host. No other module uses `jax.pmap`."""

import operator
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from vos_jax.networks.training_mode import DEVICE_AXIS


def map_over_devices(function: Callable[..., Any], donate: bool = False) -> Callable[..., Any]:
    """Maps `function` over its arguments' leading axis. `donate` donates the first argument."""
    return jax.pmap(function, axis_name=DEVICE_AXIS, donate_argnums=(0,) if donate else ())


def average_over_devices[T](tree: T) -> T:
    """Returns the mean of `tree` over all devices. Call it inside `map_over_devices`."""
    return jax.lax.pmean(tree, DEVICE_AXIS)


def split_microbatches[T](batch: T, microbatch_count: int) -> list[T]:
    """Splits this host's `[clip, ...]` arrays into microbatches of `[device, clip, ...]`."""
    shape = (microbatch_count, jax.local_device_count(), -1)
    stacked = jax.tree.map(lambda x: x.reshape(*shape, *x.shape[1:]), batch)
    return [jax.tree.map(operator.itemgetter(index), stacked) for index in range(microbatch_count)]


def replicate_to_devices[T](tree: T) -> T:
    """Copies `tree` to each local device, sharded like a step's output so that it compiles once."""
    device_count = jax.local_device_count()
    copies = jax.tree.map(lambda x: np.broadcast_to(x, (device_count, *np.shape(x))), tree)
    return map_over_devices(lambda x: x)(copies)


def copy_to_host[T](tree: T) -> T:
    """Returns the first local device's shard of each `[device, ...]` array, as NumPy `[...]`."""
    return jax.tree.map(lambda x: np.array(x.addressable_data(0)).reshape(x.shape[1:]), tree)
