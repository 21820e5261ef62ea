"""Selects the code path for the device that will run the traced program.

The selection is a trace-time context that is part of `jax.jit`'s cache key. Outside any context,
code takes the accelerator path in full precision, which is correct on every device.
"""

import contextlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax


class Target(NamedTuple):
    """The properties of a device that the code paths depend on.

    Attributes:
      is_cpu: whether data-dependent loops and conditionals are cheap. On an accelerator each
        iteration and each branch synchronizes with the host.
      has_bfloat16: whether the device has matrix units for bfloat16.
    """

    is_cpu: bool
    has_bfloat16: bool = False


_TARGET = jax.make_user_context(None)


def describe_device(device: Any) -> Target:
    """Returns the `Target` of a `jax.Device`."""
    if device.platform != "gpu":
        return Target(is_cpu=device.platform == "cpu", has_bfloat16=device.platform == "tpu")
    # NVIDIA reports a number such as "7.5" (T4) or "9.0" (H100), and AMD a name such as "gfx942".
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    return Target(is_cpu=False, has_bfloat16=major.isdecimal() and int(major) >= 8)


def use_target(target: Target) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which traced code takes the paths for `target`."""
    return _TARGET(target)


def use_device(device: Any) -> contextlib.AbstractContextManager[Any]:
    """Returns a context in which traced code takes the paths for a `jax.Device`."""
    return use_target(describe_device(device))


def get_target() -> Target:
    """Returns the target of the innermost context."""
    return _TARGET.value or Target(is_cpu=False)


def is_cpu_target() -> bool:
    """Returns whether to trace the paths that are tuned for CPUs."""
    return get_target().is_cpu


def get_scan_unroll() -> int:
    """Returns `unroll` for a short `lax.scan`: a loop on a CPU, and no loop on an accelerator."""
    return 1 if is_cpu_target() else 0  # with True, a scan of length 1 would remain a loop


def dispatch_by_platform[T](function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function(*arguments)` with the paths for the platform that will run it.

    Outside a context the device is unknown until lowering, so both the CPU path and the accelerator
    path are traced, and lowering keeps one.
    """
    if _TARGET.value is not None:
        return function(*arguments)

    def make_branch(target: Target) -> Callable[..., T]:
        def run_branch(*arguments: Any) -> T:
            with use_target(target):
                return function(*arguments)

        return run_branch

    has_bfloat16 = all(describe_device(gpu).has_bfloat16 for gpu in list_local_gpus())
    return lax.platform_dependent(
        *arguments,
        cpu=make_branch(Target(is_cpu=True)),
        default=make_branch(Target(is_cpu=False, has_bfloat16=has_bfloat16)),
    )


def list_local_gpus() -> list[Any]:
    """Returns this process's GPUs, whichever backend is the default."""
    try:
        return jax.local_devices(backend="gpu")
    except RuntimeError:
        return []


def compute_if[T](condition: Array, compute: Callable[[], T], default: T) -> T:
    """Returns `compute()` if the scalar `condition` holds, and otherwise `default`.

    A CPU skips the computation. An accelerator always runs it, to avoid a conditional.
    """
    if is_cpu_target():
        return lax.cond(condition, compute, lambda: default)
    return jax.tree.map(lambda x, y: jnp.where(condition, x, y), compute(), default)


def prevent_fusion(x: Array) -> Array:
    """Returns `x`, computed once. On a CPU, XLA would recompute it inside each consumer.

    XLA removes barriers before it fuses, but never duplicates a division. Dividing by 1 is exact.
    """
    return x / lax.optimization_barrier(jnp.ones_like(x)) if is_cpu_target() else x
