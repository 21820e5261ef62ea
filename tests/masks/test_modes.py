import io

import numpy as np
import pytest
from PIL import Image

from data_pipelines.errors import InputError
from data_pipelines.masks import encode_mask, read_mask
from data_pipelines.masks.mask import list_values
from data_pipelines.masks.palette import DEFAULT_PALETTE
from tests.helpers.media import encode_image, encode_rotated_image
from tests.masks.samples import (
    BLACK,
    BOX,
    COLUMNS,
    DISC,
    GREEN,
    NOISE,
    RED,
    WHITE,
    assert_ids_close,
    blur_pixels,
    make_palette_image,
    paint_shapes,
)

ONE_OBJECT = {
    "palette 1 bit": encode_image(make_palette_image(paint_shapes(0, 1), [BLACK, RED]), bits=1),
    "palette 4 bit": encode_image(
        make_palette_image(paint_shapes(0, 1), DEFAULT_PALETTE[:16]), bits=4
    ),
    "palette 8 bit": encode_mask(paint_shapes(0, 1)),
    "palette 0 and 255": encode_image(Image.fromarray(paint_shapes(0, 255)).convert("P")),
    "web palette": encode_image(Image.fromarray(paint_shapes(BLACK, WHITE)).convert("P")),
    "palette with white first": encode_image(
        make_palette_image(paint_shapes(1, 0), [WHITE, BLACK])
    ),
    "palette with transparency": encode_image(
        make_palette_image(paint_shapes(1, 0), [RED, GREEN]), transparency=1
    ),
    "gif": encode_image(paint_shapes(0, 255), "GIF"),
    "gray 1": encode_image(paint_shapes(0, 1)),
    "gray 255": encode_image(paint_shapes(0, 255)),
    "1 bit": encode_image(DISC),
    "16 bit 1": encode_image(paint_shapes(0, 1, dtype=np.uint16)),
    "16 bit 255": encode_image(paint_shapes(0, 255, dtype=np.uint16)),
    "16 bit 65535": encode_image(paint_shapes(0, 65535, dtype=np.uint16)),
    "float": encode_image(paint_shapes(0, 1, dtype=np.float32), "TIFF"),
    "rgb white": encode_image(paint_shapes(BLACK, WHITE)),
    "rgb gray": encode_image(paint_shapes(BLACK, (128, 128, 128))),
    "rgb red": encode_image(paint_shapes(BLACK, RED)),
    "rgb red on white": encode_image(paint_shapes(WHITE, RED)),
    "rgba opaque": encode_image(paint_shapes((*BLACK, 255), (*WHITE, 255))),
    "gray plus alpha": encode_image(paint_shapes((0, 255), (255, 255))),
    "layer": encode_image(paint_shapes((*WHITE, 0), (*RED, 255))),
    "layer, translucent brush": encode_image(paint_shapes((*BLACK, 0), (*RED, 90))),
    "layer, black brush": encode_image(paint_shapes((*BLACK, 0), (*BLACK, 255))),
    "layer, gray plus alpha": encode_image(paint_shapes((255, 0), (255, 255))),
    "rotation tag": encode_rotated_image(paint_shapes(0, 255), "PNG"),
}


ONE_SOFT_OBJECT = {
    "blurred": encode_image(blur_pixels(paint_shapes(0, 255))),
    "feathered": encode_image(blur_pixels(paint_shapes(0, 255), 3)),
    "blurred palette": encode_image(
        Image.fromarray(blur_pixels(paint_shapes(0, 255))).quantize(16)
    ),
    "blurred 16 bit": encode_image(blur_pixels(paint_shapes(0, 65535, dtype=np.uint16))),
    "blurred rgb": encode_image(blur_pixels(paint_shapes(BLACK, WHITE))),
    "blurred red": encode_image(blur_pixels(paint_shapes(BLACK, RED))),
    "soft brush": encode_image(
        np.dstack([paint_shapes(RED, RED), blur_pixels(paint_shapes(0, 255))])
    ),
    "cut-out": encode_image(np.dstack([NOISE, paint_shapes(0, 255)])),
    "jpeg": encode_image(paint_shapes(0, 255), "JPEG"),
    "poor jpeg": encode_image(paint_shapes(0, 255), "JPEG", quality=20),
    "rgb jpeg": encode_image(paint_shapes(BLACK, WHITE), "JPEG"),
    "red jpeg": encode_image(paint_shapes(BLACK, RED), "JPEG"),
    "jpeg saved again as png": encode_image(
        Image.open(io.BytesIO(encode_image(paint_shapes(0, 255), "JPEG")))
    ),
    "lossy webp": encode_image(paint_shapes(BLACK, WHITE), "WEBP"),
}


