"""`Prompter`: computes a frame's masks from boxes and points, for any network to track."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from data_pipelines.errors import InputError
from data_pipelines.masks.overlaps import flatten_masks
from data_pipelines.prompts import Prompt, clip_prompts
from vos_jax.networks.base import PromptableNetwork
from vos_jax.tracking import limits, resizing
from vos_jax.tracking.inputs import FrameLike, resolve_device, validate_frame
from vos_jax.tracking.prompt_decoding import PromptedView
from vos_jax.types import Variables
from vos_jax.weights.loading import load_prompt_weights
from vos_jax.weights.storage import Weights


class Prompter:
    """Segments one whole frame per call. It keeps the latest frame's features for further calls."""

    def __init__(
        self, network: PromptableNetwork, variables: Variables, device: Any = None
    ) -> None:
        """Puts `variables`, the weights of `network` with its prompt tensors, on `device`."""
        self._network, self._device = network, resolve_device(device)
        self.variables = jax.device_put(variables, self._device)
        self._latest: tuple[np.ndarray, PromptedView] | None = None

    def mask(self, frame: FrameLike, prompts: Mapping[int, Prompt]) -> np.ndarray:
        """Returns the object ids [y, x] of `frame`. Where objects overlap, the smaller is on top.

        Args:
          frame: RGB uint8 [y, x, 3].
          prompts: by object id, in pixels of `frame`.

        Raises:
          InputError: if a prompt is invalid, or finds nothing.
        """
        image = validate_frame(frame, None)
        return flatten_masks(self.get_masks(image, prompts), image.shape[:2])

    def get_masks(self, frame: FrameLike, prompts: Mapping[int, Prompt]) -> dict[int, np.ndarray]:
        """Like `mask`, but returns each object's bool mask [y, x]. They may overlap."""
        masks = self._predict_masks(validate_frame(frame, None), prompts)
        for object_id, mask in masks.items():
            if not mask.any():
                raise InputError(
                    f"object {object_id}: nothing was found; give it a tight box, and points on it"
                )
        return masks

    def predict_labels(self, frame: FrameLike, prompts: Mapping[int, Prompt]) -> np.ndarray:
        """Like `mask`, but an object may get no pixel."""
        image = validate_frame(frame, None)
        return flatten_masks(self._predict_masks(image, prompts), image.shape[:2])

    def predict_logits(self, image: np.ndarray, prompts: Mapping[int, Prompt]) -> np.ndarray:
        """Returns float32 [1 + object, y, x] at the network's size, for an RGB uint8 `image`."""
        size = image.shape[0], image.shape[1]
        prompts = clip_prompts(prompts, size)
        limits.check_limits(size, len(prompts))
        for object_id, prompt in prompts.items():
            if not prompt.box and not prompt.points:
                raise InputError(
                    f"object {object_id} is not being tracked, so it needs a box or a point on it"
                )
        view = self.encode_frame(image)
        logits = np.zeros((1 + len(prompts), *self._network.view_size(size)), np.float32)
        for index, prompt in enumerate(prompts.values(), 1):
            logits[index] = view.predict_logits(prompt)
        return logits

    def encode_frame(self, image: np.ndarray) -> PromptedView:
        """Returns the view of all of RGB uint8 `image` [y, x, 3]."""
        latest = self._latest
        if latest is None or not np.array_equal(latest[0], image):
            view = PromptedView.from_frame(self._network, self.variables, self._device, image)
            self._latest = latest = image.copy(), view
        return latest[1]

    def _predict_masks(
        self, image: np.ndarray, prompts: Mapping[int, Prompt]
    ) -> dict[int, np.ndarray]:
        size, planes = (image.shape[0], image.shape[1]), self.predict_logits(image, prompts)[1:]
        masks = (resizing.resize_logits(plane, size) > 0 for plane in planes)
        return dict(zip(prompts, masks, strict=True))


def load_prompter(weights: Weights, device: Any = None) -> Prompter:
    """Returns the prompter for a tracker with `weights`: see `load_prompt_weights`."""
    prompt_weights = load_prompt_weights(weights)
    network = prompt_weights.model.network
    assert isinstance(network, PromptableNetwork)
    return Prompter(network, prompt_weights.variables, device)
