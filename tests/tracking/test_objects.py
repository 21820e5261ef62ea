"""Independent objects: their windows, overlaps, corrections and absences."""

import jax
import numpy as np
import pytest

import vos_jax
from tests.helpers.color_network import compute_iou, make_channel_tracker, render_channels
from vos_jax import InputError
from vos_jax.policies import RecentAndAdaptive


def draw_boxes(*boxes, size=(128, 128)):
    """Returns ids [y, x]. Each box is (id, top, left, height, width)."""
    ids = np.zeros(size, np.uint8)
    for object_id, top, left, height, width in boxes:
        ids[top : top + height, left : left + width] = object_id
    return ids


ADJACENT = draw_boxes((1, 40, 40, 24, 24), (2, 64, 40, 16, 24))
DISTANT = draw_boxes((1, 8, 8, 12, 12), (2, 100, 104, 12, 12))


def step(tracker, ids, mask=None, absent=()):
    return next(tracker.track([(render_channels(ids), mask, absent)]))


def get_births(tracker, slot=0):
    bank = tracker.state.bank
    return np.unique(np.asarray(bank.birth)[slot][np.asarray(bank.valid)[slot]]).tolist()


@pytest.mark.parametrize(("ids", "window_count"), [(ADJACENT, 1), (DISTANT, 2)])
def test_only_nearby_objects_share_a_window(ids, window_count):
    tracker = make_channel_tracker()
    step(tracker, ids, ids)
    result = step(tracker, ids)
    assert len(np.unique(result.output.logits.windows, axis=0)) == window_count
    assert np.mean(result.labels == ids) > 0.998


@pytest.mark.parametrize("size", [(128, 128), (900, 1400), (128, 1500)])
def test_detail_does_not_depend_on_the_frame_size_and_a_jump_is_found(size):
    tracker = make_channel_tracker()
    for index in range(4):
        ids = draw_boxes((1, 20, 20 + 3 * index, 11, 9), size=size)
        result = step(tracker, ids, None if index else ids)
        np.testing.assert_array_equal(result.labels, ids)
    side = min(size) // 4
    ids = draw_boxes((1, size[0] - side, size[1] - side, side, side), size=size)
    ious = [compute_iou(step(tracker, ids).labels > 0, ids > 0) for _ in range(14)]
    assert ious[0] == 0 and ious[-1] > 0.9


def test_a_missing_object_costs_the_others_nothing_and_keeps_its_last_views():
    tracker = make_channel_tracker()
    for index in range(8):
        step(tracker, DISTANT, None if index else DISTANT)
    births, remaining = get_births(tracker), DISTANT * (DISTANT == 2)
    for _ in range(20):
        result = step(tracker, remaining)
        np.testing.assert_array_equal(result.labels, remaining)
    last_views = births[1 - tracker.model.bank.recent :]  # the current frame counts as one
    assert set(last_views) <= set(get_births(tracker)) <= set(births)
    assert result.presence[1] < 0.01 and result.presence[2] > 0.99
    assert result.confidence[1] == 0 and result.confidence[2] > 0.9


def test_adding_and_removing_an_object_leaves_the_other_as_it_was():
    single_tracker, joint_tracker = make_channel_tracker(), make_channel_tracker()
    for index in range(8):
        ids = np.roll(DISTANT, index, 1)
        expected = step(single_tracker, ids, None if index else ids * (ids == 2))
        actual = step(joint_tracker, ids, None if index else ids)
        np.testing.assert_allclose(
            actual.probabilities()[2], expected.probabilities()[2], atol=1e-3
        )
        if index == 3:
            joint_tracker.remove(1)
    assert get_births(joint_tracker) == get_births(single_tracker)


def test_an_object_that_was_declared_absent_is_found_wherever_it_returns():
    tracker = make_channel_tracker()
    step(tracker, ADJACENT, ADJACENT)
    assert 2 not in step(tracker, ADJACENT, absent=2).labels
    assert 2 not in step(tracker, ADJACENT, {2: np.zeros_like(ADJACENT)}).labels
    moved = draw_boxes((1, 40, 40, 24, 24), (2, 104, 100, 16, 24))
    assert compute_iou(step(tracker, moved).labels == 2, moved == 2) > 0.9


@pytest.mark.parametrize("is_part_late", [False, True])
def test_a_part_and_its_whole_keep_their_overlap(is_part_late):
    tracker, masks = make_channel_tracker(), {7: ADJACENT > 0, 3: ADJACENT == 2}
    if is_part_late:
        step(tracker, ADJACENT, {7: masks[7]})
    for inputs in ({3: masks[3]} if is_part_late else masks), None, None, {7: masks[7]}, None:
        result = step(tracker, ADJACENT, inputs)
        assert np.mean(result.labels == np.array([0, 7, 3])[ADJACENT]) > 0.995
        for object_id, mask in tracker.get_masks().items():
            assert compute_iou(mask, masks[object_id]) > 0.9
            assert compute_iou(result.probabilities()[object_id] > 0.9, mask) > 0.85


