"""The output directory of `evaluate`: masks, a log for each sequence, and scores or a zip.

A sequence is finished when `tracking/<sequence>.json` exists, which is written after its masks.
That log holds a fingerprint of everything that the masks depend on.

Masks that would replace earlier results are written to `.staging/`, which has the same layout.
They are moved into the output directory only after every sequence is tracked and scored.
"""

import contextlib
import dataclasses
import hashlib
import shutil
import zipfile
from pathlib import Path

import numpy as np

from data_pipelines.datasets import Dataset
from data_pipelines.errors import InputError
from data_pipelines.masks import encode_mask
from data_pipelines.storage.atomic import (
    remove_partial_files,
    stage_atomic_write,
    write_file_atomically,
)
from vos_jax.evaluation import machine, records, reports
from vos_jax.evaluation.config import EvaluationOptions
from vos_jax.evaluation.existing_run import REPLACED_SPLITS, ExistingRun
from vos_jax.evaluation.protocol import Task
from vos_jax.evaluation.records import Record
from vos_jax.evaluation.results import get_mask_path, list_mask_paths
from vos_jax.evaluation.scoring import score_sequences
from vos_jax.evaluation.tracking import (
    FrameResult,
    SequenceJob,
    compute_input_digests,
    get_object_masks,
)
from vos_jax.runtime.fingerprint import compute_fingerprint

_STAGING = ".staging"


