"""Advisory file locks."""

import fcntl

from data_pipelines.errors import InputError


def acquire_lock(descriptor: int, error_message: str) -> None:
    """Locks an open file or directory until `descriptor` is closed.

    Raises:
      InputError: with `error_message`, if the lock is already held.
    """
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise InputError(error_message) from None
    except OSError:
        pass  # some cluster file systems do not support locks
