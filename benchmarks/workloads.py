"""The workloads that `speed.py` times. Each takes an empty directory and a dtype.

Tracking is timed on the demo clip, as the mean over frames after the recent ones fill the bank.
"""

import compileall
import itertools
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import cv2
import jax
import numpy as np
from footage import SIZES, Footage, write_footage
from step import count_operations, time_step

import vos_jax
from data_pipelines.images import list_images
from data_pipelines.masks import encode_mask
from data_pipelines.sampling.batches import Mixture
from data_pipelines.sampling.clips import Clip, ClipConfig
from data_pipelines.sampling.dataset_config import TrainingDatasetConfig
from data_pipelines.storage.atomic import write_file_atomically
from vos_jax.diagnostics.seeded import make_seeded_weights
from vos_jax.ops.target import use_device
from vos_jax.tracking.compiled import compiled_init
from vos_jax.tracking.frame_masks import FrameMasks
from vos_jax.tracking.stepper import DeviceStepper
from vos_jax.training import parallel
from vos_jax.training.config import TrainConfig
from vos_jax.training.step import Trainer

MAIN_PATH = Path(__file__).parents[1] / "main.py"
TIMED_FRAMES = range(12, 28)
TIMED_FRAMES_BY_WEIGHTS = {"sam2-exact": range(8, 11)}


class Timing(NamedTuple):
    seconds: float
    unit: str  # the work that took `seconds`
    operation_count: float | None = None  # its floating-point operations


def measure_median_seconds(function: Callable[[], object], run_count: int) -> float:
    durations = []
    for _ in range(run_count):
        start_time = time.perf_counter()
        jax.block_until_ready(function())
        durations.append(time.perf_counter() - start_time)
    return statistics.median(durations)


def time_matmul(_: Path, dtype: str) -> Timing:
    """Times a large matrix product, as an estimate of the device's peak throughput."""
    side = 2048 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (side, side), dtype)
    square_matrix = jax.jit(lambda x: jax.numpy.dot(x, x, precision="highest"))
    seconds = min(measure_median_seconds(lambda: square_matrix(matrix), 1) for _ in range(12))
    return Timing(seconds, "product", 2.0 * side**3)


def time_paper_step(_: Path, dtype: str, object_count: int, entry_count: int = 10_000) -> Timing:
    """Times `paper`'s step on random weights, with `entry_count` entries in each slot."""
    arguments = _create_paper_model(dtype), SIZES["480p"], object_count, entry_count
    return Timing(time_step(*arguments, 3), "frame", count_operations(*arguments))


def time_train_step(_: Path, dtype: str) -> Timing:
    """Times `paper`'s training step, on one clip per device: six 400x400 frames, two objects."""
    model = _create_paper_model(dtype)
    config = TrainConfig(batch=jax.device_count(), clip=ClipConfig(max_objects=2))
    trainer, state = Trainer.create(config, model, make_seeded_weights(model).variables)
    rng, shape = np.random.default_rng(0), (config.batch, 6, 400, 400)
    frames = rng.integers(0, 256, (*shape, 3), np.uint8)
    clips = Clip(frames, rng.integers(0, 3, shape, np.uint8), np.full(config.batch, 2))
    train_step, state = trainer.make_parallel_step(), parallel.replicate_to_devices(state)

    def run_step() -> object:
        nonlocal state
        state, *_ = train_step(state, clips, False)
        return state

    jax.block_until_ready(run_step())  # compiles
    return Timing(measure_median_seconds(run_step, 2), "step")


def time_bare_step(directory: Path, dtype: str, object_count: int = 1) -> Timing:
    """Times the default's compiled step, on frames that are already resized and on the device."""
    weights = _load_default_weights(dtype)
    footage = write_footage(directory, TIMED_FRAMES.stop, object_count=object_count)
    stepper = DeviceStepper(weights.model, weights.variables, jax.devices()[0])
    frames = list(map(stepper.upload_frame, footage.read_frames()))  # NumPy, unless resized
    frames = jax.block_until_ready(jax.device_put(frames, stepper.device))
    state = compiled_init(weights.model, frames[0].shape[:2], object_count, 1)

    def run_step(frame: jax.Array, mask: np.ndarray | None) -> object:
        nonlocal state
        masks = None if mask is None else FrameMasks(mask[None], may_overlap=False)
        with use_device(stepper.device):
            state, _ = stepper.run_step(state, frame, masks)
        return state

    return _compute_frame_timing(_track_frames(run_step, frames, footage), TIMED_FRAMES)


def time_tracker_step(directory: Path, dtype: str, size: str) -> Timing:
    """Times `Tracker.step`, on frames of `SIZES[size]`."""
    tracker = vos_jax.Tracker(_load_default_weights(dtype))
    footage = write_footage(directory, TIMED_FRAMES.stop, SIZES[size])
    finish_times = _track_frames(tracker.step, footage.read_frames(), footage)
    return _compute_frame_timing(finish_times, TIMED_FRAMES)


def time_segment(
    directory: Path,
    dtype: str,
    size: str = "480p",
    weights: str = "sam2",
    has_overlay: bool = False,
) -> Timing:
    """Times `segment` with the preset `weights`, on frames of `SIZES[size]`."""
    timed_frames = TIMED_FRAMES_BY_WEIGHTS.get(weights, TIMED_FRAMES)
    # The last frame is not timed: unlike the others, it is written without a next frame in flight.
    footage = write_footage(directory, timed_frames.stop + 1, SIZES[size])
    flags = ["--weights", weights, *([] if has_overlay else ["--no-overlay"])]
    _run_segment(footage, directory / "out", dtype, *flags)
    return _compute_frame_timing(_read_write_times(directory / "out/masks"), timed_frames)


