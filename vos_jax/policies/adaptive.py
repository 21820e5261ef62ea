"""AFB-URR's adaptive feature bank, alone and combined with a window of recent frames."""

import dataclasses
from typing import Literal

import jax.numpy as jnp
from jax import Array

from vos_jax.bank import Bank, merge_entries
from vos_jax.policies.base import POLICIES, NearestEntriesFn, Policy
from vos_jax.settings import check_setting


@POLICIES.register("adaptive")
@dataclasses.dataclass(frozen=True)
class Adaptive(Policy):
    """AFB-URR's bank: merges similar entries, and evicts the least frequently used.

    Attributes:
      merge_threshold: the cosine similarity above which entries merge.
      merge_rate: the weight of the new entries in a merge.
      merge_rule: "norm_preserving" averages directions, as the authors' code does;
        "moving_average" is Eq. 4.
    """

    pin_given: bool = False
    merge_threshold: float = 0.95
    merge_rate: float = 0.1
    merge_rule: Literal["norm_preserving", "moving_average"] = "norm_preserving"

    def __post_init__(self) -> None:
        super().__post_init__()
        check_setting(0 <= self.merge_rate <= 1, "bank.merge_rate", self.merge_rate, "from 0 to 1")
        threshold = self.merge_threshold
        check_setting(threshold >= -1, "bank.merge_threshold", threshold, "a cosine")

    def notes(self, new: Bank, confidence: Array) -> dict[str, Array]:
        return {"usage": jnp.zeros(new.valid.shape, jnp.float32)}

    def observe(self, bank: Bank, hits: Array) -> dict[str, Array]:
        return bank.notes | {"usage": bank.notes["usage"] + jnp.log1p(hits)}

    def absorb(self, bank: Bank, new: Bank, nearest: NearestEntriesFn) -> tuple[Bank, Bank, Array]:
        target, cosine = nearest(bank, new)
        is_merged = new.valid & (cosine > self.merge_threshold)
        keep_norm = self.merge_rule == "norm_preserving"
        bank = merge_entries(bank, new.replace(valid=is_merged), target, self.merge_rate, keep_norm)
        return bank, new.replace(valid=new.valid & ~is_merged), is_merged

    def priority(self, bank: Bank, frame: Array) -> Array:
        return bank.notes["usage"] / jnp.maximum(frame - bank.birth, 1)


@POLICIES.register("recent_and_adaptive")
@dataclasses.dataclass(frozen=True)
class RecentAndAdaptive(Adaptive):
    """Stores the input masks, a window of recent frames, and an adaptive long-term memory.

    Every frame enters the window. The entries of a high-confidence frame merge into long-term
    entries, or else become long-term entries (`notes["lasting"]`).

    Attributes:
      budget: optionally lowers the capacity that `recent` and `long_term` imply.
      recent: the window length, in written frames.
      long_term: the long-term capacity per slot, in frames. A correction occupies one frame.
      keep_every: every n-th written frame is a candidate for the long-term memory.
      min_confidence: the confidence that a candidate frame must exceed.
    """

    budget: int | None = None
    pin_given: bool = True
    write_absent: bool = False
    correction_tolerance: float | None = 0.05
    pointers: int = 15
    merge_threshold: float = 0.9
    recent: int = 6
    long_term: int = 2
    keep_every: int = 3
    min_confidence: float = 0.7

    def __post_init__(self) -> None:
        super().__post_init__()
        for setting in ("recent", "long_term", "keep_every"):
            value = getattr(self, setting)
            check_setting(value >= 1, f"bank.{setting}", value, "at least 1")
        threshold = self.min_confidence
        check_setting(0 <= threshold <= 1, "bank.min_confidence", threshold, "from 0 to 1")

    def limit(self, frame_entries: int, objects: int, background: bool) -> int:
        capacity = frame_entries * (self.pin_given + self.recent + self.long_term)
        return self._clip_to_budget(capacity, frame_entries, objects, background)

    def notes(self, new: Bank, confidence: Array) -> dict[str, Array]:
        is_candidate = new.birth % (self.keep_every * self.write_every) == 0
        is_confident = confidence.max(1, keepdims=True) > self.min_confidence
        return super().notes(new, confidence) | {
            "lasting": new.given | (is_candidate & is_confident)
        }

    def absorb(self, bank: Bank, new: Bank, nearest: NearestEntriesFn) -> tuple[Bank, Bank, Array]:
        long_term, candidates = (x.replace(valid=x.valid & x.notes["lasting"]) for x in (bank, new))
        long_term, _, is_merged = super().absorb(long_term, candidates, nearest)
        notes = new.notes | {"lasting": new.notes["lasting"] & ~is_merged}
        return bank.replace(entries=long_term.entries), new.replace(notes=notes), is_merged

    def expired(self, bank: Bank, frame: Array) -> Array:
        return ~self._is_recent(bank, frame) & ~bank.notes["lasting"]

    def priority(self, bank: Bank, frame: Array) -> Array:
        # Finite, so that a small budget evicts recent entries before pinned entries.
        return jnp.where(self._is_recent(bank, frame), 1e30, super().priority(bank, frame))

    def _get_retention_limit(
        self, bank: Bank, new: Bank, frame: Array, limit: Array | int
    ) -> Array:
        # Retain at most the recent entries plus `(pin_given + long_term) * new.capacity`. Rows
        # freed by subsampling stay empty, because attention time grows with the entry count.
        recent_count = (bank.valid & ~bank.given & self._is_recent(bank, frame)).sum(1)
        long_term_capacity = new.capacity * (self.pin_given + self.long_term)
        return jnp.minimum(
            super()._get_retention_limit(bank, new, frame, limit), recent_count + long_term_capacity
        )

    def _is_recent(self, bank: Bank, frame: Array) -> Array:
        return self.find_recent_entries(bank, frame, self.recent)
