"""Drawing the overlay, and writing it as a video."""

import itertools
import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pytest

from data_pipelines.masks.palette import DEFAULT_PALETTE
from data_pipelines.storage.atomic import stage_atomic_write, write_file_atomically
from data_pipelines.video.frames import open_video
from data_pipelines.video.overlay import draw_overlay
from data_pipelines.video.writer import open_video_writer
from tests.helpers.media import (
    add_video_stream,
    assert_frames_close,
    encode_frames,
    make_square_video,
    save_frames,
)

FRAMES = make_square_video(5)


def get_outline_colors(object_count, palette=None):
    """Returns the colors [object_count, 3] of ids 1, 2, ..., each drawn as one outline pixel."""
    ids = np.arange(object_count + 1)[None]
    return draw_overlay(np.zeros((*ids.shape, 3), np.uint8), ids, palette)[0, 1:].astype(int)


def copy_video(video, path):
    with open_video_writer(path, video) as append_image:
        for index, frame in enumerate(video.iterate_frames()):
            append_image(frame, index)
    return open_video(path)


def test_overlay_changes_only_the_objects():
    ids = np.zeros((48, 64), np.int32)
    np.testing.assert_array_equal(draw_overlay(FRAMES[0], ids), FRAMES[0])
    ids[30:40, 10:20], ids[30:, 40:] = 2, 1000
    image = draw_overlay(FRAMES[0], ids)
    np.testing.assert_array_equal((image != FRAMES[0]).any(axis=2), ids > 0)
    assert image[30, 15].tolist() == image[35, 10].tolist() == [0, 255, 0]
    assert image[35, 15].tolist() == np.rint(0.6 * FRAMES[0, 35, 15] + [0, 102, 0]).tolist()


@pytest.mark.parametrize(
    "palette",
    [None, np.minimum(DEFAULT_PALETTE, 191)[:22], np.arange(256).repeat(3).reshape(-1, 3)],
    ids=["default", "davis variant", "gray ramp"],
)
def test_every_id_has_a_distinct_color(palette):
    colors = get_outline_colors(255, palette)
    assert len(np.unique(colors, axis=0)) == 255
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(colors[:16], 2)) > 75


@pytest.mark.parametrize(
    "painted", [[[0, 0, 90], [30, 144, 255], [200, 200, 200]], [[128, 0, 0], [255, 0, 0]]]
)
def test_painted_colors_are_kept(painted):
    assert get_outline_colors(len(painted), np.uint8([[0, 0, 0], *painted])).tolist() == painted


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_writer_keeps_variable_timing(tmp_path, suffix):
    with av.open(tmp_path / f"v.{suffix}", "w") as container:
        stream = add_video_stream(container, (48, 64), max_b_frames=0)
        encode_frames(stream, FRAMES, all_pts=[0, 1, 26, 27, 74])
    overlay = copy_video(open_video(tmp_path / f"v.{suffix}"), tmp_path / "overlay.mp4")
    assert_frames_close(overlay.iterate_frames(), FRAMES)
    assert [25 * overlay.get_timestamp(index) for index in range(5)] == [0, 1, 26, 27, 74]
    with av.open(overlay.path) as container, av.open(tmp_path / f"v.{suffix}") as source:
        assert container.duration == source.duration


def test_directory_is_written_at_24_frames_per_second(tmp_path):
    overlay = copy_video(open_video(save_frames(tmp_path / "v", FRAMES)), tmp_path / "overlay.mp4")
    assert (overlay.rate, overlay.length, overlay.pixel_aspect_ratio) == (24, 5, 1)


@pytest.mark.parametrize(("degrees", "expected"), [(0, Fraction(4, 3)), (90, Fraction(3, 4))])
def test_writer_keeps_the_pixel_aspect_ratio(tmp_path, degrees, expected):
    with av.open(tmp_path / "v.mp4", "w") as container:
        stream = add_video_stream(container, (48, 64), sample_aspect_ratio=Fraction(4, 3))
        stream.set_display_rotation(degrees)
        encode_frames(stream, FRAMES)
    overlay = copy_video(open_video(tmp_path / "v.mp4"), tmp_path / "overlay.mp4")
    assert overlay.pixel_aspect_ratio == expected


def test_interrupted_video_of_odd_size_is_playable_h264(tmp_path):
    frames = make_square_video(5, 47, 63)
    path = tmp_path / "overlay.mp4"
    with (
        pytest.raises(KeyboardInterrupt),
        open_video_writer(path, (47, 63), Fraction(30)) as append_image,
    ):
        for frame in frames:
            append_image(frame)
        raise KeyboardInterrupt
    assert list(tmp_path.iterdir()) == [path]
    with av.open(path) as container:
        codec = container.streams.video[0].codec_context
        assert (codec.name, codec.pix_fmt, codec.height, codec.width) == ("h264", "yuv420p", 48, 64)
    assert_frames_close([frame[:47, :63] for frame in open_video(path).iterate_frames()], frames)


def test_failed_write_keeps_the_previous_file(tmp_path):
    write_file_atomically(tmp_path / "a", b"old")
    with pytest.raises(OSError, match="disk full"), stage_atomic_write(tmp_path / "a") as partial:
        partial.write_bytes(b"ne")
        raise OSError("disk full")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [b"old"]


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("is_video", [False, True])
def test_full_disk_error_names_the_file_and_leaves_none(tmp_path, is_video):
    (tmp_path / f".result.{os.getpid()}.partial").symlink_to("/dev/full")
    with pytest.raises(OSError, match=r"No space left on device: .*/result'"):
        if is_video:
            with open_video_writer(tmp_path / "result", (48, 64)) as append_image:
                append_image(FRAMES[0])
        else:
            write_file_atomically(tmp_path / "result", b"new")
    assert not list(tmp_path.iterdir())
