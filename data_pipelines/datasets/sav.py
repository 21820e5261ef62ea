"""Reads SA-V's val and test splits. Objects may overlap, so each has a directory of masks."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path

from data_pipelines.datasets.labels import read_id_mask, read_object_mask
from data_pipelines.datasets.layout import (
    find,
    index_images_by_stem,
    read_lines,
    read_video,
    subfolders,
)
from data_pipelines.datasets.sequence import Sequence, Target
from data_pipelines.errors import InputError
from data_pipelines.masks import encode_mask
from data_pipelines.masks.overlaps import flatten_masks


def read_sav(root: Path, split: str) -> list[Sequence]:
    """Reads `sav_<split>`, which is `root` or a directory in it."""
    name = f"sav_{split.removeprefix('sav_')}"
    list_path = find(root, f"{name}.txt", f"{name}/{name}.txt")
    frames, masks = (find(list_path.parent, x) for x in ("JPEGImages_24fps", "Annotations_6fps"))
    return [_read_sequence(video, frames, masks) for video in read_lines(list_path)]


def _read_sequence(name: str, frames_root: Path, masks_root: Path) -> Sequence:
    directory = find(masks_root, name)
    files = {key: index_images_by_stem(directory / key) for key in subfolders(directory)}
    files = {key: paths for key, paths in files.items() if paths}
    numbers = {int(key) for key in files if key.isdecimal()}
    if not files or len(numbers) < len(files):
        raise InputError(
            f"expected a directory of masks for each object in {directory}, named by distinct "
            f"numbers such as 000; found {', '.join(files) or 'none'}"
        )
    video = read_video(name, frames_root, masks_root, read_id_mask, set().union(*files.values()))
    indices = {frame: index for index, frame in enumerate(video.frame_names)}
    targets, object_masks = [], {}
    for key, paths in files.items():
        object_id = int(key) + 1  # the id 0 is the background
        object_masks[object_id] = {indices[frame]: path for frame, path in paths.items()}
        first, *later = sorted(object_masks[object_id])
        targets.append(Target(object_id, first, scored=tuple(later[:-1]), name=key))
    masks = {
        index: _MergedMask({i: paths[index] for i, paths in object_masks.items() if index in paths})
        for index in sorted(set().union(*object_masks.values()))
    }
    return dataclasses.replace(
        video,
        masks=masks,
        targets=tuple(targets),
        required=tuple(masks) if any(target.scored for target in targets) else None,
        object_masks=object_masks,
    )


@dataclasses.dataclass(frozen=True)
class _MergedMask:
    """A `ByteSource` of one frame's objects as a single id mask, for code that needs one."""

    paths: Mapping[int, Path]  # by object id

    def read_bytes(self) -> bytes:
        masks = {
            i: read_object_mask(path.read_bytes(), str(path)) for i, path in self.paths.items()
        }
        if len(shapes := {mask.shape for mask in masks.values()}) > 1:
            raise InputError(f"the masks {self} differ in size")
        return encode_mask(flatten_masks(masks, shapes.pop()))

    def is_file(self) -> bool:
        return all(path.is_file() for path in self.paths.values())

    def __str__(self) -> str:
        return " + ".join(map(str, self.paths.values()))
