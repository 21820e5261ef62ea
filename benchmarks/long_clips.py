"""Builds long videos with exact ground truth: looped sequences, two cutaways and a color drift."""

import dataclasses
import itertools
from collections.abc import Iterator

import cv2
import numpy as np

from data_pipelines.datasets import Dataset, Sequence
from data_pipelines.datasets.sequence import ByteSource
from data_pipelines.masks import encode_mask

_SHOTS_PER_CUTAWAY = 3  # each from a different sequence
_SHOT_LOOP_LENGTH = 26  # a shot loops over this many of its sequence's first frames
_HUE_DRIFT, _SATURATION_DRIFT = 180, 0.4  # over the whole video; the hue is in degrees


@dataclasses.dataclass(frozen=True)
class Timeline:
    """The frame ranges of a long video.

    Attributes:
      frame_count: the video's length.
    """

    frame_count: int = 2000

    @property
    def cutaways(self) -> tuple[range, range]:
        """The frames that show other sequences: 400 to 699 and 1,200 to 1,499 of 2,000."""
        twentieth = self.frame_count // 20
        return range(4 * twentieth, 7 * twentieth), range(12 * twentieth, 15 * twentieth)

    @property
    def first_tenth(self) -> range:
        """Excludes frame 0, which has the input mask."""
        return range(1, self.frame_count // 10)

    @property
    def last_tenth(self) -> range:
        """Shows the same images as `first_tenth`."""
        return range(self.frame_count - len(self.first_tenth), self.frame_count)

    def get_source_index(self, index: int, source_length: int) -> int:
        """Returns which of a sequence's `source_length` frames the video shows at `index`.

        After the first cutaway, it resumes at the last frame, the farthest from the input mask.
        """
        first_cutaway, second_cutaway = self.cutaways
        if index >= second_cutaway.stop:
            return reflect_index(index - self.last_tenth.start + 1, source_length)
        if index >= first_cutaway.stop:
            return reflect_index(index - first_cutaway.stop + source_length - 1, source_length)
        return reflect_index(index, source_length)


@dataclasses.dataclass(frozen=True)
class _InMemoryFile:
    """A `ByteSource` that holds its content."""

    content: bytes = dataclasses.field(repr=False)

    def read_bytes(self) -> bytes:
        return self.content

    def is_file(self) -> bool:
        return True


def reflect_index(index: int, length: int) -> int:
    """Maps 0, 1, 2, ... to 0, 1, ..., length - 1, length - 2, ..., 1, 0, 1, ..."""
    return length - 1 - abs(index % (2 * length - 2) - (length - 1))


def build_long_sequence(dataset: Dataset, sequence: Sequence, timeline: Timeline) -> Sequence:
    """Returns a long video of `sequence`, with empty masks during the cutaways.

    Args:
      dataset: contains `sequence`. The cutaways show its next sequences of the same frame size.
      sequence: must have a mask for every frame.
      timeline: the video's length and cutaways.
    """
    indices = range(timeline.frame_count)
    source_indices = [timeline.get_source_index(index, len(sequence)) for index in indices]
    frames: list[ByteSource] = [sequence.frames[index] for index in source_indices]
    masks = dict(enumerate(sequence.masks[index] for index in source_indices))
    empty_mask = _InMemoryFile(encode_mask(np.zeros(sequence.frame(0).shape[:2], np.uint8)))
    other_sequences = _cycle_other_sequences(dataset, sequence)
    for cutaway in timeline.cutaways:
        shots = np.array_split(cutaway, _SHOTS_PER_CUTAWAY)
        for shot, other in zip(shots, other_sequences, strict=False):
            for offset, index in enumerate(shot.tolist()):
                source_index = reflect_index(offset, min(len(other), _SHOT_LOOP_LENGTH))
                frames[index], masks[index] = other.frames[source_index], empty_mask
    names = tuple(f"{index:05d}" for index in indices)
    return dataclasses.replace(sequence, frame_names=names, frames=tuple(frames), masks=masks)


def drift_colors(frame: np.ndarray, mask: np.ndarray, progress: float) -> np.ndarray:
    """Returns `frame` with the object's hue rotated and its saturation raised.

    Args:
      frame: RGB uint8 [y, x, 3].
      mask: bool [y, x]; the object.
      progress: from 0, which changes nothing, to 1, which gives the opposite hue.
    """
    hsv = cv2.cvtColor(frame / np.float32(255), cv2.COLOR_RGB2HSV)
    hsv[..., 0] = (hsv[..., 0] + progress * _HUE_DRIFT) % 360
    hsv[..., 1] += progress * _SATURATION_DRIFT * (1 - hsv[..., 1])
    drifted = (255 * cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)).round().astype(np.uint8)
    return np.where(mask[..., None], drifted, frame)


def _cycle_other_sequences(dataset: Dataset, sequence: Sequence) -> Iterator[Sequence]:
    """Cycles over the other sequences of the same frame size, starting after `sequence`."""
    index, shape = dataset.sequences.index(sequence), sequence.frame(0).shape
    rotated = dataset.sequences[index + 1 :] + dataset.sequences[:index]
    return itertools.cycle(other for other in rotated if other.frame(0).shape == shape)
