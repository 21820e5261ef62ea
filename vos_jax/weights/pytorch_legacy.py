"""Reads `torch.save`'s legacy format, the default before PyTorch 1.6, without running code.

PyTorch 2.16 reads this format only with `weights_only=False`, which can run code from the file.
The format is five pickles (a magic number, a version, system information, the checkpoint and its
storage keys), then each storage as an 8-byte element count and little-endian values.
"""

import collections
import io
import pickle
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

# A pickle of `torch.serialization.MAGIC_NUMBER` contains these bytes, under any binary protocol.
_MAGIC_BYTES = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_STORAGE_DTYPES: dict[str, Any] = {
    "DoubleStorage": "<f8",
    "FloatStorage": "<f4",
    "HalfStorage": "<f2",
    "BFloat16Storage": jnp.bfloat16,
    "LongStorage": "<i8",
    "IntStorage": "<i4",
    "ShortStorage": "<i2",
    "CharStorage": "i1",
    "ByteStorage": "u1",
    "BoolStorage": "?",
}
# Training metadata, such as the loss and a scheduler's state. These are never imported or called.
_IGNORED_GLOBALS = {
    "numpy.dtype",
    "numpy.core.multiarray.scalar",
    "numpy._core.multiarray.scalar",
    "_codecs.encode",
    "collections.Counter",
    "__builtin__.set",
    "builtins.set",
    "torch.Size",
    "torch.device",
}

type _StorageSpecs = dict[str, tuple[np.dtype, int]]  # the dtype and the element count, by key


class LegacyTensor(NamedTuple):
    """A strided view of a storage. The offset and the strides count elements."""

    storage_key: str
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    def read_values(self, storages: dict[str, np.ndarray]) -> np.ndarray:
        """Returns a read-only float32 array, which takes no more memory than its storage's values.

        Raises:
          ValueError: if the view is malformed, or exceeds its storage.
        """
        if not all(type(x) is int and x >= 0 for x in (self.offset, *self.shape, *self.strides)):
            raise ValueError("the offset, sizes and strides must be non-negative integers")
        axes = list(zip(self.shape, self.strides, strict=True))
        if 0 in self.shape:
            return np.empty(self.shape, np.float32)
        # NumPy's own bounds check can overflow, and is skipped for an empty buffer.
        end = self.offset + sum((size - 1) * stride for size, stride in axes) + 1
        storage = storages[self.storage_key]
        if end > storage.size:
            raise ValueError(f"the view needs {end} elements, and its storage has {storage.size}")
        values = storage[self.offset : end].astype(np.float32)
        byte_strides = [stride * values.itemsize for stride in self.strides]
        return np.lib.stride_tricks.as_strided(values, self.shape, byte_strides, writeable=False)


def is_legacy_checkpoint(data: bytes) -> bool:
    """Returns whether `data` starts with the legacy format's magic number."""
    return _MAGIC_BYTES in data[:32]


def parse_legacy_checkpoint(data: bytes) -> tuple[Any, dict[str, np.ndarray]]:
    """Returns the checkpoint, in which each tensor is a `LegacyTensor`, and the storages by key.

    Raises:
      pickle.UnpicklingError: if the file refers to any class or function that is not listed here.
      ValueError: if a storage is truncated, or its size differs from the one that the pickle has.
    """
    file = io.BytesIO(data)
    specs: _StorageSpecs = {}
    *_, checkpoint, storage_keys = (_RestrictedUnpickler(file, specs).load() for _ in range(5))
    storages, offset = {}, file.tell()
    for key in storage_keys:
        dtype, expected_count = specs[key]
        count = int.from_bytes(data[offset : offset + 8], "little")
        if count != expected_count or offset + 8 + count * dtype.itemsize > len(data):
            raise ValueError(f"storage {key} does not hold {expected_count} elements")
        storages[key] = np.frombuffer(data, dtype, count, offset + 8)
        offset += 8 + storages[key].nbytes
    return checkpoint, storages


class _RestrictedUnpickler(pickle.Unpickler):
    """Resolves no global by import. Records each storage reference in `specs`."""

    def __init__(self, file: io.BytesIO, specs: _StorageSpecs) -> None:
        super().__init__(file)
        self._specs = specs

    def find_class(self, module: str, name: str) -> Any:
        # A pickle can set attributes of what this returns, so each function is a new object.
        qualified_name = f"{module}.{name}"
        if qualified_name == "collections.OrderedDict":
            return collections.OrderedDict
        if qualified_name in ("torch._utils._rebuild_tensor", "torch._utils._rebuild_tensor_v2"):
            return lambda *arguments: LegacyTensor(*arguments[:4])
        if qualified_name == "torch._utils._rebuild_parameter":
            return lambda tensor, *_: tensor
        if module == "torch" and name in _STORAGE_DTYPES:
            return name
        if qualified_name in _IGNORED_GLOBALS:
            return lambda *_: _IgnoredValue()
        raise pickle.UnpicklingError(f"{qualified_name} is not allowed")

    def persistent_load(self, pid: Any) -> str:
        _, storage_type, key, _device, count, view_metadata = pid
        if view_metadata is not None:
            raise ValueError("views of storages are not supported")
        self._specs[key] = np.dtype(_STORAGE_DTYPES[storage_type]), count
        return key


class _IgnoredValue:
    def __setstate__(self, state: object) -> None:
        pass
