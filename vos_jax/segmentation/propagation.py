"""The backward and forward passes of `segment`, with a bounded number of frames in memory.

The main thread only dispatches steps. Other threads decode the frames, wait for the labels, encode
the masks, and draw and encode the overlay. A position counts the selected frames, and an index
counts those of the whole video.
"""

import contextlib
import dataclasses
import functools
import itertools
import sys
from collections.abc import Callable, Iterable, Iterator

import numpy as np
from tqdm import tqdm

from data_pipelines.errors import prefix_errors
from data_pipelines.prefetch import open_async_writer, prefetch_items
from vos_jax.segmentation.absences import AbsenceIntervals
from vos_jax.segmentation.checkpointing import SegmentationCheckpointer, Stage
from vos_jax.segmentation.directory import SCRATCH
from vos_jax.segmentation.frame_files import FrameResult, StoredFrames, find_overlaps
from vos_jax.segmentation.job_inputs import Job, JobInputs
from vos_jax.segmentation.object_inputs import FrameInput
from vos_jax.segmentation.outputs import AppendFrame, OutputWriter
from vos_jax.segmentation.state_cache import StateCache
from vos_jax.tracking.result import Result
from vos_jax.tracking.tracker import Tracker

# A frame's position, the frame [H, W, 3], and its masks and prompts if it has any.
type _StepInput = tuple[int, np.ndarray, FrameInput | None]
# Takes a stage's title, its number of finished frames, and its total.
type ReportProgress = Callable[[str, int, int], None]

_LOG_INTERVAL_SECONDS = 10  # between progress updates when stderr is not a terminal


