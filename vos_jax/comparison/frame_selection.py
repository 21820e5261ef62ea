"""Selects the frames on which the scores of the compared runs differ most."""

import dataclasses

import numpy as np

from vos_jax.comparison.pairing import Comparison

# Frames within this fraction of an object's frame count from a selected frame are suppressed,
# because they usually show the same failure.
_SUPPRESSION_RADIUS = 0.1


@dataclasses.dataclass(frozen=True)
class SelectedFrame:
    """One object in one frame.

    Attributes:
      object_index: an index into `Comparison.objects`.
      frame_index: an index into that object's scored frames.
      scores: [row], the J&F of each row's first run, from 0 to 100.
    """

    object_index: int
    frame_index: int
    scores: list[float]


def select_divergent_frames(comparison: Comparison, max_count: int) -> list[SelectedFrame]:
    """Returns up to `max_count` frames with the largest J&F range over the rows.

    With a single row, it returns the frames with the lowest J&F. Selection is round-robin over
    the sequences.
    """
    objects_by_row = [row.runs[0].objects for row in comparison.rows]
    scores_by_object = [  # each [row, frame]
        100 * np.mean([(scores.j, scores.f) for scores in paired_scores], axis=1)
        for paired_scores in zip(*objects_by_row, strict=True)
    ]
    gaps_by_object = [  # each [frame]
        np.ptp(scores, axis=0) if len(scores) > 1 else 100 - scores[0]
        for scores in scores_by_object
    ]
    selected_frames: list[SelectedFrame] = []
    while len(selected_frames) < max_count and any(gaps.any() for gaps in gaps_by_object):
        visited_sequences = set()
        ranking = np.argsort([-gaps.max() for gaps in gaps_by_object], kind="stable")
        for object_index in ranking.tolist():
            gaps = gaps_by_object[object_index]
            sequence_name = comparison.objects[object_index].sequence
            if gaps.any() and sequence_name not in visited_sequences:
                visited_sequences.add(sequence_name)
                frame_index, radius = int(gaps.argmax()), int(_SUPPRESSION_RADIUS * len(gaps))
                scores = scores_by_object[object_index][:, frame_index].tolist()
                selected_frames.append(SelectedFrame(object_index, frame_index, scores))
                gaps[max(frame_index - radius, 0) : frame_index + radius + 1] = 0
    return selected_frames[:max_count]
