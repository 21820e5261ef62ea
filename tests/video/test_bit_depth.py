"""High-bit-depth, transparent and HDR frames."""

import io

import av
import cv2
import numpy as np
import pytest
from PIL import Image

from data_pipelines.datasets import open_dataset
from data_pipelines.errors import InputError
from data_pipelines.video.frames import (
    convert_image_to_frame,
    open_video,
    read_frame,
)
from tests.helpers.media import (
    add_video_stream,
    encode_frames,
    encode_image,
    make_square_video,
    save_frames,
    save_image_stack,
)

FRAMES = make_square_video(3)
# A full ramp, on which a square moves. The first frame is a quarter as bright as the others.
GRAYS = np.tile(np.linspace(0, 255, 64).round(), (3, 48, 1))
GRAYS[FRAMES[..., 0] == 230] = 200
GRAYS[0] //= 4


def save_ffv1(path, frames, pixel_format):
    with av.open(path, "w") as container:
        stream = add_video_stream(container, frames[0].shape, "ffv1", pixel_format)
        encode_frames(stream, frames, "rgb48le" if pixel_format == "gbrp16le" else pixel_format)
    return path


def save_tiff_directory(directory, frames):
    directory.mkdir()
    for index, frame in enumerate(frames):
        cv2.imwrite(directory / f"{index}.tif", frame)
    return directory


def read_all_frames(path):
    return np.array(list(open_video(path).iterate_frames()))


@pytest.mark.parametrize("suffix", [".png", ".tif", ".pnm"])
@pytest.mark.parametrize("image", [FRAMES[0], FRAMES[0, ..., 0]], ids=["rgb", "gray"])
@pytest.mark.parametrize("bit_count", [8, 10, 12, 14, 16])
def test_16_bit_file_is_scaled_by_the_bit_depth_of_its_data(bit_count, image, suffix):
    samples = np.rint(np.atleast_3d(image) / 255 * (2**bit_count - 1)).astype(np.uint16)
    content = cv2.imencode(suffix, samples[..., ::-1])[1].tobytes()
    assert (read_frame(content) == np.atleast_3d(image)).all()


def test_dark_12_bit_frame_stays_dark_among_bright_frames(tmp_path):
    for name in ("JPEGImages", "Annotations"):
        (tmp_path / name).mkdir()
    samples = np.rint(GRAYS / 255 * 4095).astype(np.uint16)
    directory = save_frames(tmp_path / "JPEGImages/a", samples)
    (sequence,) = open_dataset("folders", tmp_path)
    for frames in (open_video(directory).iterate_frames(), map(sequence.frame, range(3))):
        np.testing.assert_array_equal(np.array(list(frames))[..., 1], GRAYS)


def test_white_overrides_the_estimated_range(tmp_path):
    Image.fromarray(np.uint16([[0, 819, 1023]])).save(tmp_path / "a.png")
    assert read_frame(tmp_path / "a.png", white=4095)[0, :, 0].tolist() == [0, 51, 64]
    with pytest.raises(InputError, match="white must be a positive number, not 0"):
        read_frame(tmp_path / "a.png", white=0)


@pytest.mark.parametrize(
    ("black", "white", "dtype", "outlier"),
    [
        (29000, 30020, np.uint16, 0),
        (0, 1023, np.uint16, 60000),
        (-1000, 3000, np.int16, -32768),
        (-1e-3, 2e-3, np.float32, np.nan),
        (0, 3, np.float32, np.inf),
        (1e5, 3e5, np.int32, 2e9),
        (2e9, 3e9, np.uint32, 0),
        (-128, 127, np.int8, 127),
        (-1e-3, 2e-3, np.float64, np.nan),
    ],
)
def test_video_has_one_range_that_ignores_outlier_pixels(tmp_path, black, white, dtype, outlier):
    samples = (black + GRAYS / 255 * (white - black)).astype(dtype)
    is_outlier = np.zeros(samples.shape, bool)
    is_outlier[:, 30, 10] = is_outlier[1, 40] = True  # a hot pixel and a defective row
    samples[is_outlier] = outlier
    directory = save_tiff_directory(tmp_path / "frames", samples)
    frames = read_all_frames(directory)
    assert abs(frames[..., 0] - GRAYS)[~is_outlier].max() <= 1
    np.testing.assert_array_equal([read_frame(directory / f"{i}.tif") for i in range(3)], frames)
    cv2.imwritemulti(tmp_path / "stack.tif", list(samples))
    np.testing.assert_array_equal(read_all_frames(tmp_path / "stack.tif"), frames)


