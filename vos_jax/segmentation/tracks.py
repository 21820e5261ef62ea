"""`tracks.csv`: a row for each frame and visible object."""

import csv
import itertools
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple, TextIO

import cv2
import numpy as np

from vos_jax.segmentation.frame_files import FrameResult

_FORMULA_PREFIXES = ("=", "+", "-", "@")


class TrackRow(NamedTuple):
    """One object on one frame. The box lies in `frame[y0:y1, x0:x1]`."""

    frame: int
    frame_name: str
    timestamp: float
    id: int
    name: str
    area: int
    x0: int
    y0: int
    x1: int
    y1: int
    centroid_x: float
    centroid_y: float
    confidence: float


class TracksWriter:
    """Streams the rows to a text file that was opened with `newline=""`."""

    def __init__(self, file: TextIO, names: Mapping[int, str]):
        """Writes the header to `file`. `names` are the objects' names, by id."""
        csv.writer(file).writerow(TrackRow._fields)
        # Quoted, so that a spreadsheet that splits at semicolons finds no formula inside a name.
        self._writer, self._names = csv.writer(file, quoting=csv.QUOTE_STRINGS), names

    def write_frame(self, index: int, name: str, timestamp: float, masks: FrameResult) -> None:
        """Writes a row for each visible object.

        Args:
          index: the frame's index in the whole video.
          name: the frame's name.
          timestamp: seconds from the video's first frame.
          masks: the frame's objects.
        """
        for object_id, mask in masks.iterate_masks():
            x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
            moments = cv2.moments(mask[y : y + height, x : x + width].view(np.uint8), True)
            area = moments["m00"]
            row = TrackRow(
                *(index, _escape_formula(name), timestamp),
                *(object_id, _escape_formula(self._names.get(object_id, "")), int(area)),
                *(x, y, x + width, y + height),
                *(round(x + moments["m10"] / area, 2), round(y + moments["m01"] / area, 2)),
                masks.confidence[object_id],
            )
            self._writer.writerow(row)


def iterate_track_rows(path: Path) -> Iterator[TrackRow]:
    """Yields the rows of a file that `TracksWriter` wrote. Text keeps its escaping."""
    types = list(typing.get_type_hints(TrackRow).values())
    with path.open(encoding="utf-8", newline="") as file:
        for cells in itertools.islice(csv.reader(file), 1, None):
            yield TrackRow(*(parse(cell) for parse, cell in zip(types, cells, strict=True)))


def _escape_formula(text: str) -> str:
    """Prepends an apostrophe to text that a spreadsheet would evaluate."""
    return f"'{text}" if text.lstrip().startswith(_FORMULA_PREFIXES) else text
