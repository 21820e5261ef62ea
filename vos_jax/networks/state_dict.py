"""Converts between PyTorch state dicts and Flax tensors: names, axis orders and shapes."""

import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from data_pipelines.errors import InputError

type Tensors = dict[str, np.ndarray]
type Shapes = Mapping[str, tuple[int, ...]]

# By rank. Flax kernels are [..., in, out], and PyTorch's are [out, in, ...].
_TO_TORCH_AXES = {2: (1, 0), 4: (3, 2, 0, 1)}
_LEAF_RENAMES = (
    (r"[./_](kernel|scale)$", ".weight"),
    (r"_bias$", ".bias"),
    (r"/mean$", ".running_mean"),
    (r"/variance$", ".running_var"),
)


@dataclasses.dataclass(frozen=True)
class StateDictMapping:
    """Maps a network's Flax paths to the keys of another project's state dict.

    Attributes:
      title: the checkpoint format's name in error messages.
      signature_pattern: a state dict is in this format if any key matches.
      renames: (pattern, replacement) pairs, applied in order, that turn a path into a key.
      unused_pattern: matches the keys that the network does not need.
      singleton_axes: by key, the axes of size 1 that only the state dict has.
      second_half_pattern: matches the kernels that hold the second half of the input channels of a
        state dict's kernel.
      missing_modules: the network's modules that the format does not have.
      normalize_tensors: rewrites a state dict before its keys are mapped, for differences that are
        not renames, such as the tensors that an earlier version of the format lacks.
      infer_settings: returns the `network.*` settings that a state dict's shapes imply.
      alternatives: other formats of the same network's checkpoints.
    """

    title: str
    signature_pattern: str
    renames: Sequence[tuple[str, str]]
    unused_pattern: str
    singleton_axes: Mapping[str, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    second_half_pattern: str = "$^"
    missing_modules: tuple[str, ...] = ()
    normalize_tensors: Callable[[Tensors], Tensors] = dict
    infer_settings: Callable[[Tensors], dict[str, Any]] = lambda _: {}
    alternatives: Sequence["StateDictMapping"] = ()

    def matches_keys(self, keys: Iterable[str]) -> bool:
        """Returns whether a state dict with `keys` is in this format."""
        return any(re.search(self.signature_pattern, key) for key in keys)

    def get_key(self, path: str) -> str:
        """Returns the state dict key of a Flax `path`, such as `params/key/kernel`."""
        key = path.partition("/")[2]
        for pattern, replacement in (*_LEAF_RENAMES, ("/", "."), *self.renames):
            key = re.sub(pattern, replacement, key)
        return key

    def from_torch(self, state_dict: Tensors, shapes: Shapes) -> Tensors:
        """Converts `state_dict` to float32 tensors with the paths and shapes in `shapes`.

        Raises:
          InputError: if a tensor is missing, has the wrong shape, or is unexpected.
        """
        dummies = {path: np.broadcast_to(np.uint8(0), shape) for path, shape in shapes.items()}
        check_shapes(state_dict, {key: x.shape for key, x in self.to_torch(dummies).items()})
        paths_by_key = self._group_paths(shapes)
        for key in state_dict:
            if key not in paths_by_key and not re.search(self.unused_pattern, key):
                raise InputError(f"tensor {key} is not part of this network")
        tensors = {}
        for key, paths in paths_by_key.items():
            x = state_dict[key].astype(np.float32, copy=False)
            if paths[0].endswith("kernel"):
                x = x.transpose(np.argsort(_TO_TORCH_AXES[x.ndim]).tolist())
            for path, part in zip(paths, np.split(x, 2, -2) if paths[1:] else [x], strict=True):
                tensors[path] = np.ascontiguousarray(part).reshape(shapes[path])
        return tensors

    def to_torch(self, tensors: Tensors) -> Tensors:
        """Converts `tensors`, by Flax path, to a state dict."""
        state_dict = {}
        for key, paths in self._group_paths(tensors).items():
            x = np.concatenate([tensors[p] for p in paths], -2) if paths[1:] else tensors[paths[0]]
            if paths[0].endswith("kernel"):
                x = x.transpose(_TO_TORCH_AXES[x.ndim])
            state_dict[key] = np.expand_dims(x, self.singleton_axes.get(key, ()))
        return state_dict

    def _group_paths(self, paths: Iterable[str]) -> dict[str, list[str]]:
        paths_by_key: dict[str, list[str]] = {}
        for path in sorted(paths, key=lambda path: bool(re.search(self.second_half_pattern, path))):
            paths_by_key.setdefault(self.get_key(path), []).append(path)
        return paths_by_key


def check_shapes(tensors: Tensors, shapes: Shapes) -> None:
    """Raises InputError for the first name in `shapes` that `tensors` lacks or has misshapen."""
    if missing := [name for name in shapes if name not in tensors]:
        suffix = f" (and {len(missing) - 1} more)" if missing[1:] else ""
        raise InputError(f"tensor {missing[0]} is missing{suffix}")
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise InputError(f"tensor {name} has the shape {tensors[name].shape}, not {shape}")
