"""Corrective clicks and previews."""

import dataclasses

import jax
import numpy as np
import pytest

from tests.helpers.color_network import make_channel_tracker, render_channels
from tests.helpers.tiny import make_box_video, make_tiny_weights
from tests.notebook.color_scene import BLUE, GREEN, RED, ColorPrompter, ColorView
from tests.parity.sam2_reference import make_prompt_weights
from tests.tracking.test_objects import draw_boxes, get_births
from vos_jax import InputError, Prompt, Tracker
from vos_jax.tracking.click_regions import (
    find_certain_pixels,
    find_rival_pixels,
    limit_uncertain_edit,
    merge_clicked_region,
)
from vos_jax.tracking.prompt_decoding import PromptedView, _use_full_precision
from vos_jax.tracking.prompter import Prompter
from vos_jax.tracking.tiled_refinement import refine_boundary_tiles

FRAMES, MASKS = make_box_video(3)
COLORS = draw_boxes((RED, 40, 40, 24, 24), (GREEN, 72, 40, 16, 24), (BLUE, 40, 67, 18, 4))
COLOR_FRAME = render_channels(COLORS)
CENTERS = {RED: (52, 52), GREEN: (52, 80), BLUE: (70, 46)}


def make_tracker(name):
    tracker, prompt_weights = Tracker(make_tiny_weights(name)), make_prompt_weights()
    tracker.prompter = Prompter(prompt_weights.model.network, prompt_weights.variables)
    tracker.step(FRAMES[0], MASKS[0])
    return tracker


def test_only_clicked_regions_change():
    mask, proposal = (
        np.bool_([[1, 1, 1, 0, 0, 0, 0, 1, 1]]),
        np.bool_([[0, 0, 1, 1, 0, 1, 1, 1, 0]]),
    )
    for click in (5, 0), (4, 0), (1, 0):
        mask = merge_clicked_region(mask, proposal, click)
    assert mask.tolist() == [[0, 0, 1, 0, 0, 1, 1, 1, 1]]


@pytest.mark.parametrize(
    ("mask_width", "click", "max_area"),
    [(40, (20, 30), 120), (40, (41, 30), 120), (40, (59, 30), np.pi * 20**2), (0, (9, 9), 6000)],
    ids=["removal", "addition beside the mask", "distant addition", "empty mask"],
)
def test_an_uncertain_edit_is_limited_to_the_pixels_nearest_to_its_click(
    mask_width, click, max_area
):
    y, x = np.indices((60, 100))
    mask, distances = x < mask_width, np.hypot(x - click[0], y - click[1])
    is_editable = mask == mask[click[::-1]]
    is_changed = limit_uncertain_edit(mask, mask ^ is_editable, click) != mask
    assert 0.85 * max_area <= is_changed.sum() <= max_area
    assert np.array_equal(is_changed, is_editable & (distances <= distances[is_changed].max()))


@pytest.mark.parametrize(
    ("click", "expected"),
    [((0, 0), [0, 0, 1, 0]), ((2, 0), [0, 0, 0, 0]), ((3, 0), [1, 1, 1, 0])],
)
def test_a_click_removes_no_pixel_that_is_much_more_certain_than_its_own(click, expected):
    assert find_certain_pixels(np.float32([[1, 1.05, 8, -1]]), click).tolist() == [expected]


@pytest.mark.parametrize(
    ("logits", "click", "expected"),
    [
        ([2, 2, 1, 2], (0, 0), [0, 1, 1, 0]),
        ([6, 8, 6, 6], (0, 0), [0, 0, 0, 0]),
        ([6, 6, 6, 6], (0, 0), [0, 1, 0, 0]),
        ([6, 6, 1, 6], (3, 0), [0, 1, 1, 0]),
    ],
    ids=["uncertain proposal", "confident proposal", "no scaling needed", "click beside the rival"],
)
def test_a_click_takes_no_pixel_that_a_rival_holds_more_confidently(logits, click, expected):
    rival_logits = np.float32([[3, 7, 3, -2]])
    assert find_rival_pixels(np.float32([logits]), rival_logits, click).tolist() == [expected]


def make_color_tracker(first_mask):
    """Returns a tracker that has taken two frames of `COLORS`."""
    tracker = make_channel_tracker()
    tracker.prompter = ColorPrompter()
    tracker.step(COLOR_FRAME, first_mask)
    tracker.step(COLOR_FRAME)
    return tracker


