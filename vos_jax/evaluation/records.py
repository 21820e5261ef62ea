"""The versioned JSON files of an evaluation's output directory."""

import json
from pathlib import Path
from typing import Any

from data_pipelines.datasets import Dataset
from data_pipelines.datasets.layout import read_json
from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.storage.versioning import StoredFormat
from vos_jax.weights.migrations import migrate_settings

RUN = "run.json"
MASKS = "masks"  # the directory of `evaluate`'s masks
TRACKING = "tracking"  # the directory of each sequence's log
SUBMISSION = "submission.zip"

_FORMAT = StoredFormat("vos-jax evaluation record")

type Record = dict[str, Any]


def write_record(path: Path, record: Record) -> None:
    write_file_atomically(path, json.dumps(_FORMAT.add_version(record), indent=1).encode())


def read_record(path: Path) -> Record:
    """Reads `run.json`, `scores.json` or a sequence's log, of this release or an earlier one."""
    record = read_stored_record(path)
    if isinstance(record.get("config"), dict):
        record["config"] = migrate_settings(record["config"])
    return record


def read_stored_record(path: Path) -> Record:
    """Like `read_record`, but it adds no missing setting to "config", and so imports no JAX."""
    content = read_json(path)
    with prefix_errors(f"cannot read {path}"):
        return _FORMAT.migrate_record(content)


def is_legacy_masks_directory(masks_directory: Path) -> bool:
    """Returns whether `evaluate` of release 0.2.0, which had no mask options, wrote these masks."""
    masks_directory = masks_directory.resolve()
    if masks_directory.name != MASKS:
        return False
    try:
        record = read_stored_record(masks_directory.parent / RUN)
    except (InputError, OSError):
        return False
    return "config" in record and "mask_options" not in record


def get_tracking_log_path(output_directory: Path, sequence_name: str) -> Path:
    return output_directory / TRACKING / f"{sequence_name}.json"


def describe_run(dataset: Dataset, masks_directory: Path, output_directory: Path) -> Record:
    """Returns the keys of `run.json` that locate a run's frames, ground truth and masks.

    Args:
      dataset: the selected sequences.
      masks_directory: holds `<sequence>/<frame>.png`. It is stored as a relative path if it is
        inside `output_directory`, so that the run can be moved.
      output_directory: holds `run.json`.
    """
    masks_path, output_path = masks_directory.resolve(), output_directory.resolve()
    if masks_path.is_relative_to(output_path):
        masks_path = masks_path.relative_to(output_path)
    return {
        "dataset": {"name": dataset.name, "root": dataset.root, "split": dataset.split},
        "masks": str(masks_path),
        "sequences": [sequence.name for sequence in dataset],
        "mask_options": dict(dataset.mask_options),
    }
