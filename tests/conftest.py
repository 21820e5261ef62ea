import gc
import os
from pathlib import Path

import jax
import pytest
from xdist.scheduler import LoadScopeScheduling

from tests.helpers.toy import Toy
from vos_jax import InputError, load_weights
from vos_jax.networks import NETWORKS
from vos_jax.ops.target import use_device
from vos_jax.weights.loading import load_model
from vos_jax.weights.sources import resolve_weights_path

# The other directories follow these, so that no worker starts a long one while the others finish.
SLOWEST_DIRECTORIES = ("training", "tracking", "networks", "evaluation", "segmentation", "core")


def set_jax_option(name, value):
    """Sets a JAX option in this process and in its subprocesses."""
    jax.config.update(name, value)
    os.environ[name.upper()] = str(value)


# Several workers cannot each reserve 75% of a GPU, and many tests compare with a CPU subprocess.
jax.config.update("jax_platforms", os.environ.get("JAX_PLATFORMS") or "cpu")
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
if jax.config.jax_platforms == "cpu":
    # This halves the compile time. It disables only LLVM's passes: the HLO passes, the fusions and
    # the buffer assignment are those that users run. See `optimized_compiles`.
    set_jax_option("jax_disable_most_optimizations", True)
else:
    jax.config.update("jax_default_matmul_precision", "highest")  # the tolerances are for float32
set_jax_option("jax_persistent_cache_min_compile_time_secs", 0.1)
# Tracing allocates many long-lived objects, which the default threshold rescans too often.
gc.set_threshold(100_000)


def get_test_directory(node_id):
    """Returns "core" for "tests/core/test_bank.py::test_name"."""
    return Path(node_id.partition("::")[0]).parent.name


class DirectoryScheduling(LoadScopeScheduling):
    """Runs each directory in one worker, since its files share traced programs and fixtures."""

    def _split_scope(self, nodeid):
        return get_test_directory(nodeid)


def pytest_xdist_make_scheduler(config, log):
    return DirectoryScheduling(config, log) if config.getoption("dist") == "loadscope" else None


def pytest_collection_modifyitems(items):
    ranks = {name: rank for rank, name in enumerate(SLOWEST_DIRECTORIES)}
    items.sort(key=lambda item: ranks.get(get_test_directory(item.nodeid), len(ranks)))


@pytest.fixture(scope="session", autouse=True)
def compile_cache(tmp_path_factory, worker_id):
    """A compilation cache for this run's workers and subprocesses, separate from the user's."""
    base_directory = tmp_path_factory.getbasetemp()  # a worker's is a subdirectory of the run's
    default_directory = (
        base_directory if worker_id == "master" else base_directory.parent
    ) / "compiled"
    directory = os.environ.get("JAX_COMPILATION_CACHE_DIR", str(default_directory))
    jax.config.update("jax_compilation_cache_dir", directory)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("JAX_COMPILATION_CACHE_DIR", directory)
        yield


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Excludes the imports and JAX's caches so far from later garbage collections."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def local_device():
    """Selects the device's code paths, as `Tracker` does. Otherwise `step` traces both paths."""
    with use_device(jax.local_devices()[0]):
        yield


@pytest.fixture
def optimized_compiles():
    """Compiles as users do, in this process: for parity with a reference, and for real weights.

    `jax.jit` reuses a program whatever its optimization level, so use a model of your own.
    """
    was_disabled = jax.config.values["jax_disable_most_optimizations"]
    jax.config.update("jax_disable_most_optimizations", False)
    yield
    jax.config.update("jax_disable_most_optimizations", was_disabled)


@pytest.fixture(scope="module")
def toy_network():
    """Lets `network.name` be "toy"."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(NETWORKS._classes, "toy", Toy)
        yield


@pytest.fixture(scope="session")
def shared_data():
    """Real annotated video, which may not be redistributed in the repository."""
    directory = Path(os.environ.get("VOS_JAX_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        pytest.skip(f"needs the real data in {directory}")
    return directory


@pytest.fixture
def real_weights(optimized_compiles):
    """The default weights, from Hugging Face."""
    try:
        resolve_weights_path(load_model().network.get_pretrained_source())
    except InputError as error:
        pytest.skip(str(error))
    return load_weights()
