"""`paper` against outputs of the authors' code, on seeded weights."""

from pathlib import Path

import jax
import numpy as np
import pytest
from flax import traverse_util

import vos_jax
from tests.parity.seeded_weights import make_seeded_state_dict
from vos_jax.networks.paper.key_mappings import AUTHORS_MAPPING
from vos_jax.weights.storage import get_expected_shapes

pytestmark = pytest.mark.usefixtures("optimized_compiles", "local_device")

PARITY = np.load(Path(__file__).parents[1] / "parity" / "tracking.npz")
MODEL = vos_jax.Model.from_settings(
    {
        "network.precision": "highest",
        "network.name": "paper",
        "bank.budget": 2400,
        "bank.chunk": 100,
    }
)


@pytest.fixture(scope="module")
def variables():
    tensors = AUTHORS_MAPPING.from_torch(
        make_seeded_state_dict(), get_expected_shapes(MODEL.network)
    )
    return traverse_util.unflatten_dict(jax.device_put(tensors), sep="/")


def track_clip(variables, first_mask, object_count):
    """Returns the state after frame 0, the last state, and the outputs of frames 1-7."""
    step = jax.jit(vos_jax.step, static_argnums=0)
    state = vos_jax.init(MODEL, first_mask.shape, object_count)
    first_state, _ = step(MODEL, variables, state, PARITY["frames"][0], first_mask)
    state, outputs = first_state, []
    for frame in PARITY["frames"][1:]:
        state, output = step(MODEL, variables, state, frame, np.zeros_like(first_mask))
        outputs.append(output)
    return first_state, state, jax.tree.map(lambda *x: np.stack(x), *outputs)


def assert_close(actual, expected):
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-3)


def test_two_objects_match_the_authors(variables):
    first_state, last_state, outputs = track_clip(vos_jax.tune(variables), PARITY["first_mask"], 2)

    cell_count = PARITY["first_keys"].shape[1]
    assert_close(first_state.bank.entries["key"][:, :cell_count], PARITY["first_keys"])
    assert_close(first_state.bank.entries["value"][:, :cell_count, :16], PARITY["first_values"])
    assert_close(outputs.logits[..., ::3, ::3], PARITY["logits"])
    np.testing.assert_array_equal(outputs.bank.size, PARITY["bank_sizes"])
    for slot in range(3):
        bank = jax.tree.map(
            lambda x, s=slot: np.asarray(x[s])[last_state.bank.valid[s]], last_state.bank
        )
        assert_close(bank.entries["key"], PARITY[f"final_keys_{slot}"])
        assert_close(bank.entries["value"][:, :16], PARITY[f"final_values_{slot}"])
        np.testing.assert_array_equal(bank.birth, PARITY[f"final_birth_{slot}"])
        assert np.mean(abs(bank.notes["usage"] - PARITY[f"final_usage_{slot}"]) <= 1e-3) >= 0.98


@pytest.mark.parametrize(
    ("object_count", "is_tuned"),
    [(1, False), (2, True)],  # the second reuses the program of the test above
    ids=["exact and untuned", "padded"],
)
def test_one_object_matches_the_authors(variables, object_count, is_tuned):
    variables = vos_jax.tune(variables) if is_tuned else variables
    mask = PARITY["first_mask"] * (PARITY["first_mask"] == 1)
    _, _, outputs = track_clip(variables, mask, object_count)
    assert not outputs.bank.size[:, 2:].any()
    assert outputs.labels.max() <= 1
    assert_close(outputs.logits[:, :2, ::3, ::3], PARITY["one_object_logits"])
    np.testing.assert_array_equal(outputs.bank.size[:, :2], PARITY["one_object_bank_sizes"])
