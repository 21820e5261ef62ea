"""Starts training runs, and inspects their work directories."""

import functools
import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from tests.helpers.processes import start_process
from tests.helpers.toy import STEPS, make_train_arguments
from vos_jax import load_weights
from vos_jax.cli import main
from vos_jax.training import parallel
from vos_jax.training.monitor import Monitor
from vos_jax.weights.checkpoint_reader import read_checkpoint_variables

# Selects the reference run with dropout, batch normalization, `clip.unroll` and a moving average.
use_unrolled_run = pytest.mark.parametrize(
    "reference_workdir", ["unrolled", pytest.param("paper", marks=pytest.mark.slow)], indirect=True
)
_GRADIENT_FUNCTIONS = {}


def share_gradient_functions(patch, should_reuse=True):
    """Lets the runs of this process share a gradient function, which takes seconds to trace."""
    map_over_devices = parallel.map_over_devices

    def get_mapped_function(function, **options):
        mapped_function = map_over_devices(function, **options)
        if function.__name__ != "compute_gradients":
            return mapped_function
        trainer = function.__self__
        paths = sorted(trainer.mutable_paths)
        key = repr((trainer.objective, trainer.microbatch_count, trainer.seed, paths))
        if not should_reuse or key not in _GRADIENT_FUNCTIONS:
            _GRADIENT_FUNCTIONS[key] = mapped_function
        return _GRADIENT_FUNCTIONS[key]

    patch.setattr(parallel, "map_over_devices", get_mapped_function)


def start_function(function, arguments, **environment):
    """Runs a test module's `function` in a subprocess, with `arguments` in `sys.argv`."""
    code = (
        "import gc; gc.disable();"  # collections take a tenth of the time of importing and tracing
        "import sys; sys.modules['torch'] = None;"  # tensorboardX would take seconds to import it
        "from tests.helpers.toy import StochasticToy, Toy; from vos_jax.networks import NETWORKS;"
        "NETWORKS.register('toy')(Toy); NETWORKS.register('stochastic_toy')(StochasticToy);"
        f"from {function.__module__} import {function.__name__}; sys.exit({function.__name__}())"
    )
    return start_process("-c", code, *arguments, **environment)


def call_after_each_step(patch, callback):
    original = Monitor.record_step

    def record_step(self, step, *arguments):
        original(self, step, *arguments)
        callback(step)

    patch.setattr(Monitor, "record_step", record_step)


def train_and_count_compilations(workdir, settings):
    """Trains on one device, and returns the total number of compilations after each step."""
    events, counts = [], []

    def record_event(event, seconds, **details):
        if event.endswith(("jaxpr_to_mlir_module_duration", "backend_compile_duration")):
            events.append(details)

    jax.monitoring.register_event_duration_secs_listener(record_event)
    with pytest.MonkeyPatch.context() as patch:
        call_after_each_step(patch, lambda step: counts.append(len(events)))
        assert main(make_train_arguments(workdir, {"checkpoint_every": 1} | settings)) == 0
    jax.monitoring.unregister_event_duration_listener(record_event)
    return counts


def capture_cli_error(capsys, arguments):
    assert main(arguments) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def read_metric(workdir, name):
    """Returns the logged (step, value) pairs of a metric."""
    lines = (workdir / "metrics.jsonl").read_text().splitlines()
    return [(row["step"], row[name]) for row in map(json.loads, lines) if name in row]


def list_saved_steps(workdir):
    names = [path.name for path in (workdir / "checkpoints").iterdir()]
    return sorted(int(name) for name in names if name.isdecimal())


def delete_checkpoints_after(workdir, last_step):
    for step in range(last_step + 1, STEPS + 1):
        shutil.rmtree(workdir / f"checkpoints/{step}")


def read_first_gradients(workdir):
    """After one step, Adam's first moment is a tenth of the gradients."""
    with ocp.StandardCheckpointer() as checkpointer:
        state = checkpointer.restore(workdir / "checkpoints/1/default")
    return {name: 10 * np.asarray(x) for name, x in state["optimizer"][1][0]["mu"].items()}


def assert_same_gradients(workdir, reference_workdir):
    actual, expected = read_first_gradients(workdir), read_first_gradients(reference_workdir)
    assert actual.keys() == expected.keys()
    assert sum(np.abs(x).max() > 1e-4 for x in expected.values()) > len(expected) / 2
    for name, x in expected.items():
        assert np.linalg.norm(actual[name] - x) <= 1e-3 * np.linalg.norm(x) + 1e-7, name
    statistics = (
        read_checkpoint_variables(directory / "checkpoints/1").get("batch_stats", {})
        for directory in (workdir, reference_workdir)
    )
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), *statistics)


def assert_same_run(workdir, reference_workdir):
    assert load_weights(workdir).digest() == load_weights(reference_workdir).digest()
    for name in ("loss", "validation/J&F"):
        assert read_metric(workdir, name) == read_metric(reference_workdir, name)
