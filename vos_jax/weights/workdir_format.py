"""The format of a training work directory, for its writer and its readers. Imports no JAX."""

import json
from pathlib import Path
from typing import Any

from etils import epath

from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.storage.versioning import Record, StoredFormat
from vos_jax.settings import split_settings

RECORD, METRICS, SCORES, CHECKPOINTS = "config.json", "metrics.jsonl", "scores.json", "checkpoints"
WEIGHTS, BEST_WEIGHTS = "weights.safetensors", "best.safetensors"

# Settings that may change on a resume, because they affect the trained weights only by rounding.
# So may a network's `tracking_settings`.
FREE_TO_CHANGE = (
    *("accumulate", "network.remat", "network.precision"),
    *("workers", "check_files", "validation.every", "head.cache", "callback"),
    *("log_every", "picture_every", "checkpoint_every", "keep_checkpoints", "profile_steps"),
)


def _add_initial_model(record: Record) -> Record:
    """Version 2 records the initial weights' settings. The run's are the closest in version 1."""
    return record | {"initial_model": split_settings(record["settings"], "network", "bank")[0]}


def _add_decay_vectors(record: Record) -> Record:
    """Before version 3, weight decay applied to every trained tensor."""
    return record | {"settings": {"optimizer.decay_vectors": True} | record["settings"]}


# The version in `RECORD` covers the whole directory: checkpoints, scores and metrics too.
WORKDIR_FORMAT = StoredFormat("training work directory", (_add_initial_model, _add_decay_vectors))


def list_checkpoints(workdir: Path) -> list[Path]:
    """Returns the directories of a local work directory's complete checkpoints, by step."""
    checkpoints = (path for path in workdir.glob(f"{CHECKPOINTS}/*/") if is_checkpoint(path))
    return sorted(checkpoints, key=lambda path: int(path.name))


def is_checkpoint(path: Path) -> bool:
    """Returns whether `path` is a directory `WORKDIR/checkpoints/STEP`."""
    return path.name.isdecimal() and path.resolve().parent.name == CHECKPOINTS and path.is_dir()


def find_workdir(path: Path) -> Path:
    """Returns the work directory of a checkpoint or of exported weights, and otherwise `path`."""
    path = path.resolve()
    if is_checkpoint(path):
        return path.parents[1]
    return path.parent if path.name in (WEIGHTS, BEST_WEIGHTS) else path


def read_record(workdir: Path | epath.Path) -> Record | None:
    """Returns the record in `workdir`, migrated to the current version, or None if it has none.

    Its "settings" are the run's, and its "initial_model" is the `network.*` and `bank.*` that the
    initial weights carried, before the config's were applied. Both are by dotted name.
    """
    path = workdir / RECORD
    if not path.exists():
        return None
    message = f"{path} is damaged, or is not a training run's"
    try:
        record = json.loads(path.read_bytes())
    except ValueError:
        raise InputError(message) from None
    if not isinstance(record, dict) or not isinstance(record.get("settings"), dict):
        raise InputError(message)
    with prefix_errors(f"cannot read {path}"):
        record = WORKDIR_FORMAT.migrate_record(record)
    if not isinstance(record.get("initial_model"), dict):
        raise InputError(message)
    return record


def read_recorded_settings(workdir: Path | epath.Path) -> dict[str, Any] | None:
    """Returns the settings of the run in `workdir` by dotted name, or None if it has no record."""
    return record["settings"] if (record := read_record(workdir)) else None
