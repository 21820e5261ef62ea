"""A model is a network and a memory policy: the static arguments of the compiled step."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, Self

from vos_jax.networks import NETWORKS, Network
from vos_jax.policies import POLICIES, Policy
from vos_jax.settings import flatten_settings, override_settings
from vos_jax.types import Size

DEFAULT_NETWORK_NAME = "sam2"


@dataclasses.dataclass(frozen=True)
class Model:
    """Hashable, so it can be a static argument of `jax.jit`.

    Attributes:
      network: the network and its `network.*` settings.
      bank: the memory policy and its `bank.*` settings.
    """

    network: Network
    bank: Policy

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        """Creates a model from nested or dotted `settings`; the others take their defaults."""
        name = flatten_settings(settings).get(NETWORKS.setting, DEFAULT_NETWORK_NAME)
        network = NETWORKS.create(name)
        return cls(network, network.default_policy()).override(settings)

    def override(self, settings: Mapping[str, Any]) -> Self:
        """Returns a copy with `settings` applied.

        A `network.name` or `bank.policy` that names a subclass of the current class keeps the
        current settings, except the fields that it redeclares. Another class starts from its
        defaults. A network that has another default policy starts from that policy.
        """
        settings = flatten_settings(settings)
        network, policy = self.network, self.bank
        if (name := settings.pop(NETWORKS.setting, network.name)) != network.name:
            network = NETWORKS.create_replacement(name, network)
            is_subclass = isinstance(network, type(self.network))
            if not is_subclass or network.default_policy() != self.network.default_policy():
                policy = network.default_policy()
        if (name := settings.pop(POLICIES.setting, policy.name)) != policy.name:
            policy = POLICIES.create_replacement(name, policy)
        return override_settings(dataclasses.replace(self, network=network, bank=policy), settings)

    def settings(self) -> dict[str, Any]:
        """Returns every setting by dotted name, as `from_settings` accepts them."""
        names = {NETWORKS.setting: self.network.name, POLICIES.setting: self.bank.name}
        return names | flatten_settings(dataclasses.asdict(self))

    def check_registered(self) -> None:
        """Raises InputError if the class of the network or of the policy is not registered.

        Call it before writing a file that is loaded through `from_settings`.
        """
        NETWORKS.check_registered(self.network.name)
        POLICIES.check_registered(self.bank.name)

    def get_grid(self, size: Size) -> Size:
        """Returns the (rows, columns) of one frame's entries, for the working `size`."""
        return self.network.grid(self.network.view_size(size))

    def get_capacity(self, size: Size, objects: int) -> int:
        """Returns the maximum entry count per slot.

        Args:
          size: the working size (height, width).
          objects: the number of objects that share the budget.
        """
        frame_entries = math.prod(self.get_grid(size))
        return self.bank.limit(frame_entries, objects, self.network.has_background)
