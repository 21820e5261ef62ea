"""A training run, from its settings to its exported weights."""

import collections
import contextlib
import dataclasses
import math
import signal
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import grain
import jax
import numpy as np

from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.sampling.batches import Batch, Mixture, iterate_batches
from data_pipelines.sampling.file_check import check_files
from data_pipelines.sampling.patches import sample_patches
from vos_jax.runtime import distributed
from vos_jax.settings import check_setting
from vos_jax.training import head, parallel
from vos_jax.training.callables import import_function
from vos_jax.training.checkpoints import Checkpoints
from vos_jax.training.config import TrainConfig
from vos_jax.training.monitor import Monitor
from vos_jax.training.run_spec import RunSpec, resolve_run_spec
from vos_jax.training.signals import StopRequest, catch_stop_signals
from vos_jax.training.start import load_initial_weights
from vos_jax.training.step import StepOutput, Trainer, TrainState
from vos_jax.training.validation import Validator, split_mixture
from vos_jax.training.workdir import Workdir
from vos_jax.weights.checkpoint_reader import read_checkpoint_state, read_checkpoint_variables
from vos_jax.weights.storage import Weights, check_shapes, get_expected_shapes, save_weights
from vos_jax.weights.workdir_format import BEST_WEIGHTS, WEIGHTS


def run_training(settings: Mapping[str, Any], directory: str) -> int:
    """Starts or resumes a run. Every host makes the same call.

    Args:
      settings: a training config's settings, nested or by dotted name.
      directory: the work directory: a local path or a `gs://` URL.

    Returns:
      The exit status: 0 if the run is complete, or 128 plus the signal that stopped it.
    """
    # Invalid settings, data or initial weights are reported before the directory is created.
    with distributed.synchronize_hosts("open inputs"):
        spec = resolve_run_spec(settings, directory)
        config, is_new_run = spec.config, spec.stored_settings is None
        _check_batch_size(config)
        callback = import_function("callback", config.callback) if config.callback else None
        mixture = all_data = Mixture.open(spec.sources)
        validation = config.validation.open("validation") if config.validation.dataset else None
        validator = Validator.from_dataset(validation) if validation else None
        if config.validation.hold_out and not validation:
            mixture, validator = split_mixture(all_data, config.validation.hold_out)
        record = spec.make_record(all_data.count_annotated_frames())
        if is_new_run:
            variables = load_initial_weights(config, spec.model).variables
            trainer, state = Trainer.create(config, spec.model, variables)
            del variables

    with contextlib.ExitStack() as stack:
        workdir = stack.enter_context(contextlib.closing(Workdir(directory)))
        checkpoints = Checkpoints(workdir.path, config.keep_checkpoints, config.export_margin)
        stack.callback(checkpoints.close)
        start_step = checkpoints.latest_step or 0
        with distributed.synchronize_hosts("read work directory"):
            if is_new_run != (checkpoints.latest_step is None):
                raise InputError(f"{workdir.path} changed while this run started; run it again")
            if is_new_run:
                workdir.check_unused()
                if config.check_files:
                    check_files(all_data.datasets, validation)
                notes = [mixture.describe_sources()]
                if config.validation.hold_out and not validator:
                    notes.append("not validating: no sequence has a second mask to hold out")
            else:
                with prefix_errors(f"cannot resume the run in {workdir.path}"):
                    changes = spec.check_resumable(record, has_scores=bool(checkpoints.scores))
                notes = [*changes, f"resumed at step {start_step}"]
                trainer, state = _restore_trainer(spec, checkpoints, start_step)

        with distributed.synchronize_hosts("open outputs"):
            monitor = Monitor(workdir, config, start_step, distributed.is_primary_host(), callback)
            stack.callback(monitor.close)
            if distributed.is_primary_host():
                workdir.write_record(record)
            monitor.write_note("\n".join(notes))
            batches: Iterator[Batch] = iter(())
            if start_step < config.steps:
                iterator = _open_batches(
                    config, mixture, trainer.get_weights(state), workdir, start_step
                )
                batches = stack.enter_context(contextlib.closing(iterator))

        stop_request = stack.enter_context(catch_stop_signals())
        loop = _TrainLoop(config, trainer, validator, workdir, checkpoints, monitor, stop_request)
        loop.finish_pending_work(start_step, state)
        if start_step < config.steps and not loop.is_validation_pending(start_step):
            state = parallel.replicate_to_devices(state)  # rebinding frees the unreplicated copy
            loop.run_steps(start_step, state, batches)

        if checkpoints.latest_step == config.steps and not loop.is_validation_pending(config.steps):
            monitor.write_note(f"finished at step {config.steps}: {workdir.path / WEIGHTS}")
            if loop.exports_best:
                best_step = checkpoints.best_step
                monitor.write_note(
                    f"it holds the weights of step {best_step}, which validate best"
                    if best_step
                    else "it holds the initial weights: no checkpoint raises their validation J&F "
                    f"by export_margin={config.export_margin} points"
                )
            return 0
        step = checkpoints.latest_step or 0
        monitor.write_note(f"stopped at step {step}; the same command resumes")
        return 128 + (stop_request.signal_number or signal.SIGTERM)


