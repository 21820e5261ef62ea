"""`Prompt`, and the options `--box`, `--point` and `--exclude`."""

import json
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest

from data_pipelines.prompts import clip_prompts
from tests.helpers.fake_datasets import write_davis
from tests.helpers.media import save_video
from tests.helpers.tiny import make_tiny_weights
from tests.segmentation.helpers import (
    FRAMES,
    LEFT,
    fill_prompt,
    read_labels,
    read_tracks,
    track_frames,
    write_json,
)
from vos_jax import InputError, Prompt, Tracker
from vos_jax.cli import main
from vos_jax.segmentation.object_options import ObjectOption, parse_prompts
from vos_jax.tracking.prompter import Prompter


class FakePrompter(Prompter):
    """Fills each box and each point, so that a test knows the mask."""

    def __init__(self):
        self.frames, self.prompts = [], []

    def predict_labels(self, frame, prompts):
        self.frames.append(frame)
        self.prompts.append(prompts)
        ids = np.zeros(frame.shape[:2], np.uint8)
        for object_id, prompt in prompts.items():
            x0, y0, x1, y1 = map(int, prompt.box or (0, 0, 0, 0))
            ids[y0:y1, x0:x1] = object_id
            for x, y in prompt.points:
                ids[int(y), int(x)] = object_id
        return ids


@pytest.fixture
def run_prompts(run_segment, tracker_inputs):
    return lambda options, **paths: run_segment(*options.split(), mask=None, **paths)


def test_option_applies_to_previous_object_unless_it_has_id():
    text = "--point 5,6 --box 1,2,30,40 --box 3,4,9,9.5 --exclude 7,8 --point 9:1,1 --point 2,2"
    words = f"{text} --exclude 1:3,3".split()
    options = [(ObjectOption(*pair), 0) for pair in zip(words[::2], words[1::2], strict=True)]
    assert parse_prompts(options)[0] == {
        1: Prompt((1, 2, 30, 40), [(5, 6)], [(3, 3)]),
        2: Prompt((3, 4, 9, 9.5), exclude=[(7, 8)]),
        9: Prompt(points=np.array([(1, 1), (2, 2)])),
    }


def test_segment_tracks_prompts_both_ways(run_prompts, tracker_inputs, weights_path, capsys):
    assert run_prompts("--box 7:4,6,30,20 --mask-frame 00001 --backward") == 0
    assert "object 7: first frame 00001, from a prompt" in capsys.readouterr().out
    prompts = {7: Prompt((4, 6, 30, 20))}
    assert [inputs for _, inputs in tracker_inputs] == [prompts, None, None, prompts, *[None] * 4]
    expected = track_frames(weights_path, FRAMES[1:], {0: 7 * fill_prompt(prompts[7])})
    np.testing.assert_array_equal(read_labels()[1:], expected)


