"""Transfers weights between a network and its subclass, in both directions."""

import dataclasses
import functools
import sys
from collections import Counter
from collections.abc import Collection

import jax
from flax.traverse_util import flatten_dict

from data_pipelines.errors import InputError
from vos_jax.networks.base import NETWORKS, Network
from vos_jax.networks.state_dict import Tensors, check_shapes
from vos_jax.weights.parts import is_in_modules
from vos_jax.weights.storage import Weights, get_expected_shapes, get_prompt_shapes


def cast_network(network: Network, name: str) -> Network:
    """Returns `network` as an instance of its base class `name`, or itself if it has none."""
    for cls in NETWORKS:
        if cls.name == name != network.name and isinstance(network, cls):
            return cls(**{x.name: getattr(network, x.name) for x in dataclasses.fields(cls)})
    return network


def inherit_tensors(
    base_tensors: Tensors, network: Network, source: str, skip: Collection[str], seed: int
) -> Tensors:
    """Returns the tensors of `network`, and lists on stderr which were loaded or initialized.

    Args:
      base_tensors: those of a base class. A tensor with the same path and shape is loaded.
      network: the subclass.
      source: the name of `base_tensors` in the list.
      skip: modules whose parameters are omitted.
      seed: for the tensors that are initialized.
    """
    shapes = {k: x for k, x in get_expected_shapes(network).items() if not is_in_modules(k, *skip)}
    known_shapes = shapes | dict(get_prompt_shapes(network))
    loaded = {path: x for path, x in base_tensors.items() if known_shapes.get(path) == x.shape}
    initialized = initialize_tensors(network, shapes.keys() - loaded.keys(), seed)
    groups = {
        f"loaded from {source}": loaded.keys(),
        "initialized": initialized.keys(),
        "unused": base_tensors.keys() - loaded.keys(),
    }
    for action, paths in groups.items():
        if paths:
            listing = _summarize_paths(paths, (base_tensors | initialized).keys() - paths)
            print(f"{network.name}: {action}: {listing}", file=sys.stderr)
    return loaded | initialized


def initialize_tensors(network: Network, paths: Collection[str], seed: int) -> Tensors:
    """Returns the tensors `paths` of `network.initial_variables`, for the random `seed`."""
    if not paths:
        return {}
    return jax.device_get(_create_tensors(network, frozenset(paths), jax.random.key(seed)))


# XLA removes the other tensors as dead code. Optimizing would take longer than it saves.
@functools.partial(
    jax.jit, static_argnums=(0, 1), compiler_options={"xla_backend_optimization_level": 0}
)
def _create_tensors(
    network: Network, paths: frozenset[str], key: jax.Array
) -> dict[str, jax.Array]:
    tensors = flatten_dict(network.initial_variables(key), sep="/")
    return {path: tensors[path] for path in paths}


def merge_adapters(weights: Weights) -> Weights:
    """Returns equivalent weights of the base network, from the network's `merge_variables`."""
    network = weights.model.network
    if not hasattr(network, "merge_variables"):
        raise InputError(f"network.name={network.name} has no merge_variables, so cannot be merged")
    base_class = next(
        cls
        for cls in type(network).__mro__
        if issubclass(cls, Network) and not hasattr(cls, "merge_variables")
    )
    NETWORKS.check_registered(base_class.name)
    model = dataclasses.replace(weights.model, network=cast_network(network, base_class.name))
    merged = Weights(model, jax.device_get(network.merge_variables(weights.variables)))
    check_shapes(merged.tensors(), get_expected_shapes(model.network))
    return merged


def _summarize_paths(paths: Collection[str], excluded_paths: Collection[str]) -> str:
    """Lists the outermost modules that have `paths` and no `excluded_paths`, with tensor counts."""

    def list_modules(path: str) -> list[str]:
        names = path.split("/")[1:]
        return [".".join(names[:length]) for length in range(1, len(names) + 1)]

    excluded_modules = {module for path in excluded_paths for module in list_modules(path)}
    counts = Counter(
        next((name for name in list_modules(path) if name not in excluded_modules), path)
        for path in paths
    )
    return ", ".join(f"{module} ({count})" for module, count in sorted(counts.items()))
