"""Assigns per-object annotations to frames, and gives each object an id."""

import collections
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_pipelines.errors import InputError, format_size, prefix_errors
from data_pipelines.prompts_file import MAX_OBJECT_ID
from data_pipelines.video.base import Video
from vos_jax.segmentation.annotation_files import (
    AnnotatedImage,
    Annotation,
    describe_object_mask,
    read_annotation_file,
)
from vos_jax.segmentation.frame_names import find_frame_by_exact_name
from vos_jax.segmentation.mask_files import (
    find_frame_of_file,
    find_frame_of_stem,
    is_json_file,
    list_mask_files,
)
from vos_jax.segmentation.object_options import ObjectOption


class _ObjectKey(NamedTuple):
    label: str | None
    track_id: int | None
    occurrence: int  # tells apart the objects of one frame that have a label and no track id

    @property
    def stored_id(self) -> int:
        """The id that the file gives, or 0."""
        if self.track_id is not None:
            return self.track_id
        return int(self.label) if self.label and self.label.isdecimal() else 0


class AnnotatedMasks:
    """The `--mask` options whose objects may overlap. Masks are rasterized on demand.

    Attributes:
      files: by frame index and object id, the file that has the object's mask.
      names: by object id, its label.
      image_counts: by the value of each option, the number of its annotated images.
      object_count: the number of objects.
      has_assigned_ids: whether the objects were numbered here, because the files have no ids.
    """

    def __init__(
        self,
        options: Sequence[ObjectOption],
        video: Video,
        read_options: Mapping[str, Any],
        first_index: int,
    ):
        """Reads the JSON files, and lists the images.

        Args:
          options: each names a JSON file, or a directory of them or of object directories.
          video: supplies the frames' names and size.
          read_options: keyword arguments for `read_mask`.
          first_index: the frame of a file that names none.
        """
        self._shape = video.shape
        self.image_counts: dict[str, int] = {}
        images = []
        for option in options:
            option_images = _assign_images(option, video, read_options, first_index)
            self.image_counts[option.value] = len(option_images)
            images += option_images
        images.sort(key=lambda pair: pair[0])  # so that a later frame never changes an earlier id
        objects = _group_by_object(images)
        stored_ids = {key.stored_id for key in objects if 0 < key.stored_id <= MAX_OBJECT_ID}
        self.has_assigned_ids = len(stored_ids) < len(objects)
        self.object_count = len(objects)
        self.names: dict[int, str] = {}
        self.files: dict[int, dict[int, Path]] = {}
        self._annotations: dict[tuple[int, int], list[Annotation]] = {}
        for number, (key, frames) in enumerate(objects.items(), 1):
            object_id = number if self.has_assigned_ids else key.stored_id
            if key.label not in (None, str(object_id)):
                self.names[object_id] = str(key.label)
            for index, (path, annotations) in frames.items():
                self.files.setdefault(index, {})[object_id] = path
                self._annotations[index, object_id] = annotations

    def read_mask(self, index: int, object_id: int) -> np.ndarray:
        """Returns bool [H, W], the union of the object's annotations on frame `index`."""
        union = np.zeros(self._shape, bool)
        for annotation in self._annotations[index, object_id]:
            with prefix_errors(str(self.files[index][object_id])):
                mask = annotation.read_mask()
                if mask.shape != self._shape:
                    sizes = format_size(mask.shape), format_size(self._shape)
                    raise InputError(f"it is {sizes[0]}, but the frames are {sizes[1]}")
            union |= mask
        return union


def _assign_images(
    option: ObjectOption, video: Video, read_options: Mapping[str, Any], first_index: int
) -> list[tuple[int, AnnotatedImage]]:
    """Returns the annotated images of one `--mask`, each with its frame index."""
    path, images = Path(option.value), []
    for file in list_mask_files(path):
        if is_json_file(file):
            file_images = read_annotation_file(file, video.shape)
            if len(file_images) == 1 and (path.is_dir() or option.frame_name is None):
                _check_file_name(file_images[0], video)
            images += file_images
        else:
            images.append(describe_object_mask(file, read_options))
    if not images:
        raise InputError(f"{path} has no annotated object")
    if len(images) == 1 and not path.is_dir():
        index = find_frame_by_exact_name(video, images[0].name)
        if index is None or option.frame_name is not None:
            index = find_frame_of_file(path, video, option.frame_name, first_index, images[0].name)
        return [(index, images[0])]
    pairs = [(find_frame_of_stem(image.path, video, image.name), image) for image in images]
    for (index, file), count in collections.Counter((i, x.path) for i, x in pairs).items():
        if count > 1:
            raise InputError(f"{file} has {count} images named {video.get_frame_name(index)}")
    return pairs


def _check_file_name(image: AnnotatedImage, video: Video) -> None:
    """Rejects a file that is named after another frame than its image, as a renamed one is."""
    indices = {find_frame_by_exact_name(video, name) for name in (image.path.stem, image.name)}
    if len(indices - {None}) > 1:
        raise InputError(
            f"{image.path} is named after frame {image.path.stem}, but annotates the image "
            f"{image.name}: correct either name, or pass the file with --mask-frame"
        )


def _group_by_object(
    images: Sequence[tuple[int, AnnotatedImage]],
) -> dict[_ObjectKey, dict[int, tuple[Path, list[Annotation]]]]:
    """Returns each object's file and annotations by frame index, in order of appearance."""
    objects: dict[_ObjectKey, dict[int, tuple[Path, list[Annotation]]]] = {}
    counts: collections.Counter[tuple[int, str | None]] = collections.Counter()
    for index, image in images:
        for annotation in image.annotations:
            key = _ObjectKey(annotation.label, annotation.track_id, 0)
            if key.track_id is None:
                key = key._replace(occurrence=counts[index, key.label])
                counts[index, key.label] += 1
            frames = objects.setdefault(key, {})
            frames.setdefault(index, (image.path, []))[1].append(annotation)
    for key, frames in objects.items():
        if key.occurrence and len(objects[key._replace(occurrence=0)]) > 1:
            raise InputError(
                f"{frames[min(frames)][0]} has several objects labeled {key.label!r}, which cannot "
                "be matched across frames: give each a track_id (COCO) or a group_id (LabelMe)"
            )
    return objects
