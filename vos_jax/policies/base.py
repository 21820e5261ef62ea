"""The base class of memory policies, and the write of one frame's entries to the bank.

A policy is a frozen dataclass whose fields are the `bank.*` settings. All policies share
`Policy.write`; a new policy overrides the pure methods that it calls.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from data_pipelines.errors import InputError
from vos_jax.bank import Bank, append_entries, evict_entries
from vos_jax.registry import Registrable, Registry
from vos_jax.settings import check_setting

# Maps (bank, new entries) to the most similar bank row of each new entry and their cosine
# similarity, both [slot, new row].
type NearestEntriesFn = Callable[[Bank, Bank], tuple[Array, Array]]


class BankStatistics(NamedTuple):
    """Entry counts after writing one frame. Each is int32 [slot]."""

    size: Array
    merged: Array
    evicted: Array  # dropped for lack of capacity
    expired: Array  # dropped by `Policy.expired`, or because an input mask contradicted them


class Observation(NamedTuple):
    """One frame's scores. An input mask has a `presence`, `predicted_iou` and `confidence` of 1.

    Attributes:
      presence: float32 [slot]; the probability that the object is in the frame.
      predicted_iou: float32 [slot]; 0 for an absent object, and 1 if the network predicts none.
      confidence: float32 [slot]; `predicted_iou` times the mean probability inside the mask.
      area: float32 [slot]; the mask's fraction of the frame.
      candidates: float32 [slot, candidate, y, x]; the logits of all masks that the network
        proposed, in the object's window, the chosen one first. None if it proposes only one.
    """

    presence: Array
    predicted_iou: Array
    confidence: Array
    area: Array
    candidates: Array | None


@dataclasses.dataclass(frozen=True)
class Policy(Registrable):
    """Stores every frame, and evicts the oldest entries at the budget.

    Attributes:
      budget: the total entry count, divided evenly among the slots.
      pin_given: never evict the entries of an object's first or latest input mask.
      write_every: write every n-th frame, and every frame with an input mask.
      write_absent: also write the frames in which the object's mask is empty.
      correction_tolerance: an input mask that changes a larger fraction of an object, boundaries
        aside, clears the memory that contradicts it. None never clears it.
      pointers: a network's object pointers are those of the frames in the bank, and also those of
        written frames up to this age.
      top_k: attend only to the k best entries of each query.
      usage_threshold: the attention weight above which an entry counts as used. Eq. 6 has 1e-4.
      chunk: the number of rows per read step. None reads all rows at once, which reverse-mode
        differentiation requires.
    """

    budget: int | None = 300_000
    pin_given: bool = True
    write_every: int = 1
    write_absent: bool = True
    correction_tolerance: float | None = None
    pointers: int = 0
    top_k: int | None = None
    usage_threshold: float = 1e-3
    chunk: int | None = 1024

    def __post_init__(self) -> None:
        for setting in ("write_every", "top_k", "chunk"):
            value = getattr(self, setting)
            check_setting(value is None or value >= 1, f"bank.{setting}", value, "at least 1")
        for setting in ("correction_tolerance", "pointers"):
            value = getattr(self, setting)
            check_setting(value is None or value >= 0, f"bank.{setting}", value, "0 or more")
        threshold = self.usage_threshold
        check_setting(0 < threshold < 1, "bank.usage_threshold", threshold, "between 0 and 1")

    def limit(self, frame_entries: int, objects: int, background: bool) -> int:
        """Returns the capacity of each slot. It must not increase with `objects`.

        Args:
          frame_entries: the number of entries that one frame adds to a slot.
          objects: the object count.
          background: whether the background has a slot too.
        """
        if self.budget is None:
            raise InputError(f"bank.policy={self.name} needs a bank.budget")
        slot_count = objects + background
        # The AFB-URR authors' code uses 4/5 of the budget for a single object.
        fifths = 4 if background and objects == 1 else 5
        capacity = self.budget // slot_count * fifths // 5
        min_capacity = frame_entries * (1 + self._pinned_frame_count)
        if capacity < min_capacity:
            raise InputError(
                f"bank.budget={self.budget} is too small for {objects} object(s) at this frame "
                f"size; it must be at least {-(-min_capacity * 5 // fifths) * slot_count}"
            )
        return capacity

    def notes(self, new: Bank, confidence: Array) -> dict[str, Array]:
        """Returns the initial policy state of `new` entries, each array [slot, new row].

        Args:
          new: one frame's entries.
          confidence: float32 [slot, new row], in [0, 1].
        """
        return {}

    def observe(self, bank: Bank, hits: Array) -> dict[str, Array]:
        """Returns `bank.notes` after a read that used each row `hits` [slot, row] times."""
        return bank.notes

    def review(self, bank: Bank, new: Bank, observation: Observation) -> Bank:
        """Returns `new` with the `valid` and `notes` that the frame's scores call for.

        Args:
          bank: the existing entries.
          new: the frame's entries. Those of input masks are written even if marked invalid.
          observation: the frame's scores.
        """
        return new.replace(valid=new.valid & (self.write_absent | (observation.area > 0))[:, None])

    def admit(self, new: Bank) -> Array:
        """Returns bool [slot, new row]: the entries to write. Those of input masks always are."""
        return new.birth % self.write_every == 0

    def absorb(self, bank: Bank, new: Bank, nearest: NearestEntriesFn) -> tuple[Bank, Bank, Array]:
        """Merges new entries into existing entries.

        Args:
          bank: the existing entries; pinned entries are marked invalid.
          new: one frame's entries; those of input masks are marked invalid.
          nearest: the similarity search.

        Returns:
          The bank, the new entries that remain to be appended, and bool [slot, new row], which is
          true for merged entries.
        """
        return bank, new, jnp.zeros_like(new.valid)

    def expired(self, bank: Bank, frame: Array) -> Array:
        """Returns bool [slot, row]: the entries to drop at index `frame`, even below capacity."""
        return jnp.zeros_like(bank.valid)

    def priority(self, bank: Bank, frame: Array) -> Array:
        """Returns float [slot, row]. A full bank evicts the lowest, and on ties the oldest."""
        return jnp.zeros(bank.valid.shape)

    def write(
        self, bank: Bank, new: Bank, frame: Array, limit: Array | int, nearest: NearestEntriesFn
    ) -> tuple[Bank, BankStatistics]:
        """Writes one frame: merges, evicts, and appends the remaining entries.

        Args:
          bank: the existing entries, [slot, row, ...].
          new: the frame's entries, [slot, new row, ...].
          frame: int32, the frame index.
          limit: the maximum entry count per slot.
          nearest: the similarity search for `absorb`.
        """
        initial_size = bank.size
        new = new.replace(valid=new.valid & (new.given | self.admit(new)))
        is_corrected = (new.valid & new.given).any(1, keepdims=True)
        is_pinned = self._get_pinned_mask(bank, is_corrected)
        # Entries of input masks are never merged: at a low merge rate, a correction would be lost.
        merged_bank, unmerged, is_merged = self.absorb(
            bank.replace(valid=bank.valid & ~is_pinned),
            new.replace(valid=new.valid & ~new.given),
            nearest,
        )
        new = unmerged.replace(valid=unmerged.valid | (new.valid & new.given))
        is_retained = is_pinned | ~self.expired(merged_bank.replace(valid=bank.valid), frame)
        bank = merged_bank.replace(valid=bank.valid & is_retained)
        unexpired_size = bank.size
        retention_limit = self._get_retention_limit(bank, new, frame, limit)
        bank = self._evict_entries(bank, frame, retention_limit, is_pinned)
        statistics = BankStatistics(
            size=bank.size + new.size,
            merged=is_merged.sum(1),
            evicted=unexpired_size - bank.size,
            expired=initial_size - unexpired_size,
        )
        return append_entries(bank, new), statistics

    def shrink(self, bank: Bank, frame: Array, limit: Array | int) -> Bank:
        """Evicts entries so that more objects fit in the budget.

        Args:
          bank: the existing entries, [slot, row, ...].
          frame: int32, the frame index.
          limit: the maximum entry count per slot.
        """
        is_pinned = self._get_pinned_mask(bank, is_corrected=jnp.array(False))
        return self._evict_entries(bank, frame, limit, is_pinned)

    def find_recent_entries(self, bank: Bank, frame: Array, frame_count: int) -> Array:
        """Returns bool [slot, row]: the entries of the latest `frame_count` written frames.

        The frame with the index `frame` counts as one. Without `write_absent`, the frames in which
        the object is missing do not count, so its last views outlast an absence.
        """
        is_recent = frame - bank.birth < frame_count * self.write_every
        if self.write_absent:
            return is_recent
        oldest = jnp.full((len(is_recent), 1), frame)
        for _ in range(frame_count - 1):
            is_older = bank.valid & (bank.birth < oldest)
            oldest = bank.birth.max(1, keepdims=True, where=is_older, initial=0)
        return is_recent | (bank.birth >= oldest)

    def _get_retention_limit(
        self, bank: Bank, new: Bank, frame: Array, limit: Array | int
    ) -> Array:
        """Returns int32 [slot]: the number of existing entries to retain beside `new`."""
        return limit - new.size

    def _clip_to_budget(
        self, requested_capacity: int, frame_entries: int, objects: int, background: bool
    ) -> int:
        if self.budget is None:
            return requested_capacity
        return min(requested_capacity, Policy.limit(self, frame_entries, objects, background))

    def _evict_entries(
        self, bank: Bank, frame: Array, max_size: Array | int, is_pinned: Array
    ) -> Bank:
        priority = jnp.where(is_pinned, jnp.inf, self.priority(bank, frame))
        return evict_entries(bank, priority, max_size)

    def _get_pinned_mask(self, bank: Bank, is_corrected: Array) -> Array:
        """Selects the first input mask's entries, and the latest's unless `is_corrected`."""
        given = bank.valid & bank.given & self.pin_given
        first = bank.birth.min(1, keepdims=True, where=given, initial=jnp.iinfo(jnp.int32).max)
        latest = bank.birth.max(1, keepdims=True, where=given, initial=0)
        return given & ((bank.birth == first) | ((bank.birth == latest) & ~is_corrected))

    @property
    def _pinned_frame_count(self) -> int:
        return 2 if self.pin_given else 0


POLICIES = Registry[Policy]("bank.policy", "POLICIES")
