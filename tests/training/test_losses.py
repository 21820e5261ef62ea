"""The named losses, against their definitions."""

import jax
import numpy as np
import pytest
from scipy.special import expit, softmax

from data_pipelines.masks import VOID
from vos_jax import InputError
from vos_jax.slots import ABSENT
from vos_jax.training.losses import LOSSES, LossInputs, compute_losses

RNG = np.random.default_rng(0)
# Object 3 is tracked but not visible.
LOGITS, LABELS = np.float32(RNG.normal(size=(4, 5, 4))), RNG.integers(0, 3, (5, 4))
DETAILS = {"presence": np.float32([1, -2, 3]), "quality": np.float32([0.9, 0.0, 0.5])}
WEIGHTS = {loss.name: 1.0 for loss in LOSSES} | {"dice": 2.0, "focal": 0.0}


@jax.jit
def compute_gradient_and_losses(logits, labels, active, details):
    def compute_total(logits):
        losses = compute_losses(LossInputs(logits, labels, active, details), WEIGHTS, {"own": 7.0})
        return losses["loss"], losses

    return jax.grad(compute_total, has_aux=True)(logits)


def test_losses_match_their_definitions_despite_void_pixels_and_a_padded_slot():
    probabilities, masks = softmax(LOGITS, axis=0), np.arange(4)[:, None, None] == LABELS
    true = (probabilities * masks).sum(0).ravel()
    dice = (2 * (probabilities * masks).sum((1, 2)) + 1) / ((probabilities + masks).sum((1, 2)) + 1)
    predicted = probabilities == probabilities.max(0)
    ious = (predicted & masks).sum((1, 2)) / (predicted | masks).sum((1, 2))
    second, best = np.sort(softmax(expit(LOGITS), axis=0), axis=0)[-2:]
    expected = {
        "cross_entropy": -np.log(true).mean(),
        "confidence": np.sqrt(np.mean(np.exp(1 - best / second) ** 2)),
        "bootstrapped_cross_entropy": -np.log(np.sort(true)[:3]).mean(),
        "focal": -((1 - true) ** 2 * np.log(true)).mean(),
        "dice": 1 - dice[1:].mean(),
        "presence": -np.log(expit([1, -2, -3])).mean(),
        "predicted_iou": np.abs(DETAILS["quality"][:2] - ious[1:3]).mean(),
    }
    expected["loss"] = 7 + sum(WEIGHTS[name] * value for name, value in expected.items())
    expected |= {f"{name}_loss": expected[name] for name in ("confidence", "presence")}

    logits = np.pad(LOGITS, [(0, 0), (0, 0), (0, 2)], constant_values=3)
    logits = np.pad(logits, [(0, 1), (0, 0), (0, 0)], constant_values=ABSENT)
    labels, active = np.pad(LABELS, [(0, 0), (0, 2)], constant_values=VOID), np.arange(5) < 4
    details = {name: np.pad(x, (0, 1), constant_values=5) for name, x in DETAILS.items()}
    gradient, losses = jax.device_get(compute_gradient_and_losses(logits, labels, active, details))
    assert losses == pytest.approx(expected | {"own": 7}, abs=1e-5)
    assert gradient[:4, :, :4].all() and not gradient[4].any() and not gradient[..., 4:].any()
    gradient, losses = compute_gradient_and_losses(logits, 0 * labels + VOID, active, details)
    assert not gradient.any() and np.isfinite(losses["loss"])


def test_loss_that_needs_a_missing_detail_is_an_input_error():
    with pytest.raises(InputError, match=r"losses.predicted_iou needs details\['quality'\]"):
        compute_losses(LossInputs(LOGITS, LABELS, np.ones(4, bool), {}), {"predicted_iou": 1}, {})
