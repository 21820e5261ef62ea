"""Scored runs: read from the output of `evaluate` or `score`, or scored from a mask directory."""

import dataclasses
from pathlib import Path
from typing import Any, NamedTuple, Self

from data_pipelines.datasets import Dataset, open_dataset
from data_pipelines.datasets.layout import subfolders
from data_pipelines.errors import InputError
from vos_jax.evaluation import protocol, records, reports
from vos_jax.evaluation.scoring import ObjectScores, score_directory
from vos_jax.settings import flatten_settings
from vos_jax.weights.migrations import migrate_settings

BANK_EVENTS = ("merged", "expired", "evicted")


class DatasetLocation(NamedTuple):
    """The arguments of `open_dataset` that a run was scored with."""

    name: str
    root: str
    split: str
    mask_options: tuple[tuple[str, Any], ...] = ()  # the items of `Dataset.mask_options`

    def open_dataset(self) -> Dataset:
        dataset = open_dataset(self.name, self.root, self.split)
        return dataset.set_mask_options(**dict(self.mask_options))


class TrackingLog(NamedTuple):
    """The measurements of tracking one sequence."""

    seconds: float | None  # without compilation; None if the release did not measure that
    bank_sizes: list[int]  # the entry count after each frame
    bank_events: dict[str, int] | None = None  # the total of each of `BANK_EVENTS`, if recorded
    masks_sha256: str | None = None


@dataclasses.dataclass(frozen=True)
class Run:
    """One method's scores. Only `evaluate` records `settings` to `training_overlap`.

    Attributes:
      name: the label in the report.
      dataset: where the frames and the ground truth are.
      mask_directory: holds the predictions, as `<sequence>/<frame>.png`.
      objects: the per-frame scores of each object.
      settings: the model, evaluation and training settings, by dotted name.
      environment: the digests of the weights and the code, the devices and the library versions.
      logs: the tracking logs, by sequence name.
      training_overlap: the result of `find_training_overlap`; None if it was not recorded.
      has_palette_ids: False if release 0.2.0 scored it, which numbered RGB objects differently.
    """

    name: str
    dataset: DatasetLocation
    mask_directory: Path
    objects: list[ObjectScores]
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    environment: dict[str, Any] = dataclasses.field(default_factory=dict)
    logs: dict[str, TrackingLog] = dataclasses.field(default_factory=dict)
    training_overlap: dict[str, list[str]] | None = None
    has_palette_ids: bool = True

    @property
    def sequence_names(self) -> list[str]:
        return list(dict.fromkeys(scores.sequence for scores in self.objects))

    def select_sequences(self, sequence_names: list[str]) -> Self:
        """Returns a copy with only `sequence_names`, in that order."""
        ranks = {name: index for index, name in enumerate(sequence_names)}
        objects = [scores for scores in self.objects if scores.sequence in ranks]
        return dataclasses.replace(
            self,
            objects=sorted(objects, key=lambda scores: (ranks[scores.sequence], scores.id)),
            logs={name: log for name, log in self.logs.items() if name in ranks},
        )


def is_run_directory(directory: Path) -> bool:
    return (directory / records.RUN).is_file()


def read_run(directory: Path, name: str) -> Run:
    """Reads the `--output` `directory` of `evaluate` or `score`, and labels the run `name`."""
    record, scores_path = (
        records.read_stored_record(directory / records.RUN),
        directory / reports.SCORES,
    )
    if "scores" not in record:
        raise InputError(
            f"{directory} has no scores: the run is unfinished, or its split has no ground truth"
        )
    try:
        scores = records.read_stored_record(scores_path)
        objects = [ObjectScores(**fields) for fields in scores["objects"]]
        if not objects or not all(0 < len(x.frames) == len(x.j) == len(x.f) for x in objects):
            raise InputError(f"{scores_path} is corrupt: some scores are missing")
        mask_options = tuple(record.get("mask_options", {}).items())
        location = DatasetLocation(**record["dataset"], mask_options=mask_options)
        run = Run(
            name,
            location,
            directory / record["masks"],
            objects,
            has_palette_ids=reports.HAS_PALETTE_IDS in scores,
        )
        return _add_tracking_metadata(run, record, directory) if "config" in record else run
    except (KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{directory} holds a corrupt run: {error!r}") from None


def migrate_runs(runs: list[Run]) -> list[Run]:
    """Fills in the settings that a release lacked, if `runs` are from several. That imports JAX."""
    if len({run.environment.get("versions.vos-jax") for run in runs if run.settings}) < 2:
        return runs
    return [dataclasses.replace(run, settings=migrate_settings(run.settings)) for run in runs]


def score_masks(mask_directory: Path, name: str, dataset: Dataset) -> Run:
    """Scores another method's masks, and writes no file.

    Args:
      mask_directory: holds `<sequence>/<frame>.png`.
      name: the run's label.
      dataset: the ground truth. Its sequences that `mask_directory` lacks are skipped.
    """
    sequence_names = {sequence.name for sequence in dataset} & set(subfolders(mask_directory))
    if not sequence_names:
        raise InputError(
            f"{mask_directory} is not a run, and has no mask directory for any sequence of "
            f"{dataset.name} {dataset.split}, such as {dataset[0].name}"
        )
    tasks = protocol.create_tasks(dataset.select_sequences(tuple(sequence_names)))
    protocol.require_ground_truth(dataset, tasks)
    mask_options = tuple(dataset.mask_options.items())
    location = DatasetLocation(dataset.name, dataset.root, dataset.split, mask_options)
    return Run(name, location, mask_directory, score_directory(tasks, mask_directory))


def _add_tracking_metadata(run: Run, record: records.Record, directory: Path) -> Run:
    """Returns `run` with the settings, the environment and the logs that `evaluate` recorded."""
    logs = {}
    for sequence_name in run.sequence_names:
        if (path := records.get_tracking_log_path(directory, sequence_name)).is_file():
            logs[sequence_name] = _parse_tracking_log(records.read_stored_record(path))
    environment = {
        "weights": record["weights_sha256"][:12],
        "code": record.get("code_sha256", "")[:12] or None,
        "devices": record["devices"],
        "versions": record["versions"],
    }
    return dataclasses.replace(
        run,
        settings={"boxes": False, "clicks": None}  # these may be recorded only if set
        | record["config"]
        | flatten_settings(record.get("training", {}), "training."),
        environment=flatten_settings(environment),
        logs=logs,
        training_overlap=record.get("training_overlap"),
    )


def _parse_tracking_log(log: records.Record) -> TrackingLog:
    # Up to 0.4, "seconds" includes compilation, and "evicted" includes the expired entries.
    bank = log["bank"]
    return TrackingLog(
        log["seconds"] if "compile_seconds" in log else None,
        bank["size"],
        {name: sum(bank[name]) for name in BANK_EVENTS} if "expired" in bank else None,
        log.get("masks_sha256"),
    )
