"""Frames from a video file, forward or backward."""

import contextlib
import functools
import itertools
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

from data_pipelines.errors import InputError
from data_pipelines.prefetch import map_in_threads
from data_pipelines.video import decoding
from data_pipelines.video.base import Timeline, Video, stop_at_error
from data_pipelines.video.bit_depth import (
    IntensityRange,
    compute_intensity_range,
    select_sampled_indices,
)
from data_pipelines.video.raw_frame import RawFrame

_IDENTITY_MATRIX = (1, 0, 0, 1)


class _PacketSummary(NamedTuple):
    frame_count: int
    has_clock_reset: bool  # if so, a timestamp does not identify a frame


class VideoFile(Video):
    """A file that FFmpeg decodes, with its rotation applied. Frames are named 00000, 00001, ..."""

    def __init__(self, path: Path):
        super().__init__(path, [path])
        self._stream_index = decoding.select_video_stream(path)
        with self._open_stream() as (container, stream):
            rate = stream.average_rate or stream.guessed_rate or self.rate
            self.rate = _convert_to_fraction(rate)
            self.pixel_aspect_ratio = _convert_to_fraction(stream.sample_aspect_ratio or 1)
            time_base = _convert_to_fraction(stream.time_base or 1 / self.rate)
            allows_resets = decoding.allows_discontinuities(container)
        self._timeline: Timeline = Timeline(time_base, self.rate, allows_resets)
        first_frame = next(self._decode_frames(), None)
        if first_frame is None:
            raise InputError(f"{path} holds no frames")
        side_data = first_frame.side_data.get("DISPLAYMATRIX")
        self._display_matrix = _IDENTITY_MATRIX
        if side_data:
            self._display_matrix = np.frombuffer(bytes(side_data), np.int32)[[0, 1, 3, 4]].tolist()
        self.shape = (first_frame.height, first_frame.width)
        if abs(self._display_matrix[1]) > abs(self._display_matrix[0]):
            self.shape, self.pixel_aspect_ratio = self.shape[::-1], 1 / self.pixel_aspect_ratio

    @property
    def length(self) -> int:
        return self._packet_summary.frame_count

    def iterate_frames(self, start: int = 0, step: int = 1) -> Iterator[np.ndarray]:
        frames = enumerate(self._decode_frames())
        return self._render_frames(itertools.islice(frames, start, None, step))

    def iterate_frames_backward(self, start: int, step: int = 1) -> Iterator[np.ndarray]:
        all_pts: list = [frame.pts for frame in itertools.islice(self._decode_frames(), start + 1)]
        is_seekable = (
            None not in all_pts
            and all(pts < next_pts for pts, next_pts in itertools.pairwise(all_pts))
            and not self._packet_summary.has_clock_reset
        )
        for chunk in self._split_backward_chunks(len(all_pts) - 1, step):
            frames: list[av.VideoFrame] = []
            preroll = 0  # MPEG-TS has no index, so a seek can land after the keyframe
            while is_seekable and preroll < chunk.start and not frames:
                expected_pts = [all_pts[index] for index in chunk]
                frames = self._seek_frames(all_pts[chunk.start - preroll], expected_pts, step)
                preroll = 2 * preroll + len(chunk)
            if not frames:
                frames = list(
                    itertools.islice(self._decode_frames(), chunk.start, chunk[-1] + 1, step)
                )
            yield from self._render_frames((index, frames.pop()) for index in reversed(chunk))

    @functools.cached_property
    def _packet_summary(self) -> _PacketSummary:
        """Counts packets, because a header's frame count is often missing or wrong."""
        frame_count, has_clock_reset, previous_dts = 0, False, None
        for packet in decoding.iterate_packets(self.path, self._stream_index):
            frame_count += 1
            if packet.dts is not None:
                has_clock_reset |= previous_dts is not None and packet.dts < previous_dts
                previous_dts = packet.dts
        return _PacketSummary(frame_count, has_clock_reset)

    def _estimate_intensity_range(self) -> IntensityRange | None:
        indices = set(select_sampled_indices(self.length))
        frames = (frame for index, frame in enumerate(self._decode_frames()) if index in indices)
        return compute_intensity_range(stop_at_error(map(decoding.convert_video_frame, frames)))

    @contextlib.contextmanager
    def _open_stream(self) -> Iterator[tuple[av.container.InputContainer, av.VideoStream]]:
        with decoding.open_container(self.path) as container:
            stream = container.streams[self._stream_index]
            assert isinstance(stream, av.VideoStream)
            yield container, stream

    def _decode_frames(self) -> Iterator[av.VideoFrame]:
        """Yields every frame from the first, and records its timestamp."""
        frame_count = 0
        with self._open_stream() as (container, stream):
            try:
                for frame in decoding.decode_stream(container, stream, self.rate):
                    self._timeline.record_frame(frame_count, frame.pts, frame.duration)
                    yield frame
                    frame_count += 1
            except decoding.CorruptStreamError:
                name = self.get_frame_name(frame_count)
                raise InputError(f"{self.path} is truncated or damaged at frame {name}") from None

    def _seek_frames(
        self, seek_pts: int, expected_pts: list[int], step: int
    ) -> list[av.VideoFrame]:
        """Returns the frames with `expected_pts`, `step` apart; none if seeking misses them."""
        frames = []
        with self._open_stream() as (container, stream), contextlib.suppress(av.FFmpegError):
            decoder = decoding.create_decoder(stream)
            container.seek(seek_pts, stream=stream)
            decoded = itertools.chain.from_iterable(map(decoder.decode, container.demux(stream)))
            from_keyframe = itertools.dropwhile(lambda frame: not frame.key_frame, decoded)
            from_start = (frame for frame in from_keyframe if (frame.pts or 0) >= expected_pts[0])
            frames = list(itertools.islice(from_start, 0, step * (len(expected_pts) - 1) + 1, step))
        return frames if [frame.pts for frame in frames] == expected_pts else []

    def _render_frames(self, frames: Iterable[tuple[int, av.VideoFrame]]) -> Iterator[np.ndarray]:
        """Converts indexed frames to RGB in a thread pool, while the next ones are decoded."""

        def render_frame(indexed_frame: tuple[int, av.VideoFrame]) -> np.ndarray:
            index, frame = indexed_frame
            samples, alpha = decoding.convert_video_frame(frame)
            samples = decoding.apply_display_matrix(samples, self._display_matrix)
            if alpha is not None:
                alpha = decoding.apply_display_matrix(alpha, self._display_matrix)
            return self._render_frame(RawFrame(samples, alpha), index)

        return map_in_threads(render_frame, frames)


def _convert_to_fraction(value: av.AVRational | Fraction | int) -> Fraction:
    return Fraction(value.numerator, value.denominator)