def test_prompts_file_combines_with_mask(run_segment, tracker_inputs, capsys):
    clicks = [{"frame": 2, "exclude": [5, 5]}, {"frame": "00002", "exclude": [[6, 6]]}]
    late_box = {"frame": "00002.png", "box": [40, 20, 70, 40], "points": [[41, 21]]}
    objects = [
        {"id": 7, "name": "=1+1", "prompts": clicks, "absent": [[1, 1]]},
        {"id": 2, "name": 'a, "b"', "prompts": [late_box], "remove": 4},
    ]
    write_json("p.json", {"objects": objects})
    assert run_segment("--prompts", "p.json") == 0
    assert "object 7 (=1+1): first frame 00000, area 624" in capsys.readouterr().out
    np.testing.assert_array_equal(tracker_inputs[0][1], LEFT)
    expected = {2: Prompt((40, 20, 64, 40), [(41, 21)]), 7: Prompt(exclude=[(5, 5), (6, 6)])}
    assert tracker_inputs[2][1] == expected
    labels = read_labels()
    assert not labels[1].any() and 2 in labels[2] and 2 not in labels[4:]
    assert {(row["id"], row["name"]) for row in read_tracks()} == {("7", "'=1+1"), ("2", 'a, "b"')}


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompts": [{"frame": 9, "points": [1, 1]}]}, "object 1: prompts[0]: there is no frame"),
        ({"prompts": [{"frame": 1, "points": [64, 1]}]}, "prompts[0]: the point 64,1 is outside"),
        ({"prompts": [{"frame": 1, "exclude": [1, 1]}]}, "object 1 needs a box, or a point"),
        ({"prompts": [{"frame": 1, "box": [1, 1, 9, 9]}] * 2}, "prompts[1]: a box or a restart"),
        ({"id": 7, "prompts": [{"frame": 0, "points": [5, 5]}]}, "a mask and a prompt, on frame"),
        ({"id": 7, "absent": [[0, 2]]}, "p.json: object 7: absent[0]: the mask or prompt of"),
        ({"id": 7, "remove": 6}, "p.json: object 7: remove: there is no frame '6'"),
        ({"name": "dog"}, "p.json: object 1 has no prompt and no mask"),
    ],
)
def test_prompts_file_is_checked_before_any_work(assert_cli_error, record, message):
    write_json("p.json", {"objects": [{"id": 1} | record]})
    assert_cli_error(message, "--prompts", "p.json")


@pytest.mark.parametrize(
    ("options", "second_prompts"),
    [
        ("--point 3,3 --mask-frame 1 --point 2:40,9 --mask-frame 4", {2: Prompt(points=[(40, 9)])}),
        ("--point 3,3 --mask-frame 1 --point 1:40,9 --mask-frame 4", {1: Prompt(points=[(40, 9)])}),
        ("--mask-frame 1 --point 3,3 --mask-frame 4 --box 9,9,20,20", {2: Prompt((9, 9, 20, 20))}),
    ],
)
def test_each_mask_frame_has_its_prompts(run_prompts, tracker_inputs, options, second_prompts):
    assert run_prompts(f"{options} --no-overlay") == 0
    prompts = {index: inputs for index, (_, inputs) in enumerate(tracker_inputs) if inputs}
    assert prompts == {1: {1: Prompt(points=[(3, 3)])}, 4: second_prompts}
    assert read_labels()[1, 3, 3] == 1 and min(second_prompts) in read_labels()[4]


def test_box_option_is_clipped_to_frame(run_prompts, tracker_inputs):
    assert run_prompts("--box -1.1,4,20,48.7 --no-overlay") == 0
    assert tracker_inputs[0][1] == {1: Prompt((0, 4, 20, 48))}


@pytest.mark.parametrize(
    ("box", "expected_box"),
    [
        ((-1.1, -0.2, 65, 49), (0, 0, 64, 48)),
        ((-10, -10, 20, 20), (0, 0, 20, 20)),
        ((3.5, 4, 64, 48), (3.5, 4, 64, 48)),
    ],
)
def test_clip_prompts_clips_only_outside_edges(box, expected_box):
    clipped = clip_prompts({3: Prompt(box, [(5, 5)], [(30, 30)])}, (48, 64))
    assert clipped == {3: Prompt(expected_box, [(5, 5)], [(30, 30)])}


def test_prompt_accepts_none_single_points_and_arrays():
    box = (1, 2, 30, 40)
    assert Prompt(box, points=None, exclude=None) == Prompt(np.array([box]), np.zeros((0, 2)))
    assert Prompt(jnp.array(box), (5, 6), np.array([7, 8])) == Prompt(box, [(5, 6)], [(7, 8)])


def test_prompt_keeps_exclusions_alone_and_restart():
    prompts = {1: Prompt(exclude=(7, 8)), 2: Prompt((1, 2, 30, 40), restart=True)}
    assert clip_prompts(prompts, (48, 64)) == prompts
    assert prompts[2] != Prompt((1, 2, 30, 40))


