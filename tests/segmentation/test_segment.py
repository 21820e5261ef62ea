"""The files that `segment` writes, compared with the results of `Tracker`."""

import json
import threading
import weakref
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

import vos_jax
from data_pipelines.masks import read_mask
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.video.frames import open_video
from data_pipelines.video.overlay import draw_overlay
from tests.helpers.media import (
    encode_image,
    encode_rotated_image,
    make_square_video,
    save_frames,
    save_video,
)
from tests.helpers.tiny import make_tiny_weights
from tests.segmentation.helpers import (
    FRAMES,
    LEFT,
    RIGHT,
    list_names,
    read_labels,
    read_overlay_frames,
    read_tree,
    track_frames,
    write_mask,
)
from vos_jax.cli import demo, main
from vos_jax.tracking.result import Result


def test_files_match_tracker_results(run_segment, weights_path):
    assert run_segment("--soft") == 0
    expected = track_frames(weights_path, FRAMES, {0: LEFT})
    assert expected[1:].any()
    np.testing.assert_array_equal(read_labels(), expected)
    assert list_names("out") == ["masks", "overlay.mp4", "segment.jsonl", "soft", "tracks.csv"]
    assert list_names("out/masks") == list_names("frames")
    with Image.open("out/masks/00003.png") as image:
        assert image.mode == "P"
    assert len(read_overlay_frames()) == len(FRAMES)
    levels = read_labels("out/soft/7")
    assert (levels[expected == 7] >= 127).all() and (levels[expected == 0] <= 128).all()


def test_frames_before_first_mask_are_empty(run_segment, weights_path):
    assert run_segment("--mask-frame", "2", "--no-overlay", "--soft") == 0
    assert not read_labels()[:2].any() and not read_labels("out/soft/7")[:2].any()
    expected = track_frames(weights_path, FRAMES[2:], {0: LEFT})
    np.testing.assert_array_equal(read_labels()[2:], expected)
    assert list_names("out/soft/7") == list_names("frames")
    assert not Path("out/overlay.mp4").exists()


def test_video_file_is_tracked_backward_and_overlay_is_in_order(run_segment, weights_path):
    frames = np.array(list(open_video(save_video(Path("v.mp4"), FRAMES)).iterate_frames()))
    assert run_segment("--mask-frame", "3", "--backward", "--soft", video="v.mp4") == 0
    for part in (np.s_[3::-1], np.s_[3:]):
        expected = track_frames(weights_path, frames[part], {0: LEFT})
        np.testing.assert_array_equal(read_labels()[part], expected)
    assert read_labels("out/soft/7").any(axis=(1, 2)).tolist() == [True] * 6
    errors = abs(read_overlay_frames()[:, None] - frames).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == list(range(6))


@pytest.mark.parametrize("late_id", [200, 255])
def test_late_objects_and_corrections_are_tracked(run_segment, weights_path, late_id):
    late_mask = (RIGHT > 0) * np.uint8(late_id)
    masks = {0: LEFT, 2: late_mask, 4: np.roll(LEFT, 3, axis=1)}
    for index, ids in masks.items():
        write_mask(f"given/{index:05d}.png", ids)
    assert run_segment(mask="given") == 0
    expected = track_frames(weights_path, FRAMES, masks)
    np.testing.assert_array_equal(read_labels(), expected)

    assert run_segment("--backward", mask="given", output="both") == 0
    backward_labels = track_frames(weights_path, FRAMES[2::-1], {0: late_mask, 2: LEFT})[:0:-1]
    is_backward_only = (backward_labels == late_id) & (expected[:2] == 0)
    assert is_backward_only.any()
    expected[:2][is_backward_only] = late_id
    np.testing.assert_array_equal(read_labels("both/masks"), expected)
    np.testing.assert_array_equal(read_mask("both/masks/00001.png").ids, expected[1])


