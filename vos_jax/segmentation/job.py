"""Segments one video from files to files: validates the job, then runs or resumes its passes."""

import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from data_pipelines.storage.ownership import lock_output_directory, require_local_path
from vos_jax.runtime.fingerprint import compute_fingerprint, describe_model
from vos_jax.runtime.garbage_collection import pause_garbage_collection
from vos_jax.segmentation.checkpointing import SegmentationCheckpointer
from vos_jax.segmentation.directory import STATES, TRACKS, SegmentationDirectory
from vos_jax.segmentation.frame_files import StoredFrames
from vos_jax.segmentation.job_inputs import Job, JobInputs, open_inputs
from vos_jax.segmentation.manifest import Manifest
from vos_jax.segmentation.outputs import OutputWriter
from vos_jax.segmentation.propagation import ReportProgress, VideoPropagator
from vos_jax.segmentation.review import find_review_events
from vos_jax.segmentation.state_cache import StateCache
from vos_jax.segmentation.summary import describe_object
from vos_jax.segmentation.tracks import iterate_track_rows
from vos_jax.tracking.tracker import Tracker
from vos_jax.weights.loading import load_weights


class JobResult(NamedTuple):
    frame_count: int
    is_already_done: bool  # the results were up to date, and nothing was written
    review_frames: Sequence[tuple[str, str]]  # a frame's name, and the reason to look at it


def segment_video(
    job: Job,
    output_directory: Path,
    overwrite: bool = False,
    *,
    tracker: Tracker | None = None,
    report_progress: ReportProgress | None = None,
) -> JobResult:
    """Prints a summary of a job's inputs, and writes its masks, tracks and overlay.

    The inputs are validated before the weights are loaded, and the weights before any write.

    Args:
      job: the options.
      output_directory: a local directory, created if it is missing.
      overwrite: whether to replace results that are finished, edited or from another command.
      tracker: a tracker that has the job's weights and settings, to reuse. It is reset.
      report_progress: replaces the progress bars. An exception from it interrupts the run.
    """
    directory = SegmentationDirectory(require_local_path(output_directory, "--output"))
    command = job.describe_command()
    input_paths = [job.video, *job.mask_paths, *([job.prompts] if job.prompts else [])]
    inputs = open_inputs(job)
    directory.check_writable(command, input_paths, overwrite)

    video, objects = inputs.video, inputs.objects
    size = video.shape[0], video.shape[1]
    with pause_garbage_collection():
        tracker = tracker or Tracker(load_weights(job.weights, job.settings))
        tracker.reset()
        tracker.check_room(size, len(objects.frame_indices))
        if overwrite or not directory.read_manifest():  # otherwise there may be no step to run
            tracker.start_compilation(size, _count_first_objects(job, inputs))
    frame_fingerprints = compute_frame_fingerprints(job, inputs, tracker)
    names = dict(sorted(objects.names.items()))
    fingerprint = compute_fingerprint(frame_fingerprints[-1], command, names, objects.palette)

    def write_results(run_directory: SegmentationDirectory, earlier: StoredFrames | None) -> None:
        # The backward pass's intermediate masks are deleted, so its frames cannot be resumed in.
        min_count = video.indices.index(_get_last_start_index(inputs)) + 1 if job.backward else 0
        state_cache = StateCache(directory.path / STATES, tracker, frame_fingerprints, min_count)
        checkpointer = SegmentationCheckpointer(run_directory, tracker, fingerprint)
        header = Manifest(command, fingerprint, names=names, video_sha256=video.content_sha256)
        stage = checkpointer.begin_or_resume_run(header)
        reused = None
        if earlier and not stage:
            frame_names = map(video.get_frame_name, range(video.length))
            reusable_count = earlier.count_reusable_frames(frame_names, frame_fingerprints)
            if state_cache.restore_latest_state(reusable_count):
                stage, reused = "forward", earlier
                print(f"reusing the first {tracker.frame_count} frames", file=sys.stderr)
        state_cache.remove_stale_states(tracker.frame_count if stage == "forward" else 0)
        writer = OutputWriter(run_directory, job, inputs, frame_fingerprints)
        propagator = VideoPropagator(
            job, inputs, tracker, writer, checkpointer, state_cache, report_progress
        )
        propagator.run_passes(stage, reused)
        run_directory.finish_run(tracker.frame_count)

    def update_results() -> None:
        directory.check_writable(command, input_paths, overwrite)  # another run may have written
        if directory.has_interrupted_commit():
            directory.commit_staged_run()
            if directory.is_finished(fingerprint):
                return
        run_directory = directory.select_run_directory(fingerprint)
        if run_directory is directory:
            write_results(directory, None)
            return
        reason = "--overwrite is set" if overwrite else "they are incomplete or out of date"
        print(
            f"the results in {directory.path} will be replaced when this run finishes: {reason}",
            file=sys.stderr,
        )
        if not run_directory.is_finished(fingerprint):
            is_forced = overwrite and directory.is_finished(fingerprint)
            write_results(run_directory, None if is_forced else StoredFrames(directory))
        directory.check_writable(command, input_paths, overwrite)  # the user may have edited them
        directory.commit_staged_run()

    is_already_done = not overwrite and directory.is_finished(fingerprint)
    if is_already_done:
        directory.remove_leftover_directories()
    else:
        with lock_output_directory(directory.path):
            update_results()
    return JobResult(video.length, is_already_done, _list_review_frames(directory, inputs))


def compute_frame_fingerprints(job: Job, inputs: JobInputs, tracker: Tracker) -> list[str]:
    """Returns, for each selected frame, a hash of everything that determines its masks."""
    video, objects, absences = inputs
    fingerprint = compute_fingerprint(
        # The tracker keeps the digest of its weights, so checkpoints do not hash them again.
        describe_model(tracker.model, tracker.snapshot().weights_sha256),
        [file.name for file in video.files],
        video.content_sha256,
        [video.indices.start, video.indices.step, job.soft],
        _get_last_start_index(inputs) if job.backward else None,
    )
    fingerprints = []
    for index in video.indices:
        intervals = sorted(absences.get_absent_ids(index)), sorted(absences.get_removed_ids(index))
        fingerprint = compute_fingerprint(fingerprint, objects.digests.get(index), intervals)[:16]
        fingerprints.append(fingerprint)
    if job.backward:  # the frames before the last start also depend on the inputs up to it
        position = video.indices.index(_get_last_start_index(inputs))
        fingerprints[:position] = [fingerprints[position]] * position
    return fingerprints


def _get_last_start_index(inputs: JobInputs) -> int:
    return max(inputs.objects.start_indices.values())


def _count_first_objects(job: Job, inputs: JobInputs) -> int:
    """Returns the number of objects in the first step of the job's first pass."""
    start_indices = list(inputs.objects.start_indices.values())
    return start_indices.count(max(start_indices) if job.backward else min(start_indices))


def _list_review_frames(
    directory: SegmentationDirectory, inputs: JobInputs
) -> list[tuple[str, str]]:
    video, objects, absences = inputs

    def get_specified_ids(index: int) -> set[int]:
        input_ids = {key for key, indices in objects.frame_indices.items() if index in indices}
        return input_ids | absences.get_hidden_ids(index)

    rows = iterate_track_rows(directory.path / TRACKS)
    return [
        (
            video.source.get_frame_name(index),
            f"{describe_object(key, objects.names.get(key))}: {why}",
        )
        for index, key, why, _ in find_review_events(rows, video.indices, get_specified_ids)
    ]
