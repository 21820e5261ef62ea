"""Resolves the settings of a new or resumed run, and decides which may change on a resume."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.sampling.dataset_config import TrainingDatasetConfig
from data_pipelines.storage.versioning import Record
from vos_jax.model import Model
from vos_jax.networks import Network
from vos_jax.settings import diff_settings, flatten_settings, split_settings
from vos_jax.training.checkpoints import list_checkpoint_steps
from vos_jax.training.config import TrainConfig, flatten_sources, parse_train_settings
from vos_jax.training.losses import LOSSES
from vos_jax.training.start import get_implied_settings, load_initial_model
from vos_jax.training.workdir import resolve_workdir_path
from vos_jax.weights.migrations import migrate_settings
from vos_jax.weights.workdir_format import FREE_TO_CHANGE, RECORD, WORKDIR_FORMAT, read_record

_FRAME_COUNT = "annotated_frames"  # recorded for each source, to detect a changed data set
_DECAY_VECTORS = "optimizer.decay_vectors"
_LARGE_SIDE = 2**14  # pixels; a network that shrinks frames shrinks one of this size


@dataclasses.dataclass(frozen=True)
class RunSpec:
    """A run's resolved settings.

    Attributes:
      config: the training settings. `clip.size` is never None.
      sources: the data sets to train on, by name.
      model: the model that trains.
      initial_model: the model of the initial weights, before the config's settings are applied.
      stored_settings: the settings with which the run last trained; None for a new run.
    """

    config: TrainConfig
    sources: Mapping[str, TrainingDatasetConfig]
    model: Model
    initial_model: Model
    stored_settings: Mapping[str, Any] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """Every setting, by dotted name."""
        return _flatten_run(self.config, self.sources, self.model)

    def make_record(self, frame_counts: Mapping[str, int]) -> Record:
        """Returns the work directory's record.

        Args:
          frame_counts: the number of annotated frames in each source whose weight is not 0.
        """
        sources = {name: self.sources[name] for name in frame_counts}
        settings = _flatten_run(self.config, sources, self.model)
        settings |= {f"sources.{name}.{_FRAME_COUNT}": n for name, n in frame_counts.items()}
        record = {"settings": settings, "initial_model": self.initial_model.settings()}
        return WORKDIR_FORMAT.add_version(record)

    def check_resumable(self, record: Record, has_scores: bool) -> list[str]:
        """Returns a description of each permitted change from `stored_settings`.

        Args:
          record: the result of `make_record`.
          has_scores: whether a checkpoint has a validation score. Scores from two data sets cannot
            be compared, so validation may then be turned off, but not changed.

        Raises:
          InputError: if a change would affect the trained weights.
        """
        differences = diff_settings(self.stored_settings or {}, record["settings"])
        config, free_names = self.config, set(FREE_TO_CHANGE)
        if not config.clip.unroll:
            free_names |= set(self.model.network.tracking_settings)
        old_hold_out = _get_hold_out(self.stored_settings or {})
        if old_hold_out == _get_hold_out(record["settings"]) and (
            not has_scores or not config.validation.dataset
        ):
            free_names |= split_settings(differences, "validation")[0].keys()
        is_extended = "clips" in differences and differences["clips"][0] < config.clips
        if is_extended and not config.optimizer.depends_on_run_length:
            free_names.add("clips")
        changes = {
            name: f"{name} was {old!r} and is now {new!r}"
            for name, (old, new) in sorted(differences.items())
        }
        if is_extended and "clips" not in free_names:
            changes["clips"] += (
                f", which would change optimizer.schedule={config.optimizer.schedule}"
            )
        if refused_changes := [text for name, text in changes.items() if name not in free_names]:
            raise InputError(
                f"{'; '.join(refused_changes)}. Restore these settings, or use another --workdir"
            )
        return list(changes.values())


def resolve_run_spec(settings: Mapping[str, Any], workdir: str | None = None) -> RunSpec:
    """Resolves a run's settings. It writes nothing, and downloads no preset's weights.

    Args:
      settings: the config's settings, nested or by dotted name.
      workdir: the work directory. If it has a checkpoint, its record is used in place of the
        initial weights, which need not exist any more.
    """
    settings = flatten_settings(settings)
    config, sources, model_settings = parse_train_settings(settings)
    stored_settings = None
    if workdir is not None and list_checkpoint_steps(path := resolve_workdir_path(workdir)):
        if (record := read_record(path)) is None:
            raise InputError(f"{path} holds checkpoints but no {RECORD}")
        with prefix_errors(f"cannot read {path / RECORD}"):
            initial_model = Model.from_settings(migrate_settings(record["initial_model"]))
            stored_settings = _add_missing_settings(record["settings"])
        if config.start_from is None:
            config = dataclasses.replace(config, start_from=stored_settings["start_from"])
        if _DECAY_VECTORS not in settings:  # its default has changed, and older configs omit it
            optimizer = dataclasses.replace(
                config.optimizer, decay_vectors=stored_settings[_DECAY_VECTORS]
            )
            config = dataclasses.replace(config, optimizer=optimizer)
    else:
        initial_model = load_initial_model(config.start_from, model_settings)
    model = initial_model.override(get_implied_settings(config) | model_settings)
    if config.clip.size is None:
        side = _get_input_side(model.network, config.clip.unroll)
        config = dataclasses.replace(config, clip=dataclasses.replace(config.clip, size=side))
    for name in config.losses:
        LOSSES.create(name)  # raises for an unknown name
    return RunSpec(config, sources, model, initial_model, stored_settings)


def read_run_settings(path: str) -> dict[str, Any]:
    """Returns the settings in a work directory's record, `path`, as a config would give them."""
    file = resolve_workdir_path(path)
    if file.name != RECORD or (record := read_record(file.parent)) is None:
        raise InputError(f"{path} is not the {RECORD} of a work directory")
    return migrate_settings(_remove_frame_counts(record["settings"]))


def _flatten_run(
    config: TrainConfig, sources: Mapping[str, TrainingDatasetConfig], model: Model
) -> dict[str, Any]:
    run_settings = flatten_settings(dataclasses.asdict(config))
    return run_settings | flatten_sources(sources) | model.settings()


def _remove_frame_counts(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a record's settings, without the entries that describe the data."""
    return {name: x for name, x in stored.items() if not name.endswith(f".{_FRAME_COUNT}")}


def _get_hold_out(settings: Mapping[str, Any]) -> int | None:
    """Returns the `validation.hold_out` in effect, which changes the frames that train."""
    return None if settings.get("validation.dataset") else settings.get("validation.hold_out")


def _add_missing_settings(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a record's settings, with those that were introduced after it was written."""
    settings = _remove_frame_counts(stored)
    frame_counts = {name: n for name, n in stored.items() if name not in settings}
    config, sources, model_settings = parse_train_settings(settings)
    model = Model.from_settings(migrate_settings(model_settings))
    return _flatten_run(config, sources, model) | frame_counts


def _get_input_side(network: Network, is_unrolled: bool) -> int:
    """Returns the side of the clips that `network` gets from a large square frame."""
    size = network.working_size((_LARGE_SIDE, _LARGE_SIDE))
    side = min(network.view_size(size))
    if is_unrolled:  # leave room for a window to move and zoom
        side = min(*size, 2 * side)
    if side >= _LARGE_SIDE:
        raise InputError(f"network.name={network.name} has no fixed input size; set clip.size")
    return side
