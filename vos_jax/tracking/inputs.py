"""Converts the arguments of `Tracker` to arrays, ids and devices, or refuses them."""

import copy
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike
from PIL import Image

from data_pipelines.errors import InputError, format_size, prefix_errors
from data_pipelines.masks import Mask, interpret_mask_image, read_mask
from data_pipelines.masks.color_ids import ColorIdMap
from data_pipelines.masks.palette import WHITE
from data_pipelines.prompts import Prompt, clip_prompts
from data_pipelines.video.frames import convert_image_to_frame, read_frame
from vos_jax.tracking.limits import check_limits
from vos_jax.types import PathLike, Size

type FrameLike = ArrayLike | Image.Image | PathLike
type MaskLike = ArrayLike | Image.Image | PathLike | Mask
type ObjectIds = int | Iterable[int] | None


def validate_frame(frame: FrameLike, expected_size: Size | None) -> np.ndarray:
    """Returns `frame` as RGB uint8 [y, x, 3].

    Args:
      frame: such an array, a PIL image, a path, or a torch tensor in torchvision's conventions.
      expected_size: the size of the video's earlier frames, if there were any.
    """
    if isinstance(frame, str | os.PathLike):
        image = read_frame(frame)
    elif isinstance(frame, Image.Image):
        image = convert_image_to_frame(frame)
    elif _is_torch_tensor(frame):
        image = _convert_torch_frame(frame)
    else:
        image = _convert_to_array(frame, "frame")
    if image.dtype != np.uint8 or image.ndim != 3 or image.shape[2] != 3 or not image.size:
        raise InputError(
            f"a frame must be RGB uint8 [height, width, 3], not {image.dtype} {image.shape}"
        )
    if expected_size and expected_size != image.shape[:2]:
        raise InputError(
            f"this frame is {format_size(image.shape)}, but earlier ones were "
            f"{format_size(expected_size)}; call reset() before another video"
        )
    return image


class MaskConverter:
    """Converts one video's masks to ids. A painted color has the same id in all of them.

    It is immutable, so that a refused step leaves the tracker's converter unchanged.
    """

    def __init__(self) -> None:
        self._color_ids = ColorIdMap()
        self._ids_with_colors: set[int] = set()

    def convert_mask(
        self, mask: MaskLike, size: Size, tracked_ids: Collection[int]
    ) -> tuple[np.ndarray, "MaskConverter"]:
        """Returns non-negative integer ids [y, x], and the converter for the next mask.

        Args:
          mask: an array or a torch tensor of literal ids; or a path, a PIL image or the result of
            `read_mask`, which follow the rules for files.
          size: the frame's height and width.
          tracked_ids: the objects that are being tracked.
        """
        name = os.fspath(mask) if isinstance(mask, str | os.PathLike) else "the mask"
        if isinstance(mask, str | os.PathLike):
            mask = read_mask(mask)
        elif isinstance(mask, Image.Image):
            mask = interpret_mask_image(mask)
        if not isinstance(mask, Mask):
            return validate_mask(mask, size), self
        if not tracked_ids and mask.void.any() and not mask.ids.any():  # 0/255 in DAVIS's palette
            return validate_mask(mask.void.view(np.uint8), size), self
        colorless_ids = set(tracked_ids) - self._ids_with_colors
        if mask.colors and colorless_ids and not (mask.colors == (WHITE,) and colorless_ids == {1}):
            raise InputError(
                f"{name} has colors and no ids, and the colors of objects {sorted(colorless_ids)} "
                "are unknown; pass an array of ids, such as 2 * (read_mask(path).ids > 0)"
            )
        converter = copy.deepcopy(self)
        converter._color_ids.add_mask(mask, name)
        ids = validate_mask(converter._color_ids.renumber_mask(mask, name).ids, size)
        converter._ids_with_colors.update(np.unique(ids).tolist())
        return ids, converter


