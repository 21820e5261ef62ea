"""Classifies and names the RUN arguments of `compare`."""

import os
from pathlib import Path
from typing import Literal, NamedTuple

from data_pipelines.errors import InputError
from vos_jax.comparison.runs import is_run_directory
from vos_jax.weights.file_names import has_weights_file
from vos_jax.weights.sources import SourceKind, classify_weights_source
from vos_jax.weights.workdir_format import BEST_WEIGHTS, WEIGHTS, is_checkpoint, list_checkpoints


class ComparisonInput(NamedTuple):
    """A classified RUN argument, or one checkpoint of it.

    Attributes:
      kind: "run" has scores, "masks" must be scored, and "weights" must be evaluated.
      source: a path or, for weights, anything that `load_weights` accepts.
      name: the label in the report.
    """

    kind: Literal["run", "masks", "weights"]
    source: str
    name: str


def find_inputs(
    sources: list[str], names: list[str], all_checkpoints: bool = False
) -> list[ComparisonInput]:
    """Classifies `sources`, and selects the weights of each training work directory.

    Args:
      sources: the RUN arguments.
      names: a label for each source. If empty, the labels are derived from the paths.
      all_checkpoints: select every retained checkpoint. Otherwise, select the one that validated
        best or, without validation, the latest.
    """
    if names and len(names) != len(sources):
        raise InputError(f"--names needs one name for each of the {len(sources)} runs")
    inputs = []
    for source, name in zip(sources, names or _derive_names(sources), strict=True):
        inputs += _expand_source(source, name, all_checkpoints)
    resolved_paths = [Path(item.source).resolve() for item in inputs]
    for item, path in zip(inputs, resolved_paths, strict=True):
        if resolved_paths.count(path) > 1:
            raise InputError(f"{item.source} is given twice")
    return inputs


def _expand_source(source: str, name: str, all_checkpoints: bool) -> list[ComparisonInput]:
    path = Path(source)
    if is_run_directory(path):
        return [ComparisonInput("run", source, name)]
    checkpoints = list_checkpoints(path)
    if checkpoints and all_checkpoints:
        return [ComparisonInput("weights", str(x), f"{name}@{x.name}") for x in checkpoints]
    if (path / BEST_WEIGHTS).is_file():
        return [ComparisonInput("weights", str(path / BEST_WEIGHTS), f"{name}@best")]
    if checkpoints:
        latest = path / WEIGHTS if (path / WEIGHTS).is_file() else checkpoints[-1]
        return [ComparisonInput("weights", str(latest), f"{name}@{checkpoints[-1].name}")]
    # Before `classify_weights_source`, which imports JAX for a name without a slash.
    if path.is_dir() and not is_checkpoint(path) and not has_weights_file(path):
        return [ComparisonInput("masks", source, name)]
    if path.is_dir() or classify_weights_source(source) is not SourceKind.UNKNOWN:
        return [ComparisonInput("weights", source, name)]
    raise InputError(f"{source} is not a run, a directory of masks, or weights")


def _derive_names(sources: list[str]) -> list[str]:
    """Returns the shortest suffix of each path that distinguishes it from the others."""
    paths = [_split_path(source) for source in sources]

    def find_unique_suffix(parts: tuple[str, ...]) -> tuple[str, ...]:
        other_paths = [other for other in paths if other != parts]
        for length in range(1, len(parts)):
            if all(other[-length:] != parts[-length:] for other in other_paths):
                return parts[-length:]
        return parts

    return ["/".join(find_unique_suffix(parts)) for parts in paths]


def _split_path(source: str) -> tuple[str, ...]:
    """Returns the parts of the absolute path; for a checkpoint, the last is `<workdir>@<step>`."""
    path = Path(os.path.normpath(Path(source).absolute()))  # symbolic links keep their names
    if is_checkpoint(path):
        workdir = path.parents[1]
        return (*workdir.parent.parts, f"{workdir.name}@{path.name}")
    return path.parts
