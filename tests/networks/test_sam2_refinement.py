"""`sam2`'s refinement head."""

import jax
import numpy as np
import safetensors.numpy
from flax import traverse_util

import vos_jax
from tests.helpers.tiny import make_box_video, make_tiny_weights
from vos_jax.networks.sam2.presets import REFINEMENT_WEIGHTS_PATH
from vos_jax.slots import ABSENT, Slots, compute_max_other_logits
from vos_jax.weights.storage import get_expected_shapes


def test_max_other_logits_exclude_each_object():
    logits = np.random.default_rng(0).normal(size=(4, 3, 3)).astype(np.float32)
    expected = [np.delete(logits, number, 0).max(0) for number in range(4)]
    np.testing.assert_array_equal(compute_max_other_logits(logits), expected)


def test_refinement_depends_on_other_objects_but_not_on_padding_or_order():
    weights, image = (
        make_tiny_weights("sam2"),
        make_box_video(1, (64, 64))[0][0] / np.float32(255),
    )
    coarse = np.random.default_rng(0).normal(0, 4, (3, 16, 16)).astype(np.float32)

    @jax.jit
    def refine_logits(coarse, is_present):
        return weights.model.network.upsample_and_refine_logits(
            weights.variables, image, coarse, Slots(is_present)
        )[0]

    pair = refine_logits(coarse[:2], np.array([True, True]))
    padded = refine_logits(coarse[[1, 2, 0]], np.array([True, False, True]))
    np.testing.assert_allclose(padded[np.array([0, 3, 1])], pair, atol=1e-3)
    assert (padded[2] == ABSENT).all()
    assert abs(refine_logits(coarse[:2], np.array([True, False]))[1] - pair[1]).mean() > 0.1


def test_bundled_head_corrects_a_displaced_edge():
    """The coarse logits overestimate a disc's radius by two pixels."""
    head_tensors = safetensors.numpy.load_file(REFINEMENT_WEIGHTS_PATH)
    network = vos_jax.Model.from_settings({}).network
    shapes = {k: v for k, v in get_expected_shapes(network).items() if "/refinement/" in k}
    assert {name: x.shape for name, x in head_tensors.items()} == shapes
    assert REFINEMENT_WEIGHTS_PATH.stat().st_size < 2**21

    radius = np.hypot(*np.mgrid[:96, :96] - 47.5)
    noise = np.random.default_rng(0).normal(0, 0.02, (96, 96, 3))
    image = np.float32(np.where(radius[..., None] < 28, (0.8, 0.3, 0.2), (0.2, 0.5, 0.4)) + noise)
    coarse = np.float32(np.clip(30 - radius, -12, 12).reshape(1, 24, 4, 24, 4).mean((2, 4)))
    upsample_and_refine_logits = jax.jit(
        lambda *inputs: network.upsample_and_refine_logits(*inputs, Slots(np.ones(1, bool)))[0]
    )
    mask = (
        upsample_and_refine_logits(
            traverse_util.unflatten_dict(head_tensors, sep="/"), image, coarse
        )[1]
        > 0
    )
    assert np.sum(mask != (radius < 28)) < np.sum((radius < 30) != (radius < 28)) * 2 / 3
