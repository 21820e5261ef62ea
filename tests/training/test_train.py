"""`train` on one device: its outputs, its validation, and invalid input.

Most runs train `Toy`, which compiles quickly. `-m slow` repeats them with `paper`.
"""

import contextlib
import io
import json
import shutil
import sys
import types

import numpy as np
import pytest

from data_pipelines.datasets.shapes import make_shapes_dataset
from data_pipelines.sampling.batches import Mixture
from data_pipelines.sampling.dataset_config import TrainingDatasetConfig
from tests.helpers.toy import STEPS, make_train_arguments
from tests.sampling.test_clips import write_images
from tests.training.runs import (
    assert_same_gradients,
    capture_cli_error,
    delete_checkpoints_after,
    list_saved_steps,
    read_metric,
)
from vos_jax import InputError, Weights, load_weights
from vos_jax.cli import main
from vos_jax.evaluation.tracking import validate_weights
from vos_jax.training import monitor, parallel
from vos_jax.training.config import TrainConfig
from vos_jax.training.monitor import Monitor
from vos_jax.training.validation import Validator, split_mixture
from vos_jax.training.workdir import Workdir
from vos_jax.weights.checkpoint_reader import read_checkpoint_variables

pytestmark = pytest.mark.usefixtures("toy_network")


def test_run_writes_weights_metrics_images_and_a_trace(reference_workdir):
    assert load_weights(reference_workdir).model.network.width == 4
    assert [step for step, _ in read_metric(reference_workdir, "loss")] == [1, 2, 3, 4, 5, 6]
    assert [step for step, _ in read_metric(reference_workdir, "validation/J&F")] == [0, 3, 6]
    (events,) = (reference_workdir / "tensorboard").glob("events.*")
    assert b"cross_entropy" in events.read_bytes() and b"\x89PNG" in events.read_bytes()
    assert list((reference_workdir / "tensorboard").glob("plugins/profile/*/*.xplane.pb"))


def test_step_compiles_once_for_each_object_count(reference_workdir):
    counts = json.loads((reference_workdir / "compilations.json").read_text())
    assert 0 < counts[0] < counts[1] == counts[-1]  # the first two batches have different counts


def test_accumulation_gives_the_same_gradients(reference_workdir, tmp_path):
    settings = {"clips": 4, "validation.dataset": "", "accumulate": 2}
    assert main(make_train_arguments(tmp_path, settings)) == 0
    assert_same_gradients(tmp_path, reference_workdir)


@pytest.mark.parametrize("reference_workdir", ["toy"], indirect=True)
def test_validation_equals_evaluation_and_can_be_stopped(reference_workdir):
    weights, dataset = load_weights(reference_workdir), make_shapes_dataset("val")
    assert {sequence.mask(0).ids.max() for sequence in dataset} == {1, 2}
    scores = Validator.from_dataset(dataset).compute_scores(weights, lambda: False)
    expected = validate_weights(weights, dataset)
    assert scores["J"] > 0 and read_metric(reference_workdir, "validation/J")[0][1] > 0
    assert scores == pytest.approx({name: 100 * expected[f"{name}-Mean"] for name in scores})
    assert Validator.from_dataset(dataset).compute_scores(weights, lambda: True) is None


def test_best_weights_survive_a_crash_during_validation(reference_workdir, tmp_path, monkeypatch):
    scores = [90.0, 50.0]  # before the first step, and at step 3
    monkeypatch.setattr(Validator, "compute_scores", lambda *_: {"J&F": scores.pop(0)})
    arguments = make_train_arguments(tmp_path, {"keep_checkpoints": 1})
    with pytest.raises(IndexError):
        main(arguments)
    assert list_saved_steps(tmp_path) == [3, 6]
    scores.append(30.0)
    assert main(arguments) == 0
    assert read_metric(tmp_path, "validation/J&F") == [(0, 90), (3, 50), (6, 30)]
    assert list_saved_steps(tmp_path) == [3, 6]
    best = load_weights(tmp_path / "best.safetensors")
    expected = Weights(best.model, read_checkpoint_variables(reference_workdir / "checkpoints/3"))
    assert best.digest() == expected.digest() != load_weights(tmp_path).digest()


