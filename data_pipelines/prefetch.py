"""Reading and writing in background threads, with bounded buffers."""

import collections
import contextlib
import os
from collections.abc import Callable, Generator, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

_MAX_PENDING_ITEMS = 3
_MAX_THREADS = 4


def get_default_thread_count() -> int:
    """Returns the size of a decoding thread pool: the number of CPUs, up to 4."""
    return min(_MAX_THREADS, os.cpu_count() or 1)


def prefetch_items[T](items: Iterable[T]) -> Generator[T]:
    """Yields `items`, iterated in a background thread. An exception keeps its position."""
    iterator = iter(items)
    sentinel: Any = object()
    with ThreadPoolExecutor(1) as executor:
        pending = collections.deque(
            executor.submit(next, iterator, sentinel) for _ in range(_MAX_PENDING_ITEMS)
        )
        while (item := pending.popleft().result()) is not sentinel:
            pending.append(executor.submit(next, iterator, sentinel))
            yield item


def map_in_threads[T, R](
    function: Callable[[T], R], items: Iterable[T], thread_count: int | None = None
) -> Generator[R]:
    """Yields `function(item)` for each item, in order, computed ahead in a thread pool.

    An exception from `function` or from `items` is raised after the results that precede it.

    Args:
      function: a thread-safe function. It runs in parallel only while it releases the GIL.
      items: the arguments, which are iterated in the caller's thread.
      thread_count: the pool's size; by default `get_default_thread_count()`. At most
        `thread_count + 1` results are buffered.
    """
    thread_count = thread_count or get_default_thread_count()
    executor = ThreadPoolExecutor(thread_count)

    def submit_items() -> Iterator[Future[R]]:
        try:
            for item in items:
                yield executor.submit(function, item)
        except Exception as error:
            failure: Future[R] = Future()
            failure.set_exception(error)
            yield failure

    pending: collections.deque[Future[R]] = collections.deque()
    try:
        for future in submit_items():
            pending.append(future)
            if len(pending) > thread_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # The garbage collector can close this generator in a pool thread, which cannot be joined.
        executor.shutdown(wait=False, cancel_futures=True)


@contextlib.contextmanager
def open_async_writer() -> Iterator[Callable[..., None]]:
    """Yields `submit(function, *args)`, which runs calls in order in one background thread.

    The block's exit waits for all calls. A later `submit` or the exit raises a call's exception.
    """
    pending: collections.deque[Future[None]] = collections.deque()

    def submit_call(function: Callable[..., None], *args: Any) -> None:
        pending.append(executor.submit(function, *args))
        if len(pending) > _MAX_PENDING_ITEMS:
            pending.popleft().result()

    with ThreadPoolExecutor(1) as executor:
        yield submit_call
        for future in pending:
            future.result()
