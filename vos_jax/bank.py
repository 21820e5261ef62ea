"""The feature bank: fixed-capacity padded arrays, and merge, evict and append as pure functions.

Every array starts with `[slot, row]`. A row is meaningful only where `valid` is set, so shapes do
not depend on the entry count, and a donated bank is updated in place.
"""

from typing import Self

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array, lax

from vos_jax.ops.indexing import compute_prefix_sums, find_set_indices, select_smallest, sum_by_key
from vos_jax.ops.target import compute_if


class Bank(struct.PyTreeNode):
    """The entries of every slot. A frame's new entries are a small `Bank` too.

    Attributes:
      entries: each [slot, row, channel]; the features that the network memorized.
      valid: bool [slot, row]; whether the row holds an entry.
      birth: int32 [slot, row]; the index of the frame that the entry came from.
      position: int32 [slot, row]; its cell in that frame's grid, in raster order.
      given: bool [slot, row]; whether it came from an input mask, and not from a prediction.
      notes: each [slot, row, ...]; the memory policy's state, such as usage counts.
    """

    entries: dict[str, Array]
    valid: Array
    birth: Array
    position: Array
    given: Array
    notes: dict[str, Array]

    @classmethod
    def from_frame(
        cls, entries: dict[str, Array], frame: Array | int, active: Array, given: Array
    ) -> Self:
        """Wraps one frame's entries.

        Args:
          entries: each [slot, cell, channel].
          frame: the frame's index.
          active: bool [slot]; the slots in which the entries are valid.
          given: bool [slot]; the slots that have an input mask on this frame.
        """
        shape = next(iter(entries.values())).shape[:2]
        return cls(
            entries=entries,
            valid=jnp.broadcast_to(active[:, None], shape),
            birth=jnp.full(shape, frame, jnp.int32),
            position=jnp.broadcast_to(jnp.arange(shape[1], dtype=jnp.int32), shape),
            given=jnp.broadcast_to(given[:, None], shape),
            notes={},
        )

    @property
    def capacity(self) -> int:
        """The number of rows in each slot."""
        return self.valid.shape[-1]

    @property
    def size(self) -> Array:
        """int32 [slot]: the number of valid entries."""
        return self.valid.sum(-1)


def create_empty_bank(like: Bank, capacity: int) -> Bank:
    """Returns a bank of `capacity` invalid rows, with the slots, fields and dtypes of `like`."""
    return jax.tree.map(lambda x: jnp.zeros((x.shape[0], capacity, *x.shape[2:]), x.dtype), like)


def merge_entries(bank: Bank, new: Bank, target: Array, rate: float, keep_norm: bool) -> Bank:
    """Moves each entry towards the mean of the new entries that target it (Eq. 4).

    Args:
      bank: the bank. Only its `entries` change.
      new: the entries to merge, where they are valid.
      target: int32 [slot, new row]; the row of `bank` that each merges into.
      rate: the weight of the new entries' mean.
      keep_norm: scale new entries to the old entry's norm first, as the released code does.
    """

    def merge_slot(rows: Array, incoming: Array, target: Array, valid: Array) -> Array:
        old = rows.at[target].get(mode="clip").astype(jnp.float32)
        incoming = incoming.astype(jnp.float32)
        if keep_norm:
            incoming = unit(incoming) * compute_l2_norm(old)
        total, count, is_first = sum_by_key(incoming, jnp.where(valid, target, bank.capacity))
        blended = (1 - rate) * old + rate * total / count[:, None]
        return _write_rows(rows, target, blended.astype(rows.dtype), valid & is_first)

    return bank.replace(
        entries={
            name: jax.vmap(merge_slot)(rows, new.entries[name], target, new.valid)
            for name, rows in bank.entries.items()
        }
    )


def evict_entries(bank: Bank, priority: Array, keep: Array | int) -> Bank:
    """Invalidates the fewest entries that leave at most `keep` in each slot.

    Args:
      bank: the bank. Only `valid` changes.
      priority: float [slot, row]. The lowest is evicted first; among equals, the oldest frame's,
        and within a frame the lowest row, which is the lowest `position`.
      keep: a scalar or int32 [slot].
    """
    excess = bank.size - keep
    keys = lax.stop_gradient(priority).astype(jnp.float32), bank.birth

    def compute_survivors() -> Array:
        return bank.valid & ~jax.vmap(select_smallest)(keys, bank.valid, excess)

    return bank.replace(valid=compute_if((excess > 0).any(), compute_survivors, bank.valid))


def append_entries(bank: Bank, new: Bank) -> Bank:
    """Writes the valid rows of `new`, in order, into the lowest free rows. Evict first."""

    def append_slot(bank: Bank, new: Bank) -> Bank:
        rows = find_set_indices(~bank.valid, compute_prefix_sums(new.valid))
        is_written = new.valid & (rows < bank.capacity)
        return jax.tree.map(lambda old, x: _write_rows(old, rows, x, is_written), bank, new)

    return jax.vmap(append_slot)(bank, new)


def compute_l2_norm(x: Array) -> Array:
    """Returns the norm of [..., channel] as [..., 1]. A zero vector has a finite gradient."""
    return jnp.sqrt(jnp.maximum(jnp.sum(x * x, -1, keepdims=True), 1e-24))


def unit(x: Array) -> Array:
    """Returns `x` [..., channel], L2-normalized along its last axis."""
    return x / compute_l2_norm(x)


def _write_rows(array: Array, rows: Array, values: Array, is_written: Array) -> Array:
    """Sets `array[rows]` to `values` where `is_written`. Those rows must be distinct."""
    # Distinct out-of-range indices for the rest keep the scatter free of atomics on a GPU.
    rows = jnp.where(is_written, rows, len(array) + jnp.arange(len(rows)))
    return array.at[rows].set(values, mode="drop", unique_indices=True)