def parse_object_masks(
    sources: Mapping[Any, Any], size: Size
) -> tuple[dict[int, np.ndarray], dict[int, Prompt]]:
    """Returns the bool masks [y, x] and the prompts among `sources`, each by id.

    Args:
      sources: by object id, a `Prompt`, or one object's mask in any form of `MaskLike`.
      size: the frame's height and width.
    """
    ids = parse_object_ids(list(sources), "step(frame, {1: mask, 2: Prompt(box=...)})")
    if 0 in ids or len(set(ids)) < len(ids):
        raise InputError(f"object ids must be distinct and at least 1, not {list(sources)}")
    check_limits(size, len(ids))
    masks, prompts = {}, {}
    for object_id, source in zip(ids, sources.values(), strict=True):
        if isinstance(source, Prompt):
            prompts[object_id] = source
            continue
        with prefix_errors(f"object {object_id}"):
            values = MaskConverter().convert_mask(source, size, ())[0]
            mask = values > 0
            if mask.any() and values[mask].min() != values.max():
                raise InputError("its mask has several non-zero values; pass bool [height, width]")
        masks[object_id] = mask
    return masks, clip_prompts(prompts, size)


def parse_object_ids(ids: ObjectIds, example: str) -> list[int]:
    """Returns one id, several or None as a list. `example` is a correct call, for the error."""
    values: Any = ids.tolist() if hasattr(ids, "tolist") else ids  # type: ignore[union-attr]
    if values is None:
        return []
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        values = [values]
    values = list(values)
    if not all(str(value).removesuffix(".0").isdecimal() for value in values):
        raise InputError(f"object ids must be integers, as in {example}, not {ids!r}")
    return [int(str(value).removesuffix(".0")) for value in values]


def resolve_device(device: Any) -> Any:
    """Returns the `jax.Device` for a device, an index, a name such as "gpu:1", or None."""
    if isinstance(device, jax.Device):
        return device
    name = ":0" if device is None else f":{device}" if isinstance(device, int) else str(device)
    platform, _, index = name.partition(":")
    try:
        return jax.local_devices(backend=platform.lower() or None)[int(index or 0)]
    except (RuntimeError, ValueError, IndexError):
        raise InputError(
            f'there is no device {device!r}; pass "cpu", or one of jax.local_devices(), which are '
            f"{jax.local_devices()}"
        ) from None


def validate_mask(mask: Any, size: Size) -> np.ndarray:
    """Returns an array or a torch tensor of literal ids as NumPy [y, x], if it has that `size`."""
    if _is_torch_tensor(mask):
        ids = _convert_torch_tensor(mask, 2)
    else:
        ids = _convert_to_array(mask, "mask")
    if ids.dtype == object and ids.ndim < 2:
        raise InputError(
            "a mask must be an array, an image, a path, or masks or prompts by id as in "
            f"step(frame, {{1: Prompt(box=...)}}), not a {type(mask).__name__}"
        )
    if ids.ndim != 2:
        raise InputError(f"a mask must be ids [height, width], not {ids.shape}; see read_mask")
    if ids.shape != size:
        raise InputError(
            f"the mask is {format_size(ids.shape)}, but the frame is {format_size(size)}"
        )
    is_whole = ids.dtype.kind in "bui" or (
        ids.dtype.kind == "f" and np.isfinite(ids).all() and not (ids % 1).any()
    )
    if not is_whole or ids.min() < 0:
        raise InputError("a mask must hold whole, non-negative object ids")
    return ids


def _convert_to_array(value: Any, kind: str) -> np.ndarray:
    try:
        return np.asarray(value)
    except ValueError:  # a ragged sequence, such as (frame, mask)
        raise InputError(
            f"a {kind} must be one array, as in step(frame, mask), not a {type(value).__name__}"
        ) from None


def _is_torch_tensor(value: Any) -> bool:
    return any(cls.__module__ == "torch" for cls in type(value).__mro__)


def _convert_torch_tensor(tensor: Any, ndim: int) -> np.ndarray:
    """Returns the tensor from any device, without leading axes of length 1 beyond `ndim` axes."""
    array = (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)
    while array.ndim > ndim and len(array) == 1:
        array = array[0]
    return array


def _convert_torch_frame(tensor: Any) -> np.ndarray:
    """torchvision gives [3, y, x], as uint8 or as floats from 0 to 1."""
    image = _convert_torch_tensor(tensor, 3)
    if image.ndim == 3 and image.shape[0] == 3 and image.shape[2] != 3:
        image = image.transpose(1, 2, 0)
    if image.dtype.kind != "f" or not image.size:
        return image
    if not -1e-3 <= image.min() <= image.max() <= 1 + 1e-3:
        raise InputError(
            f"a float tensor must hold RGB from 0 to 1, not {image.min():.3g} to {image.max():.3g};"
            " pass the frame before it is normalized, or as uint8"
        )
    return np.rint(255 * image).astype(np.uint8)
