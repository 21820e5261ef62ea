"""Files that resemble another kind of mask: each is read correctly, or rejected with an option."""

import io

import cv2
import matplotlib.image
import numpy as np
import pytest
from PIL import Image

from data_pipelines.errors import InputError
from data_pipelines.masks import encode_mask, interpret_mask_image, read_mask
from data_pipelines.masks.palette import DEFAULT_PALETTE
from tests.helpers.media import encode_image, encode_rotated_image
from tests.masks.random_masks import (
    RESAMPLERS,
    draw_colors,
    draw_objects,
    has_same_objects,
    make_random_mask_file,
)
from tests.masks.samples import (
    BLACK,
    BOX,
    COLUMNS,
    DISC,
    GREEN,
    NOISE,
    RED,
    ROWS,
    WHITE,
    assert_ids_close,
    blur_pixels,
    make_palette_image,
    paint_shapes,
)

PORTRAIT = ROWS + COLUMNS / 2 > 55  # cut by the image's edge along 41% of the border
YOUTUBE_VOS_COLORS = [BLACK, (236, 95, 103), (249, 145, 87), (250, 200, 99), (153, 199, 148)]
YOUTUBE_VOS_PALETTE = YOUTUBE_VOS_COLORS + [(level,) * 3 for level in range(5, 256)]


def read_ids(image, file_format="PNG", **options):
    return read_mask(encode_image(image, file_format), **options).ids


def assert_same_objects_or_error(content, expected):
    try:
        assert has_same_objects(read_mask(content).ids, expected)
    except InputError as error:
        assert "--mask-format" in str(error)


def test_random_files_give_the_same_objects_or_an_error():
    file_count, error_count = 200, 0
    for seed in range(file_count):
        expected, content, description = make_random_mask_file(seed)
        try:
            mask = read_mask(content)
        except InputError:
            error_count += 1
        else:
            assert has_same_objects(mask.ids, expected), (seed, description)
    assert error_count < 0.05 * file_count


@pytest.mark.parametrize("mode", ["L", "P", "RGB", "RGBA"])
@pytest.mark.parametrize(("level", "size"), [(1, 1), (3, 2), (254, 1), (250, 2), (40, 1), (200, 1)])
def test_faint_residue_is_not_an_object(mode, level, size):
    levels = paint_shapes(0, 255)
    start = 2 if level < 128 else 25
    levels[start : start + size, start : start + size] = level
    np.testing.assert_array_equal(read_ids(Image.fromarray(levels).convert(mode)), DISC)


@pytest.mark.parametrize("value", [1, 200])
def test_residue_in_a_16_bit_binary_mask_is_not_an_object(value):
    values = paint_shapes(0, 65535, dtype=np.uint16)
    values[2, 2] = value
    np.testing.assert_array_equal(read_ids(values), DISC)


def test_faint_line_beside_white_is_an_object():
    levels = paint_shapes(0, 255)
    levels[2:8, 70] = 50
    np.testing.assert_array_equal(read_ids(levels), levels)


def test_tiny_id_beside_a_larger_id_and_void_is_preserved():
    levels = paint_shapes(0, 1, 255)
    levels[2:4, 70:72] = 2
    np.testing.assert_array_equal(read_ids(levels), levels % 255)


def test_void_that_covers_the_border_is_not_the_background():
    levels = np.pad(paint_shapes(0, 1, 2), 20, constant_values=255)
    mask = read_mask(encode_image(levels))
    np.testing.assert_array_equal(mask.ids + 255 * mask.void, levels)


@pytest.mark.parametrize("level", [20, 50, 63, 128])
def test_white_beside_a_gray_level_is_an_object(level):
    np.testing.assert_array_equal(
        read_ids(paint_shapes(0, level, 255)), paint_shapes(0, level, 255)
    )


def test_white_outline_of_a_class_id_is_void():
    outline = (cv2.dilate(np.uint8(DISC), np.ones((7, 7))) > 0) & ~DISC
    mask = read_mask(encode_image(np.uint8(15 * DISC + 255 * outline)))
    np.testing.assert_array_equal(mask.ids, 15 * DISC)
    np.testing.assert_array_equal(mask.void, outline)


