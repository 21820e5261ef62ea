"""Saves training checkpoints with Orbax, and retains the latest ones and the best one."""

import json
from collections.abc import Mapping, Sequence

import orbax.checkpoint as ocp
from etils import epath

from data_pipelines.errors import InputError
from data_pipelines.storage.atomic import write_file_atomically
from vos_jax.runtime import distributed
from vos_jax.training.step import TrainState
from vos_jax.weights.checkpoint_reader import (
    METADATA_FILE,
    compute_checksum,
    read_checkpoint_metadata,
)
from vos_jax.weights.workdir_format import CHECKPOINTS, SCORES

_VERSION_1_UNSCORED = -1.0


def list_checkpoint_steps(workdir: epath.Path) -> list[int]:
    """Returns the steps of the complete checkpoints in `workdir`, in ascending order."""
    directory = workdir / CHECKPOINTS
    return sorted(ocp.utils.checkpoint_steps(directory)) if directory.is_dir() else []


class Checkpoints:
    """NumPy states under `WORKDIR/checkpoints/STEP`, which restore on any number of devices.

    Only the primary host lists, writes and deletes. The others take the steps and scores from it
    once, and then update them in memory, so that no stale listing can make the hosts diverge.
    Every host must make the same calls, outside `synchronize_hosts`.

    Attributes:
      steps: the steps that have a checkpoint, in ascending order.
      scores: the validation score of each of those that has one.
    """

    def __init__(self, workdir: epath.Path, keep_count: int, min_gain: float = 0.0) -> None:
        """Opens the checkpoints of a locked `workdir`, and deletes any incomplete one.

        Args:
          workdir: the work directory.
          keep_count: the number of latest checkpoints to retain.
          min_gain: a later step is better than step 0 only if it scores at least this much higher.
        """
        self._workdir, self._keep_count, self._min_gain = workdir, keep_count, min_gain
        self._manager: ocp.CheckpointManager | None = None
        self.steps: list[int] = []
        self.scores: dict[int, float] = {}
        with distributed.synchronize_hosts("open checkpoints"):
            if distributed.is_primary_host():
                self.steps = list_checkpoint_steps(workdir)
                self._load_scores()
                self._manager = _create_manager(workdir / CHECKPOINTS)
        self.steps, pairs = distributed.gather_from_hosts([self.steps, [*self.scores.items()]])[0]
        self.scores = dict(pairs)

    @property
    def latest_step(self) -> int | None:
        return self.steps[-1] if self.steps else None

    @property
    def best_step(self) -> int | None:
        """The step with the highest score, and the latest of equal ones. See also `min_gain`."""
        scores = {step: x if step else x + self._min_gain for step, x in self.scores.items()}
        return max(scores, key=lambda step: (scores[step], step), default=None)

    def get_directory(self, step: int) -> epath.Path:
        """Returns the directory of checkpoint `step`."""
        return self._workdir / CHECKPOINTS / str(step)

    def save_state(self, step: int, state: TrainState) -> None:
        """Saves a host-local `state` atomically, then deletes the checkpoints that have expired."""
        with distributed.synchronize_hosts("save checkpoint"):
            if self._manager:
                checksums = {
                    "crc32": compute_checksum(state),
                    "variables_crc32": compute_checksum([state.trained, state.fixed]),
                }
                arguments = ocp.args.StandardSave(state)
                try:
                    self._manager.save(step, args=arguments, metrics=checksums, force=True)
                except ValueError as error:  # TensorStore's type for a full disk
                    raise InputError(f"cannot write {self.get_directory(step)}: {error}") from error
            self.steps.append(step)
            self._delete_expired_steps()

    def set_score(self, step: int, score: float) -> None:
        """Stores the validation `score` of checkpoint `step`, then deletes a superseded best."""
        with distributed.synchronize_hosts("score checkpoint"):
            self.scores[step] = score
            if self._manager:
                _write_scores(self._workdir / SCORES, self.scores)
            self._delete_expired_steps()

    def close(self) -> None:
        if self._manager:
            self._manager.close()

    def _delete_expired_steps(self) -> None:
        for step in sorted(set(self.steps[: -self._keep_count]) - {self.best_step}):
            if self._manager:
                self._manager.delete(step)
            self.steps.remove(step)
            self.scores.pop(step, None)

    def _load_scores(self) -> None:
        stored_scores = _read_scores(self._workdir / SCORES)
        scores = _read_version_1_scores([self.get_directory(step) for step in self.steps])
        scores |= stored_scores
        self.scores = {step: scores[step] for step in self.steps if step in scores}
        # A step that the user deleted is trained again, and must not inherit its old score.
        if self.scores != stored_scores:
            _write_scores(self._workdir / SCORES, self.scores)


def _create_manager(directory: epath.Path) -> ocp.CheckpointManager:
    directory.mkdir(parents=True, exist_ok=True)
    options = ocp.CheckpointManagerOptions(  # by default, Orbax deletes no complete step
        best_fn=lambda _: 0,  # Orbax stores `metrics`, here the checksums, only if this is set
        create=False,
        cleanup_tmp_directories=True,
        enable_async_checkpointing=False,  # weights are exported only after their step is saved
        multiprocessing_options=ocp.options.MultiprocessingOptions(active_processes={0}),
    )
    return ocp.CheckpointManager(directory, options=options)


def _write_scores(path: epath.Path, scores: Mapping[int, float]) -> None:
    record = {"scores": scores, "crc32": compute_checksum(sorted(scores.items()))}
    write_file_atomically(path, json.dumps(record, indent=1).encode())


def _read_scores(path: epath.Path) -> dict[int, float]:
    """Returns the scores by step. They have a checksum: a wrong one could delete the best step."""
    if not path.exists():
        return {}
    try:
        record = json.loads(path.read_bytes())
        scores = {int(step): float(score) for step, score in record["scores"].items()}
        if compute_checksum(sorted(scores.items())) != record["crc32"]:
            raise ValueError("the scores do not match their checksum")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path} is damaged ({error}). To resume without the earlier scores, copy "
            "best.safetensors elsewhere and delete this file"
        ) from error
    return scores


def _read_version_1_scores(directories: Sequence[epath.Path]) -> dict[int, float]:
    """Returns the scores that version 1 stored inside the checkpoints, by step."""
    scores = {}
    for directory in directories:
        metadata = read_checkpoint_metadata(directory)
        if "variables_crc32" in metadata:
            continue
        score = metadata.get("score")
        expected_checksums = (None, compute_checksum(score))  # the earliest files have none
        if not isinstance(score, float) or metadata.get("score_crc32") not in expected_checksums:
            raise InputError(f"{directory} has a damaged {METADATA_FILE}; delete that step")
        if score != _VERSION_1_UNSCORED:
            scores[int(directory.name)] = score
    return scores
