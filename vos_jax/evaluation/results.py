"""Reads a method's mask files, with the ids that the ground truth gives the objects."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import numpy as np

from data_pipelines.datasets.labels import read_object_mask
from data_pipelines.errors import InputError, format_size
from data_pipelines.images import open_image
from data_pipelines.masks import VOID, Mask
from data_pipelines.masks.color_ids import ColorIdMap, list_object_ids
from data_pipelines.masks.mask import list_values
from data_pipelines.masks.palette import WHITE, unpack_colors
from vos_jax.evaluation import records
from vos_jax.evaluation.protocol import Task

_SAMPLE_COUNT = 8  # frames that decide whether a sequence's results are probability maps
_MIN_PROBABILITY_LEVEL_COUNT = 16
_MAX_STRAY_ID = 15  # a lone gray level up to this is a wrong id rather than a probability
_LUMA_WEIGHTS = (0.299, 0.587, 0.114)


def get_mask_path(
    masks_directory: Path, task: Task, index: int, object_id: int | None = None
) -> Path:
    """Returns the path of a result.

    Args:
      masks_directory: holds `<sequence>/<frame>.png`, or `<sequence>/<object>/<frame>.png` if
        `task.has_overlaps`.
      task: the sequence and its objects.
      index: the frame's index.
      object_id: the object; needed only if `task.has_overlaps`.
    """
    directory = masks_directory / task.sequence.name
    if task.has_overlaps:
        directory /= next(str(target.name) for target in task.targets if target.id == object_id)
    return directory / f"{task.sequence.frame_names[index]}.png"


def list_mask_paths(masks_directory: Path, task: Task) -> list[Path]:
    """Returns the paths of all results that `evaluate` writes for `task`."""
    object_ids = [target.id for target in task.targets] if task.has_overlaps else [None]
    return [
        get_mask_path(masks_directory, task, index, object_id)
        for object_id in object_ids
        for index in task.sequence.result_frames
    ]


@dataclasses.dataclass(frozen=True)
class ResultReader:
    """The results for one sequence.

    Attributes:
      masks_directory: as for `get_mask_path`.
      task: the sequence and its objects.
    """

    masks_directory: Path
    task: Task

    def read_masks(self, index: int, object_ids: Iterable[int]) -> dict[int, np.ndarray]:
        """Returns bool [H, W] for each of `object_ids` on frame `index`."""
        if not self.task.has_overlaps:
            labels = self.read_labels(index)
            return {object_id: labels == object_id for object_id in object_ids}
        paths = {i: get_mask_path(self.masks_directory, self.task, index, i) for i in object_ids}
        return {i: read_object_mask(path.read_bytes(), str(path)) for i, path in paths.items()}

    def read_labels(self, index: int) -> np.ndarray:
        """Returns the ids [H, W] of frame `index`, for a task without overlaps.

        Raises:
          InputError: if the file is unreadable, or has an object that the ground truth lacks.
        """
        path = get_mask_path(self.masks_directory, self.task, index)
        object_ids = [target.id for target in self.task.targets]
        first_id = np.array(object_ids[0], np.min_scalar_type(object_ids[0]))
        if self._has_black_and_white_levels and (is_white := _read_white(path)) is not None:
            return (is_white != self._is_inverted) * first_id
        if self._has_probability_maps and (levels := _read_gray_levels(path)) is not None:
            return (levels > 127) * first_id
        if self._legacy_ids is not None:
            return self._legacy_ids[np.asarray(open_image(path))]
        sequence = self.task.sequence
        mask = sequence.read_result(path)
        if len(object_ids) == 1 and (mask.colors == (WHITE,) or self._is_inverted):
            # A result that covers nearly the whole frame looks inverted, or the reverse.
            is_flipped = _is_dark_on_light(mask) != self._is_inverted
            return (mask.ids == 0 if is_flipped else mask.ids > 0) * first_id
        if self._has_other_colors or (self._has_ids_from_colors and not sequence.has_colors(mask)):
            return self._renumber_by_first_masks(mask, path)
        renumbered = sequence.renumber_mask(mask, str(path))
        if unknown_ids := set(list_object_ids(renumbered)) - set(object_ids):
            raise InputError(
                f"{path} has the id {min(unknown_ids)}, but its sequence's objects are {object_ids}"
            )
        # Grayscale ground truth may have the id 255, which is void in a palette file.
        return np.where(mask.void, VOID, renumbered.ids) if VOID in object_ids else renumbered.ids

    def _renumber_by_first_masks(self, mask: Mask, path: Path) -> np.ndarray:
        """Returns the ground truth's ids [H, W] for `mask`, which was read from `path`."""
        ids_by_stored_id = self._ids_by_stored_id
        mask = self._result_color_map.renumber_mask(mask, str(path))
        labels = np.zeros(mask.ids.shape, np.int32)
        for stored_id in list_object_ids(mask):
            if stored_id not in ids_by_stored_id:
                raise InputError(
                    f"{path} has the id {stored_id}, which has no color of the ground truth, and "
                    "covers no object, or several, in the results for the objects' first frames"
                )
            labels[mask.ids == stored_id] = ids_by_stored_id[stored_id]
        return labels

    def _match_first_masks(self, read_ids: Callable[[Path], np.ndarray]) -> dict[int, int]:
        """Maps the id that `read_ids` gives most of an object on its first frame to its own id."""
        stored_ids_by_id: dict[int, int] = {}
        for target in self.task.targets:
            is_object = self.task.sequence.mask(target.first).ids == target.id
            path = get_mask_path(self.masks_directory, self.task, target.first)
            if not path.is_file():
                raise InputError(
                    f"the results lack {path}, which must show the objects' ids, because the "
                    "ground truth identifies them only by colors that the results do not have; "
                    "if its palette indices are the ids, pass --mask-format ids"
                )
            if (stored_ids := read_ids(path)).shape != is_object.shape:
                raise InputError(
                    f"{path} is {format_size(stored_ids.shape)}, "
                    f"but its ground truth is {format_size(is_object.shape)}"
                )
            stored_ids_by_id[target.id] = int(
                np.bincount(stored_ids[is_object], minlength=1).argmax()
            )
        counts = collections.Counter(stored_ids_by_id.values())
        return {x: i for i, x in stored_ids_by_id.items() if x and counts[x] == 1}

    def _decode_annotation(self, index: int) -> Mask:
        """Returns the ground truth of frame `index`, with the ids of that file alone."""
        source = self.task.sequence.masks[index]
        return self.task.sequence.decode_mask(source.read_bytes(), str(source))

    @functools.cached_property
    def _first_results(self) -> dict[Path, Mask]:
        """The results for the frames on which objects start; none if one is missing."""
        indices = sorted(self.task.start_indices)
        paths = [get_mask_path(self.masks_directory, self.task, index) for index in indices]
        is_complete = all(path.is_file() for path in paths)
        return {path: self.task.sequence.read_result(path) for path in paths if is_complete}

    @functools.cached_property
    def _result_color_map(self) -> ColorIdMap:
        """Gives each color of the results one id, whichever other colors a file has."""
        color_map = ColorIdMap()
        for path, mask in self._first_results.items():
            color_map.add_mask(mask, str(path))
        return color_map

    @functools.cached_property
    def _ids_by_stored_id(self) -> dict[int, int]:
        def read_ids(path: Path) -> np.ndarray:
            mask = self.task.sequence.read_result(path)
            return self._result_color_map.renumber_mask(mask, str(path)).ids

        return self._match_first_masks(read_ids)

    @functools.cached_property
    def _first_annotations(self) -> list[Mask]:
        return list(map(self._decode_annotation, self.task.start_indices))

    @functools.cached_property
    def _has_other_colors(self) -> bool:
        """Whether the first results share neither stored ids nor colors with the ground truth."""
        if len(self.task.targets) == 1:
            return False
        results = self._first_results.values()
        has_colors = any(mask.colors for mask in (*self._first_annotations, *results))
        return has_colors and not all(map(self.task.sequence.has_colors, results))

    @functools.cached_property
    def _has_ids_from_colors(self) -> bool:
        """Whether the ground truth stores no ids, as in RGB or if its palette changes by file."""
        sequence = self.task.sequence
        if len(self.task.targets) == 1 or not any(x.colors for x in self._first_annotations):
            return False
        return any(x.colors and not x.has_palette_indices for x in self._first_annotations) or any(
            not np.array_equal(self._decode_annotation(index).ids, sequence.mask(index).ids)
            for index in sequence.annotated
        )

    def _iterate_scored_paths(self) -> Iterator[Path]:
        return (get_mask_path(self.masks_directory, self.task, index) for index in self.task.scored)

    @functools.cached_property
    def _is_inverted(self) -> bool:
        """Whether the results are black on white, as the first that is not all white shows."""
        masks = map(self.task.sequence.read_result, self._iterate_scored_paths())
        return next((_is_dark_on_light(mask) for mask in masks if not mask.ids.all()), False)

    @functools.cached_property
    def _has_black_and_white_levels(self) -> bool:
        """Whether the only object's results start as 0 and 255, which need no interpretation."""
        first_path = next(self._iterate_scored_paths())
        return len(self.task.targets) == 1 and _read_white(first_path) is not None

    @functools.cached_property
    def _has_probability_maps(self) -> bool:
        """Whether the results are 8-bit probabilities of the sequence's only object.

        A single file cannot show this: where the object is occluded, a map has only levels such as
        0, 1 and 2, which would read as ids.
        """
        if len(self.task.targets) > 1:
            return False
        indices = list(self.task.scored)
        for index in indices[:: 1 + len(indices) // _SAMPLE_COUNT]:
            levels = _read_gray_levels(get_mask_path(self.masks_directory, self.task, index))
            if levels is None:
                return False
            values = list_values(levels)
            is_faint = 0 < values[0] < values[-1] <= 127  # a label image has the level 0
            if is_faint or len(values) >= _MIN_PROBABILITY_LEVEL_COUNT:
                return True
            if len(values) == 2 and values[0] == 0 and not self._is_label_level(int(values[1])):
                return True
        return False

    def _is_label_level(self, level: int) -> bool:
        """Returns whether a gray `level` is white, an id, or the only object's color as gray."""
        (target,) = self.task.targets
        if level in (target.id, 255) or level <= _MAX_STRAY_ID:
            return True
        color = self.task.sequence.mask(target.first).palette[target.id % 256]
        return bool(abs(color @ _LUMA_WEIGHTS - level) <= 1)

    @functools.cached_property
    def _legacy_ids(self) -> np.ndarray | None:
        """The current id for each id in masks that 0.2.0 wrote for RGB ground truth, or None.

        That release numbered colors in (R, G, B) order and wrote the default palette, so a stored
        color can be another object's. The mask of an object's first frame shows its stored id.
        """
        sequence = self.task.sequence
        if not records.is_legacy_masks_directory(self.masks_directory):
            return None
        if open_image(sequence.masks[sequence.annotated[0]].read_bytes()).mode[:3] != "RGB":
            return None
        table = np.zeros(256, np.int32)
        ids_by_stored_id = self._match_first_masks(lambda path: np.asarray(open_image(path)))
        table[list(ids_by_stored_id)] = list(ids_by_stored_id.values())
        return table


def _is_dark_on_light(mask: Mask) -> bool:
    """Returns whether `mask` is binary, and was read with a light background."""
    is_light = mask.colors == (WHITE,) and unpack_colors(mask.background).min() > 127
    return bool(is_light and not mask.ids.all())


def _read_white(path: Path) -> np.ndarray | None:
    """Returns bool [H, W] if the image has only the gray levels 0 and 255, and otherwise None."""
    levels = _read_gray_levels(path)
    return levels > 0 if levels is not None and set(list_values(levels)) <= {0, 255} else None


def _read_gray_levels(path: Path) -> np.ndarray | None:
    """Returns uint8 [H, W] if the image is gray, also if stored as RGB, and otherwise None."""
    image = open_image(path)
    if image.mode not in ("L", "RGB"):
        return None
    pixels = np.atleast_3d(np.asarray(image))
    return pixels[..., 0] if (pixels[..., 1:] == pixels[..., :1]).all() else None