def _check_batch_size(config: TrainConfig) -> None:
    multiple = jax.device_count() * config.accumulate
    expected = f"a multiple of {multiple} ({jax.device_count()} devices x accumulate)"
    check_setting(config.batch % multiple == 0, "batch", config.batch, expected)


def _restore_trainer(
    spec: RunSpec, checkpoints: Checkpoints, step: int
) -> tuple[Trainer, TrainState]:
    directory = checkpoints.get_directory(step)
    weights = Weights(spec.model, read_checkpoint_variables(directory))
    with prefix_errors(f"{directory} does not match the network"):
        check_shapes(weights.tensors(), get_expected_shapes(spec.model.network))
    trainer, target = Trainer.create(spec.config, spec.model, weights.variables)
    return trainer, read_checkpoint_state(directory, jax.device_get(target))


def _open_batches(
    config: TrainConfig, mixture: Mixture, weights: Weights, workdir: Workdir, start_step: int
) -> grain.DatasetIterator[Batch]:
    """Returns an iterator over this host's batches after `start_step`."""
    clips = mixture.create_clip_stream(config.clip, config.seed)
    shard = jax.process_index(), jax.process_count()
    if not config.head.clips:
        return iterate_batches(clips, config.batch, start_step, *shard, config.workers)
    cache_directory = Path(config.head.cache or workdir.local_directory / "cache").expanduser()
    examples = head.track_clips(config, weights, clips, cache_directory)
    patches = sample_patches(examples, config.head.patch, config.seed)
    # No worker processes: each would need a copy of the examples.
    return iterate_batches(patches, config.batch, start_step, *shard)


class _PendingStep(NamedTuple):
    """A step that has been dispatched, and may still be running on the devices."""

    step: int
    batch: Batch
    input_wait_seconds: float
    output: StepOutput
    predicted_labels: jax.Array


