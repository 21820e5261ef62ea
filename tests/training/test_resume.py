"""Stopping, killing and resuming a run, and what may change in between."""

import contextlib
import json
import shutil
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.processes import wait_for_exit_codes
from tests.helpers.toy import STEPS, make_train_arguments
from tests.training.runs import (
    assert_same_run,
    call_after_each_step,
    capture_cli_error,
    delete_checkpoints_after,
    list_saved_steps,
    read_metric,
    start_function,
    train_and_count_compilations,
    use_unrolled_run,
)
from vos_jax import InputError, Weights, load_weights
from vos_jax.cli import main
from vos_jax.training.run_spec import resolve_run_spec
from vos_jax.training.signals import catch_stop_signals
from vos_jax.training.workdir import Workdir
from vos_jax.weights.checkpoint_reader import read_checkpoint_variables

pytestmark = pytest.mark.usefixtures("toy_network")

# `Toy` with keep_checkpoints=1, written in format version 1 and killed after step 5.
VERSION_1_WORKDIR = Path(__file__).with_name("version_1_workdir.zip")


def test_run_resumes_to_identical_weights_without_its_initial_weights(reference_workdir, tmp_path):
    shutil.copy(reference_workdir / "weights.safetensors", path := tmp_path / "initial.safetensors")
    settings = {"start_from": path, "validation.dataset": ""}
    train_and_count_compilations(tmp_path, settings)
    digest = load_weights(tmp_path).digest()
    assert digest != load_weights(path).digest()
    delete_checkpoints_after(tmp_path, 2)
    path.unlink()
    assert len(train_and_count_compilations(tmp_path, settings)) == STEPS - 2
    assert load_weights(tmp_path).digest() == digest
    assert main(make_train_arguments(tmp_path, settings | {"start_from": None})) == 0


def train_until_killed_during_save():
    def kill_on_metadata_write(event, arguments):
        file = str(arguments[0]) if event == "open" else ""
        if "/4.orbax-checkpoint-tmp" in file and file.endswith("/_METADATA"):
            signal.raise_signal(signal.SIGKILL)

    sys.addaudithook(kill_on_metadata_write)
    main()


@use_unrolled_run
def test_killed_run_resumes_to_identical_weights(reference_workdir, tmp_path, capsys):
    process = start_function(train_until_killed_during_save, make_train_arguments(tmp_path))
    assert wait_for_exit_codes(process) == [-signal.SIGKILL]
    assert list_saved_steps(tmp_path) == [2, 3] and list(tmp_path.glob("checkpoints/4.*"))
    assert load_weights(tmp_path).digest() != load_weights(reference_workdir).digest()

    def abort_after_step_5(step):
        if step == 5:
            raise SystemExit  # not an `Exception`, so the run ends at once and saves nothing

    with pytest.MonkeyPatch.context() as patch, pytest.raises(SystemExit):
        call_after_each_step(patch, abort_after_step_5)
        main(make_train_arguments(tmp_path))
    assert list_saved_steps(tmp_path) == [2, 3, 4] and not list(tmp_path.glob("checkpoints/4.*"))
    assert load_weights(tmp_path).digest() != load_weights(reference_workdir).digest()
    with (tmp_path / "metrics.jsonl").open("ab") as metrics_file:  # as after a power failure
        metrics_file.write(b'\0\0\0 0.5}\n{"step": 1}')
    assert main(make_train_arguments(tmp_path, {"workers": 1})) == 0
    assert "workers was 0 and is now 1\nresumed at step 4" in capsys.readouterr().out
    assert_same_run(tmp_path, reference_workdir)


def test_first_sigint_requests_a_stop_and_second_interrupts(capfd):
    previous_handler = signal.getsignal(signal.SIGINT)
    with catch_stop_signals() as stop_request:
        assert not stop_request.is_set()
        signal.raise_signal(signal.SIGINT)
        assert stop_request.is_set() and "Ctrl-C again" in capfd.readouterr().err
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is previous_handler


@pytest.mark.parametrize("reference_workdir", ["toy"], indirect=True)
def test_version_1_work_directory_opens_and_resumes(reference_workdir, tmp_path, capsys):
    shutil.unpack_archive(VERSION_1_WORKDIR, tmp_path)
    weights = load_weights(tmp_path)
    variables = read_checkpoint_variables(tmp_path / "checkpoints/4")
    assert Weights(weights.model, variables).digest() == weights.digest()
    metadata_path = tmp_path / "checkpoints/3/metrics/metrics"
    metadata = metadata_path.read_bytes()

    assert main(make_train_arguments(tmp_path)) == 0
    assert "resumed at step 4" in capsys.readouterr().out
    for name in ("loss", "validation/J&F"):
        expected = read_metric(reference_workdir, name)
        np.testing.assert_allclose(read_metric(tmp_path, name), expected, rtol=1e-2)
    scores = json.loads((tmp_path / "scores.json").read_text())["scores"]
    assert scores.keys() == {"3", "6"} and scores["3"] == json.loads(metadata)["score"]
    assert metadata_path.read_bytes() == metadata
    assert json.loads((tmp_path / "config.json").read_text())["version"] == 3


