"""The weights file, and `convert`."""

import json
import subprocess
import sys

import numpy as np
import pytest
import safetensors.numpy
from flax.traverse_util import unflatten_dict

from tests.helpers.tiny import TINY, make_tiny_weights
from vos_jax import InputError, Model, Weights, load_weights, save_weights
from vos_jax.cli import main
from vos_jax.diagnostics.seeded import make_seeded_tensor
from vos_jax.weights.storage import get_expected_shapes


def rewrite_weights_file(path, mutate):
    with safetensors.safe_open(path, "np") as file:
        header = json.loads(file.metadata()["vos-jax-weights"])
    tensors = safetensors.numpy.load_file(path)
    mutate(tensors, header)
    safetensors.numpy.save_file(tensors, path, {"vos-jax-weights": json.dumps(header)})


@pytest.mark.parametrize("name", ["paper", "sam2"])
def test_weights_file_stores_the_settings(name, tmp_path):
    weights = make_tiny_weights(name, {"bank.policy": "latest", "bank.top_k": 30})
    save_weights(weights, tmp_path / "weights.safetensors")
    loaded = load_weights(tmp_path)  # as a training work directory
    assert loaded.model == weights.model and loaded.digest() == weights.digest()


def test_missing_settings_take_their_legacy_values(tmp_path):
    def remove_newer_settings(tensors, header):
        del header["settings"]["network.thin"], header["settings"]["network.check_colours"]
        del header["settings_sha256"]

    save_weights(make_tiny_weights("sam2"), path := tmp_path / "old.safetensors")
    assert load_weights(path).model.network.thin
    rewrite_weights_file(path, remove_newer_settings)
    legacy_settings = {"network.thin": False, "network.check_colours": False}
    assert load_weights(path).model == make_tiny_weights("sam2", legacy_settings).model


def test_settings_override_the_stored_settings(weights_path):
    weights = load_weights(
        weights_path, {"bank": {"budget": np.float32(5e4)}, "network.refine": False}
    )
    assert (weights.model.bank.budget, weights.model.bank.merge_rate) == (50_000, 0.05)
    assert "refinement" not in weights.variables["params"]


@pytest.mark.parametrize(
    ("mutate", "message"),
    [
        (lambda tensors, _: tensors.pop("params/key/bias"), "params/key/bias is missing"),
        (lambda tensors, _: tensors.update({"params/key/bias": np.zeros(3)}), r"shape \(3,\)"),
        (lambda tensors, _: tensors["params/key/bias"].fill(0), "checksum"),
        (lambda _, header: header.update(version=3), "version is 3"),
        (lambda _, header: header["settings"].update({"network.name": "os"}), "unknown network"),
        (lambda _, header: header["settings"].update({"bank.merge_rate": 0.07}), "checksum"),
        (lambda _, header: header.update(settings=[]), "has no settings"),
    ],
)
def test_invalid_weights_file_error_names_the_cause(weights_path, mutate, message):
    rewrite_weights_file(weights_path, mutate)
    with pytest.raises(InputError, match=rf"weights\.safetensors.*{message}"):
        load_weights(weights_path)


def test_settings_checksum_is_optional(weights_path):
    rewrite_weights_file(weights_path, lambda _, header: header.pop("settings_sha256"))
    assert load_weights(weights_path).model.bank.merge_rate == 0.05


def test_settings_cannot_drop_trained_layers(tmp_path):
    model = Model.from_settings(TINY["paper"] | {"network.blocks": (1, 1, 2)})
    tensors = {
        k: make_seeded_tensor(k, shape) for k, shape in get_expected_shapes(model.network).items()
    }
    save_weights(Weights(model, unflatten_dict(tensors, sep="/")), tmp_path / "weights.safetensors")
    with pytest.raises(InputError, match=r"stages_2_1.* is not part of a network"):
        load_weights(tmp_path, {"network.blocks": (1, 1, 1)})


def test_weights_of_another_network_are_rejected(weights_path):
    with pytest.raises(InputError, match=r"for paper, but network\.name is sam2"):
        load_weights(weights_path, {"network.name": "sam2"})


def test_convert_does_not_overwrite(weights_path, capsys):
    original_bytes = weights_path.read_bytes()
    assert main(["convert", str(weights_path), str(weights_path), "--config.bank.budget=9000"]) == 1
    assert "--overwrite" in capsys.readouterr().err and weights_path.read_bytes() == original_bytes


@pytest.mark.parametrize("fraction", [0, 0.001, 0.6])
def test_truncated_file_error_names_the_file(weights_path, fraction):
    weights_path.write_bytes(
        weights_path.read_bytes()[: int(weights_path.stat().st_size * fraction)]
    )
    with pytest.raises(InputError, match=f"{weights_path.name}.*damaged"):
        load_weights(weights_path)


def test_convert_rejects_a_url_as_output(weights_path, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["convert", str(weights_path), "gs://bucket/out.safetensors"]) == 1
    assert "OUT must be a local path" in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [weights_path]


def test_inference_imports_no_training_or_pytorch_libraries(weights_path):
    code = """
import sys, vos_jax.cli
from vos_jax.weights import migrations, sources
vos_jax.cli.build_parser()
sources.classify_weights_source(sys.argv[1])
assert "jax" not in sys.modules
vos_jax.Tracker.load(sys.argv[1])
unused = {"torch", "transformers", "tensorflow", "tensorflow_datasets", "grain", "ml_collections"}
assert not unused & set(sys.modules), unused & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code, weights_path], check=True)