def test_best_export_keeps_the_initial_weights_until_a_checkpoint_exceeds_the_margin(
    reference_workdir, tmp_path, monkeypatch, capsys
):
    scores = iter([None, {"J&F": 50.0}, {"J&F": 50.5}, None, {"J&F": 60.0}])  # None: stopped
    monkeypatch.setattr(Validator, "compute_scores", lambda *_: next(scores))
    settings = {"export": "best", "keep_checkpoints": 1, "start_from": reference_workdir}
    arguments = make_train_arguments(tmp_path, settings | {"export_margin": 1})
    assert main(arguments) == 143 and list_saved_steps(tmp_path) == []
    assert main(arguments) == 143 and list_saved_steps(tmp_path) == [0, 6]
    assert load_weights(tmp_path).digest() == load_weights(reference_workdir).digest()
    assert main(arguments) == 0 and "weights of step 6" in capsys.readouterr().out
    assert load_weights(tmp_path).digest() == load_weights(tmp_path / "checkpoints/6").digest()


def test_held_out_frames_are_scored_and_never_sampled():
    source = TrainingDatasetConfig("shapes", sequences=("all-0", "all-1"))
    mixture, validator = split_mixture(Mixture.open({"discs": source}), interval=3)
    assert [list(task.scored) for task in validator._tasks] == [[2, 5]] * 2
    assert [sequence.annotated for sequence in mixture.datasets["discs"]] == [(0, 1, 3, 4)] * 2
    for _ in range(2):
        mixture, validator = split_mixture(mixture, interval=2)
    assert mixture.datasets["discs"][0].annotated == (0,)
    assert split_mixture(mixture, interval=2) == (mixture, None)


@pytest.mark.parametrize("reference_workdir", ["toy"], indirect=True)
def test_stopped_validation_is_repeated_before_training_continues(
    reference_workdir, tmp_path, monkeypatch
):
    scores = iter([{"J&F": 9.0}, None, {"J&F": 50.0}, None, {"J&F": 30.0}])  # None: stopped
    monkeypatch.setattr(Validator, "compute_scores", lambda *_: next(scores))
    for status, steps in ((143, [3]), (143, [3, 6]), (0, [3, 6])):
        assert main(make_train_arguments(tmp_path, {"keep_checkpoints": 1})) == status
        assert list_saved_steps(tmp_path) == steps
    assert read_metric(tmp_path, "validation/J&F") == [(0, 9), (3, 50), (6, 30)]


@pytest.mark.parametrize("is_terminal", [False, True])
def test_monitor_reports_throughput_and_input_wait(tmp_path, monkeypatch, capsys, is_terminal):
    clock, stderr = [0.0], io.StringIO()
    stderr.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stderr)
    monkeypatch.setattr(monitor, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))
    config = TrainConfig(clips=400, batch=4, log_every=2)
    with (
        contextlib.closing(Workdir(str(tmp_path))) as workdir,
        contextlib.closing(Monitor(workdir, config, start_step=8, is_enabled=True)) as run_monitor,
    ):
        for step, loss in ((9, 1.0), (10, 3.0)):
            clock[0] += 100  # a validation, which is excluded
            run_monitor.restart_clock()
            clock[0] += 2
            run_monitor.record_step(step, {"loss": loss}, input_wait_seconds=0.5)
    row = {"step": 10, "clips": 40, "loss": 2, "clips_per_second": 2, "input_wait": 0.25}
    assert json.loads((tmp_path / "metrics.jsonl").read_text()) == row
    line = "step 10 of 100: loss 2.000, 2.00 clips/s, 03:00 left\n"
    assert capsys.readouterr().out == ("" if is_terminal else line)
    assert ("40/400" in stderr.getvalue()) == is_terminal


def test_non_finite_loss_names_its_samples_and_keeps_the_checkpoint(
    reference_workdir, tmp_path, monkeypatch, capsys
):
    shutil.copytree(reference_workdir, tmp_path, dirs_exist_ok=True)
    delete_checkpoints_after(tmp_path, 3)
    replicate = parallel.replicate_to_devices

    def insert_nan(state):
        nan_bias = {"params.key.bias": state.trained["params.key.bias"] * np.nan}
        return replicate(state.replace(trained=state.trained | nan_bias))

    monkeypatch.setattr(parallel, "replicate_to_devices", insert_nan)
    line = capture_cli_error(capsys, make_train_arguments(tmp_path))
    assert "non-finite loss (nan) at step 4" in line and "step 3 is kept" in line
    assert line.count("discs/train-") == 4
    assert list_saved_steps(tmp_path) == [1, 2, 3]
    assert all(np.isfinite(x).all() for x in load_weights(tmp_path).tensors().values())