def time_evaluate(directory: Path, dtype: str) -> Timing:
    flags = write_footage(directory, TIMED_FRAMES.stop + 1).dataset_flags
    _run_command(
        "evaluate", *flags, "--output", directory / "out", f"--config.network.dtype={dtype}"
    )
    return _compute_frame_timing(_read_write_times(directory / "out/masks/clip0"), TIMED_FRAMES)


def time_launch(directory: Path, dtype: str, launch_count: int) -> Timing:
    """Times the last of `launch_count` launches on a new compile cache, to its first prediction."""
    footage = write_footage(directory, 5)
    for package in ("vos_jax", "data_pipelines"):  # as pip does, even with PYTHONDONTWRITEBYTECODE
        compileall.compile_dir(MAIN_PATH.with_name(package), quiet=1)
    os.environ["JAX_COMPILATION_CACHE_DIR"] = str(directory / "cache")
    for index in range(launch_count):
        start_time, output_directory = time.time(), directory / f"out{index}"
        _run_segment(footage, output_directory, dtype)
    return Timing(_read_write_times(output_directory / "masks")[1] - start_time, "launch")


def time_score(directory: Path, _: str) -> Timing:
    footage = write_footage(directory, 60, object_count=2, sequence_count=20)
    flags = "--results", _write_shifted_masks(footage, 5), "--output", directory / "out"
    return _time_command("1,200 masks", 3, "score", *footage.dataset_flags, *flags)


def time_compare(directory: Path, _: str) -> Timing:
    footage = write_footage(directory, 60, object_count=2, sequence_count=20)
    runs = {shift: directory / f"run{shift}" for shift in (5, 9)}
    for shift, run in runs.items():
        flags = "--results", _write_shifted_masks(footage, shift), "--output", run
        _run_command("score", *footage.dataset_flags, *flags)
    arguments = "compare", *runs.values(), "--output", directory / "report.html"
    return _time_command("2 runs of 1,200 masks", 3, *arguments)


def time_prepare(directory: Path, _: str) -> Timing:
    flags = write_footage(directory, 60, sequence_count=20).dataset_flags
    return _time_command("1,200 frames", 1, "prepare", *flags, "--output", directory / "out")


def time_convert(directory: Path, _: str) -> Timing:
    return _time_command(
        "file", 3, "convert", "sam2", directory / "sam2.safetensors", "--overwrite"
    )


def time_tracker_save(directory: Path, dtype: str) -> Timing:
    tracker = vos_jax.Tracker(_load_default_weights(dtype))
    footage = write_footage(directory, TIMED_FRAMES.start)
    _track_frames(tracker.step, footage.read_frames(), footage)
    return Timing(measure_median_seconds(lambda: tracker.save(directory / "tracker"), 5), "file")


def time_training_input(directory: Path, _: str) -> Timing:
    """Times the sampling and augmentation of a training clip, on one core."""
    cv2.setNumThreads(1)
    mixture = open_mixture(write_footage(directory, 30, object_count=2))
    clips, indices = mixture.create_clip_stream(ClipConfig(), seed=0), itertools.count()
    return Timing(measure_median_seconds(lambda: clips[next(indices)], 100), "clip")


def open_mixture(footage: Footage) -> Mixture:
    return Mixture.open({"clips": TrainingDatasetConfig("davis17", str(footage.root), "val")})


def _write_shifted_masks(footage: Footage, shift: int) -> Path:
    """Writes the ground truth, shifted right by `shift` pixels, and returns its directory."""
    mask_directory = footage.root / f"shifted{shift}"
    png = encode_mask(np.roll(footage.read_first_mask(), shift, axis=1))
    for path in footage.annotation_directory.glob("*/*.png"):
        write_file_atomically(mask_directory / path.relative_to(footage.annotation_directory), png)
    return mask_directory


def _create_paper_model(dtype: str) -> vos_jax.Model:
    return vos_jax.Model.from_settings({"network.name": "paper", "network.dtype": dtype})


def _load_default_weights(dtype: str) -> vos_jax.Weights:
    return vos_jax.load_weights("sam2", {"network.dtype": dtype})


def _track_frames[Frame](
    run_step: Callable[[Frame, np.ndarray | None], object],
    frames: Iterable[Frame],
    footage: Footage,
) -> list[float]:
    """Tracks `frames` from the first mask of `footage`, and returns when each step finished."""
    first_mask, finish_times = footage.read_first_mask(), []
    for index, frame in enumerate(frames):
        jax.block_until_ready(run_step(frame, None if index else first_mask))
        finish_times.append(time.perf_counter())
    return finish_times


def _run_segment(footage: Footage, output_directory: Path, dtype: str, *flags: str) -> None:
    inputs = footage.frame_directory, "--mask", footage.first_mask_path
    dtype_flag = f"--config.network.dtype={dtype}"
    _run_command("segment", *inputs, "--output", output_directory, dtype_flag, *flags)


def _run_command(*arguments: object) -> None:
    command = [sys.executable, str(MAIN_PATH), *map(str, arguments)]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise RuntimeError(
            f"{arguments[0]} exited with code {process.returncode}: {process.stderr}"
        )


def _time_command(unit: str, run_count: int, *arguments: object) -> Timing:
    return Timing(measure_median_seconds(lambda: _run_command(*arguments), run_count), unit)


def _read_write_times(mask_directory: Path) -> list[float]:
    return [path.stat().st_mtime for path in list_images(mask_directory)]


def _compute_frame_timing(finish_times: list[float], timed_frames: range) -> Timing:
    seconds = finish_times[timed_frames.stop - 1] - finish_times[timed_frames.start - 1]
    return Timing(seconds / len(timed_frames), "frame")
