"""The types of every data set: sequences whose files are read on demand."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, Protocol

import numpy as np

from data_pipelines.datasets.labels import read_object_mask
from data_pipelines.errors import InputError
from data_pipelines.masks import Mask, read_mask
from data_pipelines.masks.color_ids import ColorIdMap, get_mask_colors, list_object_ids
from data_pipelines.video.base import check_frame_size
from data_pipelines.video.bit_depth import IntensityRange
from data_pipelines.video.frames import estimate_intensity_range, read_frame


class ByteSource(Protocol):
    """An encoded frame or mask: a `Path`, or a record. `str(source)` names it in errors."""

    def read_bytes(self) -> bytes: ...

    def is_file(self) -> bool: ...


@dataclasses.dataclass(frozen=True)
class Target:
    """One object to track.

    Attributes:
      id: its id in the masks.
      first: the index of the frame whose mask is the tracker's input.
      stop: it is scored before this frame index; None for the end of the sequence.
      category: its class name, if the data set has one.
      seen: whether `category` occurs in the training split; None if unknown.
      scored: the indices of the frames that it is scored on; None for those from `first`
        (exclusive) to `stop`.
      name: the name of its directory of masks, if its sequence has `object_masks`.
    """

    id: int
    first: int
    stop: int | None = None
    category: str | None = None
    seen: bool | None = None
    scored: tuple[int, ...] | None = None
    name: str | None = None


@dataclasses.dataclass(frozen=True)
class Sequence:
    """Frames, and masks for some of them. A static image is a sequence of one frame.

    Attributes:
      name: the name of its directory of results.
      frame_names: file stems, in time order.
      frames: the encoded frames, in the same order.
      masks: the encoded ground truth, by frame index.
      targets: the objects; None if the masks define them.
      required: the indices of the frames that results must cover; None for all.
      decode_mask: a function from a mask file's bytes and name to a `Mask`.
      decode_result: the same for a method's results; None for `decode_mask`.
      object_masks: if objects may overlap, each one's binary masks, by id and frame index. Results
        then have a directory for each object too, and `masks` shows the smaller object on top.
    """

    name: str
    frame_names: tuple[str, ...]
    frames: tuple[ByteSource, ...]
    masks: Mapping[int, ByteSource]
    targets: tuple[Target, ...] | None = None
    required: tuple[int, ...] | None = None
    decode_mask: Callable[[bytes, str], Mask] = read_mask
    decode_result: Callable[[bytes, str], Mask] | None = None
    object_masks: Mapping[int, Mapping[int, ByteSource]] | None = None

    def __len__(self) -> int:
        return len(self.frames)

    @property
    def annotated(self) -> tuple[int, ...]:
        """Indices of the frames that have a mask, in order."""
        return tuple(sorted(self.masks))

    @property
    def result_frames(self) -> tuple[int, ...]:
        """Indices of the frames for which a method must write a mask."""
        return tuple(range(len(self))) if self.required is None else self.required

    def frame(self, index: int) -> np.ndarray:
        """Reads frame `index` as RGB uint8 [H, W, 3]."""
        return self.decode_frame(index, self.frames[index].read_bytes())

    def decode_frame(self, index: int, data: bytes) -> np.ndarray:
        """Decodes `data`, the bytes of frame `index`, as RGB uint8 [H, W, 3]."""
        name = str(self.frames[index])
        return read_frame(data, name, get_intensity_range=lambda: self._intensity_range)

    def check_size(
        self, source: ByteSource, shape: tuple[int, ...], first_shape: tuple[int, ...]
    ) -> None:
        """Raises InputError if a frame or a mask differs in size from the first frame.

        Args:
          source: the file that was decoded.
          shape: its shape, [H, W, ...].
          first_shape: the shape of this sequence's first frame.
        """
        check_frame_size(source, shape, self.name, first_shape)

    def mask(self, index: int) -> Mask:
        """Reads the ground truth of an annotated frame: `.ids` [H, W], and `.void` [H, W]."""
        mask = self._read_annotation(index)
        return mask if len(self.masks) == 1 else self.renumber_mask(mask, str(self.masks[index]))

    def read_object_masks(self, index: int, object_ids: Iterable[int]) -> dict[int, np.ndarray]:
        """Reads the ground truth of `object_ids` on frame `index`: bool [H, W], overlaps kept."""
        if self.object_masks is None:
            ids = self.mask(index).ids
            return {object_id: ids == object_id for object_id in object_ids}
        sources = {object_id: self.object_masks[object_id][index] for object_id in object_ids}
        return {i: read_object_mask(x.read_bytes(), str(x)) for i, x in sources.items()}

    def read_result(self, source: ByteSource) -> Mask:
        """Reads a method's mask for this sequence, with the ids of that file alone."""
        decode = self.decode_result or self.decode_mask
        if decode is read_mask:
            decode = functools.partial(read_mask, is_prediction=True)
        return decode(source.read_bytes(), str(source))

    def renumber_mask(self, mask: Mask, name: str) -> Mask:
        """Returns `mask`, which errors call `name`, with the ids of this sequence's ground truth.

        Objects that a file identifies by color are matched by color.
        """
        if not get_mask_colors(mask) and (self.targets or self._has_first_stored_ids(mask)):
            return mask
        has_first_colors = self._first_color_map.has_colors(mask)
        color_map = self._first_color_map if has_first_colors else self._complete_color_map
        return color_map.renumber_mask(mask, name)

    def has_colors(self, mask: Mask) -> bool:
        """Returns whether `renumber_mask` finds every object of `mask` in the ground truth."""
        return self._first_color_map.has_colors(mask) or self._complete_color_map.has_colors(mask)

    def missing_files(self) -> list[str]:
        """Returns the listed files that do not exist, without opening any."""
        return [str(file) for file in (*self.frames, *self.masks.values()) if not file.is_file()]

    @functools.cached_property
    def _intensity_range(self) -> IntensityRange | None:
        return estimate_intensity_range(self.frames)

    @functools.cached_property
    def _first_stored_ids(self) -> set[int]:
        """The ids that the first mask stores; empty if it identifies its objects by color."""
        mask = self._read_annotation(self.annotated[0])
        return set() if get_mask_colors(mask) else set(list_object_ids(mask))

    @functools.cached_property
    def _first_color_map(self) -> ColorIdMap:
        return self._create_color_map(self.annotated[:1])

    @functools.cached_property
    def _complete_color_map(self) -> ColorIdMap:
        return self._create_color_map(self.annotated)

    def _has_first_stored_ids(self, mask: Mask) -> bool:
        """Returns whether the first mask stores every id of `mask`, so that none is renumbered."""
        return self._first_stored_ids.issuperset(list_object_ids(mask))

    def _create_color_map(self, indices: Iterable[int]) -> ColorIdMap:
        color_map = ColorIdMap()
        for index in indices:
            color_map.add_mask(self._read_annotation(index), str(self.masks[index]))
        return color_map

    def _read_annotation(self, index: int) -> Mask:
        return self.decode_mask(self.masks[index].read_bytes(), str(self.masks[index]))


