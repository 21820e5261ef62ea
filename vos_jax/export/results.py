"""Reads a finished `segment` directory of any released version, frame by frame."""

import functools
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from data_pipelines.errors import InputError, format_size
from data_pipelines.images import get_natural_sort_key, open_image
from data_pipelines.masks import make_literal_mask, read_mask
from data_pipelines.masks.color_ids import ColorIdMap, list_object_ids
from data_pipelines.masks.palette import DEFAULT_PALETTE, pad_palette
from data_pipelines.video.frames import open_video
from vos_jax.segmentation.directory import MASKS, OVERLAY, SCRATCH, TRACKS, SegmentationDirectory
from vos_jax.segmentation.frame_files import (
    FrameResult,
    StoredFrames,
    find_overlaps,
    get_labels_name,
)
from vos_jax.segmentation.frame_selection import FrameSelection
from vos_jax.segmentation.tracks import iterate_track_rows

_DEFAULT_CLASS_NAME = "object"


class FrameInfo(NamedTuple):
    source_index: int  # in the whole video
    name: str
    file_name: str


class SegmentResults:
    """The masks of one run, with any edits to `masks/`. The video is opened only on demand.

    Attributes:
      directory: the output directory of `segment`.
      video_path: the video that was segmented.
      sequence_name: the video's name, reduced to letters, digits, "_" and "-".
      input_paths: the run's video, masks and prompts file.
      frames: in time order.
      shape: the frames' [H, W].
      palette: uint8 [256, 3], the color of each object id.
      class_names: by ascending id of every visible object, its name or else "object".
    """

    def __init__(self, path: Path, video_path: Path | None, object_ids: Collection[int] | None):
        """Reads the manifest, and validates the edited masks.

        Args:
          path: the output directory of `segment`.
          video_path: the video, if it has moved or changed since the run.
          object_ids: the objects to read, or None for all.
        """
        self.directory = SegmentationDirectory(path)
        manifest = self.directory.read_manifest() if path.is_dir() else None
        if manifest is None:
            raise InputError(f"{path} is not an --output of segment: it has no segment.jsonl")
        self._command, self._stored = manifest.command, StoredFrames(self.directory)
        self.video_path = video_path or Path(self._command["video"])
        self._expected_video_sha256 = None if video_path else manifest.video_sha256
        self.sequence_name = re.sub(r"[^\w-]+", "_", Path(self._command["video"]).stem)
        self._mask_paths = [Path(x) for flag, x, _ in self._command["objects"] if flag == "--mask"]
        prompts_paths = [Path(self._command["prompts"])] if self._command["prompts"] else []
        self.input_paths = [self.video_path, *self._mask_paths, *prompts_paths]

        checksums = dict(manifest.entries)
        frame_names = [Path(name).stem for name in checksums if name.startswith(f"{MASKS}/")]
        is_finished = manifest.frame_count is not None
        if manifest.fingerprint is None:  # version 1 has no frame count
            is_finished = checksums.get(OVERLAY, 0) is not None and not (path / SCRATCH).exists()
        if not is_finished or not frame_names:
            raise InputError(f"the run in {path} has not finished: run its segment command again")
        self.frames = self._list_frames(frame_names)
        self.shape, self.palette = self._read_size_and_palette()

        self._object_ids: Collection[int] | None = None
        visible_ids = self._find_visible_ids(has_tracks=TRACKS in checksums)
        if unknown_ids := set(object_ids or ()) - visible_ids:
            known_ids = ", ".join(map(str, sorted(visible_ids)))
            raise InputError(f"there is no object {min(unknown_ids)}; {path} has {known_ids}")
        self._object_ids = object_ids or None
        self.class_names = {
            key: manifest.names.get(key, _DEFAULT_CLASS_NAME)
            for key in sorted(object_ids or visible_ids)
        }

    @functools.cached_property
    def video(self) -> FrameSelection:
        """The frames that were segmented."""
        if not self.video_path.exists():
            raise InputError(f"the video {self.video_path} is missing: pass its path as --video")
        mask_files = [  # an input mask in the frames' directory is not a frame
            self.video_path / path.name
            for path in self._mask_paths
            if path.parent == Path(self._command["video"])
        ]
        return FrameSelection(open_video(self.video_path, mask_files), self._command["frames"])

    def list_classes(self) -> list[str]:
        """Returns the distinct class names, in the order of their first object's id."""
        return list(dict.fromkeys(self.class_names.values()))

    def iterate_masks(self) -> Iterator[tuple[FrameInfo, FrameResult]]:
        """Yields each frame with its objects."""
        for frame in self.frames:
            masks = self._read_masks(frame.name)
            yield frame, masks.select_objects(self._object_ids) if self._object_ids else masks

    def iterate_images(self) -> Iterator[tuple[FrameInfo, FrameResult, np.ndarray]]:
        """Yields each frame with its objects and its image, RGB uint8 [H, W, 3]."""
        self._check_frame_names([frame.name for frame in self.frames])
        if self.video.shape != self.shape:
            raise InputError(
                f"the frames of {self.video_path} are {format_size(self.video.shape)}, "
                f"but the masks are {format_size(self.shape)}"
            )
        if self._expected_video_sha256 and self._expected_video_sha256 != self.video.content_sha256:
            raise InputError(
                f"{self.video_path} has changed since it was segmented: run segment again, or pass "
                "a video that the masks fit as --video"
            )
        for pair, image in zip(self.iterate_masks(), self.video.iterate_frames(), strict=True):
            yield *pair, image

    def _find_visible_ids(self, has_tracks: bool) -> set[int]:
        """Decodes only the frames that an unedited `tracks.csv` does not describe."""
        visible_ids: set[int] = set()
        frames = self.frames
        if has_tracks and self._stored.is_intact(TRACKS):
            frames = [x for x in frames if not self._stored.is_intact(get_labels_name(x.name))]
            edited_indices = {frame.source_index for frame in frames}
            rows = iterate_track_rows(self.directory.path / TRACKS)
            visible_ids = {row.id for row in rows if row.frame not in edited_indices}
        for frame in frames:
            visible_ids.update(self._read_masks(frame.name).list_visible_ids())
        return visible_ids

    def _list_frames(self, names: list[str]) -> list[FrameInfo]:
        records = {name: self._stored.get_record(name) for name in names}
        if all(records.values()):
            return sorted(FrameInfo(x["index"], name, x["file"]) for name, x in records.items())
        if not self.video_path.exists():  # before version 3, only the video has the file names
            ordered_names = sorted(names, key=get_natural_sort_key)
            return [FrameInfo(i, name, f"{name}.jpg") for i, name in enumerate(ordered_names)]
        self._check_frame_names(names)
        video = self.video
        return [
            FrameInfo(index, video.get_frame_name(index), video.get_file_name(index))
            for index in range(video.length)
        ]

    def _check_frame_names(self, names: Collection[str]) -> None:
        video_names = set(map(self.video.get_frame_name, range(self.video.length)))
        if different_names := video_names ^ set(names):
            raise InputError(
                f"{self.video_path} and {self.directory.path / MASKS} do not have the same frames: "
                f"only one has {min(different_names)}"
            )

    def _read_size_and_palette(self) -> tuple[tuple[int, ...], np.ndarray]:
        """Reads them from the first id map that was not edited, if there is one."""
        names = [get_labels_name(frame.name) for frame in self.frames]
        image = open_image(
            self.directory.path / next(filter(self._stored.is_intact, names), names[0])
        )
        colors = image.getpalette()
        return image.size[::-1], pad_palette(np.array(colors)) if colors else DEFAULT_PALETTE

    def _read_masks(self, frame_name: str) -> FrameResult:
        masks, name = self._stored.read_masks(frame_name), get_labels_name(frame_name)
        if self._stored.is_intact(name):
            return masks
        labels = self._read_edited_labels(self.directory.path / name)
        # An object that the edit removed from the id map also loses its covered pixels.
        fully_covered_ids = self._stored.get_record(frame_name).get("fully_covered", ())
        covered = (
            (key, pixels & (labels > 0))
            for key, pixels in masks.overlaps.items()
            if key in fully_covered_ids or (labels == key).any()
        )
        return FrameResult(labels, find_overlaps(labels, covered), masks.confidence)

    def _read_edited_labels(self, path: Path) -> np.ndarray:
        """Returns ids [H, W]. A new id needs its color, because a gray level may be a luma."""
        mask = self._color_ids.renumber_mask(read_mask(path), str(path))
        if mask.ids.shape != self.shape:
            sizes = format_size(mask.ids.shape), format_size(self.shape)
            raise InputError(f"{path} is {sizes[0]}, but the other masks are {sizes[1]}")
        object_ids = list_object_ids(mask)
        for object_id in sorted(set(object_ids) - self._tracked_ids):
            colors = np.asarray(open_image(path).convert("RGB"))[mask.ids == object_id]
            if (colors == self.palette[object_id % 256]).all(axis=1).any():
                continue
            if len(object_ids) == len(self._tracked_ids) == 1:
                return (mask.ids > 0) * np.uint16(min(self._tracked_ids))
            raise InputError(
                f"{path} has the value {object_id}, which is no object of the run: save it in the "
                "colors of the other masks"
            )
        return mask.ids

    @functools.cached_property
    def _tracked_ids(self) -> set[int]:
        """The objects of the run. Before version 3, only the unedited id maps list them."""
        ids: set[int] = set()
        for frame in self.frames:
            if record := self._stored.get_record(frame.name):
                ids.update(map(int, record["confidence"]))
            elif self._stored.is_intact(get_labels_name(frame.name)):
                ids.update(self._stored.read_masks(frame.name).list_visible_ids())
        return ids

    @functools.cached_property
    def _color_ids(self) -> ColorIdMap:
        """Maps the colors of an id map that an editor saved as RGB back to their ids."""
        color_ids = ColorIdMap()
        all_ids = np.arange(256, dtype=np.uint8)[None]
        color_ids.add_mask(make_literal_mask(all_ids, False, self.palette), MASKS)
        return color_ids
