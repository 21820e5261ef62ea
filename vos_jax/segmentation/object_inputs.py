"""Merges the masks and the prompts of a job into one input for each frame."""

import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.prompts import Prompt, clip_prompt, clip_prompts
from data_pipelines.prompts_file import MAX_OBJECT_ID, ObjectPrompts
from data_pipelines.video.base import Video
from vos_jax.runtime.fingerprint import compute_fingerprint
from vos_jax.segmentation.annotated_masks import AnnotatedMasks
from vos_jax.segmentation.frame_names import find_frame
from vos_jax.segmentation.frame_selection import FrameSelection
from vos_jax.segmentation.input_masks import InputMasks
from vos_jax.segmentation.mask_files import check_frame_names, has_id_maps
from vos_jax.segmentation.object_options import ObjectOption, parse_prompts
from vos_jax.tracking import limits

# The `mask` of `Tracker.step`: ids [H, W], or a bool mask [H, W] or a prompt for each id.
type FrameInput = np.ndarray | dict[int, np.ndarray | Prompt]
type PromptsByFrame = dict[int, dict[int, Prompt]]  # by frame index and object id


class EmptyMask(NamedTuple):
    frame_index: int
    path: Path
    object_id: int | None  # None for an id map, which is about every object


class ObjectInputs:
    """Validates all masks and prompts at once. Frame indices are those of the whole video.

    Attributes:
      frame_indices: by object id, the ascending indices of the frames with an input for it.
      areas: by object id, the number of pixels in its first input, if that is a mask.
      names: by object id, its name if it has one.
      palette: uint8 [256, 3], the color of each object id.
      digests: by frame index, a hash of the frame's input.
      empty_masks: the masks that have no pixel.
    """

    def __init__(
        self,
        video: FrameSelection,
        options: Sequence[ObjectOption],
        read_options: Mapping[str, Any],
        file_objects: Mapping[int, ObjectPrompts],
        prompts_path: Path | None,
    ):
        """Reads the inputs.

        Args:
          video: the frames. An input that names no frame is for the first selected one.
          options: each `--mask`, `--box`, `--point` and `--exclude`.
          read_options: keyword arguments for `read_mask`.
          file_objects: the content of the prompts file.
          prompts_path: that file, for error messages.
        """
        self._video, first_index = video.source, video.indices[0]
        mask_options = [option for option in options if option.flag == "--mask"]
        id_map_options = [option for option in mask_options if has_id_maps(Path(option.value))]
        other_options = [option for option in mask_options if option not in id_map_options]
        self._annotated = AnnotatedMasks(other_options, self._video, read_options, first_index)
        check_frame_names(mask_options, self._annotated.image_counts)
        self._id_maps = InputMasks(id_map_options, self._video, read_options, first_index)
        limits.check_limits((video.shape[0], video.shape[1]), self._annotated.object_count)
        with prefix_errors(str(prompts_path)):
            self._prompts = _resolve_file_prompts(file_objects, self._video)
        if not mask_options:
            self._prompts |= _resolve_option_prompts(options, self._video, first_index)

        self.palette = self._id_maps.palette
        self.names = self._annotated.names | {k: v.name for k, v in file_objects.items() if v.name}
        self.frame_indices: dict[int, list[int]] = {}
        self.areas: dict[int, int] = {}
        self.digests: dict[int, str] = {}
        self.empty_masks: list[EmptyMask] = []
        for index in sorted({*self._id_maps.files, *self._annotated.files, *self._prompts}):
            self._add_frame(index)
        if not self.frame_indices and self.empty_masks:
            paths = ", ".join(option.value for option in mask_options)
            raise InputError(f"the mask {paths} is empty: every pixel is background")
        for _, path, object_id in self.empty_masks:
            if object_id is not None and object_id not in self.frame_indices:
                raise InputError(f"{path}: object {object_id} has no pixel on any frame")
        if unused_ids := file_objects.keys() - self.frame_indices.keys():
            raise InputError(f"{prompts_path}: object {min(unused_ids)} has no prompt and no mask")
        if not self.frame_indices:
            raise InputError(f"{prompts_path} has no objects")

    @property
    def start_indices(self) -> dict[int, int]:
        """By object id, the index of the first frame with an input for it."""
        return {object_id: indices[0] for object_id, indices in self.frame_indices.items()}

    def read_input(
        self, index: int, object_ids: Collection[int] | None = None
    ) -> FrameInput | None:
        """Returns the input of frame `index`, if any, with only `object_ids` if given."""
        if index not in self.digests:
            return None
        ids = self._id_maps.read_ids(index)
        if ids is not None and index not in self._annotated.files and index not in self._prompts:
            return ids if object_ids is None else ids * np.isin(ids, list(object_ids))
        inputs = {} if ids is None else {key: ids == key for key in _count_pixels(ids)}
        inputs |= {key: mask for key, mask in self._iterate_annotated_masks(index) if mask.any()}
        merged = inputs | self._prompts.get(index, {})
        return {
            key: merged[key] for key in sorted(merged) if object_ids is None or key in object_ids
        }

    def drop_inputs_after(self, last_index: int) -> int:
        """Discards the inputs of the frames after `last_index`, and returns how many had one."""
        dropped_count = sum(index > last_index for index in self.digests)
        self.digests = {index: x for index, x in self.digests.items() if index <= last_index}
        self.frame_indices = {
            object_id: [index for index in indices if index <= last_index]
            for object_id, indices in self.frame_indices.items()
            if indices[0] <= last_index
        }
        return dropped_count

    def _iterate_annotated_masks(self, index: int) -> Iterator[tuple[int, np.ndarray]]:
        for object_id in self._annotated.files.get(index, ()):
            yield object_id, self._annotated.read_mask(index, object_id)

    def _add_frame(self, index: int) -> None:
        """Validates the inputs of one frame, and records them. Frames are added in order."""
        digests = []
        if (ids := self._id_maps.read_ids(index)) is not None:
            digests.append(compute_fingerprint(ids))
            for object_id, area in _count_pixels(ids).items():
                self._add_object(index, object_id, area)
        elif index in self._id_maps.files:
            self.empty_masks.append(EmptyMask(index, self._id_maps.files[index], None))
        for object_id, mask in self._iterate_annotated_masks(index):
            path = self._annotated.files[index][object_id]
            if not mask.any():
                self.empty_masks.append(EmptyMask(index, path, object_id))
                continue
            start_index = self.frame_indices.get(object_id, [index])[0]
            is_annotated_start = object_id in self._annotated.files.get(start_index, ())
            if self._annotated.has_assigned_ids and not is_annotated_start:
                raise InputError(
                    f"{path} has no object ids, so it may either add an object or correct object "
                    f"{object_id}: give each a track_id, a group_id or a number as its name"
                )
            digests.append(compute_fingerprint(object_id, np.packbits(mask)))
            self._add_object(index, object_id, int(np.count_nonzero(mask)))
        for object_id, prompt in sorted(self._prompts.get(index, {}).items()):
            if object_id not in self.frame_indices and not prompt.box and not prompt.points:
                raise InputError(
                    f"object {object_id} needs a box, or a point on it, on its first frame, "
                    f"{self._video.get_frame_name(index)}"
                )
            digests.append(compute_fingerprint(object_id, dataclasses.asdict(prompt)))
            self._add_object(index, object_id, None)
        if digests:
            self.digests[index] = compute_fingerprint(digests)

    def _add_object(self, index: int, object_id: int, area: int | None) -> None:
        if object_id > MAX_OBJECT_ID:
            raise InputError(f"the id {object_id} is too large; the limit is {MAX_OBJECT_ID}")
        indices = self.frame_indices.setdefault(object_id, [])
        if indices[-1:] == [index]:
            raise InputError(
                f"object {object_id} has two masks, or a mask and a prompt, on frame "
                f"{self._video.get_frame_name(index)}: keep one, or use another id"
            )
        if not indices and area is not None:
            self.areas[object_id] = area
        indices.append(index)


