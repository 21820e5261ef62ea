"""`vos-jax check`. The toy network stands in for the others, which take long to compile."""

import os

import jax
import numpy as np
import pytest

from data_pipelines.errors import InputError
from tests.helpers.toy import Toy
from vos_jax.cli import main
from vos_jax.diagnostics import environment, parity, report
from vos_jax.networks import NETWORKS


@pytest.fixture
def only_toy_network(monkeypatch):
    monkeypatch.setattr(NETWORKS, "_classes", {"toy": Toy})


@pytest.mark.usefixtures("only_toy_network")
def test_check_reports_the_environment_and_the_speed(capsys, monkeypatch):
    monkeypatch.setattr(environment, "_query_nvidia_gpu", lambda: ("Tesla T4", "550.54"))
    monkeypatch.setattr(environment, "list_local_gpus", list)
    assert main(["check", "--quick"]) == 0
    lines = dict(line.split(":", 1) for line in capsys.readouterr().out.splitlines())
    assert {"toy step", "toy training", "peak memory"} < lines.keys()
    assert "jaxlib" in lines["libraries"] and "Tesla T4, driver 550.54" in lines["unused GPU"]
    assert float(lines["toy speed"].split()[0]) > 0


@pytest.mark.usefixtures("only_toy_network")
def test_check_fails_on_a_result_that_is_not_finite(capsys, monkeypatch):
    monkeypatch.setattr(parity, "run_training_step", lambda *_: np.float32([1, np.nan]))
    assert main(["check", "--quick"]) == 1
    assert "MISMATCH" in capsys.readouterr().out


def test_a_device_that_cannot_start_is_reported_after_the_versions(capsys, monkeypatch):
    def start_devices():
        raise RuntimeError(f"the GPU is busy, with {os.environ['XLA_FLAGS']}")

    monkeypatch.setenv("XLA_FLAGS", "--of_the_user")
    monkeypatch.setattr(environment.shutil, "which", lambda name: name)
    monkeypatch.setattr(jax, "local_devices", start_devices)
    with pytest.raises(InputError, match=r"is busy, with --xla_gpu_autotune_level=0 --of_the_user"):
        report.run_checks(is_quick=True)
    assert "jaxlib" in capsys.readouterr().out


def test_rounding_matches_and_a_wrong_result_does_not(capsys):
    expected = 0.5 + 0.01 * np.random.default_rng(0).random(1000)
    assert report.report_comparison("step", [expected + 1e-5, expected])
    assert not report.report_comparison("step", [expected[::-1], expected])
    assert "MISMATCH with the CPU" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("driver", "plugins", "variables", "expected"),
    [
        ("580.1", {}, {"JAX_PLATFORMS": "cpu"}, "JAX_PLATFORMS=cpu"),
        ("580.1", {}, {"CUDA_VISIBLE_DEVICES": ""}, "CUDA_VISIBLE_DEVICES"),
        ("580.1", {}, {}, 'not installed; pip install -U "jax[cuda13]"'),
        ("550.5", {"jax-cuda13-plugin": "1.0"}, {}, 'driver 580; pip install -U "jax[cuda12]"'),
        ("550.5", {"jax-cuda12-plugin": "0.7"}, {}, "is 0.7, but jaxlib 1.0"),
        ("470.0", {}, {}, "upgrade the driver"),
        ("580.1", {"jax-cuda13-plugin": "1.0"}, {}, "did not start"),
    ],
)
def test_an_unusable_gpu_is_explained(driver, plugins, variables, expected):
    assert expected in environment.explain_unusable_gpu(
        driver, {"jaxlib": "1.0"} | plugins, variables
    )
