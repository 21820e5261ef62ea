"""How many sequences share a device, and how the device's time is divided among them."""

import contextlib
import contextvars
import functools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from vos_jax.evaluation.protocol import Task
from vos_jax.model import Model
from vos_jax.ops.target import describe_device
from vos_jax.tracking.batching import get_batch_size
from vos_jax.tracking.slot_layout import SlotLayout

_DEFAULT_BATCH_SIZE = 8
# An estimate of the frames for each device from which batching saves more than it takes to compile.
_MIN_FRAMES_FOR_BATCHING = 10_000
_COMPILATION_EVENT_PREFIX = "/jax/core/compile/"  # tracing, lowering and XLA's compilation


class Seconds(NamedTuple):
    tracking: float
    compilation: float


def choose_batch_size(model: Model, tasks: Sequence[Task], devices: Sequence[jax.Device]) -> int:
    """Returns the default number of `tasks` in one batch on each of `devices`."""
    frames_per_device = sum(len(task.sequence) for task in tasks) / max(len(devices), 1)
    if frames_per_device < _MIN_FRAMES_FOR_BATCHING or describe_device(devices[0]).is_cpu:
        return 1
    height, width, _ = tasks[0].sequence.frame(0).shape
    layout = SlotLayout.from_object_count(model, (height, width), 1, reserved=0)
    max_batch_size = min(_DEFAULT_BATCH_SIZE, -(-len(tasks) // len(devices)))
    return get_batch_size(
        model,
        layout.get_state_shapes(),
        model.network.view_size(layout.working_size),
        max_batch_size,
    )


def count_slots(model: Model, tasks: Sequence[Task]) -> list[int]:
    """Returns the object slots that each of `tasks` would use at the first one's frame size."""
    height, width, _ = tasks[0].sequence.frame(0).shape
    return [
        SlotLayout.from_object_count(model, (height, width), len(task.targets), 0).max_objects
        for task in tasks
    ]


class SharedClock:
    """Divides elapsed time evenly among the sequences that run at the same time.

    The sequences' times then sum to the time for which their device was in use. While any of their
    threads traces or compiles a program, the time counts as compilation.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._user_count, self._compilation_depth = 0, 0
        self._seconds = np.zeros(2)  # as `Seconds`, for each user
        self._updated_at = time.perf_counter()

    @contextlib.contextmanager
    def measure_seconds(self) -> Iterator[Callable[[], Seconds]]:
        """Yields a function that returns the calling thread's part of the time since it entered."""
        start, token = self._advance_clock(user_change=1), _current_clock.set(self)
        try:
            yield lambda: Seconds(*(self._advance_clock() - start).tolist())
        finally:
            _current_clock.reset(token)
            self._advance_clock(user_change=-1)

    def _advance_clock(self, user_change: int = 0, depth_change: int = 0) -> np.ndarray:
        with self._lock:
            now = time.perf_counter()
            elapsed = (now - self._updated_at) / max(self._user_count, 1)
            self._seconds[int(self._compilation_depth > 0)] += elapsed
            self._updated_at = now
            self._user_count += user_change
            self._compilation_depth += depth_change
            return self._seconds.copy()


def _handle_jax_event(depth_change: int, event: str, value: float, **metadata: object) -> None:
    if event.startswith(_COMPILATION_EVENT_PREFIX) and (clock := _current_clock.get()):
        clock._advance_clock(depth_change=depth_change)


_current_clock = contextvars.ContextVar[SharedClock | None]("current_clock", default=None)
# In the compiling thread, JAX records a scalar when a stage starts and a duration when it ends.
jax.monitoring.register_scalar_listener(functools.partial(_handle_jax_event, 1))
jax.monitoring.register_event_duration_secs_listener(functools.partial(_handle_jax_event, -1))
