"""How configs and overrides are resolved, and what the shipped configs contain."""

import json

import pytest

from tests.helpers.processes import ROOT
from vos_jax import InputError, Model
from vos_jax.cli import main
from vos_jax.cli.config import read_config, split_overrides
from vos_jax.settings import split_settings
from vos_jax.training.run_spec import resolve_run_spec

REFERENCES = """
from ml_collections import ConfigDict, config_dict

def get_config():
    config = ConfigDict({"clips": 100, "confidence_weight": 0, "frozen": ("key",), "data": "a"})
    config.seed = config_dict.placeholder(int)
    config.optimizer = {
        "warmup": config.get_ref("clips") // 10,
        "weight_decay": config.get_ref("confidence_weight") * 2,
        "halve_every": 1000 // config.get_ref("clips"),
    }
    config.reset = config.get_oneway_ref("frozen")
    config.root = config.get_ref("data") + "/DAVIS"
    config.workers = config.get_ref("seed") + 1
    return config.lock()
"""
REQUIRED_VALUE = """
from ml_collections import config_dict

def get_config():
    return {"seed": config_dict.required_placeholder(int)}
"""


def read_with_overrides(path, *overrides):
    return read_config(str(path), split_overrides([f"--config.{text}" for text in overrides])[1])


def write_config(directory, source):
    (path := directory / "config.py").write_text(source)
    return path


def resolve_shipped_config(name, *overrides):
    return resolve_run_spec(read_with_overrides(ROOT / "configs" / name, *overrides))


@pytest.mark.parametrize(
    ("overrides", "name", "expected"),
    [
        ([], "optimizer.warmup", 10),
        (["clips=3e5"], "optimizer.warmup", 30_000),
        (["optimizer.warmup=7", "clips=500"], "optimizer.warmup", "7"),
        (["confidence_weight=0.25"], "optimizer.weight_decay", 0.5),
        (["frozen=key,value"], "reset", ("key", "value")),
        (["reset=value"], "frozen", ("key",)),
        (["data=2017"], "root", "2017/DAVIS"),
        (["seed=4"], "workers", 5),
        (["seed=None"], "workers", None),
        (["bank.budget=9"], "bank.budget", "9"),
    ],
)
def test_references_follow_overrides(tmp_path, overrides, name, expected):
    assert read_with_overrides(write_config(tmp_path, REFERENCES), *overrides)[name] == expected


@pytest.mark.parametrize(
    ("source", "overrides", "message"),
    [
        (REFERENCES, ["clips=many"], "clips must be int, not 'many'"),
        (REFERENCES, ["clips=0"], "cannot derive optimizer.halve_every"),
        (REQUIRED_VALUE, [], "--config.seed=VALUE"),
        ("def get_config(): pass", [], "must return a ConfigDict or dict"),
    ],
)
def test_unresolvable_config_is_an_input_error(tmp_path, source, overrides, message):
    with pytest.raises(InputError, match=message):
        read_with_overrides(write_config(tmp_path, source), *overrides)


def test_plain_dict_takes_overrides_of_missing_sections(tmp_path):
    path = write_config(tmp_path, "def get_config(): return {'clips': 4, 'clip': {'size': 96}}")
    settings = read_with_overrides(path, "clip.size=32", "optimizer.warmup=2")
    assert settings == {"clips": 4, "clip.size": "32", "optimizer.warmup": "2"}


@pytest.mark.parametrize(
    ("config", "policy", "expected"),
    [
        ("eval_davis17.py", "first", {"recent": 0, "budget": 300_000}),
        ("eval_davis17.py:first_and_latest_five", "first", {"recent": 0}),
        ("eval_davis17.py:first_and_latest_five", "first_and_latest", {"recent": 5}),
        ("eval_davis17.py:first_and_latest_five", "adaptive", {"merge_rate": 0.1}),
        ("eval_ytvos18.py", "recent_and_adaptive", {"merge_rate": 0.05}),
        ("paper_ytvos.py", "latest", {"pin_given": False}),
    ],
)
def test_overriding_the_policy_drops_the_settings_of_the_replaced_one(config, policy, expected):
    settings = read_with_overrides(config, f"bank.policy={policy}")
    bank = Model.from_settings(split_settings(settings, "network", "bank")[0]).bank
    assert bank.name == policy and {name: getattr(bank, name) for name in expected} == expected


def test_overriding_the_network_drops_the_settings_of_the_replaced_one():
    spec = resolve_shipped_config("smoke.py", "network.name=sam2")
    assert (spec.model.network.name, spec.model.bank.budget) == ("sam2", 600)


def test_overriding_the_policy_hides_no_invalid_setting(tmp_path):
    path = write_config(tmp_path, "def get_config(): return {'bank': {'merge_rat': 0.1}}")
    with pytest.raises(InputError, match="merge_rat"):
        Model.from_settings(read_with_overrides(path, "bank.policy=first"))
    with pytest.raises(InputError, match="merge_rate"):
        resolve_shipped_config("paper_ytvos.py", "bank.policy=first", "bank.merge_rate=0.2")


