"""Classifying and resolving a `--weights` string."""

import json

import huggingface_hub
import numpy as np
import pytest

from vos_jax import InputError, Model, load_weights
from vos_jax.cli import main
from vos_jax.weights.loading import load_model
from vos_jax.weights.sources import SourceKind, classify_weights_source


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("sam2", SourceKind.PRESET),  # although a directory has that name
        ("./sam2", SourceKind.WORKDIR),
        ("sam2/weights.safetensors", SourceKind.FILE),
        ("sam2/checkpoints/3", SourceKind.CHECKPOINT),
        ("sam2/checkpoints/4", SourceKind.UNKNOWN),
        ("sam2/checkpoints", SourceKind.UNKNOWN),
        ("paper", SourceKind.UNKNOWN),
        ("hf://lab/vos/w.pth", SourceKind.HUB),
        ("lab/vos", SourceKind.HUB),
        ("lab/w.pth", SourceKind.UNKNOWN),
        ("sam2/typo", SourceKind.UNKNOWN),
        (".", SourceKind.SNAPSHOT),
        ("gs://bucket/run", SourceKind.BUCKET),
    ],
)
def test_source_is_classified(source, expected, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "sam2/checkpoints/3").mkdir(parents=True)
    (tmp_path / "sam2/weights.safetensors").touch()
    (tmp_path / "model.safetensors").touch()
    assert classify_weights_source(source) is expected


def test_paper_config_prints_without_weights(capsys):
    arguments = ["--config=configs/eval_davis17.py", "--config.bank.policy=first", "--print-config"]
    assert main(["evaluate", *arguments]) == 0
    settings = json.loads(capsys.readouterr().out)
    assert (settings["network.name"], settings["bank.policy"]) == ("paper", "first")
    assert "bank.merge_rate" not in settings


def test_load_model_downloads_nothing_for_a_preset(weights_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", None)
    model = load_model("sam2-fast", {"bank.recent": 1})
    assert (model.network.side, model.bank.recent) == (320, 1)
    assert load_model() == Model.from_settings({})
    assert load_model(weights_path) == load_weights(weights_path).model


def test_checkpoint_without_a_training_record_is_rejected(tmp_path):
    (path := tmp_path / "checkpoints/3").mkdir(parents=True)
    with pytest.raises(InputError, match=r"no record of its training run \(config\.json"):
        load_weights(path)


@pytest.mark.parametrize(("source", "settings"), [("paper", {}), (None, {"network.name": "paper"})])
def test_paper_without_weights_error_names_the_authors_repository(source, settings):
    with pytest.raises(InputError, match=r"huggingface\.co/xmlyqing00/AFB-URR"):
        load_weights(source, settings)


def test_presets_use_the_same_tensors_and_only_exact_lacks_the_refinement(real_weights):
    default, exact = real_weights.tensors(), load_weights("sam2-exact").tensors()
    assert all(np.array_equal(default[name], x) for name, x in exact.items())
    assert {name.split("/")[1] for name in default.keys() - exact.keys()} == {"refinement"}
    fast = load_weights("sam2-fast", {"bank.recent": 1})
    assert fast.digest() == real_weights.digest()
    assert fast.model.network.side < real_weights.model.network.side and fast.model.bank.recent == 1


def test_size_setting_selects_the_published_file(monkeypatch):
    def fail_download(repository, file, revision):
        raise OSError(f"requested {repository}")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail_download)
    with pytest.raises(InputError, match=r"requested facebook/sam2\.1-hiera-base-plus"):
        load_weights(None, {"network.size": "base_plus"})
    with pytest.raises(InputError, match="toy has no published weights"):
        load_weights("sam2-fast", {"network.size": "toy"})
