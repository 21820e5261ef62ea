"""The order in which `convert` applies a preset and overrides."""

import pytest

from tests.helpers.tiny import make_tiny_weights
from vos_jax import load_weights, save_weights
from vos_jax.cli import main


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ([], 2),
        (["--config.bank.recent=3"], 3),
        (["--config.bank.policy=distractor_aware"], 2),
        (["--config.bank.policy=first"], 0),
    ],
)
def test_new_policy_replaces_the_bank_settings_of_a_preset(tmp_path, flags, expected):
    source, target = tmp_path / "in.safetensors", tmp_path / "out.safetensors"
    weights = make_tiny_weights("sam2")
    save_weights(weights, source)
    side = f"--config.network.side={weights.model.network.side}"
    assert main(["convert", str(source), str(target), "--preset=sam2-fast", side, *flags]) == 0
    model = load_weights(target).model
    assert (model.network.zoom, model.bank.recent) == (2, expected)
