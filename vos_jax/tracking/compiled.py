"""The compiled programs that all trackers share. Call them under `ops.target.use_device`.

A step's three stages are separate programs, so that a new frame size compiles only the small ones.
Each result array costs host time on every frame, so the programs return few of them.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from vos_jax import inference
from vos_jax.inference import State
from vos_jax.inference.pasting import ViewLogits
from vos_jax.inference.view_step import segment_views
from vos_jax.inference.views import InputMasks, Views, prepare_views
from vos_jax.model import Model
from vos_jax.networks.base import Network
from vos_jax.ops.compiler_options import INFERENCE_OPTIONS
from vos_jax.types import Variables

# The fields of `Views` that, without input masks, depend on neither the frame nor the windows.
_INPUT_MASK_FIELDS = ("overlaps", "may_overlap", "refinements", "is_recentered")


class StepOutput(NamedTuple):
    """The part of a step's output that a `Result` needs."""

    logits: ViewLogits
    bank: Array  # int32 [4]: the fields of `BankStatistics`, summed over the slots
    scores: Array  # float32 [2, object]: the presence and the confidence


type StepResult = tuple[State, StepOutput]

compiled_init = jax.jit(inference.init, static_argnums=(0, 1, 2, 3))
compiled_remap_slots = jax.jit(inference.remap_slots, static_argnums=0)


# Without `keep_unused`, a program that ignores `state` would not run on its device.
@functools.partial(jax.jit, static_argnames="network", keep_unused=True)
def compiled_prepare_views(
    network: Network, state: State, frame: Array, inputs: InputMasks | None
) -> Views:
    """Runs `prepare_views`. Without `inputs`, it leaves `_INPUT_MASK_FIELDS` to `compiled_step`."""
    views = prepare_views(network, state, frame, inputs)
    return views if inputs else views._replace(**dict.fromkeys(_INPUT_MASK_FIELDS))  # type: ignore[arg-type]


def _run_step(model: Model, variables: Variables, state: State, views: Views) -> StepResult:
    """Runs `segment_views`, and keeps what a `Result` needs."""
    if views.masks is None:
        defaults = prepare_views(model.network, state, views.images[0], None)
        views = views._replace(**{name: getattr(defaults, name) for name in _INPUT_MASK_FIELDS})
    state, output = segment_views(model, variables, state, views)
    scores = jnp.stack([output.observation.presence, output.observation.confidence])
    bank_counts = jnp.stack([counts.sum() for counts in output.bank])
    return state, StepOutput(output.logits, bank_counts, scores[:, -len(views.sources) :])


# Each model, view size and slot count compiles once.
compiled_step = jax.jit(
    _run_step, static_argnames="model", donate_argnames="state", compiler_options=INFERENCE_OPTIONS
)


@functools.partial(jax.jit, static_argnames="model", compiler_options=INFERENCE_OPTIONS)
def run_batched_step(
    model: Model, variables: Variables, states: list[State], views: list[Views]
) -> list[StepResult]:
    """Runs one step without input masks for each of several videos, as one batch.

    All `states` have the same shapes, and so do all `views`.
    """
    # Only a top-level `jit` may have compiler options. The trace is still shared.
    step = functools.partial(jax.jit(_run_step, static_argnames="model"), model, variables)
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *zip(states, views, strict=True))
    results = jax.vmap(lambda inputs: step(*inputs))(stacked)
    return [jax.tree.map(lambda x: x[index], results) for index in range(len(states))]  # noqa: B023
