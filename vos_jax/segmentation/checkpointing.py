"""Periodic checkpoints, from which an interrupted `segment` run resumes."""

import dataclasses
import itertools
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Literal

from data_pipelines.errors import InputError
from vos_jax.segmentation.directory import SCRATCH, SegmentationDirectory
from vos_jax.segmentation.manifest import Manifest
from vos_jax.tracking.saved_tracker import prefix_restore_errors, read_tracker, write_tracker
from vos_jax.tracking.tracker import Tracker

type Stage = Literal["backward", "forward"]

_INTERVAL_PER_SAVE_TIME = 50  # the ratio that makes saving cost 2% of the run on any machine
_MIN_INTERVAL_SECONDS = 5.0  # the device idles at each checkpoint while the write queue drains


class SegmentationCheckpointer:
    """Saves the tracker in the output directory, with the manifest's number of entries."""

    def __init__(self, directory: SegmentationDirectory, tracker: Tracker, fingerprint: str):
        self._directory, self._tracker, self._fingerprint = directory, tracker, fingerprint
        self._path = directory.path / SCRATCH / "tracker.safetensors"
        self._next_save_time = time.monotonic() + _MIN_INTERVAL_SECONDS

    def begin_or_resume_run(self, header: Manifest) -> Stage | None:
        """Restores a valid checkpoint and returns its stage, or begins a run and returns None."""
        stage = entry_count = None
        if self._path.exists():
            try:
                stage, entry_count = self._restore_checkpoint()
                message = f"resumed the {stage} pass after {self._tracker.frame_count} frames"
            except InputError as error:
                message = f"restarting: {error}"
            print(message, file=sys.stderr)
        self._directory.begin_run(header, entry_count)
        return stage

    def split_at_checkpoints[T](self, stage: Stage, items: Iterable[T]) -> Iterator[Iterator[T]]:
        """Yields `items` in non-empty chunks, and saves a checkpoint between consecutive chunks.

        The caller must write the results of a chunk before it requests the next chunk.
        """
        remaining_items = iter(items)

        def iterate_until_due() -> Iterator[T]:
            while not self._is_save_due():
                try:
                    yield next(remaining_items)
                except StopIteration:
                    return

        for chunk_index, first_item in enumerate(remaining_items):
            if chunk_index:
                self._save_checkpoint(stage)
            yield itertools.chain([first_item], iterate_until_due())

    def _restore_checkpoint(self) -> tuple[Stage, int]:
        with prefix_restore_errors(self._path):
            saved = read_tracker(self._path)
            if saved.notes["inputs"] != self._fingerprint:
                raise InputError("the command, the input files, the weights or the code changed")
            entry_count = saved.notes["entry_count"]
            if not self._directory.has_entries(self._fingerprint, entry_count):
                raise InputError("results from before the checkpoint were edited or deleted")
            self._tracker.resume(saved)
        return saved.notes["stage"], entry_count

    def _save_checkpoint(self, stage: Stage) -> None:
        entry_count = self._directory.entry_count
        notes = {"stage": stage, "inputs": self._fingerprint, "entry_count": entry_count}
        saved = dataclasses.replace(self._tracker.snapshot(), notes=notes)
        start_time = time.monotonic()  # after the snapshot, which waits for the device
        write_tracker(self._path, saved)
        end_time = time.monotonic()
        interval = _INTERVAL_PER_SAVE_TIME * (end_time - start_time)
        self._next_save_time = end_time + max(_MIN_INTERVAL_SECONDS, interval)

    def _is_save_due(self) -> bool:
        return time.monotonic() >= self._next_save_time
