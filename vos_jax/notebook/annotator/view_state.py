"""Converts a session to the JSON values that widget.js displays."""

import base64
import io
from typing import Any

import numpy as np
from PIL import Image

from data_pipelines.masks.overlaps import flatten_masks
from data_pipelines.video.overlay import draw_overlay
from vos_jax.notebook.annotator.annotations import collect_events
from vos_jax.notebook.annotator.session import AnnotationSession

_MAX_IMAGE_SIDE = 1920  # pixels; clicks keep the frame's own coordinates


def describe_session(session: AnnotationSession) -> dict[str, Any]:
    """Returns the current frame with its masks and prompts, and the state of the controls."""
    video, index = session.video, session.frame_index
    input_indices = {event.frame_index for event in collect_events(session.annotations)}
    return {
        "image": _encode_image(session.read_frame(), session.read_masks()),
        "size": video.shape[::-1],
        "position": session.position,
        "frameName": video.get_frame_name(session.position),
        "frameCount": video.length,
        "currentFrameCount": session.count_current_frames(),
        "isUpToDate": session.is_up_to_date(),
        "canUndo": session.can_undo,
        "selectedId": session.selected_id,
        "objects": [
            {
                "id": object_id,
                "name": annotation.name or "",
                "color": _get_object_color(object_id),
                "prompt": vars(annotation.prompts[index]) if index in annotation.prompts else None,
                "isAbsent": any(index in interval for interval in annotation.absences),
            }
            for object_id, annotation in sorted(session.annotations.items())
        ],
        "editedPositions": sorted(
            video.indices.index(x) for x in input_indices if x in video.indices
        ),
        "reviewFrames": [
            {"position": video.find_frame_index(name), "text": f"{name}: {reason}"}
            for name, reason in session.review_frames
        ],
        "promptsPath": str(session.prompts_path) if session.prompts_path.exists() else None,
    }


def _encode_image(frame: np.ndarray, masks: dict[int, np.ndarray]) -> str:
    """Returns a data URL of `frame` [y, x, 3] with `masks` [y, x], the smaller ones on top."""
    labels = flatten_masks(masks, frame.shape[:2])
    image, file = Image.fromarray(draw_overlay(frame, labels)), io.BytesIO()
    image.thumbnail((_MAX_IMAGE_SIDE, _MAX_IMAGE_SIDE))
    image.save(file, "JPEG", quality=90, subsampling=0)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def _get_object_color(object_id: int) -> str:
    """Returns the CSS color in which `draw_overlay` outlines an object."""
    image = draw_overlay(np.zeros((1, 2, 3), np.uint8), np.array([[object_id, 0]]))
    return f"#{image[0, 0].tobytes().hex()}"
