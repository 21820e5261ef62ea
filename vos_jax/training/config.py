"""The settings of a training run. `network.*` and `bank.*` belong to the model."""

import ast
import dataclasses
import json
from collections.abc import Mapping
from typing import Any, Literal

from flax.traverse_util import unflatten_dict

from data_pipelines.errors import InputError
from data_pipelines.sampling.clips import ClipConfig
from data_pipelines.sampling.dataset_config import DatasetConfig, TrainingDatasetConfig
from vos_jax.settings import (
    CommandLineValue,
    check_setting,
    convert_setting,
    flatten_settings,
    make_unknown_name_error,
    override_settings,
    split_settings,
)
from vos_jax.training.optimizer import OptimizerConfig

# The sections whose keys the user chooses.
_OPEN_SECTIONS = ("losses.", "optimizer.options.", "optimizer.schedule_options.")
_POSITIVE_SETTINGS = (
    *("clips", "batch", "accumulate", "validation.every"),
    *("log_every", "picture_every", "checkpoint_every", "keep_checkpoints"),
)
_NON_NEGATIVE_SETTINGS = (
    *("seed", "confidence_weight", "export_margin"),
    *("workers", "profile_steps", "head.clips"),
)


@dataclasses.dataclass(frozen=True)
class RefinementConfig:
    """`head.*`: training a network's refinement alone. `clips` and `batch` then count patches.

    Attributes:
      clips: the number of clips that the frozen network tracks; 0 trains the whole network.
      patch: the side of a patch, in pixels.
      cache: the directory for the frozen network's logits; by default `WORKDIR/cache`.
    """

    clips: int = 0
    patch: int = 64
    cache: str = ""

    def __post_init__(self) -> None:
        is_valid = self.patch > 0 and self.patch % 4 == 0
        check_setting(is_valid, "head.patch", self.patch, "a multiple of 4")


@dataclasses.dataclass(frozen=True)
class ValidationConfig(DatasetConfig):
    """The `validation.*` settings. Without `dataset` or `hold_out`, nothing is validated.

    Attributes:
      every: the interval in steps. Validation also runs before the first step and after the last.
      hold_out: without a `dataset`, validate on every n-th annotated frame of each source, and do
        not train on those frames.
    """

    every: int = 5000
    hold_out: int | None = None

    def __post_init__(self) -> None:
        is_valid = bool(self.dataset) or not self.root
        check_setting(is_valid, "validation.dataset", self.dataset, "named when validation.root is")
        is_valid = self.hold_out is None or self.hold_out >= 2
        check_setting(is_valid, "validation.hold_out", self.hold_out, "2 or more")