def test_absent_and_removed_objects_are_not_labeled(run_segment, weights_path):
    write_mask("mask.png", LEFT + RIGHT)
    assert run_segment("--absent", "7", "00001", "2", "--remove", "200", "00004") == 0
    tracker, expected = vos_jax.Tracker.load(weights_path), []
    for index, frame in enumerate(FRAMES):
        if index == 4:
            tracker.remove(200)
        mask, absent = None if index else LEFT + RIGHT, [7] if index in (1, 2) else []
        expected.append(tracker.step(frame, mask, absent))
    labels = read_labels()
    np.testing.assert_array_equal(labels, expected)
    assert 7 not in labels[1:3] and 200 not in labels[4:] and 7 in labels[4:]


def test_summary_is_printed_before_weights_are_loaded(run_segment, capsys):
    for name, ids in {"00000": LEFT, "00002": RIGHT, "00004": LEFT[::-1] * (RIGHT == 0)}.items():
        write_mask(f"given/{name}.png", ids)
    write_file_atomically("frames/thumbnail.jpg", encode_image(FRAMES[0], "JPEG"))
    assert run_segment(mask="given", weights="missing.safetensors") == 1
    assert capsys.readouterr().out.splitlines() == [
        "frames: 6 frames, 64x48, 24 fps",
        "ignored, outside the frame series: thumbnail.jpg",
        "object 7: first frame 00000, area 624 pixels (20.3%), 1 correction",
        "object 200: first frame 00002, area 576 pixels (18.8%)",
    ]


@pytest.mark.parametrize("mask_name", ["first.png", "00006.png", "00000.bmp"])
def test_input_mask_is_not_a_frame(run_segment, weights_path, mask_name):
    frame_names = list_names("frames")
    Image.fromarray(LEFT).save(f"frames/{mask_name}")
    assert run_segment("--no-overlay", mask=f"frames/../frames/{mask_name}") == 0
    assert list_names("out/masks") == frame_names
    np.testing.assert_array_equal(read_labels(), track_frames(weights_path, FRAMES, {0: LEFT}))


def test_corrupt_frame_leaves_earlier_masks_and_overlay(run_segment, capsys):
    write_file_atomically("frames/00004.png", encode_image(FRAMES[4])[:150])
    assert run_segment() == 1
    assert "00004.png" in capsys.readouterr().err.splitlines()[-1]
    assert len(read_labels()) == len(read_overlay_frames()) == 4


def test_truncated_video_leaves_masks_up_to_reported_frame(run_segment, capsys):
    path = save_video(Path("v.mkv"), make_square_video(30))
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    assert run_segment(video="v.mkv") == 1
    frame_count = len(read_labels())
    assert f"v.mkv is truncated or damaged at frame {frame_count:05d}" in capsys.readouterr().err
    assert len(read_overlay_frames()) == frame_count


def test_keyboard_interrupt_leaves_complete_masks_and_overlay(run_segment, monkeypatch):
    def interrupt_at_third_frame(progress_bar):
        progress_bar.n += 1
        if progress_bar.n == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr("tqdm.tqdm.update", interrupt_at_third_frame)
    assert run_segment() == 130
    assert len(read_labels()) == len(read_overlay_frames()) == 3


def test_demo_segments_packaged_clip(run_segment, weights_path):
    assert sum(file.stat().st_size for file in demo.DEMO_CLIP_DIRECTORY.iterdir()) < 1e6
    assert main(["demo", "--output", "out", "--weights", weights_path]) == 0
    labels = read_labels()
    assert labels.shape == (48, 480, 854)
    np.testing.assert_array_equal(labels[0], read_mask(demo.DEMO_CLIP_DIRECTORY / "bunny.png").ids)
    assert open_video("out/overlay.mp4").length == 48


@pytest.mark.parametrize(
    "arguments", ["demo", "segment", "segment v.mp4 --mask m.png --output out"]
)
def test_print_config_neither_downloads_nor_writes(run_segment, monkeypatch, capsys, arguments):
    monkeypatch.setattr("vos_jax.weights.sources.resolve_weights_path", pytest.fail)
    expected_tree = read_tree()
    assert main([*arguments.split(), "--print-config", "--config.network.side=768"]) == 0
    settings = json.loads(capsys.readouterr().out)
    assert (settings["network.name"], settings["network.side"]) == ("sam2", 768)
    assert read_tree() == expected_tree


