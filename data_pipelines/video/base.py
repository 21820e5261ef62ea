"""The interface of a video, whatever it is stored as."""

import abc
import array
import contextlib
import threading
from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np

from data_pipelines.errors import InputError, format_size
from data_pipelines.video.bit_depth import IntensityRange, render_frame
from data_pipelines.video.raw_frame import RawFrame

_BACKWARD_BUFFER_BYTES = 256 << 20  # of the frames that are buffered to reverse their order


class Video(abc.ABC):
    """Named frames of one size, each RGB uint8 [H, W, 3], decoded on demand.

    Attributes:
      path: the file or directory.
      files: every file that the frames are read from.
      ignored_files: the images in the directory that are outside the series of frames.
      shape: the frames' [H, W].
      rate: the nominal number of frames per second.
      pixel_aspect_ratio: the width of a pixel divided by its height, after rotation.
    """

    shape: tuple[int, ...]

    def __init__(self, path: Path, files: list[Path]):
        self.path = path
        self.files = files
        self.ignored_files: tuple[Path, ...] = ()
        self.rate = Fraction(24)
        self.pixel_aspect_ratio = Fraction(1)
        self._timeline: Timeline | None = None  # None for a constant rate
        self._intensity_range_lock = threading.Lock()
        self._intensity_range_cache: list[IntensityRange | None] = []

    @property
    @abc.abstractmethod
    def length(self) -> int:
        """The number of frames, as far as it can be known without decoding them."""

    def get_frame_name(self, index: int) -> str:
        """Returns the name of frame `index`, which is also the stem of its mask file."""
        return f"{index:05d}"

    def find_frame_index(self, name: str) -> int | None:
        """Returns the index of the frame called `name`, or None if there is none."""
        return int(name) if name.isdecimal() and int(name) < self.length else None

    def get_timestamp(self, index: int) -> Fraction:
        """Returns the seconds from the first frame to frame `index`, which has been decoded."""
        return self._timeline.get_timestamp(index) if self._timeline else index / self.rate

    def get_duration(self, index: int) -> Fraction:
        """Returns the duration in seconds that is stored with the decoded frame `index`."""
        return self._timeline.get_duration(index) if self._timeline else 1 / self.rate

    @abc.abstractmethod
    def iterate_frames(self, start: int = 0, step: int = 1) -> Iterator[np.ndarray]:
        """Yields every `step`-th frame, from index `start` to the last."""

    @abc.abstractmethod
    def iterate_frames_backward(self, start: int, step: int = 1) -> Iterator[np.ndarray]:
        """Yields every `step`-th frame, from index `start` to the first."""

    @abc.abstractmethod
    def _estimate_intensity_range(self) -> IntensityRange | None:
        """Computes the range from a sample of the frames."""

    def _get_intensity_range(self) -> IntensityRange | None:
        with self._intensity_range_lock:  # frames are rendered in several threads
            if not self._intensity_range_cache:
                self._intensity_range_cache.append(self._estimate_intensity_range())
            return self._intensity_range_cache[0]

    def _render_frame(self, frame: RawFrame, index: int) -> np.ndarray:
        """Returns `frame` as RGB uint8 [H, W, 3], after checking its size."""
        name = f"frame {self.get_frame_name(index)}"
        check_frame_size(name, frame.samples.shape, self.path, self.shape)
        return render_frame(frame, self._get_intensity_range)

    def _split_backward_chunks(self, start: int, step: int) -> Iterator[range]:
        """Yields ascending ranges of every `step`-th index up to `start`, last range first.

        Each range fits in the buffer.
        """
        chunk_size = max(1, _BACKWARD_BUFFER_BYTES // (3 * self.shape[0] * self.shape[1]))
        indices = range(start % step, start + 1, step)
        for stop in range(len(indices), 0, -chunk_size):
            yield indices[max(0, stop - chunk_size) : stop]


class Timeline:
    """Strictly increasing timestamps from 0, recorded as frames are decoded (16 bytes a frame)."""

    def __init__(self, time_base: Fraction, rate: Fraction, allows_resets: bool = False):
        """Creates an empty timeline.

        Args:
          time_base: the seconds per tick.
          rate: frames per second, for frames without a duration.
          allows_resets: whether the source's clock may restart, as between MPEG-TS segments.
        """
        self._time_base = time_base
        self._default_duration = max(1, round(1 / (rate * time_base)))
        self._allows_resets = allows_resets
        self._max_step = 10 / time_base  # FFmpeg's threshold for a discontinuity
        self._origin = 0
        self._timestamps = array.array("q")
        self._durations = array.array("q")

    def record_frame(self, index: int, pts: int | None, duration: int | None) -> None:
        """Records a frame, unless an earlier pass has.

        Args:
          index: the frame's index. Frames are recorded in order.
          pts: its presentation time in ticks; None to follow the previous frame.
          duration: its duration in ticks; None or 0 if unknown.
        """
        if index < len(self._timestamps):
            return
        timestamp = self._timestamps[-1] + self._durations[-1] if index else 0
        if pts is not None:
            step = pts - self._origin - self._timestamps[-1] if index else 0
            if not index or (self._allows_resets and not 0 < step < self._max_step):
                self._origin = pts - timestamp
            elif step > 0:
                timestamp = pts - self._origin
        self._durations.append(duration if duration and duration > 0 else self._default_duration)
        self._timestamps.append(timestamp)

    def get_timestamp(self, index: int) -> Fraction:
        """Returns the seconds from the first frame to the recorded frame `index`."""
        return self._timestamps[index] * self._time_base

    def get_duration(self, index: int) -> Fraction:
        """Returns the duration in seconds of the recorded frame `index`."""
        return self._durations[index] * self._time_base


def stop_at_error(frames: Iterator[RawFrame]) -> Iterator[RawFrame]:
    """Yields `frames` up to the first corrupt one, which is reported when it is tracked."""
    with contextlib.suppress(InputError):
        yield from frames


def check_frame_size(
    name: object, shape: tuple[int, ...], video_name: object, first_shape: tuple[int, ...]
) -> None:
    """Raises InputError if a frame or a mask differs in size from its video's first frame.

    Args:
      name: the frame or the mask, for the message.
      shape: its shape, [H, W, ...].
      video_name: its video, for the message.
      first_shape: the shape of the video's first frame.
    """
    if shape[:2] != first_shape[:2]:
        raise InputError(
            f"{name} is {format_size(shape)}, "
            f"but the first frame of {video_name} is {format_size(first_shape)}"
        )