@pytest.mark.parametrize(
    "arguments",
    [
        *({}, {"points": 5}, {"points": "5,6"}, {"points": [(1, 2, 3)]}, {"box": {"x": 1}}),
        *({"exclude": (5, 6), "restart": True}, {"points": (5, 6), "restart": "no"}),
    ],
)
def test_invalid_prompt_raises_input_error(arguments):
    with pytest.raises(InputError):
        Prompt(**arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("", "either with --mask, or with --box"),
        ("--mask mask.png --point 3,3", "either with --mask, or with --box"),
        ("--box 40,4,130,20", "the box 40,4,130,20 is mostly outside the frame, which is 64x48"),
        ("--box -30,4,-2,20", "is mostly outside"),
        ("--point 3,48", "the point 3,48 is outside the frame"),
        ("--point 3,3 --exclude 64,3", "the point 64,3 is outside the frame"),
        ("--box 30,20,10,10", "not its width and height"),
        ("--box 0.1,0.1,0.6,0.9", "must be in pixels"),
        ("--box -0.01,-0.01,1.02,1.01", "must be in pixels"),
        ("--box 1,2,3", "must be the numbers x0,y0,x1,y1, not 1,2,3"),
        ("--point 3,nan", "must be the numbers x,y"),
        ("--point left,3", "must be the numbers x,y"),
        ("--point 0:3,3", "an id is an integer"),
        ("--exclude 3,3", "needs a box, or a point"),
        ("--point 3,3 --exclude 3,3", "both included and excluded"),
        ("--box 2:1,1,9,9 --box 2:2,2,9,9", "object 2 already has a box"),
        ("--box 1,1,9,9 --box 20,20,40,40 --point 3,3", "object 2: the point 3,3 is outside"),
        ("--point 3,3 --mask-frame 9", "there is no frame '9'"),
        (
            "--point 3,3 --mask-frame 0 --point 9,9 --mask-frame 2",
            "1:9,9 corrects object 1, and 2:",
        ),
    ],
)
def test_invalid_prompt_options_write_nothing(run_prompts, capsys, options, message):
    assert run_prompts(options) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not Path("out").exists()


def test_coordinates_refer_to_upright_frame(run_prompts, capsys):
    save_video("phone.mp4", FRAMES, turn=(90, False))
    assert run_prompts("--point 60,10", video="phone.mp4") == 1
    assert "which is 48x64" in capsys.readouterr().err


def test_rejected_prompt_leaves_tracker_unchanged():
    weights = make_tiny_weights("sam2")
    tracker = Tracker(weights)
    tracker.prompter = Prompter(weights.model.network, weights.variables)
    for prompts in ({1: Prompt((0, 0, 200, 48))}, {0: Prompt((0, 0, 9, 9))}, {1: (0, 0, 9, 9)}):
        with pytest.raises(InputError):
            tracker.step(FRAMES[0], prompts)
    assert (tracker.frame_count, tracker.object_ids) == (0, [])


def test_evaluate_with_boxes_passes_only_bounding_boxes(
    run_segment, weights_path, monkeypatch, capsys
):
    monkeypatch.setattr("vos_jax.evaluation.boxes.load_prompter", lambda *_: FakePrompter())
    ground_truth = np.zeros((3, 48, 64), np.uint8)
    ground_truth[:, 6:20, 4:30], ground_truth[:, 10:14, 10:20] = 1, 0
    write_davis(Path("davis"), {"ring": ground_truth})
    command = f"evaluate --dataset=davis17 --root=davis --split=val --weights={weights_path}"
    assert main([*command.split(), "--output=run", "--boxes"]) == 0
    first_labels = read_labels("run/masks/ring")[0]
    assert first_labels.sum() == first_labels[6:20, 4:30].size
    assert json.loads(Path("run/run.json").read_text())["config"]["boxes"]
    assert main([*command.split(), "--output=run"]) == 1
    assert "config.boxes" in capsys.readouterr().err
