"""Builds short videos with exact ground truth, each of which provokes one kind of tracking error.

The footage comes from annotated sequences that may be used for choosing settings.
"""

import dataclasses
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import cv2
import numpy as np

from data_pipelines.datasets import Sequence

type Masks = dict[int, np.ndarray]  # bool [y, x], by object id

_CORRECTION_INDEX = 3
_FOLLOWING_FRAME_COUNT = 8
_CUTAWAY_LENGTH = 6
_RETURN_FRAME_COUNT = 3


@dataclasses.dataclass(frozen=True)
class Step:
    """One frame of a video.

    Attributes:
      frame: RGB uint8 [y, x, 3].
      ground_truth: the masks to score; empty for a frame that is not scored.
      mask: the argument of `Tracker.step`.
      removed_id: an object to remove before this frame.
    """

    frame: np.ndarray
    ground_truth: Masks = dataclasses.field(default_factory=dict)
    mask: Any = None
    removed_id: int | None = None


class Case(NamedTuple):
    """A video, and the easier videos on which the same ground truth is scored for comparison."""

    name: str
    steps: Iterable[Step]
    references: tuple[Iterable[Step], ...] = ()


def make_sequence_case(sequence: Sequence, stride: int) -> Case:
    """Returns every `stride`-th frame, scored as DAVIS does: without the first and last."""
    first_ids = sequence.mask(0).ids
    object_ids = np.unique(first_ids[first_ids > 0]).tolist()

    def iterate_steps() -> Iterator[Step]:
        yield Step(sequence.frame(0), mask=first_ids)
        for index in range(stride, len(sequence) - 1, stride):
            ids = sequence.mask(index).ids
            yield Step(sequence.frame(index), {i: ids == i for i in object_ids})

    return Case(sequence.name, iterate_steps())


def make_correction_cases(sequence: Sequence) -> Iterator[Case]:
    """Corrects objects 1 and 2 as one to one of them, and the reverse, and adds one again.

    The reference is a new tracker that starts from the correction.
    """
    frames, ids = _read_clip(sequence, _CORRECTION_INDEX + 1 + _FOLLOWING_FRAME_COUNT)
    both = [np.isin(x, (1, 2)) for x in ids]
    second = [x == 2 for x in ids]
    for kind, before, after in ("narrow", both, second), ("widen", second, both):
        prefix = [
            Step(frames[0], mask=before[0]),
            *(Step(frame) for frame in frames[1:_CORRECTION_INDEX]),
        ]
        suffix = _make_steps(frames[_CORRECTION_INDEX:], {1: after[_CORRECTION_INDEX:]})
        yield Case(f"{sequence.name} {kind}", prefix + suffix, (suffix,))

    first, *rest = _make_steps(frames[_CORRECTION_INDEX:], {9: second[_CORRECTION_INDEX:]})
    prefix = [
        Step(frames[0], mask=ids[0] * both[0]),
        Step(frames[1], removed_id=2),
        *(Step(frame) for frame in frames[2:_CORRECTION_INDEX]),
    ]
    readded = dataclasses.replace(first, mask=9 * second[_CORRECTION_INDEX])
    yield Case(f"{sequence.name} re-add", [*prefix, readded, *rest], ([first, *rest],))


def make_touch_up_case(sequence: Sequence) -> Case:
    """Gives the ground truth of object 1 again. The reference does not."""
    frames, ids = _read_clip(sequence, _CORRECTION_INDEX + 1 + _FOLLOWING_FRAME_COUNT)
    plain = _make_steps(frames, {1: [x == 1 for x in ids]})
    for index in range(1, _CORRECTION_INDEX + 1):
        plain[index] = Step(frames[index])
    touched = plain.copy()
    touched[_CORRECTION_INDEX] = Step(frames[_CORRECTION_INDEX], mask=ids[_CORRECTION_INDEX] == 1)
    return Case(sequence.name, touched, (plain,))


