import pytest

from tests.evaluation.commands import VIDEOS, make_command, make_weights
from tests.helpers.fake_datasets import write_davis
from vos_jax import save_weights
from vos_jax.cli import main


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Weights, a DAVIS tree, and an uninterrupted run on one device in `reference`."""
    workspace = tmp_path_factory.mktemp("evaluate")
    save_weights(make_weights(), workspace / "tiny.safetensors")
    write_davis(workspace / "davis", VIDEOS)
    assert main(make_command(workspace, workspace / "reference")) == 0
    return workspace