@pytest.mark.parametrize("variant", ONE_OBJECT)
def test_single_object_has_id_1_in_every_mode(variant):
    mask = read_mask(ONE_OBJECT[variant])
    np.testing.assert_array_equal(mask.ids, DISC)
    assert not mask.void.any()


@pytest.mark.parametrize("variant", ONE_SOFT_OBJECT)
def test_soft_edges_create_no_extra_objects(variant):
    mask = read_mask(ONE_SOFT_OBJECT[variant])
    assert_ids_close(mask.ids, DISC)
    assert not mask.void.any()


@pytest.mark.parametrize("ids", [(1, 3), (7, 200), (3, 0), (200, 0), (0, 0)])
@pytest.mark.parametrize(
    "encode",
    [
        encode_mask,
        encode_image,
        lambda ids: encode_image(ids.astype(np.uint16)),
        lambda ids: encode_image(Image.fromarray(ids).convert("P")),
    ],
    ids=["palette", "gray", "16 bit", "gray palette"],
)
def test_stored_ids_are_preserved(ids, encode):
    np.testing.assert_array_equal(
        read_mask(encode(paint_shapes(0, *ids))).ids, paint_shapes(0, *ids)
    )


@pytest.mark.parametrize("ids", [(1, 3), (7, 200), (3, 0)])
@pytest.mark.parametrize("mode", ["LA", "RGB", "RGBA"])
def test_a_label_image_keeps_its_ids_when_it_gains_channels(ids, mode):
    image = Image.fromarray(paint_shapes(0, *ids)).convert(mode)
    np.testing.assert_array_equal(read_mask(encode_image(image)).ids, paint_shapes(0, *ids))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16, np.int32, np.int64])
def test_single_pixel_is_listed_at_any_index(dtype):
    for size in (1, 7, 8, 27):
        for values in 3 + np.eye(size, dtype=dtype):
            np.testing.assert_array_equal(list_values(values[None]), np.unique(values), strict=True)


def test_small_object_in_jpeg_is_rejected():
    rgb = paint_shapes(BLACK, RED)
    rgb[5:10, 70:75] = GREEN
    with pytest.raises(InputError, match="small object"):
        read_mask(encode_image(rgb, "JPEG"))


@pytest.mark.parametrize("ids", [(3, 1000), (257, 514), (514, 0), (1799, 51400), (1, 65535)])
def test_16_bit_ids_round_trip(ids):
    ids = paint_shapes(0, *ids, dtype=np.int32)
    np.testing.assert_array_equal(read_mask(encode_mask(ids)).ids, ids)


def test_void_stays_void_when_an_editor_stretches_a_mask_to_16_bits():
    mask = read_mask(encode_image(paint_shapes(0, 1, 255, dtype=np.uint16) * 257))
    np.testing.assert_array_equal(mask.ids, 257 * DISC)
    np.testing.assert_array_equal(mask.void, BOX)


def test_corrupt_png_is_rejected_or_read_unchanged():
    ids = paint_shapes(0, 1, 2)
    original, error_count = encode_mask(ids, DEFAULT_PALETTE[:3]), 0
    for offset in [*range(50), *range(original.index(b"IDAT") - 8, len(original))]:
        for content in (
            original[:offset],
            original[:offset] + bytes([original[offset] ^ 4]) + original[offset + 1 :],
        ):
            try:
                np.testing.assert_array_equal(read_mask(content, "my.png").ids, ids)
            except InputError as error:
                error_count += "my.png" in str(error)
    assert error_count > 2 * (len(original) - original.index(b"IDAT"))


@pytest.mark.parametrize(
    "encode",
    [
        lambda ids: encode_mask(ids, has_void=True),
        encode_image,
        lambda ids: encode_image(DEFAULT_PALETTE[ids]),
    ],
)
def test_255_beside_other_ids_is_void(encode):
    mask = read_mask(encode(paint_shapes(0, 1, 255)))
    np.testing.assert_array_equal(mask.ids, DISC)
    np.testing.assert_array_equal(mask.void, BOX)


