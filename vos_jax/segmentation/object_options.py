"""Parses `--mask`, `--box`, `--point`, `--exclude` and `--mask-frame`, whose order matters."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.prompts import Prompt
from data_pipelines.prompts_file import MAX_OBJECT_ID

_MASK_FRAME = "--mask-frame"


class ObjectOption(NamedTuple):
    """An option that specifies objects on a frame."""

    flag: str  # "--mask", "--box", "--point" or "--exclude"
    value: str
    frame_name: str | None = None  # the value of its `--mask-frame`


def assign_frame_names(arguments: Sequence[tuple[str, str]]) -> list[ObjectOption]:
    """Attaches each `--mask-frame` to the options that it applies to.

    A single `--mask-frame` applies to all options. Of several, either each follows its options or
    each precedes them.

    Args:
      arguments: (flag, value) in command-line order.
    """
    frame_names = [value for flag, value in arguments if flag == _MASK_FRAME]
    groups = [
        list(group)
        for is_frame_name, group in itertools.groupby(arguments, lambda x: x[0] == _MASK_FRAME)
        if not is_frame_name
    ]
    if frame_names and not groups:
        raise InputError(f"{_MASK_FRAME} applies only to --mask, --box, --point and --exclude")
    if len(frame_names) < 2:
        frame_name = frame_names[0] if frame_names else None
        return [ObjectOption(*argument, frame_name) for group in groups for argument in group]
    if len(groups) != len(frame_names) or arguments[0][0] == arguments[-1][0] == _MASK_FRAME:
        raise InputError(
            f"cannot tell which options each of --mask-frame {' and '.join(frame_names)} applies "
            "to; put each after its options: --mask a.png --mask-frame 0 --mask b.png "
            "--mask-frame 20"
        )
    return [
        ObjectOption(*argument, frame_name)
        for group, frame_name in zip(groups, frame_names, strict=True)
        for argument in group
    ]


def parse_prompts(options: Sequence[tuple[ObjectOption, int]]) -> dict[int, dict[int, Prompt]]:
    """Returns the prompts by frame index and object id.

    An option applies to the same object as the option before it, initially object 1. `ID:` before
    the coordinates selects another object. A second box, or a box on another frame, adds one.

    Args:
      options: each `--box`, `--point` or `--exclude` with its frame index, in command-line order.
    """
    # The comma-separated fields of each option, by (frame index, object id) and flag.
    fields: dict[tuple[int, int], dict[str, list[list[str]]]] = {}
    object_id, previous_index = 1, None
    for (flag, value, frame_name), index in options:
        id_text, colon, coordinates = value.rpartition(":")
        is_new_frame = previous_index not in (None, index)
        if colon:
            if not id_text.isdecimal() or not 0 < int(id_text) <= MAX_OBJECT_ID:
                raise InputError(f"{flag} {value}: an id is an integer from 1 to {MAX_OBJECT_ID}")
            object_id = int(id_text)
        is_second_box = flag == "--box" and flag in fields.get((index, object_id), ())
        if colon and is_second_box:
            raise InputError(f"{flag} {value}: object {object_id} already has a box")
        if not colon and (is_second_box or is_new_frame):
            new_id = 1 + max(known_id for _, known_id in fields)
            if flag != "--box":
                raise InputError(
                    f"{flag} {value} on --mask-frame {frame_name} needs an object id: "
                    f"{object_id}:{value} corrects object {object_id}, "
                    f"and {new_id}:{value} adds an object"
                )
            object_id = new_id
        object_fields = fields.setdefault((index, object_id), {})
        object_fields.setdefault(flag, []).append(coordinates.split(","))
        previous_index = index
    prompts: dict[int, dict[int, Prompt]] = {}
    for (index, object_id), object_fields in fields.items():
        box = object_fields["--box"][0] if "--box" in object_fields else None
        with prefix_errors(f"object {object_id}"):
            prompt = Prompt(box, object_fields.get("--point"), object_fields.get("--exclude"))
        prompts.setdefault(index, {})[object_id] = prompt
    return prompts
