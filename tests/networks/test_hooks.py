"""The hooks and the registry through which generic code uses a network or a policy."""

import dataclasses

import jax
import numpy as np
import pytest

from data_pipelines.sampling.clips import Clip
from tests.helpers.color_network import make_channel_tracker, render_channels
from tests.helpers.tiny import TINY, make_box_video, make_tiny_weights
from vos_jax import InputError, Model, Weights, load_weights, save_weights
from vos_jax.networks import NETWORKS
from vos_jax.networks.paper import Paper
from vos_jax.networks.sam2 import Sam2
from vos_jax.policies import POLICIES, Latest
from vos_jax.training.objective import ClipObjective
from vos_jax.weights import loading
from vos_jax.weights.migrations import migrate_settings
from vos_jax.weights.sources import get_presets


class UnregisteredPolicy(Latest):
    def admit(self, new):
        return super().admit(new) & False


class UnregisteredNetwork(Paper):
    pass


def test_tracking_settings_do_not_change_the_loss_computation():
    frames, labels = make_box_video(2, (64, 64))
    clip = Clip(frames, labels.astype(np.uint8), np.int32(2))

    def lower_loss(settings):
        weights = make_tiny_weights("sam2", settings)
        objective = ClipObjective(weights.model, 2, {"cross_entropy": 1.0, "confidence": 0.5})
        return jax.jit(lambda *inputs: objective(*inputs)).lower(weights.variables, clip).as_text()

    disabled = {"network.thin": False, "network.caution": 0.0, "network.check_colours": False}
    assert disabled.keys() == set(Sam2.tracking_settings)
    is_same_program = lower_loss({"network.check_colours": True}) == lower_loss(
        disabled
    )  # too long for pytest to diff
    assert is_same_program


def test_unregistered_policy_tracks_in_memory():
    _, masks = make_box_video(2, (32, 32), ids=(1,))
    tracker = make_channel_tracker(UnregisteredPolicy())
    first, second = tracker.track(zip(render_channels(masks), [masks[0], None], strict=True))
    np.testing.assert_array_equal(first.labels, masks[0])
    assert np.any(first.bank["size"]) and not np.any(second.bank["size"])  # unlike `Latest`


@pytest.mark.parametrize(
    ("field", "value", "registry_name"),
    [("bank", UnregisteredPolicy(), "POLICIES"), ("network", UnregisteredNetwork(), "NETWORKS")],
)
def test_unregistered_subclass_is_not_stored_as_its_parent(field, value, registry_name, tmp_path):
    weights = make_tiny_weights("paper")
    model = dataclasses.replace(weights.model, **{field: value})
    message = rf"{type(value).__name__} is not registered.*@{registry_name}\.register"
    with pytest.raises(InputError, match=message):
        save_weights(Weights(model, weights.variables), tmp_path / "weights.safetensors")
    assert not list(tmp_path.iterdir())
    with pytest.raises(InputError, match=message):
        Model.from_settings(model.settings())
    assert type(getattr(model.override({"bank.top_k": 5}), field)) is type(value)


def test_registered_subclass_reloads_as_itself(tmp_path, monkeypatch):
    monkeypatch.setattr(POLICIES, "_classes", dict(POLICIES._classes))

    @POLICIES.register("custom")
    class Custom(Latest):
        pass

    save_weights(make_tiny_weights("paper", {"bank.policy": "custom"}), tmp_path / "w.safetensors")
    assert type(load_weights(tmp_path / "w.safetensors").model.bank) is Custom


def test_custom_network_supplies_presets_and_legacy_settings(tmp_path, monkeypatch):
    monkeypatch.setattr(NETWORKS, "_classes", dict(NETWORKS._classes))
    path = tmp_path / "pretrained.safetensors"

    @NETWORKS.register("derived")
    class Derived(Sam2):
        pass

    @NETWORKS.register("custom")
    class Custom(Sam2):
        presets = {"custom": {"network.size": "toy", "network.side": 64}}  # noqa: RUF012
        legacy_settings = {"network.zoom": 1.0}  # noqa: RUF012

        def get_pretrained_source(self):
            return str(path)

    save_weights(pretrained := make_tiny_weights("sam2"), path)
    weights = load_weights(None, {"network.name": "custom"})
    assert type(weights.model.network) is Custom and weights.digest() == pretrained.digest()
    assert get_presets()["sam2"] == {"network.name": "sam2"}
    migrated = migrate_settings({"network.name": "custom"})
    assert (migrated["network.zoom"], migrated["network.thin"]) == (1.0, False)
    with pytest.raises(InputError, match=r"derived comes with no trained weights\. Train it"):
        load_weights(None, {"network.name": "derived"})


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        (TINY["paper"], Sam2(side=1024, refine=False)),
        (TINY["sam2"], Sam2(side=1024, refine=False)),
        ({"network.size": "small", "network.side": 320}, Sam2(size="small", side=1024)),
    ],
)
def test_prompt_network_depends_on_the_tracking_network(settings, expected, monkeypatch):
    monkeypatch.setattr(loading, "load_prompt_variables", lambda _: {})
    weights = Weights(Model.from_settings(settings), {})
    assert loading.load_prompt_weights(weights).model.network == expected
