"""A tracker's file: safetensors, with a version, the source of its weights and a checksum.

The state is stored by pytree path, so a network or a policy may keep any arrays.
"""

import contextlib
import dataclasses
import json
import os
from typing import Any

import jax
import numpy as np
import safetensors.numpy
from etils import epath

from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.storage.versioning import StoredFormat
from vos_jax.inference import State
from vos_jax.networks import Network
from vos_jax.types import PathLike
from vos_jax.weights import migrations
from vos_jax.weights.storage import Tensors, check_shapes, compute_digest, unpack_safetensors

# Version 3 changed only the tensors, which `_migrate_tensors` converts.
FORMAT = StoredFormat(
    "saved tracker", migrations=(lambda record: record | {"reserved_slots": 0}, dict)
)
_HEADER_KEY = "vos-jax-tracker"
_ROWS_KEY = "rows"  # int32 [entry, 2]: the slot and the row of each valid entry of the bank


@dataclasses.dataclass(frozen=True)
class SavedTracker:
    """All that a tracker needs to continue, except for the weights.

    Attributes:
      weights: the source for `load_weights`, or None if they came from no file.
      weights_sha256: the digest of their tensors.
      settings: the model's settings, by dotted name.
      ids: the tracked objects, in slot order.
      size: the frames' height and width, or None before the first frame.
      frames: the number of frames taken.
      reserved_slots: the `objects` of `Tracker.reserve`, or 0.
      tensors: from `serialize_state`.
      notes: any JSON value of the writer's.
    """

    weights: str | None
    weights_sha256: str
    settings: dict[str, Any]
    ids: list[int]
    size: list[int] | None
    frames: int
    reserved_slots: int
    tensors: Tensors = dataclasses.field(repr=False)
    notes: Any = None


def write_tracker(path: PathLike, saved: SavedTracker) -> None:
    """Writes `saved` to `path`, atomically."""
    header = FORMAT.add_version(vars(saved))
    del header["tensors"]
    header["sha256"] = compute_digest(saved.tensors, header)
    metadata = {_HEADER_KEY: json.dumps(header)}
    write_file_atomically(path, safetensors.numpy.save(saved.tensors, metadata))


def read_tracker(path: PathLike) -> SavedTracker:
    """Reads and verifies a file of any released version."""
    if not epath.Path(path).is_file():
        raise InputError("there is no such file")
    tensors, stored_header = unpack_safetensors(epath.Path(path).read_bytes(), _HEADER_KEY)
    if stored_header is None:
        raise InputError("it is not a saved tracker")
    checksum = stored_header.pop("sha256", None)
    header = FORMAT.migrate_record(stored_header)
    if checksum != compute_digest(tensors, stored_header):
        raise InputError("the file is damaged: it does not match its checksum")
    del header["version"]
    header["settings"] = migrations.migrate_settings(header["settings"])
    return SavedTracker(tensors=tensors, **header)


def prefix_restore_errors(path: PathLike) -> contextlib.AbstractContextManager[None]:
    """Returns a context that adds `path` to the message of any InputError."""
    return prefix_errors(f"cannot restore the tracker {os.fspath(path)}")


def serialize_state(state: State) -> Tensors:
    """Returns the arrays of `state` by path. The bank's hold only the valid entries.

    The entries' rows are stored too, because the rounding of sums depends on their order.
    """
    valid = np.asarray(state.bank.valid)
    tensors = {_ROWS_KEY: np.argwhere(valid).astype(np.int32, order="C")}
    for path, leaf in jax.tree.leaves_with_path(state):
        array = np.asarray(leaf)[valid] if _is_in_bank(path) else np.array(leaf, order="C")
        tensors[_format_path(path)] = array.view(_get_storage_dtype(array.dtype))
    return tensors


def deserialize_state(tensors: Tensors, like: State, network: Network) -> State:
    """Returns the state of `network` in `tensors` as NumPy, in the shapes and dtypes of `like`."""
    tensors = _migrate_tensors(tensors, like, network)
    leaves, entry_count = jax.tree.leaves_with_path(like), len(tensors[_ROWS_KEY])
    shapes = {
        _format_path(path): (entry_count, *x.shape[2:]) if _is_in_bank(path) else x.shape
        for path, x in leaves
    }
    check_shapes(tensors, shapes)
    is_compatible = (
        tensors.keys() == {_ROWS_KEY, *shapes}
        and all(tensors[_format_path(p)].dtype == _get_storage_dtype(x.dtype) for p, x in leaves)
        and (tensors[_ROWS_KEY] < like.bank.valid.shape).all()
    )
    if not is_compatible:
        raise InputError("its state does not have the arrays of this release's network and bank")

    def restore_array(path: tuple, leaf: Any) -> np.ndarray:
        array = np.zeros(leaf.shape, leaf.dtype)
        index = tuple(tensors[_ROWS_KEY].T) if _is_in_bank(path) else ...
        array[index] = tensors[_format_path(path)].view(leaf.dtype)
        return array

    return jax.tree.map_with_path(restore_array, like)


def _migrate_tensors(tensors: Tensors, like: State, network: Network) -> Tensors:
    """Converts the tensors of an earlier version, which had one window for all objects."""
    if "window" in tensors and tensors["window"].shape == (2, 2):
        tensors = tensors | {
            "window": np.broadcast_to(tensors["window"], like.window.shape),
            "missed_frames": np.zeros(like.missed_frames.shape, np.int32),
            "boxes": np.zeros(like.boxes.shape, np.float32),
            "areas": np.zeros(like.areas.shape, np.float32),
            "overlaps": np.zeros(like.overlaps.shape, bool),
        }
    prefix = "network/"
    state = {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
    others = {name: x for name, x in tensors.items() if not name.startswith(prefix)}
    return others | {prefix + name: x for name, x in network.migrate_state(state).items()}


def _format_path(path: tuple) -> str:
    return jax.tree_util.keystr(path, simple=True, separator="/")


def _is_in_bank(path: tuple) -> bool:
    return _format_path(path[:1]) == "bank"


def _get_storage_dtype(dtype: np.dtype) -> np.dtype:
    """A dtype that NumPy lacks, such as bfloat16, is stored as unsigned integers of its width."""
    return np.dtype(f"u{dtype.itemsize}") if dtype.kind == "V" else dtype
