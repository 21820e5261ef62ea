"""Scores `sam2`'s memory policies on constructed long videos, and plots J&F over time.

python benchmarks/long_videos.py --root DAVIS --sequences libby --rows default --output runs/long

Network settings such as --config.network.side=256 apply to every row. With --presence-rules, each
policy runs with each of those rules, and otherwise with its own. Measurements are cached in
--output until the weights, the settings, the frames or the tracking code change.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import long_clips
import numpy as np
from budgets import match_capacity
from lockstep import track_in_lockstep
from long_clips import Timeline, build_long_sequence, drift_colors
from matplotlib.figure import Figure
from tqdm import tqdm

from data_pipelines.datasets import Sequence, open_dataset
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.storage.ownership import require_local_path
from vos_jax import Model, Weights, load_weights
from vos_jax.cli.config import split_overrides
from vos_jax.evaluation.metrics import compute_j_and_f
from vos_jax.runtime.compile_cache import enable_compile_cache
from vos_jax.runtime.fingerprint import compute_fingerprint, describe_model

FALSE_POSITIVE_AREA = 0.001  # a larger mask in a cutaway, as a fraction of the frame, is counted
RECOVERY_J = 0.5  # an object with a higher J after a cutaway is recovered
RECOVERY_FRAME_COUNT = 4
PLOT_BIN_COUNT = 40

PRESENCE_RULES: dict[str, dict[str, Any]] = {
    "skip absent": {"bank.write_absent": False},  # the default's
    "score only": {"bank.write_absent": True, "network.caution": 0},  # SAM 2.1's
}
# By row name: the settings of the bank, and the presence rule that scored best on DAVIS train.
POLICIES: dict[str, tuple[dict[str, Any], str]] = {
    "default": ({}, "skip absent"),
    "adaptive": ({"policy": "adaptive", "pointers": 15}, "skip absent"),
    "every fifth": ({"policy": "every_fifth", "pointers": 15}, "skip absent"),
    "first and latest seven": (
        {"policy": "first_and_latest", "recent": 7, "pointers": 15},
        "skip absent",
    ),
    "first and latest": ({"policy": "first_and_latest", "pointers": 15}, "skip absent"),
    "first": ({"policy": "first"}, "skip absent"),
}


class FrameMetrics(NamedTuple):
    """Per-frame measurements, each [object, frame].

    Attributes:
      j: the region similarity; NaN in frame 0, and where the ground truth is empty.
      f: the boundary accuracy; NaN in the same frames.
      area: of the predicted mask, as a fraction of the frame.
      entry_count: the size of the object's bank.
    """

    j: np.ndarray
    f: np.ndarray
    area: np.ndarray
    entry_count: np.ndarray

    @property
    def j_and_f(self) -> np.ndarray:
        return 50 * (self.j + self.f)


def measure_frames(weights: Weights, models: list[Model], video: Sequence) -> np.ndarray:
    """Tracks the first object of `video`. Returns [model, field of `FrameMetrics`, 1, frame]."""

    def read_object_mask(index: int) -> np.ndarray:
        return video.mask(index).ids == 1

    frames = (
        drift_colors(video.frame(index), read_object_mask(index), index / len(video))
        for index in range(len(video))
    )
    values = np.full((len(models), len(FrameMetrics._fields), 1, len(video)), np.nan)
    results = track_in_lockstep(weights, models, frames, read_object_mask(0))
    for index, frame_results in enumerate(tqdm(results, video.name, len(video), mininterval=10)):
        expected = read_object_mask(index)
        for row, result in zip(values[:, :, 0, index], frame_results, strict=True):
            predicted = result.labels > 0
            if index and expected.any():
                row[:2] = compute_j_and_f(expected, predicted)
            row[2:] = predicted.mean(), result.bank["size"]
    return values


def load_or_measure_frames(
    weights: Weights, models: dict[str, Model], video: Sequence, output_directory: Path
) -> list[np.ndarray]:
    """Returns `measure_frames` of each of `models`, by row name, and caches it."""
    sources = [list(map(str, video.frames)), Path(long_clips.__file__).read_text()]
    weights_sha256, paths = weights.digest(), {}
    for name, model in models.items():
        fingerprint = compute_fingerprint(describe_model(model, weights_sha256), sources)
        paths[name] = output_directory / f"{video.name}, {name}, {fingerprint[:8]}.json"
    if missing_names := [name for name, path in paths.items() if not path.exists()]:
        values = measure_frames(weights, [models[name] for name in missing_names], video)
        for name, row in zip(missing_names, values, strict=True):
            write_file_atomically(paths[name], json.dumps(row.tolist()).encode())
    return [np.array(json.loads(path.read_text())) for path in paths.values()]


def summarize_metrics(metrics: FrameMetrics, timeline: Timeline) -> dict[str, str]:
    """Returns a table row by column name. J&F is the mean over objects of their visible frames."""

    def format_mean_score(frame_indices: range) -> str:
        return f"{np.nanmean(metrics.j_and_f[:, frame_indices], 1).mean():.1f}"

    is_cutaway = np.isin(range(timeline.frame_count), timeline.cutaways)
    empty_scores = 100 * (metrics.area == 0)
    j_after_cutaways = [
        metrics.j[:, cut.stop :][:, :RECOVERY_FRAME_COUNT] for cut in timeline.cutaways
    ]
    is_recovered = (np.array(j_after_cutaways) > RECOVERY_J).any(-1)  # [cutaway, object]
    return {
        "J&F": format_mean_score(range(timeline.frame_count)),
        "With cutaways": f"{np.nanmean(np.where(is_cutaway, empty_scores, metrics.j_and_f)):.1f}",
        "First tenth": format_mean_score(timeline.first_tenth),
        "Last tenth": format_mean_score(timeline.last_tenth),
        "Recovered": f"{is_recovered.sum()} of {is_recovered.size}",
        "False positives": f"{(metrics.area[:, is_cutaway] > FALSE_POSITIVE_AREA).mean():.1%}",
        "Entries": f"{metrics.entry_count.max():,.0f}",
    }


def plot_metrics(metrics_by_row: dict[str, FrameMetrics], timeline: Timeline, path: Path) -> None:
    """Plots J&F and false positives over time, averaged over objects and bins of frames.

    Args:
      metrics_by_row: one curve for each item.
      timeline: its cutaways are shaded.
      path: the image file to write.
    """
    figure = Figure((9, 5), layout="constrained")
    score_axes, false_positive_axes = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    bins = np.arange(timeline.frame_count).reshape(PLOT_BIN_COUNT, -1)
    is_cutaway = np.isin(bins[:, 0], timeline.cutaways)
    for name, metrics in metrics_by_row.items():
        style: dict[str, Any] = (
            {"color": "black", "zorder": 3} if name.startswith("default") else {}
        )
        scores = np.ma.masked_invalid(metrics.j_and_f[:, bins]).mean((0, 2))
        score_axes.plot(bins.mean(1), scores, label=name, marker=".", **style)
        percentages = 100 * (metrics.area[:, bins] > FALSE_POSITIVE_AREA).mean((0, 2))
        percentages[~is_cutaway] = np.nan
        false_positive_axes.plot(bins.mean(1), percentages, marker=".", **style)
    for axes in (score_axes, false_positive_axes):
        axes.grid(alpha=0.3)
        for cutaway in timeline.cutaways:
            axes.axvspan(cutaway.start, cutaway.stop, color="0.92")
    score_axes.set(ylabel="J&F")
    false_positive_axes.set(xlabel="frame (gray: cutaway)", ylabel="false positives, %")
    false_positive_axes.set_ylim(-5, 105)
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)


def print_table(rows: dict[str, dict[str, str]]) -> None:
    """Prints the results of `summarize_metrics`, by row name, as Markdown."""
    header = ["Memory", *next(iter(rows.values()))]
    body = [[name, *row.values()] for name, row in rows.items()]
    for cells in (header, ["---"] * len(header), *body):
        print("|", " | ".join(cells), "|")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="of DAVIS 2017")
    parser.add_argument("--split", default="val")
    parser.add_argument("--sequences", nargs="+", required=True)
    parser.add_argument("--frames", type=int, default=2000, help=f"a multiple of {PLOT_BIN_COUNT}")
    parser.add_argument(
        "--rows", nargs="+", default=list(POLICIES), choices=POLICIES, metavar="ROW"
    )
    parser.add_argument("--presence-rules", nargs="+", choices=PRESENCE_RULES)
    parser.add_argument("--weights", metavar="W")
    parser.add_argument("--output", type=Path, required=True)
    arguments, settings = split_overrides(sys.argv[1:])
    args = parser.parse_args(arguments)
    if args.frames < PLOT_BIN_COUNT or args.frames % PLOT_BIN_COUNT:
        parser.error(f"--frames must be a positive multiple of {PLOT_BIN_COUNT}")
    output_directory = require_local_path(args.output, "--output")
    enable_compile_cache()

    timeline, weights = Timeline(args.frames), load_weights(args.weights, settings)
    models = {}
    for name in args.rows:
        bank_settings, own_rule = POLICIES[name]
        for rule in args.presence_rules or [own_rule]:
            model = weights.model.override({"bank": bank_settings}).override(PRESENCE_RULES[rule])
            models[f"{name}, {rule}"] = match_capacity(model, weights.model, 1)
    dataset = open_dataset("davis17", args.root, args.split)
    videos = [
        build_long_sequence(dataset, sequence, timeline)
        for sequence in dataset.select_sequences(tuple(args.sequences))
    ]
    values = [load_or_measure_frames(weights, models, x, output_directory) for x in videos]
    metrics_by_row = {
        name: FrameMetrics(*row)
        for name, row in zip(models, np.concatenate(values, axis=2), strict=True)
    }
    print_table({name: summarize_metrics(x, timeline) for name, x in metrics_by_row.items()})
    plot_metrics(metrics_by_row, timeline, output_directory / "plot.png")


if __name__ == "__main__":
    main()
