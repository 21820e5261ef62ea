"""A benchmark run: its sequences are distributed over all hosts, then scored or zipped."""

import contextlib
from pathlib import Path

import jax

from data_pipelines.datasets import Dataset
from data_pipelines.errors import InputError
from data_pipelines.storage.ownership import lock_output_directory, require_local_path
from vos_jax.evaluation import records
from vos_jax.evaluation.config import EvaluationOptions
from vos_jax.evaluation.directory import EvaluationDirectory
from vos_jax.evaluation.existing_run import inspect_output_directory
from vos_jax.evaluation.protocol import Task, create_tasks, report_caveats
from vos_jax.evaluation.records import Record
from vos_jax.evaluation.scoring import create_metrics
from vos_jax.evaluation.tracking import track_tasks
from vos_jax.evaluation.training_overlap import find_training_overlap
from vos_jax.runtime import distributed
from vos_jax.runtime.fingerprint import describe_model
from vos_jax.weights.storage import Weights


def evaluate_dataset(
    weights: Weights,
    dataset: Dataset,
    output_directory: Path,
    options: EvaluationOptions | None = None,
    training: Record | None = None,
    overwrite: bool = False,
) -> Record | None:
    """Runs or resumes a benchmark.

    Args:
      weights: the model and its variables.
      dataset: the sequences to track.
      output_directory: a local directory that all hosts share.
      options: how to track and score.
      training: the settings that trained the weights. They are recorded for `compare`, with the
        sequences of `dataset` that they train or validate on.
      overwrite: whether to replace another run in `output_directory`, once this one is complete.

    Returns:
      The content of `run.json`, with "scores" if the split has ground truth. None on all hosts but
      the primary one.
    """
    options = options or EvaluationOptions()
    output_directory = require_local_path(output_directory, "--output")
    with distributed.synchronize_hosts("planned"):
        create_metrics(options.metrics)  # an unknown name fails before tracking
        dataset.require_files()
        _require_inputs_outside(output_directory / records.MASKS, dataset)
        tasks = create_tasks(dataset)
    identity = records.describe_run(dataset, output_directory / records.MASKS, output_directory)
    identity |= describe_model(weights.model, weights.digest())
    identity["config"] |= {"flip": options.flip, "scales": options.scales, "boxes": options.boxes}
    identity["config"] |= {"clicks": options.clicks} if options.clicks else {}

    with contextlib.ExitStack() as exit_stack:
        directory = _acquire_directory(output_directory, identity, overwrite, exit_stack)
        with distributed.synchronize_hosts("tracked"):
            _track_host_shard(directory, tasks, weights, options)
        record = None
        with distributed.synchronize_hosts("concluded"):
            if distributed.is_primary_host():
                provenance = {}
                if training:
                    overlap = find_training_overlap(dataset, training)
                    provenance = {"training": training, "training_overlap": overlap}
                record = directory.write_results(dataset, tasks, options, provenance)
                report_caveats(tasks)
        return record


def _require_inputs_outside(masks_directory: Path, dataset: Dataset) -> None:
    """Raises InputError if the results would replace the data set's frames or ground truth."""
    masks_directory = masks_directory.resolve()
    for sequence in dataset:
        masks = next(iter((sequence.object_masks or {}).values()), sequence.masks)
        for source in (*sequence.frames[:1], *list(masks.values())[:1]):
            if isinstance(source, Path) and source.resolve().is_relative_to(masks_directory):
                raise InputError(
                    f"{masks_directory} holds the input file {source}; choose another --output"
                )


def _acquire_directory(
    path: Path, identity: Record, overwrite: bool, exit_stack: contextlib.ExitStack
) -> EvaluationDirectory:
    """Locks `path` until `exit_stack` closes, and starts `run.json` if there are no results."""
    with distributed.synchronize_hosts("acquired"):
        if distributed.is_primary_host():
            exit_stack.enter_context(lock_output_directory(path))
            if not inspect_output_directory(path, identity, overwrite).has_results:
                records.write_record(path / records.RUN, identity)
    with distributed.synchronize_hosts("shared"):
        existing = inspect_output_directory(path, identity, overwrite)
        if not existing.is_same and not existing.has_results:
            raise InputError(f"--output {path} must be on a file system that all hosts share")
    return EvaluationDirectory(path, identity, existing, overwrite)


def _track_host_shard(
    directory: EvaluationDirectory, tasks: list[Task], weights: Weights, options: EvaluationOptions
) -> None:
    # Sorted by length, so that the hosts get similar numbers of frames.
    sorted_tasks = sorted(tasks, key=lambda task: -len(task.sequence))
    shard = sorted_tasks[jax.process_index() :: jax.process_count()]
    pending = [task for task in shard if not directory.resume_sequence(task)]
    if finished_count := len(shard) - len(pending):
        print(f"resumed: {finished_count} of {len(shard)} sequences are finished")
        if not pending and directory.existing.is_same and directory.existing.is_finished:
            print("Already done: the masks are kept, and only scored or zipped again")
    track_tasks(weights, pending, options, directory.track_sequence)
