"""The frame intervals in which a user declares an object absent or removed."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from data_pipelines.errors import InputError
from data_pipelines.video.base import Video
from vos_jax.segmentation.frame_names import find_frame
from vos_jax.segmentation.object_inputs import ObjectInputs


class _Interval(NamedTuple):
    object_id: int
    first_index: int
    last_index: float  # inclusive; infinite for a removal


class AbsenceIntervals:
    """Absences and removals, checked against the masks and the prompts."""

    def __init__(self, video: Video, inputs: ObjectInputs):
        """Creates an empty set. `video` resolves frame names, and `inputs` has the objects."""
        self._video, self._inputs = video, inputs
        self._absences: list[_Interval] = []
        self._removals: list[_Interval] = []

    def add_interval(self, id_text: str, first_name: str, last_name: str | None = None) -> None:
        """Validates and adds an absence, or a removal.

        Args:
          id_text: the object's id.
          first_name: the interval's first frame.
          last_name: the absence's last frame, or None for a removal.
        """
        frame_indices = self._inputs.frame_indices
        if not id_text.isdecimal() or int(id_text) not in frame_indices:
            known_ids = ", ".join(map(str, sorted(frame_indices)))
            raise InputError(f"there is no object {id_text}; the masks have {known_ids}")
        first_index = find_frame(self._video, first_name)
        last_index = math.inf if last_name is None else find_frame(self._video, last_name)
        if last_index < first_index:
            raise InputError("the last frame comes before the first")
        for index in frame_indices[int(id_text)]:
            if first_index <= index <= last_index:
                frame_name = self._video.get_frame_name(index)
                raise InputError(f"the mask or prompt of frame {frame_name} contains the object")
        intervals = self._removals if last_name is None else self._absences
        intervals.append(_Interval(int(id_text), first_index, last_index))

    def get_absent_ids(self, index: int) -> set[int]:
        """Returns the objects that are not in frame `index`."""
        return _select_ids(self._absences, index)

    def get_removed_ids(self, index: int) -> set[int]:
        """Returns the objects that are no longer tracked on frame `index`."""
        return _select_ids(self._removals, index)

    def get_hidden_ids(self, index: int) -> set[int]:
        """Returns the objects that are absent or removed on frame `index`."""
        return self.get_absent_ids(index) | self.get_removed_ids(index)


def _select_ids(intervals: Sequence[_Interval], index: int) -> set[int]:
    return {object_id for object_id, first, last in intervals if first <= index <= last}
