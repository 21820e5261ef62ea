"""Reads a weights file of any layout, and converts another project's tensors to a network's."""

import contextlib
import itertools
import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

from etils import epath

from data_pipelines.errors import InputError, prefix_errors
from vos_jax.networks.base import NETWORKS, Network
from vos_jax.networks.state_dict import Shapes, StateDictMapping, Tensors
from vos_jax.weights.file_names import PYTORCH_SUFFIXES
from vos_jax.weights.parts import is_in_modules
from vos_jax.weights.pytorch import read_pth
from vos_jax.weights.sources import resolve_weights_path
from vos_jax.weights.storage import get_expected_shapes, get_prompt_shapes, read_safetensors

# What `DistributedDataParallel` and `torch.compile` add to a state dict's keys.
_WRAPPER_PATTERN = re.compile(r"^(_orig_mod\.)?module\.|\b_orig_mod\.")


class WeightsFile(NamedTuple):
    """The content of a source of weights.

    Attributes:
      tensors: by Flax path, or by the keys of `mapping`.
      settings: the model settings that the file stores, or that its tensors imply.
      mapping: the format, if `tensors` is another project's state dict.
    """

    tensors: Tensors
    settings: dict[str, Any]
    mapping: StateDictMapping | None = None


def read_tensors(source: str) -> tuple[Tensors, dict[str, Any] | None]:
    """Returns the tensors of a file and, if `save_weights` wrote it, the model settings."""
    path = resolve_weights_path(source)
    with prefix_source_errors(source):
        is_pytorch = path.suffix.lower() in PYTORCH_SUFFIXES
        tensors, settings = (read_pth(path), None) if is_pytorch else read_safetensors(path)
    return {_WRAPPER_PATTERN.sub("", key): x for key, x in tensors.items()}, settings


def read_weights_file(source: str, network_name: str | None = None) -> WeightsFile:
    """Reads a file, and detects its layout.

    Args:
      source: a file, a directory that holds one, or a Hugging Face address.
      network_name: the network whose formats are tried first.
    """
    tensors, settings = read_tensors(source)
    if settings is not None:
        return WeightsFile(tensors, settings)
    formats = [
        (network_class.name, mapping)
        for network_class in sorted(NETWORKS, key=lambda cls: cls.name != network_name)
        if (main_mapping := vars(network_class).get("state_dict_mapping"))  # not an inherited one
        for mapping in (main_mapping, *main_mapping.alternatives)
    ]
    # Lightning adds "model.", which may also be a module of the format itself.
    unprefixed = {key.removeprefix("model."): x for key, x in tensors.items()}
    for state_dict, (name, mapping) in itertools.product((tensors, unprefixed), formats):
        if mapping.matches_keys(state_dict):
            with prefix_source_errors(f"{source}, read as {mapping.title}"):
                settings = {NETWORKS.setting: name} | mapping.infer_settings(state_dict)
                return WeightsFile(mapping.normalize_tensors(state_dict), settings, mapping)
    if network_name and any(path.startswith("params/") for path in tensors):
        return WeightsFile(tensors, {NETWORKS.setting: network_name})  # bare Flax tensors
    with prefix_source_errors(source):
        raise _make_layout_error(tensors, {mapping.title for _, mapping in formats})


def convert_tensors(
    file: WeightsFile, network: Network, source: str, skip: Collection[str] = ()
) -> Tensors:
    """Returns the tensors by Flax path. Bundled weights fill the modules that a state dict lacks.

    Args:
      file: the weights of `network`.
      network: determines the paths and shapes.
      source: the file's name in error messages.
      skip: modules that `file` may lack.
    """
    if (mapping := file.mapping) is None:
        return file.tensors
    bundled_tensors: Tensors = {}
    if bundled_path := network.get_bundled_weights_path():
        with prefix_source_errors(bundled_path):
            bundled_tensors, _ = read_safetensors(epath.Path(bundled_path))
    prompt_shapes = get_prompt_shapes(network)
    # One state dict tensor can hold two Flax tensors, so a skipped tensor is converted if present.
    shapes: Shapes = {
        path: shape
        for path, shape in {**get_expected_shapes(network), **prompt_shapes}.items()
        if mapping.get_key(path) in file.tensors
        or not (path in prompt_shapes or is_in_modules(path, *skip, *mapping.missing_modules))
    }
    with prefix_source_errors(f"{source}, read as {mapping.title}"):
        return mapping.from_torch(file.tensors, shapes) | bundled_tensors


def prefix_source_errors(source: object) -> contextlib.AbstractContextManager[None]:
    """Names the weights `source` in the message of any `InputError` raised in the block."""
    return prefix_errors(f"cannot use the weights {source}")


def _make_layout_error(state_dict: Tensors, known_titles: Iterable[str]) -> InputError:
    for network_class in NETWORKS:
        backbone = network_class.imagenet_backbone
        if backbone and backbone.mapping.matches_keys(state_dict):
            return InputError(
                f"it has the keys of {backbone.mapping.title}, which cannot track; "
                f"start training {network_class.name} from it with --weights imagenet:FILE"
            )
    example = f"the tensor {min(state_dict)}" if state_dict else "no tensors"
    return InputError(
        f"unknown layout, with {example}. The known layouts are: a vos-jax weights file; "
        + "; ".join(sorted(known_titles))
    )
