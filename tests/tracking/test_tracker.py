import dataclasses
import itertools
import weakref
from pathlib import Path

import jax
import numpy as np
import pytest
import safetensors.numpy

from tests.helpers.tiny import make_box_video, make_tiny_weights
from vos_jax import InputError, Tracker, save_weights
from vos_jax.tracking.compiled import compiled_step
from vos_jax.tracking.saved_tracker import read_tracker, write_tracker

FRAMES, MASKS = make_box_video(8)
both_networks = pytest.mark.parametrize("name", ["paper", "sam2"])


def select_object(mask, *ids):
    return mask * np.isin(mask, ids)


def track_frames(tracker, masks, frames=FRAMES):
    return np.stack([tracker.step(frame, masks.get(t)) for t, frame in enumerate(frames)])


@both_networks
def test_output_ids_equal_input_ids(name):
    expected = track_frames(Tracker(make_tiny_weights(name)), {0: MASKS[0]})
    for ids in np.array([[0, 255, 70_000], [0, 1, 2**40]]):
        labels = track_frames(Tracker(make_tiny_weights(name)), {0: ids[MASKS[0]]})
        np.testing.assert_array_equal(labels, ids[expected])
    np.testing.assert_array_equal(expected[0], MASKS[0])
    assert len(np.unique(expected[1:])) > 1


@both_networks
def test_late_objects_corrections_and_removal(name):
    tracker = Tracker(make_tiny_weights(name))
    labels = track_frames(
        tracker, {1: select_object(MASKS[1], 2), 3: select_object(MASKS[3], 1)}, FRAMES[:5]
    )
    assert not labels[0].any() and 1 not in labels[:3]
    np.testing.assert_array_equal(labels[3] == 1, MASKS[3] == 1)
    assert tracker.object_ids == [2, 1]
    births = np.where(tracker.state.bank.valid, tracker.state.bank.birth, 99).min(1)
    assert births[-2:].tolist() == [0, 2], "object 2 keeps what it learned before 1 came"

    corrected = tracker.step(FRAMES[5], select_object(MASKS[5], 2))
    np.testing.assert_array_equal(corrected == 2, MASKS[5] == 2)

    tracker.remove(2)
    assert 2 not in tracker.step(FRAMES[6])
    assert list(tracker.probabilities()) == [0, 1]
    tracker.remove(1)
    assert not tracker.step(FRAMES[7]).any()
    with pytest.raises(InputError, match="object 1 is not being tracked"):
        tracker.remove(1)


def test_removing_an_object_moves_the_state_of_the_other_unchanged():
    tracker = Tracker(make_tiny_weights("sam2"))
    tracker.reserve(FRAMES[0].shape, 2)
    track_frames(tracker, {0: MASKS[0]}, FRAMES[:4])

    def copy_slot(slot):
        state = tracker.state.replace(frame=None, overlaps=None)  # these have no rows by slot
        return jax.tree.map(lambda x: np.array(x)[slot], state)

    removed, expected = copy_slot(0), copy_slot(1)
    assert (removed.network.vectors != expected.network.vectors).any()
    tracker.remove(1)
    jax.tree.map(np.testing.assert_array_equal, copy_slot(0), expected)
    assert not copy_slot(1).bank.valid.any()


def test_moving_to_a_smaller_bucket_does_not_change_the_remaining_object():
    moved, reserved = (Tracker(make_tiny_weights("sam2")) for _ in range(2))
    reserved.reserve(FRAMES[0].shape, 2)
    for tracker in (moved, reserved):
        track_frames(tracker, {0: MASKS[0]}, FRAMES[:4])
        tracker.remove(1)
        assert track_frames(tracker, {}, FRAMES[4:])[-1].any()
    assert (len(moved.state.active), len(reserved.state.active)) == (1, 2)
    np.testing.assert_allclose(moved.probabilities()[2], reserved.probabilities()[2], atol=1e-3)


@both_networks
def test_bfloat16_stays_close_to_float32(name):
    probabilities = []
    for dtype in ("float32", "bfloat16"):
        tracker = Tracker(make_tiny_weights(name, {"network.dtype": dtype}))
        track_frames(tracker, {0: MASKS[0]}, FRAMES[:2])
        probabilities.append(tracker.probabilities()[1])
    assert 0 < abs(probabilities[0] - probabilities[1]).mean() < 0.02


