"""The networks. Each subpackage registers its network under a `network.name` when imported."""

import importlib
import pkgutil

from vos_jax.matching import Tokens
from vos_jax.networks.base import NETWORKS, Memory, Network, Prediction

__all__ = ["NETWORKS", "Memory", "Network", "Prediction", "Tokens"]

for _module in pkgutil.iter_modules(__path__, f"{__name__}."):
    if _module.ispkg:
        importlib.import_module(_module.name)
