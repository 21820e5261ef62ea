"""Describes the inputs of `segment`, so that a user sees a misread file before tracking starts."""

import math

from data_pipelines.errors import format_size
from data_pipelines.video.base import Video
from vos_jax.segmentation.frame_selection import FrameSelection
from vos_jax.segmentation.object_inputs import ObjectInputs

_MAX_LISTED_FILES = 20


def describe_video(selection: FrameSelection) -> str:
    """Returns the frame count, size and rate, the selected frames, and the ignored images."""
    video = selection.source
    frame_count = format_count(video.length, "frame")
    text = f"{video.path}: {frame_count}, {format_size(video.shape)}, {float(video.rate):.5g} fps"
    if selection.length < video.length:
        text += (
            f"\nselected: {format_count(selection.length, 'frame')}, "
            f"{selection.get_frame_name(0)} to {selection.get_frame_name(selection.length - 1)}"
        )
    if names := [file.name for file in video.ignored_files]:
        text += f"\nignored, outside the frame series: {', '.join(names[:_MAX_LISTED_FILES])}"
        if len(names) > _MAX_LISTED_FILES:
            text += f" and {len(names) - _MAX_LISTED_FILES} more"
    return text


def describe_objects(inputs: ObjectInputs, video: Video) -> str:
    """Returns a line for each object, with its first frame and its area on that frame."""
    lines = []
    for object_id, (start_index, *later_indices) in sorted(inputs.frame_indices.items()):
        line = describe_object(object_id, inputs.names.get(object_id))
        line += f": first frame {video.get_frame_name(start_index)}, "
        if area := inputs.areas.get(object_id):
            percentage = 100 * area / math.prod(video.shape)
            line += f"area {format_count(area, 'pixel')} ({percentage:.3g}%)"
        else:
            line += "from a prompt"
        if later_indices:
            line += f", {format_count(len(later_indices), 'correction')}"
        lines.append(line)
    return "\n".join(lines)


def describe_object(object_id: int, name: str | None) -> str:
    """Returns "object 1", or "object 1 (dog)" if it has a name."""
    return f"object {object_id} ({name})" if name else f"object {object_id}"


def format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
