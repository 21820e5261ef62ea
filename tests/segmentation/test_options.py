"""How `segment` assigns masks to frames, and the options that it rejects."""

from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data_pipelines.errors import InputError
from data_pipelines.masks import encode_mask
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.video.frames import open_video
from tests.helpers.media import encode_image, make_square_video, save_video
from tests.segmentation.helpers import FRAMES, LEFT, RIGHT, read_labels, track_frames, write_mask
from vos_jax.cli import main
from vos_jax.segmentation.frame_names import find_frame, find_suggested_frame
from vos_jax.segmentation.mask_files import find_frame_of_file
from vos_jax.segmentation.object_options import assign_frame_names

PADDED_NAMES = [f"{index:05d}" for index in range(25)]


def open_named_frames(directory, names):
    directory.mkdir()
    content = encode_image(FRAMES[0], "JPEG")
    for name in names:
        (directory / f"{name}.jpg").write_bytes(content)
    return open_video(directory)


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """A directory of frames and a video file, both named "take_3", with the same frame names."""
    root = tmp_path_factory.mktemp("videos")
    video_file = open_video(save_video(root / "take_3.mp4", make_square_video(25)))
    return open_named_frames(root / "take_3", PADDED_NAMES), video_file


def test_bad_input_gives_one_error_line(assert_cli_error):
    write_mask("empty.png", 0 * LEFT)
    write_mask("small.png", LEFT[:40])
    write_mask("00003_mask.png", LEFT)
    write_mask("given/first.png", LEFT)
    write_file_atomically("cut.png", encode_mask(LEFT)[:-20])
    assert_cli_error("missing.mp4", video="missing.mp4")
    assert_cli_error("no such mask file or directory: missing.png", mask="missing.png")
    assert_cli_error("empty.png is empty", mask="empty.png")
    assert_cli_error("is 64x40, but the frames of frames are 64x48", mask="small.png")
    assert_cli_error("--mask-frame 00003 or --mask-frame 00000", mask="00003_mask.png")
    assert_cli_error("no frame '6': the frames of frames are 00000 to 00005", "--mask-frame", "6")
    assert_cli_error("first.png is named after no frame", mask="given")
    assert_cli_error("is a directory", "--mask-frame", "00001", mask="given")
    assert_cli_error("frames is both the video and --mask", mask="frames")
    assert_cli_error("there is no object 1; the masks have 7", "--remove", "1", "00002")
    assert_cli_error("no frame '9'", "--absent", "7", "00002", "9")
    assert_cli_error("last frame comes before the first", "--absent", "7", "00002", "00001")
    assert_cli_error("frame 00000 contains the object", "--absent", "7", "00000", "00001")
    assert_cli_error("--backward has nothing to track", "--backward")
    assert_cli_error("--backward has nothing to track", "--backward", "--mask-frame", "0")
    assert_cli_error("cut.png", mask="cut.png")
    assert_cli_error("missing.safetensors")


@pytest.mark.parametrize("url", ["gs://bucket/out", "s3://bucket/out"])
def test_output_url_is_rejected(assert_cli_error, url):
    assert_cli_error(f"--output must be a local path, not the URL {url}", output=url)


@pytest.mark.parametrize(
    ("arguments", "missing"), [("demo", "--output"), ("segment --output out", "VIDEO")]
)
def test_missing_argument_is_usage_error(capsys, arguments, missing):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())
    assert f"arguments are required: {missing}" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name", ["2", "02", "00002", "00002.jpg", "00002.PNG", "frames/00002.jpg", "frames/00002"]
)
def test_frame_is_found_by_name_or_number(videos, name):
    assert [find_frame(video, name) for video in videos] == [2, 2]


@pytest.mark.parametrize("name", ["2.5", "2.5.jpg", "2.5s", "-2", "25", "2,3", "0:02", "two", ""])
def test_invalid_frame_name_is_rejected(videos, name):
    for video in videos:
        with pytest.raises(InputError, match="there is no frame"):
            find_frame(video, name)


@pytest.mark.parametrize(
    ("frame_names", "name", "expected_index"),
    [
        (["00001", "00002", "00003"], "2", 1),
        (["cam2_0000_v1", "cam2_0005_v1", "cam2_0010_v1"], "10", 2),
        (["2.00", "2.50", "3.00"], "2.5", 1),
        (["2.00", "2.50", "3.00"], "3", 2),
        (["t_-2", "t_-1", "t_0", "t_1"], "-1", 1),
        (["t_-2", "t_-1", "t_0", "t_1"], "1", 3),
        (["f1_t0.5", "f2_t0.75", "f3_t1.25"], "2", 1),
    ],
)
def test_frame_number_is_the_number_in_its_name(tmp_path, frame_names, name, expected_index):
    assert find_frame(open_named_frames(tmp_path / "v", frame_names), name) == expected_index


@pytest.mark.parametrize(
    ("frame_names", "message"),
    [(["t_-2", "t_-1", "t_0"], "no frame '2'"), (["f2_t1", "f3_t2"], "may be f2_t1 or f3_t2")],
)
def test_frame_number_that_is_missing_or_ambiguous_is_rejected(tmp_path, frame_names, message):
    with pytest.raises(InputError, match=message):
        find_frame(open_named_frames(tmp_path / "v", frame_names), "2")


