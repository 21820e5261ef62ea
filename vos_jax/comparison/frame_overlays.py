"""Renders selected frames as JPEG overlays of the ground truth and of each row's mask."""

import io
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from data_pipelines.video.overlay import draw_overlay
from vos_jax.comparison.frame_selection import SelectedFrame
from vos_jax.comparison.pairing import Comparison
from vos_jax.evaluation.protocol import create_tasks
from vos_jax.evaluation.results import ResultReader

_IMAGE_WIDTH = 560  # pixels
_ASPECT_RATIO = 16 / 10


class FrameOverlays(NamedTuple):
    frame: SelectedFrame
    jpegs: list[bytes]  # the ground truth, then each row's first run, all with the same crop


def render_overlays(
    comparison: Comparison, selected_frames: list[SelectedFrame]
) -> list[FrameOverlays]:
    """Reads the data set and the runs' masks, and renders each selected object."""
    if not selected_frames:
        return []
    objects = [comparison.objects[selected.object_index] for selected in selected_frames]
    sequence_names = tuple(scores.sequence for scores in objects)
    dataset = comparison.baseline.dataset.open_dataset().select_sequences(sequence_names)
    tasks = {task.sequence.name: task for task in create_tasks(dataset)}
    overlays = []
    for selected, scores in zip(selected_frames, objects, strict=True):
        task, frame_name = tasks[scores.sequence], scores.frames[selected.frame_index]
        index = {task.sequence.frame_names[i]: i for i in task.scored}.get(frame_name)
        if index is None:
            raise FileNotFoundError(f"{scores.sequence} has no ground truth for frame {frame_name}")
        predictions = (
            ResultReader(row.runs[0].mask_directory, task).read_masks(index, [scores.id])
            for row in comparison.rows
        )
        frame = task.sequence.frame(index)
        # A mask whose size has changed since it was scored is resized to the frame.
        masks = [
            _resize_mask(masks_by_id[scores.id].view(np.uint8), frame.shape[:2])
            for masks_by_id in (task.sequence.read_object_masks(index, [scores.id]), *predictions)
        ]
        crop = _compute_crop(np.any(masks, axis=0))
        jpegs = [_encode_overlay(frame[crop], mask[crop]) for mask in masks]
        overlays.append(FrameOverlays(selected, jpegs))
    return overlays


def _compute_crop(foreground: np.ndarray) -> tuple[slice, slice]:
    """Returns a padded box around `foreground` (bool [y, x]), at least a third of its height."""
    height, width = foreground.shape
    left, top, box_width, box_height = cv2.boundingRect(foreground.view(np.uint8))
    crop_height = max(1.2 * box_height, 1.2 * box_width / _ASPECT_RATIO, height / 3)
    return (
        _clamp_interval(top + box_height / 2, crop_height, height),
        _clamp_interval(left + box_width / 2, crop_height * _ASPECT_RATIO, width),
    )


def _clamp_interval(center: float, length: float, limit: int) -> slice:
    """Returns an interval of `length` around `center`, shifted and cut to fit in [0, limit)."""
    length = min(max(round(length), 1), limit)
    start = round(min(max(center - length / 2, 0), limit - length))
    return slice(start, start + length)


def _encode_overlay(frame: np.ndarray, mask: np.ndarray) -> bytes:
    size = max(1, round(_IMAGE_WIDTH * mask.shape[0] / mask.shape[1])), _IMAGE_WIDTH
    image = np.asarray(Image.fromarray(frame).resize(size[::-1]))
    buffer = io.BytesIO()
    Image.fromarray(draw_overlay(image, _resize_mask(mask, size))).save(buffer, "JPEG", quality=85)
    return buffer.getvalue()


def _resize_mask(mask: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST)
