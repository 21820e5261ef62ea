"""Square crops of a frame with a network's coarse logits: the input of refinement-only training."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import grain
import numpy as np

from data_pipelines.masks import VOID
from data_pipelines.sampling.augment import Augmentation

STRIDE = 4  # of the coarse logits, in pixels
# Below this fraction of correct foreground, the prediction is of another object and is not used.
_MIN_AGREEMENT = 0.5
_COLOR_JITTER = Augmentation(colour=0.3, hue=0.5)


class Patch(NamedTuple):
    """Like a `Clip` of one frame. A batch is the same with a leading axis on each field."""

    frames: np.ndarray  # [1, y, x, 3] uint8
    labels: np.ndarray  # [1, y, x] uint8
    present: np.ndarray  # [object] bool: the network's presence prediction for the full frame
    coarse: np.ndarray  # [object, y / 4, x / 4] float16


class Example(NamedTuple):
    """A full frame, and the candidate patch positions in it."""

    full_frame: Patch
    centers: np.ndarray  # int16 [position, 2], (y, x) indices into `coarse`
    name: str


def find_examples(full_frame: Patch, name: str) -> list[Example]:
    """Returns one example, with patch positions on the ground-truth and predicted boundaries.

    Returns no example if the frame has no boundary, or if the prediction is of another object.
    """
    ground_truth = full_frame.labels[0, STRIDE // 2 :: STRIDE, STRIDE // 2 :: STRIDE]
    logits = np.where(full_frame.present[:, None, None], full_frame.coarse, -1)
    predicted = np.where(logits.max(0) > 0, logits.argmax(0) + 1, 0).astype(np.uint8)
    is_foreground = ((ground_truth > 0) | (predicted > 0)) & (ground_truth != VOID)
    boundaries = [
        cv2.morphologyEx(x, cv2.MORPH_GRADIENT, np.ones((2, 2))) for x in (ground_truth, predicted)
    ]
    centers = np.argwhere(np.logical_or(*boundaries)).astype(np.int16)
    if (
        not len(centers)
        or not is_foreground.any()
        or np.mean(ground_truth[is_foreground] == predicted[is_foreground]) < _MIN_AGREEMENT
    ):
        return []
    return [Example(full_frame, centers, name)]


def sample_patches(
    examples: Sequence[Example], size: int, seed: int
) -> grain.MapDataset[tuple[Patch, str]]:
    """Returns an infinite data set of patches with their names.

    Args:
      examples: the frames to crop.
      size: the side of a patch in pixels, a multiple of `STRIDE`.
      seed: each patch depends only on this and on its index.
    """
    frames = grain.MapDataset.source(examples).seed(seed).shuffle().repeat()
    return frames.random_map(functools.partial(_sample_patch, size // STRIDE))


def _sample_patch(cell_count: int, example: Example, rng: np.random.Generator) -> tuple[Patch, str]:
    """Crops near a random position, with a random rotation, flip and color jitter."""
    frames, labels, present, coarse = example.full_frame
    center = rng.choice(example.centers) + rng.integers(-cell_count // 4, cell_count // 4 + 1, 2)
    top, left = np.clip(center - cell_count // 2, 0, np.array(coarse.shape[1:]) - cell_count)
    rotation_count, flip_step = int(rng.integers(4)), rng.choice([1, -1])
    bottom, right = top + cell_count, left + cell_count

    def crop_and_flip(x: np.ndarray, scale: int) -> np.ndarray:
        x = x[:, scale * top : scale * bottom, scale * left : scale * right]
        return np.ascontiguousarray(np.rot90(x, rotation_count, (1, 2))[:, ::flip_step])

    frames = _COLOR_JITTER.jitter_colors(crop_and_flip(frames, STRIDE)[0], rng)[None]
    patch = Patch(frames, crop_and_flip(labels, STRIDE), present, crop_and_flip(coarse, 1))
    return patch, example.name
