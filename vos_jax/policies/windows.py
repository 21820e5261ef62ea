"""Policies that retain whole frames, selected by frame index."""

import dataclasses

from jax import Array

from vos_jax.bank import Bank
from vos_jax.policies.base import POLICIES, Policy
from vos_jax.settings import check_setting


@POLICIES.register("first_and_latest")
@dataclasses.dataclass(frozen=True)
class FirstAndLatest(Policy):
    """Stores the input masks and a window of recent frames. `recent=6` is SAM 2.1's memory.

    Attributes:
      budget: optionally lowers the capacity that `recent` implies.
      recent: the window length, in written frames.
    """

    budget: int | None = None
    recent: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        minimum = 0 if self.pin_given else 1
        check_setting(self.recent >= minimum, "bank.recent", self.recent, f"at least {minimum}")

    def limit(self, frame_entries: int, objects: int, background: bool) -> int:
        capacity = frame_entries * (self.recent + self._pinned_frame_count)
        return self._clip_to_budget(capacity, frame_entries, objects, background)

    def admit(self, new: Bank) -> Array:
        return super().admit(new) & (self.recent > 0)

    def expired(self, bank: Bank, frame: Array) -> Array:
        return ~self.find_recent_entries(bank, frame, self.recent)


@POLICIES.register("first")
@dataclasses.dataclass(frozen=True)
class First(FirstAndLatest):
    """Stores only the input masks."""

    recent: int = 0


@POLICIES.register("latest")
@dataclasses.dataclass(frozen=True)
class Latest(FirstAndLatest):
    """Stores only the latest frame."""

    pin_given: bool = False
    pointers: int = 0
    recent: int = 1


@POLICIES.register("every_fifth")
@dataclasses.dataclass(frozen=True)
class EveryFifth(Policy):
    """STM's memory: every fifth frame and the latest. At the budget, it evicts the oldest."""

    def expired(self, bank: Bank, frame: Array) -> Array:
        return ~bank.given & (bank.birth % 5 != 0) & (frame % self.write_every == 0)
