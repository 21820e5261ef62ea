"""A clip's losses and gradients, and the optimizer."""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import optax
import pytest
from flax.traverse_util import flatten_dict, unflatten_dict

from data_pipelines.sampling.clips import Clip
from tests.helpers.tiny import make_box_video, make_tiny_weights
from tests.parity.seeded_weights import make_seeded_state_dict
from vos_jax import InputError, Model
from vos_jax.training.config import ClipConfig, TrainConfig
from vos_jax.training.optimizer import OptimizerConfig
from vos_jax.training.step import Trainer
from vos_jax.weights.storage import get_expected_shapes

pytestmark = pytest.mark.usefixtures("local_device")

PARITY = np.load(Path(__file__).parents[1] / "parity" / "training.npz")
PAPER = Model.from_settings({"network.name": "paper"})
TWO_SLOTS = TrainConfig(clip=ClipConfig(max_objects=2))


def compute_norm(tree):
    """In NumPy: outside `jit`, JAX would compile for each shape."""
    return np.linalg.norm([np.linalg.norm(x) for x in jax.tree.leaves(tree)])


def make_batch(frames, labels):
    objects = np.array([labels[0].max()], np.int32)
    return Clip(frames[None], labels[None].astype(np.uint8), objects)


@pytest.fixture(scope="module")
def paper_gradient_fn():
    """The full `paper` network with two object slots, on the authors' seeded weights."""
    shapes = get_expected_shapes(PAPER.network)
    tensors = PAPER.network.state_dict_mapping.from_torch(make_seeded_state_dict(), shapes)
    config = dataclasses.replace(TWO_SLOTS, optimizer=OptimizerConfig(name="sgd"))  # has no state
    trainer, state = Trainer.create(config, PAPER, unflatten_dict(tensors, sep="/"))
    gradient_fn = jax.default_matmul_precision("highest")(jax.jit(trainer.compute_gradients))
    return lambda clips: jax.device_get(gradient_fn(state, clips)[0])


@pytest.mark.parametrize("case", ["", "one_object_"], ids=["every slot used", "a padded slot"])
def test_losses_and_gradient_norms_match_the_authors(paper_gradient_fn, case):
    labels = PARITY["labels"] * (PARITY["labels"] == 1 if case else 1)
    gradients, losses, _ = paper_gradient_fn(make_batch(PARITY["frames"], labels))
    for name in ("cross_entropy", "confidence_loss"):
        assert losses[name] == pytest.approx(PARITY[case + name], abs=1e-5)
    torch_gradients = PAPER.network.state_dict_mapping.to_torch(
        {name.replace(".", "/"): x for name, x in gradients.items()}
    )
    assert sorted(torch_gradients) == sorted(PARITY["gradient_names"])
    norms = [
        np.linalg.norm(torch_gradients[name].astype(np.float64))
        for name in PARITY["gradient_names"]
    ]
    np.testing.assert_allclose(norms, PARITY[case + "gradient_norms"], rtol=1e-3, atol=2e-6)


def test_sam2_with_frozen_encoder_has_gradients_when_no_object_is_predicted():
    weights = make_tiny_weights("sam2")
    config = dataclasses.replace(TWO_SLOTS, frozen=("image_encoder",))
    trainer, state = Trainer.create(config, weights.model, weights.variables)
    moments = optax.tree.get(state.optimizer, "mu")
    assert moments.keys() == state.trained.keys()
    assert all(("image_encoder" in name) for name in state.fixed if name.startswith("params"))
    assert not any("image_encoder" in name for name in moments)

    presence = "params.mask_decoder.presence.out.bias"
    state = state.replace(trained=state.trained | {presence: np.float32([-9])})
    clips = make_batch(*make_box_video(2, (64, 64), ids=(1,)))
    (gradients, losses, _), labels = jax.device_get(
        jax.jit(trainer.compute_gradients)(state, clips)
    )
    assert not labels.any() and losses["presence_loss"] > 3 and losses["cross_entropy"] < 20
    assert gradients[presence] < 0 and np.isfinite(compute_norm(gradients))
    for module in ("memory_encoder", "memory_attention", "mask_decoder.filters", "refinement"):
        assert any(x.any() for name, x in gradients.items() if module in name), module


@pytest.mark.slow
def test_bfloat16_with_remat_gives_nearly_the_same_float32_gradients():
    clips, results = make_batch(*make_box_video(2, (32, 32))), []
    config = dataclasses.replace(TWO_SLOTS, frozen=("query_encoder", "memory_encoder"))
    for settings in ({}, {"network.dtype": "bfloat16", "network.remat": True}):
        weights = make_tiny_weights("paper", settings)
        trainer, state = Trainer.create(config, weights.model, weights.variables)
        traced = jax.jit(trainer.compute_gradients).trace(state, clips)
        program = str(traced.jaxpr)
        assert ("bf16" in program) == ("remat" in program) == bool(settings)
        gradients = traced.lower().compile()(state, clips)[0].gradients
        results.append(jax.device_get(gradients))
    exact, approximate = (
        np.concatenate([x.ravel() for x in gradients.values()]) for gradients in results
    )
    assert approximate.dtype == np.float32
    assert exact @ approximate > 0.99 * np.linalg.norm(exact) * np.linalg.norm(approximate)
    # Summed over all pixels in bfloat16, this gradient had a relative error of 3.
    np.testing.assert_allclose(
        *(gradients["params.decoder.head.conv.bias"] for gradients in results), rtol=0.3
    )


def test_mistyped_frozen_module_suggests_the_closest_name():
    weights = make_tiny_weights("paper")
    with pytest.raises(InputError, match="did you mean 'query_encoder'"):
        Trainer.create(TrainConfig(frozen=("query_encode",)), weights.model, weights.variables)


def test_adamw_clips_decays_and_scales_the_backbone_rate():
    weights = make_tiny_weights("paper")
    optimizer = OptimizerConfig(0.1, backbone_factor=0.25, max_gradient_norm=2.0)
    config = TrainConfig(optimizer=optimizer)
    trainer, state = Trainer.create(config, weights.model, weights.variables)
    assert (
        state.trained.keys()
        == flatten_dict({"params": weights.variables["params"]}, sep=".").keys()
    )
    rates = {
        "params.key.kernel": 0.1,
        "params.key.bias": 0.1,
        "params.query_encoder.stem.kernel": 0.025,
    }
    tensors = {name: state.trained[name] for name in rates}
    ones = jax.tree.map(np.ones_like, tensors)
    updates, moments = jax.jit(trainer.optimizer.update)(
        ones, trainer.optimizer.init(tensors), tensors
    )
    assert compute_norm(optax.tree.get(moments, "mu")) == pytest.approx(0.1 * 2.0, rel=1e-3)
    for name, rate in rates.items():
        expected = -rate * (1 + 0.01 * name.endswith("kernel") * state.trained[name])
        np.testing.assert_allclose(updates[name], expected, rtol=1e-4)
