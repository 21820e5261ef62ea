"""Loads any source of weights as a validated `Weights`, through the hooks of its network."""

import dataclasses
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import safetensors.numpy
from flax import traverse_util

from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.storage.atomic import write_file_atomically
from vos_jax.model import Model
from vos_jax.networks.base import NETWORKS, Network, PromptableNetwork
from vos_jax.networks.state_dict import Tensors, check_shapes
from vos_jax.settings import flatten_settings, split_settings
from vos_jax.types import Variables
from vos_jax.weights import inheritance
from vos_jax.weights.checkpoint_reader import read_checkpoint_variables
from vos_jax.weights.files import (
    WeightsFile,
    convert_tensors,
    prefix_source_errors,
    read_tensors,
    read_weights_file,
)
from vos_jax.weights.migrations import migrate_settings
from vos_jax.weights.parts import REFINEMENT_MODULE, is_in_modules
from vos_jax.weights.sources import (
    SourceKind,
    classify_weights_source,
    get_presets,
    resolve_weights_path,
)
from vos_jax.weights.storage import (
    PROMPT_COLLECTION,
    Weights,
    get_expected_shapes,
    get_prompt_shapes,
)
from vos_jax.weights.workdir_format import read_recorded_settings


def load_weights(
    source: str | os.PathLike[str] | None = None,
    settings: Mapping[str, Any] | None = None,
    skip: Collection[str] = (),
    seed: int = 0,
) -> Weights:
    """Loads weights, and checks every tensor against the network.

    If `network.name` is a subclass of the weights' network, the tensors that only the subclass has
    are initialized, and both the loaded and the initialized tensors are listed on stderr.

    Args:
      source: a preset, a safetensors or PyTorch file, a directory that holds one, a checkpoint
        `WORKDIR/checkpoints/STEP`, a Hugging Face repository `OWNER/REPOSITORY`, or
        `hf://OWNER/REPOSITORY[@REVISION][/FILE]`. None selects the preset that is named after the
        network in `settings`.
      settings: overrides of the settings that the weights carry, such as `{"bank.budget": 50_000}`.
      skip: modules whose parameters are omitted, for a caller that initializes them.
      seed: for the tensors that a subclass initializes.
    """
    source = _get_source_or_default(source, settings)
    kind = classify_weights_source(source)
    model, file = _resolve_model(source, kind, settings)
    if kind is SourceKind.CHECKPOINT:
        file = file._replace(tensors=Weights(model, read_checkpoint_variables(source)).tensors())
    elif kind is SourceKind.PRESET:
        file = read_weights_file(model.network.get_pretrained_source(), model.network.name)
    base_network = inheritance.cast_network(model.network, file.settings[NETWORKS.setting])
    tensors = _extract_tensors(file, base_network, source, skip)
    if base_network is not model.network:
        tensors = inheritance.inherit_tensors(tensors, model.network, source, skip, seed)
    if kind.is_local:
        local_path = source if kind is SourceKind.CHECKPOINT else resolve_weights_path(source)
        source = str(Path(local_path).absolute())
    return _create_weights(model, tensors, source)


def load_model(
    source: str | os.PathLike[str] | None = None, settings: Mapping[str, Any] | None = None
) -> Model:
    """Returns the model of `load_weights(source, settings)`.

    It reads no tensors for a preset or a checkpoint. Any other source is downloaded and read.
    With no `source`, a network that has no preset gets its default settings, and is not an error.
    """
    if source is None:
        model = Model.from_settings(settings or {})
        if model.network.name not in get_presets():
            return model
    source = _get_source_or_default(source, settings)
    return _resolve_model(source, classify_weights_source(source), settings)[0]


def load_prompt_weights(weights: Weights) -> Weights:
    """Returns the `PromptableNetwork` and the variables that decode prompts for `weights`.

    These are the tensors of `weights` if it has those for prompts. Otherwise they are the
    pretrained ones of its network or, if that cannot decode prompts, of the default network.
    """
    network = weights.model.network
    provider = (
        network if isinstance(network, PromptableNetwork) else Model.from_settings({}).network
    )
    assert isinstance(provider, PromptableNetwork)
    prompt_network = provider.create_prompt_network(network)
    if PROMPT_COLLECTION not in weights.variables:
        variables = load_prompt_variables(prompt_network)
        return Weights(Model(prompt_network, prompt_network.default_policy()), variables)
    scale = _get_input_side(prompt_network) / _get_input_side(network)
    network = dataclasses.replace(network.resized(scale), dtype="float32", remat=False)
    return Weights(Model(network, network.default_policy()), _add_prompt_params(weights.variables))


def load_prompt_variables(network: PromptableNetwork) -> Variables:
    """Returns the pretrained variables of `network`, including those for boxes and points."""
    source = network.get_pretrained_source()
    with prefix_errors("cannot load the decoder for boxes and points"):
        tensors = _extract_tensors(read_weights_file(source, network.name), network, source)
        with prefix_source_errors(source):
            check_shapes(tensors, get_prompt_shapes(network))
    return _add_prompt_params(traverse_util.unflatten_dict(tensors, sep="/"))


