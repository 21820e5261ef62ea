"""Object pointers: a fixed-size buffer of one embedding per object and memorized frame.

It is all of `sam2`'s state outside the bank. Saved trackers store it by field name.
"""

from typing import Self

import jax.numpy as jnp
from flax import struct
from jax import Array

from vos_jax.bank import Bank
from vos_jax.networks.sam2.appearance import BIN_COUNT

RECENT_POINTER_COUNT = 15
_INPUT_ROW_COUNT = 2  # the first and latest input masks; the rows of predicted frames follow
_ROW_COUNT = _INPUT_ROW_COUNT + RECENT_POINTER_COUNT


class Pointers(struct.PyTreeNode):
    """Each array has a leading slot axis, which `get_ages` and `write_pointer` do not take."""

    vectors: Array  # [slot, row, channel]
    histograms: Array  # [slot, row, bin]: the colors of the object in that frame
    birth: Array  # int32 [slot, row]: the frame index, or -1 if the row is empty

    @classmethod
    def create_empty(cls, slot_count: int, width: int) -> Self:
        shape = (slot_count, _ROW_COUNT)
        return cls(
            jnp.zeros((*shape, width)),
            jnp.zeros((*shape, BIN_COUNT)),
            jnp.full(shape, -1, jnp.int32),
        )

    def get_ages(self, frame: Array) -> Array:
        """Returns int32 [row]. SAM 2.1 was not trained with older pointers of predicted frames."""
        is_given, ages = jnp.arange(_ROW_COUNT) < _INPUT_ROW_COUNT, frame - self.birth
        return jnp.where(is_given, ages, jnp.minimum(ages, RECENT_POINTER_COUNT))

    def write_pointer(self, vector: Array, histogram: Array, frame: Array, given: Array) -> Self:
        """Returns the buffer with one frame's pointer, in an empty row if there is one.

        An input mask replaces the latest input mask, and a prediction the oldest prediction.

        Args:
          vector: [channel].
          histogram: [bin].
          frame: int32 scalar, the frame index.
          given: bool scalar, whether the frame has an input mask for this object.
        """
        inputs, predictions = jnp.split(self.birth, [_INPUT_ROW_COUNT])
        input_row = jnp.where(inputs.min() < 0, inputs.argmin(), inputs.argmax())
        row = jnp.where(given, input_row, _INPUT_ROW_COUNT + predictions.argmin())
        return self.replace(
            vectors=self.vectors.at[row].set(vector),
            histograms=self.histograms.at[row].set(histogram),
            birth=self.birth.at[row].set(frame),
        )

    def prune_rows(self, bank: Bank, frame: Array, max_ages: Array) -> Self:
        """Empties the rows of frames that the bank does not hold, unless they are young enough.

        Args:
          bank: after the write of `frame`.
          frame: int32 scalar. Its pointer is kept only if its entries were written.
          max_ages: int32 [slot]; the age, in the next frame, up to which other pointers are kept.
        """
        is_held = (bank.valid[:, None] & (bank.birth[:, None] == self.birth[..., None])).any(2)
        is_young = (self.birth < frame) & (frame - self.birth < max_ages[:, None])
        return self.replace(birth=jnp.where(is_held | is_young, self.birth, -1))
