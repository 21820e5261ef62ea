"""Measures whether the cost per frame is constant, and the total cost linear in the input size.

python benchmarks/scaling.py flat
python benchmarks/scaling.py tenfold

The network and the frames are tiny, so that the overhead around the step dominates. It needs an
idle machine.
"""

import argparse
import contextlib
import io
import itertools
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import numpy as np
import psutil
from footage import TINY_SIZE, Footage, write_footage
from workloads import MAIN_PATH, measure_median_seconds, open_mixture

import vos_jax
from data_pipelines.sampling.batches import iterate_batches
from data_pipelines.sampling.clips import ClipConfig
from data_pipelines.sampling.file_check import check_files
from data_pipelines.video.writer import open_video_writer
from vos_jax import cli
from vos_jax.diagnostics.seeded import make_seeded_weights
from vos_jax.runtime.compile_cache import enable_compile_cache

# Nothing merges, so the bank is full within 20 frames and evicts in every later frame.
TINY_SETTINGS = {
    "network": {"name": "paper", "width": 4, "blocks": (1, 1, 1)},
    "bank": {"budget": 1100, "merge_threshold": 2.0},
}
# By row name: the frame, object and sequence counts of the small and of the large input.
INPUT_SIZES = {
    "200 to 2,000 frames": ((200, 1, 1), (2000, 1, 1)),
    "2 to 20 objects": ((100, 2, 1), (100, 20, 1)),
    "8 to 80 sequences": ((25, 1, 8), (25, 1, 80)),
}
MEMORY_SAMPLE_INTERVAL = 100  # frames


class FrameSample(NamedTuple):
    finish_time: float  # seconds
    resident_bytes: int


def sample_tracker(footage: Footage, weights_path: Path, frame_count: int) -> Iterator[FrameSample]:
    """Runs `Tracker.track` on a generator of `frame_count` frames, and yields a sample of each."""
    tracker, process = vos_jax.Tracker.load(weights_path), psutil.Process()
    pairs = itertools.zip_longest(_cycle_frames(footage, frame_count), [footage.read_first_mask()])
    for result in tracker.track(pairs):
        assert result.labels.shape == TINY_SIZE  # reading `labels` waits for the device
        yield FrameSample(time.perf_counter(), process.memory_info().rss)


def sample_segment(footage: Footage, weights_path: Path, frame_count: int) -> Iterator[FrameSample]:
    """Runs `segment` on a video file of `frame_count` frames, and yields a sample of each."""
    video_path, output_directory = footage.root / "long.mp4", footage.root / "out"
    with open_video_writer(video_path, TINY_SIZE, Fraction(25)) as append_frame:
        for frame in _cycle_frames(footage, frame_count):
            append_frame(frame)
    arguments = _get_segment_arguments(video_path, footage, weights_path, output_directory)
    with subprocess.Popen([sys.executable, MAIN_PATH, *map(str, arguments)]) as process:
        for index in range(frame_count):
            while not (mask_path := output_directory / f"masks/{index:05d}.png").exists():
                if process.poll():
                    sys.exit(process.returncode)
                time.sleep(0.1)
            if index % MEMORY_SAMPLE_INTERVAL == 0:
                resident_bytes = psutil.Process(process.pid).memory_info().rss
            yield FrameSample(mask_path.stat().st_mtime, resident_bytes)


def print_cost_per_frame(directory: Path, weights_path: Path, frame_count: int) -> None:
    """Prints the time and memory in the second and the last tenth of `frame_count` frames."""
    footage = write_footage(directory, 48, TINY_SIZE)
    print("| Entry point | Second tenth | Last tenth | Time | Memory |\n" + "|---" * 5 + "|")
    for name, sample_frames in (("Tracker", sample_tracker), ("segment", sample_segment)):
        samples = np.array(list(sample_frames(footage, weights_path, frame_count)))
        tenths = np.array_split(samples, 10)
        early_cost, late_cost = (
            np.array([np.diff(tenth[:, 0]).mean() * 1e3, np.median(tenth[:, 1]) / 1e6])
            for tenth in (tenths[1], tenths[-1])
        )
        cells = [f"{ms:.2f} ms, {megabytes:.0f} MB" for ms, megabytes in (early_cost, late_cost)]
        changes = [f"{change:+.1%}" for change in late_cost / early_cost - 1]
        print("|", " | ".join([f"`{name}`", *cells, *changes]), "|", flush=True)