@pytest.mark.parametrize("reference_workdir", ["unrolled"], indirect=True)
def test_export_has_the_moving_average_and_the_batch_statistics(reference_workdir):
    steps = [load_weights(reference_workdir / f"checkpoints/{n}").tensors() for n in range(1, 7)]
    exported, name = load_weights(reference_workdir).tensors(), "params/decoder/bias"  # starts at 0
    expected = sum(0.5 ** (STEPS - index) * tensors[name] for index, tensors in enumerate(steps))
    np.testing.assert_allclose(exported[name], expected, atol=1e-8)
    # The features have a variance far below its initial value, 1, and the momentum is one half.
    variances = [tensors["batch_stats/norm/var"] for tensors in (steps[0], exported)]
    assert (variances[0] > 0.5).all() and (variances[1] < 0.25).all()


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", '{"version": 9, "settings": {}}', "version is 9, and this release reads"),
        ("config.json", '{"model_type": "another"}', "is not a training run's"),
        ("metrics.jsonl", "{}", "holds metrics.jsonl but no checkpoint"),
    ],
)
def test_directory_of_another_program_is_refused(tmp_path, file, content, message):
    (tmp_path / file).write_text(content)
    with (
        contextlib.closing(Workdir(str(tmp_path))) as workdir,
        pytest.raises(InputError, match=message),
    ):
        workdir.check_unused()


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("--workdir=", "--workdir must be a directory or gs://"),
        ("--workdir=file://run", "--workdir must be a directory or gs://"),
        ("--workdir=gs:/bucket/run", "--workdir must be a directory or gs://"),
        ("--weights=", "--weights must be a name or a path"),
        ("--coordinator=127.0.0.1:70000", "--coordinator must be HOST:PORT"),
        ("--local-device-ids=0", "need --coordinator"),
    ],
)
def test_invalid_argument_is_a_one_line_error(tmp_path, monkeypatch, capsys, argument, message):
    monkeypatch.chdir(tmp_path)
    assert message in capture_cli_error(capsys, [*make_train_arguments("run"), argument])
    assert not list(tmp_path.iterdir())


def test_unreadable_data_is_reported_before_the_first_step(reference_workdir, tmp_path, capsys):
    write_images(tmp_path / "data", 3)
    (tmp_path / "data/images/1.png").write_bytes(b"not an image")
    source = {"sources.extra.dataset": "images", "sources.extra.root": tmp_path / "data"}
    arguments = [*make_train_arguments(tmp_path / "run", source), f"--weights={reference_workdir}"]
    line = capture_cli_error(capsys, arguments)
    assert "extra has 1" in line and "images/1.png" in line
    assert not (tmp_path / "run/metrics.jsonl").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"optimizer.learning_rat": 1}, "did you mean 'optimizer.learning_rate'?"),
        ({"sources.disc.weight": 2}, "did you mean 'sources.discs.weight'?"),
        ({"sources.discs.augment.degree": 2}, "did you mean 'sources.discs.augment.degrees'?"),
        ({"network.widht": 2}, "did you mean 'network.width'?"),
        ({"netwrok.width": 2}, "did you mean 'network.width'?"),
        ({"accumulate": 3}, "batch must be a multiple of 3"),
        ({"clips": "many"}, "clips must be int"),
        ({"clip.size": 8}, "clip.size must be 16 or more"),
        ({"sources.discs.augment.scale": "2,1"}, "must be a positive range"),
        ({"sources.discs.weight": 0}, "nothing to train on"),
        ({"sources.discs.dataset": "folders"}, "--config.sources.discs.root=DIR"),
        ({"sources.discs.skip": "('nothing',)"}, "has no sequence 'nothing'"),
        ({"start_from": None}, "pass --weights"),
        ({"losses.dise": 1}, "did you mean 'dice'?"),
        ({"losses.dice": -1}, "losses.dice must be 0 or more"),
        ({"losses.dice": "high"}, "losses.dice must be float"),
        ({"clip.truncate_every": 2}, "must be None without clip.unroll"),
        ({"export_margin": -1}, "export_margin must be 0 or more"),
        ({"callback": "missing_module:log"}, "cannot import callback=missing_module:log"),
        ({"optimizer.schedule_options.power": 2}, "takes no schedule_options"),
    ],
)
def test_invalid_setting_is_a_one_line_error(tmp_path, capsys, settings, message):
    assert message in capture_cli_error(capsys, make_train_arguments(tmp_path / "run", settings))
    assert not (tmp_path / "run").exists()
