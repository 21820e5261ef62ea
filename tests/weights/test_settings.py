"""Parsing model settings, and migrating stored settings."""

import pytest

from tests.helpers.tiny import TINY
from vos_jax import InputError, Model
from vos_jax.settings import CommandLineValue
from vos_jax.weights.migrations import migrate_settings


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("bank.budget", "3e5", 300_000),
        ("bank.pin_given", "true", True),
        ("bank.chunk", "None", None),
        ("bank.merge_rule", "moving_average", "moving_average"),
        ("network.blocks", "1,2,3", (1, 2, 3)),
    ],
)
def test_settings_are_parsed_by_their_type(name, text, value):
    model = Model.from_settings({"network.name": "paper", name: CommandLineValue(text)})
    parsed = model.settings()[name]
    assert parsed == value and type(parsed) is type(value)


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("bank.budgte", "1", "did you mean 'bank.budget'"),
        ("bank.policy", "adaptiv", "did you mean 'adaptive'"),
        ("bank.budget", "0.5", "must be int"),
        ("bank.budget", "lots", "must be int"),
        ("bank.write_every", "0", "at least 1"),
        ("network.dtype", "float16", "bfloat16"),
    ],
)
def test_invalid_setting_error_names_the_valid_values(name, text, message):
    with pytest.raises(InputError, match=message):
        Model.from_settings({"network.name": "paper", name: CommandLineValue(text)})


@pytest.mark.parametrize(
    "settings", [TINY["paper"], TINY["sam2"], TINY["sam2"] | {"bank.policy": "latest"}]
)
def test_migration_fills_in_each_missing_setting_and_keeps_the_others(settings):
    current = Model.from_settings(settings).settings() | {"flip": True}
    legacy = Model.from_settings(settings).network.legacy_settings
    assert migrate_settings(current) == current
    for name in current.keys() - {*settings, "flip"}:
        stored = {key: value for key, value in current.items() if key != name}
        assert migrate_settings(stored) == current | {name: legacy.get(name, current[name])}


def test_migration_of_unregistered_classes_fills_in_the_base_settings():
    stored = {"network.name": "custom", "network.depth": 3, "bank.policy": "custom"}
    migrated = migrate_settings(stored)
    assert migrated.items() >= (stored | {"network.remat": False, "bank.write_every": 1}).items()
    assert not {"network.side", "bank.recent"} & migrated.keys()
    assert migrate_settings({"flip": True}) == {"flip": True}
