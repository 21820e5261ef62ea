"""Box and point prompts, which specify an object without a mask."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, Self

import cv2
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from data_pipelines.errors import InputError, format_size, prefix_errors
from data_pipelines.masks import interpret_mask_image

type Box = tuple[float, ...]  # x0, y0, x1, y1
type Point = tuple[float, ...]  # x, y

# Fractional coordinates up to these magnitudes are taken to be normalized to the frame size. A
# detector's normalized box can exceed 1.
_MAX_NORMALIZED_COORDINATE = {"box": 1.5, "point": 1.0}


@dataclasses.dataclass(frozen=True, init=False)
class Prompt:
    """One object, in pixels from the frame's top left corner.

    Attributes:
      box: the edges (x0, y0, x1, y1) of the object, which lies in `frame[y0:y1, x0:x1]`. The box is
        clipped to the frame when it is used.
      points: pixels (x, y) on the object.
      exclude: pixels (x, y) that are not on the object. Without a box or points, they can only
        refine the mask of a tracked object.
      restart: whether `points` specify a tracked object afresh, as a box always does. By default
        they refine its tracked mask.
    """

    box: Box | None
    points: tuple[Point, ...]
    exclude: tuple[Point, ...]
    restart: bool = False

    def __init__(
        self,
        box: ArrayLike | None = None,
        points: Sequence[ArrayLike] | ArrayLike | None = (),
        exclude: Sequence[ArrayLike] | ArrayLike | None = (),
        restart: bool = False,
    ):
        """Validates the coordinates.

        Args:
          box: [4] or [1, 4], or None.
          points: [point, 2], a single point [2], or None.
          exclude: like `points`.
          restart: requires a box or a point.
        """
        object.__setattr__(self, "box", None if box is None else _parse_box(box))
        object.__setattr__(self, "points", _parse_points(points))
        object.__setattr__(self, "exclude", _parse_points(exclude))
        if not isinstance(restart, bool | np.bool_):
            raise InputError(f"restart must be true or false, not {restart!r}")
        object.__setattr__(self, "restart", bool(restart))
        if not self.box and not self.points and (restart or not self.exclude):
            raise InputError("an object needs a box, or a point on it")
        if conflicts := set(self.points) & set(self.exclude):
            point_text = _format_values(min(conflicts))
            raise InputError(f"the point {point_text} is both included and excluded")
        for point in self.points:
            if self.box and not _contains_point(self.box, point):
                raise InputError(
                    f"the point {_format_values(point)} is outside the box "
                    f"{_format_values(self.box)}"
                )

    @classmethod
    def from_mask(cls, mask: np.ndarray | Image.Image) -> Self:
        """Returns the bounding box of the positive pixels of `mask` [H, W]."""
        if isinstance(mask, Image.Image):  # its 255 may be void
            mask = interpret_mask_image(mask).ids
        if np.ndim(mask) != 2:
            raise InputError("from_mask takes an array [H, W], such as read_mask(path).ids == 1")
        x, y, width, height = cv2.boundingRect((np.asarray(mask) > 0).astype(np.uint8))
        if not width:
            raise InputError("the mask is empty, so it has no bounding box")
        return cls(box=(x, y, x + width, y + height))


def clip_prompts(prompts: Mapping[int, Prompt], size: tuple[int, ...]) -> dict[int, Prompt]:
    """Validates `prompts` for a frame, and returns them with each box clipped to that frame.

    Args:
      prompts: a `Prompt` for each object id.
      size: the frame's (height, width).

    Raises:
      InputError: if an id or a value is invalid, or a point or a box's center is outside the frame.
    """
    clipped_prompts: dict[int, Prompt] = {}
    for object_id, prompt in prompts.items():
        if not isinstance(object_id, Integral) or object_id < 1 or not isinstance(prompt, Prompt):
            raise InputError("prompts must map ids from 1 to a Prompt: {1: Prompt(box=...)}")
        with prefix_errors(f"object {object_id}"):
            clipped_prompts[object_id] = clip_prompt(prompt, size)
    return clipped_prompts


def clip_prompt(prompt: Prompt, size: tuple[int, ...]) -> Prompt:
    """Validates `prompt` for a frame of `size` (height, width), and clips its box to the frame."""
    frame_box = (0, 0, size[1], size[0])
    outside_frame = f"outside the frame, which is {format_size(size)}"
    for point in (*prompt.points, *prompt.exclude):
        if not _contains_point(frame_box, point):
            raise InputError(f"the point {_format_values(point)} is {outside_frame}")
    if prompt.box is None:
        return prompt
    corners = np.reshape(prompt.box, (2, 2))
    clipped_corners = corners.clip(0, frame_box[2:])
    # Detectors overshoot an edge slightly. A box that is mostly outside is for another resolution.
    min_extent = np.maximum(1, (corners[1] - corners[0]) / 2)
    if (clipped_corners[1] - clipped_corners[0] < min_extent).any():
        raise InputError(f"the box {_format_values(prompt.box)} is mostly {outside_frame}")
    return Prompt(clipped_corners.ravel(), prompt.points, prompt.exclude, prompt.restart)


def _parse_box(values: ArrayLike) -> Box:
    x0, y0, x1, y1 = box = _parse_coordinates(values, "box", "x0,y0,x1,y1")
    if x1 - x0 < 1 or y1 - y0 < 1:
        raise InputError(
            f"the box {_format_values(box)} contains no pixel: pass its top left and bottom right "
            "corners, not its width and height"
        )
    return box


def _parse_points(values: Any) -> tuple[Point, ...]:
    values = _convert_to_builtin(values)
    if values is None:
        return ()
    rows = list(values) if isinstance(values, Iterable) else [values]
    if rows and isinstance(_convert_to_builtin(rows[0]), Real):
        rows = [rows]
    return tuple(_parse_coordinates(row, "point", "x,y") for row in rows)


def _parse_coordinates(values: ArrayLike, kind: str, fields: str) -> tuple[float, ...]:
    values = _convert_to_builtin(values)
    try:
        coordinates = np.asarray(values, float).squeeze()
    except (TypeError, ValueError, OverflowError):
        coordinates = np.zeros(0)
    is_valid = coordinates.shape == (len(fields.split(",")),) and np.isfinite(coordinates).all()
    if not is_valid or any(isinstance(x, bool) for x in np.array(values, object).flat):
        text = f"the nested {values}" if coordinates.ndim > 1 else _format_values(values)
        raise InputError(f"a {kind} must be the numbers {fields}, not {text}")
    if abs(coordinates).max() <= _MAX_NORMALIZED_COORDINATE[kind] and (coordinates % 1).any():
        raise InputError(
            f"the {kind} {_format_values(values)} must be in pixels, not fractions of the frame"
        )
    return tuple(coordinates.tolist())


def _convert_to_builtin(values: Any) -> Any:
    """Converts an array or a tensor, on any device, to nested lists."""
    return values.tolist() if hasattr(values, "tolist") else values


def _contains_point(box: Box, point: Point) -> bool:
    return box[0] <= point[0] < box[2] and box[1] <= point[1] < box[3]


def _format_values(values: ArrayLike) -> str:
    """Formats coordinates as they are typed on the command line."""
    return ",".join(str(value).removesuffix(".0") for value in np.array(values, object).ravel())
