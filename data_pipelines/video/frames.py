"""Reading one frame, and opening a video file, an image stack or a directory of frames."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Protocol

import numpy as np
from PIL import Image

from data_pipelines.errors import InputError
from data_pipelines.image_pages import list_frame_pages
from data_pipelines.images import ImageSource, has_16_bit_color, list_images
from data_pipelines.prefetch import map_in_threads
from data_pipelines.video.base import Video
from data_pipelines.video.bit_depth import (
    IntensityRange,
    compute_intensity_range,
    render_frame,
    select_sampled_indices,
)
from data_pipelines.video.image_stack import ImageStack
from data_pipelines.video.raw_frame import RawFrame, convert_image_to_raw_frame, read_raw_frame
from data_pipelines.video.series import group_series, list_frame_files
from data_pipelines.video.video_file import VideoFile


class EncodedFrame(Protocol):
    """An image file's `Path`, or a record that holds such a file."""

    def read_bytes(self) -> bytes: ...


def read_frame(
    source: ImageSource,
    name: str | None = None,
    white: float | None = None,
    *,
    get_intensity_range: Callable[[], IntensityRange | None] | None = None,
) -> np.ndarray:
    """Returns an image as a viewer shows it: RGB uint8 [H, W, 3].

    An image of over 8 bits is scaled by the intensity range of its video. For a path, that video
    is by default the series of images in the same directory that are named like it.

    Args:
      source: the file's path, or its content.
      name: the image's label in error messages.
      white: scales an image of over 8 bits from 0 to this value instead.
      get_intensity_range: returns the video's range, as `estimate_intensity_range` does. It is
        called only for a transparent image or one of over 8 bits.
    """
    if white is not None and not white > 0:
        raise InputError(f"white must be a positive number, not {white!r}")
    frame = read_raw_frame(source, name)
    if white and frame.samples.dtype != np.uint8:
        return render_frame(frame, lambda: IntensityRange(0, white))
    if not get_intensity_range and not isinstance(source, bytes):
        get_intensity_range = functools.partial(_get_series_range, Path(source))
    return render_frame(frame, get_intensity_range)


def convert_image_to_frame(image: Image.Image) -> np.ndarray:
    """Returns a Pillow image of any mode as a viewer shows it: RGB uint8 [H, W, 3].

    The EXIF orientation is applied. An image that was opened from a path has the intensity range
    of that path's series, as in `read_frame`; any other image has the range of its pixels.
    """
    filename = getattr(image, "filename", None)
    # Only an image that is not loaded yet has tiles, so it cannot differ from its file.
    is_unmodified = getattr(image, "tile", None) and not getattr(image, "is_animated", False)
    if filename and is_unmodified and (image.format == "TIFF" or has_16_bit_color(image)):
        return read_frame(os.fsdecode(filename))  # Pillow may truncate or misread the samples
    frame = convert_image_to_raw_frame(image)
    if filename:
        return render_frame(frame, lambda: _get_series_range(Path(os.fsdecode(filename))))
    return render_frame(frame)


def estimate_intensity_range(frames: Sequence[EncodedFrame]) -> IntensityRange | None:
    """Returns one range for a video's `frames`, or None if the sampled ones are opaque uint8."""

    def iterate_sampled_frames() -> Iterator[RawFrame]:
        for index in select_sampled_indices(len(frames)):
            # A missing or corrupt frame is reported when it is tracked.
            with contextlib.suppress(InputError, OSError):
                yield read_raw_frame(frames[index].read_bytes())

    return compute_intensity_range(iterate_sampled_frames())


def open_video(
    path: str | os.PathLike[str], exclude: Iterable[str | os.PathLike[str]] = ()
) -> Video:
    """Opens a video file, a multi-page or animated image, or a directory of frames.

    Args:
      path: the file or directory.
      exclude: files in the directory that are not frames, such as input masks.
    """
    path = Path(path)
    if not path.exists():
        raise InputError(f"no such video file or directory: {path}")
    if path.is_dir():
        return FrameDirectory(path, exclude)
    pages = list_frame_pages(path)
    return ImageStack(path, pages) if pages else VideoFile(path)


class FrameDirectory(Video):
    """A directory's series of images, in time order. Frames are named by their files' stems."""

    def __init__(self, path: Path, exclude: Iterable[str | os.PathLike[str]] = ()):
        files, ignored_files = list_frame_files(path, exclude)
        if not files:
            raise InputError(f"{path} holds no images")
        super().__init__(path, files)
        self.ignored_files = tuple(ignored_files)
        self.shape = read_raw_frame(files[0]).samples.shape[:2]
        if (page_count := len(list_frame_pages(files[0]))) > 1:
            raise InputError(
                f"{files[0]} holds {page_count} frames, but each image in a directory must hold "
                "one; pass that file as the video"
            )
        self._indices = {file.stem: index for index, file in enumerate(files)}

    @property
    def length(self) -> int:
        return len(self.files)

    def get_frame_name(self, index: int) -> str:
        return self.files[index].stem

    def find_frame_index(self, name: str) -> int | None:
        return self._indices.get(name)

    def iterate_frames(self, start: int = 0, step: int = 1) -> Iterator[np.ndarray]:
        return map_in_threads(self._read_frame, range(start, self.length, step))

    def iterate_frames_backward(self, start: int, step: int = 1) -> Iterator[np.ndarray]:
        return map_in_threads(self._read_frame, range(start, -1, -step))

    def _estimate_intensity_range(self) -> IntensityRange | None:
        return estimate_intensity_range(self.files)

    def _read_frame(self, index: int) -> np.ndarray:
        return self._render_frame(read_raw_frame(self.files[index]), index)


def _get_series_range(path: Path) -> IntensityRange | None:
    """Returns the range of the series that contains `path`, cached until its files change."""
    directory = path.absolute().parent
    try:
        series = _index_series(directory, directory.stat().st_mtime_ns).get(path.name, [])
    except OSError:  # the directory cannot be listed
        return None
    files = tuple(series[index] for index in select_sampled_indices(len(series)))
    statuses = [file.stat() for file in files if file.is_file()]
    return _estimate_cached_range(files, tuple((s.st_size, s.st_mtime_ns) for s in statuses))


@functools.lru_cache(maxsize=8)
def _index_series(directory: Path, _modification_time: int) -> dict[str, list[Path]]:
    """Returns the series of each image in `directory`, by file name."""
    all_series = group_series(list_images(directory))
    return {file.name: series for series in all_series for file in series}


@functools.lru_cache(maxsize=8)
def _estimate_cached_range(files: tuple[Path, ...], _versions: tuple) -> IntensityRange | None:
    return estimate_intensity_range(files)