@dataclasses.dataclass
class _TrainLoop:
    config: TrainConfig
    trainer: Trainer
    validator: Validator | None
    workdir: Workdir
    checkpoints: Checkpoints
    monitor: Monitor
    stop_request: StopRequest
    deferred_error: Exception | None = None
    # With export=best, the initial state and its score. They are saved with the first checkpoint,
    # so that a run that fails before it can start again with other settings.
    initial_candidate: tuple[TrainState, float] | None = None

    @property
    def exports_best(self) -> bool:
        return self.config.export == "best" and self.validator is not None

    def finish_pending_work(self, step: int, state: TrainState) -> None:
        """Exports and validates checkpoint `step`, in case the run ended right after saving it."""
        if step in self.checkpoints.steps:
            self._export_weights(step, state)
        if self.is_validation_pending(step) or not step:
            self._run_validation(step, state)

    def is_validation_pending(self, step: int) -> bool:
        """Returns whether checkpoint `step` is due for validation and has no score.

        Training must not continue until it has one, or retention could delete the best checkpoint.
        """
        is_due = self._is_validation_step(step) if step else self.exports_best
        return is_due and step not in self.checkpoints.scores and not self.initial_candidate

    def run_steps(self, start_step: int, state: TrainState, batches: Iterator[Batch]) -> None:
        """Trains a replicated `state` to the last step, or until any host requests a stop."""
        config, should_stop = self.config, False
        train_step = self.trainer.make_parallel_step()
        pending_steps: collections.deque[_PendingStep] = collections.deque()
        self.monitor.restart_clock()
        wait_start = time.perf_counter()
        with distributed.synchronize_hosts("read first batch"):
            batch = next(batches)
        for step in range(start_step + 1, config.steps + 1):
            if step > start_step + 1 and not self.deferred_error:
                wait_start = time.perf_counter()
                with self._defer_errors():
                    batch = next(batches)
            input_wait_seconds = time.perf_counter() - wait_start
            requests_stop = self.stop_request.is_set() or self.deferred_error is not None
            state, output, labels = train_step(state, batch.clips, requests_stop)
            pending_steps.append(_PendingStep(step, batch, input_wait_seconds, output, labels))

            should_validate = self._is_validation_step(step)
            is_checkpoint_step = step == config.steps or step % config.checkpoint_every == 0
            should_save = should_validate or is_checkpoint_step
            # The devices stay one step ahead of the host, except before a checkpoint.
            while len(pending_steps) > (0 if should_save or should_stop else 1):
                should_stop |= self._check_and_log_step(pending_steps.popleft())
            if should_save or should_stop:
                self._save_checkpoint(step, state, should_validate and not should_stop)
            if should_stop or self.is_validation_pending(step):
                return

    @contextlib.contextmanager
    def _defer_errors(self) -> Iterator[None]:
        """Holds this host's error until the next save, where every host raises it.

        Raising at once would leave the other hosts blocked in the step's collective. This host
        requests a stop and repeats its last batch instead. Those steps are never saved.
        """
        try:
            yield
        except Exception as error:
            self.deferred_error = error

    def _check_and_log_step(self, pending_step: _PendingStep) -> bool:
        """Waits for a step, checks and logs its metrics, and returns whether to stop."""
        step, batch = pending_step.step, pending_step.batch
        output = parallel.copy_to_host(pending_step.output)
        metrics = {name: float(value) for name, value in output.metrics.items()}
        for name in ("loss", "gradient_norm", "weight_norm"):
            if not math.isfinite(metrics[name]):  # on every host, since these are global means
                saved_step, samples = self.checkpoints.latest_step, ", ".join(batch.names)
                raise InputError(
                    f"non-finite {name} ({metrics[name]}) at step {step}, on {samples}"
                    + (f"; the checkpoint of step {saved_step} is kept" if saved_step else "")
                )
        if not self.deferred_error:
            with self._defer_errors():
                self.monitor.record_step(step, metrics, pending_step.input_wait_seconds)
                if step == 1 or step % self.config.picture_every == 0:
                    labels = np.asarray(parallel.copy_to_host(pending_step.predicted_labels))
                    self.monitor.write_images(step, batch, labels)
        return bool(output.should_stop)

    def _save_checkpoint(self, step: int, state: TrainState, should_validate: bool) -> None:
        with distributed.synchronize_hosts("check for errors"):
            if self.deferred_error:
                raise self.deferred_error
            self.workdir.verify_lock()
            state = parallel.copy_to_host(state)
        if self.initial_candidate:
            (initial_state, score), self.initial_candidate = self.initial_candidate, None
            self.checkpoints.save_state(0, initial_state)
            self.checkpoints.set_score(0, score)
            self._export_weights(0, initial_state)
        self.checkpoints.save_state(step, state)
        self._export_weights(step, state)
        if should_validate:
            self._run_validation(step, state)
        self.monitor.restart_clock()

    def _is_validation_step(self, step: int) -> bool:
        is_due = step == self.config.steps or step % self.config.validation.every == 0
        return is_due and self.validator is not None

    def _run_validation(self, step: int, state: TrainState) -> None:
        if self.validator is None:
            return
        weights = self.trainer.get_weights(state)
        if not (scores := self.validator.compute_scores(weights, self.stop_request.is_set)):
            return
        with distributed.synchronize_hosts("log scores"):
            self.workdir.verify_lock()
            self.monitor.write_scores(step, scores)
        if step in self.checkpoints.steps:
            self.checkpoints.set_score(step, scores["J&F"])
            self._export_weights(step, state)
        elif self.exports_best:
            self.initial_candidate = jax.device_get(state), scores["J&F"]

    def _export_weights(self, step: int, state: TrainState) -> None:
        with distributed.synchronize_hosts("export weights"):
            if distributed.is_primary_host():
                weights = self.trainer.get_weights(state)
                is_best = step == self.checkpoints.best_step
                if is_best or not self.exports_best:
                    save_weights(weights, self.workdir.local_directory / WEIGHTS)
                if is_best:
                    save_weights(weights, self.workdir.local_directory / BEST_WEIGHTS)
                self.workdir.upload_files()