@pytest.mark.parametrize(
    ("suffix", "dtype"),
    [(".jp2", np.uint16), (".tif", np.int16), (".tif", np.float32), (".tif", np.float64)],
)
def test_deep_rgb_with_a_narrow_range_keeps_its_precision(tmp_path, suffix, dtype):
    expected = np.dstack([GRAYS[1], 255 - GRAYS[1], GRAYS[0]])
    options = [cv2.IMWRITE_JPEG2000_COMPRESSION_X1000, 1000] * (suffix == ".jp2")
    cv2.imwrite(path := tmp_path / f"0{suffix}", dtype(29000 + expected[..., ::-1]), options)
    np.testing.assert_array_equal(read_all_frames(tmp_path), [expected])
    if suffix == ".jp2":
        with Image.open(path) as image:
            np.testing.assert_array_equal(convert_image_to_frame(image), expected)


@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 65535), (np.uint16, 4095), ("f4", 1)])
def test_min_is_white_tiff_is_not_inverted(tmp_path, dtype, white):
    samples = np.rot90((255 - GRAYS) / 255 * white, axes=(1, 2)).astype(dtype)
    path = save_image_stack(tmp_path / "stack.tif", samples, tiffinfo={262: 0, 274: 6})
    assert abs(read_all_frames(path)[..., 0] - GRAYS).max() <= 1
    content = encode_image(samples[1], "TIFF", tiffinfo={262: 0, 274: 6})
    for frame in (read_frame(content), convert_image_to_frame(Image.open(io.BytesIO(content)))):
        assert abs(frame[..., 0] - GRAYS[1]).max() <= 1


def test_undecodable_tiff_is_refused_with_the_cause():
    content = cv2.imencode(".tif", np.zeros((8, 8, 4), np.float32))[1].tobytes()
    with pytest.raises(InputError, match="a TIFF with 4 float32 channel"):
        read_frame(content)


@pytest.mark.filterwarnings("ignore:Corrupt EXIF")
def test_truncated_float64_stack_is_refused(tmp_path):
    cv2.imwritemulti(path := tmp_path / "stack.tif", list(GRAYS))
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(InputError, match="truncated"):
        open_video(path)


@pytest.mark.parametrize("fill_value", [0, 65535])
def test_fill_value_does_not_flatten_the_contrast(tmp_path, fill_value):
    samples = (29000 + 4 * GRAYS).astype(np.uint16)
    samples[:, 36:] = fill_value
    frames = read_all_frames(save_frames(tmp_path / "frames", samples))
    assert abs(frames[:, :36, :, 0] - GRAYS[:, :36]).max() < 25


@pytest.mark.parametrize("size", [1, 3, 12])
@pytest.mark.parametrize("noise", [0, 10])
def test_small_bright_object_stays_visible(size, noise):
    samples = np.random.default_rng(0).integers(100, 101 + noise, (200, 200), np.uint16)
    samples[:size, 50 : 50 + size] = 3000
    frame = read_frame(encode_image(samples))[..., 0]
    assert frame[0, 50] - np.median(frame) > 100


def test_read_frame_range_follows_changed_files_and_ignores_other_series(tmp_path):
    directory = save_frames(tmp_path / "frames", np.uint16(4 * GRAYS))
    Image.fromarray(np.uint16(257 * GRAYS[1])).save(directory / "calibration.png")
    assert read_frame(directory / "00000.png").max() == 63
    Image.fromarray(np.uint16(16 * GRAYS[1])).save(directory / "00001.png", compress_level=0)
    assert read_frame(directory / "00000.png").max() == 16


def test_normalized_floats_are_scaled_by_one():
    gray = FRAMES[0, ..., 0]
    frame = read_frame(encode_image(gray / np.float32(255), "TIFF"))
    np.testing.assert_array_equal(frame[..., 1], gray)
    overshooting = read_frame(encode_image(np.float32([[0.2, 1.01]]), "TIFF"))
    assert overshooting[0, :, 0].tolist() == [51, 255]


@pytest.mark.parametrize("pixel_format", ["gray16le", "gbrp16le", "gray12le"])
def test_12_bit_data_in_ffv1_uses_the_whole_output_range(tmp_path, pixel_format):
    samples = np.rint(GRAYS / 255 * 4095).astype(np.uint16)
    if pixel_format == "gbrp16le":
        samples = np.stack([samples] * 3, axis=-1)
    frames = read_all_frames(save_ffv1(tmp_path / "v.mkv", samples, pixel_format))
    assert abs(frames - GRAYS[..., None]).max() <= 1