def print_tenfold_ratios(directory: Path, weights_path: Path) -> None:
    """Prints each command's time ratio for `INPUT_SIZES`, in this process and after compilation."""

    def run_segment(footage: Footage, output_directory: Path) -> None:
        frames = footage.frame_directory
        _run_command(*_get_segment_arguments(frames, footage, weights_path, output_directory))

    def run_evaluate(footage: Footage, output_directory: Path) -> None:
        flags = "--weights", weights_path, "--output", output_directory
        _run_command("evaluate", *footage.dataset_flags, *flags)

    def run_score(footage: Footage, output_directory: Path) -> None:
        flags = "--results", footage.annotation_directory, "--output", output_directory
        _run_command("score", *footage.dataset_flags, *flags)

    def load_first_batch(footage: Footage, _: Path) -> None:
        """Does what `train` does before its first step: opens, checks and samples the data."""
        mixture = open_mixture(footage)
        check_files(mixture.datasets, None)
        clips = mixture.create_clip_stream(ClipConfig(size=32), 0)
        with contextlib.closing(iterate_batches(clips, 8)) as batches:
            next(batches)

    workloads = run_segment, run_evaluate, run_score, load_first_batch
    print("| Input | `segment` | `evaluate` | `score` | Start of `train` |\n" + "|---" * 5 + "|")
    for name, sizes in INPUT_SIZES.items():
        seconds = []  # [input size, workload]
        for frame_count, object_count, sequence_count in sizes:
            root = Path(tempfile.mkdtemp(dir=directory))
            warmup_footage = write_footage(root / "warmup", 3, TINY_SIZE, object_count)
            for workload in workloads:
                _time_workload(workload, warmup_footage)
            footage = write_footage(root, frame_count, TINY_SIZE, object_count, sequence_count)
            seconds.append([_time_workload(workload, footage) for workload in workloads])
        cells = [f"{large / small:.1f}x" for small, large in zip(*seconds, strict=True)]
        if sequence_count > 1:
            cells[0] = ""  # `segment` takes one video
        print("|", " | ".join([name, *cells]), "|", flush=True)


def _get_segment_arguments(
    video_path: Path, footage: Footage, weights_path: Path, output_directory: Path
) -> list[object]:
    inputs = video_path, "--mask", footage.first_mask_path
    return ["segment", *inputs, "--weights", weights_path, "--output", output_directory]


def _time_workload(workload: Callable[[Footage, Path], None], footage: Footage) -> float:
    return measure_median_seconds(lambda: workload(footage, footage.root / workload.__name__), 1)


def _run_command(*arguments: object) -> None:
    with contextlib.redirect_stdout(io.StringIO()):
        if exit_code := cli.main(list(map(str, arguments))):
            sys.exit(exit_code)


def _cycle_frames(footage: Footage, frame_count: int) -> Iterator[np.ndarray]:
    return itertools.islice(itertools.cycle(footage.read_frames()), frame_count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=("flat", "tenfold"))
    parser.add_argument("--frames", type=int, default=20_000, help="the video length for `flat`")
    args = parser.parse_args()
    enable_compile_cache()

    model = vos_jax.Model.from_settings(TINY_SETTINGS)
    with tempfile.TemporaryDirectory() as name:
        directory, weights_path = Path(name), Path(name) / "weights.safetensors"
        vos_jax.save_weights(make_seeded_weights(model), weights_path)
        if args.measure == "flat":
            print_cost_per_frame(directory, weights_path, args.frames)
        else:
            print_tenfold_ratios(directory, weights_path)


if __name__ == "__main__":
    main()