@dataclasses.dataclass(frozen=True)
class EvaluationDirectory:
    """The output directory of one choice of data, weights and settings.

    Attributes:
      path: the value of `--output`.
      identity: the keys of `run.json` that are known before tracking.
      existing: what the directory held before this run.
      overwrite: whether a finished run is tracked again, even if it is the same run.
    """

    path: Path
    identity: Record
    existing: ExistingRun
    overwrite: bool = False

    def resume_sequence(self, task: Task) -> bool:
        """Returns whether `task` needs no tracking. Removes a staged log that is out of date."""
        is_reusable = self.existing.is_same and not (self.overwrite and self.existing.is_finished)
        roots = [self._staging_root, self.path] if is_reusable else [self._staging_root]
        stored = {root: self._read_stored_fingerprint(root, task) for root in roots}
        fingerprint = None
        if any(stored.values()):
            fingerprint = self._compute_fingerprint(task, compute_input_digests(task))
        if not fingerprint or stored[self._staging_root] != fingerprint:
            _get_log_path(self._staging_root, task).unlink(missing_ok=True)
        return fingerprint is not None and fingerprint in stored.values()

    def track_sequence(self, job: SequenceJob) -> None:
        """Tracks a sequence from its first frame, and writes its masks and then its log."""
        task, sequence = job.task, job.task.sequence
        is_replacement = self.existing.has_results and (
            self.existing.is_finished
            or not self.existing.is_same
            or _get_log_path(self.path, task).exists()
        )
        root = self._staging_root if is_replacement else self.path
        masks_directory, result_indices = root / records.MASKS, set(sequence.result_frames)
        masks_sha256 = hashlib.sha256()
        bank_statistics: dict[str, list[int]] = {}

        def write_mask(ids: np.ndarray, index: int, object_id: int | None = None) -> None:
            path = get_mask_path(masks_directory, task, index, object_id)
            write_file_atomically(path, encode_mask(ids, task.palette))
            masks_sha256.update(compute_fingerprint(ids).encode())

        def write_result(index: int, result: FrameResult) -> None:
            if index in result_indices and task.has_overlaps:
                masks = get_object_masks(task, result, [target.id for target in task.targets])
                for object_id, mask in masks.items():
                    write_mask(mask.astype(np.uint8), index, object_id)
            elif index in result_indices:
                write_mask(result.labels, index)
            for name, value in result.bank.items():
                bank_statistics.setdefault(name, []).append(value)

        input_digests: list[str] = []
        seconds = job.track_frames(write_result, input_digests)
        for directory in {path.parent for path in list_mask_paths(masks_directory, task)}:
            remove_partial_files(directory, "*.png")
        log = {
            "inputs_sha256": self._compute_fingerprint(task, input_digests),
            "masks_sha256": masks_sha256.hexdigest(),
            "seconds": seconds.tracking,
            "compile_seconds": seconds.compilation,
            **machine.measure_device_usage(job.worker.device),
            "frames": sequence.frame_names,
            "object_directories": [target.name for target in task.targets if task.has_overlaps],
            "bank": bank_statistics,
        }
        records.write_record(_get_log_path(root, task), log)

    def write_results(
        self, dataset: Dataset, tasks: list[Task], options: EvaluationOptions, provenance: Record
    ) -> Record:
        """Scores or zips the finished sequences, replaces any earlier run, and writes `run.json`.

        Args:
          dataset: the selected sequences.
          tasks: the tasks of all hosts.
          options: its `temporal` and `metrics` select further scores.
          provenance: the keys of `run.json` that describe the training of the weights.

        Returns:
          The content of `run.json`.
        """
        staged = [task for task in tasks if _get_log_path(self._staging_root, task).is_file()]
        masks_directories = {task.sequence.name: self.path / records.MASKS for task in tasks}
        masks_directories |= {t.sequence.name: self._staging_root / records.MASKS for t in staged}
        has_ground_truth = any(task.scored for task in tasks)
        objects = score_sequences(tasks, masks_directories, options.temporal, options.metrics)

        if staged:  # without "scores", so that an interruption leaves an unfinished run
            unfinished_record = self.identity | {REPLACED_SPLITS: self.existing.splits}
            records.write_record(self.path / records.RUN, unfinished_record)
        for task in staged:
            self._commit_sequence(task)
        logs = [records.read_record(_get_log_path(self.path, task)) for task in tasks]
        record = self.identity | provenance | machine.summarize_logs(logs)
        record["masks_sha256"] = {
            task.sequence.name: log["masks_sha256"] for task, log in zip(tasks, logs, strict=True)
        }
        if has_ground_truth:
            record |= reports.write_scores(self.path, dataset.split, objects)
            (self.path / records.SUBMISSION).unlink(missing_ok=True)
        else:
            self._write_submission(tasks, dataset.rules.zip_folder)
        score_files = reports.list_score_files(self.path, dataset.split) if has_ground_truth else []
        self.existing.remove_stale_files(self.path, score_files)
        if self.overwrite or REPLACED_SPLITS in self.existing.record:
            self._remove_stale_sequences()
        if self._staging_root.exists():
            shutil.rmtree(self._staging_root)
        records.write_record(self.path / records.RUN, record)  # last: it marks the run as finished
        return record

    @property
    def _staging_root(self) -> Path:
        return self.path / _STAGING

    def _read_stored_fingerprint(self, root: Path, task: Task) -> str | None:
        """Returns the fingerprint in the sequence's log under `root`, if all its masks exist."""
        paths = list_mask_paths(root / records.MASKS, task)
        if not all(path.is_file() for path in (_get_log_path(root, task), *paths)):
            return None
        try:
            return records.read_record(_get_log_path(root, task)).get("inputs_sha256")
        except InputError:  # a damaged log; tracking the sequence again replaces it
            return None

    def _compute_fingerprint(self, task: Task, input_digests: list[str]) -> str:
        model = {key: self.identity[key] for key in ("config", "weights_sha256", "code_sha256")}
        return compute_fingerprint(model, task.sequence.frame_names, input_digests)

    def _commit_sequence(self, task: Task) -> None:
        """Moves each staged mask over the earlier one. The log moves last."""
        log_path = _get_log_path(self.path, task)
        paths = list_mask_paths(self.path / records.MASKS, task)
        # Before the log, which is their only record.
        self._remove_masks((self._list_logged_masks(log_path) or set()) - set(paths))
        log_path.unlink(missing_ok=True)
        for directory in {path.parent for path in (*paths, log_path)}:
            directory.mkdir(parents=True, exist_ok=True)
        for path in paths:
            shutil.move(self._staging_root / path.relative_to(self.path), path)
        shutil.move(_get_log_path(self._staging_root, task), log_path)

    def _remove_stale_sequences(self) -> None:
        """Removes the masks and logs of the sequences that only a replaced run had."""
        names = set(self.identity["sequences"])
        for log_path in (self.path / records.TRACKING).glob("*.json"):
            if (
                log_path.stem not in names
                and (paths := self._list_logged_masks(log_path)) is not None
            ):
                self._remove_masks(paths)
                with contextlib.suppress(OSError):  # it holds a user's files
                    (self.path / records.MASKS / log_path.stem).rmdir()
                log_path.unlink()

    def _remove_masks(self, paths: set[Path]) -> None:
        """Removes the files `paths`, and those of their directories that become empty."""
        for path in paths:
            path.unlink()
        for directory in {path.parent for path in paths}:
            with contextlib.suppress(OSError):
                directory.rmdir()

    def _list_logged_masks(self, log_path: Path) -> set[Path] | None:
        """Returns the existing masks of the frames in a log, or None if it is unreadable."""
        try:
            log = records.read_record(log_path)
            frame_names, object_names = set(log["frames"]), set(log.get("object_directories", ()))
        except (InputError, OSError, KeyError, TypeError):  # missing, damaged, or not a log
            return None
        # Names from a file select among existing entries, and never form a path.
        directory = self.path / records.MASKS / log_path.stem
        paths = directory.glob("*.png")
        if object_names:
            paths = (x for x in directory.glob("*/*.png") if x.parent.name in object_names)
        return {path for path in paths if path.stem in frame_names}

    def _write_submission(self, tasks: list[Task], archive_directory: str) -> None:
        with (
            stage_atomic_write(self.path / records.SUBMISSION) as file,
            zipfile.ZipFile(file, "w") as archive,
        ):
            for task in tasks:
                for path in list_mask_paths(Path(), task):
                    archive.write(self.path / records.MASKS / path, archive_directory / path)


def _get_log_path(root: Path, task: Task) -> Path:
    return records.get_tracking_log_path(root, task.sequence.name)
