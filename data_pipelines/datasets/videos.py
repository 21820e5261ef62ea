"""Readers of the video data sets. Each takes a root and a split, and returns the sequences."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from data_pipelines.datasets.labels import read_binary_mask
from data_pipelines.datasets.layout import (
    find,
    index_images_by_stem,
    list_sequence_names,
    read_json,
    read_lines,
    read_video,
)
from data_pipelines.datasets.sequence import Sequence, Target
from data_pipelines.errors import InputError
from data_pipelines.masks import Mask, read_mask
from data_pipelines.masks.mask import make_binary_mask

# The 65 categories of YouTube-VOS's training split, in both 2018 and 2019.
_YOUTUBE_VOS_SEEN_CATEGORIES = (
    "airplane ape bear bike bird boat bucket bus camel cat cow crocodile deer dog dolphin duck "
    "eagle earless_seal elephant fish fox frisbee frog giant_panda giraffe hand hat hedgehog horse "
    "knife leopard lion lizard monkey motorbike mouse others owl paddle parachute parrot penguin "
    "person plant rabbit raccoon sedan shark sheep sign skateboard snail snake snowboard squirrel "
    "surfboard tennis_racket tiger toilet train truck turtle umbrella whale zebra"
)
_LVOS_FRAME_STEP = 5
LVOS_UNSEEN_LIST = "unseen_videos.txt"


def read_davis17(root: Path, split: str, resolution: str = "480p") -> list[Sequence]:
    names = read_lines(find(root, f"ImageSets/2017/{split}.txt"))
    directories = _find_frames_and_masks(root, resolution)
    return [read_video(name, *directories) for name in names]


def read_davis16(
    root: Path, split: str, resolutions: tuple[str, ...] = ("480p",)
) -> list[Sequence]:
    """Reads the 2016 download, or the 2016 lists of the 2017 download with the objects merged."""
    lines = read_lines(find(root, f"ImageSets/480p/{split}.txt", f"ImageSets/2016/{split}.txt"))
    # The 2016 download lists a frame and its mask on each line.
    names = dict.fromkeys(Path(line.split()[0]).parent.name or line for line in lines)
    directories = _find_frames_and_masks(root, *resolutions)
    videos = (read_video(name, *directories, read_binary_mask) for name in names)
    return [dataclasses.replace(video, decode_result=_read_merged_result) for video in videos]


def read_long_videos(root: Path, split: str) -> list[Sequence]:
    names = read_lines(find(root, f"{split}.txt"))
    directories = _find_frames_and_masks(root)
    return [read_video(name, *directories) for name in names]


def read_mose(root: Path, split: str) -> list[Sequence]:
    frames, masks = _find_frames_and_masks(find(root, split))
    return [read_video(name, frames, masks) for name in list_sequence_names(frames, masks)]


def read_vost(root: Path, split: str) -> list[Sequence]:
    """Reads the frames at 10 fps if they exist, as the authors' baseline does, or else at 5."""
    names = read_lines(find(root, f"ImageSets/{split}.txt"))
    frames, masks = find(root, "JPEGImages_10fps", "JPEGImages"), find(root, "Annotations")

    def read_sequence(name: str) -> Sequence:
        video = read_video(name, frames, masks)
        if len(video.masks) > 1:
            return dataclasses.replace(video, required=video.annotated)
        stems = index_images_by_stem(root / "JPEGImages" / name)  # the frames that a server scores
        required = tuple(index for index, stem in enumerate(video.frame_names) if stem in stems)
        return dataclasses.replace(video, required=required or None)

    return list(map(read_sequence, names))


def read_custom_videos(root: Path, split: str) -> list[Sequence]:
    """Reads a user's sequences: those in `<split>.txt` or under `<split>/`, or "all" of them."""
    split_path = root if split == "all" else find(root, f"{split}.txt", split)
    frames, masks = _find_frames_and_masks(split_path if split_path.is_dir() else root)
    names = list_sequence_names(frames, masks) if split_path.is_dir() else read_lines(split_path)
    return [read_video(name, frames, masks) for name in names]