@pytest.mark.parametrize("reference_workdir", ["toy"], indirect=True)
def test_raising_clips_continues_a_finished_run(reference_workdir, tmp_path, capsys):
    """It resumes from the record, and reports to a callback."""
    settings = {"optimizer.schedule": "constant", "validation.dataset": ""}
    settings |= {"start_from": reference_workdir}
    assert main(make_train_arguments(tmp_path, settings | {"clips": 8})) == 0
    arguments = ["train", f"--config={tmp_path}/config.json", f"--workdir={tmp_path}"]
    assert main([*arguments, "--config.clips=12", "--config.callback=builtins:print"]) == 0
    output = capsys.readouterr().out
    assert "clips was 8 and is now 12\nresumed at step 2" in output
    assert str(json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[-1])) in output
    assert [step for step, _ in read_metric(tmp_path, "loss")] == [1, 2, 3]


def test_damaged_version_1_score_is_detected(tmp_path, capsys):
    shutil.unpack_archive(VERSION_1_WORKDIR, tmp_path)
    metadata = (path := tmp_path / "checkpoints/4/metrics/metrics").read_text()
    for damaged in (metadata.replace('"score"', '"scorf"'), metadata.replace("-1.0", "91.0")):
        path.write_text(damaged)
        line = capture_cli_error(capsys, make_train_arguments(tmp_path))
        assert "/4 has a damaged metrics/metrics" in line


def test_settings_added_after_a_run_started_do_not_block_its_resume(
    reference_workdir, tmp_path, capsys
):
    shutil.copytree(reference_workdir, tmp_path, dirs_exist_ok=True)
    record = json.loads((tmp_path / "config.json").read_text())
    for name in ("optimizer.weight_decay", "sources.discs.augment.hue", "network.dtype"):
        del record["settings"][name]
    del record["initial_model"]["network.dtype"]
    (tmp_path / "config.json").write_text(json.dumps(record))
    line = capture_cli_error(capsys, make_train_arguments(tmp_path, {"optimizer.weight_decay": 0}))
    assert "optimizer.weight_decay was 0.01 and is now 0.0" in line
    assert main(make_train_arguments(tmp_path)) == 0


@pytest.mark.parametrize(
    ("first_settings", "second_settings", "has_scores", "is_refused"),
    [
        ({}, {"network.thin": False, "network.remat": True}, True, False),
        ({}, {"network.compete": False}, True, True),
        ({"network.compete": False}, {}, True, True),
        ({"validation.dataset": "shapes"}, {}, True, False),
        ({"validation.dataset": "shapes"}, {"validation.dataset": "davis17"}, True, True),
        ({}, {"validation.dataset": "shapes"}, False, False),
        ({"validation.hold_out": 4}, {}, False, True),
        ({"clip.unroll": True}, {"clip.unroll": True, "network.thin": False}, False, True),
        ({}, {"losses.dice": 1}, False, True),
        ({}, {"clips": 70_000, "callback": "builtins:print"}, False, False),
        ({}, {"clips": 50_000}, False, True),
        (
            {"optimizer.schedule": "cosine"},
            {"optimizer.schedule": "cosine", "clips": 1e5},
            False,
            True,
        ),
    ],
)
def test_only_settings_that_do_not_affect_training_may_change(
    tmp_path, first_settings, second_settings, has_scores, is_refused
):
    settings = {"start_from": "sam2", "sources.discs.dataset": "shapes"}
    record = resolve_run_spec(settings | first_settings).make_record({"discs": 9})
    (tmp_path / "config.json").write_text(json.dumps(record))
    (tmp_path / "checkpoints/1").mkdir(parents=True)
    (tmp_path / "checkpoints/1/commit_success.txt").touch()
    spec = resolve_run_spec(settings | second_settings, str(tmp_path))
    with pytest.raises(InputError, match="Restore") if is_refused else contextlib.nullcontext():
        changes = spec.check_resumable(spec.make_record({"discs": 9}), has_scores)
        assert len(changes) == len(first_settings | second_settings)
    with pytest.raises(InputError, match="annotated_frames was 9 and is now 8"):
        spec.check_resumable(spec.make_record({"discs": 8}), has_scores)


def test_refused_resume_changes_nothing(reference_workdir, tmp_path, capsys):
    def capture_error(settings=None):
        return capture_cli_error(capsys, make_train_arguments(tmp_path, settings))

    shutil.copytree(reference_workdir, tmp_path, dirs_exist_ok=True)
    assert main(make_train_arguments(tmp_path)) == 0
    assert "finished at step 6" in capsys.readouterr().out
    with contextlib.closing(Workdir(str(tmp_path))):
        assert "another run is still" in capture_error()
    line = capture_error({"sources.discs.max_gap": 2, "seed": 1})
    assert "seed was 0 and is now 1; sources.discs.max_gap was None and is now 2" in line
    (tmp_path / "checkpoints/6/default/_METADATA").write_text('{"tree')
    assert f"cannot read the checkpoint {tmp_path}/checkpoints/6" in capture_error()
    shutil.rmtree(tmp_path / "checkpoints")
    assert "holds weights.safetensors but no checkpoint" in capture_error()
    assert_same_run(tmp_path, reference_workdir)
