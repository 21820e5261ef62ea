"""Runs the files and the commands of docs/recipes.md, with overrides that make the runs small."""

import re
import shlex
import subprocess
import sys

import numpy as np
import pytest

from tests.helpers import fake_datasets
from tests.helpers.processes import ROOT
from tests.helpers.tiny import make_tiny_weights
from tests.training.runs import read_metric
from vos_jax import load_weights, save_weights
from vos_jax.cli import main, user_modules
from vos_jax.networks import NETWORKS
from vos_jax.training.losses import LOSSES

pytestmark = pytest.mark.usefixtures("toy_network")

PAGE = (ROOT / "docs/recipes.md").read_text()
FILES = re.findall(r"```\w+\n((?:#!.*\n)?# (\w+\.\w+)\n(?s:.*?))```", PAGE)
COMMAND_LINES = re.findall(r"^vos-jax (.*)", PAGE.replace("\\\n", ""), re.MULTILINE)
COMMANDS = {arguments[-1]: arguments for arguments in map(shlex.split, COMMAND_LINES)}
TOY_FLAGS = [
    *("--config.network.name=toy", "--config.validation.dataset=", "--config.log_every=1"),
    *("--config.sources.discs.sequences=train-0", "--config.batch=2"),
]


@pytest.fixture(autouse=True)
def workspace(tmp_path, monkeypatch):
    """A user's directory, with the page's files. Nothing stays registered."""
    for code, name in FILES:
        (tmp_path / name).write_text(code)
    (tmp_path / "configs").symlink_to(ROOT / "configs")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(user_modules, "_imported_sources", {})
    for registry in (NETWORKS, LOSSES):
        monkeypatch.setattr(registry, "_classes", dict(registry._classes))
    yield
    for name in ("boundary", "lora"):
        sys.modules.pop(name, None)


def read_values(workdir, name):
    return np.array([value for _, value in read_metric(workdir, name)])


def test_new_loss_is_weighted_and_logged(tmp_path):
    assert main([*COMMANDS["runs/boundary"], *TOY_FLAGS, "--config.clips=2"]) == 0
    total, boundary, cross_entropy, confidence = (
        read_values(tmp_path / "runs/boundary", name).item()
        for name in ("loss", "boundary", "cross_entropy", "confidence")
    )
    assert 0 < boundary < cross_entropy
    assert total == pytest.approx(5 * boundary + cross_entropy + 0.5 * confidence)


def test_unrolled_recipe_trains(tmp_path):
    assert main([*COMMANDS["runs/unrolled"], *TOY_FLAGS, "--config.clips=2"]) == 0
    assert 0 < read_values(tmp_path / "runs/unrolled", "dice").item() < 1


@pytest.mark.slow
def test_unrolled_recipe_lowers_the_dice_loss_by_a_third(tmp_path):
    assert main(COMMANDS["runs/unrolled"]) == 0
    losses = read_values(tmp_path / "runs/unrolled", "dice")
    assert losses[-1] < 2 / 3 * losses[0]


def test_lora_changes_only_its_targets_and_merges_into_sam2(tmp_path):
    labels = fake_datasets.make_box_labels(3, {1: 0})
    fake_datasets.write_frames(tmp_path / "mine/JPEGImages/a", labels)
    fake_datasets.write_masks(tmp_path / "mine/Annotations/a", labels)
    save_weights(initial := make_tiny_weights("sam2"), "tiny.safetensors")
    flags = ["--weights=tiny.safetensors", "--config.clips=1", "--config.workers=0"]
    flags += ["--config.clip.unroll=false", "--config.clip.frames=2"]
    flags += ["--config.network.targets=decoder/to_image/value/"]  # a short backward pass
    assert main([*COMMANDS["runs/lora"], *flags, "--config.validation.hold_out=None"]) == 0
    assert main(COMMANDS["merged.safetensors"]) == 0
    merged = load_weights("merged.safetensors")
    assert merged.model == initial.model
    tensors = merged.tensors()
    changed = [name for name, x in initial.tensors().items() if (tensors[name] != x).any()]
    assert changed == ["params/mask_decoder/to_image/value/kernel"]


def test_sweep_trains_the_variant_of_its_array_index(tmp_path):
    (executable := tmp_path / "vos-jax").write_text('#!/bin/sh\necho "$@"\n')
    executable.chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "SLURM_ARRAY_TASK_ID": "3"}
    arguments = subprocess.check_output(["bash", "sweep.sh"], env=environment, text=True).split()
    assert main([*arguments, *TOY_FLAGS, "--config.clips=2"]) == 0
    assert read_values(tmp_path / "runs/sweep/3", "learning_rate") == pytest.approx([3e-4])
    assert '"optimizer.name": "lion"' in (tmp_path / "runs/sweep/3/config.json").read_text()