@dataclasses.dataclass(frozen=True)
class Rules:
    """A benchmark's evaluation protocol.

    Attributes:
      score_last_frame: whether the last of `result_frames` is scored. DAVIS excludes it.
      late_objects: whether a new id in a later mask starts an object, in a sequence without
        `targets`.
      zip_folder: the directory of the sequences in the zip for the benchmark's server.
      score_sparse_last_frame: whether the last frame is scored, whatever `score_last_frame` is, in
        a sequence that lacks ground truth for some frame after its first mask.
      scorer: whose definitions of the metrics apply: "davis", "ytvos", "lvos", "mosev2", "vost" or
        "sav".
    """

    score_last_frame: bool = False
    late_objects: bool = False
    zip_folder: str = ""
    score_sparse_last_frame: bool = False
    scorer: str = "davis"


@dataclasses.dataclass(frozen=True)
class Dataset:
    """One split of a data set. It holds paths and no pixels, so it is cheap to pickle.

    Attributes:
      name: its key in `LAYOUTS`.
      root: an absolute path or a URL.
      split: the split's name.
      sequences: the sequences, in the data set's order.
      rules: the evaluation protocol.
      mask_options: the arguments of `set_mask_options`.
    """

    name: str
    root: str
    split: str
    sequences: tuple[Sequence, ...]
    rules: Rules = Rules()
    mask_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.sequences)

    def __getitem__(self, index: int) -> Sequence:
        return self.sequences[index]

    def __iter__(self) -> Iterator[Sequence]:
        return iter(self.sequences)

    def missing_files(self) -> list[str]:
        """Returns the listed files that do not exist, without opening any."""
        return [file for sequence in self for file in sequence.missing_files()]

    def require_files(self) -> None:
        if missing := self.missing_files():
            raise InputError(f"{missing[0]} is missing ({len(missing)} missing in all)")

    def set_mask_options(self, **options: Any) -> "Dataset":
        """Returns a copy whose ground truth is read by `read_mask` with the keywords `options`."""
        if not options:
            return self
        if any(sequence.decode_mask is not read_mask for sequence in self):
            raise InputError(
                f"{self.name} defines its mask format: remove --mask-format and --mask-background"
            )
        decode_mask = functools.partial(read_mask, **options)
        sequences = tuple(
            dataclasses.replace(sequence, decode_mask=decode_mask, decode_result=read_mask)
            for sequence in self
        )
        return dataclasses.replace(self, sequences=sequences, mask_options=options)

    def select_sequences(self, names: tuple[str, ...]) -> "Dataset":
        """Returns the sequences in `names`, in the data set's order; all if `names` is empty."""
        requested = set(names)
        if unknown := requested - {sequence.name for sequence in self}:
            raise InputError(f"{self.name} {self.split} has no sequence {min(unknown)!r}")
        selected = tuple(
            sequence for sequence in self if not requested or sequence.name in requested
        )
        return dataclasses.replace(self, sequences=selected)
