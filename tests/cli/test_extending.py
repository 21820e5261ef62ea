"""Runs the files and the commands of docs/extending.md, as they stand there."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from data_pipelines.datasets import LAYOUTS
from tests.helpers import fake_datasets
from tests.helpers.tiny import make_box_video
from vos_jax import Tracker
from vos_jax.cli import COMMANDS, main
from vos_jax.networks import NETWORKS
from vos_jax.policies import POLICIES

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/extending.md").read_text()
FILES = dict(re.findall(r"```python\n# (\w+)\.py\n(.*?)```", PAGE, re.DOTALL))
COMMAND_LINES = re.findall(r"^vos-jax (.*)", PAGE.replace("\\\n", ""), re.MULTILINE)
MATCHER_FLAGS = ["--import=matcher.py", "--weights=runs/matcher"]
SHORT_SIDE = "--config.network.short_side=48"
# A bank that must evict within a few frames.
SMALL_BANK_SETTINGS = {
    "bank.recent": 1,
    "bank.keep_every": 1,
    "bank.long_term": 2,
    "bank.merge_threshold": 2,
}


def run_documented_command(output, *more):
    """Runs the page's command that writes `output`, and returns its record, if it has one."""
    (arguments,) = (
        arguments for arguments in map(shlex.split, COMMAND_LINES) if arguments[-1] == output
    )
    assert main([*arguments, *more]) == 0
    record = Path(output, "run.json")
    return json.loads(record.read_text()) if record.exists() else None


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """A user's directory, with the example network trained. Nothing stays registered."""
    workspace = tmp_path_factory.mktemp("research")
    for name, code in FILES.items():
        (workspace / f"{name}.py").write_text(code)
    fake_datasets.write_davis(
        workspace / "DAVIS", {"a": fake_datasets.make_box_labels(4, {1: 0, 2: 0})}, "train"
    )
    fake_datasets.write_davis(
        workspace / "DAVIS", {"b": fake_datasets.make_box_labels(8, {1: 0, 2: 0})}, "val"
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(workspace)
        patch.setattr(sys, "path", list(sys.path))
        for registry in (NETWORKS, POLICIES):
            patch.setattr(registry, "_classes", dict(registry._classes))
        try:
            short_run_flags = ["--config.clips=240", "--config.clip.size=32", "--config.workers=0"]
            run_documented_command("runs/matcher", *short_run_flags, SHORT_SIDE)
            yield workspace
        finally:
            LAYOUTS.pop("cells", None)
            for name in FILES:
                sys.modules.pop(name, None)


def test_the_network_trains_and_tracks(workspace):
    record = run_documented_command("runs/matcher-val")
    assert (record["config"]["network.name"], record["config"]["network.width"]) == ("matcher", 16)
    assert record["scores"]["J-Mean"] > 0.6  # untrained it has 0.4, and a mask held still 0.5


def test_a_run_from_before_an_edit_is_neither_reused_nor_replaced(workspace, capsys):
    before, arguments = run_documented_command("runs/matcher-val"), shlex.split(COMMAND_LINES[2])
    assert arguments[-1] == "runs/matcher-val"
    (workspace / "matcher.py").write_text(FILES["matcher"].replace("12 * unit", "10 * unit"))
    try:
        assert main(arguments) == 1
        assert "restart the kernel" in capsys.readouterr().err
        assert main(arguments[:1] + arguments[3:]) == 1  # without --import, as if newly imported
    finally:
        (workspace / "matcher.py").write_text(FILES["matcher"])
    assert "the code that tracks has been edited" in capsys.readouterr().err
    assert json.loads(Path("runs/matcher-val/run.json").read_text()) == before


def test_evaluate_opens_a_training_checkpoint(workspace):
    checkpoint = max(Path("runs/matcher/checkpoints").glob("[0-9]*"), key=lambda x: int(x.name))
    flags = f"--weights={checkpoint}", "--output=runs/checkpoint-val"
    expected = run_documented_command("runs/matcher-val")
    run_documented_command("runs/matcher-val", *flags)
    record = json.loads(Path("runs/checkpoint-val/run.json").read_text())
    assert record["training"]["step"] == int(checkpoint.name)
    assert record["scores"] == expected["scores"]


def test_the_policy_evicts_by_its_entry_state(workspace):
    record = run_documented_command(
        "runs/fading",
        *MATCHER_FLAGS,
        *(f"--config.{k}={v}" for k, v in SMALL_BANK_SETTINGS.items()),
    )
    assert (record["config"]["bank.policy"], record["config"]["bank.half_life"]) == ("fading", 5)
    assert record["scores"]["J-Mean"] > 0.6

    frames, masks = make_box_video(6)
    tracker = Tracker.load(
        "runs/matcher", SMALL_BANK_SETTINGS | {"bank.policy": "fading", "bank.half_life": 5}
    )
    for index, frame in enumerate(frames[:-1]):
        tracker.step(frame, None if index else masks[0])
    tracker.save("fading.tracker")

    def count_oldest_entries(extra_heat):
        """Returns how many entries of the oldest predicted frame remain after the next step."""
        tracker = Tracker.restore("fading.tracker")
        bank = tracker.state.bank
        oldest = np.asarray(bank.birth)[np.asarray(bank.valid & ~bank.given)].min()
        heat = bank.notes["heat"] + extra_heat * (bank.birth == oldest)
        tracker.state = tracker.state.replace(bank=bank.replace(notes=bank.notes | {"heat": heat}))
        tracker.step(frames[-1])
        return int((tracker.state.bank.valid & (tracker.state.bank.birth == oldest)).sum())

    assert count_oldest_entries(-1e3) == 0 < count_oldest_entries(1e3)


def test_the_data_set_is_evaluated_and_scored_by_its_rules(workspace):
    labels = fake_datasets.make_box_labels(5, {1: 0, 2: 2})
    fake_datasets.write_frames(workspace / "CELLS/test/frames/dish", labels)
    fake_datasets.write_masks(workspace / "CELLS/test/labels/dish", labels)
    evaluated, scored = (
        run_documented_command("runs/cells", *MATCHER_FLAGS),
        run_documented_command("runs/cells-scored"),
    )
    assert evaluated["dataset"]["name"] == "cells"
    assert evaluated["scores"] == scored["scores"]
    assert "00004" in (workspace / "runs/cells/scores.json").read_text()  # the last frame counts
    assert set(
        np.unique(fake_datasets.read_results(workspace / "runs/cells/masks")["dish/00004"])
    ) == {
        0,
        1,
        2,
    }


def test_weights_of_an_unregistered_network_say_what_to_do(workspace, monkeypatch, capsys):
    monkeypatch.delitem(NETWORKS._classes, "matcher")
    assert main(["convert", "runs/matcher", "copy.safetensors"]) == 1
    assert re.search(r"runs/matcher.*'matcher'.*--import FILE\.py", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("name", "message"),
    [("missing.py", "needs an existing file"), ("json.py", "another module is named 'json'")],
)
def test_a_file_that_cannot_be_imported_is_refused(name, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "json.py").touch()
    assert main(["convert", "in", "out", f"--import={tmp_path / name}"]) == 1
    assert message in capsys.readouterr().err


def test_help_answers_without_jax():
    code = """
import contextlib, sys
from vos_jax.cli import COMMANDS, main
for command in [[], *([name] for name in COMMANDS)]:
    with contextlib.suppress(SystemExit):
        main([*command, "--help"])
assert "jax" not in sys.modules
"""
    printed = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
    assert re.findall(r"usage: vos-jax (\S+)", printed) == ["[-h]", *COMMANDS]
