"""Memory policies: which bank entries are merged, retained and evicted."""

from vos_jax.policies.adaptive import Adaptive, RecentAndAdaptive
from vos_jax.policies.base import POLICIES, BankStatistics, NearestEntriesFn, Observation, Policy
from vos_jax.policies.distractors import DistractorAware
from vos_jax.policies.windows import EveryFifth, First, FirstAndLatest, Latest

__all__ = [
    "POLICIES",
    "Adaptive",
    "BankStatistics",
    "DistractorAware",
    "EveryFifth",
    "First",
    "FirstAndLatest",
    "Latest",
    "NearestEntriesFn",
    "Observation",
    "Policy",
    "RecentAndAdaptive",
]