def test_an_annotation_with_only_void_has_no_object():
    mask = read_mask(encode_mask(paint_shapes(0, 255), has_void=True))
    assert not mask.ids.any()
    np.testing.assert_array_equal(mask.void, DISC)


def test_white_beside_a_visible_gray_is_an_object():
    np.testing.assert_array_equal(
        read_mask(encode_image(paint_shapes(0, 128, 255))).ids, paint_shapes(0, 128, 255)
    )


def test_colors_are_numbered_in_order_and_kept():
    mask = read_mask(encode_image(paint_shapes(BLACK, RED, GREEN)))
    np.testing.assert_array_equal(mask.ids, paint_shapes(0, 2, 1))
    written = Image.open(io.BytesIO(encode_mask(mask.ids, mask.palette)))
    assert written.mode == "P"
    np.testing.assert_array_equal(written.convert("RGB"), paint_shapes(BLACK, RED, GREEN))


def test_a_white_object_keeps_its_id_when_it_is_alone_in_a_result():
    palette = read_mask(encode_image(paint_shapes(BLACK, RED, WHITE))).palette
    assert read_mask(encode_mask(paint_shapes(0, 2), palette)).ids.max() == 2


def test_black_paint_beside_a_color_on_a_layer_is_an_object():
    layer = paint_shapes((*BLACK, 0), (*BLACK, 255), (*RED, 255))
    np.testing.assert_array_equal(read_mask(encode_image(layer)).ids, paint_shapes(0, 1, 2))


@pytest.mark.parametrize(
    "encode", [lambda rgb: encode_image(blur_pixels(rgb)), lambda rgb: encode_image(rgb, "JPEG")]
)
def test_blended_colors_stay_two_objects(encode):
    assert_ids_close(read_mask(encode(paint_shapes(BLACK, RED, GREEN))).ids, paint_shapes(0, 2, 1))


@pytest.mark.parametrize(
    "encode", [encode_mask, encode_image, lambda ids: encode_image(DEFAULT_PALETTE[ids])]
)
def test_thirty_objects_of_two_pixels_are_not_classified_as_artifacts(encode):
    ids = paint_shapes(0, 200)
    ids[54:56, 2:62:2] = np.arange(1, 31)
    assert len(np.unique(read_mask(encode(ids)).ids)) == 32


@pytest.mark.parametrize("fill", [1, 255, RED, WHITE])
def test_an_object_may_cover_the_frame(fill):
    assert (read_mask(encode_image(paint_shapes(fill, fill, fill))).ids == 1).all()


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (encode_image(paint_shapes(0, 1, 2), "JPEG"), "JPEG"),
        (encode_image(np.uint8([RED, GREEN])[np.uint8(COLUMNS > 40)]), "--mask-background"),
        (encode_image(NOISE), "photograph"),
        (encode_image(paint_shapes(-3, 2, dtype=np.float32), "TIFF"), "range from -3.0 to 2.0"),
        (b"not an image", "not a readable image"),
        (encode_image(NOISE)[:5000], "truncated"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_error_names_the_file_and_the_cause(content, cause):
    with pytest.raises(InputError, match=rf"my\.png.*{cause}"):
        read_mask(content, "my.png")


def test_real_annotations_read_as_stored(shared_data):
    files = sorted(shared_data.glob("DAVIS/Annotations/480p/*/00000.png"))
    assert files
    for file in files:
        np.testing.assert_array_equal(read_mask(file).ids, Image.open(file))


def test_thin_object_is_preserved_or_rejected():
    rgb = paint_shapes(BLACK, BLACK, RED)
    rgb[20:40, 72] = GREEN
    assert (read_mask(encode_image(rgb)).ids[20:40, 72] == 1).all()
    rgb[20:40, 72], rgb[10:50, 74:77] = BLACK, GREEN
    with pytest.raises(InputError, match="small object"):
        read_mask(encode_image(blur_pixels(rgb, 0.6)))


def test_black_and_white_paint_on_a_transparent_layer_are_two_objects():
    layer = paint_shapes((0, 0, 0, 0), (*BLACK, 255), (*WHITE, 255))
    np.testing.assert_array_equal(read_mask(encode_image(layer)).ids, DISC + 2 * BOX)
