"""Several hosts as one job, through `jax.distributed`. Shared by training and evaluation.

JAX is imported inside the functions, because the command line imports this module for `--help`.
"""

import atexit
import contextlib
import ipaddress
import itertools
import json
import os
import socket
import sys
from collections.abc import Iterator, Sequence
from typing import Any

from data_pipelines.errors import InputError
from vos_jax.runtime.process_exit import exit_immediately

_BARRIER_TIMEOUT_MS = 7 * 24 * 3600 * 1000  # a dead host is detected by JAX's heartbeat instead
_EXIT_BARRIER_TIMEOUT_MS = 10_000
_GATHER_BLOCK_BYTES = 4096  # payloads are padded to a multiple, so that few shapes compile
_SYNCHRONIZED_ATTRIBUTE = "is_raised_on_every_host"  # set on the errors of `synchronize_hosts`
_barrier_indices = itertools.count()


def initialize_distributed(
    coordinator: str | None,
    num_processes: int | None = None,
    process_id: int | None = None,
    local_device_ids: Sequence[int] | None = None,
) -> None:
    """Connects to the other hosts, if there is a coordinator. Call it before JAX uses a device.

    Args:
      coordinator: "HOST:PORT" of process 0; None for a single process; or "auto". Only "auto"
        lets JAX detect a cluster, which may query a cloud's metadata server.
      num_processes: the number of hosts.
      process_id: this host's index.
      local_device_ids: the GPUs of this machine that this process uses. By default it uses all
        visible ones, or one per process if a loopback coordinator shows that they share a machine.
    """
    import jax

    if coordinator is None:
        if (num_processes, process_id, local_device_ids) != (None, None, None):
            raise InputError(
                "--num-processes, --process-id and --local-device-ids need --coordinator HOST:PORT"
            )
        return
    # The preemption service installs a SIGTERM handler that does not end the process.
    jax.config.update("jax_enable_preemption_service", False)
    if coordinator == "auto":
        try:
            jax.distributed.initialize(None, num_processes, process_id, local_device_ids)
        except ValueError as error:
            raise InputError(f"found no cluster; pass --coordinator HOST:PORT ({error})") from None
        return
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"--coordinator must be HOST:PORT or auto, not {coordinator!r}")
    if num_processes is None or process_id is None or not 0 <= process_id < num_processes:
        raise InputError("--coordinator needs --num-processes N, and --process-id from 0 to N - 1")
    has_assignment = local_device_ids is not None or any(
        name in os.environ for name in ("CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS")
    )
    if num_processes > 1 and _is_loopback(host) and not has_assignment:
        local_device_ids = [process_id]
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        local_device_ids=local_device_ids,
        cluster_detection_method="deactivate",
        coordinator_bind_address=_get_bind_address(host, port) if process_id == 0 else None,
    )


def is_primary_host() -> bool:
    """Returns whether this is process 0, which writes the files that all hosts share."""
    import jax

    return jax.process_index() == 0


@contextlib.contextmanager
def synchronize_hosts(name: str) -> Iterator[None]:
    """Makes every host exit the block together, and raise if the block raised on any host.

    Every host must enter the same blocks in the same order. Do not nest them, and run no
    collective inside one: a host that fails earlier would not take part.

    Args:
      name: identifies the barrier in JAX's error messages.

    Raises:
      InputError: "host N: ...", for the first host that failed. A host that raised anything but an
        InputError or OSError re-raises that instead, to keep its traceback.
    """
    if not _is_distributed():
        yield
        return
    import jax

    local_error, message = None, None
    try:
        yield
    except Exception as error:
        is_expected = isinstance(error, (InputError, OSError))
        local_error = None if is_expected else error
        error_type = "" if is_expected else f"{type(error).__name__}: "
        message = f"host {jax.process_index()}: {error_type}{error}"
    # A collective alone would time out if one host arrives minutes after the others.
    _wait_at_barrier(f"{name}-{next(_barrier_indices)}", _BARRIER_TIMEOUT_MS)
    if messages := list(filter(None, gather_from_hosts(message))):
        raised_error = local_error or InputError(messages[0])
        setattr(raised_error, _SYNCHRONIZED_ATTRIBUTE, True)
        raise raised_error


def gather_from_hosts(value: Any) -> list[Any]:
    """Returns every host's JSON-serializable `value`, decoded, in process order.

    This is a collective with a short timeout: call it directly after `synchronize_hosts`.
    """
    payload = json.dumps(value).encode()
    if not _is_distributed():
        return [json.loads(payload)]
    import numpy as np
    from jax.experimental.multihost_utils import process_allgather

    block_count = np.int32([-(-len(payload) // _GATHER_BLOCK_BYTES)])
    size = int(process_allgather(block_count, tiled=True).max()) * _GATHER_BLOCK_BYTES
    rows = process_allgather(np.frombuffer(payload.ljust(size), np.uint8)[None], tiled=True)
    return [json.loads(row.tobytes()) for row in rows]


@contextlib.contextmanager
def abort_on_local_failure() -> Iterator[None]:
    """Makes the process exit without waiting for the others, if the block raises only on this host.

    At exit, JAX waits five minutes for the other hosts, which may be blocked in a collective that
    this host will never join. Once it has exited, that collective fails, or JAX's heartbeat timeout
    ends them. Use it around a whole command, outside `synchronize_hosts`.
    """
    try:
        yield
    except BaseException as error:
        if _is_distributed() and not getattr(error, _SYNCHRONIZED_ATTRIBUTE, False):
            try:  # every host arrives if the error is common to all, as an invalid setting is
                _wait_at_barrier("failed", _EXIT_BARRIER_TIMEOUT_MS)
            except RuntimeError:
                atexit.register(exit_immediately, 1)  # runs before JAX's earlier handler
        raise


def _is_distributed() -> bool:
    jax = sys.modules.get("jax")
    return jax is not None and jax.distributed.is_initialized() and jax.process_count() > 1


def _wait_at_barrier(key: str, timeout_ms: int) -> None:
    from orbax.checkpoint.multihost import get_barrier_sync_fn

    get_barrier_sync_fn()(key=key, timeout_ms=timeout_ms)


def _get_bind_address(host: str, port: str) -> str | None:
    """Returns the address for the coordinator to listen on, or None for JAX's: every interface.

    A cloud maps a public address to the machine by NAT, so that it cannot be bound. Debian maps a
    machine's own name to a loopback address, which other machines cannot reach.
    """
    if bind_address := os.environ.get("JAX_COORDINATOR_BIND_ADDRESS"):
        return bind_address
    if _is_loopback(host):
        return f"{host}:{port}"
    if literal := _parse_address(host):
        return None if literal.is_global else f"{host}:{port}"
    try:
        entries = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except socket.gaierror as error:
        raise InputError(f"--coordinator: cannot resolve {host!r} ({error})") from None
    addresses = [ipaddress.ip_address(entry[4][0]) for entry in entries]
    is_private = not any(address.is_global or address.is_loopback for address in addresses)
    return f"{host}:{port}" if is_private else None


def _is_loopback(host: str) -> bool:
    address = _parse_address(host)
    return address.is_loopback if address else host == "localhost"


def _parse_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return None
