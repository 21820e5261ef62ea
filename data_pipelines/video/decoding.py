"""Stream selection and decoding with FFmpeg, which by itself conceals damage and truncation."""

import itertools
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.video.reformatter import ColorRange

from data_pipelines.errors import InputError
from data_pipelines.prefetch import get_default_thread_count
from data_pipelines.video.hdr import HDR_TRANSFERS, tone_map_frame
from data_pipelines.video.raw_frame import RawFrame, split_alpha
from data_pipelines.video.transport_stream import flag_damaged_packets

# FFmpeg renders text files as terminal output with these decoders.
_TEXT_CODECS = ("ansi", "bintext", "idf", "xbin")

_STILL_IMAGE = av.stream.Disposition.attached_pic | av.stream.Disposition.timed_thumbnails

# Decoders that report damage identically with frame threads.
_THREADED_CODECS = ("ffv1", "hevc", "libdav1d", "prores", "vp8", "vp9")

# Limited-range black and white in 16 bits.
_YUV_BLACK, _YUV_WHITE = 16 << 8, 235 << 8


class CorruptStreamError(Exception):
    """The stream is damaged or ends early."""


def open_container(path: Path) -> InputContainer:
    """Opens a media file, or raises `InputError`."""
    try:
        # FFmpeg would parse a relative path such as "take:2.mp4" as a protocol and a location.
        return av.open(path.absolute())
    except av.FFmpegError as error:
        raise InputError(f"{path} is not a video, or is truncated: {error.strerror}") from None


def select_video_stream(path: Path) -> int:
    """Returns the index of the highest-resolution stream of `path` that is not a still image."""
    with open_container(path) as container:
        streams = [
            stream
            for stream in container.streams.video
            if stream.codec_context and not stream.disposition & _STILL_IMAGE
        ]
        if not streams:
            raise InputError(f"{path} has no video stream")
        if streams[0].codec_context.name in _TEXT_CODECS:
            raise InputError(f"{path} is a text file, not a video")
        streams.sort(key=lambda stream: -stream.codec_context.width * stream.codec_context.height)
        indices = [stream.index for stream in streams]
    if len(indices) == 1:
        return indices[0]
    # A thumbnail is often an ordinary track of one frame.
    is_moving = (len(list(itertools.islice(iterate_packets(path, i), 2))) == 2 for i in indices)
    return next(itertools.compress(indices, is_moving), indices[0])


def iterate_packets(path: Path, stream_index: int) -> Iterator[av.Packet]:
    """Yields one packet for each frame of a stream, up to the first that cannot be demuxed."""
    with open_container(path) as container:
        try:
            for packet in container.demux(container.streams[stream_index]):
                if packet.size and not packet.is_discard:
                    yield packet
        except av.FFmpegError:  # reported when the frame is decoded
            return


def allows_discontinuities(container: InputContainer) -> bool:
    """Returns whether files of this format can be concatenated, as MPEG-TS segments can."""
    return bool(container.format.flags & av.format.Flags.ts_discont.value)


def create_decoder(stream: av.VideoStream) -> av.VideoCodecContext:
    """Returns the decoder of `stream`, with as many threads as still let it report damage."""
    decoder = stream.codec_context
    metadata = {key.lower(): value for key, value in stream.metadata.items()}
    if metadata.get("alpha_mode") == "1" and decoder.name in ("vp8", "vp9"):
        # Only libvpx decodes the alpha channel of WebM.
        decoder = av.CodecContext.create("libvpx" if decoder.name == "vp8" else "libvpx-vp9", "r")
    # H.264 flags a frame when it conceals damage in it. Slice threads disable that, and frame
    # threads can output a reordered frame before the flag is set.
    is_threaded = decoder.name in _THREADED_CODECS or (
        decoder.name == "h264" and not decoder.has_b_frames
    )
    decoder.thread_type = "FRAME"
    decoder.thread_count = get_default_thread_count() if is_threaded else 1
    return decoder


