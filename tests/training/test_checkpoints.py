"""The retention of checkpoints, and the detection of damaged ones."""

import contextlib
import shutil

import numpy as np
import pytest
from etils import epath

from tests.training.runs import list_saved_steps
from vos_jax import InputError
from vos_jax.training.checkpoints import Checkpoints
from vos_jax.training.step import TrainState
from vos_jax.weights.checkpoint_reader import read_checkpoint_state, read_checkpoint_variables


def make_state(step, size=1):
    values = step + np.random.default_rng(0).random(size)
    return TrainState(np.array(step, np.int32), {"params.x": values}, {}, [np.zeros(1)])


def open_checkpoints(workdir, min_gain=0.0):
    return contextlib.closing(Checkpoints(epath.Path(workdir), keep_count=1, min_gain=min_gain))


def test_changed_bytes_in_a_checkpoint_are_detected(tmp_path):
    with open_checkpoints(tmp_path) as checkpoints:
        checkpoints.save_state(1, state := make_state(1, size=10_000))
        directory = checkpoints.get_directory(1)
    variables = read_checkpoint_variables(directory)
    np.testing.assert_array_equal(variables["params"]["x"], state.trained["params.x"])
    data_path = max(tmp_path.rglob("d/*"), key=lambda file: file.stat().st_size)
    with data_path.open("r+b") as file:
        file.seek(data_path.stat().st_size // 2)
        file.write(bytes(8))
    with pytest.raises(InputError, match=r"cannot read the checkpoint .*checksum"):
        read_checkpoint_state(directory, state)
    with pytest.raises(InputError, match=r"cannot read the checkpoint .*checksum"):
        read_checkpoint_variables(directory)
    (directory / "metrics/metrics").write_text('{"cr')
    with pytest.raises(InputError, match="/1 has a damaged metrics/metrics"):
        open_checkpoints(tmp_path)


def test_truncated_checkpoint_is_detected(tmp_path):
    # One array: after the first failed read, Orbax closes the event loop of those still pending.
    with open_checkpoints(tmp_path) as checkpoints:
        checkpoints.save_state(1, state := TrainState(np.array(1, np.int32), {}, {}, []))
    for file in tmp_path.rglob("d/*"):
        file.write_bytes(file.read_bytes()[:20])
    with pytest.raises(InputError, match="cannot read the checkpoint"):
        read_checkpoint_state(checkpoints.get_directory(1), state)


def test_changed_score_is_detected(tmp_path):
    with open_checkpoints(tmp_path) as checkpoints:
        checkpoints.save_state(1, make_state(1))
        checkpoints.set_score(1, 50.0)
    scores = (path := tmp_path / "scores.json").read_text()
    for damaged in (scores[:9], scores.replace("50.0", "10.0")):
        path.write_text(damaged)
        with pytest.raises(InputError, match=r"scores\.json is damaged"):
            open_checkpoints(tmp_path)


def test_best_checkpoint_is_retained_beside_the_latest(tmp_path):
    with open_checkpoints(tmp_path) as checkpoints:
        checkpoints.save_state(1, make_state(1))
        assert checkpoints.best_step is None
        for step, score, expected_steps in ((2, 30.0, [2]), (3, 50.0, [3]), (4, 40.0, [3, 4])):
            checkpoints.save_state(step, make_state(step))
            checkpoints.set_score(step, score)
            assert list_saved_steps(tmp_path) == expected_steps
        checkpoints.save_state(5, make_state(5))
    with open_checkpoints(tmp_path) as checkpoints:
        assert (list_saved_steps(tmp_path), checkpoints.steps) == ([3, 5], [3, 5])
        assert checkpoints.best_step == 3
        assert read_checkpoint_state(checkpoints.get_directory(3), make_state(0)).step == 3


@pytest.mark.parametrize(
    ("score", "min_gain", "expected_step"), [(49.5, 0, 0), (50, 0, 1), (50.5, 1, 0), (51, 1, 1)]
)
def test_initial_weights_are_best_below_the_minimum_gain(tmp_path, score, min_gain, expected_step):
    with open_checkpoints(tmp_path, min_gain) as checkpoints:
        for step, step_score in enumerate((50.0, score)):
            checkpoints.save_state(step, make_state(step))
            checkpoints.set_score(step, step_score)
        assert checkpoints.best_step == expected_step


def test_deleted_step_loses_its_score(tmp_path):
    with open_checkpoints(tmp_path) as checkpoints:
        checkpoints.save_state(1, make_state(1))
        checkpoints.set_score(1, 50.0)
    shutil.rmtree(tmp_path / "checkpoints/1")
    with open_checkpoints(tmp_path) as checkpoints:
        checkpoints.save_state(1, make_state(1))
    with open_checkpoints(tmp_path) as checkpoints:
        assert (checkpoints.steps, checkpoints.scores) == ([1], {})
