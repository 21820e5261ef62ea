"""Frames from a multi-page TIFF or an animated image."""

import itertools
from collections.abc import Iterable, Iterator
from fractions import Fraction
from pathlib import Path

import numpy as np
from PIL import Image

from data_pipelines.images import (
    decode_with_opencv,
    has_16_bit_color,
    open_image,
    translate_image_errors,
)
from data_pipelines.tiff import is_opencv_tiff
from data_pipelines.video.base import Timeline, Video, stop_at_error
from data_pipelines.video.bit_depth import (
    IntensityRange,
    compute_intensity_range,
    select_sampled_indices,
)
from data_pipelines.video.raw_frame import RawFrame, convert_image_to_raw_frame

_MILLISECOND = Fraction(1, 1000)


class ImageStack(Video):
    """The pages of one image file. Frames are named 00000, 00001, ..."""

    def __init__(self, path: Path, pages: list[int]):
        """Opens `path`, whose frames are `pages`, as `list_frame_pages` returns them."""
        super().__init__(path, [path])
        self._pages = pages
        self._is_opencv_tiff = is_opencv_tiff(path, str(path))
        if not self._is_opencv_tiff:
            open_image(path)  # verifies the checksums of all of an APNG's frames
        first_frame, duration = next(self._decode_pages([0]))
        self.shape = first_frame.samples.shape[:2]
        if duration:
            self.rate = 1 / (duration * _MILLISECOND)
            self._timeline = Timeline(_MILLISECOND, self.rate)

    @property
    def length(self) -> int:
        return len(self._pages)

    def iterate_frames(self, start: int = 0, step: int = 1) -> Iterator[np.ndarray]:
        # An animation's frames depend on the previous ones, as do their timestamps.
        indices = range(self.length) if self._timeline else range(start, self.length, step)
        for index, (frame, duration) in zip(indices, self._decode_pages(indices), strict=True):
            if self._timeline:
                self._timeline.record_frame(index, None, duration)
            if index in range(start, self.length, step):
                yield self._render_frame(frame, index)

    def iterate_frames_backward(self, start: int, step: int = 1) -> Iterator[np.ndarray]:
        for chunk in self._split_backward_chunks(start, step):
            frames = self.iterate_frames(chunk.start, step)
            yield from reversed(list(itertools.islice(frames, len(chunk))))

    def _estimate_intensity_range(self) -> IntensityRange | None:
        pages = self._decode_pages(select_sampled_indices(self.length))
        return compute_intensity_range(stop_at_error(frame for frame, _ in pages))

    def _decode_pages(self, indices: Iterable[int]) -> Iterator[tuple[RawFrame, int]]:
        """Yields the frames at the ascending `indices`, each with its milliseconds or 0."""
        labels = ((i, f"frame {self.get_frame_name(i)} of {self.path}") for i in indices)
        if self._is_opencv_tiff:
            for index, label in labels:
                with translate_image_errors(label):
                    samples = decode_with_opencv(self.path, label, self._pages[index])
                yield RawFrame(samples), 0
            return
        with Image.open(self.path) as image:
            for index, label in labels:
                with translate_image_errors(label):
                    image.seek(self._pages[index])
                    is_16_bit_color = has_16_bit_color(image)
                    frame = convert_image_to_raw_frame(image)
                if is_16_bit_color:
                    samples = decode_with_opencv(self.path, label, self._pages[index])
                    frame = frame._replace(samples=samples)
                yield frame, round(image.info.get("duration") or 0)