def test_the_pure_step_takes_overlapping_masks():
    model = make_channel_tracker().model
    run_step = jax.jit(lambda *inputs: vos_jax.step(model, {}, *inputs))
    masks, state = np.stack([ADJACENT == 2, ADJACENT > 0]), vos_jax.init(model, (128, 128), 2)
    for inputs in masks, np.zeros_like(masks):
        state, output = run_step(state, render_channels(ADJACENT), inputs)
        assert np.mean(output.labels == np.array([0, 2, 1])[ADJACENT]) > 0.995
        assert compute_iou(np.asarray(output.logits[1:] > 0), masks) > 0.9


def test_removing_a_part_outside_the_new_window_clears_the_memory():
    tracker = make_channel_tracker()
    step(tracker, DISTANT, DISTANT > 0)
    step(tracker, DISTANT, DISTANT == 1)
    assert get_births(tracker) == [1]


@pytest.mark.parametrize("tolerance", [0.05, None])
def test_a_correction_outranks_the_memory_that_contradicts_it(tolerance):
    tracker = make_channel_tracker(RecentAndAdaptive(correction_tolerance=tolerance))
    step(tracker, ADJACENT, ADJACENT > 0)
    step(tracker, ADJACENT)
    assert bool(step(tracker, ADJACENT, ADJACENT == 1).bank["expired"]) == bool(tolerance)
    is_narrowed = compute_iou(step(tracker, ADJACENT).labels > 0, ADJACENT == 1) > 0.9
    assert is_narrowed == bool(tolerance)


def test_masks_of_a_large_object_leave_a_small_one_in_its_hole_alone():
    tracker, ids = make_channel_tracker(), draw_boxes((1, 4, 4, 120, 120), (2, 60, 60, 8, 8))
    step(tracker, ids, {1: ids > 0, 2: ids == 2})
    assert tracker.state.overlaps.any()
    step(tracker, ids, {1: ids == 1, 2: ids == 2})
    assert not tracker.state.overlaps.any()
    np.testing.assert_array_equal(step(tracker, ids, {1: ids == 1}).labels, ids)
    assert not tracker.state.bank.given[1][tracker.state.bank.birth[1] == 2].any()


def test_a_correct_mask_of_a_suddenly_occluded_object_keeps_the_memory():
    tracker, occluded = make_channel_tracker(), draw_boxes((1, 40, 40, 24, 16))
    step(tracker, ADJACENT, ADJACENT == 1)
    step(tracker, occluded, occluded)
    assert get_births(tracker) == [0, 1]


def test_a_wide_frame_is_searched_first_where_the_object_was():
    tracker, ids = make_channel_tracker(), draw_boxes((1, 40, 1200, 48, 48), size=(128, 1500))
    step(tracker, ids, ids)
    step(tracker, ids, absent=1)
    assert compute_iou(step(tracker, ids).labels > 0, ids > 0) > 0.7


def test_a_touch_up_keeps_the_memory():
    tracker, mask = make_channel_tracker(), ADJACENT == 1
    step(tracker, ADJACENT, mask)
    step(tracker, ADJACENT)
    step(tracker, ADJACENT, mask & np.roll(mask, 2, 1))
    assert get_births(tracker) == [0, 1, 2]


def test_an_id_map_takes_a_new_object_out_of_a_tracked_one():
    tracker = make_channel_tracker()
    step(tracker, ADJACENT, ADJACENT > 0)
    step(tracker, ADJACENT)
    step(tracker, ADJACENT, ADJACENT * (ADJACENT == 2))
    assert get_births(tracker) == [0, 2] and not tracker.state.overlaps.any()


@pytest.mark.parametrize(
    ("masks", "message"),
    [
        ({0: ADJACENT > 0}, "at least 1"),
        ({"one": ADJACENT > 0}, "must be integers"),
        ({1: ADJACENT}, "object 1: its mask has several non-zero values"),
        ({1: ADJACENT[:64] > 0}, "object 1: the mask is 128x64"),
        ({1: ADJACENT > 9}, "first mask is empty"),
    ],
)
def test_bad_object_masks_are_refused(masks, message):
    tracker = make_channel_tracker()
    with pytest.raises(InputError, match=message):
        step(tracker, ADJACENT, masks)
    assert (tracker.frame_count, tracker.object_ids) == (0, [])