@pytest.mark.parametrize(("black", "white"), [(0, 4095), (16 << 8, 235 << 8)])
def test_16_bit_luma_is_not_clipped_to_the_limited_range(tmp_path, black, white):
    luma = np.rint(black + GRAYS / 255 * (white - black)).astype(np.uint16)
    chroma = np.full_like(luma, 1 << 15)
    path = save_ffv1(tmp_path / "v.mkv", np.stack([luma, chroma, chroma], -1), "yuv444p16le")
    assert abs(read_all_frames(path) - GRAYS[..., None]).max() <= 2


def test_pillow_image_from_a_path_has_the_range_of_its_series(tmp_path):
    samples = np.uint16([GRAYS[0], GRAYS[0] // 8]) * 16
    with Image.open(save_frames(tmp_path / "frames", samples) / "00001.png") as image:
        np.testing.assert_array_equal(convert_image_to_frame(image), read_frame(image.filename))


@pytest.mark.parametrize(("color", "background"), [(0, 255), (255, 0)])
@pytest.mark.parametrize("storage", ["directory", "apng", "ffv1", "webm"])
def test_drawing_on_transparent_frames_is_visible(tmp_path, storage, color, background):
    is_drawn = FRAMES[..., 0] == 230
    is_drawn[0] = False  # an empty frame has the same background as the others
    layers = np.full((*is_drawn.shape, 4), color, np.uint8)
    layers[..., 3] = 255 * is_drawn
    if storage == "directory":
        path = save_frames(tmp_path / "frames", layers)
    elif storage == "apng":
        path = save_image_stack(tmp_path / "v.png", layers)
    elif storage == "ffv1":
        path = save_ffv1(tmp_path / "v.mkv", layers, "bgra")
    else:
        with av.open(path := tmp_path / "v.webm", "w") as container:
            stream = add_video_stream(container, (48, 64), "libvpx-vp9", "yuva420p")
            encode_frames(stream, layers, "rgba")
    expected = np.where(is_drawn, color, background)[..., None]
    assert abs(read_all_frames(path) - expected).mean() < 1


def test_partial_alpha_is_blended_and_unused_alpha_is_ignored():
    assert convert_image_to_frame(Image.new("LA", (1, 1), (0, 51))).tolist() == [[[204] * 3]]
    padded = np.dstack([FRAMES[0], np.zeros((48, 64), np.uint8)])
    np.testing.assert_array_equal(read_frame(encode_image(padded)), FRAMES[0])


def encode_hdr_signal(srgb, transfer):
    """Returns the BT.2100 signal of sRGB colors [..., 3] in [0, 1], with white at 203 nits."""
    linear = np.where(srgb <= 0.04045, srgb / 12.92, ((srgb + 0.055) / 1.055) ** 2.4)
    to_bt2020 = [[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]]
    nits = 203 * linear @ np.transpose(to_bt2020)
    if transfer == "SMPTE2084":
        power = (nits / 10000) ** (2610 / 16384)
        return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    luminance = nits @ [0.2627, 0.6780, 0.0593] / 1000
    scene = nits / 1000 * luminance[..., None] ** (-0.2 / 1.2)
    logarithm = np.log(np.maximum(12 * scene - 0.28466892, 1e-9))
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.17883277 * logarithm + 0.55991073)


@pytest.mark.parametrize("transfer", ["ARIB_STD_B67", "SMPTE2084"], ids=["hlg", "pq"])
def test_hdr_video_is_tone_mapped(tmp_path, transfer):
    colors = np.array([[200, 40, 40], [40, 160, 60], [30, 30, 30], [128] * 3, [255] * 3, [400] * 3])
    signal = encode_hdr_signal(np.tile(colors.repeat(16, axis=0) / 255, (16, 1, 1)), transfer)
    frame = av.VideoFrame.from_ndarray(np.uint16(65535 * signal), format="rgb48le")
    with av.open(tmp_path / "v.mov", "w") as container:
        tags = {"color_trc": av.video.reformatter.ColorTrc[transfer], "color_primaries": 9}
        stream = add_video_stream(container, (16, 96), "libx264", "yuv420p10le", **tags)
        stream.codec_context.colorspace = 9
        frame = frame.reformat(format="yuv420p10le", dst_colorspace="BT2020", dst_color_range=1)
        container.mux([*stream.encode(frame), *stream.encode()])
    decoded = read_all_frames(tmp_path / "v.mov")[0, 8, 8::16].astype(int)
    assert abs(decoded[:4] - colors[:4]).max() <= 6
    assert 230 < decoded[4].min() < decoded[5].min() < 255  # highlights are not clipped
