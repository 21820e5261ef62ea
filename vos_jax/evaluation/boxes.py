"""Tracking from the bounding box of each object's first mask."""

from collections.abc import Iterator

import jax
import numpy as np

from data_pipelines.prompts import Prompt
from vos_jax.evaluation.ensemble import EnsembleResult, EnsembleTracker, TrackerInput
from vos_jax.evaluation.protocol import InputMask
from vos_jax.tracking.prompter import Prompter, load_prompter
from vos_jax.tracking.result import Result
from vos_jax.weights.storage import Weights


class BoxPromptTracker(EnsembleTracker):
    """Replaces each input mask by the mask that a `Prompter` predicts from its objects' boxes."""

    def __init__(
        self,
        weights: Weights,
        device: jax.Device,
        flip: bool,
        scales: tuple[float, ...],
        prompter: Prompter | None = None,
    ):
        """Takes the arguments of `EnsembleTracker`. `prompter` is by default that of `weights`."""
        super().__init__(weights, device, flip, scales)
        self._prompter = prompter or load_prompter(weights, device)

    def track_frames(self, inputs: Iterator[TrackerInput]) -> Iterator[Result | EnsembleResult]:
        return super().track_frames(
            (frame, None if mask is None else self._predict_mask(frame, mask))
            for frame, mask in inputs
        )

    def _create_prompt(self, frame: np.ndarray, object_id: int, mask: np.ndarray) -> Prompt:
        """Returns the prompt for an object whose ground truth on `frame` is `mask`, bool [H, W]."""
        return Prompt.from_mask(mask)

    def _predict_mask(self, frame: np.ndarray, mask: InputMask) -> InputMask | None:
        if isinstance(mask, dict):  # objects may overlap, so they do not compete for pixels
            return {
                i: self._predict_object(frame, i, self._create_prompt(frame, i, x))
                for i, x in mask.items()
                if x.any()
            }
        object_ids = np.unique(mask[mask > 0]).tolist()
        prompts = {i: self._create_prompt(frame, i, mask == i) for i in object_ids}
        return self._prompter.predict_labels(frame, prompts) if prompts else None

    def _predict_object(self, frame: np.ndarray, object_id: int, prompt: Prompt) -> np.ndarray:
        return self._prompter.predict_labels(frame, {object_id: prompt}) > 0
