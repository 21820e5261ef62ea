"""Writes the demo clip as a small data set in DAVIS's layout, so that timing needs no download."""

import dataclasses
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from data_pipelines.images import list_images
from data_pipelines.masks import encode_mask, read_mask
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.video.frames import open_video
from vos_jax import read_frame
from vos_jax.cli.demo import DEMO_CLIP_DIRECTORY
from vos_jax.types import Size

SIZES = {"480p": (480, 854), "1080p": (1080, 1920), "4K": (2160, 3840)}
TINY_SIZE = 64, 96


@dataclasses.dataclass(frozen=True)
class Footage:
    """The data set in `root`, with shortcuts to its first sequence."""

    root: Path

    @property
    def annotation_directory(self) -> Path:
        return self.root / "Annotations/480p"

    @property
    def frame_directory(self) -> Path:
        return self.root / "JPEGImages/480p/clip0"

    @property
    def first_mask_path(self) -> Path:
        return self.annotation_directory / "clip0/00000.png"

    @property
    def dataset_flags(self) -> list[str]:
        return ["--dataset", "davis17", "--root", str(self.root), "--split", "val"]

    def read_frames(self) -> list[np.ndarray]:
        return [read_frame(path) for path in list_images(self.frame_directory)]

    def read_first_mask(self) -> np.ndarray:
        return read_mask(self.first_mask_path).ids


def write_footage(
    root: Path,
    frame_count: int,
    size: Size = SIZES["480p"],
    object_count: int = 1,
    sequence_count: int = 1,
) -> Footage:
    """Writes identical sequences, in which every frame is annotated with the first mask.

    Args:
      root: the data set's directory.
      frame_count: the length of each sequence. The demo clip is looped to reach it.
      size: the frames' height and width.
      object_count: the clip's one object is split into this many horizontal bands of equal area.
      sequence_count: the number of sequences.
    """
    footage, width_height = Footage(root), size[::-1]
    foreground = read_mask(DEMO_CLIP_DIRECTORY / "bunny.png").ids
    foreground = cv2.resize(foreground, width_height, interpolation=cv2.INTER_NEAREST)
    cumulative_area = np.cumsum(foreground.sum(1)) / (foreground.sum() + 1)  # [y], in [0, 1)
    png = encode_mask(foreground * (1 + cumulative_area * object_count).astype(np.uint8)[:, None])
    frames = list(open_video(DEMO_CLIP_DIRECTORY / "bunny.mp4").iterate_frames())
    sequence_names = [f"clip{index}" for index in range(sequence_count)]
    for index in range(frame_count):
        image = Image.fromarray(cv2.resize(frames[index % len(frames)], width_height))
        for name in sequence_names:
            (frame_directory := root / "JPEGImages/480p" / name).mkdir(parents=True, exist_ok=True)
            image.save(frame_directory / f"{index:05d}.jpg", quality=90)
            write_file_atomically(footage.annotation_directory / name / f"{index:05d}.png", png)
    write_file_atomically(root / "ImageSets/2017/val.txt", "\n".join(sequence_names).encode())
    return footage