def test_small_faint_region_beside_white_requires_a_format():
    levels = paint_shapes(0, 255)
    levels[2:8, 70:76] = 1
    with pytest.raises(InputError, match=r"residue.*--mask-format colors, ids or binary"):
        read_ids(levels)
    np.testing.assert_array_equal(read_ids(levels, mask_format="binary"), DISC)
    np.testing.assert_array_equal(read_ids(levels, mask_format="ids"), levels == 1)


@pytest.mark.parametrize("level", [12, 30])
def test_tiny_dark_stroke_beside_white_requires_a_format(level):
    levels = paint_shapes(0, 255)
    levels[2:8, 70] = level
    with pytest.raises(InputError, match=r"residue.*--mask-format"):
        read_ids(levels)


@pytest.mark.parametrize("pitch", [2, 4])
@pytest.mark.parametrize("mode", ["L", "I;16", "P", "RGB"])
def test_many_tiny_objects_are_preserved(mode, pitch):
    ids = np.zeros((80, 160), np.uint8)
    for index in range(70):
        top, left = (2 + pitch * cell for cell in divmod(index, 35))
        ids[top : top + 2, left : left + 2] = 1 + index
    for index in range(10):
        ids[30:70, 2 + 15 * index : 14 + 15 * index] = 71 + index
    image = make_palette_image(ids, DEFAULT_PALETTE) if mode in "P RGB" else Image.fromarray(ids)
    np.testing.assert_array_equal(read_ids(image.convert(mode)), ids)


@pytest.mark.parametrize(
    "encode",
    [
        encode_mask,
        encode_image,
        lambda ids: encode_mask(ids, has_void=True),
        lambda ids: encode_image(DEFAULT_PALETTE[ids]),
    ],
)
def test_255_objects_have_no_void(encode):
    ids = np.arange(256, dtype=np.uint8).reshape(16, 16).repeat(4, 0).repeat(4, 1)
    mask = read_mask(encode(ids))
    np.testing.assert_array_equal(mask.ids, ids)
    assert not mask.void.any()


@pytest.mark.parametrize("palette", [None, [WHITE, BLACK, RED, RED], np.zeros((256, 3))])
@pytest.mark.parametrize("max_id", [3, 255, 65535])
def test_encoded_ids_round_trip(max_id, palette):
    noise = np.random.default_rng(0).integers(0, max_id + 1, DISC.shape)
    blend = blur_pixels(paint_shapes(0, max_id, dtype=np.uint16))
    for ids in (noise, blend, max_id * DISC, max_id * DISC + BOX, max_id * ~DISC):
        mask = read_mask(encode_mask(ids, palette))
        np.testing.assert_array_equal(mask.ids, ids)
        assert not mask.void.any()


def test_encoded_mask_is_a_small_palette_png():
    content = encode_mask(paint_shapes(0, 1, 255).repeat(8, 0).repeat(8, 1))
    assert Image.open(io.BytesIO(content)).mode == "P"
    assert len(content) < 5000


@pytest.mark.parametrize("quality", [30, 75, 95, 100])
@pytest.mark.parametrize("color", [WHITE, RED, (40, 90, 200), (128, 0, 0)])
def test_jpeg_saved_again_as_png_is_one_object(color, quality):
    jpeg = encode_image(paint_shapes(BLACK, color), "JPEG", quality=quality)
    assert_ids_close(read_ids(Image.open(io.BytesIO(jpeg))), DISC)


@pytest.mark.parametrize("quality", [50, 75, 85, 95])
@pytest.mark.parametrize("object_count", [1, 2])
def test_small_ids_from_a_jpeg_give_the_same_objects_or_an_error(object_count, quality):
    for seed in range(8):
        expected = draw_objects(np.random.default_rng(seed), object_count, 16)
        decoded = np.asarray(
            Image.open(io.BytesIO(encode_image(expected, "JPEG", quality=quality)))
        )
        if len(np.unique(decoded)) < 3:
            continue  # as valid as any other file with two levels
        assert_same_objects_or_error(encode_image(decoded), expected)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_id_that_jpeg_added_requires_a_format(mode):
    expected = np.pad(np.ones((32, 29), np.uint8), [(8, 8), (8, 11)])
    decoded = Image.open(io.BytesIO(encode_image(Image.fromarray(expected).convert(mode), "JPEG")))
    with pytest.raises(InputError, match=r"JPEG.*--mask-format binary"):
        read_ids(decoded)
    assert_ids_close(read_ids(decoded, mask_format="binary"), expected)


