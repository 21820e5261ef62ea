import numpy as np
import pytest
from PIL import Image

from data_pipelines.errors import InputError
from data_pipelines.masks import encode_mask, read_mask
from data_pipelines.masks.color_ids import ColorIdMap
from data_pipelines.masks.palette import DEFAULT_PALETTE
from tests.helpers.media import encode_image
from tests.masks.samples import BLACK, GREEN, RED, WHITE, make_palette_image, paint_shapes


def get_shape_ids(annotations, results=()):
    """Returns the video's (disc id, box id) for each file. Only `annotations` add objects."""
    color_map = ColorIdMap()
    masks = [read_mask(content) for content in annotations]
    for mask in masks:
        color_map.add_mask(mask, "annotation.png")
    masks += [read_mask(content, is_prediction=True) for content in results]
    all_ids = [color_map.renumber_mask(mask, "result.png").ids for mask in masks]
    return [(ids[28, 25], ids[30, 62]) for ids in all_ids]


def encode_shapes(*values, file_format="PNG"):
    return encode_image(paint_shapes(*values), file_format)


def encode_indices(disc, box, colors):
    return encode_image(make_palette_image(paint_shapes(0, disc, box), colors))


def test_near_equal_colors_are_one_object():
    files = [encode_shapes(BLACK, color) for color in (RED, (254, 0, 0), (250, 4, 4))]
    files.append(encode_shapes(BLACK, RED, file_format="JPEG"))
    assert get_shape_ids(files) == [(1, 0)] * 4


def test_ids_in_one_channel_are_not_merged():
    files = [encode_shapes(BLACK, (1, 0, 0)), encode_shapes(BLACK, BLACK, (2, 0, 0))]
    assert get_shape_ids(files) == [(1, 0), (0, 2)]


@pytest.mark.parametrize("method", [Image.Quantize.MEDIANCUT, Image.Quantize.FASTOCTREE])
@pytest.mark.parametrize(("first", "second"), [(RED, GREEN), DEFAULT_PALETTE[1:3]])
def test_separately_quantized_files_are_matched_by_color(method, first, second):
    frames = [(first, BLACK), (BLACK, second), (first, second), (second, first)]
    images = (Image.fromarray(paint_shapes(BLACK, *colors)) for colors in frames)
    files = [encode_image(image.quantize(method=method)) for image in images]
    assert get_shape_ids(files) == [(1, 0), (0, 2), (1, 2), (2, 1)]


def test_rgb_in_davis_colors_matches_palette_files():
    all_ids = [(1, 2), (3, 1), (0, 2)]
    rgb_files = [encode_image(DEFAULT_PALETTE[paint_shapes(0, *ids)]) for ids in all_ids]
    palette_files = [encode_indices(*ids, DEFAULT_PALETTE) for ids in all_ids]
    assert get_shape_ids(rgb_files, palette_files) == 2 * all_ids
    assert get_shape_ids(palette_files, rgb_files) == 2 * all_ids


@pytest.mark.parametrize("first_id", [2, 3, 9])
def test_single_davis_color_has_its_palette_id(first_id):
    all_ids = [(0, first_id), (1, first_id), (1, 0)]
    rgb_files = [encode_image(DEFAULT_PALETTE[paint_shapes(0, *ids)]) for ids in all_ids]
    gray_files = [encode_shapes(0, *ids) for ids in all_ids]
    assert get_shape_ids(rgb_files, gray_files) == 2 * all_ids


def test_paint_in_a_davis_color_yields_an_id_that_is_in_use():
    davis_green = (0, 128, 0)
    files = [encode_shapes(BLACK, RED, WHITE), encode_shapes(BLACK, BLACK, davis_green)]
    assert get_shape_ids(files) == [(1, 2), (0, 3)]
    files = [encode_shapes(BLACK, davis_green), encode_shapes(BLACK, davis_green, RED)]
    assert get_shape_ids(files) == [(2, 0), (2, 1)]
    assert get_shape_ids([encode_shapes(WHITE, davis_green)]) == [(1, 0)]


def test_stored_id_is_unknown_if_it_was_assigned_to_another_color():
    color_map = ColorIdMap()
    color_map.add_mask(read_mask(encode_indices(1, 0, [BLACK, (0, 128, 0)])), "first.png")
    assert color_map.has_colors(read_mask(encode_indices(2, 0, DEFAULT_PALETTE)))
    assert not color_map.has_colors(read_mask(encode_indices(2, 1, DEFAULT_PALETTE)))


def test_results_in_a_foreign_palette_are_matched_by_consistent_indices():
    annotations = [encode_mask(paint_shapes(0, 1, 2))]
    result = encode_indices(1, 2, [BLACK, RED, GREEN])
    assert get_shape_ids(annotations, [result]) == [(1, 2), (1, 2)]
    with pytest.raises(InputError, match=r"result\.png: no object .* #00c800"):
        get_shape_ids(annotations, [result, encode_indices(0, 1, [BLACK, GREEN])])


def test_unknown_color_is_rejected():
    with pytest.raises(InputError, match="#00c800"):
        get_shape_ids([encode_shapes(BLACK, RED)], [encode_shapes(BLACK, GREEN)])


@pytest.mark.parametrize(("background", "paint"), [(WHITE, RED), (255, 0), (16, 235), (GREEN, RED)])
def test_frame_filled_with_the_background_color_is_empty(background, paint):
    files = [encode_shapes(background, paint), encode_shapes(background, background)]
    assert get_shape_ids(files) == [(1, 0), (0, 0)]


def test_white_alone_is_the_object_with_level_255():
    files = [encode_shapes(0, 50, 255), encode_shapes(0, 0, 255)]
    result = encode_mask(paint_shapes(0, 0, 255))
    np.testing.assert_array_equal(get_shape_ids(files, [result]), [(50, 255), (0, 255), (0, 255)])
