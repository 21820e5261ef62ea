"""The first code cell of the notebooks, with pip, the kernel and the package metadata mocked."""

import json
import subprocess
import sys
from importlib import metadata
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import jax
import pytest

import vos_jax.notebook  # noqa: F401  # its dependencies must not be imported under the mocks

NOTEBOOK_PATHS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))


def read_install_cell(path):
    cells = json.loads(path.read_bytes())["cells"]
    return next("".join(cell["source"]) for cell in cells if cell["cell_type"] == "code")


def run_install_cell(source="./vos-jax"):
    exec(read_install_cell(NOTEBOOK_PATHS[0]).replace('"./vos-jax"', repr(source)), {})


@pytest.fixture
def runtime(monkeypatch, tmp_path):
    """A Colab runtime with a clone in its working directory. pip applies `upgrades`."""
    runtime = SimpleNamespace(
        versions={"numpy": "2.1", "not-imported": "1"},
        upgrades={"vos-jax": "1", "numpy": "2.6"},
        pip_requirements=[],
        pip_exit_code=0,
        kernel=mock.Mock(),
    )

    def run_pip(command, **_):
        runtime.pip_requirements.append(command[command.index("--quiet") + 1 :])
        runtime.versions |= runtime.upgrades
        return subprocess.CompletedProcess(command, runtime.pip_exit_code, "", "no matching wheel")

    packages = {"numpy": ["numpy"], "not_imported": ["not-imported"]}
    monkeypatch.setattr(subprocess, "run", run_pip)
    monkeypatch.setattr(metadata, "distributions", lambda name: [name in runtime.versions])
    monkeypatch.setattr(metadata, "packages_distributions", lambda: packages)
    monkeypatch.setattr(metadata, "version", runtime.versions.get)
    monkeypatch.setattr(jax, "devices", lambda: [mock.Mock(platform="cpu", device_kind="cpu")])
    monkeypatch.setitem(sys.modules, "IPython", SimpleNamespace(get_ipython=lambda: runtime))
    monkeypatch.setitem(sys.modules, "google.colab", ModuleType("google.colab"))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vos-jax").mkdir()
    return runtime


def test_notebooks_have_the_same_install_cell_and_no_outputs():
    assert len(set(map(read_install_cell, NOTEBOOK_PATHS))) == 1
    for path in NOTEBOOK_PATHS:
        assert not any(cell.get("outputs") for cell in json.loads(path.read_bytes())["cells"])


@pytest.mark.parametrize(
    ("plugin", "expected_extras"),
    [
        ("jax-cuda12-plugin", ["jax[cuda12]"]),
        ("jax-cuda13-plugin", ["jax[cuda13]"]),
        ("libtpu", ["jax[tpu]"]),
        ("jaxlib", []),
    ],
)
def test_cell_installs_the_matching_jax_extra_and_restarts_once(runtime, plugin, expected_extras):
    runtime.versions[plugin] = "0.7.2"
    with pytest.raises(Exception, match="restarting to load the new numpy;"):
        run_install_cell()
    run_install_cell()
    assert runtime.pip_requirements == [[str(Path.cwd() / "vos-jax"), *expected_extras]]
    runtime.kernel.do_shutdown.assert_called_once_with(restart=True)


def test_cell_does_not_restart_if_no_imported_package_changed(runtime):
    runtime.upgrades = {"vos-jax": "1", "not-imported": "2"}
    run_install_cell("git+file:///clone")
    assert runtime.pip_requirements == [["git+file:///clone"]]
    runtime.kernel.do_shutdown.assert_not_called()


def test_cell_never_passes_a_bare_name_to_pip(runtime):
    with pytest.raises(FileNotFoundError, match="SOURCE='vos_jax' does not exist"):
        run_install_cell("vos_jax")
    with pytest.raises(Exception, match="restarting"):
        run_install_cell("vos-jax")
    assert runtime.pip_requirements == [[str(Path.cwd() / "vos-jax")]]


def test_cell_raises_without_restarting_if_pip_fails(runtime):
    runtime.pip_exit_code = 1
    with pytest.raises(RuntimeError, match="no matching wheel"):
        run_install_cell()
    runtime.kernel.do_shutdown.assert_not_called()


def test_cell_reports_a_missing_accelerator_on_colab(runtime, monkeypatch, capsys):
    runtime.versions["vos-jax"] = "1"
    run_install_cell()
    assert "no GPU or TPU" in capsys.readouterr().err
    monkeypatch.setattr(jax, "devices", lambda: [mock.Mock(platform="gpu", device_kind="Tesla T4")])
    run_install_cell()
    assert capsys.readouterr() == (f"JAX {jax.__version__} on 1 x Tesla T4\n", "")


def test_cell_only_prints_devices_outside_colab(runtime, monkeypatch, capsys):
    monkeypatch.delitem(sys.modules, "google.colab")
    run_install_cell()
    assert capsys.readouterr() == (f"JAX {jax.__version__} on 1 x cpu\n", "")
    assert runtime.pip_requirements == []
    runtime.kernel.do_shutdown.assert_not_called()
