"""Fills in the model settings that were added after a file was stored."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

from vos_jax.settings import flatten_settings


def migrate_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `stored` with every `network.*` and `bank.*` setting that it lacks.

    A missing setting takes its value from `Network.legacy_settings`, or else its default. If the
    network or the policy is not registered in this process, only the settings of its base class
    are added. Other keys are kept, and no value is validated.

    The first call imports the networks, and with them JAX and Flax, but initializes no device.

    Args:
      stored: settings by dotted name. Without "network.name", they are returned unchanged.
    """
    if "network.name" not in stored:
        return dict(stored)

    from vos_jax.networks import NETWORKS, Network
    from vos_jax.policies import POLICIES, Policy

    names = {NETWORKS.setting: stored[NETWORKS.setting]}
    network_class: type = Network
    policy = Policy()
    if stored[NETWORKS.setting] in NETWORKS:
        network = NETWORKS.create(stored[NETWORKS.setting])
        network_class, policy = type(network), network.default_policy()
        names[POLICIES.setting] = policy.name
    if (policy_name := stored.get(POLICIES.setting, policy.name)) != policy.name:
        policy = POLICIES.create(policy_name) if policy_name in POLICIES else Policy()
    settings = get_default_settings(network_class, "network.")
    settings |= flatten_settings(dataclasses.asdict(policy), "bank.")
    for cls in reversed(network_class.__mro__):
        settings |= vars(cls).get("legacy_settings", {})
    return names | settings | dict(stored)


def get_default_settings(cls: type, prefix: str) -> dict[str, Any]:
    """Returns the defaults of the dataclass `cls` by dotted name, each starting with `prefix`."""
    if inspect.isabstract(cls):
        return {prefix + field.name: field.default for field in dataclasses.fields(cls)}
    return flatten_settings(dataclasses.asdict(cls()), prefix)
