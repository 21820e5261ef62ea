"""Predicts a frame's masks without the refinement, and maps their uncertainty to the frame."""

import functools
from typing import NamedTuple

import jax
import numpy as np
from jax import Array

from vos_jax import inference
from vos_jax.model import Model
from vos_jax.networks.base import CELL_SIDE, Network
from vos_jax.ops.target import use_device
from vos_jax.tracking import resizing
from vos_jax.types import Size, Variables


class UnrefinedPrediction(NamedTuple):
    """A prediction with `network.refine=False`, at the frame's size.

    Attributes:
      labels: [y, x], object ids.
      uncertainty: float32 [y, x], the paper's Eq. 7, and 0 outside the windows. None if the
        network reports no uncertainty.
      windows: the rows and columns of each distinct window that was the network's input.
    """

    labels: np.ndarray
    uncertainty: np.ndarray | None
    windows: list[tuple[slice, slice]]

    @property
    def window(self) -> tuple[slice, slice]:
        """The rows and columns of the smallest rectangle that contains all `windows`."""
        rows, columns = (
            slice(min(x.start for x in axis), max(x.stop for x in axis))
            for axis in zip(*self.windows, strict=True)
        )
        return rows, columns


def predict_unrefined(
    model: Model, variables: Variables, state: inference.State, frame: np.ndarray, ids: np.ndarray
) -> UnrefinedPrediction:
    """Runs one step with `network.refine=False`, and leaves `state` unchanged.

    Args:
      model: the tracker's model.
      variables: its weights.
      state: the tracker's state before `frame`.
      frame: RGB uint8 [y, x, 3], at its original size.
      ids: [1 + object], 0 and then the object id of each plane of the logits.
    """
    if hasattr(model.network, "refine"):
        model = model.override({"network.refine": False})
    size = frame.shape[0], frame.shape[1]
    working_size = model.network.working_size(size)
    image = resizing.resize_image(frame, working_size)
    with use_device(jax.local_devices()[0]):
        labels, details = jax.device_get(_predict_labels(model, variables, state, image))
    labels = ids[resizing.resize_mask(labels, size)]
    corners = np.round(details["window"][: len(ids) - 1] * size).astype(int).tolist()
    windows = [
        (slice(top, max(bottom, top + 1)), slice(left, max(right, left + 1)))
        for (top, left), (bottom, right) in corners
    ]
    distinct_windows = list(dict.fromkeys(windows))
    if "uncertainty" not in details:
        return UnrefinedPrediction(labels, None, distinct_windows)
    uncertainty, planes = np.zeros(size, np.float32), details["uncertainty"]
    for window, plane in zip(windows, planes.reshape(-1, *planes.shape[-2:]), strict=False):
        plane = _remove_padding(plane, model.network, working_size)
        plane = resizing.resize_logits(plane, uncertainty[window].shape)
        uncertainty[window] = np.maximum(uncertainty[window], plane)
    return UnrefinedPrediction(labels, uncertainty, distinct_windows)


@functools.partial(jax.jit, static_argnames="model")
def _predict_labels(
    model: Model, variables: Variables, state: inference.State, frame: Array
) -> tuple[Array, dict[str, Array]]:
    """Returns the labels and the details. The next state is unused, so XLA removes the write."""
    _, output = inference.step(model, variables, state, frame)
    return output.labels, output.details


def _remove_padding(plane: np.ndarray, network: Network, working_size: Size) -> np.ndarray:
    """Resizes `plane` [y, x] to the network's padded input, and crops the centered view."""
    height, width = view_size = network.view_size(working_size)
    rows, columns = network.grid(view_size)
    padded = resizing.resize_logits(
        plane.astype(np.float32), (rows * CELL_SIDE, columns * CELL_SIDE)
    )
    top, left = (len(padded) - height) // 2, (padded.shape[1] - width) // 2
    return padded[top : top + height, left : left + width]
