"""Helpers for data set readers: finding directories, reading lists, pairing frames with masks."""

import json
import sys
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from data_pipelines.datasets.sequence import Sequence
from data_pipelines.errors import InputError
from data_pipelines.images import get_natural_sort_key, list_images
from data_pipelines.masks import Mask, read_mask
from data_pipelines.video.series import list_frame_files, sort_frame_names

_MAX_LISTED_NAMES = 8
# Created by file servers and operating systems, sometimes with thumbnails or deleted images inside.
_SYSTEM_DIRECTORIES = frozenset(
    (
        *("@eadir", "@tmp", "@recycle", "@recently-snapshot", "#recycle", "#snapshot"),
        *("$recycle.bin", "system volume information", "lost+found"),
    )
)


def find(root: Path, *choices: str) -> Path:
    """Returns the first of `choices` under `root` that exists; the error lists what does."""
    for choice in choices:
        if (root / choice).exists():
            return root / choice
    parent = next(
        directory for directory in (root / choices[0]).absolute().parents if directory.is_dir()
    )
    names = sorted((entry.name for entry in parent.iterdir()), key=get_natural_sort_key)
    found = ", ".join(names[:_MAX_LISTED_NAMES]) + (
        ", ..." if len(names) > _MAX_LISTED_NAMES else ""
    )
    raise InputError(
        f"expected {' or '.join(choices)} in {root}; found {found or 'nothing'} in {parent}"
    )


def read_lines(path: Path) -> list[str]:
    """Returns a list file's distinct lines, stripped, without the blank ones."""
    try:
        lines = path.read_text(encoding="utf-8-sig").splitlines()
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    return list(dict.fromkeys(line.strip() for line in lines if line.strip()))


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is not valid JSON: {error}") from None


def subfolders(directory: Path) -> list[str]:
    """Returns the subdirectories' names in natural order, without hidden and system ones."""
    names = (
        entry.name
        for entry in directory.iterdir()
        if not entry.name.startswith((".", "__"))
        and entry.name.casefold() not in _SYSTEM_DIRECTORIES
        and entry.is_dir()
    )
    return sorted(names, key=get_natural_sort_key)


def list_sequence_names(frames_root: Path, masks_root: Path) -> list[str]:
    """Returns the subdirectories of `frames_root`, except those with neither frames nor masks.

    A skipped directory is named on stderr.
    """
    names = []
    for name in subfolders(frames_root):
        if index_images_by_stem(masks_root / name) or index_images_by_stem(frames_root / name):
            names.append(name)
        else:
            print(f"skipped: {frames_root / name} has no frames and no masks", file=sys.stderr)
    return names


def index_images_by_stem(directory: Path) -> dict[str, Path]:
    """Returns the images in `directory` by file stem; empty if `directory` does not exist."""
    images: dict[str, Path] = {}
    for path in list_images(directory) if directory.is_dir() else ():
        if images.setdefault(path.stem, path) is not path:
            raise InputError(
                f"{images[path.stem]} and {path.name} have the same stem, {path.stem!r}"
            )
    return images


def read_video(
    name: str,
    frames_root: Path,
    masks_root: Path,
    decode_mask: Callable[[bytes, str], Mask] = read_mask,
    listed: Iterable[str] = (),
) -> Sequence:
    """Lists the frames and masks of one sequence, paired by file stem.

    Args:
      name: the sequence's name, and the name of its directory under both roots.
      frames_root: holds `<name>/<frame>.jpg`, in any image format.
      masks_root: holds `<name>/<frame>.png`, for any of the frames.
      decode_mask: a function from a mask file's bytes and name to a `Mask`.
      listed: the names of frames that must exist. Such a frame, or one that has a mask, is part of
        the sequence even if it has no file, and `missing_files` reports it.
    """
    # Results are written to a directory of this name, so it must be a single path component.
    if Path(name).name != name or name in ("", ".."):
        raise InputError(f"{name!r} cannot be the name of a sequence in {frames_root}")
    directory = find(frames_root, name)
    frames, masks = index_images_by_stem(directory), index_images_by_stem(masks_root / name)
    if not frames:
        raise InputError(f"{directory} holds no frames")
    expected_names = {*masks, *listed}
    names = sorted({*frames, *expected_names})
    # Benchmarks number their frames with a fixed width. Parsing their many names would be slow.
    if not all(frame.isdecimal() and len(frame) == len(names[0]) for frame in names):
        ignored = {file.stem for file in list_frame_files(directory)[1]} - expected_names
        for frame in sorted(ignored):
            print(f"skipped: {frames[frame]} is not named like the frames", file=sys.stderr)
        names = sort_frame_names(set(names) - ignored)
    return Sequence(
        name=name,
        frame_names=tuple(names),
        frames=tuple(frames.get(frame) or directory / f"{frame}.jpg" for frame in names),
        masks={index: masks[frame] for index, frame in enumerate(names) if frame in masks},
        decode_mask=decode_mask,
    )
