"""Reads PyTorch checkpoint files without running code from them."""

import io
import pickle
import zipfile
from typing import Any

import numpy as np
from etils import epath

from data_pipelines.errors import InputError
from vos_jax.networks.state_dict import Tensors
from vos_jax.weights.pytorch_legacy import (
    LegacyTensor,
    is_legacy_checkpoint,
    parse_legacy_checkpoint,
)

_STATE_DICT_KEYS = ("model", "state_dict", "model_state_dict")  # where training code stores it


def read_pth(path: epath.Path) -> Tensors:
    """Returns the state dict in a `torch.save` file (zip or legacy format), as float32."""
    data = path.read_bytes()
    try:
        tensors = (_read_legacy_format if is_legacy_checkpoint(data) else _read_zip_format)(data)
    except InputError:
        raise
    except pickle.UnpicklingError as error:
        raise InputError("refused: it is damaged, or holds objects that could run code") from error
    except Exception as error:  # a damaged file can raise any exception type
        raise InputError("not a PyTorch checkpoint, or a damaged one") from error
    return {str(key): x for key, x in tensors.items()}


def _read_legacy_format(data: bytes) -> Tensors:
    checkpoint, storages = parse_legacy_checkpoint(data)
    items = _get_state_dict(checkpoint).items()
    return {key: x.read_values(storages) for key, x in items if isinstance(x, LegacyTensor)}


def _read_zip_format(data: bytes) -> Tensors:
    _verify_archive(data)
    try:
        import torch
    except ImportError:
        raise InputError("reading this .pth needs PyTorch: pip install torch") from None
    # PyTorch is optional, so any release may be installed. Before 2.10, a crafted file could run
    # code despite `weights_only=True`.
    if torch.__version__ < "2.10":  # `TorchVersion` compares as a version
        raise InputError("only PyTorch 2.10 or later reads a .pth safely: pip install -U torch")

    # Training checkpoints also hold a loss and a seed, which may be NumPy scalars.
    scalar = np.float64(0).__reduce__()[0]
    dtypes = [type(np.dtype(name)) for name in ("float32", "float64", "int32", "int64")]
    allowed: list[Any] = [scalar, (scalar, "numpy.core.multiarray.scalar"), np.dtype, *dtypes]
    with torch.serialization.safe_globals(allowed):
        checkpoint = torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
    items = _get_state_dict(checkpoint).items()
    return {key: x.detach().float().numpy() for key, x in items if isinstance(x, torch.Tensor)}


def _get_state_dict(checkpoint: object) -> dict[str, Any]:
    if not isinstance(checkpoint, dict):
        raise InputError("it holds no state dict")
    nested_keys = (key for key in _STATE_DICT_KEYS if isinstance(checkpoint.get(key), dict))
    return checkpoint[key] if (key := next(nested_keys, None)) else checkpoint


def _verify_archive(data: bytes) -> None:
    """Raises BadZipFile if a member fails its CRC, which PyTorch ignores."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        for member in archive.infolist():
            if member.CRC:  # `torch.save` can be configured to write 0
                archive.read(member)