def list_covered_colors(mask):
    return [color for color, (x, y) in CENTERS.items() if mask[y, x]]


@pytest.mark.parametrize(
    ("first_colors", "prompt", "expected_births", "expected_colors"),
    [
        ([RED], Prompt(points=CENTERS[GREEN]), [0, 1, 2], [RED, GREEN]),
        ([RED], Prompt(points=CENTERS[BLUE]), [0, 2], [RED, BLUE]),
        ([RED, BLUE], Prompt(exclude=CENTERS[BLUE]), [0, 2], [RED]),
        ([RED, GREEN], Prompt(exclude=CENTERS[GREEN]), [2], [RED]),
        ([RED], Prompt(exclude=CENTERS[RED]), [0], []),
    ],
    ids=[
        "addition outside the window",
        "small addition",
        "small removal",
        "narrowing",
        "false mask",
    ],
)
def test_clicks_clear_only_the_memory_that_they_contradict(
    first_colors, prompt, expected_births, expected_colors
):
    tracker = make_color_tracker(np.isin(COLORS, first_colors))
    assert list_covered_colors(tracker.step(COLOR_FRAME, {1: prompt})) == expected_colors
    assert get_births(tracker) == expected_births


@pytest.mark.parametrize(("clicked_color", "expected_births"), [(BLUE, [0, 1, 2]), (GREEN, [0, 2])])
def test_a_click_is_no_input_mask_for_the_object_that_it_takes_from(clicked_color, expected_births):
    tracker = make_color_tracker(np.minimum(COLORS, GREEN))  # object 2 is green and blue
    labels = tracker.step(COLOR_FRAME, {1: Prompt(points=CENTERS[clicked_color])})
    assert list_covered_colors(labels == 1) == [RED, clicked_color]
    assert get_births(tracker, slot=1) == expected_births
    bank = tracker.state.bank
    assert not (bank.valid & bank.given & (bank.birth > 0))[1].any()


def test_a_large_addition_of_memorized_background_restarts_the_memory():
    colors = draw_boxes((RED, 40, 40, 24, 24), (GREEN, 40, 40, 12, 24))
    frame, tracker = render_channels(colors), make_channel_tracker()
    tracker.prompter = ColorPrompter()
    tracker.step(frame, colors == RED)
    tracker.step(frame, {1: Prompt(points=(50, 50))})
    assert get_births(tracker) == [1]


@pytest.mark.parametrize(("logit", "expected_id"), [(2, 2), (20, 1)])
def test_only_a_confident_proposal_takes_an_object_beside_the_click(
    logit, expected_id, monkeypatch
):
    colors = draw_boxes((RED, 40, 40, 24, 24), (BLUE, 64, 40, 8, 24), (GREEN, 72, 40, 16, 24))
    proposal = np.where(colors > 0, logit, -10).astype(np.float32)
    monkeypatch.setattr(ColorView, "predict_logits", lambda view, prompt: proposal)
    tracker = make_color_tracker(COLORS * (COLORS != BLUE))
    labels = tracker.step(render_channels(colors), {1: Prompt(points=(52, 67))})
    assert (labels[67, 52], labels[80, 52]) == (1, expected_id)


def test_a_click_keeps_the_window_unless_its_mask_leaves_it():
    for first_color, clicked_color, is_kept in (RED, BLUE, True), (BLUE, GREEN, False):
        windows = []
        for mask in None, {1: Prompt(points=CENTERS[clicked_color])}:
            (result,) = make_color_tracker(first_color == COLORS).track([(COLOR_FRAME, mask)])
            windows.append(result.output.logits.windows)
        assert np.array_equal(*windows) == is_kept


def test_clicks_on_two_objects_do_not_make_them_overlap():
    tracker = make_color_tracker(COLORS * (COLORS != BLUE))
    tracker.step(COLOR_FRAME, dict.fromkeys((1, 2), Prompt(points=CENTERS[GREEN])))
    assert all(GREEN in list_covered_colors(mask) for mask in tracker.get_masks().values())
    assert not tracker.state.overlaps.any()


