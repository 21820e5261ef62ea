"""Finds the files that `--mask` names, and the frame of each."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from data_pipelines.datasets.layout import read_json, subfolders
from data_pipelines.errors import InputError
from data_pipelines.images import list_images
from data_pipelines.video.base import Video
from vos_jax.segmentation.frame_names import (
    describe_frame_names,
    find_frame,
    find_frame_by_exact_name,
    find_suggested_frame,
)
from vos_jax.segmentation.object_options import ObjectOption


def list_mask_files(path: Path) -> list[Path]:
    """Returns the file `path`, or a directory's images, subdirectories' images or JSON files."""
    if not path.exists():
        raise InputError(f"no such mask file or directory: {path}")
    if not path.is_dir():
        return [path]
    if _has_annotated_frames(path):
        return list_json_files(path)
    files = (
        list_images(path)
        or [file for name in subfolders(path) for file in list_images(path / name)]
        or list_json_files(path)
    )
    if not files:
        raise InputError(f"{path} contains no masks")
    return files


def is_json_file(path: Path) -> bool:
    """Returns whether `path` is named like a COCO or LabelMe file."""
    return path.suffix.lower() == ".json" and not path.is_dir()


def has_id_maps(path: Path) -> bool:
    """Returns whether `--mask path` has one image per frame, and not one mask per object."""
    if not path.is_dir():
        return not is_json_file(path)
    return bool(list_images(path)) and not _has_annotated_frames(path)


def check_frame_names(options: Sequence[ObjectOption], image_counts: Mapping[str, int]) -> None:
    """Raises InputError if a `--mask-frame` applies only to inputs that would ignore it.

    Args:
      options: the `--mask` options.
      image_counts: by the value of an option that names a JSON file, its annotated images.
    """
    reasons = {
        key: f"has {count} annotated images" for key, count in image_counts.items() if count > 1
    }
    reasons |= {value: "is a directory" for _, value, _ in options if Path(value).is_dir()}
    used_frame_names = {frame_name for _, value, frame_name in options if value not in reasons}
    for _, value, frame_name in options:
        if frame_name is not None and frame_name not in used_frame_names:
            raise InputError(
                f"--mask-frame is for one frame's mask, but {value} {reasons[value]}, and each "
                "image's name determines its frame: omit --mask-frame"
            )


def assign_mask_files(
    options: Sequence[ObjectOption], video: Video, first_index: int
) -> dict[int, Path]:
    """Returns the id maps of the `--mask` options by frame index, by default `first_index`."""
    files: dict[int, Path] = {}
    for _, value, frame_name in options:
        path = Path(value)
        if path.is_dir():
            assignments = list(_assign_directory(path, video))
        else:
            assignments = [(find_frame_of_file(path, video, frame_name, first_index), path)]
        for index, file in assignments:
            if files.setdefault(index, file) != file:
                raise InputError(
                    f"two masks are for frame {video.get_frame_name(index)}: {files[index]} and "
                    f"{file}; combine them in one file, or put a --mask-frame after each --mask"
                )
    return files


def find_frame_of_file(
    path: Path, video: Video, frame_name: str | None, first_index: int, image_name: str = ""
) -> int:
    """Returns the frame index of a mask file that is given on its own.

    Args:
      path: the file, for the error message.
      video: the frames.
      frame_name: the value of its `--mask-frame`.
      first_index: the index to return without `frame_name`.
      image_name: the image that a JSON file names. Like `path`, it must suggest no other frame.
    """
    if frame_name is not None:
        return find_frame(video, frame_name)
    stems = [image_name, path.stem]
    # As in "00003/mask.png". A shorter number is more often an object's or a run's.
    is_named_by_directory = len(path.parent.name) > 2 and not any(map(str.isdigit, "".join(stems)))
    if is_named_by_directory and find_frame_by_exact_name(video, path.parent.name) is not None:
        stems.append(path.parent.name)
    for stem in filter(None, stems):
        if (index := find_suggested_frame(video, stem, first_index)) is not None:
            names = video.get_frame_name(index), video.get_frame_name(first_index)
            raise InputError(
                f"the name {stem} of the mask {path} suggests a frame other than the first: "
                f"specify its frame with --mask-frame {names[0]} or --mask-frame {names[1]}"
            )
    return first_index


def find_frame_of_stem(path: Path, video: Video, stem: str) -> int:
    """Returns the index of the frame named exactly `stem`, for a mask in the file `path`."""
    # "1.png" does not match frame 00001: it may be object 1, or a first frame counted from 1.
    index = find_frame_by_exact_name(video, stem)
    if index is None:
        subject = f"the mask {path}" if stem == path.stem else f"the image {stem} of {path}"
        raise InputError(f"{subject} is named after no frame: {describe_frame_names(video)}")
    return index


def list_json_files(directory: Path) -> list[Path]:
    """Returns a directory's JSON files, without hidden ones."""
    return [file for file in sorted(directory.glob("[!.]*")) if is_json_file(file)]


def _has_annotated_frames(directory: Path) -> bool:
    """Returns whether a LabelMe file in `directory` annotates one of its images, as a frame."""
    image_names = {file.name for file in list_images(directory)}
    for file in list_json_files(directory) if image_names else ():
        with contextlib.suppress(InputError):  # a mask's sidecar file may have any content
            content = read_json(file)
            if isinstance(content, dict) and str(content.get("imagePath")) in image_names:
                return True
    return False


def _assign_directory(directory: Path, video: Video) -> Iterator[tuple[int, Path]]:
    files = list_mask_files(directory)
    for file in files:
        yield find_frame_of_stem(file, video, file.stem), file
    # A sidecar file has the stem of a mask. Another file named after a frame was meant as a mask.
    mask_stems = {file.stem for file in files}
    for file in sorted(directory.iterdir()):
        is_candidate = file.stem not in mask_stems and not file.is_dir()
        if is_candidate and find_frame_by_exact_name(video, file.stem) is not None:
            raise InputError(
                f"{file} is named after a frame, but is not an image: save it as a PNG, or move it"
            )