@pytest.mark.parametrize(
    "mask_name",
    [
        *("00002", "0002", "2", "00002_mask", "mask_00002", "mask-2", "mask002", "Frame2", "f2"),
        *("frame_2_mask", "take_3_0002", "obj1_frame2", "00002.jpg", "00002 (1)", "swan.002"),
        *("img2", "image2_mask"),
    ],
)
def test_mask_name_suggests_frame(videos, mask_name):
    assert [find_suggested_frame(video, mask_name) for video in videos] == [2, 2]


def test_directory_name_suggests_frame_unless_the_file_has_a_number(videos):
    with pytest.raises(InputError, match="--mask-frame 00002 or"):
        find_frame_of_file(Path("00002/mask.png"), videos[0], None, 0)
    for path in ("00002/00000.png", "00000/mask.png", "run2/mask.png", "2/mask.png"):
        assert find_frame_of_file(Path(path), videos[0], None, 0) == 0


@pytest.mark.parametrize(
    "mask_name",
    [
        *(
            "first",
            "00000",
            "0",
            "frame0",
            "00000_mask",
            "00000_2",
            "mask2",
            "mask_v2",
            "sam2_mask",
        ),
        *("object_1", "cam_2", "mask (1)", "take_3", "take_3_mask", "mask_16bit", "mask_4k"),
        *("IMG_4521", "mask_2026-01-08"),
    ],
)
def test_mask_name_suggests_no_later_frame(videos, mask_name):
    assert [find_suggested_frame(video, mask_name) for video in videos] == [None, None]


def test_mask_name_is_compared_with_frame_names(tmp_path):
    video = open_named_frames(tmp_path / "v", ["img1", "img2", "img3"])
    names = ["img1_mask", "001", "img3_mask", "003"]
    assert [find_suggested_frame(video, name) for name in names] == [None, None, 2, 2]


@pytest.mark.parametrize(
    "options",
    [
        "--mask mask.png --mask-frame 0 --mask late.png --mask-frame 2",
        "--mask-frame 2 --mask late.png --mask-frame 0 --mask mask.png",
        "--mask given --mask late.png --mask-frame 2",
    ],
)
def test_repeated_masks_are_all_used(run_segment, weights_path, options):
    write_mask("late.png", RIGHT)
    write_mask("given/00000.png", LEFT)
    assert run_segment("--no-overlay", *options.split(), mask=None) == 0
    expected = track_frames(weights_path, FRAMES, {0: LEFT, 2: RIGHT})
    np.testing.assert_array_equal(read_labels(), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--mask late.png", "two masks are for frame 00000: mask.png and late.png"),
        ("--mask late.png --mask-frame 2", "two masks are for frame 00002"),
        ("--mask-frame 1 --mask-frame 2", "each of --mask-frame 1 and 2"),
        ("--mask late.png --mask-frame 1 --mask-frame 2", "each of --mask-frame 1 and 2"),
        ("--mask-frame 1 --mask late.png --mask-frame 2 --mask mask.png", "each of --mask-frame"),
    ],
)
def test_ambiguous_repeated_options_are_rejected(assert_cli_error, options, message):
    write_mask("late.png", RIGHT)
    assert_cli_error(message, *options.split())


def test_single_mask_frame_applies_to_all_options():
    arguments = [("--point", "1,1"), ("--mask-frame", "2"), ("--box", "0,0,9,9")]
    assert [option.frame_name for option in assign_frame_names(arguments)] == ["2", "2"]


def test_empty_correction_is_rejected_unless_object_is_absent(run_segment, assert_cli_error):
    for index, ids in {0: 0 * LEFT, 1: LEFT, 3: 0 * LEFT}.items():
        write_mask(f"given/{index:05d}.png", ids)
    assert_cli_error("00003.png is empty, but object 7 is tracked", mask="given")
    assert_cli_error("pass --absent 7 00000 00000", "--backward", mask="given")
    assert run_segment("--absent", "7", "3", "3", "--no-overlay", mask="given") == 0
    assert read_labels().any(axis=(1, 2)).tolist() == [False, True, True, False, True, True]


def test_gif_among_masks_is_used(run_segment, weights_path):
    write_mask("given/00002.png", RIGHT)
    Image.fromarray(255 * (LEFT > 0).astype(np.uint8)).save("given/00000.gif")
    Path("given/00002.json").write_text("{}")
    assert run_segment("--no-overlay", mask="given") == 0
    expected = track_frames(weights_path, FRAMES, {0: LEFT > 0, 2: RIGHT})
    np.testing.assert_array_equal(read_labels(), expected)


def test_non_image_named_after_frame_is_rejected(assert_cli_error):
    write_mask("given/00000.png", LEFT)
    np.save("given/00002.npy", RIGHT)
    assert_cli_error("00002.npy is named after a frame, but is not an image", mask="given")


@pytest.mark.parametrize(
    ("options", "expected_ids"),
    [
        ([], LEFT + RIGHT),
        (["--mask-format", "binary"], (LEFT + RIGHT) > 0),
        (["--mask-format", "binary", "--mask-background", "200"], RIGHT == 0),
    ],
)
def test_mask_options_are_passed_to_reader(run_segment, options, expected_ids):
    write_file_atomically("mask.png", encode_image(LEFT + RIGHT))
    assert run_segment("--no-overlay", *options) == 0
    np.testing.assert_array_equal(read_labels()[0], expected_ids)


def test_invalid_mask_options_are_rejected(assert_cli_error):
    assert_cli_error("'rle' is not one of ids, colors, binary", "--mask-format", "rle")
    assert_cli_error("apply only to --mask", "--mask-format", "ids", "--point", "3,3", mask=None)
