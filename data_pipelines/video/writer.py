"""Writing H.264 video."""

import contextlib
import itertools
from collections.abc import Callable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import cv2
import numpy as np

from data_pipelines.storage.atomic import stage_atomic_write
from data_pipelines.video.base import Video

# FFmpeg's codes. OpenCV converts RGB to limited-range YUV with the BT.601 matrix.
_BT601_MATRIX, _BT709, _LIMITED_RANGE = 6, 1, 1

_TIME_BASE = Fraction(1, 120_000)  # divides the frame durations of all broadcast rates
_X264_OPTIONS = {"preset": "ultrafast", "crf": "23"}
_MP4_OPTIONS = {"movflags": "+faststart"}  # the index comes first, for progressive playback


@contextlib.contextmanager
def open_video_writer(
    path: Path, video: Video | tuple[int, ...], rate: Fraction = Fraction(24)
) -> Iterator[Callable[..., None]]:
    """Opens an H.264 MP4 file for writing.

    The file appears when the block ends, also by an exception, with the images appended until
    then. An odd width or height is padded by one pixel, which 4:2:0 chroma requires.

    Args:
      path: the file to write.
      video: the source, whose size, timing and pixel aspect ratio are kept; or a size [H, W].
      rate: frames per second, if `video` is a size.

    Yields:
      `append(image, index=None)`, which takes RGB uint8 [H, W, 3] and the index of its frame in
      the source; by default the number of images appended before it.
    """
    source = video if isinstance(video, Video) else None
    height, width = video.shape if isinstance(video, Video) else video[:2]
    default_indices = itertools.count()
    last_pts = -1

    def append_image(image: np.ndarray, index: int | None = None) -> None:
        nonlocal last_pts
        default_index = next(default_indices)
        index = default_index if index is None else index
        if height % 2 or width % 2:
            image = np.pad(image, [(0, height % 2), (0, width % 2), (0, 0)], "edge")
        planes = np.asarray(cv2.cvtColor(image, cv2.COLOR_RGB2YUV_I420), np.uint8)
        frame = av.VideoFrame.from_numpy_buffer(planes, format="yuv420p")
        timestamp = source.get_timestamp(index) if source else index / rate
        duration = source.get_duration(index) if source else 1 / rate
        frame.time_base = _TIME_BASE
        frame.pts = last_pts = max(round(timestamp / _TIME_BASE), last_pts + 1)
        frame.duration = max(round(duration / _TIME_BASE), 1)
        container.mux(stream.encode(frame))

    interruption = None
    with (
        stage_atomic_write(path) as partial_path,
        av.open(partial_path.absolute(), "w", format="mp4", options=_MP4_OPTIONS) as container,
    ):
        nominal_rate = (source.rate if source else rate).limit_denominator(1001)
        stream = container.add_stream("libx264", nominal_rate, _X264_OPTIONS)
        encoder = stream.codec_context
        encoder.height, encoder.width = height + height % 2, width + width % 2
        encoder.pix_fmt = "yuv420p"
        encoder.flags |= av.codec.context.Flags.frame_duration  # for the last frame
        encoder.time_base = stream.time_base = _TIME_BASE
        encoder.sample_aspect_ratio = source.pixel_aspect_ratio if source else Fraction(1)
        encoder.colorspace, encoder.color_range = _BT601_MATRIX, _LIMITED_RANGE
        encoder.color_primaries = encoder.color_trc = _BT709
        try:
            yield append_image
        except BaseException as error:
            if not encoder.is_open:  # no image was appended
                raise
            interruption = error
        container.mux(stream.encode())
    if interruption:
        raise interruption