def test_clicks_that_the_memory_outvotes_take_effect_and_accumulate(monkeypatch):
    def predict_logits(view, prompt):
        if view.previous_logits is None:
            return predict_plain_logits(view, prompt)
        return view.previous_logits.repeat(4, 0).repeat(4, 1)

    predict_plain_logits = ColorView.predict_logits
    monkeypatch.setattr(ColorView, "predict_logits", predict_logits)
    tracker = make_color_tracker(np.isin(COLORS, [RED, GREEN]))
    for points, exclude, expected in [
        ([BLUE], [], [RED, GREEN, BLUE]),
        ([BLUE], [GREEN], [RED, BLUE]),
        ([], [GREEN], [RED]),
        ([], [], [RED, GREEN]),
    ]:
        clicks = [CENTERS[x] for x in points or [RED]], [CENTERS[x] for x in exclude]
        mask = tracker.preview(COLOR_FRAME, {1: Prompt(None, *clicks)})[1]
        assert list_covered_colors(mask) == expected

    # An outvoted click beside the mask adds its own pixel, and no part.
    tracker = make_color_tracker(np.isin(COLORS, [RED, GREEN]))
    colors = COLORS.copy()
    colors[40:58, 64:67] = BLUE
    frame = render_channels(colors)
    x = np.flatnonzero(tracker.preview(frame)[1][46]).max() + 1
    assert colors[46, x] == BLUE
    mask = tracker.preview(frame, {1: Prompt(points=(x, 46))})[1]
    assert mask[46, x] and not mask[54, 66]


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_a_click_on_an_empty_mask_adds_its_pixel_even_without_a_segment():
    tracker, frame = make_color_tracker(COLORS == RED), np.zeros_like(COLOR_FRAME)
    assert not tracker.preview(frame)[1].any()
    mask = tracker.preview(frame, {1: Prompt(points=(20, 30))})[1]
    assert mask[30, 20] and mask.mean() < 0.01


def test_a_click_reverts_only_its_own_segment_of_an_opposite_click(monkeypatch):
    def predict_logits(view, prompt):
        if prompt == Prompt(points=CENTERS[GREEN]):  # its segment includes the red square
            prompt = Prompt(points=[CENTERS[GREEN], CENTERS[RED]])
        return predict_color_logits(view, prompt)

    predict_color_logits = ColorView.predict_logits
    monkeypatch.setattr(ColorView, "predict_logits", predict_logits)
    tracker = make_color_tracker(np.isin(COLORS, [RED, GREEN]))
    colors = COLORS.copy()
    colors[64:72, 40:64] = GREEN  # the squares touch, so `ColorView` removes both for one click
    frame, exclude = render_channels(colors), CENTERS[GREEN]
    assert not list_covered_colors(tracker.preview(frame, {1: Prompt(exclude=exclude)})[1])
    mask = tracker.preview(frame, {1: Prompt(points=CENTERS[RED], exclude=exclude)})[1]
    assert list_covered_colors(mask) == [RED] and mask[colors == RED].mean() > 0.9


def test_a_reverting_click_flips_its_pixel_even_without_a_segment(monkeypatch):
    def predict_logits(view, prompt):
        if view.previous_logits is None:
            return np.full(COLORS.shape, 10 if prompt.points == ((52, 80),) else -10, np.float32)
        return predict_color_logits(view, prompt)

    predict_color_logits = ColorView.predict_logits
    monkeypatch.setattr(ColorView, "predict_logits", predict_logits)
    tracker = make_color_tracker(COLORS == RED)
    assert tracker.preview(COLOR_FRAME, {1: Prompt(points=(52, 80))})[1][80, 53]
    mask = tracker.preview(COLOR_FRAME, {1: Prompt(points=(52, 80), exclude=(53, 80))})[1]
    assert mask[80, 52] and not mask[80, 53]
    assert mask[COLORS == GREEN].mean() > 0.9


@pytest.mark.parametrize(
    ("margin", "segment_colors", "is_limited"),
    [(8, [RED, GREEN], False), (1, [GREEN], False), (1, [RED, GREEN], True), (8, [], True)],
    ids=["certain", "uncertain part", "uncertain", "outside the segment"],
)
def test_a_large_removal_needs_the_support_of_the_segment_without_memory(
    margin, segment_colors, is_limited, monkeypatch
):
    def predict_logits(view, prompt):
        colors = segment_colors if view.previous_logits is None else [RED]
        return np.where(np.isin(COLORS, colors), 10, -margin).astype(np.float32)

    monkeypatch.setattr(ColorView, "predict_logits", predict_logits)
    tracker = make_color_tracker(np.isin(COLORS, [RED, GREEN]))
    tracked = tracker.preview(COLOR_FRAME)[1]
    mask = tracker.preview(COLOR_FRAME, {1: Prompt(exclude=CENTERS[GREEN])})[1]
    assert list_covered_colors(mask) == [RED]
    removed_fraction = 1 - mask.sum() / tracked.sum()
    assert removed_fraction <= 0.05 if is_limited else removed_fraction > 0.3


