"""`step`: the three stages of one frame as one pure function."""

import functools
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from data_pipelines.errors import InputError
from vos_jax.inference.input_masks import apply_input_masks
from vos_jax.inference.state import State
from vos_jax.inference.view_step import segment_views
from vos_jax.inference.views import InputMasks, prepare_views
from vos_jax.model import Model
from vos_jax.ops.target import compute_if, dispatch_by_platform
from vos_jax.policies import BankStatistics
from vos_jax.slots import ABSENT, prepend_background
from vos_jax.types import Variables


class Output(NamedTuple):
    """One frame's result.

    Attributes:
      logits: float32 [1 + object, y, x]; their softmax over axis 0 is the soft mask.
      bank: the bank's size, and its merged, evicted and expired entries.
      details: the network's intermediate results, such as its uncertainty, and the "window".
    """

    logits: Array
    bank: BankStatistics
    details: dict[str, Array]

    @property
    def labels(self) -> Array:
        """int32 [y, x]: 0 for the background, or the number of the object with the top logit.

        Where objects overlap, the smaller has the pixel.
        """
        return self.details["labels"] if "labels" in self.details else self.logits.argmax(-3)


def step(
    model: Model, variables: Variables, state: State, frame: Array, mask: Array | None = None
) -> tuple[State, Output]:
    """Segments one frame and memorizes it.

    Args:
      model: static under `jit`.
      variables: the weights. `tune(variables)` makes the step faster on a CPU.
      state: from `init` or the previous step. If it is donated, the bank is updated in place.
      frame: RGB [y, x, 3]: uint8, or float in [0, 1].
      mask: object numbers [y, x]; or bool [object, y, x], which may overlap. Each object that
        occurs in it is added or corrected; the others are tracked. All zeros gives the result of
        None, which is faster on an accelerator.
    """
    if frame.ndim != 3 or frame.shape[-1] != 3:
        raise InputError(f"a frame must have the shape [height, width, 3], not {frame.shape}")
    size, network = (frame.shape[0], frame.shape[1]), model.network
    if mask is not None and mask.shape not in (size, (len(state.missed_frames), *size)):
        raise InputError(f"the mask has the shape {mask.shape}, but the frame {frame.shape}")
    if network.has_window(size) and size != (working_size := network.working_size(size)):
        raise InputError(f"frames must have the network's working size {working_size}, not {size}")
    return dispatch_by_platform(functools.partial(_run_step, model), variables, state, frame, mask)


def _run_step(
    model: Model, variables: Variables, state: State, frame: Array, mask: Array | None
) -> tuple[State, Output]:
    size, network = (frame.shape[0], frame.shape[1]), model.network
    numbers = jnp.arange(1, len(state.missed_frames) + 1)[:, None, None]
    inputs = None
    if mask is not None:
        layers = jnp.where(mask, numbers, 0) if mask.ndim == 3 else mask[None]
        inputs = InputMasks(layers, jnp.array(mask.ndim == 3))
    views = prepare_views(network, state, jnp.asarray(frame), inputs)
    next_state, output = segment_views(model, variables, state, views)

    def paste_planes(planes: Array) -> Array:
        if not network.has_window(size):
            return planes
        return output.logits._replace(planes=planes).paste_objects(size)

    logits = paste_planes(output.logits.planes)
    if inputs is not None and network.has_window(size):
        masks = (inputs.layers[:, None] == numbers).any(0)
        apply_masks = functools.partial(apply_input_masks, logits, masks, next_state.overlaps)
        logits = compute_if(masks.any(), apply_masks, logits)
    details = output.prediction.details | {"window": views.windows}
    if network.has_independent_objects:
        labels = output.logits.compute_labels(size, lambda index: logits[1 + index])
        details["labels"] = labels.astype(jnp.int32)
    if (ungated := output.prediction.ungated_logits) is not None:
        ungated = jnp.where(state.active_objects[:, None, None], ungated, ABSENT)
        details["ungated_logits"] = paste_planes(prepend_background(ungated))
    return next_state, Output(logits, output.bank, details)