@pytest.mark.parametrize(
    ("file_format", "options"), [("JPEG", {}), ("AVIF", {}), ("TIFF", {"compression": "jpeg"})]
)
def test_block_aligned_ids_in_a_lossy_format_require_a_format(file_format, options):
    ids = np.uint8([[0, 0, 0], [0, 2, 0]]).repeat(16, 0).repeat(16, 1)
    content = encode_image(ids, file_format, **options)
    with pytest.raises(InputError, match=r"JPEG.*--mask-format"):
        read_mask(content)
    assert not read_mask(encode_image(0 * ids, file_format, **options)).ids.any()


def test_tiny_ids_from_a_jpeg_are_not_read_as_empty():
    ids = np.zeros((64, 80), np.uint8)
    ids[4:60:6, 4:76:6], ids[4:60:12, 4:76:6] = 1, 2
    with pytest.raises(InputError, match=r"JPEG.*--mask-format"):
        read_ids(Image.open(io.BytesIO(encode_image(ids, "JPEG", quality=98))))


@pytest.mark.parametrize("scale", [1, 2, 4, 8])
def test_ids_on_the_jpeg_grid_are_preserved(scale):
    for seed in range(5):
        ids = draw_objects(np.random.default_rng(seed), 3, 3, (24, 32))
        ids = ids.repeat(scale, 0).repeat(scale, 1)
        np.testing.assert_array_equal(read_ids(ids), ids)


def add_transparent_margin(pixels):
    rgba = np.dstack([pixels, np.pad(np.full(np.subtract(DISC.shape, 4), 255, np.uint8), 2)])
    return rgba * (rgba[..., 3:] > 0)


@pytest.mark.parametrize(
    "image",
    [
        paint_shapes(255, 0),
        paint_shapes(WHITE, BLACK),
        ~DISC,
        make_palette_image(paint_shapes(1, 0), [RED, WHITE]),
        make_palette_image(paint_shapes(1, 0), [BLACK, WHITE]),
        make_palette_image(paint_shapes(1, 0), [RED, WHITE, *DEFAULT_PALETTE[2:]]),
        paint_shapes(16, 235),
        paint_shapes(235, 16),
        paint_shapes((16, 16, 16), (235, 235, 235)),
        add_transparent_margin(paint_shapes(BLACK, WHITE)),
        add_transparent_margin(paint_shapes(BLACK, RED)),
        add_transparent_margin(paint_shapes(WHITE, BLACK)),
        paint_shapes((30, 30, 30), RED),
        paint_shapes(GREEN, RED),
    ],
)
def test_background_need_not_be_zero(image):
    np.testing.assert_array_equal(read_ids(image), DISC)


@pytest.mark.parametrize(
    ("image", "background", "expected"),
    [
        (paint_shapes(RED, BLACK), "red", DISC),
        (paint_shapes(RED, BLACK), "0,0,0", ~DISC),
        (np.uint8(255 * (COLUMNS > 8)), 0, COLUMNS > 8),
        (np.uint8(255 * (COLUMNS > 8)), "#ffffff", COLUMNS <= 8),
        (paint_shapes(1, 2), 1, DISC),
        (paint_shapes(30, 0), 30, DISC),
        (paint_shapes(255, 254, 253), 255, paint_shapes(0, 2, 1)),
        (np.uint8(255 * ~PORTRAIT), "white", PORTRAIT),
        (
            np.pad(np.zeros((50, 71), np.uint8), 5, constant_values=255),
            255,
            np.pad(np.ones((50, 71)), 5),
        ),
        (np.uint8([RED, GREEN])[np.uint8(COLUMNS > 40)], RED, COLUMNS > 40),
    ],
)
def test_ambiguous_background_requires_the_option(image, background, expected):
    with pytest.raises(InputError, match="--mask-background"):
        read_ids(image)
    np.testing.assert_array_equal(read_ids(image, background=background), expected)


