"""The part of a video that `--frames FIRST:LAST:STEP` selects."""

import contextlib
import functools
import hashlib
import itertools
from collections.abc import Iterator
from fractions import Fraction

import numpy as np

from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.video.base import Video
from vos_jax.segmentation.frame_names import find_frame


class FrameSelection(Video):
    """Evenly spaced frames of a video, which keep their names. Its own indices are positions.

    Attributes:
      source: the whole video.
      indices: the index in `source` of the frame at each position.
    """

    def __init__(self, source: Video, text: str | None = None):
        """Selects frames of `source` by `text`, the value of `--frames`. None selects all."""
        super().__init__(source.path, source.files)
        with prefix_errors(f"--frames {text}"):
            self.source, self.indices = source, _parse_range(source, ":" if text is None else text)
        self.shape, self.pixel_aspect_ratio = source.shape, source.pixel_aspect_ratio
        self.rate = source.rate / self.indices.step

    @property
    def length(self) -> int:
        return len(self.indices)

    @functools.cached_property
    def content_sha256(self) -> str:
        """A hash of the content of all of the source's files, but not of their names."""
        sha256 = hashlib.sha256()
        for path in self.files:
            # An unreadable frame is reported when it is decoded.
            with contextlib.suppress(OSError), path.open("rb") as file:
                sha256.update(hashlib.file_digest(file, "sha256").digest())
        return sha256.hexdigest()

    def get_frame_name(self, index: int) -> str:
        return self.source.get_frame_name(self.indices[index])

    def find_frame_index(self, name: str) -> int | None:
        index = self.source.find_frame_index(name)
        return self.indices.index(index) if index is not None and index in self.indices else None

    def get_file_name(self, index: int) -> str:
        """Returns the name of the frame's file, or `<frame name>.jpg` if the video is one file."""
        if self.path.is_dir():
            return self.files[self.indices[index]].name
        return f"{self.get_frame_name(index)}.jpg"

    def get_timestamp(self, index: int) -> Fraction:
        get_source_timestamp = self.source.get_timestamp
        return get_source_timestamp(self.indices[index]) - get_source_timestamp(self.indices[0])

    def get_duration(self, index: int) -> Fraction:
        return self.source.get_duration(self.indices[index]) * self.indices.step

    def iterate_frames(self, start: int = 0, step: int = 1) -> Iterator[np.ndarray]:
        indices = self.indices[start::step]
        # Read past the last frame if LAST is not earlier, so that a truncated file is reported.
        count = len(indices) if self.indices.stop < self.source.length else None
        return itertools.islice(self.source.iterate_frames(indices.start, indices.step), count)

    def iterate_frames_backward(self, start: int, step: int = 1) -> Iterator[np.ndarray]:
        frames = self.source.iterate_frames_backward(self.indices[start], step * self.indices.step)
        return itertools.islice(frames, start // step + 1)

    def _estimate_intensity_range(self) -> None:
        """`source` renders the frames, so the selection needs no range."""


def _parse_range(video: Video, text: str) -> range:
    fields = [field.strip() for field in text.split(":")]
    if len(fields) not in (2, 3):
        raise InputError("expected FIRST:LAST or FIRST:LAST:STEP, as in 100:200, 100: or ::5")
    first_name, last_name, step_text = (*fields, "")[:3]
    if step_text and (not step_text.isdecimal() or int(step_text) < 1):
        raise InputError(f"STEP must be a positive integer, not {step_text}")
    first_index = find_frame(video, first_name) if first_name else 0
    last_index = find_frame(video, last_name) if last_name else video.length - 1
    if last_index < first_index:
        raise InputError("the last frame comes before the first")
    return range(first_index, last_index + 1, int(step_text or 1))
