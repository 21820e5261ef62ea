"""Times `Tracker` on the first device at 480p, on seeded weights, and prints one line of JSON.

On an accelerator, a step's time does not depend on the weights or on the frames.

python benchmarks/accelerator.py --preset sam2 --objects 3
python benchmarks/accelerator.py --preset sam2 --batch-size 8
python benchmarks/accelerator.py --config.network.name=paper
"""

import argparse
import json
import statistics
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np

from vos_jax.cli.config import split_overrides
from vos_jax.diagnostics.seeded import make_box_video, make_seeded_weights
from vos_jax.diagnostics.throughput import measure_frame_rate
from vos_jax.evaluation.machine import measure_device_usage
from vos_jax.model import Model
from vos_jax.tracking.batching import StepBatcher, get_tracker_count
from vos_jax.tracking.tracker import Tracker
from vos_jax.weights.loading import load_model
from vos_jax.weights.storage import Weights


def measure_batch_frame_rate(
    trackers: list[Tracker], frames: np.ndarray, seconds: float, batch_size: int
) -> float:
    """Returns the total frames per second of `trackers`, each in its own thread, batched."""
    batcher = StepBatcher(batch_size)

    def run_tracker(tracker: Tracker) -> None:
        tracker.use_batcher(batcher)
        with batcher.register_thread():
            measure_frame_rate(tracker, frames, seconds)

    start_count, start_time = sum(x.frame_count for x in trackers), time.perf_counter()
    with ThreadPoolExecutor(len(trackers)) as executor:
        list(executor.map(run_tracker, trackers))
    return (sum(x.frame_count for x in trackers) - start_count) / (time.perf_counter() - start_time)


def prepare_measurement(args: argparse.Namespace, model: Model) -> Callable[[], dict[str, float]]:
    """Compiles, and returns a function that measures. Each rate is the median of three runs."""
    frames, masks = make_box_video(4, tuple(args.size), ids=range(1, args.objects + 1))
    weights = Weights(model, jax.device_put(make_seeded_weights(model).variables))
    video_count = args.videos or get_tracker_count(args.batch_size)
    trackers = [Tracker(weights) for _ in range(video_count)]
    start_time = time.perf_counter()
    for tracker in trackers:
        tracker.step(frames[0], masks[0])
    workloads: dict[str, Callable[[float], float]] = {
        "track_fps": lambda seconds: measure_frame_rate(trackers[0], frames, seconds),
        "step_fps": lambda seconds: measure_frame_rate(trackers[0], frames, seconds, lag=0),
    }
    if args.batch_size > 1:
        workloads = {
            "batch_fps": lambda s: measure_batch_frame_rate(trackers, frames, s, args.batch_size)
        }
    for measure in workloads.values():
        measure(0)
    compile_seconds = time.perf_counter() - start_time

    def measure_rates() -> dict[str, float]:
        rates = {
            name: statistics.median(measure(args.seconds) for _ in range(3))
            for name, measure in workloads.items()
        }
        peak_bytes = measure_device_usage(jax.local_devices()[0])["peak_device_bytes"] or 0
        results = rates | {"compile_seconds": compile_seconds, "peak_device_gb": peak_bytes / 1e9}
        return {name: round(value, 2) for name, value in results.items()}

    return measure_rates


def parse_arguments(argv: list[str]) -> tuple[argparse.Namespace, Model]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", help="whose settings to start from, such as sam2-exact")
    parser.add_argument("--objects", type=int, default=1)
    parser.add_argument("--batch-size", type=int, default=1, help="videos in one batch")
    parser.add_argument("--videos", type=int, help="at a time; by default as in evaluate")
    parser.add_argument("--size", type=int, nargs=2, default=(480, 854), metavar=("H", "W"))
    parser.add_argument("--seconds", type=float, default=0.5, help="of each timed run")
    arguments, settings = split_overrides(argv)
    args = parser.parse_args(arguments)
    return args, load_model(args.preset, settings) if args.preset else Model.from_settings(settings)


if __name__ == "__main__":
    rates = prepare_measurement(*parse_arguments(sys.argv[1:]))()
    print(json.dumps({"device": jax.local_devices()[0].device_kind} | rates))
