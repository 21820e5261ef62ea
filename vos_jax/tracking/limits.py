"""The limits on a tracker's frame size, object count and memory."""

import math
import os
from pathlib import Path
from typing import Any

import jax

from data_pipelines.errors import InputError, format_size
from vos_jax.bank import Bank
from vos_jax.types import Size

MAX_OBJECTS = 255  # the limit of a palette PNG
MAX_SIDE = 16_384  # pixels; the limit of the overlay's encoder
# A container's memory limit, under cgroups 2 and 1. Without a limit, the first file holds "max".
_MEMORY_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def check_limits(size: Size, object_count: int) -> None:
    """Raises InputError if the frames' `size` or `object_count` exceeds its limit."""
    if object_count > MAX_OBJECTS:
        raise InputError(
            f"{object_count} objects are too many; the limit is {MAX_OBJECTS}, "
            "so track them in groups"
        )
    if max(size) > MAX_SIDE:
        raise InputError(
            f"frames of {format_size(size)} are too large; the limit is {MAX_SIDE} pixels a side, "
            "so downscale them and their masks"
        )


def check_memory(bank: Bank, device: Any) -> None:
    """Raises InputError if `bank` exceeds half the memory of `device`.

    Adding an object allocates a second copy. Only the shapes and dtypes of `bank` are read.
    """
    required_bytes = sum(math.prod(x.shape) * x.dtype.itemsize for x in jax.tree.leaves(bank))
    max_bytes = _get_memory_bytes(device) // 2
    if required_bytes > max_bytes:
        raise InputError(
            f"the bank would take {required_bytes / 1e9:.3g} GB, and the limit is half of the "
            f"memory, {max_bytes / 1e9:.3g} GB; lower bank.budget"
        )


def _get_memory_bytes(device: Any) -> int:
    """A CPU device reports no limit, so it has the machine's or the container's memory."""
    if device_bytes := (device.memory_stats() or {}).get("bytes_limit"):
        return device_bytes
    machine_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    limits = [file.read_text().strip() for file in map(Path, _MEMORY_LIMITS) if file.is_file()]
    return min([machine_bytes, *map(int, filter(str.isdecimal, limits))])