def test_container_memory_limit_bounds_bank(run_segment, monkeypatch, capsys):
    monkeypatch.setattr("vos_jax.tracking.limits._MEMORY_LIMITS", ("missing", "none", "limit"))
    Path("none").write_text("max\n")
    Path("limit").write_text("2000\n")
    assert run_segment() == 1
    assert "1e-06 GB" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "options"), [("paper", ["--config.bank.budget=5e4"]), ("sam2", [])]
)
def test_each_network_segments_from_files_and_resumes(
    run_segment, interrupt_run, capsys, name, options
):
    vos_jax.save_weights(make_tiny_weights(name), "tiny.safetensors")
    interrupt_run("00003.png", *options, weights="tiny.safetensors")
    assert run_segment(*options, weights="tiny.safetensors") == 0
    assert "resumed the forward pass after 3 frames" in capsys.readouterr().err
    expected = track_frames("tiny.safetensors", FRAMES, {0: LEFT})
    assert expected[3:].any()
    np.testing.assert_array_equal(read_labels(), expected)


@pytest.mark.parametrize("name", ["paper", pytest.param("sam2", marks=pytest.mark.slow)])
def test_thirty_objects_start_at_frames_0_5_8_and_13(run_segment, name):
    weights_path = "thirty.safetensors"
    vos_jax.save_weights(make_tiny_weights(name, {"bank.budget": 2000}), weights_path)
    frames, grid = make_square_video(15), np.arange(1, 31).reshape(5, 6).repeat(9, 0).repeat(10, 1)
    grid = np.pad(grid, [(0, 3), (0, 4)])
    new_ids = {0: range(1, 28), 5: [28], 8: [29], 13: [30]}
    masks = {index: grid * np.isin(grid, ids) for index, ids in new_ids.items()}
    save_frames(Path("long"), frames)
    for index, ids in masks.items():
        write_mask(f"given/{index:05d}.png", ids)
    assert run_segment(video="long", mask="given", weights=weights_path) == 0
    labels = read_labels()
    np.testing.assert_array_equal(labels, track_frames(weights_path, frames, masks))
    for index, ids in masks.items():
        np.testing.assert_array_equal(labels[index] * np.isin(labels[index], new_ids[index]), ids)
        assert not np.isin(labels[:index], new_ids[index]).any()


def test_object_starts_after_frame_255(run_segment, weights_path):
    video = open_video(save_video(Path("v.mp4"), make_square_video(262, 16, 16)))
    mask = LEFT[:16, :16]
    write_mask("given/00260.png", mask)
    assert run_segment("--no-overlay", video="v.mp4", mask="given") == 0
    labels = read_labels()
    expected = track_frames(weights_path, video.iterate_frames(), {260: mask})
    np.testing.assert_array_equal(labels, expected)
    assert not labels[:260].any() and (labels[260] == mask).all()


@pytest.mark.parametrize(
    "mask",
    [np.ones_like(LEFT), np.pad(np.uint8([[3, 3]]), [(9, 38), (9, 53)]), (LEFT > 0) * 514],
    ids=["full frame", "two pixels", "id over 255"],
)
def test_unusual_objects_are_tracked(run_segment, weights_path, mask):
    write_mask("mask.png", mask)
    assert run_segment() == 0
    np.testing.assert_array_equal(read_labels()[0], mask)
    np.testing.assert_array_equal(read_labels(), track_frames(weights_path, FRAMES, {0: mask}))


