"""Seeded networks small enough for tests, and a synthetic clip."""

import functools

from vos_jax import Model, Weights
from vos_jax.diagnostics.seeded import make_box_video as make_box_video
from vos_jax.diagnostics.seeded import make_seeded_weights
from vos_jax.networks import NETWORKS

# Full precision, so that the tests' tolerances hold on a GPU too.
TINY = {
    name: {"network.name": name, "network.precision": "highest"}
    | NETWORKS.create(name).small_settings
    | NETWORKS.create(name).seeded_settings
    for name in ("paper", "sam2")
}


@functools.cache
def _make_variables(name):
    return make_seeded_weights(Model.from_settings(TINY[name])).variables


def make_tiny_weights(name, settings=None):
    return Weights(Model.from_settings(TINY[name] | (settings or {})), _make_variables(name))
