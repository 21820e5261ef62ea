"""Training clips: a few frames of a video, or copies of a static image, augmented."""

import dataclasses
from typing import NamedTuple

import numpy as np

from data_pipelines.datasets import Sequence
from data_pipelines.masks import VOID
from data_pipelines.sampling.augment import Augmentation, warp_frame, warp_ids

_VOID_ID = 2**16 - 1  # not 255, which may be an object's id in a file
_MAX_ATTEMPTS = 10  # to sample a first frame and a crop that contain an object


class Clip(NamedTuple):
    """One training example. A batch has a leading axis on each field."""

    frames: np.ndarray  # [T, H, W, 3] uint8; the first is the reference
    labels: np.ndarray  # [T, H, W] uint8: 0 is the background, objects count from 1, VOID is void
    objects: np.ndarray  # [] int32: the object count. Only with `unroll` may one start late


@dataclasses.dataclass(frozen=True)
class ClipConfig:
    """The `clip.*` settings.

    Attributes:
      frames: the number of frames. The first fills the bank, and the others are segmented.
      size: their side in pixels. None stands for the network's input size, which replaces it
        before any clip is sampled.
      max_objects: the number of object slots. Further objects become background.
      unroll: track the clip with the recurrent step, which writes every frame to the bank. Its
        frames are then in time order, and objects may start after the first.
      truncate_every: with `unroll`, stop the gradient into the memory at every n-th frame.
    """

    frames: int = 6
    size: int | None = 400
    max_objects: int = 3
    unroll: bool = False
    truncate_every: int | None = None


def sample_clip(
    sequence: Sequence,
    rng: np.random.Generator,
    config: ClipConfig,
    augmentation: Augmentation,
    max_gap: int | None = None,
) -> tuple[Clip, str]:
    """Returns a random clip, and a name that lists its sequence and frames.

    Args:
      sequence: a video or a static image. Only its annotated frames are used.
      rng: the random generator.
      config: the clip's dimensions.
      augmentation: the ranges of the random transforms.
      max_gap: see `choose_frames`. With `config.unroll`, None stands for 1.
    """
    max_gap = max_gap or (1 if config.unroll else None)
    if (size := config.size) is None:
        raise ValueError("ClipConfig.size must be resolved before a clip is sampled")
    for _ in range(_MAX_ATTEMPTS):
        indices = choose_frames(sequence.annotated, config.frames, max_gap, rng)
        first_ids = _read_ids(sequence, indices[0])
        crop = augmentation.sample_crop(first_ids.shape, size, rng)
        candidates = _find_visible_objects(first_ids, crop, size)
        if candidates:
            break
    chosen = rng.permutation(candidates)[: config.max_objects].tolist()
    id_to_label = np.zeros(_VOID_ID + 1, np.uint8)  # objects that were not chosen become background
    id_to_label[[*chosen, _VOID_ID]] = [*range(1, len(chosen) + 1), VOID]

    images = {index: sequence.frame(index) for index in set(indices)}
    ids = {i: first_ids if i == indices[0] else _read_ids(sequence, i) for i in images}
    frames, labels = [], []
    for time, index in enumerate(indices):
        sequence.check_size(sequence.frames[index], images[index].shape, first_ids.shape)
        sequence.check_size(sequence.masks[index], ids[index].shape, first_ids.shape)
        matrix = crop @ augmentation.sample_motion(first_ids.shape, rng) if time else crop
        frame = warp_frame(images[index], matrix, size)
        frames.append(augmentation.jitter_colors(frame, rng) if time else frame)
        if time and config.unroll and len(chosen) < config.max_objects:
            for object_id in _find_visible_objects(ids[index], matrix, size):
                if not id_to_label[object_id] and len(chosen) < config.max_objects:
                    chosen.append(object_id)
                    id_to_label[object_id] = len(chosen)
        labels.append(id_to_label.take(warp_ids(ids[index], matrix, size)))

    name = sequence.name
    if len(sequence) > 1:
        name += f"[{' '.join(sequence.frame_names[index] for index in indices)}]"
    return Clip(np.stack(frames), np.stack(labels), np.array(len(chosen), np.int32)), name


def choose_frames(
    annotated: tuple[int, ...], count: int, max_gap: int | None, rng: np.random.Generator
) -> list[int]:
    """Returns the indices of a clip's frames.

    Args:
      annotated: the indices of the annotated frames. They repeat if there are fewer than `count`.
      count: the number of frames to return.
      max_gap: if None, frames are in random order. Otherwise they are in time order, forward or
        backward, and at most this many annotated frames apart.
      rng: the random generator.
    """
    if max_gap is None or len(annotated) < count:
        order = rng.permutation(len(annotated)) if max_gap is None else np.arange(len(annotated))
        cycle = np.concatenate([order, order[-2:0:-1]])
        return [annotated[position] for position in np.resize(cycle, count)]
    gaps = rng.integers(1, max_gap + 1, count - 1)
    while gaps.sum() >= len(annotated):
        gaps[gaps.argmax()] -= 1
    positions = rng.integers(len(annotated) - gaps.sum()) + np.cumsum([0, *gaps])
    return [annotated[position] for position in positions[:: rng.choice([1, -1])]]


def _find_visible_objects(ids: np.ndarray, crop: np.ndarray, size: int) -> list[int]:
    """Returns the ids that cover over 1% of the crop, or have over 25% of their area in it."""
    areas = np.bincount(warp_ids(ids, crop, size).ravel())[:_VOID_ID]
    area_scale = abs(np.linalg.det(crop))
    return [
        label
        for label in (np.flatnonzero(areas[1:]) + 1).tolist()
        if areas[label] > size**2 / 100
        or areas[label] > area_scale * np.count_nonzero(ids == label) / 4
    ]


def _read_ids(sequence: Sequence, index: int) -> np.ndarray:
    mask = sequence.mask(index)
    ids = mask.ids.astype(np.uint16)
    ids[mask.void] = _VOID_ID
    return ids
