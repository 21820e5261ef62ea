"""The input masks that are id maps: one image for all objects of a frame."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from data_pipelines.errors import InputError, format_size
from data_pipelines.masks import Mask, read_mask
from data_pipelines.masks.color_ids import ColorIdMap
from data_pipelines.video.base import Video
from vos_jax.segmentation.mask_files import assign_mask_files
from vos_jax.segmentation.object_options import ObjectOption


class InputMasks:
    """Validates every mask file at once, and reads each again when its frame is tracked.

    Attributes:
      files: the mask files, by frame index.
      palette: uint8 [256, 3], the color of each object id.
    """

    def __init__(
        self,
        options: Path | Sequence[ObjectOption],
        video: Video,
        read_options: Mapping[str, Any] | None = None,
        first_index: int = 0,
    ):
        """Reads the files.

        Args:
          options: the `--mask` options, or the path of the only one.
          video: supplies the frames' names and size.
          read_options: keyword arguments for `read_mask`.
          first_index: the frame of a mask file without `--mask-frame`.
        """
        if isinstance(options, Path):
            options = [ObjectOption("--mask", str(options))]
        self.files = dict(sorted(assign_mask_files(options, video, first_index).items()))
        self._read_file = functools.lru_cache(1)(functools.partial(read_mask, **read_options or {}))
        self._color_ids = ColorIdMap()
        for file in self.files.values():
            mask = self._read_file(file)
            if mask.ids.shape != video.shape:
                raise InputError(
                    f"the mask {file} is {format_size(mask.ids.shape)}, "
                    f"but the frames of {video.path} are {format_size(video.shape)}"
                )
            self._color_ids.add_mask(mask, str(file))
        self.palette = self._color_ids.palette
        # If no file has an object, void is the foreground of a 0/255 mask in the DAVIS palette.
        masks = map(self._read_renumbered_mask, self.files.values())
        self._is_void_foreground = not any(mask.ids.any() for mask in masks)

    def read_ids(self, index: int) -> np.ndarray | None:
        """Returns the object ids [H, W] of frame `index`, or None if no mask gives it any."""
        if (file := self.files.get(index)) is None:
            return None
        mask = self._read_renumbered_mask(file)
        ids = mask.void.astype(np.uint8) if self._is_void_foreground else mask.ids
        return ids if ids.any() else None

    def _read_renumbered_mask(self, file: Path) -> Mask:
        return self._color_ids.renumber_mask(self._read_file(file), str(file))