def test_print_config_shows_every_resolved_setting_and_writes_nothing(tmp_path, capsys):
    command = ["train", "--config=finetune.py", "--weights=sam2-fast", "--print-config"]
    assert main([*command, "--config.clips=3e2", f"--workdir={tmp_path}/run"]) == 0
    settings = json.loads(capsys.readouterr().out)
    assert settings["clip.size"] == 2 * settings["network.side"] == 640
    assert (settings["clips"], settings["sources.mine.augment.degrees"]) == (300, 5)
    assert not list(tmp_path.iterdir())
    assert main(command[:-1]) == 1 and "--workdir is required" in capsys.readouterr().err


def test_confidence_weight_has_two_names(tmp_path):
    spec = resolve_shipped_config("paper_davis17.py", "losses.confidence=2", "losses.dice=1")
    assert spec.config.loss_weights == {"confidence": 2, "cross_entropy": 1, "dice": 1}
    source = "def get_config(): return {'losses.confidence': 2, 'sources.a.dataset': 'shapes'}"
    settings = read_with_overrides(write_config(tmp_path, source), "confidence_weight=3")
    assert resolve_run_spec(settings).config.loss_weights["confidence"] == 3


def test_shipped_configs_derive_values_from_overrides():
    spec = resolve_shipped_config("paper_ytvos.py:holdout", "sources.ytvos.root=Y", "clips=50")
    assert (spec.config.validation.root, spec.config.optimizer.halve_every) == ("Y", 10)
    for unroll, rate in (("false", 3e-3), ("true", 1e-3)):
        spec = resolve_shipped_config("smoke.py", f"clip.unroll={unroll}")
        assert spec.config.optimizer.learning_rate == rate
    assert resolve_shipped_config("finetune.py", "network.side=256").config.clip.size == 512


@pytest.mark.parametrize(
    ("name", "clips", "confidence_weight", "refine"),
    [
        ("paper_static.py", 12 * 136_032, 0.5, True),
        ("paper_davis17.py", 60_000, 0.5, True),
        ("paper_ytvos.py", 520_650, 0.5, True),
        ("paper_ytvos.py:holdout", 520_650, 0.5, True),
        *(
            (f"paper_{stage}.py:{variant}", clips, weight, refine)
            for stage, clips in (("static", 12 * 136_032), ("davis17", 60_000))
            for variant, weight, refine in (
                ("afb_only", 0, False),
                ("confidence_loss", 0.5, False),
                ("local_refinement", 0, True),
            )
        ),
    ],
)
def test_paper_configs_match_their_ablation(name, clips, confidence_weight, refine):
    spec = resolve_shipped_config(name)
    assert (spec.config.clips, spec.config.confidence_weight) == (clips, confidence_weight)
    assert (spec.model.network.name, spec.model.network.refine) == ("paper", refine)
    validation = spec.config.validation
    assert not validation.dataset or validation.split == "holdout"  # never the reported split


@pytest.mark.parametrize(
    ("stage", "rate", "halving_interval", "motion", "crop_area"),
    [
        ("static", 1e-5, 3 * 136_032, (20, (0.9, 1.1), 0.3, 0.03), (0.8, 1)),
        ("davis17", 4e-6, 200 * 60, (15, (0.95, 1.05), 0, 0.02), (0.8, 1)),
        ("ytvos", 4e-6, 30 * 3471, (15, (0.95, 1.05), 0, 0.02), (0.3, 0.5)),
    ],
)
def test_paper_configs_follow_the_recipe(stage, rate, halving_interval, motion, crop_area):
    spec = resolve_shipped_config(f"paper_{stage}.py")
    config, clip = spec.config, spec.config.clip
    assert (config.batch, clip.frames, clip.size, clip.max_objects) == (1, 6, 400, 3)
    assert config.optimizer.halve_every == halving_interval and config.optimizer.decay_vectors
    assert config.loss_weights == {"cross_entropy": 1, "confidence": 0.5} and not clip.unroll
    schedule = config.optimizer.create_schedule(config.batch, config.clips)
    final_rate = 2 * rate / 2 ** (config.clips // halving_interval)
    assert [schedule(0), schedule(config.steps - 1)] == pytest.approx([rate, final_rate])
    for augment in (source.augment for source in spec.sources.values()):
        assert (augment.degrees, augment.scale, augment.flip, augment.hue) == motion
        assert (augment.shift, augment.shear, augment.colour) == (0.1, 10, 0.1)
        assert augment.crop_area == crop_area


@pytest.mark.parametrize(
    ("name", "network", "frozen", "clip_size"),
    [
        ("paper_small.py", "paper", (), 128),
        ("finetune.py:paper", "paper", (), 400),
        ("finetune.py", "sam2", ("image_encoder", "skip*", "memory_*", "prompt_encoder"), 1024),
        ("sam2_refinement.py", "sam2", (), 512),
    ],
)
def test_other_configs_resolve(name, network, frozen, clip_size):
    spec = resolve_shipped_config(name)
    assert (spec.model.network.name, spec.config.frozen) == (network, frozen)
    assert spec.config.clip.size == clip_size
