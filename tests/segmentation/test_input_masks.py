"""The ids of a directory of input masks."""

import numpy as np
import pytest
from PIL import Image

from data_pipelines.errors import InputError
from data_pipelines.masks import encode_mask
from data_pipelines.masks.palette import DEFAULT_PALETTE
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.video.frames import open_video
from tests.helpers.media import encode_image, make_square_video, save_video
from vos_jax.segmentation.frame_selection import FrameSelection
from vos_jax.segmentation.input_masks import InputMasks
from vos_jax.segmentation.object_inputs import ObjectInputs
from vos_jax.segmentation.object_options import ObjectOption

SQUARE = np.pad(np.ones((16, 32), np.uint8), 16)


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "v.mp4"
    return open_video(save_video(path, make_square_video(300)))


def open_masks(directory, video, contents_by_index):
    for index, content in contents_by_index.items():
        write_file_atomically(directory / f"{index:05d}.png", content)
    options = [ObjectOption("--mask", str(directory))]
    return ObjectInputs(FrameSelection(video), options, {}, {}, None)


def encode_painted_square(color):
    return encode_image(SQUARE[..., None] * np.array(color, np.uint8))


def encode_davis_mask(ids):
    image = Image.fromarray(ids)
    image.putpalette(DEFAULT_PALETTE.tobytes())
    return encode_image(image)


def test_objects_start_at_first_mask(tmp_path, video):
    ids = {0: 0, 5: 7, 8: 7, 280: 255}
    masks = open_masks(tmp_path, video, {index: encode_mask(SQUARE * ids[index]) for index in ids})
    assert masks.start_indices == {7: 5, 255: 280} and masks.areas == {7: 512, 255: 512}
    assert [mask.frame_index for mask in masks.empty_masks] == [0]
    assert masks.read_input(0) is None and masks.read_input(6) is None
    np.testing.assert_array_equal(masks.read_input(8), SQUARE * 7)


def test_unpadded_number_does_not_name_frame(tmp_path, video):
    write_file_atomically(tmp_path / "1.png", encode_mask(SQUARE))
    with pytest.raises(InputError, match=r"1\.png is named after no frame: .* are 00000 to"):
        InputMasks(tmp_path, video)


def test_color_has_one_id_in_all_files(tmp_path, video):
    red, green, white = (255, 0, 0), (0, 255, 0), (255, 255, 255)
    contents = map(encode_painted_square, [red, green, white, red])
    masks = open_masks(tmp_path, video, dict(enumerate(contents)))
    assert [masks.read_input(index).max() for index in range(4)] == [1, 2, 3, 1]
    np.testing.assert_array_equal(masks.palette[1:4], [red, green, white])


def test_rgb_correction_matches_object_by_color(tmp_path, video):
    contents = {0: encode_mask(SQUARE * 3), 4: encode_painted_square(DEFAULT_PALETTE[3])}
    masks = open_masks(tmp_path, video, contents)
    assert masks.start_indices == {3: 0}
    np.testing.assert_array_equal(masks.read_input(4), SQUARE * 3)


def test_void_is_an_object_only_if_there_is_no_other(tmp_path, video):
    masks = open_masks(tmp_path, video, {4: encode_davis_mask(SQUARE * 255)})
    assert masks.start_indices == {1: 4}
    np.testing.assert_array_equal(masks.read_input(4), SQUARE)
    assert open_masks(tmp_path, video, {0: encode_davis_mask(SQUARE)}).read_input(4) is None


def test_id_of_painted_color_is_rejected_in_another_color(tmp_path, video):
    red_palette = np.uint8([(0, 0, 0), (255, 0, 0)])
    contents = {0: encode_painted_square(red_palette[1]), 4: encode_mask(SQUARE, red_palette)}
    assert open_masks(tmp_path, video, contents).start_indices == {1: 0}
    with pytest.raises(InputError, match=r"8\.png has the id 1"):
        open_masks(tmp_path, video, {8: encode_mask(SQUARE)})
