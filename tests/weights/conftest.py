import pytest

from tests.helpers.tiny import make_tiny_weights
from vos_jax import save_weights


@pytest.fixture
def weights_path(tmp_path):
    path = tmp_path / "weights.safetensors"
    save_weights(make_tiny_weights("paper", {"bank.merge_rate": 0.05}), path)
    return path
