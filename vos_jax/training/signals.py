"""Converts SIGTERM and Ctrl-C to a stop request, on which the loop saves a checkpoint and exits."""

import contextlib
import dataclasses
import os
import signal
from collections.abc import Iterator


@dataclasses.dataclass
class StopRequest:
    """The latest stop signal.

    Attributes:
      signal_number: its number, or 0 if none has arrived.
    """

    signal_number: int = 0

    def is_set(self) -> bool:
        return self.signal_number != 0


@contextlib.contextmanager
def catch_stop_signals() -> Iterator[StopRequest]:
    """Records SIGINT and SIGTERM in the yielded request. A second SIGINT interrupts as usual."""
    request = StopRequest()

    def handle_signal(number: int, frame: object) -> None:
        if request.signal_number == number == signal.SIGINT:
            raise KeyboardInterrupt
        request.signal_number = number
        if number == signal.SIGINT:
            # Not `print`, which is not reentrant. Ctrl-C may also have closed a pipe to `tee`.
            with contextlib.suppress(OSError):
                os.write(2, b"\nstopping once saved; press Ctrl-C again to quit at once\n")

    previous_handlers = {
        number: signal.signal(number, handle_signal) for number in (signal.SIGINT, signal.SIGTERM)
    }
    try:
        yield request
    finally:
        for number, handler in previous_handlers.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
