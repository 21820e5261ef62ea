"""Data sets behind one interface.

    dataset = open_dataset("davis17", "data/DAVIS", "val")
    for sequence in dataset:
        for index in sequence.annotated:
            frame, mask = sequence.frame(index), sequence.mask(index)

To add one, write a function from a root and a split to sequences, and register it in `LAYOUTS`.
"""

import dataclasses
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path

from data_pipelines.datasets import coco, images, prepared, sav, videos
from data_pipelines.datasets.holdout import split_holdout
from data_pipelines.datasets.layout import find, read_video, subfolders
from data_pipelines.datasets.sequence import Dataset, Rules, Sequence, Target
from data_pipelines.errors import InputError

__all__ = [
    "LAYOUTS",
    "Dataset",
    "Layout",
    "Rules",
    "Sequence",
    "Target",
    "find",
    "open_dataset",
    "read_video",
    "subfolders",
]


@dataclasses.dataclass(frozen=True)
class Layout:
    """A data set's file layout and evaluation protocol.

    Attributes:
      read: a function from the root and a split's name to that split's sequences.
      rules: the evaluation protocol.
      is_static: whether its sequences are single images.
    """

    read: Callable[[Path, str], list[Sequence]]
    rules: Rules = dataclasses.field(default_factory=Rules)
    is_static: bool = False


_YOUTUBE_VOS = Layout(
    videos.read_youtube_vos, Rules(score_last_frame=True, zip_folder="Annotations", scorer="ytvos")
)

LAYOUTS = {
    "davis16": Layout(videos.read_davis16),
    "davis16-full": Layout(partial(videos.read_davis16, resolutions=("1080p", "Full-Resolution"))),
    "davis17": Layout(videos.read_davis17),
    "davis17-full": Layout(partial(videos.read_davis17, resolution="Full-Resolution")),
    "ytvos18": _YOUTUBE_VOS,
    "ytvos19": _YOUTUBE_VOS,
    "longvideos": Layout(videos.read_long_videos, Rules(score_last_frame=True)),
    "mose": Layout(videos.read_mose),
    "mosev2": Layout(videos.read_mose, Rules(scorer="mosev2")),
    "lvos": Layout(
        videos.read_lvos, Rules(score_last_frame=True, zip_folder="Annotations", scorer="lvos")
    ),
    "sav": Layout(sav.read_sav, Rules(score_last_frame=True, scorer="sav")),
    "vost": Layout(videos.read_vost, Rules(scorer="vost")),
    "folders": Layout(
        videos.read_custom_videos, Rules(late_objects=True, score_sparse_last_frame=True)
    ),
    "ecssd": Layout(images.read_ecssd, is_static=True),
    "msra10k": Layout(images.read_msra10k, is_static=True),
    "pascal-s": Layout(images.read_pascal_s, is_static=True),
    "voc": Layout(images.read_pascal_voc, is_static=True),
    "coco": Layout(coco.read_coco, is_static=True),
    "images": Layout(images.read_custom_images, is_static=True),
}


def open_dataset(name: str, root: str | os.PathLike[str], split: str = "all") -> Dataset:
    """Lists one split of a data set. No frame or mask is read yet.

    Args:
      name: a key of `LAYOUTS`.
      root: the data set as downloaded, or the output of `prepare`.
      split: as the data set names it. YouTube-VOS also has "holdout" and "train-rest", the two
        parts of its "train"; "holdout-3" and "train-rest-3" draw them with seed 3.
    """
    if name not in LAYOUTS:
        raise InputError(
            f"unknown data set {name!r}; choose from {', '.join(LAYOUTS)} "
            "(if it is your own, import its file: --import FILE.py)"
        )
    root = str(root) if "://" in str(root) else str(Path(root).expanduser().resolve())
    match = re.fullmatch(r"(holdout|train-rest)(?:-(\d+))?", split)
    if match and LAYOUTS[name] is _YOUTUBE_VOS and not prepared.has_split(root, name, split):
        holdout, remainder = split_holdout(
            _read_split(name, root, "train"), seed=int(match[2] or 0)
        )
        sequences = holdout if match[1] == "holdout" else remainder
    else:
        sequences = _read_split(name, root, split)
    if not sequences:
        raise InputError(f"the split {split!r} of {name} in {root} is empty")
    return Dataset(name, root, split, tuple(sequences), LAYOUTS[name].rules)


def _read_split(name: str, root: str, split: str) -> list[Sequence]:
    if prepared.is_prepared(root, name):
        return prepared.read_prepared_split(root, name, split)
    if "://" in root:
        raise InputError(
            f"expected prepared data in {prepared.get_data_directory(root, name)}; found none"
        )
    return LAYOUTS[name].read(Path(root), split)
