"""Classifies a `--weights` string, and resolves it to a file. Importing this loads no JAX."""

import enum
import os
import re
from pathlib import Path
from typing import Any

from etils import epath

from data_pipelines.errors import InputError, prefix_errors
from vos_jax.weights import hub
from vos_jax.weights.file_names import WEIGHTS_SUFFIXES, find_weights_file, has_weights_file
from vos_jax.weights.workdir_format import WEIGHTS, is_checkpoint

_HUB_PREFIXES = ("hf://", "http://", "https://")
_REPOSITORY_NAME_PATTERN = r"\w[\w.-]*/\w[\w.-]*"


class SourceKind(enum.Enum):
    """What a `--weights` string refers to."""

    PRESET = enum.auto()  # a name in a network's `presets`; it takes precedence over a local path
    HUB = enum.auto()  # a Hugging Face address or repository name, validated when it is resolved
    BUCKET = enum.auto()  # another URL, such as gs://, of a file or a work directory
    CHECKPOINT = enum.auto()  # a local WORKDIR/checkpoints/STEP
    WORKDIR = enum.auto()  # a local directory that has a weights.safetensors
    SNAPSHOT = enum.auto()  # a local directory with other weights files, such as a repository's
    FILE = enum.auto()  # an existing local file, of any format
    UNKNOWN = enum.auto()  # none of these: a missing path, or a directory without weights

    @property
    def is_local(self) -> bool:
        return self.name in ("CHECKPOINT", "WORKDIR", "SNAPSHOT", "FILE")


def classify_weights_source(source: str | os.PathLike[str]) -> SourceKind:
    """Returns the kind of `source`, without opening a file or a connection.

    A `source` without a slash could be a preset, so for it this imports the networks, and JAX.
    """
    source = os.fspath(source)
    if source.startswith(_HUB_PREFIXES):
        return SourceKind.HUB
    if "://" in source:
        return SourceKind.BUCKET
    if "/" not in source and source in get_presets():
        return SourceKind.PRESET
    path = Path(source)
    if path.is_dir():
        if is_checkpoint(path):
            return SourceKind.CHECKPOINT
        if (path / WEIGHTS).exists():
            return SourceKind.WORKDIR
        return SourceKind.SNAPSHOT if has_weights_file(path) else SourceKind.UNKNOWN
    if path.exists():
        return SourceKind.FILE
    # A mistyped path is not sent to the Hub if its directory exists, or if it has a file's suffix.
    is_path = path.parent.exists() or source.lower().endswith(WEIGHTS_SUFFIXES)
    is_repository = not is_path and re.fullmatch(_REPOSITORY_NAME_PATTERN, source)
    return SourceKind.HUB if is_repository else SourceKind.UNKNOWN


def get_presets() -> dict[str, dict[str, Any]]:
    """Returns the model settings of every registered network's presets, by preset name."""
    from vos_jax.networks import NETWORKS

    return {
        name: {NETWORKS.setting: network_class.name, **settings}
        for network_class in NETWORKS
        for name, settings in vars(network_class).get("presets", {}).items()
    }


def resolve_weights_path(source: str) -> epath.Path:
    """Returns the file of a path, a directory or a Hugging Face address, which it downloads.

    Raises:
      InputError: if the file does not exist, or its download fails.
    """
    kind = classify_weights_source(source)
    if source.startswith(_HUB_PREFIXES):
        return epath.Path(hub.download_weights(source))
    if kind is SourceKind.HUB:
        with prefix_errors(f"no such weights: {source} is not a local path"):
            return epath.Path(hub.download_weights(f"hf://{source}"))
    path = epath.Path(source)
    if kind is SourceKind.SNAPSHOT:
        with prefix_errors(f"cannot use the weights {source}"):
            path = epath.Path(find_weights_file(Path(source)))
    elif path.is_dir():
        path /= WEIGHTS
    if not path.exists():
        raise InputError(
            f"no such weights: {path}. Give a preset ({', '.join(get_presets())}), a file, a "
            "training work directory or one of its checkpoints, or a Hugging Face repository"
        )
    return path
