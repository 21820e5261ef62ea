"""`SlotLayout`: how many slots a tracker's state has, and the operations that depend on that."""

import dataclasses
from typing import Any, Self

import jax
import numpy as np

from data_pipelines.errors import InputError
from vos_jax.inference import State
from vos_jax.model import Model
from vos_jax.tracking.compiled import compiled_init, compiled_remap_slots
from vos_jax.types import Size


@dataclasses.dataclass(frozen=True)
class SlotLayout:
    """The static arguments of `inference.init`. Equal layouts share their compiled programs.

    Attributes:
      model: the network and the memory policy.
      working_size: the height and width of the frames that the step gets.
      max_objects: the number of object slots.
      min_objects: the lowest object count that uses this layout.
    """

    model: Model
    working_size: Size
    max_objects: int
    min_objects: int

    @classmethod
    def from_object_count(cls, model: Model, size: Size, object_count: int, reserved: int) -> Self:
        """Returns `reserved` slots if they suffice, and else a bucket: 1, 2, 3-4, 5-8 and so on.

        Args:
          model: the network and the memory policy.
          size: the height and width of the video's frames.
          object_count: the number of tracked objects.
          reserved: the `objects` of `Tracker.reserve`, or 0.
        """
        working_size = model.network.working_size(size)
        if object_count <= reserved:
            return cls(model, working_size, reserved, 1)
        bucket_size = 1 << (object_count - 1).bit_length()
        try:
            model.get_capacity(working_size, bucket_size)
        except InputError:  # the budget holds these objects, but not the whole bucket
            return cls(model, working_size, object_count, object_count)
        return cls(model, working_size, bucket_size, bucket_size // 2 + 1)

    def get_state_shapes(self) -> State:
        """Returns a state of `jax.ShapeDtypeStruct`s, without allocating it."""
        return compiled_init.eval_shape(*vars(self).values())

    def create_state(self, device: Any) -> State:
        """Returns a state without objects, committed to `device`."""
        with jax.default_device(device):
            return jax.device_put(compiled_init(*vars(self).values()), device)

    def remap_state(self, state: State, numbers: list[int], device: Any) -> State:
        """Returns a state of this layout whose objects are `numbers` of `state`; 0 is a new one."""
        padded = np.zeros(self.max_objects, np.int32)
        padded[: len(numbers)] = numbers
        return compiled_remap_slots(self.model, state, self.create_state(device), padded)
