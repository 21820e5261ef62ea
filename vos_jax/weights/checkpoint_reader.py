"""Read-only access to a training checkpoint, `WORKDIR/checkpoints/STEP`.

Nothing here writes, deletes or waits for another host, so the run may still be training.
"""

import contextlib
import json
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
from etils import epath
from flax.traverse_util import unflatten_dict

from data_pipelines.errors import InputError
from vos_jax.types import Variables

METADATA_FILE = "metrics/metrics"  # JSON, which Orbax writes once, as part of the step
_STATE_ITEM = "default"
_VARIABLE_FIELDS = ("trained", "fixed")
_STATE_FIELDS = ("step", *_VARIABLE_FIELDS, "optimizer")  # in the order of their checksum


def read_checkpoint_variables(path: str | os.PathLike[str]) -> Variables:
    """Returns the network's variables in the checkpoint at `path`, as NumPy arrays.

    Raises:
      InputError: if the checkpoint is incomplete, or does not match its checksum.
    """
    import orbax.checkpoint as ocp

    directory = epath.Path(path if "://" in os.fspath(path) else Path(path).resolve())
    with (
        _convert_read_errors(directory),
        contextlib.closing(ocp.PyTreeCheckpointHandler()) as handler,
    ):
        checksums = read_checkpoint_metadata(directory)
        # Version 1 has only the checksum of the whole state, so its optimizer state is read too.
        key = "variables_crc32" if "variables_crc32" in checksums else "crc32"
        fields = _STATE_FIELDS if key == "crc32" else _VARIABLE_FIELDS
        structure = handler.metadata(directory / _STATE_ITEM).tree
        target = {field: structure[field] for field in fields}
        restore_args = jax.tree.map(lambda _: ocp.RestoreArgs(restore_type=np.ndarray), target)
        arguments = ocp.args.PyTreeRestore(target, restore_args, partial_restore=True)
        state = handler.restore(directory / _STATE_ITEM, args=arguments)
        _verify_checksum([state[field] for field in fields], checksums[key])
    return unflatten_dict({**state["trained"], **state["fixed"]}, sep=".")


def read_checkpoint_state[T](directory: epath.Path, target: T) -> T:
    """Returns the whole training state in `directory`, with the structure and shapes of `target`.

    Raises:
      InputError: if the checkpoint is incomplete, or does not match its checksum.
    """
    import orbax.checkpoint as ocp

    with (
        _convert_read_errors(directory),
        contextlib.closing(ocp.StandardCheckpointHandler()) as handler,
    ):
        state = handler.restore(directory / _STATE_ITEM, args=ocp.args.StandardRestore(target))
        _verify_checksum(state, read_checkpoint_metadata(directory)["crc32"])
    return state


def read_checkpoint_metadata(directory: epath.Path) -> dict[str, Any]:
    """Returns the checksums of the checkpoint in `directory` and, in version 1, its score."""
    try:
        metadata = json.loads((directory / METADATA_FILE).read_bytes())
        if not isinstance(metadata["crc32"], int):
            raise ValueError("crc32 is not an integer")
    except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
        raise InputError(
            f"{directory} has a damaged {METADATA_FILE} ({error}); delete that step"
        ) from error
    return metadata


def compute_checksum(tree: Any) -> int:
    """Returns the CRC-32 of the leaves of `tree`, in pytree order."""
    checksum = 0
    for leaf in jax.tree.leaves(tree):
        checksum = zlib.crc32(np.asarray(leaf).tobytes(), checksum)
    return checksum


def _verify_checksum(tree: Any, expected_checksum: int) -> None:
    # Orbax detects a truncated file, but not changed values.
    if compute_checksum(tree) != expected_checksum:
        raise ValueError("its arrays do not match their checksum")


@contextlib.contextmanager
def _convert_read_errors(directory: epath.Path) -> Iterator[None]:
    try:
        yield
    except (InputError, MemoryError):
        raise
    except Exception as error:  # Orbax raises several types for a damaged file, including this
        raise InputError(
            f"cannot read the checkpoint {directory} ({str(error)[:120]}); "
            "if it is damaged, delete it to use an earlier one"
        ) from error
