"""The initial weights of a new run."""

from collections.abc import Collection, Mapping
from typing import Any

from flax.traverse_util import flatten_dict, unflatten_dict

from data_pipelines.errors import InputError
from vos_jax.model import Model
from vos_jax.training.config import TrainConfig
from vos_jax.weights.inheritance import initialize_tensors
from vos_jax.weights.loading import load_imagenet_backbones, load_model, load_weights
from vos_jax.weights.parts import REFINEMENT_MODULE, select_module_tensors
from vos_jax.weights.storage import Weights, get_expected_shapes


def get_implied_settings(config: TrainConfig) -> dict[str, Any]:
    """Returns the model settings that `config` implies: resetting the refinement enables it."""
    return {"network.refine": True} if REFINEMENT_MODULE in config.reset else {}


def load_initial_model(start_from: str | None, model_settings: Mapping[str, Any]) -> Model:
    """Returns the model of the weights `start_from`. Uses only `model_settings`' network name."""
    name_setting = {k: v for k, v in model_settings.items() if k == "network.name"}
    if start_from is None or _is_untrained(start_from):
        return Model.from_settings(name_setting)
    return load_model(start_from, name_setting)


def load_initial_weights(config: TrainConfig, model: Model) -> Weights:
    """Returns the weights of `config.start_from` for `model`, with `config.reset` reinitialized."""
    if config.start_from is None:
        raise InputError("the config has no start_from: pass --weights W, imagenet or random")
    shapes = get_expected_shapes(model.network)
    reset_paths = select_module_tensors(config.reset, shapes)
    if _is_untrained(config.start_from):
        weights = _reset_tensors(Weights(model, {}), shapes, config.seed)
        if config.start_from != "random":
            weights = load_imagenet_backbones(weights, config.start_from.partition(":")[2] or None)
    else:
        weights = load_weights(config.start_from, model.settings(), config.reset, config.seed)
    return _reset_tensors(weights, reset_paths, config.seed) if reset_paths else weights


def _is_untrained(start_from: str) -> bool:
    return start_from in ("random", "imagenet") or start_from.startswith("imagenet:")


def _reset_tensors(weights: Weights, paths: Collection[str], seed: int) -> Weights:
    tensors = flatten_dict(weights.variables, sep="/")
    tensors |= initialize_tensors(weights.model.network, paths, seed)
    return Weights(weights.model, unflatten_dict(tensors, sep="/"))
