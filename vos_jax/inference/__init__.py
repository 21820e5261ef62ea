"""Tracking as two pure functions, `init` and `step`, for `jit`, `scan`, `vmap` and `grad`.

Here frames already have the network's working size, and objects are numbered 1, 2, 3...
`Tracker` adds arbitrary sizes and ids.
"""

from vos_jax.inference.frame_step import Output, step
from vos_jax.inference.input_masks import apply_input_masks
from vos_jax.inference.state import State, init, remap_slots

__all__ = ["Output", "State", "apply_input_masks", "init", "remap_slots", "step"]
