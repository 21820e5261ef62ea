"""Decides whether `evaluate` or `score` may write to a directory that is not empty."""

import dataclasses
from collections.abc import Collection
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.storage.atomic import remove_partial_files
from vos_jax.evaluation import records, reports
from vos_jax.evaluation.records import Record
from vos_jax.settings import diff_settings

# A key of `run.json` until the replaced run's files are removed, so that a rerun can remove them.
REPLACED_SPLITS = "replaced_splits"

_HINT = "choose another --output, or pass --overwrite to replace it"


@dataclasses.dataclass(frozen=True)
class ExistingRun:
    """What an output directory held before a command wrote to it.

    Attributes:
      record: its `run.json`; empty if there is none, or if it is unreadable.
      is_same: whether `record` describes the data, weights and settings of this command.
      has_results: whether the directory holds any mask, score or submission.
    """

    record: Record
    is_same: bool
    has_results: bool

    @property
    def is_finished(self) -> bool:
        return "scores" in self.record or "frames" in self.record

    @property
    def splits(self) -> list[str]:
        """The splits of the recorded run, and of the runs that it has not finished replacing."""
        splits = [
            *self.record.get(REPLACED_SPLITS, ()),
            self.record.get("dataset", {}).get("split"),
        ]
        return sorted({str(split) for split in splits if split})

    def remove_stale_files(self, output_directory: Path, current_files: Collection[Path]) -> None:
        """Removes temporary files, and the score files of `splits` but for `current_files`."""
        for split in self.splits:
            for path in reports.list_score_files(output_directory, split):
                if path not in current_files:
                    path.unlink(missing_ok=True)
        for pattern in (records.RUN, records.SUBMISSION, reports.SCORES, "*_results-*.csv"):
            remove_partial_files(output_directory, pattern)


def inspect_output_directory(
    output_directory: Path, identity: Record, overwrite: bool = False
) -> ExistingRun:
    """Compares the run in `output_directory`, if any, with the one to be written. Writes nothing.

    Args:
      output_directory: the value of `--output`; it need not exist.
      identity: the keys of `run.json` that must be equal for two runs to be the same. Only the
        identity of `evaluate` has "config".
      overwrite: whether results of another run or of another program may be replaced.

    Raises:
      InputError: if the directory holds such results, and `overwrite` is False.
    """
    if output_directory.exists() and not output_directory.is_dir():
        raise InputError(f"--output {output_directory} is a file, not a directory")
    try:
        record = _read_run_record(output_directory / records.RUN)
    except InputError as error:
        if overwrite:
            return ExistingRun({}, is_same=False, has_results=True)
        raise InputError(f"{error}; {_HINT}") from None
    candidates = reports.list_score_files(output_directory, identity["dataset"]["split"])
    if record or "config" in identity:  # `score` does not write to another program's masks
        names = (records.MASKS, records.TRACKING, records.SUBMISSION)
        candidates += [output_directory / name for name in names]
    result_path = next(filter(_has_content, candidates), None)
    difference = _describe_difference(record, identity) if record else None
    existing = ExistingRun(record, bool(record) and not difference, result_path is not None)
    if existing.is_finished:
        existing = dataclasses.replace(existing, has_results=True)
    if existing.is_same or overwrite or not existing.has_results:
        return existing
    if record:
        raise InputError(f"{output_directory} holds another run: {difference}; {_HINT}")
    raise InputError(f"{result_path} is from no known run; {_HINT}")


def _read_run_record(path: Path) -> Record:
    if not path.exists():
        return {}
    record = records.read_record(path)
    if not isinstance(record.get("dataset"), dict) or not isinstance(record.get("sequences"), list):
        raise InputError(f"{path} is damaged, or was not written by evaluate or score")
    return record


def _has_content(path: Path) -> bool:
    """Returns whether `path` is a file, or a directory with a file that is not temporary."""
    files = (file for file in path.rglob("*") if file.suffix != ".partial")
    return path.is_file() or any(file.is_file() for file in files)


def _describe_difference(stored: Record, identity: Record) -> str | None:
    """Returns the first difference between the runs, or None if they are the same."""
    differences = diff_settings({key: stored.get(key) for key in identity}, identity)
    if not differences:
        return None
    if "config" in identity and "config" not in stored:
        return "it was written by score"
    if "code_sha256" in differences:
        return "the code that tracks has been edited or upgraded since it ran"
    name, (stored_value, current_value) = next(iter(differences.items()))
    return f"its {name} is {_format_value(stored_value)}, not {_format_value(current_value)}"


def _format_value(value: object) -> str:
    return f"a list of {len(value)}" if isinstance(value, list) and len(value) > 5 else repr(value)