def decode_stream(
    container: InputContainer, stream: av.VideoStream, rate: Fraction
) -> Iterator[av.VideoFrame]:
    """Yields every frame of `stream`, in presentation order.

    Args:
      container: an open file that has not been demuxed yet.
      stream: one of its video streams.
      rate: the stream's frames per second.

    Raises:
      CorruptStreamError: after the last frame that precedes damage or truncation.
    """
    decoder = create_decoder(stream)
    try:
        packets = _demux_complete_stream(container, stream, rate)
        for packet in _check_packets(packets, container):
            for frame in decoder.decode(packet):
                if frame.is_corrupt:
                    raise CorruptStreamError
                yield frame
    except av.FFmpegError as error:
        raise CorruptStreamError from error


def _demux_complete_stream(
    container: InputContainer, stream: av.VideoStream, rate: Fraction
) -> Iterator[av.Packet]:
    """Yields the packets of `stream`, then raises if the file is shorter than its header says."""
    packet_count = 0
    start, end = 0.0, 0.0  # in seconds, over all streams; audio may start before 0
    for packet in container.demux():
        if packet.pts is not None and packet.time_base:
            time_base = float(packet.time_base)
            start = min(start, packet.pts * time_base)
            end = max(end, (packet.pts + (packet.duration or 0)) * time_base)
        if packet.stream_index == stream.index:
            packet_count += packet.size > 0
            yield packet
    if allows_discontinuities(container) or 0 < stream.frames <= packet_count:
        return  # the former have no duration in their header
    expected_duration = (container.duration or 0) / av.time_base
    if container.format.name == "avi":  # FFmpeg scales a truncated AVI's duration to its size
        expected_duration = float(stream.frames * (stream.time_base or 0))
    if 0 < end - start < expected_duration - max(0.1, 2.5 / rate):
        raise CorruptStreamError


def _check_packets(packets: Iterator[av.Packet], container: InputContainer) -> Iterator[av.Packet]:
    """Yields the `packets` of one stream of `container`, and raises at a corrupt one."""
    if container.format.name == "mpegts":
        flagged_packets = flag_damaged_packets(packets, Path(container.name))
    else:
        flagged_packets = ((packet, packet.is_corrupt) for packet in packets)
    for packet, is_damaged in flagged_packets:
        if is_damaged:
            raise CorruptStreamError
        yield packet


def convert_video_frame(frame: av.VideoFrame) -> RawFrame:
    """Converts a decoded frame to RGB or gray samples, without rotating it."""
    components = frame.format.components
    is_gray = frame.format.name.startswith("gray")
    bit_count = components[0].bits
    if frame.color_trc in HDR_TRANSFERS:
        signal = frame.to_ndarray(format="rgb48le")
        return RawFrame(tone_map_frame(signal, frame.color_trc, frame.color_primaries))
    # YUV of up to 12 bits is graded video, whose black and white are those of its format. Other
    # high-bit-depth formats hold sensor data in an unknown part of their range.
    is_sensor_data = bit_count > (8 if is_gray or frame.format.is_rgb else 12)
    if frame.format.has_palette or any(component.is_alpha for component in components):
        return split_alpha(frame.to_ndarray(format="rgba64le" if is_sensor_data else "rgba"))
    if is_sensor_data and is_gray:
        samples = frame.to_ndarray(format="grayf32le" if bit_count > 16 else "gray16le")
        return RawFrame(samples[..., None])
    if is_sensor_data and not frame.format.is_rgb and frame.color_range != ColorRange.JPEG:
        # FFmpeg would clip luma below the limited range's black, which is all of 12-bit data.
        samples = frame.to_ndarray(format="rgb48le", src_color_range=ColorRange.JPEG)
        scale = np.float32(65535 / (_YUV_WHITE - _YUV_BLACK))
        return RawFrame((samples - np.float32(_YUV_BLACK)) * scale)
    return RawFrame(frame.to_ndarray(format="rgb48le" if is_sensor_data else "rgb24"))


def apply_display_matrix(pixels: np.ndarray, matrix: Iterable[int]) -> np.ndarray:
    """Rotates and mirrors `pixels` [H, W, ...] by FFmpeg's display matrix (a, b, c, d)."""
    a, b, c, d = matrix  # (x, y) is displayed at (ax + cy, bx + dy)
    if abs(b) > abs(a):
        pixels, a, d = pixels.swapaxes(0, 1), c, b
    return np.ascontiguousarray(pixels[:: -1 if d < 0 else 1, :: -1 if a < 0 else 1])
