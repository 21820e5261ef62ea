"""Compiles the step in a thread, while the caller prepares the first frame."""

import contextlib
import threading

import jax
import numpy as np

from vos_jax.ops.target import use_device
from vos_jax.tracking.compiled import compiled_step
from vos_jax.tracking.frame_masks import FrameMasks
from vos_jax.tracking.slot_layout import SlotLayout
from vos_jax.tracking.stepper import DeviceStepper


def start_step_compilation(stepper: DeviceStepper, layout: SlotLayout) -> None:
    """Lowers the step that takes input masks, and starts a thread that compiles it.

    XLA releases the GIL while it compiles a program or loads it from the compile cache. The first
    step waits for the thread, and then finds the program in JAX's in-memory cache.
    """
    size, device = layout.working_size, stepper.device
    frame = np.zeros((*size, 3), np.uint8)
    masks = FrameMasks(np.zeros((1, *size), np.uint8), may_overlap=False)
    sharding = jax.device_put(0, device).sharding
    with use_device(device):
        state = layout.get_state_shapes()
        views = jax.eval_shape(lambda state: stepper.prepare_views(state, frame, masks), state)
        # The cache key includes that the arguments are committed to the device.
        state, views = jax.tree.map(lambda x: x.update(sharding=sharding), (state, views))
        lowered = compiled_step.lower(stepper.model, stepper.tuned_variables, state, views)

    def compile_step() -> None:
        # The context is local to a thread. After a failure the first step compiles, and raises.
        with use_device(device), contextlib.suppress(jax.errors.JaxRuntimeError):
            lowered.compile()

    # `cli.main` finds the thread by its name, to exit without it after a failure.
    stepper.compile_thread = threading.Thread(target=compile_step, name="compile_step")
    stepper.compile_thread.start()
