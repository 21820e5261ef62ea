"""Finds the training run that produced a source of weights."""

from pathlib import Path
from typing import Any

from data_pipelines.errors import InputError
from vos_jax.networks import NETWORKS
from vos_jax.weights.sources import SourceKind, classify_weights_source
from vos_jax.weights.workdir_format import (
    BEST_WEIGHTS,
    FREE_TO_CHANGE,
    find_workdir,
    list_checkpoints,
    read_recorded_settings,
)


def read_training_settings(source: str | None) -> dict[str, Any] | None:
    """Returns the `step` and the training settings of `source`, if it is in a work directory."""
    if source is None or not (kind := classify_weights_source(source)).is_local:
        return None
    path = Path(source).resolve()
    workdir = find_workdir(path)
    step: int | str
    if kind is SourceKind.CHECKPOINT:
        step = int(path.name)
    elif path.name == BEST_WEIGHTS:
        step = "best"
    else:
        step = int(steps[-1].name) if (steps := list_checkpoints(workdir)) else "last"
    try:
        settings = read_recorded_settings(workdir)
    except (InputError, OSError):  # config.json may be another program's
        return None
    if settings is None:
        return None
    exports_best = settings.get("export") == "best" and (workdir / BEST_WEIGHTS).exists()
    if exports_best and kind is not SourceKind.CHECKPOINT:
        step = "best"
    # Omit the settings that do not affect the trained weights.
    omitted_names = set(FREE_TO_CHANGE)
    network_name = settings.get(NETWORKS.setting, "")
    if network_name in NETWORKS and not settings.get("clip.unroll"):
        omitted_names.update(NETWORKS.create(network_name).tracking_settings)
    return {"step": step} | {k: v for k, v in settings.items() if k not in omitted_names}
