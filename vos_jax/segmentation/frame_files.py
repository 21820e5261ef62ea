"""One frame's result, and the files that store it in an output directory."""

import dataclasses
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from data_pipelines.images import open_image
from data_pipelines.masks.mask import list_values
from data_pipelines.storage.versioning import Record
from vos_jax.segmentation.directory import MASKS, OVERLAPS, SegmentationDirectory


@dataclasses.dataclass(frozen=True)
class FrameResult:
    """The objects of one frame.

    Attributes:
      labels: [H, W], each pixel's object id, or 0.
      overlaps: by object id, bool [H, W]: its pixels that have another id in `labels`. Objects with
        no such pixel are omitted.
      confidence: by object id, the tracker's confidence from 0 to 1, if it is known.
    """

    labels: np.ndarray
    overlaps: Mapping[int, np.ndarray] = dataclasses.field(default_factory=dict)
    confidence: Mapping[int, float] = dataclasses.field(default_factory=dict)

    def list_visible_ids(self) -> list[int]:
        """Returns the ascending ids of the objects that have a pixel."""
        return sorted({*list_values(self.labels).tolist(), *self.overlaps} - {0})

    def get_mask(self, object_id: int) -> np.ndarray:
        """Returns bool [H, W], the whole mask of an object."""
        mask = self.labels == object_id
        return mask | self.overlaps[object_id] if object_id in self.overlaps else mask

    def iterate_masks(self) -> Iterator[tuple[int, np.ndarray]]:
        """Yields the id and the whole mask [H, W] of each visible object."""
        return ((object_id, self.get_mask(object_id)) for object_id in self.list_visible_ids())

    def select_objects(self, object_ids: Collection[int]) -> "FrameResult":
        """Returns only `object_ids`. They regain the pixels that omitted objects covered."""
        selected = FrameResult(self.labels * np.isin(self.labels, list(object_ids)))
        for object_id in sorted(self.overlaps.keys() & object_ids):
            layer = FrameResult(self.overlaps[object_id] * np.uint16(object_id))
            selected = selected.add_layer_below(layer)
        confidence = {key: x for key, x in self.confidence.items() if key in object_ids}
        return dataclasses.replace(selected, confidence=confidence)

    def add_layer_below(self, layer: "FrameResult") -> "FrameResult":
        """Returns these objects on top of those of `layer`, which keep their whole masks."""
        labels = np.where(self.labels > 0, self.labels, layer.labels)
        overlaps = find_overlaps(labels, layer.iterate_masks())
        return FrameResult(
            labels, {**self.overlaps, **overlaps}, {**layer.confidence, **self.confidence}
        )


def find_overlaps(
    labels: np.ndarray, masks: Iterable[tuple[int, np.ndarray]]
) -> dict[int, np.ndarray]:
    """Returns `FrameResult.overlaps` for `labels` [H, W] and (id, bool mask [H, W]) pairs."""
    pairs = ((object_id, mask & (labels != object_id)) for object_id, mask in masks)
    return {object_id: covered for object_id, covered in pairs if covered.any()}


def get_labels_name(frame_name: str, prefix: str = "") -> str:
    """Returns the relative path of a frame's id map. `prefix` is a directory and a slash."""
    return f"{prefix}{MASKS}/{frame_name}.png"


def get_object_file_name(subdirectory: str, object_id: int, frame_name: str) -> str:
    """Returns the relative path of one object's image in `subdirectory`."""
    return f"{subdirectory}/{object_id}/{frame_name}.png"


class StoredFrames:
    """Reads the frames that a directory's manifest lists at construction.

    Attributes:
      path: the directory.
    """

    def __init__(self, directory: SegmentationDirectory):
        manifest = directory.read_manifest()
        assert manifest is not None
        self.path, self._directory = directory.path, directory
        self._checksums, self._records = dict(manifest.entries), manifest.records

    def get_record(self, frame_name: str, prefix: str = "") -> Record:
        """Returns the frame's record in the manifest, which is empty before format version 3."""
        return self._records.get(get_labels_name(frame_name, prefix), {})

    def read_file(self, name: str) -> bytes | None:
        """Returns the content of the relative path `name`, or None if it is not listed."""
        return (self.path / name).read_bytes() if name in self._checksums else None

    def read_masks(self, frame_name: str, prefix: str = "") -> FrameResult:
        """Reads a frame as it was written, without the rules of `read_mask`."""

        def read_pixels(name: str) -> np.ndarray:
            return np.asarray(open_image(self.path / name))

        record = self.get_record(frame_name, prefix)
        overlaps = {
            key: read_pixels(get_object_file_name(prefix + OVERLAPS, key, frame_name)) > 0
            for key in record.get("overlaps", ())
        }
        confidence = {int(key): value for key, value in record.get("confidence", {}).items()}
        return FrameResult(read_pixels(get_labels_name(frame_name, prefix)), overlaps, confidence)

    def is_intact(self, name: str) -> bool:
        """Returns whether the listed relative path `name` exists, with its checksum."""
        return self._directory.has_files([(name, self._checksums[name])])

    def count_reusable_frames(self, frame_names: Iterable[str], fingerprints: Sequence[str]) -> int:
        """Returns the number of leading frames whose files are intact and have `fingerprints`."""
        damaged_frame_names = {
            Path(name).stem
            for name in self._checksums
            if name.endswith(".png") and not self.is_intact(name)
        }
        for count, (name, fingerprint) in enumerate(zip(frame_names, fingerprints, strict=True)):
            if (
                name in damaged_frame_names
                or self.get_record(name).get("fingerprint") != fingerprint
            ):
                return count
        return len(fingerprints)
