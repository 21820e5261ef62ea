"""Batches the steps of trackers that run in separate threads on one device.

One frame of a small network leaves most of a GPU idle, so a batch takes little longer than a frame.
"""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Hashable, Iterator
from concurrent.futures import Future

from vos_jax.inference import State
from vos_jax.inference.views import Views
from vos_jax.model import Model
from vos_jax.ops.target import use_device
from vos_jax.tracking.compiled import StepResult, compiled_step, run_batched_step
from vos_jax.types import Size, Variables

# Attention logits (slots x queries x bank rows) in one batch. As float32, they take 1 GiB.
_MAX_BATCH_LOGITS = 2**28
# Trackers for each lane of a batch: while one batch is dispatched, the threads of the other one
# upload and crop their frames.
_TRACKERS_PER_LANE = 2
# The number of batches that may overtake an incomplete one before it runs padded.
_MAX_OVERTAKING_BATCHES = 3


def get_tracker_count(batch_size: int) -> int:
    """Returns how many trackers keep one device busy with batches of `batch_size` steps."""
    return _TRACKERS_PER_LANE * batch_size if batch_size > 1 else 1


def get_batch_size(model: Model, state: State, view_size: Size, max_batch_size: int) -> int:
    """Returns how many steps run as one batch.

    Args:
      model: the network and the memory policy.
      state: one video's state. Only its shapes are read.
      view_size: the height and width of the images that the network gets.
      max_batch_size: the upper bound of the result.
    """
    logit_count = math.prod(state.bank.valid.shape) * math.prod(model.network.grid(view_size))
    return max(1, min(max_batch_size, _MAX_BATCH_LOGITS // logit_count))


@dataclasses.dataclass
class _Request:
    model: Model
    variables: Variables
    state: State
    views: Views
    deadline: int  # a value of `StepBatcher._batch_count`
    future: Future[StepResult] = dataclasses.field(default_factory=Future)


class StepBatcher:
    """Collects one step from each registered thread, and runs those with equal shapes together.

    All trackers that share a batcher must have the same variables and device.
    """

    def __init__(self, max_batch_size: int) -> None:
        self._max_batch_size = max_batch_size
        self._lock = threading.Lock()
        self._thread_count, self._batch_count = 0, 0
        self._pending: dict[Hashable, list[_Request]] = {}

    @contextlib.contextmanager
    def register_thread(self) -> Iterator[None]:
        """While this context is open, the other threads wait for this thread's steps."""
        with self._lock:
            self._thread_count += 1
        try:
            yield
        finally:
            with self._lock:
                self._thread_count -= 1
                batch = self._pop_batch()
            self._run_batch(batch)

    def run_step(
        self, model: Model, variables: Variables, state: State, views: Views
    ) -> StepResult:
        """Returns `compiled_step` without a mask. It blocks until its batch has been dispatched."""
        request = _Request(
            model, variables, state, views, self._batch_count + _MAX_OVERTAKING_BATCHES
        )
        # Stacking would promote uint8 images to float32, whose range is [0, 1] and not [0, 255].
        key = model, views.images.shape, views.images.dtype, state.bank.valid.shape
        with self._lock:
            self._pending.setdefault(key, []).append(request)
            batch = self._pop_batch()
        self._run_batch(batch)
        return request.future.result()

    def _get_batch_size(self, request: _Request) -> int:
        size = request.views.images.shape[1], request.views.images.shape[2]
        return get_batch_size(request.model, request.state, size, self._max_batch_size)

    def _pop_batch(self) -> list[_Request]:
        """Returns a full batch; or else the oldest, at its deadline or if no thread is running."""
        for key, requests in self._pending.items():
            if len(requests) >= self._get_batch_size(requests[0]):
                self._batch_count += 1
                return self._pending.pop(key)
        is_stalled = sum(map(len, self._pending.values())) >= self._thread_count
        for key, requests in self._pending.items():
            if is_stalled or self._batch_count >= requests[0].deadline:
                return self._pending.pop(key)
        return []

    def _run_batch(self, requests: list[_Request]) -> None:
        if not requests:
            return
        first = requests[0]
        model, variables, batch_size = first.model, first.variables, self._get_batch_size(first)
        try:
            with use_device(next(iter(first.views.images.devices()))):
                if batch_size == 1:
                    results = [compiled_step(model, variables, first.state, first.views)]
                else:  # always padded: a video's rounding then does not depend on the others
                    padded = requests + [first] * (batch_size - len(requests))
                    states, views = [x.state for x in padded], [x.views for x in padded]
                    results = run_batched_step(model, variables, states, views)
        except BaseException as error:  # each waiting thread raises it
            for request in requests:
                request.future.set_exception(error)
            return
        for request, result in zip(requests, results, strict=False):
            request.future.set_result(result)
