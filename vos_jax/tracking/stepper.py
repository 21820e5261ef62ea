"""`DeviceStepper`: dispatches one model's compiled programs to one device."""

import threading
from typing import Any

import jax
import numpy as np
from jax import Array

from vos_jax.inference import State
from vos_jax.inference.views import InputMasks, Refinements, Views
from vos_jax.model import Model
from vos_jax.ops.convolution import tune
from vos_jax.ops.target import describe_device
from vos_jax.tracking import resizing
from vos_jax.tracking.batching import StepBatcher
from vos_jax.tracking.compiled import StepResult, compiled_prepare_views, compiled_step
from vos_jax.tracking.frame_masks import FrameMasks
from vos_jax.types import Size, Variables

type Frame = Array | np.ndarray


class DeviceStepper:
    """Holds the variables on the device. No method waits for the device.

    Call the methods under `use_device(self.device)`.
    """

    def __init__(self, model: Model, variables: Variables, device: Any) -> None:
        self.model, self.device = model, device
        self.variables = jax.device_put(variables, device)
        self.batcher: StepBatcher | None = None
        self.compile_thread: threading.Thread | None = None
        is_tunable = model.network.dtype == "float32"
        self.tuned_variables = tune(self.variables) if is_tunable else self.variables

    def upload_frame(self, image: np.ndarray) -> Frame:
        """Returns RGB uint8 `image` [y, x, 3] at the working size, for `prepare_views`.

        A frame that has that size stays on the host: a compiled program transfers its NumPy
        arguments in a fraction of the time of `jax.device_put`.
        """
        # JAX reads its inputs asynchronously, and the caller may reuse its buffer: hence the copy.
        frame, size = np.array(image, order="C"), (image.shape[0], image.shape[1])
        if (working_size := self.model.network.working_size(size)) == size:
            return frame
        return resizing.resize_frame(jax.device_put(frame, self.device), working_size)

    def prepare_views(self, state: State, frame: Frame, masks: FrameMasks | None) -> Views:
        """Crops `frame`, which comes from `upload_frame`, and the input `masks` of any size."""
        size, inputs = (frame.shape[0], frame.shape[1]), None
        if masks is None and not self.batcher and describe_device(self.device).is_cpu:
            # On a CPU conditionals are free, so one program serves all frames.
            masks = FrameMasks(np.zeros((1, *size), np.uint8), may_overlap=False)
        if masks is not None:
            inputs = _convert_masks(masks, size, len(state.missed_frames))
        # The bank is left out, so that its size does not cause a compilation.
        geometry = state.replace(bank=None, network=None)
        return compiled_prepare_views(self.model.network, geometry, frame, inputs)

    def run_step(self, state: State, frame: Frame, masks: FrameMasks | None) -> StepResult:
        """Runs one step on the arguments of `prepare_views`. It takes over the state's buffers."""
        run = self.batcher.run_step if self.batcher and masks is None else compiled_step
        views = self.prepare_views(state, frame, masks)
        if self.compile_thread:  # JAX would wait for it too, but Ctrl-C cannot interrupt that wait
            self.compile_thread.join()
        return run(self.model, self.tuned_variables, state, views)


def _convert_masks(masks: FrameMasks, size: Size, object_count: int) -> InputMasks:
    """Returns `masks` at the working `size`, for a state with `object_count` object slots."""
    numbers, fractions = range(1, object_count + 1), masks.contradicted_fractions
    refinements = Refinements(
        np.array([number in fractions for number in numbers]),  # type: ignore[arg-type]
        np.array([fractions.get(number, 0) for number in numbers], np.float32),  # type: ignore[arg-type]
    )
    layers = masks.layers
    if layers.shape[1:] != size:
        layers = np.stack([resizing.resize_mask(layer, size) for layer in layers])
    return InputMasks(layers.astype(np.uint8), np.array(masks.may_overlap), refinements)  # type: ignore[arg-type]
