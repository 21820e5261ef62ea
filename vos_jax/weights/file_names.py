"""Recognizes weights files by name, in a directory or a repository."""

from collections.abc import Collection
from pathlib import Path

from data_pipelines.errors import InputError
from vos_jax.weights.workdir_format import WEIGHTS

PYTORCH_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin", ".torch")
WEIGHTS_SUFFIXES = (".safetensors", *PYTORCH_SUFFIXES)
STANDARD_NAMES = (WEIGHTS, "model.safetensors")  # ours, and that of transformers and timm


def select_weights_file(names: Collection[str]) -> str:
    """Returns the first of `STANDARD_NAMES` in `names`, or else the only weights file."""
    candidates = [name for name in STANDARD_NAMES if name in names][:1] or sorted(
        name for name in names if name.lower().endswith(WEIGHTS_SUFFIXES)
    )
    if not candidates:
        raise InputError(f"it has no weights file ({', '.join(WEIGHTS_SUFFIXES)})")
    if len(candidates) > 1:
        raise InputError(f"it has several weights files; append one of /{', /'.join(candidates)}")
    return candidates[0]


def find_weights_file(directory: Path) -> Path:
    """Returns the file in `directory` that `select_weights_file` selects."""
    return directory / select_weights_file([path.name for path in directory.iterdir()])


def has_weights_file(directory: Path) -> bool:
    return any(path.suffix.lower() in WEIGHTS_SUFFIXES for path in directory.iterdir())