def read_youtube_vos(root: Path, split: str) -> list[Sequence]:
    """Reads every frame if `<split>_all_frames` exists, and otherwise every fifth."""
    meta_path = find(root, f"{split}/meta.json")
    all_frames_name = f"{split}_all_frames"
    frames = find(find(root, all_frames_name, f"all_frames/{all_frames_name}", split), "JPEGImages")
    masks = find(root, f"{split}/Annotations")
    seen_categories = _read_training_categories(root / "train" / "meta.json")

    def read_sequence(name: str, objects: dict[str, Any]) -> Sequence:
        listed = {frame for entry in objects.values() for frame in entry["frames"]}
        video = read_video(name, frames, masks, listed=listed)
        indices = {frame: index for index, frame in enumerate(video.frame_names)}
        targets = []
        for key, entry in objects.items():
            category = entry.get("category")
            is_seen = category in seen_categories if seen_categories and category else None
            first, *later = (indices[frame] for frame in entry["frames"])
            targets.append(Target(int(key), first, None, category, is_seen, tuple(later)))
        required = tuple(sorted(indices[frame] for frame in listed))
        return _add_targets(dataclasses.replace(video, required=required), targets, masks)

    return _read_meta(meta_path, read_sequence)


def read_lvos(root: Path, split: str) -> list[Sequence]:
    """Reads version 1 or 2. Its authors call one split both "val" and "valid"."""
    names = dict.fromkeys((split, "val", "valid") if split in ("val", "valid") else (split,))
    split_directory = find(root, *names)
    meta_path = find(split_directory, *(f"{name}_meta.json" for name in names), "meta.json")
    frames, masks = _find_frames_and_masks(split_directory)
    list_paths = (directory / LVOS_UNSEEN_LIST for directory in (split_directory, root))
    unseen_names = next((read_lines(path) for path in list_paths if path.is_file()), None)

    def read_sequence(name: str, objects: dict[str, Any]) -> Sequence:
        spans = {int(key): _parse_lvos_span(x["frame_range"]) for key, x in objects.items()}
        video = read_video(name, frames, masks, listed=(start for start, _ in spans.values()))
        frame_names = video.frame_names
        is_seen = None if unseen_names is None else name not in unseen_names
        targets = [
            Target(key, frame_names.index(start), sum(f < end for f in frame_names), seen=is_seen)
            for key, (start, end) in spans.items()
        ]
        return _add_targets(video, targets, masks)

    return _read_meta(meta_path, read_sequence)


def _parse_lvos_span(frame_range: dict[str, Any]) -> tuple[str, str]:
    """Returns the names of an object's first and last frames, neither of which is scored."""
    start, end = int(frame_range["start"]), int(frame_range["end"])
    if "frame_nums" in frame_range:  # `end` may lie after the last annotated frame
        end = min(end, start + _LVOS_FRAME_STEP * (int(frame_range["frame_nums"]) - 1))
    return f"{start:08d}", f"{end:08d}"


def _read_merged_result(data: bytes, name: str) -> Mask:
    return make_binary_mask(read_mask(data, name, is_prediction=True).ids > 0)


def _find_frames_and_masks(root: Path, *resolutions: str) -> tuple[Path, Path]:
    frames, masks = (
        find(root, *([f"{kind}/{resolution}" for resolution in resolutions] or [kind]))
        for kind in ("JPEGImages", "Annotations")
    )
    return frames, masks


def _read_meta(path: Path, read_entry: Callable[[str, dict[str, Any]], Any]) -> list[Any]:
    """Calls `read_entry(name, objects)` for each video of a meta file."""
    meta = read_json(path)
    try:
        return [read_entry(name, video["objects"]) for name, video in meta["videos"].items()]
    except InputError:
        raise
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"{path} does not describe videos and their objects: {error!r}") from None


def _read_training_categories(meta_path: Path) -> set[str]:
    if not meta_path.is_file():
        return set(_YOUTUBE_VOS_SEEN_CATEGORIES.split())
    videos = _read_meta(
        meta_path, lambda _, objects: [entry.get("category") for entry in objects.values()]
    )
    return {category for categories in videos for category in categories if category}


def _add_targets(video: Sequence, targets: list[Target], masks_root: Path) -> Sequence:
    """Returns `video` with `targets`. A missing first mask is listed, to be reported as missing."""
    expected = {
        target.first: masks_root / video.name / f"{video.frame_names[target.first]}.png"
        for target in targets
    }
    ordered = tuple(sorted(targets, key=lambda target: target.id))
    return dataclasses.replace(video, targets=ordered, masks={**expected, **video.masks})