def test_soft_masks_agree_with_the_labels():
    tracker = Tracker(make_tiny_weights("sam2"))
    for frame, mask in zip(FRAMES, (MASKS[0], None, select_object(MASKS[2], 1)), strict=False):
        labels, probabilities = (
            tracker.step(frame, mask),
            np.stack(list(tracker.probabilities().values())),
        )
        np.testing.assert_allclose(probabilities.sum(0), 1, atol=1e-5)
        assert np.mean(probabilities.argmax(0) == labels) > 0.995
    assert ((probabilities > 0.1) & (probabilities < 0.9)).any()


def test_the_step_compiles_once_per_size_and_bucket_whatever_the_fill():
    settings = {"bank.budget": 200, "bank.chunk": 16, "bank.merge_threshold": 1.0}
    tracker, before = Tracker(make_tiny_weights("paper", settings)), compiled_step._cache_size()
    frames, masks = make_box_video(8, ids=(1, 2, 3, 4))
    late = {0: select_object(masks[0], 1, 2, 3), 5: select_object(masks[5], 4), 6: masks[6]}
    banks = [r.bank for r in tracker.track((f, late.get(t)) for t, f in enumerate(frames))]
    assert banks[0]["size"] == 4 * 12
    assert banks[-1] == {"size": 4 * 40 + 3 * 12, "merged": 0, "evicted": 4 * 12, "expired": 0}
    track_frames(Tracker(make_tiny_weights("paper", settings)), {0: masks[0]}, frames)
    assert compiled_step._cache_size() == before + 1


def test_sam2_compiles_once_for_all_frame_sizes():
    tracker = Tracker(make_tiny_weights("sam2"))
    track_frames(tracker, {0: MASKS[0]})
    before = compiled_step._cache_size()
    for size in ((33, 91), (400, 300)):
        tracker.reset()
        frames, masks = make_box_video(2, size)
        labels = track_frames(tracker, {0: masks[0]}, frames)
        assert labels.shape == masks.shape and (labels[0] == masks[0]).all()
    assert compiled_step._cache_size() == before


def test_paper_shrinks_the_shorter_side_and_never_enlarges():
    network = make_tiny_weights("paper").model.network
    sizes = [network.working_size(size) for size in ((2160, 3840), (1280, 720), (101, 171))]
    assert sizes == [(480, 853), (853, 480), (101, 171)]


def test_track_retains_no_result_of_an_infinite_generator():
    pairs = ((FRAMES[t % 8], None if t else MASKS[0]) for t in itertools.count())
    results = Tracker(make_tiny_weights("paper")).track(pairs)
    references = [weakref.ref(next(results)) for _ in range(12)]
    assert [item() for item in references[:-1]] == [None] * 11


def test_track_gives_what_step_gives_even_from_a_reused_buffer_that_then_fails():
    def iterate_pairs():
        buffer = np.empty_like(FRAMES[0])
        for t, frame in enumerate(FRAMES):
            buffer[:] = frame
            yield buffer, None if t else MASKS[0]
        raise OSError("the disk went away")

    labels = []
    tracker = Tracker(make_tiny_weights("paper"))
    with pytest.raises(OSError, match="went away"):
        for result in tracker.track(iterate_pairs()):
            labels.append(result.labels)
            np.testing.assert_array_equal(tracker.probabilities()[1], result.probabilities()[1])
    np.testing.assert_array_equal(
        labels, track_frames(Tracker(make_tiny_weights("paper")), {0: MASKS[0]})
    )


@pytest.mark.parametrize(
    ("frame", "mask", "message"),
    [
        (FRAMES[0], MASKS[0] * 0, "first mask is empty"),
        (FRAMES[0], MASKS[0, :40], "mask is 64x40, but the frame is 64x48"),
        (FRAMES[0], MASKS[0] / 2, "whole, non-negative"),
        (FRAMES[0], -MASKS[0], "whole, non-negative"),
        (FRAMES[0], FRAMES[0], r"ids \[height, width\]"),
        (FRAMES[0], np.arange(48 * 64).reshape(48, 64), "the limit is 255"),
        (FRAMES[0] / 255, MASKS[0], "RGB uint8"),
        (FRAMES[0].transpose(2, 0, 1), MASKS[0], "RGB uint8"),
    ],
)
def test_bad_input_is_refused_and_changes_nothing(frame, mask, message):
    tracker = Tracker(make_tiny_weights("paper"))
    with pytest.raises(InputError, match=message):
        tracker.step(frame, mask)
    assert tracker.state is None and not tracker.object_ids


