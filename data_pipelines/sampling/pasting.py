"""Pastes an object from one clip into another, to create contact and occlusion."""

import cv2
import numpy as np

from data_pipelines.sampling.augment import warp_frame, warp_ids
from data_pipelines.sampling.clips import Clip

_SCALE_RANGE = 0.4, 0.9
_VELOCITY_STDDEV = 0.05  # per frame, as a fraction of the clip's size


def paste_object(background: Clip, foreground: Clip, rng: np.random.Generator) -> Clip:
    """Returns `background` with a moving object added, under the next unused label.

    Args:
      background: returned unchanged if over half of an object would be occluded in its first frame.
      foreground: a clip of the same dimensions, whose first object is pasted.
      rng: the random generator.
    """
    size, label = background.labels.shape[-1], int(background.objects) + 1
    scale = rng.uniform(*_SCALE_RANGE)
    corner, velocity = (
        rng.uniform(0, 1 - scale, 2) * size,
        rng.normal(0, _VELOCITY_STDDEV * size, 2),
    )
    frames, labels = background.frames.copy(), background.labels.copy()
    for time in range(len(frames)):
        matrix = np.diag([scale, scale, 1])
        matrix[:2, 2] = corner + time * velocity
        covered = warp_ids(foreground.labels[time], matrix, size) == 1
        alpha = cv2.GaussianBlur(covered.astype(np.float32), (0, 0), 0.8)  # simulates optical blur
        pasted = warp_frame(foreground.frames[time], matrix, size)
        frames[time] = cv2.blendLinear(pasted, frames[time], alpha, 1 - alpha)
        labels[time][covered] = label
    old_areas, new_areas = (
        np.bincount(x[0].ravel(), minlength=256) for x in (background.labels, labels)
    )
    if not new_areas[label] or (new_areas[1:label] < old_areas[1:label] / 2).any():
        return background
    return Clip(frames, labels, np.array(label, np.int32))
