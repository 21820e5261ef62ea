"""Optimizers, schedules and frozen tensors, from their settings."""

import jax
import numpy as np
import pytest

from vos_jax import InputError
from vos_jax.settings import CommandLineValue
from vos_jax.training.config import parse_train_settings
from vos_jax.training.freezing import select_frozen_tensors
from vos_jax.training.optimizer import OptimizerConfig


def create_optimizer(overrides):
    settings = {f"optimizer.{name}": CommandLineValue(x) for name, x in overrides.items()}
    config = parse_train_settings(settings | {"sources.discs.dataset": "shapes"})[0].optimizer
    schedule = config.create_schedule(batch_size=4, total_clips=400)
    return config.create_optimizer(schedule, backbone_names=()), schedule


@pytest.mark.parametrize("batch", [1, 8])
def test_schedules_count_clips(batch):
    config = OptimizerConfig(1.0, schedule="halving", halve_every=80, warmup=16)
    rates = [config.create_schedule(batch, 400)(clips // batch) for clips in (0, 16, 79, 80, 160)]
    assert rates == pytest.approx([batch / 16, 1, 1, 0.5, 0.25])
    cosine = OptimizerConfig(1.0, schedule="cosine").create_schedule(batch, 400)
    assert cosine(200 // batch) == pytest.approx(0.5)


def test_optax_schedule_scales_the_learning_rate_by_clip_count():
    overrides = {"learning_rate": 2, "schedule": "piecewise_constant_schedule"}
    overrides |= {
        "schedule_options.init_value": 1,
        "schedule_options.boundaries_and_scales.40": 0.1,
    }
    _, schedule = create_optimizer(overrides)
    assert [schedule(9), schedule(11)] == pytest.approx([2, 0.2])


@pytest.mark.parametrize(
    ("overrides", "step_size", "bias_decay"),
    [
        ({"name": "sgd", "options.momentum": 0.5, "options.nesterov": "true"}, 3 * 1.5, 0),
        ({"name": "optax:sgd", "decay_vectors": "true"}, 3, 0.5),
        ({"name": "lion"}, 1, 0),
    ],
)
def test_optimizer_by_name_has_decoupled_weight_decay(overrides, step_size, bias_decay):
    optimizer, _ = create_optimizer(overrides | {"learning_rate": 0.1, "weight_decay": 0.5})
    tensors = {"kernel": np.ones((1, 1), np.float32), "bias": np.ones(1, np.float32)}
    gradients = {name: 3 * x for name, x in tensors.items()}
    updates, _ = jax.jit(lambda: optimizer.update(gradients, optimizer.init(tensors), tensors))()
    expected = {"kernel": -0.1 * (step_size + 0.5), "bias": -0.1 * (step_size + bias_decay)}
    assert {name: x.item() for name, x in updates.items()} == pytest.approx(expected)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"name": "adamww"}, "did you mean 'adamw'"),
        ({"options.beta": 1}, "invalid optimizer.options.*'beta'"),
        ({"options.weight_decay": 1}, "set optimizer.weight_decay"),
        ({"schedule": "linear_schedule"}, "invalid optimizer.schedule_options.*'init_value'"),
        ({"schedule": "cosin"}, "did you mean 'cosine'"),
        ({"ema_decay": 1}, "between 0 and 1"),
    ],
)
def test_invalid_optimizer_is_an_input_error(overrides, message):
    with pytest.raises(InputError, match=message):
        create_optimizer(overrides)


@pytest.mark.parametrize(
    ("patterns", "expected_indices"),
    [
        (["key"], [0, 1]),
        (["*.bias"], [1, 2]),
        (["*", "!*norm"], [0, 1]),
        (["!key", "k*"], range(4)),
    ],
)
def test_last_matching_pattern_decides_what_is_frozen(patterns, expected_indices):
    paths = [
        "params.key.kernel",
        "params.key.bias",
        "params.keys.norm.bias",
        "stats.keys.norm.mean",
    ]
    assert select_frozen_tensors(patterns, paths) == {paths[index] for index in expected_indices}
