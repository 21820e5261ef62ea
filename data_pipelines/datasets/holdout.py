"""A seeded hold-out from a training split, with seen and unseen categories."""

import collections
import dataclasses
import hashlib
import math
from collections.abc import Iterable

from data_pipelines.datasets.sequence import Sequence

UNSEEN_FRACTION = 0.1  # of the categories
SEEN_FRACTION = 0.05  # of the videos that show no unseen category


def split_holdout(videos: list[Sequence], seed: int) -> tuple[list[Sequence], list[Sequence]]:
    """Returns the videos to score on, and the remaining ones to train on.

    Unseen categories are drawn from the rarer half, because all their videos are held out.
    """
    counts = collections.Counter(
        category for video in videos for category in _get_categories(video)
    )
    rare = sorted(counts, key=lambda category: (counts[category], category))[: len(counts) // 2]
    unseen = _sample_names(rare, UNSEEN_FRACTION * len(counts), seed)
    candidates = [video.name for video in videos if not _get_categories(video) & unseen]
    training_names = set(candidates) - _sample_names(
        candidates, SEEN_FRACTION * len(candidates), seed
    )
    training_videos = [video for video in videos if video.name in training_names]
    seen = {category for video in training_videos for category in _get_categories(video)}
    return [
        _mark_seen_targets(video, seen) for video in videos if video.name not in training_names
    ], training_videos


def _get_categories(video: Sequence) -> set[str]:
    return {target.category for target in video.targets or () if target.category}


def _sample_names(names: Iterable[str], count: float, seed: int) -> set[str]:
    """Samples `ceil(count)` names by hash, independently of input order and library versions."""
    ranked = sorted(names, key=lambda name: hashlib.sha256(f"{seed}/{name}".encode()).digest())
    return set(ranked[: math.ceil(count)])


def _mark_seen_targets(video: Sequence, seen: set[str]) -> Sequence:
    targets = (
        dataclasses.replace(target, seen=target.category in seen) for target in video.targets or ()
    )
    return dataclasses.replace(video, targets=tuple(targets))
