import types

import numpy as np

from data_pipelines.prompts import Prompt
from tests.evaluation.commands import VIDEOS, make_command, read_json
from tests.helpers.fake_datasets import read_results
from vos_jax.cli import main
from vos_jax.evaluation.clicks import find_next_click, simulate_clicks


def draw_squares(*squares):
    """Returns bool [48, 64] with a square for each (center x, center y, half side)."""
    mask = np.zeros((48, 64), bool)
    for x, y, half_side in squares:
        mask[y - half_side : y + half_side + 1, x - half_side : x + half_side + 1] = True
    return mask


def test_each_click_is_at_the_center_of_the_largest_remaining_error():
    objects, distractor = [(10, 10, 8), (50, 10, 3)], (30, 30, 5)

    def predict_mask(prompt):
        squares = [square for square in objects if square[:2] in prompt.points]
        return draw_squares(*squares, *([] if prompt.exclude else [distractor]))

    prompts = [simulate_clicks(draw_squares(*objects), n, predict_mask) for n in (1, 2, 3, 5)]
    assert prompts == [
        Prompt(points=[(10, 10)]),
        Prompt(points=[(10, 10)], exclude=[(30, 30)]),
        *2 * [Prompt(points=[(10, 10), (50, 10)], exclude=[(30, 30)])],
    ]


def test_the_frames_border_bounds_an_error():
    assert find_next_click(np.ones((5, 5), bool), np.zeros((5, 5), bool)) == (2, 2)


def test_evaluate_starts_from_the_clicks_alone(workspace, tmp_path, monkeypatch, capsys):
    def predict_labels(frame, prompts):
        labels = np.zeros(frame.shape[:2], np.uint8)
        for object_id, prompt in prompts.items():
            labels[draw_squares(*((int(x), int(y), 1) for x, y in prompt.points))] = object_id
        return labels

    prompter = types.SimpleNamespace(predict_labels=predict_labels)
    monkeypatch.setattr("vos_jax.evaluation.boxes.load_prompter", lambda *_: prompter)
    command = make_command(workspace, tmp_path, "--sequences=d")
    assert main([*command, "--clicks=2"]) == 0
    labels = read_results(tmp_path / "masks")["d/00000"]
    assert np.bincount(labels.ravel())[1:].tolist() == [2 * 9, 0, 2 * 9]
    np.testing.assert_array_equal(labels[labels > 0], VIDEOS["d"][0][labels > 0])
    assert read_json(tmp_path / "run.json")["config"]["clicks"] == 2
    assert main(command) == 1
    assert "config.clicks is 2" in capsys.readouterr().err