def load_imagenet_backbones(weights: Weights, source: str | None = None) -> Weights:
    """Returns `weights` with each of the network's `backbones` initialized from ImageNet.

    Args:
      weights: the tensors of the other modules are copied from these.
      source: a file to use instead of the network's `imagenet_backbone.source`.
    """
    network, tensors = weights.model.network, weights.tensors()
    if network.imagenet_backbone is None:
        supported = ", ".join(cls.name for cls in NETWORKS if cls.imagenet_backbone)
        raise InputError(f"ImageNet backbones are for {supported}, not {network.name}")
    source = source or network.imagenet_backbone.source
    state_dict, _ = read_tensors(source)
    with prefix_source_errors(source):
        for backbone in network.backbones:
            prefix = f"{backbone.replace('.', '/')}/"  # in any collection
            shapes = {
                k: x.shape for k, x in tensors.items() if k.partition("/")[2].startswith(prefix)
            }
            tensors |= network.imagenet_backbone.mapping.from_torch(state_dict, shapes)
    return _create_weights(weights.model, tensors)


def save_refinement(weights: Weights, path: str | os.PathLike[str]) -> None:
    """Writes only the refinement's tensors, in the format of a network's bundled weights."""
    tensors = {
        name: x for name, x in weights.tensors().items() if is_in_modules(name, REFINEMENT_MODULE)
    }
    if not tensors:
        raise InputError("these weights have no refinement")
    write_file_atomically(path, safetensors.numpy.save(tensors))


def _get_source_or_default(
    source: str | os.PathLike[str] | None, settings: Mapping[str, Any] | None
) -> str:
    if source is None:
        name = Model.from_settings(settings or {}).network.name
        has_weights = name in get_presets()
    else:
        name = os.fspath(source)
        has_weights = classify_weights_source(name) is not SourceKind.UNKNOWN
    if name in NETWORKS and not has_weights:
        hint = NETWORKS.create(name).weights_hint
        raise InputError(f"{name} comes with no trained weights. {hint}")
    return name


def _resolve_model(
    source: str, kind: SourceKind, settings: Mapping[str, Any] | None
) -> tuple[Model, WeightsFile]:
    """Returns the model with `settings` applied, and the content of `source`.

    The tensors of a preset or a checkpoint are not read.
    """
    settings = flatten_settings(settings or {})
    requested_name = settings.get(NETWORKS.setting)
    if kind is SourceKind.PRESET:
        file = WeightsFile({}, get_presets()[source])
    elif kind is SourceKind.CHECKPOINT:
        with prefix_source_errors(source):
            file = WeightsFile({}, _read_checkpoint_settings(Path(source)))
    else:
        file = read_weights_file(source, requested_name)
    with prefix_source_errors(source):
        model = Model.from_settings(file.settings)
        network = model.network
        if requested_name and not isinstance(NETWORKS.create(requested_name), type(network)):
            raise InputError(f"they are for {network.name}, but network.name is {requested_name}")
    return model.override(settings), file


def _extract_tensors(
    file: WeightsFile, network: Network, source: str, skip: Collection[str] = ()
) -> Tensors:
    """Returns the validated tensors of `network`, with its prompt tensors if `file` has any."""
    tensors = convert_tensors(file, network, source, skip)
    shapes = {k: x for k, x in get_expected_shapes(network).items() if not is_in_modules(k, *skip)}
    if (prompt_shapes := get_prompt_shapes(network)).keys() & tensors.keys():
        shapes |= prompt_shapes
    with prefix_source_errors(source):
        check_shapes(tensors, shapes)
        # Settings may disable the refinement, but must not silently drop any other trained module.
        for path in tensors:
            if path not in shapes and not is_in_modules(path, REFINEMENT_MODULE, *skip):
                raise InputError(f"tensor {path} is not part of a network with these settings")
    return {path: tensors[path] for path in shapes}


def _add_prompt_params(variables: Variables) -> Variables:
    """Returns `variables` with the prompt tensors in "params", where `decode_prompt` reads them."""
    params = traverse_util.flatten_dict(variables["params"])
    params |= traverse_util.flatten_dict(variables[PROMPT_COLLECTION])
    return {**variables, "params": traverse_util.unflatten_dict(params)}


def _get_input_side(network: Network) -> int:
    return network.view_size(network.working_size((1024, 1024)))[0]


def _read_checkpoint_settings(checkpoint_directory: Path) -> dict[str, Any]:
    workdir = checkpoint_directory.resolve().parents[1]
    if (recorded_settings := read_recorded_settings(workdir)) is None:
        raise InputError(f"{workdir} has no record of its training run (config.json)")
    return migrate_settings(split_settings(recorded_settings, "network", "bank")[0])


def _create_weights(model: Model, tensors: Tensors, source: str | None = None) -> Weights:
    return Weights(model, traverse_util.unflatten_dict(tensors, sep="/"), source)
