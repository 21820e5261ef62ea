"""Selects the frames of a finished run that are most worth reviewing."""

import itertools
import math
import statistics
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import NamedTuple

from vos_jax.segmentation.tracks import TrackRow

_MAX_EVENT_COUNT = 10
_HISTORY_LENGTH = 5  # frames; also the distance within which an object's events are one event
_MIN_CONFIDENCE_DROP = 0.15  # below the median of the history
_MIN_JUMP = 0.5  # of the box's diagonal, away from where the previous motion leads
_MIN_AREA_RATIO = 2.0


class ReviewEvent(NamedTuple):
    """A reason to look at one object on one frame."""

    frame_index: int
    object_id: int
    reason: str
    severity: float  # from 0 to 1


def find_review_events(
    rows: Iterable[TrackRow], indices: range, get_specified_ids: Callable[[int], Collection[int]]
) -> list[ReviewEvent]:
    """Returns the most severe events, in frame order.

    Args:
      rows: the rows of `tracks.csv`, in frame order.
      indices: the frames that were tracked.
      get_specified_ids: returns the objects that the user specified on a frame, by a mask, a
        prompt, an absence or a removal. They have no event there.
    """
    selected: list[ReviewEvent] = []
    for event in sorted(_iterate_events(rows, indices), key=lambda event: -event.severity):
        is_repeated = any(
            other.object_id == event.object_id
            and abs(other.frame_index - event.frame_index) <= _HISTORY_LENGTH * indices.step
            and {other.reason, event.reason} != {"vanished", "returned"}
            for other in selected
        )
        if not is_repeated and event.object_id not in get_specified_ids(event.frame_index):
            selected.append(event)
            if len(selected) == _MAX_EVENT_COUNT:
                break
    return sorted(selected)


def _iterate_events(rows: Iterable[TrackRow], indices: range) -> Iterator[ReviewEvent]:
    histories: dict[int, list[TrackRow]] = {}  # each object's latest consecutive rows
    for row in rows:
        history = histories.get(row.id, [])
        if history and history[-1].frame + indices.step < row.frame:
            yield ReviewEvent(history[-1].frame + indices.step, row.id, "vanished", 1)
            yield ReviewEvent(row.frame, row.id, "returned", 1)
            history = []
        elif history:
            yield from _compare_with_history(row, history)
        histories[row.id] = [*history, row][-_HISTORY_LENGTH:]
    for object_id, history in histories.items():
        if history[-1].frame < indices[-1]:
            yield ReviewEvent(history[-1].frame + indices.step, object_id, "vanished", 1)


def _compare_with_history(row: TrackRow, history: Sequence[TrackRow]) -> Iterator[ReviewEvent]:
    baseline = statistics.median(earlier.confidence for earlier in history)
    if baseline - row.confidence >= _MIN_CONFIDENCE_DROP:
        reason = f"confidence fell from {baseline:.2f} to {row.confidence:.2f}"
        yield ReviewEvent(row.frame, row.id, reason, min(baseline - row.confidence, 0.99))

    previous = history[-1]
    centroids = [complex(x.centroid_x, x.centroid_y) for x in (*history[-2:], row)]
    moves = [end - start for start, end in itertools.pairwise(centroids)]
    distance = min(abs(moves[-1]), abs(moves[-1] - moves[0]) if len(moves) > 1 else math.inf)
    jump = distance / math.hypot(previous.x1 - previous.x0, previous.y1 - previous.y0)
    if jump >= _MIN_JUMP:
        reason = f"jumped by {abs(moves[-1]):.0f} pixels"
        yield ReviewEvent(row.frame, row.id, reason, jump / (1 + jump))

    area_ratio = max(row.area, previous.area) / min(row.area, previous.area)
    if area_ratio >= _MIN_AREA_RATIO:
        reason = f"area jumped from {previous.area} to {row.area} pixels"
        yield ReviewEvent(row.frame, row.id, reason, 1 - 1 / area_ratio)
