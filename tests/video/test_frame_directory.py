import numpy as np
import pytest
from PIL import Image

from data_pipelines.errors import InputError
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.video.frames import convert_image_to_frame, open_video, read_frame
from data_pipelines.video.series import list_frame_files, sort_frame_names
from tests.helpers.media import (
    assert_frames_close,
    encode_image,
    encode_rotated_image,
    make_square_video,
    save_frames,
    save_image_stack,
)

FRAMES = make_square_video(4)


def list_stems(directory, names):
    """Creates an empty file for each name, and returns the frames' and the other images' stems."""
    for name in names:
        (directory / f"{name}.png").touch()
    return [[file.stem for file in files] for files in list_frame_files(directory)]


def test_directory_is_read_in_natural_order_without_hidden_files(tmp_path):
    directory = tmp_path / "prise de vue é"
    gray = FRAMES[0, ..., 1]
    contents = {
        "f_2.png": encode_image(FRAMES[0]),
        "f_3.JPG": encode_image(FRAMES[1], "JPEG"),
        "f_9.jpeg": encode_image(gray, "JPEG"),
        "f_10.png": encode_image(np.dstack([FRAMES[3], np.full_like(gray, 255)])),
        "f_11.png": encode_image(gray.astype(np.uint16) * 257),
        **dict.fromkeys([".DS_Store", "._f_2.png", "Thumbs.db", "old.png/f_1.png", "f_1.h5"], b"x"),
    }
    for name, content in contents.items():
        write_file_atomically(directory / name, content)
    video = open_video(directory)
    names = [video.get_frame_name(index) for index in range(video.length)]
    assert names == ["f_2", "f_3", "f_9", "f_10", "f_11"]
    frames = np.array(list(video.iterate_frames()))
    assert frames.shape == (5, 48, 64, 3) and frames.dtype == np.uint8
    np.testing.assert_array_equal(frames[3], FRAMES[3])
    np.testing.assert_array_equal(frames[4], np.dstack([gray] * 3))
    np.testing.assert_array_equal(list(video.iterate_frames_backward(3)), frames[3::-1])


@pytest.mark.parametrize("mask_name", ["first.png", "00000.png", "00004.png"])
def test_input_mask_is_never_a_frame(tmp_path, monkeypatch, mask_name):
    for index, frame in enumerate(FRAMES):
        Image.fromarray(frame).save(tmp_path / f"{index:05d}.jpg")
    for name in (mask_name, "thumbnail.png"):
        Image.new("L", (64, 48)).save(tmp_path / name)
    monkeypatch.chdir(tmp_path)
    video = open_video(tmp_path, exclude=[mask_name])
    assert video.ignored_files == (tmp_path / "thumbnail.png",)
    assert_frames_close(video.iterate_frames(), FRAMES)


@pytest.mark.parametrize(
    "names",
    [
        "0.0 0.25 0.5 1.0 10.0",
        "0 0.5 1 1.5",
        "0.05 0.10 0.2",
        "1697040000.033 1697040000.2 1697040001.0",
        "t_-2 t_-1 t_0 t_1",
        "t_-10 t_-9 t_-1",
        "t-2 t-1 t0",
        "t-02 t-01 t+00 t+01",
        "0,0 0,25 0,5 1,0",
        "t_0.0e+00 t_8.0e-03 t_1.2e-02",
        "0.0 5e-05 0.0001",
        "0 1 2 3 4 5 6_last",
        "z=-1.5s z=-0.25s z=0.0s z=0.125s",
        "frame-1 frame-2 frame-10",
        "clip(a)-1 clip(a)-2",
        "page_-000 page_-001 page_-002",
        "take1.8 take1.9 take1.10 take1.11 take2.1",
        "2023-10-09_23.59.59 2023-10-10_00.00.00 2023-10-10_00.00.01",
        "12-00-59.5 12-01-00.25 12-01-00.5",
        "1_walk 2_walk 3_walk 4_run 5_run 6_walk 7_stop",
        "f_1_jpg.rf.9ac4e f_2_jpg.rf.c07b1 f_3_jpg.rf.11f0d f_10_jpg.rf.ab3",
        "part1_8 part1_9 part2_0 part2_1",
        "aa ab ac",
        "clip clip(1) clip(2) clip(10)",
        "clip clip-2 clip-3",
        "img_07 img_07(1) img_07(2)",
    ],
)
def test_every_frame_is_kept_in_time_order(tmp_path, names):
    expected = names.split()
    assert sort_frame_names(reversed(expected)) == expected
    assert list_stems(tmp_path, expected) == [expected, []]


