"""Small videos and images for the tests of files and commands."""

import io

import av
import numpy as np
from PIL import Image


def make_square_video(count, height=48, width=64):
    """Returns frames [count, H, W, 3] of a red square that crosses a smooth background."""
    rows, columns = np.mgrid[:height, :width]
    frames = np.tile(np.dstack([rows, 2 * columns, 3 * rows]).astype(np.uint8), (count, 1, 1, 1))
    for index, frame in enumerate(frames):
        top, left = 4 + 2 * (index // 8), 4 + 4 * (index % 8)
        frame[top : top + 16, left : left + 16] = (230, 40, 40)
    return frames


def add_video_stream(container, shape, codec="libx264", pixel_format="yuv420p", **attributes):
    """Adds a stream of size `shape` at 25 frames per second. `attributes` are the encoder's."""
    stream = container.add_stream(codec, 25)
    encoder = stream.codec_context
    encoder.height, encoder.width = shape[:2]
    encoder.pix_fmt, encoder.gop_size = pixel_format, 6
    if codec.startswith("mpeg"):  # the default bit rate blurs the square
        encoder.qmax = 2
    for name, value in attributes.items():
        setattr(encoder, name, value)
    return stream


def encode_frames(stream, frames, source_format="rgb24", all_pts=None):
    """Encodes and muxes `frames`, arrays in `source_format`, and flushes the encoder."""
    for index, pixels in enumerate(frames):
        frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), format=source_format)
        frame.pts = index if all_pts is None else all_pts[index]
        stream.container.mux(stream.encode(frame))
    stream.container.mux(stream.encode())


def save_video(path, frames, codec="libx264", pixel_format="yuv420p", turn=None, **options):
    """Writes RGB `frames`. `turn` is the display matrix: (degrees counterclockwise, mirrored)."""
    with av.open(path, "w", options=options) as container:
        stream = add_video_stream(container, frames[0].shape, codec, pixel_format)
        if turn:
            stream.set_display_rotation(turn[0], hflip=turn[1])
        encode_frames(stream, frames)
    return path


def save_frames(directory, frames):
    """Creates `directory` with `frames` as 00000.png, 00001.png, ..."""
    directory.mkdir()
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / f"{index:05d}.png")
    return directory


def save_image_stack(path, frames, **options):
    """Writes `frames` as the pages of one image file."""
    first_image, *other_images = map(Image.fromarray, frames)
    first_image.save(path, save_all=True, append_images=other_images, **options)
    return path


def encode_image(image, file_format="PNG", **options):
    """Returns an array or a Pillow image as a file's content."""
    file = io.BytesIO()
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file, file_format, **options)
    return file.getvalue()


def encode_rotated_image(array, file_format):
    """Returns a file that stores `array` rotated, with the EXIF orientation that restores it."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return encode_image(np.rot90(array), file_format, exif=exif, quality=100)


def assert_frames_close(decoded, expected):
    """Asserts that each decoded frame is near its expected frame, and nearer than to any other."""
    decoded = np.array(list(decoded), np.int16)
    assert decoded.shape == expected.shape
    assert abs(decoded - expected).mean() < 5
    errors = abs(decoded[:, None] - expected).mean(axis=(2, 3, 4))
    assert errors.argmin(axis=1).tolist() == list(range(len(expected)))
