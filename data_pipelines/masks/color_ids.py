"""Gives each object one id across a video's mask files, which may number their objects apart."""

import itertools

import numpy as np

from data_pipelines.errors import InputError
from data_pipelines.masks.mask import Mask, list_values
from data_pipelines.masks.palette import (
    DEFAULT_PALETTE,
    DISTINCT_DISTANCE,
    INVISIBLE_DISTANCE,
    WHITE,
    compute_color_distance,
    pack_colors,
    unpack_colors,
)

_WHITE_LEVEL = 255  # an id beside other gray levels, but a binary mask's white when it is alone


class ColorIdMap:
    """Numbers colors in order of appearance, so that a later mask never changes an earlier id.

    Files that store ids keep them, unless an id's palette color was numbered here. Files that
    identify objects by color are matched to the closest known colors, one to one.

    Attributes:
      palette: uint8 [256, 3], the color of each id of the video.
    """

    def __init__(self) -> None:
        self.palette = DEFAULT_PALETTE.copy()
        self._ids_by_color: dict[int, int] = {}
        self._used_ids: set[int] = set()
        self._assigned_ids: set[int] = set()  # chosen here for a color, not stored in a file
        self._estimated_colors: set[int] = set()
        self._backgrounds: set[int] = set()
        self._indices_by_unknown_color: dict[int, int] = {}

    def add_mask(self, mask: Mask, name: str) -> None:
        """Registers the objects of the video's next mask, which errors call `name`."""
        if self._is_blank(mask):
            return
        if not mask.ids.all():
            self._backgrounds.add(mask.background)
        colors, matches = _get_colors_by_id(mask), self._match_objects(mask)
        for file_id in sorted(colors.keys() - matches.keys()):
            color = colors[file_id]
            if not mask.colors:
                self._add_stored_id(file_id, color, name)
            elif (
                mask.colors == (WHITE,) and not self._assigned_ids and not mask.has_palette_indices
            ):
                self._ids_by_color[WHITE] = 1
                self._used_ids.add(1)
            else:
                first_choice = file_id if mask.has_palette_indices else 1
                candidates = itertools.chain([first_choice], itertools.count(1))
                video_id = next(free for free in candidates if free not in self._used_ids)
                self._assigned_ids.add(video_id)
                self._register_id(video_id, color)
                if mask.has_estimated_colors:
                    self._estimated_colors.add(color)

    def has_colors(self, mask: Mask) -> bool:
        """Returns whether every object of `mask` matches one that was added."""
        matches = self._match_objects(mask)
        stored_ids = self._used_ids - self._assigned_ids
        return self._is_blank(mask) or all(
            file_id in matches or (not mask.colors and file_id in stored_ids)
            for file_id in list_object_ids(mask)
        )

    def renumber_mask(self, mask: Mask, name: str) -> Mask:
        """Returns `mask`, which errors call `name`, with the video's ids and palette."""
        if not mask.colors and not self._assigned_ids and not get_mask_colors(mask):
            return Mask(mask.ids, mask.void, self.palette)
        if self._is_blank(mask):
            return Mask(np.zeros_like(mask.ids), mask.void, self.palette)
        colors, matches = _get_colors_by_id(mask), self._match_objects(mask)
        video_ids = {file_id: matches.get(file_id, file_id) for file_id in colors}
        for file_id in sorted(colors.keys() - matches.keys()):
            color = colors[file_id]
            # A file in a foreign palette is matched by index, if its indices are consistent.
            is_indexed = not mask.colors or (
                mask.has_palette_indices
                and self._indices_by_unknown_color.setdefault(color, file_id) == file_id
            )
            if not is_indexed or file_id in matches.values():
                raise InputError(f"{name}: no object of its video has the color #{color:06x}")
        dtype = np.uint8 if max(video_ids.values(), default=0) < 256 else np.int32
        table = np.zeros(max(video_ids, default=0) + 1, dtype)
        table[list(video_ids)] = list(video_ids.values())
        return Mask(table[mask.ids], mask.void, self.palette)

    def _add_stored_id(self, object_id: int, color: int, name: str) -> None:
        if object_id in self._assigned_ids:
            raise InputError(
                f"{name} has the id {object_id}, which was assigned to another color of an "
                "earlier, painted mask; save all masks of a video in the same format"
            )
        if object_id not in self._used_ids:
            self._register_id(object_id, color)
            if object_id == _WHITE_LEVEL:
                self._ids_by_color.setdefault(WHITE, object_id)

    def _register_id(self, object_id: int, color: int) -> None:
        self._used_ids.add(object_id)
        if object_id < 256:
            self.palette[object_id] = unpack_colors(color)
        if object_id < 256 or object_id in self._assigned_ids:
            self._ids_by_color.setdefault(color, object_id)

    def _is_blank(self, mask: Mask) -> bool:
        """Returns whether `mask` is uniformly filled with the background color of another file."""
        return mask.background in self._backgrounds - {0} and mask.ids.min() == mask.ids.max()

    def _match_objects(self, mask: Mask) -> dict[int, int]:
        """Maps the ids of `mask` to the video's ids by color, closest pairs first."""
        colors = _get_colors_by_id(mask)
        known = {
            color: video_id
            for color, video_id in self._ids_by_color.items()
            if mask.colors or video_id in self._assigned_ids
        }
        matches = {}
        has_white_level = not mask.colors and _WHITE_LEVEL in colors
        if has_white_level and _WHITE_LEVEL not in self._used_ids and WHITE in self._ids_by_color:
            matches[_WHITE_LEVEL] = self._ids_by_color[WHITE]
        file_ids, video_ids = list(colors), list(known.values())
        file_rgb = unpack_colors(np.array(list(colors.values()), np.int32))
        distances = compute_color_distance(
            file_rgb[:, None], unpack_colors(np.array(list(known), np.int32))
        )
        is_estimated = (
            np.isin(list(known), list(self._estimated_colors)) | mask.has_estimated_colors
        )
        tolerances = np.where(is_estimated, DISTINCT_DISTANCE, INVISIBLE_DISTANCE)
        # Near black, channel values are ids, so the tolerance shrinks to 0.
        rows, columns = np.nonzero(
            distances <= np.minimum(tolerances, file_rgb.max(axis=1, keepdims=True) // 4)
        )
        for pair in np.argsort(distances[rows, columns], kind="stable"):
            file_id, video_id = file_ids[rows[pair]], video_ids[columns[pair]]
            if file_id not in matches and video_id not in matches.values():
                matches[file_id] = video_id
        return matches


def get_mask_colors(mask: Mask) -> tuple[int, ...]:
    """Returns the colors of `mask` whose ids depend on the video's other masks in any case."""
    if mask.colors:
        return mask.colors
    if mask.background and mask.ids.min() == mask.ids.max():
        return (mask.background,)
    return (WHITE,) if mask.ids.max() >= _WHITE_LEVEL and _WHITE_LEVEL in mask.ids else ()


def list_object_ids(mask: Mask) -> list[int]:
    """Returns the sorted ids of `mask`, without the background."""
    if (max_id := int(mask.ids.max())) <= 1:  # several times faster, for a single object
        return [1] * max_id
    return [object_id for object_id in list_values(mask.ids).tolist() if object_id > 0]


def _get_colors_by_id(mask: Mask) -> dict[int, int]:
    """Maps each id of `mask` to its 0xRRGGBB."""
    object_ids = list_object_ids(mask)
    colors = mask.colors or pack_colors(mask.palette[np.array(object_ids, int) % 256]).tolist()
    return dict(zip(object_ids, colors, strict=True))
