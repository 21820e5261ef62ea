"""The paper's Table 4 for `sam2` and its presets: J&F on every n-th frame, and time per frame.

python benchmarks/ablations.py score --root DAVIS --splits val --output runs/ablations
python benchmarks/ablations.py time --root DAVIS --splits val --output runs/ablations

Measurements are cached in --output until the weights, the settings or the tracking code change.
`time` needs an idle machine, and also plots J&F against time.
"""

import argparse
import dataclasses
import json
import statistics
import time
from pathlib import Path
from typing import Any

from budgets import match_capacity
from matplotlib.figure import Figure

from data_pipelines.datasets import Dataset, Sequence, open_dataset
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.storage.ownership import require_local_path
from vos_jax import Tracker, Weights, load_weights
from vos_jax.cli.config import read_config
from vos_jax.evaluation.protocol import create_tasks
from vos_jax.evaluation.tracking import validate_weights
from vos_jax.runtime.compile_cache import enable_compile_cache
from vos_jax.runtime.fingerprint import compute_fingerprint, describe_model

# Variants of configs/eval_davis17.py.
VARIANTS = ("first", "latest", "first_and_latest", "first_and_latest_five", "every_fifth", "full")
# By row name: the weights (None for --no-confidence) and the settings.
ROWS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "sam2": ("sam2", {}),
    "sam2-fast": ("sam2-fast", {}),
    "no refinement": ("sam2", {"network.refine": False}),
    "no confidence loss": (None, {}),
    **{
        variant.replace("full", "adaptive"): (
            "sam2",
            {k: v for k, v in read_config(f"eval_davis17.py:{variant}").items() if "bank." in k},
        )
        for variant in VARIANTS
    },
    "sam2-exact": ("sam2-exact", {}),
    "sam2 at side 1024": ("sam2", {"network.side": 1024, "network.zoom": 1}),
}
TIMED_FRAMES = slice(8, 13)  # by then, the recent frames have filled the bank


def subsample_frames(dataset: Dataset, stride: int) -> Dataset:
    """Returns `dataset` with every `stride`-th frame of each sequence."""

    def subsample_sequence(sequence: Sequence) -> Sequence:
        masks = {index // stride: x for index, x in sequence.masks.items() if index % stride == 0}
        names, frames = sequence.frame_names[::stride], sequence.frames[::stride]
        return dataclasses.replace(sequence, frame_names=names, frames=frames, masks=masks)

    return dataclasses.replace(dataset, sequences=tuple(map(subsample_sequence, dataset)))


def match_default_capacity(weights: Weights, dataset: Dataset) -> Weights:
    """Returns `weights` with the capacity that the default policy has on `dataset`."""
    model = weights.model
    default_model = dataclasses.replace(model, bank=model.network.default_policy())
    object_count = max(len(task.targets) for task in create_tasks(dataset))
    return Weights(match_capacity(model, default_model, object_count), weights.variables)


def measure_seconds_per_frame(weights: Weights, sequence: Sequence) -> float:
    """Returns the median duration of `Tracker.step` on the `TIMED_FRAMES` of `sequence`."""
    tracker, durations = Tracker(weights), []
    for index in range(min(len(sequence), TIMED_FRAMES.stop)):
        frame, mask = sequence.frame(index), None if index else sequence.mask(0).ids
        start_time = time.perf_counter()
        tracker.step(frame, mask)
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations[TIMED_FRAMES] or durations[-1:])


def plot_results(results: dict[str, dict[str, float]], split: str, path: Path) -> None:
    """Plots J&F against seconds per frame.

    Args:
      results: by row name, "seconds" and the J&F of each split. Incomplete rows are skipped.
      split: the split whose J&F is plotted.
      path: the image file to write.
    """
    figure = Figure((7, 3.8), layout="constrained")
    axes = figure.subplots()
    for name, row in results.items():
        if {"seconds", split} <= row.keys():
            label = "SAM 2.1-tiny (sam2-exact)" if name == "sam2-exact" else name
            marker = {"sam2": "o", "sam2-fast": "o", "sam2-exact": "s"}.get(name, "x")
            axes.scatter(row["seconds"], row[split], 50, marker=marker, label=label)
    axes.set(xlabel="seconds per frame", ylabel=f"J&F on {split}")
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:.3g}")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("score", "time"))
    parser.add_argument("--root", required=True, help="of DAVIS 2017")
    parser.add_argument("--splits", nargs="+", default=["val"], help="the first is timed")
    parser.add_argument("--every", type=int, default=4, help="the frame stride")
    parser.add_argument("--rows", nargs="+", default=list(ROWS), choices=ROWS, metavar="ROW")
    parser.add_argument("--no-confidence", metavar="W", help="weights for 'no confidence loss'")
    parser.add_argument("--output", type=Path, required=True)
    args = parser.parse_args()
    output_directory = require_local_path(args.output, "--output") / f"every-{args.every}"
    enable_compile_cache()

    datasets = [
        subsample_frames(open_dataset("davis17", args.root, split), args.every)
        for split in args.splits
    ]
    results = {}
    for name in args.rows:
        source, settings = ROWS[name][0] or args.no_confidence, ROWS[name][1]
        if source is None:
            continue
        weights = load_weights(source, settings)
        fingerprint = compute_fingerprint(
            describe_model(weights.model, weights.digest()), args.root
        )
        path = output_directory / f"{name}, {fingerprint[:8]}.json"
        row = results[name] = json.loads(path.read_text()) if path.exists() else {}
        for dataset in datasets:
            matched_weights = match_default_capacity(weights, dataset)
            if args.measure == "score" and dataset.split not in row:
                row[dataset.split] = 100 * validate_weights(matched_weights, dataset)["J&F-Mean"]
            if args.measure == "time" and "seconds" not in row:
                row["seconds"] = measure_seconds_per_frame(matched_weights, dataset[0])
            write_file_atomically(path, json.dumps(row).encode())
        print(f"{name}:", ", ".join(f"{key} {x:.2f}" for key, x in row.items()), flush=True)
    if args.measure == "time":
        plot_results(results, args.splits[0], output_directory / "plot.png")


if __name__ == "__main__":
    main()
