"""Measures the frame rate that the host allows, with the device's programs replaced by constants.

The host still decodes, copies each frame to the device, reads the labels, encodes and writes.

python benchmarks/host.py
"""

import argparse
import contextlib
import io
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import jax.numpy as jnp
from footage import SIZES, Footage, write_footage

import vos_jax
from vos_jax.cli import main as run_command
from vos_jax.diagnostics.seeded import make_seeded_weights
from vos_jax.inference.pasting import ViewLogits
from vos_jax.tracking import resizing, result, stepper
from vos_jax.tracking.compiled import StepOutput

_SKIPPED_FRAMES = 20  # in which the small programs compile


@contextlib.contextmanager
def replace_device_programs(footage: Footage, object_count: int) -> Iterator[None]:
    """The resizing, the step and the argmax return constants. The labels are the first mask."""
    labels = jnp.array(footage.read_first_mask(), jnp.uint8)
    overlaps, areas = jnp.zeros((2 * object_count,) * 2, bool), jnp.ones(2 * object_count)
    output = StepOutput(
        ViewLogits(areas, areas, overlaps, areas, overlaps[0]),
        jnp.zeros(4, jnp.int32),
        jnp.ones((2, object_count)),
    )
    with (
        mock.patch.object(resizing, "resize_frame", lambda frame, _: frame),
        mock.patch.object(stepper.DeviceStepper, "run_step", lambda _, x, *__: (x, output)),
        mock.patch.object(vos_jax.Tracker, "start_compilation"),
        mock.patch.object(result, "_compute_numbers", lambda *_: labels),
    ):
        yield


def measure_frame_rate(arguments: list[str], output_directory: Path) -> float:
    """Runs a command, and returns frames per second from the times at which it wrote its masks."""
    with contextlib.redirect_stdout(io.StringIO()):
        if run_command([*arguments, f"--output={output_directory}"]):
            raise SystemExit(1)
    times = sorted(path.stat().st_mtime for path in output_directory.rglob("*.png"))
    return (len(times) - 1 - _SKIPPED_FRAMES) / (times[-1] - times[_SKIPPED_FRAMES])


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=SIZES, default="480p")
    parser.add_argument("--objects", type=int, default=3)
    parser.add_argument("--frames", type=int, default=600)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        directory = Path(name)
        footage = write_footage(directory / "data", args.frames, SIZES[args.size], args.objects)
        model = vos_jax.Model.from_settings({})
        weights = make_seeded_weights(model.override(model.network.small_settings))
        vos_jax.save_weights(weights, weights_path := directory / "weights.safetensors")
        segment = ["segment", str(footage.frame_directory), f"--mask={footage.first_mask_path}"]
        commands = {
            "evaluate": ["evaluate", *footage.dataset_flags],
            "segment --no-overlay": [*segment, "--no-overlay"],
            "segment": segment,
        }
        with replace_device_programs(footage, args.objects):
            for label, command in commands.items():
                rates = [
                    measure_frame_rate(
                        [*command, f"--weights={weights_path}"], directory / f"{label}{run}"
                    )
                    for run in range(3)
                ]
                print(f"{label}: {statistics.median(rates):.0f} frames per second")


if __name__ == "__main__":
    run_benchmark()
