"""A run's progress bar, `metrics.jsonl`, TensorBoard events and profiler trace."""

import json
import os
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import jax
import numpy as np
from tensorboardX import SummaryWriter
from tqdm import tqdm

from data_pipelines.sampling.batches import Batch
from data_pipelines.sampling.contact_sheet import draw_contact_sheet
from data_pipelines.storage.atomic import write_file_atomically
from vos_jax.training.config import TrainConfig
from vos_jax.training.workdir import Workdir
from vos_jax.weights.workdir_format import METRICS

_PROFILER_WARMUP_STEPS = 2  # keeps compilation out of the trace


class Monitor:
    """Records the steps of a run."""

    def __init__(
        self,
        workdir: Workdir,
        config: TrainConfig,
        start_step: int,
        is_enabled: bool,
        callback: Callable[[dict[str, float]], object] | None = None,
    ) -> None:
        """Opens the logs, and discards their entries after `start_step`.

        Args:
          workdir: where the logs are written.
          config: the run's length and logging intervals.
          start_step: the step of the restored checkpoint, or 0.
          is_enabled: False on all hosts but the primary, which then write nothing.
          callback: called with each row of the metrics file.
        """
        self._callback = callback if is_enabled else None
        self._workdir, self._config, self._is_enabled = workdir, config, is_enabled
        metrics_path = workdir.local_directory / METRICS if is_enabled else Path(os.devnull)
        if is_enabled:
            _truncate_metrics(metrics_path, start_step)
        self._metrics_file = metrics_path.open("a", buffering=1)
        self._summary_writer = SummaryWriter(
            str(workdir.local_directory / "tensorboard"),
            purge_step=start_step + 1 if start_step else 0,
            flush_secs=10,
            write_to_disk=is_enabled,
        )
        self._progress_bar = tqdm(
            total=config.steps * config.batch,
            initial=start_step * config.batch,
            unit="clip",
            disable=None if is_enabled else True,
            dynamic_ncols=True,
        )
        first_step = start_step + _PROFILER_WARMUP_STEPS
        self._profiled_steps = range(first_step, first_step + is_enabled * config.profile_steps)
        self._is_profiling = False
        self._interval_metrics: list[Mapping[str, float]] = []
        self._elapsed_seconds = self._input_wait_seconds = 0.0
        self.restart_clock()

    def restart_clock(self) -> None:
        """Excludes the time since the last step from the throughput, as after a validation."""
        self._clock_start = time.perf_counter()

    def record_step(
        self, step: int, metrics: Mapping[str, float], input_wait_seconds: float
    ) -> None:
        """Records a finished step.

        Args:
          step: the step, counted from 1.
          metrics: its scalars by name, including "loss".
          input_wait_seconds: how long the host waited for its batch.
        """
        self._interval_metrics.append(metrics)
        self._elapsed_seconds += time.perf_counter() - self._clock_start
        self._input_wait_seconds += input_wait_seconds
        self._set_profiling(step in self._profiled_steps)
        self.restart_clock()
        self._progress_bar.set_postfix(loss=f"{metrics['loss']:.3f}", refresh=False)
        self._progress_bar.update(self._config.batch)
        if step % self._config.log_every == 0 or step == self._config.steps:
            self._write_interval_means(step)

    def write_scores(self, step: int, scores: Mapping[str, float]) -> None:
        """Logs and prints the validation `scores` of `step`."""
        self._write_scalars(step, {f"validation/{name}": value for name, value in scores.items()})
        self.write_note(f"step {step}: " + ", ".join(f"{k} {v:.1f}" for k, v in scores.items()))

    def write_images(self, step: int, batch: Batch, predicted_labels: np.ndarray) -> None:
        """Logs the first clip of a batch, with its ground truth above the prediction.

        Args:
          step: the step that trained on `batch`.
          batch: this host's clips.
          predicted_labels: uint8 [frame, y, x], for the last frames of the first clip.
        """
        frames, ground_truth = batch.clips.frames[0], batch.clips.labels[0]
        prediction = np.concatenate([ground_truth[: -len(predicted_labels)], predicted_labels])
        labels, captions = np.stack([ground_truth, prediction]), [batch.names[0], "predicted"]
        sheet = draw_contact_sheet(np.stack([frames] * 2), labels, captions)
        self._summary_writer.add_image("masks", sheet, step, dataformats="HWC")

    def write_note(self, text: str) -> None:
        """Prints `text` above the progress bar."""
        if self._is_enabled:
            with self._progress_bar.external_write_mode():
                print(text, flush=True)

    def close(self) -> None:
        self._set_profiling(False)
        self._progress_bar.close()
        self._summary_writer.close()
        self._metrics_file.close()
        if self._is_enabled:
            self._workdir.upload_files()

    def _set_profiling(self, should_profile: bool) -> None:
        if should_profile and not self._is_profiling:
            jax.profiler.start_trace(self._workdir.local_directory / "tensorboard")
        elif self._is_profiling and not should_profile:
            jax.profiler.stop_trace()
        self._is_profiling = should_profile

    def _write_interval_means(self, step: int) -> None:
        rows, config = self._interval_metrics, self._config
        means = {name: sum(row[name] for row in rows) / len(rows) for name in rows[0]}
        throughput = len(rows) * config.batch / self._elapsed_seconds
        input_wait = min(self._input_wait_seconds / self._elapsed_seconds, 1.0)
        self._write_scalars(
            step, means | {"clips_per_second": throughput, "input_wait": input_wait}
        )
        self._interval_metrics, self._elapsed_seconds, self._input_wait_seconds = [], 0.0, 0.0
        if self._progress_bar.disable:  # stderr is not a terminal, as under a scheduler
            remaining_time = tqdm.format_interval((config.steps - step) * config.batch / throughput)
            self.write_note(
                f"step {step} of {config.steps}: loss {means['loss']:.3f}, "
                f"{throughput:.2f} clips/s, {remaining_time} left"
            )

    def _write_scalars(self, step: int, scalars: Mapping[str, float]) -> None:
        row = {"step": step, "clips": step * self._config.batch, **scalars}
        self._metrics_file.write(json.dumps(row) + "\n")
        for name, value in scalars.items():
            self._summary_writer.add_scalar(name, value, step)
        if self._callback:
            self._callback(row)


def _truncate_metrics(path: Path, step: int) -> None:
    """Deletes the rows after `step`, and any that an interrupted run left incomplete."""
    rows = path.read_bytes().splitlines(keepends=True) if step and path.exists() else []
    write_file_atomically(path, b"".join(r for r in rows if _is_valid_row_through_step(r, step)))


def _is_valid_row_through_step(row: bytes, step: int) -> bool:
    try:
        return row.endswith(b"\n") and json.loads(row)["step"] <= step
    except (ValueError, KeyError, TypeError):  # a power failure can leave zero bytes in a file
        return False
