"""Random access to a video's frames, in bounded memory."""

import math
import weakref
from collections.abc import Iterator

import numpy as np

from data_pipelines.errors import InputError
from data_pipelines.video.base import Video

_MAX_BYTES = 256 << 20
_PREROLL_COUNT = 16  # frames; a video file is decoded from its start for each backward seek


class FrameCache:
    """Keeps the decoder open for forward steps, and the latest frames for backward steps."""

    def __init__(self, video: Video):
        self._video = video
        self._capacity = max(1, _MAX_BYTES // (3 * math.prod(video.shape)))
        self._frames: dict[int, np.ndarray] = {}
        self._decoder: Iterator[tuple[int, np.ndarray]] = iter(())
        self._next_index: float = -math.inf
        # Releases the decoder at exit, before the modules that its cleanup needs are unloaded.
        weakref.finalize(self, vars(self).clear)

    def read_frame(self, index: int) -> np.ndarray:
        """Returns frame `index`, RGB uint8 [y, x, 3]."""
        if index in self._frames:
            return self._frames[index]
        if not 0 <= index - self._next_index <= _PREROLL_COUNT:
            start = max(0, index - _PREROLL_COUNT) if index < self._next_index else index
            self._decoder = enumerate(self._video.iterate_frames(start), start)
        self._next_index = -math.inf  # an exception ends the decoder
        for decoded_index, frame in self._decoder:
            self._frames[decoded_index] = frame
            if len(self._frames) > self._capacity:
                del self._frames[next(iter(self._frames))]
            if decoded_index == index:
                self._next_index = index + 1
                return frame
        raise InputError(
            f"{self._video.path} ends before frame {self._video.get_frame_name(index)}"
        )