def test_a_frame_of_another_size_is_refused():
    tracker = Tracker(make_tiny_weights("sam2"))
    tracker.step(FRAMES[0], MASKS[0])
    with pytest.raises(InputError, match="is 64x40, but earlier ones were 64x48"):
        tracker.step(FRAMES[1, :40])


def test_a_budget_too_small_for_another_object_refuses_only_that_object():
    frames, masks = make_box_video(2, ids=(1, 2, 3, 4))
    tracker = Tracker(make_tiny_weights("paper", {"bank.budget": 4 * 12}))
    tracker.step(frames[0], select_object(masks[0], 1, 2, 3))
    with pytest.raises(InputError, match=r"too small for 4 object.*at least 60"):
        tracker.step(frames[1], masks[1])
    assert 4 not in tracker.step(frames[1]) and tracker.object_ids == [1, 2, 3]


def test_limits_are_refused_at_once_with_what_to_change():
    with pytest.raises(InputError, match="16385x2 are too large; the limit is 16384 pixels"):
        Tracker(make_tiny_weights("sam2")).step(
            np.zeros((2, 16385, 3), np.uint8), np.ones((2, 16385))
        )
    tracker = Tracker(make_tiny_weights("paper", {"bank.budget": 10**12}))
    with pytest.raises(InputError, match=r"the bank would take .* GB.*; lower bank\.budget"):
        tracker.step(FRAMES[0], MASKS[0])
    assert tracker.state is None and tracker.frame_count == 0


@both_networks
def test_an_absent_object_is_neither_predicted_nor_memorized_and_comes_back(name):
    tracker = Tracker(make_tiny_weights(name))
    visible_id = int(track_frames(tracker, {0: MASKS[0]}, FRAMES[:3])[-1].max())
    slot, before = (
        visible_id - 1 + tracker.model.network.has_background,
        compiled_step._cache_size(),
    )
    with pytest.raises(InputError, match=f"object {visible_id} is listed in absent, but the mask"):
        tracker.step(FRAMES[3], MASKS[3], absent=[visible_id])
    with pytest.raises(InputError, match="object 9 is not being tracked"):
        tracker.step(FRAMES[3], absent=[9])
    assert visible_id not in tracker.step(FRAMES[3], absent=[visible_id])
    assert not tracker.probabilities()[visible_id].any()
    assert not tracker.step(FRAMES[4], absent=[1, 2]).any()
    assert tracker.state.bank.birth[slot][tracker.state.bank.valid[slot]].max() < 3
    assert visible_id in tracker.step(FRAMES[5])
    assert all(
        np.isfinite(probabilities).all() for probabilities in tracker.probabilities().values()
    )
    assert compiled_step._cache_size() == before


@both_networks
def test_a_restored_tracker_continues_bit_for_bit(name, tmp_path, monkeypatch):
    frames, masks = make_box_video(20, ids=(7, 200))
    input_masks = {
        0: select_object(masks[0], 200),
        3: select_object(masks[3], 7),
        14: select_object(masks[14], 200),
    }
    monkeypatch.chdir(tmp_path)
    save_weights(make_tiny_weights(name), "weights.safetensors")
    uninterrupted = Tracker.load("weights.safetensors")
    track_frames(uninterrupted, input_masks, frames[:11])
    uninterrupted.save("at 11")
    monkeypatch.chdir(tmp_path.parent)
    restored, before = Tracker.restore(tmp_path / "at 11"), compiled_step._cache_size()
    assert (restored.frame_count, restored.object_ids) == (11, [200, 7])
    np.testing.assert_array_equal(restored.state.bank.valid, uninterrupted.state.bank.valid)
    stored = safetensors.numpy.load_file(tmp_path / "at 11")
    assert (
        len(stored["bank/birth"]) == restored.state.bank.size.sum() < restored.state.bank.valid.size
    )
    for t in range(11, 20):
        actual, expected = (
            next(item.track([(frames[t], input_masks.get(t))]))
            for item in (restored, uninterrupted)
        )
        jax.tree.map(np.testing.assert_array_equal, actual.output, expected.output)
        np.testing.assert_array_equal(actual.labels, expected.labels)
    jax.tree.map(
        np.testing.assert_array_equal, vars(restored.snapshot()), vars(uninterrupted.snapshot())
    )
    assert compiled_step._cache_size() == before