def _resolve_option_prompts(
    options: Sequence[ObjectOption], video: Video, first_index: int
) -> PromptsByFrame:
    indices = [first_index if name is None else find_frame(video, name) for _, _, name in options]
    prompts = parse_prompts(list(zip(options, indices, strict=True)))
    return {index: clip_prompts(prompts[index], video.shape) for index in prompts}


def _resolve_file_prompts(objects: Mapping[int, ObjectPrompts], video: Video) -> PromptsByFrame:
    """Finds each entry's frame. Further clicks on a frame are added to the object's prompt."""
    prompts: PromptsByFrame = {}
    for object_id, entry in objects.items():
        for entry_index, (frame_name, prompt) in enumerate(entry.prompts):
            with prefix_errors(f"object {object_id}: prompts[{entry_index}]"):
                frame_prompts = prompts.setdefault(find_frame(video, frame_name), {})
                if earlier := frame_prompts.get(object_id):
                    if prompt.box or prompt.restart:
                        raise InputError("a box or a restart must be the first entry of its frame")
                    points, exclude = (
                        earlier.points + prompt.points,
                        earlier.exclude + prompt.exclude,
                    )
                    prompt = Prompt(earlier.box, points, exclude, earlier.restart)
                frame_prompts[object_id] = clip_prompt(prompt, video.shape)
    return prompts


def _count_pixels(ids: np.ndarray) -> dict[int, int]:
    """Returns the area of each object in `ids` [H, W], by id."""
    object_ids, areas = np.unique(ids[ids > 0], return_counts=True)
    return dict(zip(object_ids.tolist(), areas.tolist(), strict=True))
