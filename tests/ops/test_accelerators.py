"""What can be checked of GPUs and TPUs without one: the exported programs, and their results."""

import functools
import re
import types

import jax
import numpy as np
import pytest

import vos_jax
from data_pipelines.sampling.clips import Clip
from tests.helpers.tiny import make_box_video, make_tiny_weights
from vos_jax.ops.target import Target, describe_device, use_target
from vos_jax.training.config import ClipConfig, TrainConfig
from vos_jax.training.step import Trainer


def export_program(function, *arguments):
    """Returns StableHLO for CUDA and then for TPU, which must not call out of XLA."""
    exports = [jax.export.export(function, platforms=[name]) for name in ("cuda", "tpu")]
    program = "".join(export(*arguments).mlir_module() for export in exports)
    assert not re.search(r"custom_call|callback|infeed|outfeed|\.send|\.recv", program)
    return program


def export_step(weights, has_mask=False, object_count=2):
    model, size = weights.model, weights.model.network.working_size((48, 64))
    state = jax.eval_shape(functools.partial(vos_jax.init, model, size, object_count))
    frame, mask = np.zeros((*size, 3), np.uint8), np.zeros(size, np.uint8) if has_mask else None
    step = jax.jit(functools.partial(vos_jax.step, model), donate_argnums=1, keep_unused=True)
    program = export_program(step, vos_jax.tune(weights.variables), state, frame, mask)
    assert program.count("tf.aliasing_output") == 2 * len(jax.tree.leaves(state))
    return program


def list_products(program):
    return re.findall(r"stablehlo\.(?:dot_general|convolution).*", program)


def has_conditional(program):
    """Returns whether an operation has several branches, and an index that is no constant (`%c`).

    For `platform_dependent`, JAX 0.11 keeps a `case` on a constant and a `case` with one branch.
    """
    pattern = r'^( *)\S.*"stablehlo\.(?:if|case)"\(%[^c].*\n(?:\1 .*\n)*\1\}, \{'
    return bool(re.search(pattern, program, re.MULTILINE))


def test_only_a_choice_at_run_time_counts_as_a_conditional():
    def choose_by_value(x):
        return jax.lax.cond(x > 0, jax.lax.sin, jax.lax.cos, x)

    def choose_by_platform(function):
        return lambda x: jax.lax.platform_dependent(x, cpu=jax.lax.cos, default=function)

    functions = choose_by_value, *map(choose_by_platform, (choose_by_value, jax.lax.sin))
    programs = [export_program(jax.jit(function), np.float32(1)) for function in functions]
    assert list(map(has_conditional, programs)) == [True, True, False]


@pytest.mark.parametrize(
    ("name", "has_mask", "object_count"),
    [("paper", False, 2), ("sam2", True, 2), ("sam2", False, 1)],
)
def test_the_step_has_no_loop_or_branch_and_uses_bfloat16_operands(name, has_mask, object_count):
    weights = make_tiny_weights(name, {"bank.chunk": 3, "network.precision": "auto"})
    program = export_step(weights, has_mask, object_count)
    assert not re.search(r"stablehlo\.(while|sort)\b", program) and not has_conditional(program)
    products = list_products(program)
    assert sum("HIGHEST" in line for line in products) < len(products) / 5
    assert sum("bf16" in line for line in products) > len(products) * 3 / 4


def test_highest_precision_keeps_every_product_exact():
    products = list_products(
        export_step(make_tiny_weights("paper", {"network.precision": "highest"}))
    )
    assert products and all("HIGHEST" in line and "bf16" not in line for line in products)


@pytest.mark.parametrize(
    ("platform", "capability", "expected"),
    [
        ("cpu", None, Target(True, False)),
        ("gpu", "7.5", Target(False, False)),
        ("gpu", "8.0", Target(False, True)),
        ("gpu", "10.0", Target(False, True)),
        ("gpu", "gfx942", Target(False, False)),
        ("tpu", None, Target(False, True)),
    ],
)
def test_only_devices_with_bfloat16_units_round_their_operands(platform, capability, expected):
    device = types.SimpleNamespace(platform=platform, compute_capability=capability)
    assert describe_device(device) == expected


def test_bfloat16_operands_stay_close_to_float32():
    weights = make_tiny_weights("paper", {"network.precision": "auto", "bank.budget": 200})
    frames, masks = make_box_video(2)

    @jax.jit
    def compute_probabilities(variables):
        def scan_step(state, inputs):
            state, output = vos_jax.step(weights.model, variables, state, *inputs)
            return state, jax.nn.softmax(output.logits, axis=0)

        state = vos_jax.init(weights.model, (48, 64), 2)
        return jax.lax.scan(scan_step, state, (frames, masks * np.int32([1, 0])[:, None, None]))[1]

    results = []
    for target in (Target(is_cpu=False), Target(is_cpu=False, has_bfloat16=True)):
        with use_target(target):
            results.append(compute_probabilities(weights.variables)[1])
    assert 1e-5 < np.abs(results[0] - results[1]).mean() < 0.01


@pytest.mark.parametrize(("name", "dtype"), [("paper", "float32"), ("sam2", "bfloat16")])
def test_the_train_step_exports(name, dtype):
    weights = make_tiny_weights(name, {"network.dtype": dtype})
    config = TrainConfig(clip=ClipConfig(max_objects=1), frozen=weights.model.network.backbones)
    trainer, state = Trainer.create(config, weights.model, weights.variables)
    labels = np.ones((1, 2, 64, 64), np.uint8)
    clips = Clip(np.zeros((*labels.shape, 3), np.uint8), labels, np.ones(1, np.int32))

    def run_train_step(state, clips):
        gradients, _ = trainer.compute_gradients(state, clips)
        # Stands in for pmap's device axis, which needs the devices.
        apply = jax.vmap(trainer.apply_gradients, (None, None, 0), None, axis_name="devices")
        return apply(state, gradients, np.zeros(1, bool))

    assert list_products(export_program(jax.jit(run_train_step), state, clips))
