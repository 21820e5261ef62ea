"""Resolves the frame names in options and in the names of mask files."""

import re
from decimal import Decimal
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.video.base import Video
from data_pipelines.video.series import parse_frame_numbers

_NUMBER = re.compile(r"\d+(?:\.\d+)?")
# Numbers in a file name that do not count frames.
_NON_FRAME_NUMBER = re.compile(
    r"""
    \(\d+\)                                         # a copy: "mask (2)"
    | \d{4}-\d\d-\d\d                               # a date
    | \d+x\d+ | \d+[ _-]?bit | \d+[pk](?![a-z])     # a size or a bit depth: "480p"
    | (?<![a-z])(?:obj|object|id|v|version|cam|camera)[ _-]?\d{1,2}(?!\d)
    | (?<![a-z])(?!(?:frame|fr?|t|im(?:g|age)?)\d)  # unless the word means a frame,
      [a-z]+\d(?!\d)                                # one digit that ends it: "mask2", "sam2"
    """,
    re.VERBOSE,
)


def find_frame(video: Video, name: str) -> int:
    """Returns the index of the frame with this name, file name or number.

    Raises:
      InputError: if `video` has no such frame.
    """
    path = Path(name)
    has_extension = path.suffix[1:2].isalpha()  # the ".5" of "2.5" is not an extension
    for candidate in (name, path.stem if has_extension else path.name):
        if (index := video.find_frame_index(candidate)) is not None:
            return index
    is_number = _NUMBER.fullmatch(name.removeprefix("-"))
    indices = _find_frames_by_number(video, name) if is_number else []
    if len(indices) > 1:
        names = " or ".join(map(video.get_frame_name, indices))
        raise InputError(f"frame {name} may be {names}: specify the frame's whole name")
    if indices:
        return indices[0]
    raise InputError(f"there is no frame {name!r}: {describe_frame_names(video)}")


def find_frame_by_exact_name(video: Video, name: str) -> int | None:
    """Returns the index of the frame whose mask would be named `name`, or None."""
    index = video.find_frame_index(name)
    return index if index is not None and video.get_frame_name(index) == name else None


def find_suggested_frame(video: Video, mask_name: str, first_index: int = 0) -> int | None:
    """Returns the index of a frame other than the first that a mask's name may refer to, or None.

    Args:
      video: the frames.
      mask_name: the mask's file name without its extension, such as "00002_mask".
      first_index: the index of the first selected frame.
    """
    if (index := find_frame_by_exact_name(video, mask_name)) is not None:
        return None if index == first_index else index
    for index, name in enumerate(_list_frame_names(video)):
        # A name of one or two characters, such as "0", may occur by chance.
        if len(name) > 2 and name in mask_name and re.search(_make_token_pattern(name), mask_name):
            return None if index == first_index else index
    video_name = video.path.resolve().stem.casefold()
    text = re.sub(_make_token_pattern(video_name), " ", mask_name.casefold())
    text = _NON_FRAME_NUMBER.sub(" ", text)
    for number in (*_NUMBER.findall(text), *re.findall(r"\d+", text)):
        index = max(_find_frames_by_number(video, number), default=None)
        if index is None and number.isdecimal() and int(number) < video.length:
            index = int(number)  # no frame has this number in its name, but it may be an index
        if index is not None and (index != first_index or "." in number):
            return None if index == first_index else index
    return None


def describe_frame_names(video: Video) -> str:
    """Returns the range of the frames' names, for an error message."""
    first_name, last_name = video.get_frame_name(0), video.get_frame_name(video.length - 1)
    return f"the frames of {video.path} are {first_name} to {last_name}"


def _list_frame_names(video: Video) -> list[str]:
    return [video.get_frame_name(index) for index in range(video.length)]


def _make_token_pattern(text: str) -> str:
    """Returns a pattern that matches `text` unless it is part of a longer word or number."""
    start = r"(?<!\d)" if text[:1].isdigit() else r"(?<![^\W\d_])"
    end = r"(?!\.?\d)" if text[-1:].isdigit() else r"(?![^\W\d_])"
    return f"{start}{re.escape(text)}{end}"


def _find_frames_by_number(video: Video, number: str) -> list[int]:
    """Finds "00002" or "frame_0002" by "2", in each numeric field that distinguishes the names."""
    if not video.path.is_dir():
        index = video.find_frame_index(number)
        return [] if index is None else [index]
    rows, value = parse_frame_numbers(_list_frame_names(video)), Decimal(number)
    columns = (column for column in zip(*rows, strict=False) if len(set(column)) == len(column))
    return sorted({column.index(value) for column in columns if value in column})
