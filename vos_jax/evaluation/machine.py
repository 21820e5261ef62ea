"""The devices, memory use, speed and library versions that an evaluation records."""

import importlib.metadata
import platform
import resource
import sys

import jax

import vos_jax
from vos_jax.evaluation.records import Record

_LIBRARIES = ("jax", "jaxlib", "flax", "numpy", "pillow")


def measure_device_usage(device: jax.Device) -> Record:
    """Returns the name of `device`, and this process's peak memory so far."""
    bytes_per_unit = 1 if sys.platform == "darwin" else 1024
    return {
        "device": f"{device.device_kind}:{device.id}",
        "peak_host_bytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * bytes_per_unit,
        "peak_device_bytes": (device.memory_stats() or {}).get("peak_bytes_in_use"),
    }


def summarize_logs(logs: list[Record]) -> Record:
    """Returns the keys of `run.json` that summarize the logs of all sequences."""
    frame_count = sum(len(log["frames"]) for log in logs)
    bank = {name: sum(sum(log["bank"][name]) for log in logs) for name in logs[0]["bank"]}
    versions = {"vos-jax": vos_jax.__version__, "python": platform.python_version()}
    return {
        "versions": versions | {name: importlib.metadata.version(name) for name in _LIBRARIES},
        "devices": sorted({log["device"] for log in logs}),
        "frames": frame_count,
        "frames_per_second": frame_count / sum(log["seconds"] for log in logs),
        "compile_seconds": sum(log["compile_seconds"] for log in logs),
        "bank": {"mean_size": bank.pop("size") / frame_count} | bank,
        **{
            name: max(log[name] or 0 for log in logs) or None
            for name in ("peak_host_bytes", "peak_device_bytes")
        },
    }