@pytest.mark.parametrize(
    "foreground", [PORTRAIT, ROWS > 20, ROWS < 30, COLUMNS > 40, abs(COLUMNS - 40) < 30]
)
def test_large_white_object_may_touch_the_border(foreground):
    np.testing.assert_array_equal(read_ids(np.uint8(255 * foreground)), foreground)


def test_canvas_may_be_smaller_than_its_transparent_margin():
    rgba = paint_shapes((*BLACK, 255), (*WHITE, 255))
    ids = read_ids(np.pad(rgba, [(40, 40), (40, 40), (0, 0)]))
    np.testing.assert_array_equal(ids, np.pad(DISC, 40))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"background": "blakc"}, "not a color"),
        ({"background": "300,0,0"}, "not a color"),
        ({"background": "blue"}, "#0000ff is not one of its colors"),
        ({"mask_format": "rgb"}, "ids, colors, binary"),
        ({"mask_format": "ids", "background": 0}, "takes no background"),
    ],
)
def test_invalid_option_is_rejected(options, message):
    with pytest.raises(InputError, match=message):
        read_ids(paint_shapes(BLACK, RED), **options)


def test_format_overrides_the_inference():
    soft = blur_pixels(paint_shapes(BLACK, RED, GREEN))
    assert_ids_close(read_ids(soft, mask_format="binary"), DISC | BOX)
    levels = paint_shapes(0, 1, 255)
    np.testing.assert_array_equal(read_ids(levels, mask_format="colors"), levels)
    inverted = make_palette_image(paint_shapes(1, 0), [RED, WHITE])
    np.testing.assert_array_equal(read_ids(inverted, mask_format="ids"), ~DISC)


@pytest.mark.parametrize("color_count", [16, 64, 256])
@pytest.mark.parametrize("method", [Image.Quantize.MEDIANCUT, Image.Quantize.FASTOCTREE])
def test_quantized_blur_is_read_by_color(method, color_count):
    image = Image.fromarray(blur_pixels(paint_shapes(BLACK, RED, GREEN)))
    assert_ids_close(read_ids(image.quantize(color_count, method)), paint_shapes(0, 2, 1))


@pytest.mark.parametrize("mode", ["P", "RGB"])
@pytest.mark.parametrize("color", [RED, (200, 30, 30), (128, 0, 0), (90, 160, 230)])
def test_dithered_color_is_one_object(color, mode):
    image = Image.fromarray(paint_shapes(BLACK, color)).convert("P").convert(mode)
    assert_ids_close(read_ids(image), DISC)


@pytest.mark.parametrize(("color", "mode"), [(RED, "1"), ((25, 0, 0), "P")])
def test_color_that_was_dithered_with_the_background_requires_a_format(color, mode):
    image = Image.fromarray(paint_shapes(BLACK, color)).convert(mode)
    with pytest.raises(InputError, match=r"dithered.*--mask-format binary"):
        read_ids(image)
    np.testing.assert_array_equal(read_ids(image, mask_format="binary"), np.asarray(image) > 0)


@pytest.mark.parametrize("colors", [DEFAULT_PALETTE, YOUTUBE_VOS_PALETTE])
@pytest.mark.parametrize("ids", [(0, 1, 2), (0, 4, 2), (1, 0, 3), (0, 3, 255)])
def test_data_set_palette_is_read_by_index(colors, ids):
    indices = paint_shapes(*ids)
    mask = read_mask(encode_image(make_palette_image(indices, colors)))
    np.testing.assert_array_equal(mask.ids + 255 * mask.void, indices)
    assert not mask.colors


@pytest.mark.parametrize("scale", [0.6, 1.5, 4])
@pytest.mark.parametrize("resampler", RESAMPLERS)
@pytest.mark.parametrize("object_id", [2, 3, 10])
def test_interpolated_id_is_one_object(object_id, resampler, scale):
    size = round(81 * scale), round(60 * scale)
    image = Image.fromarray(paint_shapes(0, object_id)).resize(size, RESAMPLERS[resampler])
    ids = read_ids(image)
    assert np.unique(ids).tolist() == [0, object_id]
    assert np.mean(ids > 0) == pytest.approx(DISC.mean(), rel=0.15)


