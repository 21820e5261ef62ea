"""The window that follows the objects."""

import functools

import jax
import numpy as np
import pytest
from PIL import Image

import vos_jax
from tests.helpers.color_network import ColorNetwork
from vos_jax.inference import remap_slots
from vos_jax.inference.cropping import crop_image, crop_mask, uncrop_logits
from vos_jax.policies import FirstAndLatest, Latest
from vos_jax.slots import ABSENT
from vos_jax.window import FULL_FRAME_WINDOW


@jax.jit
def track_video(ground_truth, input_masks):
    model = vos_jax.Model(ColorNetwork(), Latest())

    def scan_step(state, inputs):
        state, output = vos_jax.step(model, {}, state, *inputs)
        return state, (output.labels, output.details["window"][0])

    frames = jax.nn.one_hot(ground_truth - 1, 3)
    return jax.lax.scan(scan_step, vos_jax.init(model, (128, 128), 2), (frames, input_masks))[1]


def make_moving_square(number=1, top=20):
    ground_truth = np.zeros((24, 128, 128), np.int32)
    for time, mask in enumerate(ground_truth):
        mask[top : top + 11, 3 + 4 * time : 12 + 4 * time] = number
    return ground_truth


def compute_ious(labels, ground_truth):
    return ((labels == ground_truth) & (ground_truth > 0)).sum((1, 2)) / (
        (labels | ground_truth) > 0
    ).sum((1, 2))


class CustomGridNetwork(ColorNetwork):
    def grid(self, size):
        return size[0] // 32, size[1] // 8


@pytest.mark.parametrize("network", [ColorNetwork(), CustomGridNetwork()])
@pytest.mark.usefixtures("local_device")
def test_a_relative_view_size_is_applied_once(network):
    model = vos_jax.Model(network, FirstAndLatest(recent=5))
    state, mask = vos_jax.init(model, (128, 128), 2), make_moving_square()[0]
    step = jax.jit(functools.partial(vos_jax.step, model, {}))
    for index in range(7):
        state, _ = step(state, jax.nn.one_hot(mask - 1, 3), mask * (index == 0))
    assert state.bank.size.tolist() == [4 * (1 + 5), 0]


def test_the_window_follows_a_small_object_and_keeps_its_detail():
    ground_truth = make_moving_square()
    labels, windows = track_video(ground_truth, ground_truth * (np.arange(24) == 0)[:, None, None])
    np.testing.assert_array_equal(labels, ground_truth)
    assert (windows[:, 1] - windows[:, 0]).max() < 0.3
    assert windows.min() >= 0 and windows.max() <= 1


def test_an_object_that_jumps_out_of_the_window_is_found_again():
    ground_truth = np.concatenate([make_moving_square()[:8], make_moving_square(top=110)[:7:-1]])
    labels, _ = track_video(ground_truth, ground_truth * (np.arange(24) == 0)[:, None, None])
    assert not labels[8].any()
    assert compute_ious(labels, ground_truth)[11] > 0, (
        "found in the whole frame, where it is 2 pixels wide"
    )
    assert compute_ious(labels, ground_truth)[12:].min() > 0.9


def test_a_late_object_outside_the_window_widens_it():
    first, late = make_moving_square(), make_moving_square(2, top=100)[::-1]
    input_masks = np.zeros_like(first)
    input_masks[0], input_masks[5] = first[0], late[5]
    labels, _ = track_video(first + late, input_masks)
    np.testing.assert_array_equal(labels[5] == 2, late[5] == 2)
    assert compute_ious(labels[5:], (first + late)[5:]).min() > 0.6


def test_the_window_survives_a_change_of_slots_and_other_frame_sizes_are_refused():
    model = vos_jax.Model(ColorNetwork(), Latest())
    empty_state = vos_jax.init(model, (128, 128), 2)
    state = empty_state.replace(window=empty_state.window / 2)
    moved = jax.jit(remap_slots, static_argnums=0)(model, state, empty_state, np.array([1, 0]))
    np.testing.assert_array_equal(moved.window, [state.window[0], FULL_FRAME_WINDOW])
    with pytest.raises(vos_jax.InputError, match=r"working size \(128, 128\), not \(100, 180\)"):
        vos_jax.step(model, {}, empty_state, np.zeros((100, 180, 3)))


@pytest.mark.parametrize("box", [(0, 0, 96, 96), (10.5, 20.25, 80, 60), (40, 30, 72, 62)])
def test_crop_resamples_as_pillow_does(box):
    image = np.random.default_rng(0).random((96, 96), np.float32)
    expected = Image.fromarray(image).resize((32, 32), Image.Resampling.BILINEAR, box)
    window = np.float32(box).reshape(2, 2)[:, ::-1] / 96
    inner = np.s_[1:-1, 1:-1]  # at the image's edge, Pillow drops taps and we repeat the edge
    cropped = crop_image(image, window, (32, 32))
    np.testing.assert_allclose(cropped[inner], np.asarray(expected)[inner], atol=1e-4)


def test_uncrop_puts_logits_back_where_they_came_from():
    ramp = np.add.outer(np.arange(96.0), 3 * np.arange(96.0)).astype(np.float32)
    window = np.float32([[8, 16], [72, 64]]) / 96
    cropped = crop_image(ramp, window, (32, 32))
    logits = uncrop_logits(cropped, window, (96, 96))
    np.testing.assert_allclose(logits[10:70, 18:62], ramp[10:70, 18:62], atol=0.2)
    outside = np.ones((96, 96), bool)
    outside[8:72, 16:64] = False
    np.testing.assert_array_equal(logits == ABSENT, outside)


def test_a_mask_of_one_pixel_survives_the_crop():
    masks = np.zeros((2, 96, 96), bool)
    masks[0, 50, 51] = True
    assert [crop_mask(x, FULL_FRAME_WINDOW, (32, 32)).any() for x in masks] == [True, False]
