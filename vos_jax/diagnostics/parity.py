"""Runs the same tracking and training steps on any device, and compares the results."""

from typing import Any

import jax
import numpy as np

from data_pipelines.sampling.clips import Clip
from vos_jax.diagnostics.seeded import make_box_video
from vos_jax.ops.target import use_device
from vos_jax.tracking.slot_layout import SlotLayout
from vos_jax.tracking.stepper import DeviceStepper
from vos_jax.tracking.tracker import Tracker
from vos_jax.training.config import ClipConfig, TrainConfig
from vos_jax.training.step import Trainer
from vos_jax.types import Size
from vos_jax.weights.storage import Weights

# docs/accelerators.md compares this limit with the errors of rounding and of wrong results.
MAX_RELATIVE_ERROR = 0.1
_CLIP_SIDE = 64


def compute_relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """Returns the L2 norm of `actual - expected`, over that of `expected` less its mean.

    The result is not finite if either array is not, or if `expected` is constant.
    """
    spread = np.linalg.norm(expected - expected.mean())
    with np.errstate(invalid="ignore", divide="ignore"):
        return float(np.linalg.norm(actual - expected) / spread)


def run_tracking_steps(tracker: Tracker, size: Size) -> np.ndarray:
    """Returns one object's probabilities [*size] on the frame after its input mask.

    Later frames depend on which entries were merged, and rounding can change that.
    """
    frames, masks = make_box_video(2, size, ids=(1,))
    tracker.reset()
    tracker.step(frames[0], masks[0])
    tracker.step(frames[1])
    return tracker.probabilities()[1]


def compile_step_without_mask(weights: Weights, device: Any, size: Size) -> None:
    """Compiles the second program that `run_tracking_steps` needs on an accelerator `device`."""
    stepper = DeviceStepper(weights.model, weights.variables, device)
    with use_device(device):
        state = SlotLayout.from_object_count(weights.model, size, 1, 0).create_state(device)
        stepper.run_step(state, stepper.upload_frame(np.zeros((*size, 3), np.uint8)), None)


def run_training_step(weights: Weights, device: Any) -> np.ndarray:
    """Returns all gradients of one two-frame clip on `device`, as one vector."""
    network = weights.model.network
    size = network.view_size(network.working_size((_CLIP_SIDE, _CLIP_SIDE)))
    frames, masks = make_box_video(2, size, ids=(1,))
    clips = Clip(frames[None], masks[None].astype(np.uint8), np.ones(1, np.int32))
    config = TrainConfig(clip=ClipConfig(frames=2, size=size[0], max_objects=1))
    with jax.default_device(device), use_device(device):
        trainer, state = Trainer.create(config, weights.model, weights.variables)
        output, _ = jax.jit(trainer.compute_gradients)(jax.device_put(state, device), clips)
    return np.concatenate([np.ravel(x) for x in jax.device_get(output.gradients).values()])
