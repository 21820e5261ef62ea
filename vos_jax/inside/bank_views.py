"""Copies one slot of the bank to small NumPy arrays: its entries, and one frame's update."""

from typing import NamedTuple

import numpy as np

from vos_jax.bank import Bank
from vos_jax.inference import State


class SlotEntries(NamedTuple):
    """The valid entries of a slot, without their features.

    Attributes:
      age: int [entry], in frames; 0 for entries of the latest frame.
      position: int [entry], the cell of the source frame's grid, in raster order.
      given: bool [entry], whether the entry is from an input mask.
      usage: float [entry], as in the paper's Eq. 6; None if the policy does not record it.
    """

    age: np.ndarray
    position: np.ndarray
    given: np.ndarray
    usage: np.ndarray | None


class SlotUpdate(NamedTuple):
    """One frame's changes to a slot, on the first two principal axes of the normalized features.

    Attributes:
      kept: [entry, 2], the unchanged entries.
      merged_from: [entry, 2], the targets of merges, before the update.
      merged_to: [entry, 2], the same entries after it.
      appended: [entry, 2], the new entries.
      evicted: [entry, 2], the removed entries.
    """

    kept: np.ndarray
    merged_from: np.ndarray
    merged_to: np.ndarray
    appended: np.ndarray
    evicted: np.ndarray


def read_slot_entries(state: State, slot: int) -> SlotEntries:
    bank = state.bank
    valid = np.array(bank.valid[slot])
    birth, position, given = (
        np.array(x[slot])[valid] for x in (bank.birth, bank.position, bank.given)
    )
    usage = np.array(bank.notes["usage"][slot])[valid] if "usage" in bank.notes else None
    return SlotEntries(int(state.frame) - 1 - birth, position, given, usage)


def compute_slot_update(old_bank: Bank, new_bank: Bank, slot: int, feature_name: str) -> SlotUpdate:
    """Compares two banks row by row, which is valid because an entry never changes its row.

    Args:
      old_bank: the bank before a step.
      new_bank: the bank after that step.
      slot: the index of the slot to compare.
      feature_name: the key of `Bank.entries` whose similarity decides merges.
    """
    banks = old_bank, new_bank
    was_valid, is_valid = (np.array(bank.valid[slot]) for bank in banks)
    old_features, new_features = (
        np.array(bank.entries[feature_name][slot], np.float32) for bank in banks
    )
    is_retained = was_valid & is_valid & np.array(old_bank.birth[slot] == new_bank.birth[slot])
    is_merged = is_retained & (old_features != new_features).any(1)
    groups = [
        new_features[is_retained & ~is_merged],
        old_features[is_merged],
        new_features[is_merged],
        new_features[is_valid & ~is_retained],
        old_features[was_valid & ~is_retained],
    ]
    # Merges use the cosine similarity, so the features are L2-normalized.
    groups = [x / np.maximum(np.linalg.norm(x, axis=1, keepdims=True), 1e-12) for x in groups]
    features = np.concatenate(groups)
    mean = features.mean(0)
    scatter_matrix = (features - mean).T @ (features - mean)
    principal_axes = np.linalg.eigh(scatter_matrix).eigenvectors[:, [-1, -2]]
    return SlotUpdate(*((group - mean) @ principal_axes for group in groups))
