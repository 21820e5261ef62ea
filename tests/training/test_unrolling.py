"""`clip.unroll`: its forward pass, its gradients and its memory."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from jax import lax

from data_pipelines.sampling.clips import Clip
from tests.helpers.tiny import make_box_video
from tests.helpers.toy import StochasticToy, Toy
from vos_jax import Model, Tracker, Weights
from vos_jax.policies import Adaptive
from vos_jax.training import objective, parallel
from vos_jax.training.config import ClipConfig, TrainConfig
from vos_jax.training.cpu_loops import call_with_canonical_convolutions
from vos_jax.training.step import Trainer
from vos_jax.training.unrolling import UnrolledObjective

pytestmark = pytest.mark.usefixtures("local_device")

# Its bank merges and evicts within five frames.
MODEL = Model(Toy(width=4), Adaptive(budget=24, merge_threshold=0.99))
OBJECTIVE = UnrolledObjective(MODEL, 2, {"cross_entropy": 1.0})


@pytest.fixture(scope="module")
def variables():
    return jax.device_get(jax.jit(MODEL.network.initial_variables)(jax.random.key(0)))


@pytest.fixture(scope="module")
def clip():
    """Object 1 leaves on frame 2 and returns. Object 2 starts on frame 1."""
    frames, labels = make_box_video(5, (32, 32))
    labels[0][labels[0] == 2] = labels[2][labels[2] == 1] = 0
    return Clip(frames, labels.astype(np.uint8), np.int32(2))


def test_forward_pass_gives_the_logits_of_the_tracker(variables, clip):
    track_clip = jax.jit(lambda: OBJECTIVE.track_clip(variables, clip, lambda output, *_: output))
    outputs = jax.device_get(track_clip())
    assert outputs.bank.merged.any() and outputs.bank.evicted[:-1].any()
    masks = [clip.labels[0], 2 * (clip.labels[1] == 2), None, None, None]
    results = Tracker(Weights(MODEL, variables)).track(zip(clip.frames, masks, strict=True))
    for logits, result in list(zip(outputs.logits, results, strict=True))[1:]:
        actual = [result.probabilities()[object_id] for object_id in (1, 2)]
        np.testing.assert_allclose(actual, jax.nn.softmax(logits, 0)[1:], atol=1e-5)


def test_gradient_reaches_the_memory_encoder_through_predicted_masks(variables, clip):
    """The policy keeps only the latest frame, so the first frame acts through later writes."""
    model = MODEL.override({"bank.policy": "latest"})

    @jax.jit
    @jax.value_and_grad
    def compute_last_loss(offset, truncate_every):
        truncated = dataclasses.replace(OBJECTIVE, model=model, truncate_every=truncate_every)
        params = variables["params"]
        shifted = {"memory_encoder": jax.tree.map(lambda x: x + offset, params["memory_encoder"])}
        return truncated.track_clip(
            {"params": params | shifted}, clip, lambda output, *_: output.logits[1].mean()
        )[-1]

    gradients = {n: float(compute_last_loss(0.0, n)[1]) for n in (2, 3, 5)}
    after, before = (float(compute_last_loss(offset, 5)[0]) for offset in (1e-2, -1e-2))
    assert gradients[5] == pytest.approx((after - before) / 2e-2, rel=5e-3)
    # Truncation at frame 4 cuts every path, and at frame 3 it leaves only that frame's write.
    assert gradients[2] == 0 and 0 != gradients[3] != pytest.approx(gradients[5], rel=5e-3)


@pytest.mark.parametrize("unroll", [False, True])
def test_stored_activations_do_not_grow_with_the_frame_count(variables, unroll):
    config = TrainConfig(clip=ClipConfig(max_objects=1, unroll=unroll))
    trainer, state = Trainer.create(config, MODEL.override({"bank.budget": 4000}), variables)
    labels = np.zeros((1, 8, 64, 64), np.uint8)
    clips = Clip(np.zeros((*labels.shape, 3), np.uint8), labels, np.ones(1, np.int32))
    program = jax.jit(trainer.compute_gradients).lower(state, clips).as_text()
    # An activation of the refinement, [frame, example, slot, y / 2, x / 2, channel], in any order.
    assert "x32x32x4xf32" in program and not re.search(r"[<x][78]x(\dx)*32x32x4xf32", program)


def make_gradient_fn(trainer, state):
    """Returns the function from clips to their `MicrobatchGradients`, on one device."""
    function = parallel.map_over_devices(lambda *inputs: trainer.compute_gradients(*inputs)[0])
    return lambda clips: parallel.copy_to_host(
        function(*jax.tree.map(lambda x: np.asarray(x)[None], (state, clips)))
    )


@pytest.fixture(scope="module")
def stochastic_trainer_and_state():
    model = Model(StochasticToy(width=4), MODEL.override({"bank.policy": "latest"}).bank)
    variables = jax.jit(model.network.initial_variables)(jax.random.key(0))
    return Trainer.create(TrainConfig(clip=ClipConfig(max_objects=1)), model, variables)


def test_loop_over_frames_equals_a_batch_and_an_empty_clip_has_no_gradient(
    stochastic_trainer_and_state, clip, monkeypatch
):
    frames = np.stack([clip.frames[:3], 255 - clip.frames[2:]])
    clips = Clip(frames, np.stack([np.uint8(clip.labels[:3] == 1)] * 2), np.ones(2, np.int32))
    results = []
    for is_loop in (False, True):
        monkeypatch.setattr(objective, "is_cpu_target", lambda is_loop=is_loop: is_loop)
        compute_gradients = make_gradient_fn(*stochastic_trainer_and_state)
        results.append(compute_gradients(clips))
        gradients, losses, _ = compute_gradients(Clip(frames, 0 * clips.labels, 0 * clips.objects))
        assert losses["loss"] < 1e-6 and not any(x.any() for x in gradients.values())
    assert results[0].update_sums["batch_stats.norm.mean"].call_count == 6
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), *results)


def test_truncation_at_every_frame_equals_the_rematerialized_loop(
    stochastic_trainer_and_state, clip
):
    trainer, state = stochastic_trainer_and_state
    truncated = UnrolledObjective(trainer.objective.model, 1, {"dice": 1.0}, truncate_every=1)
    clips = Clip(clip.frames[None], np.uint8(clip.labels[None] == 1), np.ones(1, np.int32))
    actual, expected = (
        make_gradient_fn(dataclasses.replace(trainer, objective=function), state)(clips)
        for function in (truncated, truncated._compute_rematerialized_loss)
    )
    gradients = actual.gradients
    assert gradients["params.decoder.kernel"].any() and not gradients["params.value.bias"].any()
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-6), actual, expected)


def test_canonical_convolutions_give_the_same_gradients():
    def compute_loss(kernel, images):
        def convolve(image):
            dimensions = ("NHWC", "HWIO", "NHWC")
            return lax.conv_general_dilated(image, kernel, (2, 1), "SAME", None, None, dimensions)

        return (lax.map(convolve, images) ** 2).sum()

    rng = np.random.default_rng(0)
    arguments = rng.random((3, 2, 4, 5), np.float32), rng.random((2, 1, 7, 6, 4), np.float32)
    differentiate = jax.grad(compute_loss, (0, 1))
    rewritten = jax.jit(lambda *x: call_with_canonical_convolutions(differentiate, *x))
    program = rewritten.lower(*arguments).as_text()
    assert program.count("[b, 0, 1, f]x[0, 1, i, o]->[b, 0, 1, f]") == program.count("dim_numbers")
    for actual, expected in zip(
        rewritten(*arguments), jax.jit(differentiate)(*arguments), strict=True
    ):
        np.testing.assert_allclose(actual, expected, rtol=1e-5)
