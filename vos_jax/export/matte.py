"""Writes the objects on a transparent background, as PNG frames or as a ProRes 4444 video."""

from collections.abc import Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.reformatter import ColorRange, Colorspace
from PIL import Image

from data_pipelines.images import encode_png
from vos_jax.export.results import SegmentResults

_TIME_BASE = Fraction(1, 120_000)  # divides the frame durations of all broadcast rates
_BT709 = 1  # FFmpeg's code for the matrix, the primaries and the transfer function
_PIXEL_FORMAT = "yuva444p10le"


def write_matte_frames(results: SegmentResults, directory: Path) -> None:
    """Writes an RGBA PNG for each frame."""
    for frame, matte in zip(results.frames, _iterate_mattes(results), strict=True):
        png = encode_png(Image.fromarray(matte), compress_level=1)
        (directory / f"{frame.name}.png").write_bytes(png)


def write_matte_video(results: SegmentResults, path: Path) -> None:
    """Writes a QuickTime file with the source's timing. ProRes stores alpha without loss."""
    video = results.video
    with av.open(path.absolute(), "w", format="mov") as container:
        rate = video.rate.limit_denominator(1001)
        stream = container.add_stream("prores_ks", rate, {"profile": "4444"})
        assert isinstance(stream, av.VideoStream)
        encoder = stream.codec_context
        encoder.height, encoder.width = results.shape
        encoder.pix_fmt, encoder.sample_aspect_ratio = _PIXEL_FORMAT, video.pixel_aspect_ratio
        encoder.time_base = stream.time_base = _TIME_BASE
        encoder.flags |= av.codec.context.Flags.frame_duration  # for the last frame
        encoder.colorspace = encoder.color_primaries = encoder.color_trc = _BT709
        for position, matte in enumerate(_iterate_mattes(results)):
            frame = av.VideoFrame.from_ndarray(matte, format="rgba").reformat(
                format=_PIXEL_FORMAT,
                dst_colorspace=Colorspace.ITU709,
                dst_color_range=ColorRange.MPEG,
            )
            frame.time_base = _TIME_BASE
            frame.pts = round(video.get_timestamp(position) / _TIME_BASE)
            frame.duration = round(video.get_duration(position) / _TIME_BASE)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())


def _iterate_mattes(results: SegmentResults) -> Iterator[np.ndarray]:
    """Yields RGBA uint8 [H, W, 4]. All channels of the background are 0."""
    for _, masks, image in results.iterate_images():
        opaque_image = np.dstack([image, np.full(results.shape, 255, np.uint8)])
        yield opaque_image * (masks.labels > 0)[..., None]