@pytest.mark.parametrize(
    ("pattern", "other_names"),
    [
        ("frame_{}", ["first", "preview2"]),
        ("frame-{}", ["frame", "frame7"]),
        ("clip ({})", ["clip"]),
        ("{:05d}", ["00000_mask", "00003 copy"]),
        ("{:05d}", ["2024-05-01 screenshot", "480p_preview"]),
        ("frame_{}", ["frame_100x100"]),
        ("cam1_{}", ["cam1_mask"]),
        ("frame_{}", ["mask_0", "mask_5"]),
    ],
)
def test_images_outside_the_series_are_reported(tmp_path, pattern, other_names):
    expected = [pattern.format(index) for index in range(12)]
    frames, ignored = list_stems(tmp_path, expected + other_names)
    assert (frames, sorted(ignored)) == (expected, other_names)


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ("left_0 left_1 left_2 right_0 right_1", "3 named like left_0.png.*right_0.png"),
        ("0 1 0_mask 1_mask", "more than one series"),
        ("a b c img1 img2", "more than one series"),
        ("0 00000 00001", "two images for one frame: 0.png and 00000.png"),
    ],
)
def test_ambiguous_directory_is_rejected(tmp_path, names, message):
    with pytest.raises(InputError, match=message):
        list_stems(tmp_path, names.split())


def test_unnumbered_name_precedes_its_duplicates(tmp_path):
    expected = ["clip", *(f"clip ({index})" for index in range(1, 12))]
    assert list_stems(tmp_path, [*expected, "poster"]) == [expected, ["poster"]]


@pytest.mark.parametrize("suffix", ["jfif", "avif", "jp2", "tga", "qoi"])
def test_frames_can_have_any_format_that_pillow_decodes(tmp_path, suffix):
    for index, frame in enumerate(FRAMES[:2]):
        Image.fromarray(frame).save(tmp_path / f"{index}.{suffix}")
    assert_frames_close(open_video(tmp_path).iterate_frames(), FRAMES[:2])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("00002.png", encode_image(FRAMES[2])[:150], r"00002\.png"),
        ("00002.png", encode_image(FRAMES[2, :40]), "frame 00002 is 64x40, but the first .* 64x48"),
        ("00002.jpg", encode_image(FRAMES[2], "JPEG"), "two images for one frame"),
    ],
    ids=["corrupt", "different size", "duplicate"],
)
def test_invalid_frame_is_named(tmp_path, name, content, message):
    directory = save_frames(tmp_path / "frames", FRAMES)
    (directory / name).write_bytes(content)
    with pytest.raises(InputError, match=message):
        list(open_video(directory).iterate_frames())


def test_skipped_frames_are_not_read(tmp_path):
    for index, frame in enumerate(FRAMES):
        (tmp_path / f"{index}.png").write_bytes(b"" if index % 2 else encode_image(frame))
    video = open_video(tmp_path)
    np.testing.assert_array_equal(list(video.iterate_frames(0, 2)), FRAMES[::2])
    np.testing.assert_array_equal(list(video.iterate_frames_backward(2, 2)), FRAMES[2::-2])


def test_directory_of_image_stacks_is_rejected(tmp_path):
    save_image_stack(tmp_path / "stack.tif", FRAMES)
    with pytest.raises(InputError, match=r"stack\.tif holds 4 frames"):
        open_video(tmp_path)


def test_exif_orientation_is_applied(tmp_path):
    (tmp_path / "a.jpg").write_bytes(encode_rotated_image(FRAMES[0], "JPEG"))
    assert_frames_close([read_frame(tmp_path / "a.jpg")], FRAMES[:1])
    with Image.open(tmp_path / "a.jpg") as image:
        assert_frames_close([convert_image_to_frame(image)], FRAMES[:1])


@pytest.mark.parametrize("mode", ["RGB", "YCbCr", "RGBA", "CMYK", "HSV"])
def test_pillow_image_is_converted_to_rgb(mode):
    frame = convert_image_to_frame(Image.fromarray(FRAMES[0]).convert(mode))
    assert frame.dtype == np.uint8
    assert_frames_close([frame], FRAMES[:1])
