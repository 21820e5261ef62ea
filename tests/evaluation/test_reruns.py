"""`evaluate` with an `--output` that is not empty."""

import json
import shutil
import signal

import jax
import pytest

from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.storage.ownership import lock_output_directory
from tests.evaluation.commands import (
    VIDEOS,
    assert_same_run,
    make_command,
    make_weights,
    read_files,
    read_json,
)
from tests.helpers import fake_datasets
from tests.helpers.crashes import record_snapshots
from tests.helpers.fake_datasets import read_results, write_davis, write_masks
from tests.helpers.processes import start_process, wait_for_exit_codes
from vos_jax import Weights, save_weights
from vos_jax.cli import main

KILL_IN_SECOND_SEQUENCE_SCRIPT = """
import os, signal, sys
from vos_jax.cli import main

def kill_process(event, arguments):
    if event == "os.rename" and str(arguments[1]).endswith("b/00003.png"):
        os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_process)
main()
"""


def test_a_killed_run_resumes(workspace, tmp_path, capsys):
    killed = start_process("-c", KILL_IN_SECOND_SEQUENCE_SCRIPT, *make_command(workspace, tmp_path))
    assert wait_for_exit_codes(killed) == [-signal.SIGKILL]
    assert len(read_results(tmp_path / "masks")) == 7 + 3
    finished = (tmp_path / "tracking/a.json").read_text()
    assert main(make_command(workspace, tmp_path)) == 0
    assert "resumed: 1 of 4" in capsys.readouterr().out
    assert (tmp_path / "tracking/a.json").read_text() == finished
    assert not list(tmp_path.rglob("*.partial"))
    assert_same_run(tmp_path, workspace / "reference")


def test_only_sequences_whose_files_changed_are_tracked_again(workspace, tmp_path, capsys):
    root = shutil.copytree(workspace / "davis", tmp_path / "davis")
    assert main(make_command(workspace, tmp_path / "run", root=root)) == 0
    (tmp_path / "run/masks/a/00002.png").unlink()
    shutil.copy(root / "JPEGImages/480p/a/00001.jpg", root / "JPEGImages/480p/b")
    write_masks(root / "Annotations/480p/c", VIDEOS["c"][::-1], only=[0])
    for output in ("run", "fresh"):
        assert main(make_command(workspace, tmp_path / output, root=root)) == 0
    assert "resumed: 1 of 4" in capsys.readouterr().out
    assert_same_run(tmp_path / "run", tmp_path / "fresh")
    (root / "JPEGImages/480p/b/00003.jpg").write_text("?")
    expected = read_files(tmp_path / "run")
    assert main(make_command(workspace, tmp_path / "run", root=root)) == 1
    assert expected.items() <= read_files(tmp_path / "run").items()


@pytest.mark.parametrize(
    ("change", "difference"),
    [
        ("--config.bank.budget=200", "config.bank.budget is 120, not 200"),
        ("--config.flip=true", "config.flip is False, not True"),
        ("--sequences=a", "sequences"),
        ("--weights={}/other.safetensors", "weights_sha256"),
    ],
)
def test_another_run_is_refused(workspace, tmp_path, capsys, change, difference):
    other = jax.tree.map(lambda tensor: 2 * tensor, make_weights().variables)
    save_weights(Weights(make_weights().model, other), tmp_path / "other.safetensors")
    run = shutil.copytree(workspace / "reference", tmp_path / "run")
    assert main(make_command(workspace, run, change.format(tmp_path))) == 1
    assert f"holds another run: its {difference}" in capsys.readouterr().err
    assert_same_run(run, workspace / "reference")


def test_masks_of_an_unknown_run_are_preserved(workspace, tmp_path, capsys):
    write_file_atomically(tmp_path / "masks/a/00000.png", b"mine")
    assert main(make_command(workspace, tmp_path)) == 1
    assert "masks is from no known run" in capsys.readouterr().err
    assert (tmp_path / "masks/a/00000.png").read_bytes() == b"mine"


@pytest.fixture
def finished_run(workspace, tmp_path):
    return shutil.copytree(workspace / "reference", tmp_path / "run")


def test_finished_run_is_not_tracked_again(workspace, finished_run, capsys):
    assert main(make_command(workspace, finished_run)) == 0
    assert "Already done" in capsys.readouterr().out
    assert read_files(finished_run) == read_files(workspace / "reference")


def test_overwrite_tracks_a_finished_run_again(workspace, finished_run):
    write_masks(finished_run / "masks/a", 0 * VIDEOS["a"])
    assert main(make_command(workspace, finished_run, "--overwrite")) == 0
    assert_same_run(finished_run, workspace / "reference")


@pytest.mark.parametrize("has_source_hash", [True, False])
def test_run_of_an_earlier_release_is_scored_but_not_resumed(
    workspace, finished_run, capsys, has_source_hash
):
    record = read_json(finished_run / "run.json")
    del record["config"]["boxes"], record["code_sha256"]
    record |= {"code_sha256": "0" * 64} if has_source_hash else {}
    (finished_run / "run.json").write_text(json.dumps(record))
    assert main(make_command(workspace, finished_run)) == 1
    assert "edited or upgraded" in capsys.readouterr().err
    data_flags = ["--dataset=davis17", f"--root={workspace}/davis", "--split=val"]
    paths = [f"--results={finished_run}/masks", f"--output={finished_run}"]
    assert main(["score", *data_flags, *paths]) == 0
    assert read_json(finished_run / "run.json") == record