@pytest.mark.parametrize("mode", ["P", "RGB"])
@pytest.mark.parametrize(("object_id", "scale"), [(3, 1.5), (2, 0.44), (2, 0.25), (4, 0.25)])
def test_interpolated_palette_indices_require_a_format(object_id, scale, mode):
    ids = cv2.circle(np.zeros((300, 300), np.uint8), (150, 150), 130, object_id, -1)
    indices = cv2.resize(ids, None, fx=scale, fy=scale)
    image = make_palette_image(indices, DEFAULT_PALETTE).convert(mode)
    with pytest.raises(InputError, match=r"intermediate ids.*--mask-format"):
        read_ids(image)
    np.testing.assert_array_equal(read_ids(image, mask_format="ids"), indices)


def test_blur_that_was_quantized_to_a_label_palette_requires_a_format():
    image = Image.fromarray(blur_pixels(DEFAULT_PALETTE[paint_shapes(0, 1, 2)]))
    palette_image = make_palette_image(np.uint8(DISC), DEFAULT_PALETTE)
    with pytest.raises(InputError, match=r"intermediate ids.*--mask-format"):
        read_ids(image.quantize(palette=palette_image))


def test_thin_palette_objects_on_edges_are_preserved():
    ids = paint_shapes(0, 3, 3)
    cv2.circle(ids, (25, 28), 17, 4)
    ids[19:42, 52] = 1
    np.testing.assert_array_equal(read_ids(make_palette_image(ids, DEFAULT_PALETTE)), ids)


@pytest.mark.parametrize("colormap", ["viridis", "gray", "jet", "tab10", "magma"])
def test_matplotlib_rendering_gives_the_objects(colormap):
    file = io.BytesIO()
    matplotlib.image.imsave(file, paint_shapes(0, 1, 2), cmap=colormap)
    assert has_same_objects(read_mask(file.getvalue()).ids, paint_shapes(0, 1, 2), min_iou=1)


def test_float_tiff_from_0_to_1_gives_the_objects():
    assert_ids_close(read_ids(blur_pixels(np.float32(DISC)), "TIFF"), DISC)
    levels = paint_shapes(0, 0.5, 1, np.float32)
    assert has_same_objects(read_ids(levels, "TIFF"), paint_shapes(0, 1, 2), min_iou=1)


def test_floats_above_1_are_not_merged():
    ids = read_ids(paint_shapes(0, 1, 1.4, np.float32), "TIFF")
    assert has_same_objects(ids, paint_shapes(0, 1, 2), min_iou=1)
    with pytest.raises(InputError, match=r"fractions.*--mask-format"):
        read_ids(paint_shapes(0, 1.5, 2, np.float32), "TIFF")


@pytest.mark.parametrize(
    "samples",
    [
        paint_shapes(0, 0.5, 1, np.float64),
        paint_shapes(0, 7, 1000, np.float64),
        paint_shapes(0, 7, 1000, np.int64),
        paint_shapes(0, 1, 2, np.int8),
        paint_shapes(BLACK, (1, 0, 0), (0, 0.5, 1), np.float32),
    ],
    ids=lambda samples: str(samples.dtype),
)
def test_tiff_of_any_sample_type_gives_the_objects(samples):
    ids = read_mask(cv2.imencode(".tiff", samples)[1].tobytes()).ids
    assert has_same_objects(ids, paint_shapes(0, 1, 2), min_iou=1)


@pytest.mark.parametrize("file_format", ["TIFF", "GIF", "PNG"])
def test_multi_page_mask_is_rejected(file_format):
    first, second = (Image.fromarray(np.uint8(255 * region)) for region in (DISC, BOX))
    with pytest.raises(InputError, match=r"my\.img holds 2 images"):
        read_mask(encode_image(first, file_format, save_all=True, append_images=[second]), "my.img")