@dataclasses.dataclass
class VideoPropagator:
    """Tracks each object forward from its first input and, optionally, backward from it.

    Attributes:
      job: the options.
      inputs: the frames, the objects' masks and prompts, and their absences.
      tracker: its `frame_count` is the number of frames that the current pass has finished.
      writer: writes the results.
      checkpointer: saves `tracker` periodically, in case the run is interrupted.
      state_cache: saves `tracker` for later runs.
      report_progress: is called after each frame. None prints progress bars.
    """

    job: Job
    inputs: JobInputs
    tracker: Tracker
    writer: OutputWriter
    checkpointer: SegmentationCheckpointer
    state_cache: StateCache
    report_progress: ReportProgress | None = None

    def __post_init__(self) -> None:
        self._video, self._objects, self._absences = self.inputs
        start_indices = self._objects.start_indices
        self._starts = {key: self._video.indices.index(x) for key, x in start_indices.items()}
        self._min_start, self._max_start = min(self._starts.values()), max(self._starts.values())

    def run_passes(self, resumed_stage: Stage | None, reused: StoredFrames | None) -> None:
        """Runs the remaining passes.

        Args:
          resumed_stage: the pass that the tracker was restored in, or None.
          reused: the earlier run that has the tracker's finished frames, if this run has not.
        """
        if self.job.backward and resumed_stage != "forward":
            self._track_backward()
            self.tracker.reset()
        self._track_forward(reused or self.writer.open_stored_frames())

    def _track_backward(self) -> None:
        finished_count = self.tracker.frame_count
        positions = range(self._max_start - finished_count, -1, -1)
        frames = self._video.iterate_frames_backward(positions[0])
        inputs = zip(positions, frames, map(self._read_new_objects, positions), strict=False)
        with self._open_progress("backward", self._max_start + 1, finished_count) as count_frame:
            self._run_pass("backward", inputs, self._write_backward_result, count_frame)

    def _track_forward(self, stored: StoredFrames) -> None:
        finished_count = self.tracker.frame_count
        frames = self._video.iterate_frames(0 if self.job.overlay else finished_count)
        masks = map(self._objects.read_input, self._video.indices[finished_count:])
        with self.writer.open_streams() as append_frame:
            if finished_count:
                self._restore_finished_frames(frames, stored, append_frame)
            inputs = zip(itertools.count(finished_count), frames, masks, strict=False)
            write_result = functools.partial(self._write_forward_result, stored, append_frame)
            total = self._video.length
            with self._open_progress("segmenting", total, finished_count) as count_frame:
                self._run_pass("forward", inputs, write_result, count_frame)

    def _run_pass(
        self,
        stage: Stage,
        inputs: Iterable[_StepInput],
        write_result: Callable[[int, np.ndarray, Result], None],
        count_frame: Callable[[], object],
    ) -> None:
        with contextlib.closing(prefetch_items(inputs)) as prefetched_inputs:
            for chunk in self.checkpointer.split_at_checkpoints(stage, prefetched_inputs):
                with open_async_writer() as submit:
                    for position, frame, mask in chunk:
                        if stage == "forward":
                            self.state_cache.save_state_if_due(submit)
                        result = self._dispatch_step(position, frame, mask)
                        submit(write_result, position, frame, result)
                        count_frame()

    def _dispatch_step(self, position: int, frame: np.ndarray, mask: FrameInput | None) -> Result:
        absent_ids = apply_absences(self.tracker, self._absences, self._video.indices[position])
        with prefix_errors(f"frame {self._video.get_frame_name(position)}"):
            (result,) = self.tracker.track([(frame, mask, absent_ids)])  # `step` would block
        return result

    def _restore_finished_frames(
        self, frames: Iterator[np.ndarray], stored: StoredFrames, append_frame: AppendFrame
    ) -> None:
        """Rebuilds the streams from the stored masks: an MP4 cannot be appended to."""
        with self._open_progress("reusing frames", self.tracker.frame_count, 0) as count_frame:
            for position in range(self.tracker.frame_count):
                frame = next(frames) if self.job.overlay else None
                append_frame(position, frame, self.writer.restore_frame(position, stored))
                count_frame()

    @contextlib.contextmanager
    def _open_progress(self, title: str, total: int, start: int) -> Iterator[Callable[[], object]]:
        """Yields a function that counts one more finished frame."""
        if report_progress := self.report_progress:
            counts = itertools.count(start + 1)
            yield lambda: report_progress(title, next(counts), total)
        else:
            with _create_progress_bar(title, total, start) as bar:
                yield bar.update

    def _read_new_objects(self, position: int) -> FrameInput | None:
        """Returns the input of a frame, with only the objects that start there."""
        new_ids = [object_id for object_id, start in self._starts.items() if start == position]
        return self._objects.read_input(self._video.indices[position], new_ids) if new_ids else None

    def _write_backward_result(self, position: int, _frame: np.ndarray, result: Result) -> None:
        if position == self._max_start:  # the forward pass writes every object of this frame
            return
        later_ids = [object_id for object_id, start in self._starts.items() if start > position]
        masks = _convert_result(result)
        if position in self._starts.values():
            masks = masks.select_objects(later_ids)
        self.writer.write_soft_masks(position, result, later_ids)
        self.writer.write_masks(position, masks, self._get_backward_prefix(position))

    def _write_forward_result(
        self,
        stored: StoredFrames,
        append_frame: AppendFrame,
        position: int,
        frame: np.ndarray,
        result: Result,
    ) -> None:
        masks, object_ids = _convert_result(result), list(self._starts)
        if self.job.backward and position < self._max_start:
            name, prefix = self._video.get_frame_name(position), self._get_backward_prefix(position)
            masks = masks.add_layer_below(stored.read_masks(name, prefix))
            object_ids = [key for key in object_ids if self._starts[key] <= position]
        if object_ids:  # otherwise the backward pass wrote this frame's files
            self.writer.write_soft_masks(position, result, object_ids)
            self.writer.write_masks(position, masks)
        append_frame(position, frame, masks)

    def _get_backward_prefix(self, position: int) -> str:
        """Backward masks are final only on frames to which the forward pass adds no object."""
        return "" if position < self._min_start else f"{SCRATCH}/"


def apply_absences(tracker: Tracker, absences: AbsenceIntervals, index: int) -> set[int]:
    """Removes the objects that are removed on frame `index`, and returns its step's `absent`."""
    for object_id in absences.get_removed_ids(index) & set(tracker.object_ids):
        tracker.remove(object_id)
    return absences.get_absent_ids(index) & set(tracker.object_ids)


def _convert_result(result: Result) -> FrameResult:
    confidence = {key: round(value, 4) for key, value in result.confidence.items()}
    object_ids = result.ids[1:]
    if result.output is not None and result.input_masks is None:
        # The labels already have the whole mask of a tracked object that overlaps no other.
        may_overlap = np.asarray(result.output.logits.overlaps).any(1)
        object_ids = object_ids[may_overlap[: len(object_ids)]]
    masks = ((key, result.get_mask(key)) for key in object_ids.tolist())
    return FrameResult(result.labels, find_overlaps(result.labels, masks), confidence)


def _create_progress_bar(title: str, total: int, initial: int) -> tqdm:
    interval = 0.1 if sys.stderr.isatty() else _LOG_INTERVAL_SECONDS
    return tqdm(
        desc=title, total=total, initial=initial, unit="frame", delay=interval, mininterval=interval
    )
