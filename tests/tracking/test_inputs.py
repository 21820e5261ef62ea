"""The forms in which `Tracker` accepts frames, masks, ids, weights and devices."""

import jax
import numpy as np
import pytest
from PIL import Image

from data_pipelines.masks import encode_mask
from tests.helpers.tiny import make_box_video, make_tiny_weights
from vos_jax import InputError, Prompt, Tracker, read_frame, read_mask, save_weights

FRAMES, MASKS = make_box_video(3)


@pytest.fixture
def tracker():
    return Tracker(make_tiny_weights("paper"))


def track_two_frames(tracker, frames, mask):
    tracker.reset()
    return [tracker.step(frames[0], mask), tracker.step(frames[1]), tracker.probabilities()[1]]


def test_paths_pil_images_and_read_mask_results_equal_arrays(tracker, tmp_path):
    expected = track_two_frames(tracker, FRAMES, MASKS[0])
    paths = [tmp_path / f"{index}.png" for index in range(2)]
    for path, frame in zip(paths, FRAMES, strict=False):
        Image.fromarray(frame).save(path)
    mask_image = Image.open(write_mask_with_void(tmp_path))
    for frames, mask in [
        (paths, tmp_path / "mask.png"),
        (list(map(str, paths)), read_mask(tmp_path / "mask.png")),
        ([Image.fromarray(frame).convert("RGBA") for frame in FRAMES], mask_image),
    ]:
        np.testing.assert_array_equal(track_two_frames(tracker, frames, mask), expected)
        assert tracker.object_ids == [1, 2]


def write_mask_with_void(directory):
    """Writes `MASKS[0]` as DAVIS would, with a void region, and returns its path."""
    image = Image.fromarray(np.where(np.arange(64) < 60, MASKS[0], 255).astype(np.uint8))
    (directory / "palette.png").write_bytes(encode_mask(MASKS[0]))
    image.putpalette(read_mask(directory / "palette.png").palette.tobytes())
    image.save(directory / "mask.png")
    return directory / "mask.png"


def test_void_is_an_object_only_in_a_mask_without_ids(tracker, tmp_path):
    image = Image.open(write_mask_with_void(tmp_path))
    assert Prompt.from_mask(image) == Prompt.from_mask(MASKS[0][:, :60])
    with pytest.raises(InputError, match="from_mask takes an array"):
        Prompt.from_mask(tmp_path / "mask.png")
    image.frombytes((255 * np.uint8(MASKS[0] == 1)).tobytes())
    np.testing.assert_array_equal(tracker.preview(FRAMES[0], {7: image})[7], MASKS[0] == 1)


def test_a_ycbcr_image_is_converted_to_rgb(tracker):
    images = [Image.fromarray(frame).convert("YCbCr") for frame in FRAMES]
    expected = track_two_frames(tracker, [np.array(x.convert("RGB")) for x in images], MASKS[0])
    np.testing.assert_array_equal(track_two_frames(tracker, images, MASKS[0]), expected)


@pytest.mark.torch
def test_torch_tensors_follow_torchvision(tracker):
    import torch

    expected = track_two_frames(tracker, FRAMES, MASKS[0])
    frames, mask = torch.from_numpy(FRAMES), torch.from_numpy(MASKS[0])
    channels_first = frames.permute(0, 3, 1, 2)
    for tensors in (frames, channels_first, (channels_first[:, None] / 255).requires_grad_()):
        np.testing.assert_array_equal(track_two_frames(tracker, tensors, mask[None]), expected)
    with pytest.raises(InputError, match="RGB from 0 to 1"):
        tracker.step(channels_first[0] / 64 - 1)


def test_a_painted_color_keeps_its_id_or_is_refused(tracker):
    colors = np.uint8([[0, 0, 0], [0, 0, 250], [250, 0, 0]])
    correction = Image.fromarray(colors[MASKS[1] * (MASKS[1] == 2)])
    red_id = tracker.step(FRAMES[0], Image.fromarray(colors[MASKS[0]]))[MASKS[0] == 2][0]
    np.testing.assert_array_equal(tracker.step(FRAMES[1], correction) == red_id, MASKS[1] == 2)
    assert len(tracker.object_ids) == 2
    tracker.reset()
    tracker.step(FRAMES[0], MASKS[0])
    with pytest.raises(InputError, match=r"colors of objects \[1, 2\] are unknown"):
        tracker.step(FRAMES[1], correction)


def test_arguments_with_one_meaning_are_accepted(tmp_path):
    save_weights(make_tiny_weights("paper"), tmp_path / "weights.safetensors")
    tracker = Tracker(str(tmp_path / "weights.safetensors"), device="cpu")
    assert Tracker.load(make_tiny_weights("paper"), {"bank.top_k": 3}).model.bank.top_k == 3
    assert not tracker.step(FRAMES[0], {}).any()
    tracker.step(FRAMES[0], MASKS[0], absent=None)
    assert tracker.state.frame.devices() == {jax.devices("cpu")[0]}
    for absent in (1, np.int64(1), np.array([1]), {1: None}.keys(), iter([1.0])):
        tracker.step(FRAMES[1], absent=absent)
        assert not tracker.probabilities()[1].any()
    assert len(list(tracker.track(FRAMES))) == len(FRAMES)
    tracker.remove("1")
    assert tracker.object_ids == [2]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda tracker: list(tracker.track(FRAMES)), r"pairs, as in track\(zip"),
        (lambda tracker: list(tracker.track("video.mp4")), r"pairs, as in track\(zip"),
        (lambda tracker: tracker.step((FRAMES[0], MASKS[0])), r"as in step\(frame, mask\)"),
        (lambda tracker: tracker.step(FRAMES[0], absent=[1.5]), r"absent=\[1, 2\]"),
        (lambda tracker: tracker.step(FRAMES[0], absent=True), r"absent=\[1, 2\]"),
        (lambda tracker: tracker.step(FRAMES[0], absent={1: False}), r"absent=\[1, 2\]"),
        (lambda tracker: tracker.step(FRAMES[0], Prompt((1, 1, 9, 9))), r"\{1: Prompt"),
        (lambda _: Prompt([[1, 1], [9, 9]]), r"x0,y0,x1,y1, not the nested \[\[1"),
        (lambda _: read_frame(FRAMES[0]), "path or bytes, not a ndarray"),
        (lambda tracker: tracker.remove("swan"), r"as in remove\(1\)"),
        (lambda tracker: tracker.reserve(48, 2), r"\(height, width\)"),
        (lambda tracker: tracker.start_compilation(48, 2), r"\(height, width\)"),
        (lambda tracker: tracker.start_compilation(FRAMES[0].shape, 0), "at least 1"),
        (lambda tracker: tracker.start_compilation(FRAMES[0].shape, 256), "the limit is 255"),
        (lambda tracker: tracker.remove(None), r"as in remove\(1\)"),
        (lambda _: Tracker(make_tiny_weights("paper"), "npu"), "there is no device 'npu'"),
        (lambda _: Tracker({"bank.recent": 2}), "call Tracker.load"),
        (lambda _: Tracker.load("sam2", "cpu"), 'device="cpu"'),
    ],
)
def test_a_wrong_call_is_refused_with_the_right_one(tracker, call, message):
    with pytest.raises(InputError, match=message):
        call(tracker)
    assert tracker.frame_count == 0
