"""The worker pool of evaluation and validation: one thread per worker, one item at a time."""

import queue
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed


class StoppedError(Exception):
    """The caller requested a stop, or another worker failed."""


def run_workers[W, T, R](
    workers: Sequence[W],
    items: Sequence[T],
    process_item: Callable[[W, T, Callable[[], None]], R],
    should_stop: Callable[[], bool] | None = None,
) -> list[R]:
    """Processes `items` in order. Each worker takes the next item as soon as it is idle.

    Args:
      workers: the state of each thread, such as a tracker. No two threads share one.
      items: the work, such as sequences.
      process_item: called as `process_item(worker, item, check_stop)` in the worker's thread. It
        must call `check_stop()` regularly, which raises `StoppedError` if the work must end.
      should_stop: returns whether to end early. It is called from the workers' threads.

    Returns:
      The result of each item, in the order of `items`.

    Raises:
      StoppedError: if `should_stop` returned True. Like an error in a worker, it is raised after
        every thread has ended.
    """
    pending_indices: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    for index in (*range(len(items)), *[None] * len(workers)):  # one end marker per worker
        pending_indices.put(index)
    results: dict[int, R] = {}
    stop_event = threading.Event()

    def check_stop() -> None:
        if stop_event.is_set() or (should_stop is not None and should_stop()):
            raise StoppedError

    def run_worker(worker: W) -> None:
        for index in iter(pending_indices.get, None):
            check_stop()
            results[index] = process_item(worker, items[index], check_stop)

    with ThreadPoolExecutor(max(len(workers), 1)) as executor:
        try:
            for future in as_completed([executor.submit(run_worker, worker) for worker in workers]):
                future.result()
        finally:  # after an error or Ctrl-C, the other workers end at their next `check_stop()`
            stop_event.set()
    return [results[index] for index in range(len(items))]
