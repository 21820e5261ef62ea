"""The pure layer under JAX's transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import vos_jax
from tests.helpers.tiny import make_box_video, make_tiny_weights
from vos_jax import inference
from vos_jax.inference.views import InputMasks
from vos_jax.ops.target import Target, use_target
from vos_jax.slots import ABSENT
from vos_jax.tracking.compiled import compiled_prepare_views, compiled_step

pytestmark = pytest.mark.usefixtures("local_device")

SIZE = (64, 64)
FRAMES, GROUND_TRUTH = make_box_video(8, SIZE)
MASKS = np.zeros_like(GROUND_TRUTH)  # object 2 starts late
MASKS[0], MASKS[3] = (
    GROUND_TRUTH[0] * (GROUND_TRUTH[0] == 1),
    GROUND_TRUTH[3] * (GROUND_TRUTH[3] == 2),
)
SMALL_BANK = {
    "bank.policy": "adaptive",
    "bank.budget": 100,
    "bank.chunk": 16,
    "bank.merge_threshold": 0.995,
}
both_networks = pytest.mark.parametrize("name", ["paper", "sam2"])


def scan_video(weights, objects, frames, masks):
    def scan_step(state, inputs):
        return vos_jax.step(weights.model, weights.variables, state, *inputs)

    return jax.lax.scan(scan_step, vos_jax.init(weights.model, SIZE, objects), (frames, masks))[1]


@functools.cache
def compute_reference(name):
    weights = make_tiny_weights(name, SMALL_BANK)
    return jax.jit(functools.partial(scan_video, weights, 2))(FRAMES, MASKS)


@both_networks
def test_the_bank_keeps_its_budget_as_objects_are_added(name):
    outputs = compute_reference(name)
    assert outputs.bank.size.sum(1).max() <= 100
    assert outputs.bank.evicted.any()
    assert not outputs.bank.size[2, -1] and outputs.bank.size[3, -1] == 16
    assert outputs.bank.size[3, :-1].min() > 16, "the others keep their memory"
    np.testing.assert_array_equal(outputs.labels[0], MASKS[0])
    np.testing.assert_array_equal(outputs.labels[3] == 2, MASKS[3] == 2)


@both_networks
def test_vmap_padding_and_the_accelerator_paths_change_nothing(name):
    expected = compute_reference(name)
    run = jax.jit(jax.vmap(functools.partial(scan_video, make_tiny_weights(name, SMALL_BANK), 3)))
    with use_target(Target(is_cpu=False)):
        outputs = run(np.stack([FRAMES, FRAMES[::-1]]), np.stack([MASKS, MASKS]))
    np.testing.assert_allclose(outputs.logits[0, :, :3], expected.logits, atol=5e-3)
    np.testing.assert_array_equal(outputs.bank.size[0, :, :-1], expected.bank.size)
    assert (outputs.logits[:, :, 3] == ABSENT).all()
    assert not np.allclose(outputs.logits[0], outputs.logits[1], atol=0.1)


@pytest.mark.slow
def test_the_step_can_be_differentiated():
    weights = make_tiny_weights("paper", {"bank.chunk": None, "bank.budget": 200})

    def compute_loss(params):
        changed = vos_jax.Weights(weights.model, weights.variables | {"params": params})
        logits = scan_video(changed, 2, FRAMES[:3], MASKS[:3]).logits
        return -jax.nn.log_softmax(logits[-1], axis=0)[1].mean()

    unoptimized = {"xla_backend_optimization_level": 0}
    gradients = jax.jit(jax.grad(compute_loss), compiler_options=unoptimized)(
        weights.variables["params"]
    )
    assert all(np.isfinite(x).all() and x.any() for x in jax.tree.leaves(gradients))


def test_the_bank_is_updated_in_place():
    weights = make_tiny_weights("paper")
    state = jax.eval_shape(lambda: vos_jax.init(weights.model, SIZE, 1))
    inputs = InputMasks(MASKS[:1], np.array(False))
    views = compiled_prepare_views.eval_shape(weights.model.network, state, FRAMES[0], inputs)
    with use_target(Target(is_cpu=True)):
        step = compiled_step.lower(weights.model, weights.variables, state, views)
    memory, values = step.compile().memory_analysis(), state.bank.entries["value"]
    assert memory.alias_size_in_bytes > 4 * values.size
    assert memory.temp_size_in_bytes < 4 * values.size / 2, "a slot's values were copied"


def test_pixels_that_a_correction_removes_become_background():
    logits = jnp.array([[[-16.0, -16, -9]], [[15, 15, -9]], [[-15, -15, 9]]])
    masks = jnp.array([[[True, False, False]], [[False] * 3]])
    assert inference.apply_input_masks(logits, masks).argmax(0).tolist() == [[1, 0, 2]]
    masked_logits = inference.apply_input_masks(logits, masks)[:, 0, 0]
    assert masked_logits[0] > masked_logits[2] + 10, "the others keep their order"