def test_run_that_wrote_only_its_record_does_not_block_another(workspace, tmp_path):
    root = shutil.copytree(workspace / "davis", tmp_path / "davis")
    (root / "JPEGImages/480p/a/00000.jpg").write_text("?")
    assert main(make_command(workspace, tmp_path / "run", root=root)) == 1
    assert list(read_files(tmp_path / "run")) == ["run.json"]
    assert main(make_command(workspace, tmp_path / "run")) == 0
    assert_same_run(tmp_path / "run", workspace / "reference")


def test_overwrite_keeps_the_old_run_until_the_new_one_is_complete(
    workspace, finished_run, tmp_path, capsys
):
    root = write_davis(tmp_path / "davis", {"a": VIDEOS["b"], "e": VIDEOS["c"]}, "train")
    frame = root / "JPEGImages/480p/e/00002.jpg"
    content = frame.read_bytes()
    frame.write_text("?")
    command = make_command(workspace, finished_run, "--overwrite", root=root, split="train")
    assert main(command) == 1
    assert read_files(workspace / "reference").items() <= read_files(finished_run).items()

    frame.write_bytes(content)
    assert main(command) == 0
    assert "resumed: 1 of 2" in capsys.readouterr().out
    assert main(make_command(workspace, tmp_path / "fresh", root=root, split="train")) == 0
    assert_same_run(finished_run, tmp_path / "fresh")
    assert read_files(finished_run).keys() == read_files(tmp_path / "fresh").keys()


def test_kill_during_the_swap_leaves_no_stale_file_after_a_rerun(workspace, tmp_path):
    run = tmp_path / "run"
    assert main(make_command(workspace, run, "--sequences=c", "--sequences=d")) == 0
    data = {"root": write_davis(tmp_path / "davis", {"d": VIDEOS["d"][:3]}, "train")}
    with record_snapshots(run, ".staging") as snapshots:
        assert main(make_command(workspace, run, "--overwrite", **data, split="train")) == 0
    assert not [*run.glob("*-val.csv"), *run.glob("*/c*"), *run.glob("masks/d/00003.png")]
    for snapshot in snapshots:
        flags = ["--overwrite"] * (read_json(snapshot / "run.json")["dataset"]["split"] == "val")
        assert main(make_command(workspace, snapshot, *flags, **data, split="train")) == 0
        assert read_files(snapshot).keys() == read_files(run).keys()
        assert read_json(snapshot / "run.json").keys() == read_json(run / "run.json").keys()
        assert_same_run(snapshot, run)


def test_overwrite_keeps_files_that_evaluate_did_not_write(workspace, finished_run):
    names = ["masks/d/notes.txt", "masks/d/00001_edited.png", "masks/a/00001.png.bak"]
    for name in names:
        (finished_run / name).write_text(name)
    flags = ["--overwrite", "--sequences=c", "--sequences=d"]
    assert main(make_command(workspace, finished_run, *flags)) == 0
    assert [(finished_run / name).read_text() for name in names] == names
    assert read_json(finished_run / "run.json")["sequences"] == ["c", "d"]
    assert not list(finished_run.glob("masks/[ab]/*.png"))


def test_abandoned_replacement_does_not_mix_with_the_old_run(workspace, finished_run, tmp_path):
    root = write_davis(tmp_path / "davis", {"a": VIDEOS["a"][::-1], "e": VIDEOS["c"]})
    (root / "JPEGImages/480p/e/00002.jpg").write_text("?")
    assert main(make_command(workspace, finished_run, "--overwrite", root=root)) == 1
    assert main(make_command(workspace, finished_run)) == 0
    assert read_files(finished_run) == read_files(workspace / "reference")


@pytest.mark.parametrize("content", ["", '{"version": 1}', '{"version": 99}'])
def test_unreadable_record_needs_overwrite(workspace, tmp_path, capsys, content):
    (tmp_path / "run.json").write_text(content)
    assert main(make_command(workspace, tmp_path, "--sequences=d")) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert main(make_command(workspace, tmp_path, "--sequences=d", "--overwrite")) == 0


def test_overwrite_does_not_replace_the_ground_truth(workspace, tmp_path, capsys):
    root = fake_datasets.write_videos(tmp_path, {"d": VIDEOS["d"]})
    (root / "Annotations").rename(root / "masks")
    (root / "Annotations").symlink_to("masks")
    data = {"dataset": "folders", "root": root, "split": "all"}
    assert main(make_command(workspace, root, "--overwrite", **data)) == 1
    assert "holds the input file" in capsys.readouterr().err


def test_directory_in_use_is_refused(workspace, tmp_path, capsys):
    with lock_output_directory(tmp_path):
        assert main(make_command(workspace, tmp_path)) == 1
    assert "another run is still writing" in capsys.readouterr().err
