"""Subclasses: the settings and tensors that they inherit, with LoRA as the example."""

import dataclasses

import jax
import numpy as np
import pytest
from flax.traverse_util import unflatten_dict

from tests.helpers.tiny import make_tiny_weights
from vos_jax import InputError, Model, Weights, load_weights, save_weights
from vos_jax.cli import main
from vos_jax.cli.config import read_config
from vos_jax.diagnostics.seeded import make_seeded_tensor
from vos_jax.networks import NETWORKS
from vos_jax.policies import POLICIES, RecentAndAdaptive
from vos_jax.weights.inheritance import merge_adapters
from vos_jax.weights.loading import load_model


@pytest.fixture(autouse=True)
def isolate_registries(monkeypatch):
    for registry in (NETWORKS, POLICIES):
        monkeypatch.setattr(registry, "_classes", dict(registry._classes))


def test_policy_subclass_keeps_the_settings_that_it_does_not_redeclare(tmp_path):
    @POLICIES.register("empty")
    class Empty(RecentAndAdaptive):
        pass

    @POLICIES.register("redeclared")
    @dataclasses.dataclass(frozen=True)
    class Redeclared(Empty):
        recent: int = RecentAndAdaptive.recent

    model = load_model("sam2-fast", {"bank.long_term": 5})
    assert model.bank.recent != RecentAndAdaptive.recent
    assert model.override({"bank.policy": "empty"}).bank == Empty(**vars(model.bank))
    assert model.override({"bank.policy": "redeclared"}).bank == Redeclared(long_term=5)
    assert model.override({"bank.policy": "first_and_latest"}).bank.recent == 1

    bank = {"policy": "empty", "recent": 2, "long_term": 5}
    (path := tmp_path / "config.py").write_text(f"def get_config(): return {{'bank': {bank}}}")
    settings = read_config(str(path), {"bank.policy": "redeclared"})
    assert Model.from_settings(settings).bank == Redeclared(long_term=5)

    path.write_text("def get_config(): return {'bank': {'recent': 2, 'write_every': 3}}")
    policy = Model.from_settings(read_config(str(path), {"bank.policy": "first"})).bank
    assert (policy.recent, policy.write_every) == (0, 3)


def test_a_default_that_is_not_a_dataclass_field_is_refused():
    @POLICIES.register("unannotated")
    class Unannotated(RecentAndAdaptive):
        recent = 3

    with pytest.raises(InputError, match=r"Unannotated\.recent has no effect"):
        Model.from_settings({"bank.policy": "unannotated"})


def test_network_subclass_initializes_only_new_or_reshaped_tensors(weights_path, capsys):
    base = load_weights(weights_path)

    @NETWORKS.register("extended")
    class Extended(type(base.model.network)):
        def initial_variables(self, key):
            variables = super().initial_variables(key)
            variables["params"]["key"]["bias"] = np.ones(1, np.float32)
            variables["params"]["gate"] = {"scale": jax.random.normal(key, (3,))}
            return variables

    weights = load_weights(weights_path, {"network.name": "extended"})
    assert weights.model == Model(Extended(**vars(base.model.network)), base.model.bank)
    new_tensors = {
        "params/key/bias": np.ones(1),
        "params/gate/scale": np.asarray(jax.random.normal(jax.random.key(0), (3,))),
    }
    expected = base.tensors() | new_tensors
    assert weights.tensors().keys() == expected.keys()
    for path, tensor in weights.tensors().items():
        np.testing.assert_allclose(tensor, expected[path], rtol=1e-5)
    listing = capsys.readouterr().err
    assert f"loaded from {weights_path}: decoder (" in listing
    assert " key.kernel (1), " in listing
    assert "initialized: gate (1), key.bias (1)" in listing

    save_weights(weights, weights_path)
    with pytest.raises(InputError, match=r"for extended, but network\.name is paper"):
        load_weights(weights_path, {"network.name": "paper"})


def test_merged_lora_computes_what_the_adapters_do(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    read_config("configs/lora.py")
    save_weights(base := make_tiny_weights("sam2"), "base.safetensors")
    settings = {"network.name": "lora", "network.rank": 2, "network.targets": "cells_0/value"}
    weights = load_weights("base.safetensors", settings)
    assert merge_adapters(weights).digest() == base.digest()
    path, model, tensors = (
        "memory_attention/among_cells_0/value/kernel",
        weights.model,
        weights.tensors(),
    )
    kernel, down = tensors[f"params/{path}"], tensors[f"params/lora/{path}/down"]
    up = tensors[f"params/lora/{path}/up"] = make_seeded_tensor("up", (2, 128))
    save_weights(weights := Weights(model, unflatten_dict(tensors, sep="/")), "lora.safetensors")
    assert main(["convert", "lora.safetensors", "merged.safetensors", "--merge"]) == 0

    merged = load_weights("merged.safetensors")
    assert merged.model == base.model
    np.testing.assert_allclose(merged.tensors()[f"params/{path}"], kernel + down @ up, atol=1e-6)

    def read_kernel(layers):
        return layers.variables["params"]["memory_attention"]["among_cells_0"]["value"]["kernel"]

    monkeypatch.setattr(type(model.network.layers), "read_kernel", read_kernel, raising=False)
    used_kernel = model.network.run(weights.variables, "read_kernel")
    np.testing.assert_array_equal(used_kernel, merged.tensors()[f"params/{path}"])

    assert main(["convert", "merged.safetensors", "again.safetensors", "--merge"]) == 1
    assert "sam2 has no merge_variables" in capsys.readouterr().err
