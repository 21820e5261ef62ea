"""Ends the process without the waits of Python's finalization."""

import contextlib
import os
import sys


def exit_immediately(exit_status: int) -> None:
    """Flushes the standard streams and exits, without joining threads or running `atexit`."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(OSError, ValueError):  # a closed pipe or stream
            stream.flush()
    os._exit(exit_status)
