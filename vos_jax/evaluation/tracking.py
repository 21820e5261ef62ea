"""The tracking loop that `evaluate` and validation share.

Each worker tracks one sequence at a time. Its thread only dispatches steps: other threads decode
the next frames, and a writer thread reads the results.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Generator, Iterable, Sequence

import jax
import numpy as np
from tqdm import tqdm

from data_pipelines.datasets import Dataset
from data_pipelines.prefetch import map_in_threads, open_async_writer
from vos_jax.evaluation.boxes import BoxPromptTracker
from vos_jax.evaluation.clicks import ClickPromptTracker
from vos_jax.evaluation.config import EvaluationOptions
from vos_jax.evaluation.device_sharing import Seconds, SharedClock, choose_batch_size, count_slots
from vos_jax.evaluation.ensemble import EnsembleResult, EnsembleTracker, TrackerInput
from vos_jax.evaluation.protocol import InputMask, Task, create_tasks, require_ground_truth
from vos_jax.evaluation.scoring import (
    FrameScores,
    ObjectScores,
    group_scores_by_object,
    score_frame,
    summarize_scores,
)
from vos_jax.evaluation.workers import StoppedError, run_workers
from vos_jax.runtime.fingerprint import compute_fingerprint
from vos_jax.tracking.batching import StepBatcher, get_tracker_count
from vos_jax.tracking.result import Result
from vos_jax.weights.storage import Weights

type FrameResult = Result | EnsembleResult  # has `labels`, `get_masks` and `bank`


@dataclasses.dataclass(frozen=True)
class Worker:
    """The state of one tracking thread.

    Attributes:
      device: the device that `tracker` runs on.
      tracker: this worker's tracker.
      batcher: batches the steps of all workers on `device`; None if this is the only one.
      clock: the clock of `device`.
    """

    device: jax.Device
    tracker: EnsembleTracker
    batcher: StepBatcher | None
    clock: SharedClock


@dataclasses.dataclass(frozen=True)
class SequenceJob:
    """A task, and the worker that it was assigned to.

    Attributes:
      task: the sequence and its objects.
      worker: tracks it.
      after_step: called after each step is dispatched. It raises `StoppedError` to end the job.
    """

    task: Task
    worker: Worker
    after_step: Callable[[], None]

    def track_frames(
        self, handle_result: Callable[[int, FrameResult], None], digests: list[str] | None = None
    ) -> Seconds:
        """Tracks the sequence, and returns its part of the device's time.

        Args:
          handle_result: called as `handle_result(index, result)` in a writer thread.
          digests: if given, it receives the result of `compute_input_digests`, without a second
            read of the files.
        """
        with self.worker.clock.measure_seconds() as read_seconds:
            with (
                contextlib.closing(_iterate_inputs(self.task, digests)) as inputs,
                open_async_writer() as submit,
                contextlib.ExitStack() as stack,
            ):
                for index, result in enumerate(self.worker.tracker.track_frames(inputs)):
                    # Registered only now, so that no batch waits for the slow first frame.
                    if index == 0 and self.worker.batcher:
                        stack.enter_context(self.worker.batcher.register_thread())
                    submit(handle_result, index, result)
                    self.after_step()
            return read_seconds()


def track_tasks[R](
    weights: Weights,
    tasks: Sequence[Task],
    options: EvaluationOptions,
    run_job: Callable[[SequenceJob], R],
    should_stop: Callable[[], bool] | None = None,
) -> list[R]:
    """Distributes `tasks` over all local devices.

    Args:
      weights: the model and its variables.
      tasks: the sequences for this host.
      options: the test-time augmentation, the batch size, and the kind of prompts.
      run_job: called in a worker's thread for each task. It calls the job's `track_frames`.
      should_stop: polled after every frame.

    Returns:
      The results of `run_job`, in the order of `tasks`.

    Raises:
      StoppedError: if `should_stop` returned True.
    """
    workers = _create_workers(weights, tasks, options)
    frame_count = sum(len(task.sequence) for task in tasks)
    progress = tqdm(desc="tracking", total=frame_count, unit="frame", leave=False, disable=None)

    def process_task(worker: Worker, index: int, check_stop: Callable[[], None]) -> R:
        def finish_step() -> None:
            check_stop()
            progress.update()

        return run_job(SequenceJob(tasks[index], worker, finish_step))

    # Longest first, so that no worker starts a long sequence when the others are about to finish.
    order = sorted(range(len(tasks)), key=lambda index: -len(tasks[index].sequence))
    if any(worker.batcher for worker in workers):  # only equal slot counts share a batch
        slot_counts = count_slots(weights.model, tasks)
        order.sort(key=lambda index: -slot_counts[index])
    with progress:
        results = dict(
            zip(order, run_workers(workers, order, process_task, should_stop), strict=True)
        )
    return [results[index] for index in range(len(tasks))]


def score_tasks(
    weights: Weights, tasks: Sequence[Task], should_stop: Callable[[], bool] | None = None
) -> list[ObjectScores] | None:
    """Tracks and scores sequences on all local devices, without writing a file.

    Args:
      weights: the model and its variables.
      tasks: this host's part of `create_tasks(dataset)`; may be empty.
      should_stop: polled after every frame, from the workers' threads.

    Returns:
      Each object's scores in the order of `tasks`, or None if `should_stop` returned True.
    """
    try:
        scores = track_tasks(weights, tasks, EvaluationOptions(), _score_job, should_stop)
    except StoppedError:
        return None
    return [object_scores for task_scores in scores for object_scores in task_scores]


def validate_weights(weights: Weights, dataset: Dataset) -> dict[str, float]:
    """Tracks and scores a data set without writing a file.

    Returns:
      "J&F-Mean", "J-Mean", "F-Mean" and the other keys of `summarize_scores`, from 0 to 1.
    """
    tasks = create_tasks(dataset)
    require_ground_truth(dataset, tasks)
    return summarize_scores(score_tasks(weights, [task for task in tasks if task.scored]) or [])


def compute_input_digests(task: Task) -> list[str]:
    """Returns a SHA-256 for each frame, of its file and its input mask. No frame is decoded."""

    def compute_digest(index: int) -> str:
        data = task.sequence.frames[index].read_bytes()
        return _compute_input_digest(data, task.read_input_mask(index))

    return list(map_in_threads(compute_digest, range(len(task.sequence))))


def get_object_masks(
    task: Task, result: FrameResult, object_ids: Iterable[int]
) -> dict[int, np.ndarray]:
    """Returns what is stored and scored for `object_ids`: bool [H, W], empty for an untracked id.

    Masks overlap only if `task.has_overlaps`.
    """
    masks = result.get_masks() if task.has_overlaps else {}
    return {i: masks[i] if i in masks else result.labels == i for i in object_ids}


def _create_workers(
    weights: Weights, tasks: Sequence[Task], options: EvaluationOptions
) -> list[Worker]:
    devices = jax.local_devices()[: len(tasks)]
    batch_size = options.batch_size or choose_batch_size(weights.model, tasks, devices)
    worker_count = get_tracker_count(batch_size)  # for each device
    create_tracker: Callable[..., EnsembleTracker] = EnsembleTracker
    if options.boxes:
        create_tracker = BoxPromptTracker
    elif options.clicks:
        create_tracker = functools.partial(ClickPromptTracker, click_count=options.clicks)
    workers = []
    for device in devices:
        device_weights = Weights(weights.model, jax.device_put(weights.variables, device))
        batcher, clock = StepBatcher(batch_size) if batch_size > 1 else None, SharedClock()
        for _ in range(worker_count):
            tracker = create_tracker(device_weights, device, options.flip, options.scales)
            tracker.use_batcher(batcher)
            workers.append(Worker(device, tracker, batcher, clock))
    # Interleaved, so that the first tasks go to different devices.
    return [worker for index in range(worker_count) for worker in workers[index::worker_count]]


def _score_job(job: SequenceJob) -> list[ObjectScores]:
    frame_scores: dict[int, FrameScores] = {}

    def score_result(index: int, result: FrameResult) -> None:
        if index in job.task.scored:
            masks = get_object_masks(job.task, result, job.task.scored[index])
            frame_scores[index] = score_frame(job.task, index, masks)

    job.track_frames(score_result)
    return group_scores_by_object(job.task, frame_scores)


def _iterate_inputs(task: Task, digests: list[str] | None) -> Generator[TrackerInput]:
    """Yields each frame with its input mask, decoded ahead, and appends to `digests` if given."""
    sequence, first_shape = task.sequence, None

    def read_input(index: int) -> tuple[np.ndarray, InputMask | None, str]:
        data, mask = sequence.frames[index].read_bytes(), task.read_input_mask(index)
        digest = "" if digests is None else _compute_input_digest(data, mask)
        return sequence.decode_frame(index, data), mask, digest

    with contextlib.closing(map_in_threads(read_input, range(len(sequence)))) as decoded:
        for index, (frame, mask, digest) in enumerate(decoded):
            first_shape = first_shape or frame.shape
            sequence.check_size(sequence.frames[index], frame.shape, first_shape)
            for array in _list_arrays(mask):
                sequence.check_size(sequence.masks[index], array.shape, first_shape)
            if digests is not None:
                digests.append(digest)
            yield frame, mask


def _compute_input_digest(frame_data: bytes, mask: InputMask | None) -> str:
    object_ids = list(mask) if isinstance(mask, dict) else None
    return compute_fingerprint(frame_data, object_ids, *_list_arrays(mask))


def _list_arrays(mask: InputMask | None) -> list[np.ndarray]:
    if mask is None:
        return []
    return list(mask.values()) if isinstance(mask, dict) else [mask]
