"""Tracker states that outlive a run, from which a run with changed inputs resumes."""

import contextlib
import math
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from data_pipelines.errors import InputError
from vos_jax.tracking.saved_tracker import (
    SavedTracker,
    prefix_restore_errors,
    read_tracker,
    write_tracker,
)
from vos_jax.tracking.tracker import Tracker

MAX_STATE_COUNT = 32
MAX_BYTES = 10**9
MIN_INTERVAL = 10  # frames


class StateCache:
    """Evenly spaced states of the forward pass, each named after the inputs that led to it."""

    def __init__(self, path: Path, tracker: Tracker, fingerprints: Sequence[str], min_count: int):
        """Stores the arguments.

        Args:
          path: the cache's directory.
          tracker: the tracker to save and restore.
          fingerprints: for each frame, a hash of everything that determines its result.
          min_count: the least number of finished frames at which a state may be saved.
        """
        self._path, self._tracker, self._frame_count = path, tracker, len(fingerprints)
        interval = max(MIN_INTERVAL, math.ceil(len(fingerprints) / MAX_STATE_COUNT))
        self._files = {
            count: path / f"{count:06d}-{fingerprints[count - 1]}.safetensors"
            for count in range(interval, len(fingerprints), interval)
            if count >= min_count
        }

    def restore_latest_state(self, max_count: int) -> bool:
        """Restores the latest intact state of at most `max_count` frames, if there is one."""
        for count, file in reversed(self._files.items()):
            if count <= max_count and file.exists():
                try:
                    with prefix_restore_errors(file):
                        self._tracker.resume(read_tracker(file))
                    return True
                except InputError as error:
                    print(f"skipped: {error}", file=sys.stderr)
        return False

    def remove_stale_states(self, finished_count: int) -> None:
        """Deletes every state but this run's own of at most `finished_count` frames."""
        valid_files = {file for count, file in self._files.items() if count <= finished_count}
        for file in set(self._path.glob("*.safetensors*")) - valid_files:  # partial files too
            file.unlink()
        with contextlib.suppress(OSError):  # it is missing, or not empty
            self._path.rmdir()

    def save_state_if_due(self, submit: Callable[..., None]) -> None:
        """Saves the tracker if its frame count is on the schedule, and the state fits.

        Args:
          submit: from `open_async_writer`; hashes and writes the snapshot in another thread.
        """
        count = self._tracker.frame_count
        if count not in self._files or self._files[count].exists():
            return
        if self._estimate_bank_bytes() <= self._get_free_bytes(count):  # a snapshot copies the bank
            submit(self._write_state, self._tracker.snapshot())

    def _write_state(self, saved: SavedTracker) -> None:
        if sum(x.nbytes for x in saved.tensors.values()) <= self._get_free_bytes(saved.frames):
            write_tracker(self._files[saved.frames], saved)

    def _get_free_bytes(self, count: int) -> float:
        """The budget accrues with the frame `count`, so that large states are evenly spaced too."""
        used_bytes = sum(file.stat().st_size for file in self._path.glob("*.safetensors"))
        return MAX_BYTES * count / self._frame_count - used_bytes

    def _estimate_bank_bytes(self) -> int:
        """Returns the size of the bank's valid entries, which is a lower bound of a snapshot's."""
        if (state := self._tracker.state) is None:
            return 0
        valid = np.asarray(state.bank.valid)
        return sum(x.nbytes for x in state.bank.entries.values()) // valid.size * int(valid.sum())
