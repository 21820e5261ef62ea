"""Keeps Python's cycle collector from scanning the long-lived objects of imports and traces."""

import contextlib
import gc
from collections.abc import Iterator

_MIN_PROMOTED_OBJECT_COUNT = 50_000  # scanning fewer takes only milliseconds
_MAX_IMMORTAL_OBJECT_COUNT = 1000  # Python 3.12 counts its few hundred as frozen


@contextlib.contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disables the cycle collector in a block whose allocations do not grow with the input."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        # `unfreeze` must not undo the caller's `freeze`.
        if (
            gc.get_count()[0] >= _MIN_PROMOTED_OBJECT_COUNT
            and gc.get_freeze_count() <= _MAX_IMMORTAL_OBJECT_COUNT
        ):
            gc.freeze()  # these two move all objects to the oldest generation, without a scan
            gc.unfreeze()
        if was_enabled:
            gc.enable()