def test_a_tracker_that_version_0_2_0_saved_opens_whole():
    """It had taken two frames of `FRAMES`, with `MASKS[0]`."""
    path = Path(__file__).parents[1] / "stored" / "tracker-0.2.0.safetensors"
    restored = Tracker.restore(path, make_tiny_weights("sam2"))
    settings = {"network.zoom": 2.0, "network.precision": "auto"}
    assert restored.model == make_tiny_weights("sam2", settings).model
    assert (restored.frame_count, restored.object_ids) == (2, [1, 2])
    stored = safetensors.numpy.load_file(path)
    tensors = restored.snapshot().tensors
    for name, expected in stored.items():
        if "scenes" not in name:  # what the presence check no longer uses
            actual = tensors[name.replace("pointers/", "")]
            np.testing.assert_array_equal(actual, np.broadcast_to(expected, actual.shape))
    restored._stepper.model = make_tiny_weights("sam2").model  # whose step is compiled already
    assert restored.step(FRAMES[2]).any()


def test_a_tracker_without_objects_is_restored_with_its_settings(tmp_path):
    tracker = Tracker(make_tiny_weights("sam2", {"bank.recent": 2}))
    tracker.step(FRAMES[0])
    tracker.save(tmp_path / "t")
    restored = Tracker.restore(tmp_path / "t", make_tiny_weights("sam2"))
    assert (restored.model, restored.frame_count, restored.state) == (tracker.model, 1, None)


def test_track_never_runs_ahead_of_its_results():
    tracker, frames = Tracker(make_tiny_weights("paper")), iter(FRAMES)
    for index, result in enumerate(tracker.track(itertools.zip_longest(frames, [MASKS[0]]))):
        assert tracker.frame_count == tracker.snapshot().frames == index + 1
        assert list(result.probabilities()) == ([0, 1, 2] if index < 2 else [0, 2])
        if index == 1:
            tracker.remove(1)
        if index == 2:
            break
    assert (tracker.frame_count, len(list(frames))) == (3, len(FRAMES) - 3)


def test_nothing_compiles_after_reserve(tmp_path, caplog):
    weights = make_tiny_weights("sam2")
    tracker, (frames, masks) = Tracker(weights), make_box_video(7, (40, 56), ids=(1, 2, 3))
    tracker.reserve(frames[0].shape, 2)
    assert (tracker.frame_count, tracker.state) == (0, None)
    with jax.log_compiles():
        tracker.step(frames[0], select_object(masks[0], 1))
        tracker.step(frames[1])
        tracker.step(frames[2], select_object(masks[2], 2))
        tracker.step(frames[3], absent=2)
        tracker.remove(1)
        tracker.save(tmp_path / "tracker")
        labels = tracker.step(frames[4])
        assert "Compiling" not in caplog.text
        jax.jit(lambda: 1)()
        assert "Compiling" in caplog.text
    restored = Tracker.restore(tmp_path / "tracker", weights)
    np.testing.assert_array_equal(restored.step(frames[4]), labels)
    np.testing.assert_array_equal(restored.probabilities()[2], tracker.probabilities()[2])


def test_a_wrong_or_damaged_tracker_file_is_named(tmp_path):
    weights, path = make_tiny_weights("sam2"), tmp_path / "my.tracker"

    def assert_refused(message, weights=weights):
        with pytest.raises(InputError, match=rf"my\.tracker: .*{message}"):
            Tracker.restore(path, weights)

    assert_refused("no such file")
    save_weights(weights, path)
    assert_refused("not a saved tracker")
    tracker = Tracker(weights)
    tracker.step(FRAMES[0], MASKS[0])
    tracker.save(path)
    assert_refused("came from no file", None)
    assert_refused("needs other weights", make_tiny_weights("paper"))
    original, saved = path.read_bytes(), read_tracker(path)
    for content, message in [
        *((original[:length], "damaged") for length in (0, 100, -1)),
        (original[:-1] + bytes([original[-1] ^ 1]), "checksum"),
        (original.replace(b"[1, 2]", b"[1, 3]"), "checksum"),
        (original.replace(rb"version\": 3", rb"version\": 4"), "version is 4"),
    ]:
        path.write_bytes(content)
        assert_refused(message)
    write_tracker(path, dataclasses.replace(saved, tensors=saved.tensors | {"new": np.zeros(1)}))
    assert_refused("does not have the arrays")