@pytest.mark.parametrize("suffix", [".png", ".tiff"])
@pytest.mark.parametrize(
    ("disc", "box", "expected_ids"),
    [
        ((1, 1, 1), (2, 2, 2), (1, 2)),
        ((7, 7, 7), (1000, 1000, 1000), (7, 1000)),
        ((0, 0, 1), (0, 0, 2), (1, 2)),
        ((0, 0, 300), (0, 0, 301), (1, 2)),
        ((65535, 0, 0), (0, 0, 65535), (1, 2)),
        ((0, 0, 1), (0, 0, 65535), (1, 2)),
    ],
)
def test_16_bit_rgb_gives_the_objects(tmp_path, suffix, disc, box, expected_ids):
    path = tmp_path / f"mask{suffix}"
    cv2.imwrite(str(path), paint_shapes(BLACK, disc, box, np.uint16))
    expected = paint_shapes(0, *expected_ids, np.int32)
    np.testing.assert_array_equal(read_mask(path).ids, expected)
    with Image.open(path) as image:
        np.testing.assert_array_equal(interpret_mask_image(image).ids, expected)


@pytest.mark.parametrize("sigma", [1, 4])
@pytest.mark.parametrize("peak", [40, 90, 127, 255])
def test_predicted_probability_is_cut_at_one_half(peak, sigma):
    levels = blur_pixels(paint_shapes(0, peak), sigma)
    np.testing.assert_array_equal(read_ids(levels, is_prediction=True), levels > 127)


def test_predicted_255_in_the_davis_palette_is_an_object():
    image = make_palette_image(paint_shapes(0, 255), DEFAULT_PALETTE)
    np.testing.assert_array_equal(read_ids(image, is_prediction=True), DISC)


def test_pillow_image_follows_the_rules_for_files():
    mask = interpret_mask_image(make_palette_image(paint_shapes(0, 1, 255), DEFAULT_PALETTE))
    np.testing.assert_array_equal(mask.ids, DISC)
    np.testing.assert_array_equal(mask.void, BOX)
    rotated = Image.open(io.BytesIO(encode_rotated_image(paint_shapes(0, 255), "JPEG")))
    assert_ids_close(interpret_mask_image(rotated).ids, DISC)
    assert rotated.size == DISC.shape
    written = Image.open(io.BytesIO(encode_mask(paint_shapes(0, 1, 255))))
    np.testing.assert_array_equal(interpret_mask_image(written).ids, paint_shapes(0, 1, 255))


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_nearest_neighbor_enlargement_of_a_jpeg_is_one_object(mode):
    jpeg = Image.open(io.BytesIO(encode_image(paint_shapes(0, 255), "JPEG"))).convert(mode)
    enlarged = np.asarray(jpeg).repeat(3, 0).repeat(3, 1)
    assert_ids_close(read_ids(enlarged), DISC.repeat(3, 0).repeat(3, 1))


def test_blurred_narrow_part_is_not_another_object():
    foreground = DISC.copy()
    foreground[26:31, 30:75] = True
    assert_ids_close(read_ids(blur_pixels(np.uint8(255 * foreground), 2)), foreground)


def test_one_pixel_of_the_previous_id_at_a_corner_requires_a_format():
    levels = paint_shapes(0, 0, 2)
    levels[19, 53] = 1
    with pytest.raises(InputError, match=r"residue.*--mask-format"):
        read_ids(levels)
    np.testing.assert_array_equal(read_ids(levels, mask_format="ids"), levels)
    levels[19, 52:54] = 1, 2
    np.testing.assert_array_equal(read_ids(levels), levels)


@pytest.mark.parametrize("variant", ["png", "webp", "palette"])
def test_cutout_of_a_photograph_is_one_object(variant):
    texture = cv2.resize(NOISE, None, fx=3, fy=3, interpolation=cv2.INTER_CUBIC)
    foreground = DISC.repeat(3, 0).repeat(3, 1)
    image = Image.fromarray(np.dstack([texture, np.uint8(255 * foreground)]))
    ids = read_ids(image.quantize()) if variant == "palette" else read_ids(image, variant)
    np.testing.assert_array_equal(ids, foreground)


def test_many_tiny_objects_on_a_layer_are_not_a_cutout():
    ids = np.pad(np.arange(1, 101, dtype=np.uint8).reshape(10, 10).repeat(4, 0).repeat(4, 1), 20)
    layer = np.dstack([DEFAULT_PALETTE[ids], np.uint8(255 * (ids > 0))])
    np.testing.assert_array_equal(read_ids(layer), ids)


def test_touching_one_pixel_objects_are_preserved():
    ids = paint_shapes(0, 1)
    ids[2:7, 60:68] = np.arange(2, 42).reshape(5, 8)
    np.testing.assert_array_equal(read_ids(DEFAULT_PALETTE[ids]), ids)