def test_masks_are_named_after_frames_of_any_format(run_segment, weights_path):
    contents = {
        "f_2.png": encode_image(np.dstack([FRAMES[0], np.full_like(LEFT, 255)])),
        "f_9.JPG": encode_rotated_image(FRAMES[1], "JPEG"),
        "f_10.jpeg": encode_image(FRAMES[2, ..., 0], "JPEG"),
    }
    for name, content in (contents | {".DS_Store": b"", "._f_1.jpg": b""}).items():
        write_file_atomically(f"mon été/{name}", content)
    assert run_segment(video="mon été", output="sortie à moi") == 0
    assert list_names("sortie à moi/masks") == ["f_10.png", "f_2.png", "f_9.png"]
    expected = track_frames(weights_path, map(vos_jax.read_frame, contents.values()), {0: LEFT})
    np.testing.assert_array_equal(read_labels("sortie à moi/masks"), expected[[2, 0, 1]])


def test_masks_of_rotated_video_are_upright(run_segment):
    save_video(Path("v.mov"), FRAMES, turn=(90, False))
    write_mask("mask.png", np.rot90(LEFT))
    assert run_segment(video="v.mov") == 0
    assert read_labels().shape == read_overlay_frames().shape[:3] == (6, 64, 48)


def test_4k_frames_give_4k_masks(run_segment):
    mask = LEFT.repeat(45, 0).repeat(60, 1)
    write_mask("mask.png", mask)
    for index in range(2):
        image = Image.fromarray(FRAMES[index]).resize((3840, 2160), 0)
        write_file_atomically(f"4k/{index}.jpg", encode_image(image, "JPEG"))
    assert run_segment("--no-overlay", video="4k") == 0
    first, second = read_labels()
    assert np.array_equal(first, mask) and second.shape == (2160, 3840) and second.max() == 7


def test_overlay_keeps_variable_timing_and_pixel_aspect_ratio(run_segment):
    milliseconds = [0, 40, 80, 1000, 1040, 3000]
    with av.open("v.mp4", "w") as container:
        stream = container.add_stream("libx264", 25, width=64, height=48, pix_fmt="yuv420p")
        stream.codec_context.time_base = Fraction(1, 1000)
        stream.codec_context.sample_aspect_ratio = Fraction(4, 3)
        for image, timestamp in zip(FRAMES, milliseconds, strict=True):
            frame = av.VideoFrame.from_ndarray(image, format="rgb24")
            frame.pts, frame.time_base = timestamp, Fraction(1, 1000)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    assert run_segment("--mask-frame", "3", "--backward", video="v.mp4") == 0
    with av.open("out/overlay.mp4") as container:
        assert container.streams.video[0].sample_aspect_ratio == Fraction(4, 3)
        assert [round(1000 * frame.time) for frame in container.decode(video=0)] == milliseconds


def test_soft_masks_are_written_one_plane_at_a_time(run_segment, monkeypatch):
    planes, live_counts = [], []
    iterate_probabilities = Result.iterate_probabilities

    def count_live_planes(result):
        for object_id, plane in iterate_probabilities(result):
            live_counts.append(sum(reference() is not None for reference in planes))
            planes.append(weakref.ref(plane := plane.copy()))
            yield object_id, plane

    monkeypatch.setattr(Result, "iterate_probabilities", count_live_planes)
    monkeypatch.setattr(Result, "probabilities", pytest.fail)
    write_mask("mask.png", LEFT + RIGHT)
    assert run_segment("--soft", "--no-overlay") == 0
    assert len(planes) == 3 * len(FRAMES) and max(live_counts) <= 1


def test_main_thread_neither_reads_labels_nor_draws(run_segment, monkeypatch):
    label_threads, overlay_threads = set(), set()
    labels_descriptor = Result.labels

    def get_labels(result):
        label_threads.add(threading.current_thread())
        return labels_descriptor.__get__(result, Result)

    def draw_and_record_thread(*arguments):
        overlay_threads.add(threading.current_thread())
        return draw_overlay(*arguments)

    monkeypatch.setattr(Result, "labels", property(get_labels))
    monkeypatch.setattr("vos_jax.segmentation.outputs.draw_overlay", draw_and_record_thread)
    assert run_segment("--mask-frame", "2", "--backward", "--soft") == 0
    assert label_threads and overlay_threads and not label_threads & overlay_threads
    assert threading.main_thread() not in label_threads | overlay_threads
