"""Runs all checks, and prints a report that can be pasted into a bug report."""

import itertools
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import numpy as np

from data_pipelines.errors import InputError
from vos_jax.diagnostics import parity
from vos_jax.diagnostics.environment import describe_environment, disable_gpu_autotuning
from vos_jax.diagnostics.seeded import make_box_video, make_seeded_weights
from vos_jax.diagnostics.throughput import measure_frame_rate
from vos_jax.evaluation import machine
from vos_jax.model import Model
from vos_jax.networks import NETWORKS
from vos_jax.runtime.compile_cache import enable_compile_cache
from vos_jax.tracking.tracker import Tracker
from vos_jax.weights.storage import Weights

_FULL_SIZE, _QUICK_SIZE = (480, 854), (48, 64)


def run_checks(is_quick: bool) -> bool:
    """Prints the report, and returns whether the first device's results match the CPU's.

    Args:
      is_quick: track with each network's `small_settings`, and not with its defaults at 480p.
    """
    if is_quick:
        disable_gpu_autotuning()
    for label, text in describe_environment():
        _print_line(label, text)
    enable_compile_cache()  # only now: it starts the devices
    device = jax.local_devices()[0]
    devices = list(dict.fromkeys([device, _get_cpu_device()]))
    size = _QUICK_SIZE if is_quick else _FULL_SIZE
    names = sorted(cls.name for cls in NETWORKS)
    weights = {name: _make_weights(name, is_small=is_quick) for name in names}
    trackers = {name: [Tracker(weights[name], x) for x in devices] for name in names}
    training_weights = _make_weights(names[0], is_small=True)

    with ThreadPoolExecutor(3 * len(names) + 2) as executor:  # the programs compile concurrently
        for name, accelerator in itertools.product(names, devices[:-1]):
            executor.submit(parity.compile_step_without_mask, weights[name], accelerator, size)
        futures: dict[str, list[Future[np.ndarray]]] = {
            f"{name} step": [executor.submit(parity.run_tracking_steps, x, size) for x in group]
            for name, group in trackers.items()
        }
        futures[f"{names[0]} training"] = [
            executor.submit(parity.run_training_step, training_weights, x) for x in devices
        ]
        matches = [
            report_comparison(label, [future.result() for future in group])
            for label, group in futures.items()
        ]

    frames, _ = make_box_video(4, size)
    for name, (tracker, *_) in trackers.items():
        frame_rate = measure_frame_rate(tracker, frames, seconds=0.5 if is_quick else 3)
        network = "small" if is_quick else "default"
        workload = f"{network} network, {size[1]}x{size[0]}, 1 object"
        _print_line(f"{name} speed", f"{frame_rate:.1f} frames per second ({workload})")
    usage = machine.measure_device_usage(device)
    peaks = {kind: usage[f"peak_{kind}_bytes"] for kind in ("host", "device")}
    _print_line("peak memory", ", ".join(f"{k} {x / 1e9:.2f} GB" for k, x in peaks.items() if x))
    _print_line("result", "ok" if all(matches) else "MISMATCH")
    return all(matches)


def _get_cpu_device() -> jax.Device:
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError as error:
        raise InputError(
            "check compares the device with the CPU, which JAX_PLATFORMS excludes; "
            'unset that variable, or append ",cpu" to it'
        ) from error


def _make_weights(name: str, is_small: bool) -> Weights:
    model = Model.from_settings({NETWORKS.setting: name})
    model = model.override(model.network.seeded_settings)
    return make_seeded_weights(model.override(model.network.small_settings if is_small else {}))


def report_comparison(label: str, results: list[np.ndarray]) -> bool:
    """Prints and returns whether the device's result matches the CPU's, the last of `results`."""
    error = parity.compute_relative_error(results[0], results[-1])
    is_match = error <= parity.MAX_RELATIVE_ERROR
    if len(results) == 1:
        verdict = "finite" if is_match else "MISMATCH: constant or not finite"
        _print_line(label, f"{verdict} (the device is the CPU, so there is nothing to compare)")
    else:
        verdict = "matches the CPU" if is_match else "MISMATCH with the CPU"
        limit = parity.MAX_RELATIVE_ERROR
        _print_line(label, f"{verdict}: relative error {error:.1e} of {limit}")
    return is_match


def _print_line(label: str, text: str) -> None:
    print(f"{label + ':':16}{text}", flush=True)