def test_a_large_addition_outside_the_segment_excludes_memorized_background(monkeypatch):
    def predict_logits(view, prompt):
        is_inside = colors == GREEN if view.previous_logits is None else np.ones_like(colors)
        return np.where(is_inside, 10, -10).astype(np.float32)

    colors = draw_boxes((RED, 40, 40, 24, 24), (GREEN, 64, 40, 4, 24))
    monkeypatch.setattr(ColorView, "predict_logits", predict_logits)
    tracker = make_color_tracker(COLORS == RED)
    mask = tracker.preview(COLOR_FRAME, {1: Prompt(points=(52, 65))})[1]
    assert mask[colors == GREEN].all() and not mask[38, 52]


def test_only_tiles_at_the_boundary_are_refined():
    def refine_crop(image, logits):
        shapes.append((image.shape, logits.shape))
        return image[..., 0] + logits.repeat(4, 0).repeat(4, 1)

    image = np.random.default_rng(0).random((1024, 1024, 3), np.float32)
    logits, shapes = np.full((256, 256), -9, np.float32), []
    logits[:80, 176:] = 9
    result = refine_boundary_tiles(refine_crop, image, logits)
    assert len(shapes) == 5 and len(set(shapes)) == 1
    expected, is_refined = refine_crop(image, logits), np.zeros((1024, 1024), bool)
    is_refined[:384, 640:768] = is_refined[256:384, 640:] = True
    np.testing.assert_array_equal(result[is_refined], expected[is_refined])
    np.testing.assert_allclose(result[~is_refined], 9 * np.sign(expected[~is_refined]))


def test_further_clicks_refine_the_mask_of_the_first(caplog):
    weights = make_prompt_weights()
    view = Prompter(weights.model.network, weights.variables).encode_frame(FRAMES[0])
    prompt = Prompt(points=[(20, 9), (40, 30)], exclude=(5, 5))
    view.predict_logits(Prompt(box=(3, 3, 20, 20)))
    with jax.log_compiles():
        view.predict_logits(Prompt(points=[(3, 3), (9, 9)]))  # another object's have no effect
    assert "Compiling" not in caplog.text

    def predict_after(point):
        with _use_full_precision(view.network, view.device):
            first_logits = view._decode_points(Prompt(points=point), None)
        return dataclasses.replace(view, previous_logits=first_logits).predict_logits(prompt)

    np.testing.assert_array_equal(view.predict_logits(prompt), predict_after((20, 9)))
    assert not np.array_equal(view.predict_logits(prompt), predict_after((3, 3)))


@pytest.mark.parametrize("name", ["paper", "sam2"])
def test_a_preview_changes_nothing_and_a_step_commits_it(name, caplog, monkeypatch):
    tracker, plain = make_tracker(name), make_tracker(name)
    plain.step(FRAMES[1])
    tracked = tracker.preview(FRAMES[1])
    jax.tree.map(np.testing.assert_array_equal, tracked, plain.get_masks())
    object_id = max(tracked, key=lambda i: tracked[i].sum())
    inside, outside = (np.argwhere(tracked[object_id] == x)[::37, ::-1][:8] for x in (True, False))
    tracker.preview(FRAMES[1], {object_id: Prompt(exclude=inside[:1])})
    prompts = {object_id: Prompt(points=outside, exclude=inside)}
    for method in "from_window", "from_frame", "read_memory":  # the first click has run them all
        monkeypatch.delattr(PromptedView, method)
    with jax.log_compiles():
        previewed = tracker.preview(FRAMES[1], prompts)[object_id]
    assert "Compiling" not in caplog.text
    assert (previewed != tracked[object_id]).any() and tracker.frame_count == 1
    tracker.step(FRAMES[1], prompts)
    monkeypatch.undo()
    np.testing.assert_array_equal(tracker.get_masks()[object_id], previewed)
    with pytest.raises(InputError, match="object 5 is not being tracked, so it needs a box"):
        tracker.step(FRAMES[2], {5: Prompt(exclude=[(3, 3)])})
