"""The recurrent state of one video: its creation, and moving objects between slots."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import Array

from vos_jax.bank import Bank, append_entries, create_empty_bank
from vos_jax.model import Model
from vos_jax.ops.target import dispatch_by_platform
from vos_jax.slots import select_by_slot
from vos_jax.types import Size
from vos_jax.window import FULL_FRAME_WINDOW


class State(struct.PyTreeNode):
    """The recurrent state of one video. Its shapes never change.

    Attributes:
      bank: [slot, row, ...].
      network: the network's state, a pytree of [slot, ...].
      active: bool [slot]; the slots whose objects are searched for.
      frame: an int32 scalar; the index of the next frame.
      window: float32 [object, 2, 2]; around each object's latest mask, as `vos_jax.window` defines.
      missed_frames: int32 [object]; the number of frames since that mask.
      boxes: float32 [object, 2, 2]; those of the previous frame's masks.
      areas: float32 [object]; their fractions of that frame.
      overlaps: bool [object, object], symmetric; the pairs of objects that may share pixels.
    """

    bank: Bank
    network: Any
    active: Array
    frame: Array
    window: Array
    missed_frames: Array
    boxes: Array
    areas: Array
    overlaps: Array

    @property
    def active_objects(self) -> Array:
        """bool [object]: `active` without a background slot."""
        return self.active[-len(self.missed_frames) :]


def init(model: Model, size: Size, objects: int, fewest: int = 1) -> State:
    """Returns the state before the first frame.

    Args:
      model: the network and the memory policy.
      size: the height and width of the frames that `step` will get.
      objects: the maximum number of objects. Unused slots change no result.
      fewest: the minimum number of objects. Objects share the budget, so a higher minimum makes
        each slot's arrays smaller.
    """
    network = model.network
    model.get_capacity(size, objects)  # raises if the budget is too small
    slot_count, cell_count = objects + network.has_background, math.prod(model.get_grid(size))
    inactive = jnp.zeros(slot_count, bool)
    entries = jax.tree.map(
        lambda x: jnp.tile(x, (slot_count, cell_count, 1)), network.blank_entry()
    )
    template = Bank.from_frame(entries, 0, inactive, inactive)
    notes = model.bank.notes(template, jnp.zeros((slot_count, cell_count)))
    return State(
        bank=create_empty_bank(template.replace(notes=notes), model.get_capacity(size, fewest)),
        network=network.initial_state(slot_count),
        active=inactive,
        frame=jnp.int32(0),
        window=jnp.tile(FULL_FRAME_WINDOW, (objects, 1, 1)),
        missed_frames=jnp.zeros(objects, jnp.int32),
        boxes=jnp.zeros((objects, 2, 2)),
        areas=jnp.zeros(objects),
        overlaps=jnp.zeros((objects, objects), bool),
    )


def remap_slots(model: Model, state: State, empty_state: State, objects: Array) -> State:
    """Moves objects, with their memory, into a state that has other slots.

    Args:
      model: its policy evicts entries if the new slots are smaller.
      state: the current state.
      empty_state: from `init`.
      objects: int [object of `empty_state`]; its number in `state`, or 0 for an unused slot.
    """
    slots = jnp.append(0, objects) if model.network.has_background else objects - 1
    is_used = jnp.append(True, objects > 0)[-len(slots) :]

    def move_bank(bank: Bank) -> Bank:
        bank = jax.tree.map(lambda x: x[slots], bank)
        bank = bank.replace(valid=bank.valid & is_used[:, None])
        bank = model.bank.shrink(bank, state.frame, empty_state.bank.capacity)
        return append_entries(empty_state.bank, bank)

    def move_slots[T](old: T, empty: T) -> T:
        return select_by_slot(is_used, jax.tree.map(lambda x: x[slots], old), empty)

    def move_objects(old: Array, empty: Array) -> Array:
        return select_by_slot(objects > 0, old[objects - 1], empty)

    return state.replace(
        bank=dispatch_by_platform(move_bank, state.bank),
        network=move_slots(state.network, empty_state.network),
        active=move_slots(state.active, empty_state.active),
        window=move_objects(state.window, empty_state.window),
        missed_frames=move_objects(state.missed_frames, empty_state.missed_frames),
        boxes=move_objects(state.boxes, empty_state.boxes),
        areas=move_objects(state.areas, empty_state.areas),
        overlaps=move_objects(state.overlaps[:, objects - 1] & (objects > 0), empty_state.overlaps),
    )
