from fractions import Fraction

import cv2
import numpy as np
import pytest
from PIL import Image

from data_pipelines.errors import InputError
from data_pipelines.video import base
from data_pipelines.video.frames import open_video
from tests.helpers.media import assert_frames_close, make_square_video, save_image_stack

FRAMES = make_square_video(5)


@pytest.mark.parametrize("suffix", ["tif", "avif", "gif", "webp", "png"])
def test_every_page_is_a_frame(tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(base, "_BACKWARD_BUFFER_BYTES", 2 * FRAMES[0].nbytes)
    video = open_video(save_image_stack(tmp_path / f"v.{suffix}", FRAMES))
    assert (video.length, video.shape, video.find_frame_index("00004")) == (5, (48, 64), 4)
    frames = list(video.iterate_frames())
    assert_frames_close(frames, FRAMES)
    np.testing.assert_array_equal(list(video.iterate_frames(3)), frames[3:])
    np.testing.assert_array_equal(list(video.iterate_frames_backward(4)), frames[::-1])
    np.testing.assert_array_equal(list(video.iterate_frames(1, 2)), frames[1::2])
    np.testing.assert_array_equal(list(video.iterate_frames_backward(4, 2)), frames[::-2])


def test_gif_without_durations_or_local_palettes_has_every_frame(tmp_path):
    video = open_video(save_image_stack(tmp_path / "v.gif", FRAMES[..., 0], optimize=False))
    np.testing.assert_array_equal(np.array(list(video.iterate_frames()))[..., 0], FRAMES[..., 0])
    assert video.get_timestamp(4) == Fraction(4, 24)


@pytest.mark.parametrize("suffix", ["gif", "webp", "png", "avif"])
def test_animation_keeps_its_frame_durations(tmp_path, suffix):
    path = save_image_stack(tmp_path / f"v.{suffix}", FRAMES[:3], duration=[50, 1000, 20])
    video = open_video(path)
    assert len(list(video.iterate_frames(2))) == 1
    assert [1000 * video.get_timestamp(index) for index in range(3)] == [0, 50, 1050]


def test_tiff_thumbnail_is_not_a_frame(tmp_path):
    first, thumbnail, second = map(Image.fromarray, [FRAMES[0], FRAMES[0, ::4, ::4], FRAMES[1]])
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    first.save(tmp_path / "v.tif", append_images=[thumbnail, second])
    np.testing.assert_array_equal(list(open_video(tmp_path / "v.tif").iterate_frames()), FRAMES[:2])


@pytest.mark.parametrize(
    ("description", "cause"),
    [
        ("ImageJ=1.54\nimages=4\nframes=4\n", None),
        ('<Pixels SizeC="3" SizeT="4" SizeZ="1">', None),
        ("ImageJ=1.54\nimages=4\nchannels=2\nframes=2\n", "hyperstack of 2 x 2"),
        ('<Pixels SizeC="1" SizeT="2" SizeZ="2">', "hyperstack of 2 x 2"),
        ("ImageJ=1.54\nimages=900\nframes=900\n", "only 4 of its 900"),
    ],
)
def test_tiff_pages_must_be_one_complete_axis(tmp_path, description, cause):
    path = save_image_stack(tmp_path / "v.tif", FRAMES[:4], description=description)
    if cause is None:
        assert open_video(path).length == 4
    else:
        with pytest.raises(InputError, match=rf"v\.tif.*{cause}"):
            open_video(path)


def test_16_bit_color_tiff_keeps_its_low_bits(tmp_path):
    cv2.imwritemulti(tmp_path / "v.tif", list(FRAMES[..., ::-1].astype(np.uint16)))
    np.testing.assert_array_equal(list(open_video(tmp_path / "v.tif").iterate_frames()), FRAMES)


@pytest.mark.filterwarnings("ignore::UserWarning:PIL")
@pytest.mark.parametrize("suffix", ["tif", "avif", "gif", "webp", "png"])
def test_truncated_stack_is_reported(tmp_path, suffix):
    path = save_image_stack(tmp_path / f"v.{suffix}", FRAMES)
    path.write_bytes(path.read_bytes()[: int(0.9 * path.stat().st_size)])
    with pytest.raises(InputError, match=rf"v\.{suffix}"):
        list(open_video(path).iterate_frames())
