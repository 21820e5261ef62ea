"""Puts a tracker in the state that `segment` has just before a frame, and writes nothing."""

import itertools
from collections.abc import Hashable
from pathlib import Path

from data_pipelines.errors import prefix_errors
from vos_jax.segmentation.directory import STATES
from vos_jax.segmentation.job import compute_frame_fingerprints
from vos_jax.segmentation.job_inputs import Job, open_inputs
from vos_jax.segmentation.propagation import ReportProgress, apply_absences
from vos_jax.segmentation.state_cache import StateCache
from vos_jax.tracking.tracker import Tracker


class TrackerReplayer:
    """Tracks from the latest valid state: the tracker's own, or one that `segment` stored."""

    def __init__(self, tracker: Tracker, job: Job, output_directory: Path):
        self._tracker, self._job, self._states_path = tracker, job, output_directory / STATES
        self.reset_tracker()

    def reset_tracker(self) -> None:
        """Discards the tracker's state. Call it after any other use of the tracker."""
        self._tracker.reset()
        self._fingerprint: str | None = None  # of the tracker's latest frame
        self._request: tuple[int, Hashable] | None = None  # the latest that completed
        self._absent_ids: set[int] = set()

    def seek_frame(
        self, position: int, history: Hashable, report_progress: ReportProgress
    ) -> set[int]:
        """Makes `position` the tracker's next frame, and returns the `absent` of its step.

        Args:
          position: the frame's position in the job's selection.
          history: identifies the inputs that lead to that state. The job's files are read again
            only if it or `position` differs from the previous call's.
          report_progress: is called after each frame. An exception from it interrupts the replay.
        """
        if self._request == (position, history):
            return self._absent_ids
        self._request, tracker = None, self._tracker
        video, objects, absences = inputs = open_inputs(self._job)
        fingerprints = compute_frame_fingerprints(self._job, inputs, tracker)
        count = tracker.frame_count
        if not 0 < count <= position or fingerprints[count - 1] != self._fingerprint:
            self.reset_tracker()
        state_cache = StateCache(self._states_path, tracker, fingerprints, tracker.frame_count + 1)
        state_cache.restore_latest_state(position)
        start = tracker.frame_count
        try:
            for frame in itertools.islice(video.iterate_frames(start), position - start):
                index = video.indices[tracker.frame_count]
                absent_ids = apply_absences(tracker, absences, index)
                with prefix_errors(f"frame {video.source.get_frame_name(index)}"):
                    tracker.step(frame, objects.read_input(index), absent_ids)
                report_progress("tracking to this frame", tracker.frame_count, position)
        finally:
            self._fingerprint = fingerprints[tracker.frame_count - 1]
        self._absent_ids = apply_absences(tracker, absences, video.indices[position])
        self._request = position, history
        return self._absent_ids
