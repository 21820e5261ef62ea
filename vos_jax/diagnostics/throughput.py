"""Measures a tracker's steady-state speed, from decoded frames to labels in host memory."""

import collections
import itertools
import time
from collections.abc import Sequence

import numpy as np

from vos_jax.tracking.result import Result
from vos_jax.tracking.tracker import Tracker


def measure_frame_rate(
    tracker: Tracker, frames: Sequence[np.ndarray] | np.ndarray, seconds: float, lag: int = 2
) -> float:
    """Returns frames per second.

    Args:
      tracker: one that already tracks objects, and has compiled its step.
      frames: RGB uint8 [y, x, 3] each. They are repeated as needed.
      seconds: the minimum duration of the measurement.
      lag: the number of steps that are dispatched before a result is read. 0 is `Tracker.step`.
    """
    pending: collections.deque[Result] = collections.deque()
    start_count, start_time = tracker.frame_count, time.perf_counter()
    for result in tracker.track((frame, None) for frame in itertools.cycle(frames)):
        pending.append(result)
        is_finished = time.perf_counter() - start_time >= seconds
        while len(pending) > (0 if is_finished else lag):
            _ = pending.popleft().labels
        if is_finished:
            break
    return (tracker.frame_count - start_count) / (time.perf_counter() - start_time)