@pytest.mark.parametrize("level", [100, 170])
def test_isolated_soft_dot_with_a_blended_level_is_rejected(level):
    levels = paint_shapes(0, 255)
    levels[5:10, 70:75] = level
    with pytest.raises(InputError, match=r"small object.*--mask-format"):
        read_ids(blur_pixels(levels, 0.7))


@pytest.mark.parametrize("level_count", [3, 4, 6])
def test_wide_bands_of_a_posterized_blur_are_not_objects(level_count):
    soft = blur_pixels(np.float32(np.pad(DISC, 10).repeat(4, 0).repeat(4, 1)), 12)
    levels = np.uint8((soft * (level_count - 1)).round() * 255 / (level_count - 1))
    with pytest.raises(InputError, match="--mask-format"):
        read_ids(levels)
    assert read_ids(levels, mask_format="binary").max() == 1


def test_nested_objects_are_not_a_ramp():
    ids = paint_shapes(0, 1)
    ids[22:34, 19:31] = 2
    np.testing.assert_array_equal(read_ids(ids), ids)


@pytest.mark.parametrize("scale", [1, 40])
@pytest.mark.parametrize("size", [1, 2, 3])
def test_class_of_scattered_dots_is_preserved(size, scale):
    ids = paint_shapes(0, 1)
    for index, (top, left) in enumerate(np.random.default_rng(0).integers(0, 57, (60, 2))):
        ids[top : top + size, left : left + size] = 2 + index % 3
    np.testing.assert_array_equal(read_ids(scale * ids), scale * ids)


@pytest.mark.parametrize("width", [1, 2, 4])
def test_adjacent_stripes_with_consecutive_ids_are_preserved(width):
    ids = np.pad(np.tile(np.arange(1, 13, dtype=np.uint8).repeat(width), (40, 1)), 10)
    np.testing.assert_array_equal(read_ids(ids), ids)


def test_thin_line_on_the_previous_id_is_preserved():
    ids = paint_shapes(0, 1)
    ids[28, 12:38] = 2
    np.testing.assert_array_equal(read_ids(ids), ids)


def test_ring_around_the_next_id_is_preserved():
    ids = paint_shapes(0, 2)
    ids[cv2.erode(np.uint8(DISC), np.ones((11, 11))) > 0] = 3
    np.testing.assert_array_equal(read_ids(ids), ids)


def test_blend_on_one_side_of_a_box_requires_a_format():
    levels = paint_shapes(0, 0, 255)
    levels[19:42, 52] = 128
    with pytest.raises(InputError, match=r"thin line.*--mask-format"):
        read_ids(levels)
    np.testing.assert_array_equal(read_ids(levels, mask_format="colors"), levels)


@pytest.mark.parametrize(
    "boxes",
    [
        [(15, 34, 45, 54), (7, 23, 45, 59), (8, 27, 45, 57)],
        [(14, 28, 35, 59), (12, 26, 14, 36), (26, 27, 11, 29)],
        [(17, 34, 25, 34), (20, 33, 18, 47), (18, 45, 12, 33)],
    ],
)
def test_thin_remainder_of_an_occluded_box_is_not_dropped(boxes):
    ids = np.zeros((48, 64), np.uint8)
    for object_id, (top, bottom, left, right) in enumerate(boxes, 1):
        ids[top:bottom, left:right] = object_id
    assert_same_objects_or_error(encode_image(ids), ids)


@pytest.mark.parametrize("colors", [np.uint8([0, 80, 160, 240]), np.uint8(YOUTUBE_VOS_COLORS)])
def test_thin_object_in_a_blended_color_is_preserved_among_hard_edges(colors):
    ids = paint_shapes(0, 3, 1)
    cv2.ellipse(ids, (25, 28), (17, 17), 0, 200, 320, 2)
    ids[2:5, 50:58] = 2
    assert has_same_objects(read_ids(colors[ids]), ids, min_iou=1)