@dataclasses.dataclass(frozen=True)
class TrainConfig:
    """The settings of a run, except its model's and its `sources.<name>.*`.

    A run that was recorded before a field was added resumes with that field's default. A default
    that changes the training of such a run needs a migration in `WORKDIR_FORMAT`.

    Attributes:
      start_from: the initial weights: "random", "imagenet[:FILE]", or a source for `load_weights`.
      seed: the seed of the clips, of random weights, and of dropout.
      clips: the length of the run, rounded up to whole steps.
      batch: clips per step, over all devices of all hosts.
      accumulate: the number of microbatches into which each device splits its clips.
      frozen: patterns of the modules that do not train; see `select_frozen_tensors`.
      reset: modules that start from random weights.
      confidence_weight: the weight of the confidence loss, which `losses.confidence` also sets.
      losses: the weights of the other losses, by name in `LOSSES`.
      clip: the dimensions of a clip.
      head: settings for training the refinement alone.
      optimizer: the optimizer and its schedule.
      validation: the data set that selects the best checkpoint.
      export: the checkpoint in `weights.safetensors`. The "best" may be the initial weights.
      export_margin: with `export="best"`, the gain in validation J&F, in points, that a checkpoint
        needs to replace the initial weights.
      callback: "MODULE:FUNCTION", called on the primary host with each row of `metrics.jsonl`.
      workers: input processes per host; 0 uses a thread.
      check_files: whether to decode all data before the first step of a new run.
      log_every: the interval of metrics, in steps.
      picture_every: the interval of TensorBoard's images, in steps.
      checkpoint_every: the interval of checkpoints, in steps.
      keep_checkpoints: the number of latest checkpoints to keep, besides the best.
      profile_steps: the number of steps to profile, after compilation.
    """

    start_from: str | None = None
    seed: int = 0
    clips: int = 60_000
    batch: int = 1
    accumulate: int = 1
    frozen: tuple[str, ...] = ()
    reset: tuple[str, ...] = ()
    confidence_weight: float = 0.5
    losses: Mapping[str, float] = dataclasses.field(default_factory=lambda: {"cross_entropy": 1.0})
    clip: ClipConfig = dataclasses.field(default_factory=ClipConfig)
    head: RefinementConfig = dataclasses.field(default_factory=RefinementConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    validation: ValidationConfig = dataclasses.field(default_factory=ValidationConfig)
    export: Literal["latest", "best"] = "latest"
    export_margin: float = 0.0

    callback: str = ""
    workers: int = 2
    check_files: bool = True
    log_every: int = 50
    picture_every: int = 1000
    checkpoint_every: int = 1000
    keep_checkpoints: int = 2
    profile_steps: int = 0

    def __post_init__(self) -> None:
        settings = flatten_settings(dataclasses.asdict(self))
        for name in _POSITIVE_SETTINGS:
            check_setting(settings[name] > 0, name, settings[name], "positive")
        for name in (*_NON_NEGATIVE_SETTINGS, *(f"losses.{name}" for name in self.losses)):
            check_setting(settings[name] >= 0, name, settings[name], "0 or more")
        frames, size, max_objects = self.clip.frames, self.clip.size, self.clip.max_objects
        check_setting(frames >= 2, "clip.frames", frames, "2 or more")
        check_setting(0 < max_objects < 255, "clip.max_objects", max_objects, "from 1 to 254")
        if (interval := self.clip.truncate_every) is not None:
            check_setting(interval > 0, "clip.truncate_every", interval, "positive")
            expected = "None without clip.unroll"
            check_setting(self.clip.unroll, "clip.truncate_every", interval, expected)
        if self.clip.unroll and self.head.clips:
            raise InputError("head.clips trains on single frames; turn off clip.unroll")
        if size is not None:
            check_setting(size >= 16, "clip.size", size, "16 or more")
            is_valid = not self.head.clips or self.head.patch <= size
            check_setting(is_valid, "head.patch", self.head.patch, f"at most clip.size={size}")

    @property
    def steps(self) -> int:
        """The length of the run in steps."""
        return -(-self.clips // self.batch)

    @property
    def loss_weights(self) -> dict[str, float]:
        """The weight of each loss, by name."""
        return {"confidence": self.confidence_weight, **self.losses}


def parse_train_settings(
    settings: Mapping[str, Any],
) -> tuple[TrainConfig, dict[str, TrainingDatasetConfig], dict[str, Any]]:
    """Splits `settings`, by dotted name, into the run's, its sources by name, and the model's."""
    model_settings, settings = split_settings(settings, "network", "bank")
    source_settings, settings = split_settings(settings, "sources")
    # Of the two names of the confidence weight, the later one applies.
    settings = {
        "confidence_weight" if name == "losses.confidence" else name: value
        for name, value in settings.items()
    }
    losses, options, schedule_options = (_pop_section(settings, x) for x in _OPEN_SECTIONS)
    known_names = flatten_settings(dataclasses.asdict(TrainConfig())).keys()
    for name in settings.keys() - known_names:
        suggestions = [*known_names, *model_settings, *source_settings]
        raise make_unknown_name_error("setting", name, suggestions)
    config = override_settings(TrainConfig(), settings)
    losses = {name: convert_setting(f"losses.{name}", x, float) for name, x in losses.items()}
    optimizer = dataclasses.replace(
        config.optimizer,
        options=_parse_options(options),
        schedule_options=_parse_options(schedule_options),
    )
    losses = dict(sorted({**config.losses, **losses}.items()))  # the order affects the rounding
    config = dataclasses.replace(config, losses=losses, optimizer=optimizer)
    return config, _parse_sources(source_settings), model_settings


def flatten_sources(sources: Mapping[str, TrainingDatasetConfig]) -> dict[str, Any]:
    """Returns every `sources.<name>.*` setting by dotted name."""
    sections = {name: dataclasses.asdict(source) for name, source in sources.items()}
    return flatten_settings(sections, "sources.")


def _pop_section(settings: dict[str, Any], prefix: str) -> dict[str, Any]:
    names = [name for name in settings if name.startswith(prefix)]
    return {name.removeprefix(prefix): settings.pop(name) for name in names}


def _parse_options(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Returns nested keyword arguments, whose types are those of their literals."""
    options = {}
    for name, value in settings.items():
        if isinstance(value, CommandLineValue):
            keyword = {"true": "True", "false": "False", "none": "None"}.get(value.lower())
            try:
                value = ast.literal_eval(keyword or value)
            except (ValueError, SyntaxError):
                value = str(value)
        try:
            options[name] = json.loads(json.dumps(value))  # as a resumed run reads it
        except TypeError:
            raise InputError(
                f"the option {name} must be a number, a string or a list, not {value!r}; for other "
                "arguments, name a function of your own as MODULE:FUNCTION"
            ) from None
    return unflatten_dict(flatten_settings(options), sep=".")


def _parse_sources(settings: Mapping[str, Any]) -> dict[str, TrainingDatasetConfig]:
    sources = {}
    for name in [key.split(".")[1] for key in settings if key.split(".")[2:] == ["dataset"]]:
        prefix = f"sources.{name}."
        section = {key: value for key, value in settings.items() if key.startswith(prefix)}
        sources[name] = override_settings(TrainingDatasetConfig(), section, prefix)
        _check_source(sources[name], prefix)
    if not any(source.weight for source in sources.values()):
        raise InputError("nothing to train on: no sources.<name> has a dataset and a weight")
    known_names = flatten_sources(sources)
    for name in settings:
        if name not in known_names:
            raise make_unknown_name_error("setting", name, known_names)
    return sources


def _check_source(source: TrainingDatasetConfig, prefix: str) -> None:
    check_setting(source.weight >= 0, f"{prefix}weight", source.weight, "0 or more")
    check_setting(0 <= source.paste <= 1, f"{prefix}paste", source.paste, "from 0 to 1")
    flip, max_gap = source.augment.flip, source.max_gap
    check_setting(flip <= 1, f"{prefix}augment.flip", flip, "a probability")
    check_setting(max_gap is None or max_gap > 0, f"{prefix}max_gap", max_gap, "positive")
    for name, value in flatten_settings(dataclasses.asdict(source.augment), "augment.").items():
        if isinstance(value, tuple):
            is_valid = len(value) == 2 and 0 < value[0] <= value[1]
            check_setting(is_valid, prefix + name, value, "a positive range, as in (0.8, 1)")
        else:
            check_setting(value >= 0, prefix + name, value, "0 or more")