def make_cutaway_case(sequence: Sequence, others: list[Sequence], changes_scene: bool) -> Case:
    """Shows 3 frames, 6 of two `others`, and 3 of a later moment, optionally on a third's scene."""
    frames, ids = _read_clip(sequence, 3)
    size, absent = ids[0].shape, {1: np.zeros_like(ids[0], bool)}
    steps = [Step(frames[0], mask=ids[0] == 1), *(Step(frame) for frame in frames[1:])]
    for other in others[:2]:
        steps += [Step(_resize(other.frame(i), size), absent) for i in range(_CUTAWAY_LENGTH // 2)]
    starts = range(2 * len(sequence) // 3, 0, -1)
    start = next(i for i in starts if (sequence.mask(i + _RETURN_FRAME_COUNT - 1).ids == 1).any())
    for offset in range(_RETURN_FRAME_COUNT):
        index = start + offset
        frame, mask = sequence.frame(index), sequence.mask(index).ids == 1
        if changes_scene:
            frame = _paste_object(_resize(others[2].frame(offset), size), frame, mask)
        steps.append(Step(frame, {1: mask}))
    return Case(sequence.name, steps)


def make_distractor_case(sequence: Sequence) -> Case:
    """Moves a mirrored copy of object 1 past it, behind it. The reference has no copy."""
    frames, ids = _read_clip(sequence, 1 + _FOLLOWING_FRAME_COUNT)
    masks, composites = [x == 1 for x in ids], frames[:1]
    for index, (frame, mask) in enumerate(zip(frames[1:], masks[1:], strict=True)):
        columns = np.flatnonzero(mask.any(0))
        offset = np.ptp(columns) * (2.4 * index / (_FOLLOWING_FRAME_COUNT - 1) - 1.2)
        matrix = np.array([[-1, 0, 2 * columns.mean() + offset], [0, 1, 0]])
        copy, copy_mask = (
            cv2.warpAffine(x, matrix, mask.shape[::-1]) for x in (frame, mask.astype(np.uint8))
        )
        composites.append(_paste_object(frame, copy, (copy_mask > 0) & ~mask))
    return Case(
        sequence.name, _make_steps(composites, {1: masks}), (_make_steps(frames, {1: masks}),)
    )


def make_nested_case(sequence: Sequence) -> Case:
    """Tracks objects 1 and 2 as one whole, and 2 as its part. The references track each alone."""
    frames, ids = _read_clip(sequence, 1 + _FOLLOWING_FRAME_COUNT, stride=2)
    masks = {1: [np.isin(x, (1, 2)) for x in ids], 2: [x == 2 for x in ids]}
    references = tuple(_make_steps(frames, {i: masks[i]}) for i in masks)
    return Case(sequence.name, _make_steps(frames, masks), references)


def make_large_frame_cases(sequence: Sequence, others: list[Sequence]) -> Iterator[Case]:
    """Places a clip among `others`, as one ninth of the frame and in one six times as wide."""
    frames, ids = _read_clip(sequence, 1 + _FOLLOWING_FRAME_COUNT)
    masks = [x == 1 for x in ids]
    height, width = size = masks[0].shape
    reference = _make_steps(frames, {1: masks})
    for kind, (rows, columns) in ("ninth", (3, 3)), ("wide", (1, 6)):
        tiles = [_resize(others[i % len(others)].frame(0), size) for i in range(rows * columns)]
        mosaic = np.vstack([np.hstack(tiles[row::rows]) for row in range(rows)])
        top, left = rows // 2 * height, (columns - 1) // 2 * width

        def embed_tile(tile: np.ndarray, canvas: np.ndarray) -> np.ndarray:
            canvas = canvas.copy()
            canvas[top : top + height, left : left + width] = tile  # noqa: B023
            return canvas

        large_masks = [embed_tile(x, np.zeros(mosaic.shape[:2], bool)) for x in masks]
        steps = _make_steps([embed_tile(x, mosaic) for x in frames], {1: large_masks})
        yield Case(f"{sequence.name} {kind}", steps, (reference,))


def _read_clip(
    sequence: Sequence, frame_count: int, stride: int = 1
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Returns the first frames, and their ids."""
    indices = range(0, len(sequence), stride)[:frame_count]
    return [sequence.frame(i) for i in indices], [sequence.mask(i).ids for i in indices]


def _make_steps(frames: list[np.ndarray], masks: dict[int, list[np.ndarray]]) -> list[Step]:
    """Gives each object's first mask, and scores the later ones."""
    first, *later = ({i: x[index] for i, x in masks.items()} for index in range(len(frames)))
    return [Step(frames[0], mask=first), *map(Step, frames[1:], later)]


def _resize(frame: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(frame, size[::-1], interpolation=cv2.INTER_AREA)


def _paste_object(background: np.ndarray, frame: np.ndarray, mask: np.ndarray) -> np.ndarray:
    alpha = cv2.GaussianBlur(mask.astype(np.float32), (0, 0), 0.8)  # simulates optical blur
    return cv2.blendLinear(frame, background, alpha, 1 - alpha)
