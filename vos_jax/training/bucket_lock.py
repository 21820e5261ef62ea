"""A lock on a work directory in Google Cloud Storage, which has no file locks.

The lock is an object that is created only if absent. Its holder rewrites it periodically, so the
lock of a killed process stops changing, and the next run takes it over. Every write is conditional
on the object's generation, and no clocks are compared.
"""

import contextlib
import json
import os
import socket
import sys
import threading
import time
import uuid

import fsspec
from gcsfs.retry import GenerationMismatchError, HttpError

from data_pipelines.errors import InputError

RENEWAL_INTERVAL_SECONDS = 5.0
LEASE_TIMEOUT_SECONDS = 30.0


class BucketLock:
    """Holds the lock object at a `gs://` URL from construction until `close`."""

    def __init__(self, url: str) -> None:
        """Acquires the lock, waiting up to `LEASE_TIMEOUT_SECONDS` if the object exists.

        Raises:
          InputError: if a running process holds the lock, or the bucket is not writable.
        """
        self._url = url
        self._filesystem = fsspec.filesystem("gcs", use_listings_cache=False)
        holder = {"host": socket.gethostname(), "pid": os.getpid(), "token": uuid.uuid4().hex}
        self._content = json.dumps(holder).encode()
        try:
            self._acquire_lock()
        except (HttpError, OSError) as error:
            raise InputError(f"cannot create {url}: {error}") from error
        self._closed = threading.Event()
        self._renewal_thread = threading.Thread(target=self._renew_lease, daemon=True)
        self._renewal_thread.start()

    def verify_ownership(self) -> None:
        """Raises InputError if another run took the lock over, as after a long suspension."""
        if not self._is_held():
            raise InputError(f"{self._url} was deleted or taken over by another run; stopping")

    def close(self) -> None:
        """Releases the lock. If the bucket is unreachable, the lease expires instead."""
        self._closed.set()
        self._renewal_thread.join()
        with contextlib.suppress(Exception):  # gcsfs's and aiohttp's errors share no base class
            if self._is_held():
                self._filesystem.rm_file(self._url)

    def _acquire_lock(self) -> None:
        if self._write_lock(expected_generation=0):
            return
        generation = self._get_generation()
        print(
            f"{self._url} exists; waiting up to {LEASE_TIMEOUT_SECONDS:.0f} s for it to expire",
            file=sys.stderr,
        )
        deadline = time.monotonic() + LEASE_TIMEOUT_SECONDS
        current_generation = generation
        while generation and current_generation == generation and time.monotonic() < deadline:
            time.sleep(RENEWAL_INTERVAL_SECONDS / 2)
            current_generation = self._get_generation()
        is_renewed = current_generation not in (0, generation)
        if is_renewed or not self._write_lock(current_generation):
            raise InputError(f"another run is still writing to {self._url.rpartition('/')[0]}")

    def _renew_lease(self) -> None:
        while not self._closed.wait(RENEWAL_INTERVAL_SECONDS):
            with contextlib.suppress(Exception):  # a network error: retried at the next interval
                # In this order, so that a takeover after the check fails the write's precondition.
                if (generation := self._get_generation()) and self._is_held():
                    self._write_lock(generation)

    def _write_lock(self, expected_generation: int) -> bool:
        """Writes the lock if it has that generation (0: absent). Returns whether it is held."""
        try:
            self._filesystem.pipe_file(
                self._url, self._content, if_generation_match=expected_generation
            )
        except (FileExistsError, GenerationMismatchError):
            return self._is_held()  # a retried request fails if its first attempt succeeded
        return True

    def _get_generation(self) -> int:
        try:
            return int(self._filesystem.info(self._url)["generation"])
        except FileNotFoundError:
            return 0

    def _is_held(self) -> bool:
        try:
            return self._filesystem.cat_file(self._url) == self._content
        except FileNotFoundError:
            return False
