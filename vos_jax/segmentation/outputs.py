"""Encodes and writes each frame's masks, soft masks, rows of `tracks.csv` and overlay."""

import contextlib
import functools
import zlib
from collections.abc import Callable, Collection, Iterator, Sequence

import cv2
import numpy as np
from PIL import Image

from data_pipelines.images import encode_png
from data_pipelines.masks import encode_mask
from data_pipelines.prefetch import open_async_writer
from data_pipelines.storage.versioning import Record
from data_pipelines.video.overlay import draw_overlay
from data_pipelines.video.writer import open_video_writer
from vos_jax.segmentation.directory import (
    OBJECT_MASKS,
    OVERLAPS,
    OVERLAY,
    SOFT_MASKS,
    TRACKS,
    SegmentationDirectory,
)
from vos_jax.segmentation.frame_files import (
    FrameResult,
    StoredFrames,
    get_labels_name,
    get_object_file_name,
)
from vos_jax.segmentation.job_inputs import Job, JobInputs
from vos_jax.segmentation.tracks import TracksWriter
from vos_jax.tracking.result import Result

# Takes a frame's position, the frame [H, W, 3] or None without an overlay, and its masks.
type AppendFrame = Callable[[int, np.ndarray | None, FrameResult], None]


class OutputWriter:
    """Writes the files of one video in a `SegmentationDirectory`."""

    def __init__(
        self,
        directory: SegmentationDirectory,
        job: Job,
        inputs: JobInputs,
        fingerprints: Sequence[str],
    ):
        """Stores the arguments.

        Args:
          directory: where a run has begun.
          job: selects the optional outputs.
          inputs: supplies the frames' names, size and timing, and the objects' names and colors.
          fingerprints: for each frame, a hash of everything that determines its result.
        """
        self._directory, self._job, self._fingerprints = directory, job, fingerprints
        self._video, self._objects = inputs.video, inputs.objects
        self._stored_timestamps: dict[int, float] = {}  # of frames that this run need not decode

    def open_stored_frames(self) -> StoredFrames:
        """Returns a reader of the frames that have been written so far."""
        return StoredFrames(self._directory)

    def write_masks(self, position: int, masks: FrameResult, prefix: str = "") -> None:
        """Writes a frame's masks, the id map last: its manifest entry marks the frame as complete.

        Args:
          position: the frame's position in the selection.
          masks: its objects.
          prefix: for an intermediate result, a subdirectory and a slash.
        """
        name = self._video.get_frame_name(position)
        for object_id, covered in sorted(masks.overlaps.items()):
            self._write_binary_mask(prefix + OVERLAPS, object_id, name, covered)
        if self._job.per_object and not prefix:
            for object_id in self._objects.frame_indices:
                self._write_binary_mask(OBJECT_MASKS, object_id, name, masks.get_mask(object_id))
        record: Record = {
            "index": self._video.indices[position],
            "file": self._video.get_file_name(position),
            "timestamp": self._get_timestamp(position),
            "fingerprint": self._fingerprints[position],
            "confidence": dict(sorted(masks.confidence.items())),
            "overlaps": sorted(masks.overlaps),
            "fully_covered": [x for x in sorted(masks.overlaps) if not (masks.labels == x).any()],
        }
        png = encode_mask(masks.labels, self._objects.palette)
        self._directory.write_file(get_labels_name(name, prefix), png, record)

    def write_soft_masks(self, position: int, result: Result, object_ids: Collection[int]) -> None:
        """With `--soft`, writes probabilities as 8-bit images, one float plane at a time.

        Args:
          position: the frame's position in the selection.
          result: the tracker's result for that frame.
          object_ids: the objects to write. One that is not being tracked has probability 0.
        """
        if not self._job.soft:
            return
        name, untracked_ids = self._video.get_frame_name(position), dict.fromkeys(object_ids)
        for object_id, probability in result.iterate_probabilities():
            if object_id in untracked_ids:
                del untracked_ids[object_id]
                png = encode_png(Image.fromarray(cv2.convertScaleAbs(probability, alpha=255)))
                self._directory.write_file(get_object_file_name(SOFT_MASKS, object_id, name), png)
        for object_id in untracked_ids:
            file_name = get_object_file_name(SOFT_MASKS, object_id, name)
            self._directory.write_file(file_name, self._empty_png)

    def restore_frame(self, position: int, stored: StoredFrames) -> FrameResult:
        """Reads a finished frame from `stored`, and writes it if that is an earlier run's."""
        name = self._video.get_frame_name(position)
        masks = stored.read_masks(name)
        self._stored_timestamps[position] = stored.get_record(name)["timestamp"]
        if stored.path != self._directory.path:
            # Encoded again, because a later input may add an object or a color to the palette.
            for object_id in self._objects.frame_indices if self._job.soft else ():
                file_name = get_object_file_name(SOFT_MASKS, object_id, name)
                self._directory.write_file(
                    file_name, stored.read_file(file_name) or self._empty_png
                )
            self.write_masks(position, masks)
        return masks

    @contextlib.contextmanager
    def open_streams(self) -> Iterator[AppendFrame]:
        """Opens `tracks.csv` and the overlay, which take every frame in order."""

        def append_frame(position: int, frame: np.ndarray | None, masks: FrameResult) -> None:
            index, name = self._video.indices[position], self._video.get_frame_name(position)
            tracks.write_frame(index, name, self._get_timestamp(position), masks)
            if append_overlay:
                append_overlay(position, frame, masks.labels)

        with (
            self._directory.stage_file(TRACKS) as path,
            path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file,
            self._open_overlay()
            if self._job.overlay
            else contextlib.nullcontext() as append_overlay,
        ):
            tracks = TracksWriter(file, self._objects.names)
            yield append_frame

    @contextlib.contextmanager
    def _open_overlay(self) -> Iterator[Callable[..., None]]:
        """Yields a function that queues a frame. One thread draws it, and another encodes it."""

        def draw_frame(position: int, frame: np.ndarray, labels: np.ndarray) -> None:
            image = draw_overlay(frame, labels, self._objects.palette)
            submit_encoding(append_image, image, position)

        with (
            open_video_writer(self._directory.path / OVERLAY, self._video) as append_image,
            open_async_writer() as submit_encoding,
            open_async_writer() as submit_drawing,
        ):
            yield functools.partial(submit_drawing, draw_frame)
        self._directory.add_overlay()

    @functools.cached_property
    def _empty_png(self) -> bytes:
        return encode_png(Image.fromarray(np.zeros(self._video.shape, np.uint8)))

    def _get_timestamp(self, position: int) -> float:
        if position in self._stored_timestamps:
            return self._stored_timestamps[position]
        return round(float(self._video.source.get_timestamp(self._video.indices[position])), 6)

    def _write_binary_mask(
        self, subdirectory: str, object_id: int, frame_name: str, mask: np.ndarray
    ) -> None:
        png = self._empty_png
        if mask.any():
            png = encode_png(Image.fromarray(mask * np.uint8(255)), compress_type=zlib.Z_RLE)
        self._directory.write_file(get_object_file_name(subdirectory, object_id, frame_name), png)
