"""Tracking from simulated clicks on each object's first frame, as SAM 2 is evaluated."""

from collections.abc import Callable

import cv2
import jax
import numpy as np

from data_pipelines.prompts import Prompt
from vos_jax.evaluation.boxes import BoxPromptTracker
from vos_jax.tracking.prompter import Prompter
from vos_jax.weights.storage import Weights


class ClickPromptTracker(BoxPromptTracker):
    """Prompts each object with `click_count` clicks instead of a box."""

    def __init__(
        self,
        weights: Weights,
        device: jax.Device,
        flip: bool,
        scales: tuple[float, ...],
        click_count: int,
        prompter: Prompter | None = None,
    ):
        super().__init__(weights, device, flip, scales, prompter)
        self._click_count = click_count

    def _create_prompt(self, frame: np.ndarray, object_id: int, mask: np.ndarray) -> Prompt:
        return simulate_clicks(
            mask, self._click_count, lambda prompt: self._predict_object(frame, object_id, prompt)
        )


def simulate_clicks(
    ground_truth: np.ndarray, click_count: int, predict_mask: Callable[[Prompt], np.ndarray]
) -> Prompt:
    """Returns clicks of which each is in the largest error that the earlier ones leave.

    Args:
      ground_truth: bool [H, W], not empty.
      click_count: the number of clicks, at least 1. There are fewer if no error remains.
      predict_mask: returns bool [H, W] for the clicks so far.
    """
    points: list[tuple[int, int]] = []
    exclude: list[tuple[int, int]] = []
    result = np.zeros_like(ground_truth)
    for index in range(click_count):
        if index:
            result = predict_mask(Prompt(points=points, exclude=exclude))
        if click := find_next_click(ground_truth, result):
            (points if ground_truth[click[1], click[0]] else exclude).append(click)
    return Prompt(points=points, exclude=exclude)


def find_next_click(ground_truth: np.ndarray, result: np.ndarray) -> tuple[int, int] | None:
    """Returns the pixel (x, y) that is farthest inside an error, or None if there is no error.

    Both masks are bool [H, W]. False positives and false negatives are separate regions, which the
    frame's border also bounds. In a tie, a false positive is chosen.
    """
    errors = (result & ~ground_truth, ground_truth & ~result)
    distances = np.stack(
        [
            cv2.distanceTransform(np.pad(x, 1).view(np.uint8), cv2.DIST_L2, cv2.DIST_MASK_PRECISE)
            for x in errors
        ]
    )
    _, y, x = np.unravel_index(distances.argmax(), distances.shape)
    return (int(x) - 1, int(y) - 1) if distances.any() else None
