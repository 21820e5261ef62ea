"""Tracks a video, and copies to the host the data that the figures need."""

import dataclasses
from collections.abc import Container, Iterable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from data_pipelines.errors import InputError
from vos_jax.inside.bank_views import (
    SlotEntries,
    SlotUpdate,
    compute_slot_update,
    read_slot_entries,
)
from vos_jax.inside.unrefined import UnrefinedPrediction, predict_unrefined
from vos_jax.tracking.tracker import Tracker
from vos_jax.types import Size
from vos_jax.weights.storage import Weights


@dataclasses.dataclass(frozen=True)
class StepDetails:
    """The intermediate results of one step.

    Attributes:
      unrefined: the prediction without the refinement.
      updates: the changes to the bank, by object id.
    """

    unrefined: UnrefinedPrediction
    updates: dict[int, SlotUpdate]


@dataclasses.dataclass(frozen=True)
class Snapshot:
    """One frame, and the bank after it.

    Attributes:
      index: the frame's index.
      frame: RGB uint8 [y, x, 3].
      labels: [y, x], the object ids that `Tracker` returns.
      counts: the bank's `size`, and the entries `merged`, `evicted` and `expired`, over all slots.
      banks: the entries, by object id; 0 is the background, if the network has a slot for it.
      grid: the rows and columns of the grid that the entries' positions index.
      close_up: the step's intermediate results, if `trace` was asked for them.
    """

    index: int
    frame: np.ndarray
    labels: np.ndarray
    counts: dict[str, int]
    banks: dict[int, SlotEntries]
    grid: Size
    close_up: StepDetails | None

    def require_close_up(self) -> StepDetails:
        """Returns `close_up`, or raises InputError if it is None."""
        if self.close_up is None:
            raise InputError(
                f"frame {self.index} has no close_up: its index must be in trace's `close_ups`, "
                "it must follow the first input mask, and it must have no input mask"
            )
        return self.close_up

    def resolve_object_id(self, object_id: int | None) -> int:
        """Returns `object_id` if it is a key of `banks`, or the first object's id if it is None."""
        if object_id is None and self.banks:
            return next(bank_id for bank_id in self.banks if bank_id)
        if object_id not in self.banks:
            raise InputError(
                f"frame {self.index} has banks for the ids {list(self.banks)}, not {object_id}"
            )
        return object_id


def trace(
    weights: Weights,
    pairs: Iterable[tuple[ArrayLike, ArrayLike | None]],
    close_ups: Container[int] | None = None,
) -> Iterator[Snapshot]:
    """Tracks a video as `Tracker` does, and yields a snapshot of each frame.

    Args:
      weights: from `load_weights`.
      pairs: each is a frame (RGB uint8 [y, x, 3]) and its input mask (ids [y, x]) or None.
      close_ups: the indices of the frames whose intermediate results are recorded; by default
        all. Each of them is predicted a second time, without the refinement.
    """
    tracker, network = Tracker(weights), weights.model.network
    variables = jax.device_put(weights.variables)
    for index, (frame, mask) in enumerate(pairs):
        needs_details = mask is None and (close_ups is None or index in close_ups)
        # The step donates the state's buffers, so they are copied.
        old_state = jax.tree.map(jnp.copy, tracker.state) if needs_details else None
        (result,) = tracker.track([(frame, mask)])
        image, new_state = np.array(frame), tracker.state
        slot_ids = [0] * network.has_background + tracker.object_ids
        slots = {object_id: slot for slot, object_id in enumerate(slot_ids)}
        banks = {
            object_id: read_slot_entries(new_state, slot)
            for object_id, slot in slots.items()
            if new_state
        }
        details = None
        if old_state and new_state:
            unrefined = predict_unrefined(weights.model, variables, old_state, image, result.ids)
            updates = {
                object_id: compute_slot_update(
                    old_state.bank, new_state.bank, slot, network.merge_on
                )
                for object_id, slot in slots.items()
            }
            details = StepDetails(unrefined, updates)
        grid = weights.model.get_grid(network.working_size(result.size))
        yield Snapshot(index, image, result.labels, result.bank, banks, grid, details)