def test_real_annotations_with_thin_objects_are_read_in_any_colors(shared_data):
    gray_levels = np.arange(0, 256, 36, dtype=np.uint8)
    files = sorted(shared_data.glob("DAVIS17/Annotations/*/schoolgirls/*.png"))[1::12]
    assert files
    for ids in (np.asarray(Image.open(file)) for file in files):
        np.testing.assert_array_equal(read_ids(gray_levels[ids]), gray_levels[ids])


@pytest.mark.parametrize("color_count", [4, 6, 8])
def test_few_quantized_colors_give_the_same_objects_or_an_error(color_count):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        expected = draw_objects(rng, 3, 12)
        image = Image.fromarray(blur_pixels(draw_colors(rng, 0, 3)[expected], 2))
        assert_same_objects_or_error(encode_image(image.quantize(color_count)), expected)


@pytest.mark.parametrize("file_format", ["PNG", "JPEG"])
def test_blurred_hairlines_belong_to_a_single_object(file_format):
    foreground = np.pad(np.uint8(DISC).repeat(3, 0).repeat(3, 1), 8)
    for column in range(20, 240, 40):
        cv2.line(foreground, (80, 90), (column, 190), 1)
    assert has_same_objects(read_ids(blur_pixels(255 * foreground), file_format), foreground)


def test_one_color_at_two_opacities_is_one_object():
    rgb = np.uint8([RED, GREEN])[np.uint8(COLUMNS > 47)]
    alpha = blur_pixels(paint_shapes(0, 255, 255) // np.uint8(1 + (COLUMNS < 25)))
    assert_ids_close(read_ids(np.dstack([rgb, alpha])), paint_shapes(0, 2, 1))


def test_possible_webp_rounding_error_beside_white_requires_a_format():
    content = encode_image(paint_shapes(0, 255, 1), "WEBP", lossless=True)
    with pytest.raises(InputError, match=r"residue.*--mask-format"):
        read_mask(content)
    np.testing.assert_array_equal(read_mask(content, mask_format="binary").ids, DISC)
    np.testing.assert_array_equal(read_mask(content, mask_format="ids").ids, BOX)


@pytest.mark.parametrize("levels", [(0, 100, 101), (0, 201, 199), (0, 20, 255), (0, 235, 255)])
def test_similar_gray_ids_are_preserved(levels):
    np.testing.assert_array_equal(read_ids(paint_shapes(*levels)), paint_shapes(*levels))


def test_consecutive_large_ids_with_thin_objects_are_not_merged():
    ids = paint_shapes(0, 100, 101)
    ids[12:45:4, 20:30], ids[20:40, 55:62:3] = 102, 103
    assert_same_objects_or_error(encode_image(ids), ids)


def test_thin_white_object_on_one_side_of_an_id_is_not_void():
    levels = paint_shapes(0, 0, 50)
    levels[19:42, 72:77] = 255
    np.testing.assert_array_equal(read_ids(levels), levels)


@pytest.mark.parametrize("color", [(255,) * 3, (200,) * 3, RED])
@pytest.mark.parametrize("level", [4, 16, 30])
@pytest.mark.parametrize("residue", [ROWS == 2, (ROWS % 7 == 2) & (COLUMNS % 5 == 2)])
def test_faint_line_or_speckle_of_any_area_is_not_an_object(residue, level, color):
    pixels = paint_shapes(BLACK, color)
    pixels[residue & ~DISC] = level * np.sign(color)
    assert_same_objects_or_error(encode_image(pixels), DISC)


def test_ids_that_a_colormap_made_similar_require_a_format():
    file = io.BytesIO()
    matplotlib.image.imsave(file, paint_shapes(0, 1, 255))
    with pytest.raises(InputError, match=r"close to another.*--mask-format colors"):
        read_mask(file.getvalue())
    ids = read_mask(file.getvalue(), mask_format="colors").ids
    np.testing.assert_array_equal(ids, paint_shapes(0, 1, 2))


def test_inverted_mask_in_a_black_margin_requires_the_background():
    levels = np.pad(paint_shapes(255, 0).repeat(2, 0).repeat(2, 1), 2)
    with pytest.raises(InputError, match="--mask-background"):
        read_ids(levels)


def test_predicted_probabilities_may_cover_the_border():
    levels = blur_pixels(paint_shapes(255, 0))
    np.testing.assert_array_equal(read_ids(levels, is_prediction=True), levels > 127)
