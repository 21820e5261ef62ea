"""Reads and writes the frames, masks and sample data set of the notebooks."""

import itertools
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from data_pipelines.images import encode_png
from data_pipelines.masks import encode_mask, read_mask
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.video.frames import open_video
from vos_jax.cli.demo import DEMO_CLIP_DIRECTORY
from vos_jax.tracking.tracker import Tracker
from vos_jax.types import PathLike

DEMO_VIDEO, DEMO_MASK = DEMO_CLIP_DIRECTORY / "bunny.mp4", DEMO_CLIP_DIRECTORY / "bunny.png"
# The demo clip's frame indices in each split. The gap keeps near-duplicate frames out of `val`.
_SPLIT_FRAME_INDICES = {"train": range(0, 28, 2), "val": range(34, 48, 2)}


def read_frames(video: PathLike, count: int, every: int = 1) -> list[np.ndarray]:
    """Returns the first frames of a video, each RGB uint8 [y, x, 3].

    Args:
      video: a video file, or a directory of frames.
      count: the maximum number of frames.
      every: the stride between frames.
    """
    return list(itertools.islice(open_video(video).iterate_frames(), 0, count * every, every))


def save_mask(ids: np.ndarray, path: PathLike) -> None:
    """Writes the object `ids` [y, x] to `path`, as a PNG that `--mask` accepts."""
    write_file_atomically(path, encode_mask(ids))


def sample_dataset(root: PathLike, weights: PathLike | None = None) -> Path:
    """Writes a `folders` data set, with the demo clip's start as `train` and its end as `val`.

    Args:
      root: the data set's directory, which is returned. If it exists, it is not modified.
      weights: the weights whose predictions become the annotations; by default `sam2`.
    """
    root = Path(root)
    if not root.exists():
        root.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root.parent) as staging_directory:
            staged_root = Path(staging_directory, root.name)
            _write_demo_dataset(Tracker.load(weights), staged_root)
            staged_root.rename(root)
    return root


def _write_demo_dataset(tracker: Tracker, root: Path) -> None:
    splits = {index: split for split, indices in _SPLIT_FRAME_INDICES.items() for index in indices}
    video = open_video(DEMO_VIDEO)
    for index, frame in enumerate(video.iterate_frames()):
        if split := splits.get(index):
            labels = tracker.step(frame, None if index else read_mask(DEMO_MASK).ids)
            relative_path = Path(f"bunny-{split}", f"{video.get_frame_name(index)}.png")
            png = encode_png(Image.fromarray(frame))
            write_file_atomically(root / split / "JPEGImages" / relative_path, png)
            save_mask(labels, root / split / "Annotations" / relative_path)
