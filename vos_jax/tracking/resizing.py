"""Converts between a video's size and the network's working size.

Frames are converted on the device, in a program that is separate from the step, so that a new video
size does not compile the step again. Input masks are converted on the host.
"""

import functools
import math

import cv2
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from PIL import Image

from vos_jax.types import Size

_FRACTION_BITS = 22  # of Pillow's fixed-point filter weights


@functools.partial(jax.jit, static_argnames="size")
def resize_frame(frame: Array, size: Size) -> Array:
    """Resizes uint8 `frame` [y, x, 3] to [*size, 3] on the device, exactly as `resize_image` does.

    Integer arithmetic gives the same pixels on every device.
    """
    for axis in (1, 0):
        if frame.shape[axis] != size[axis]:
            taps, weights = _compute_filter(frame.shape[axis], size[axis])
            weights = (weights * 2**_FRACTION_BITS + 0.5).astype(np.int32)
            total = _apply_filter(frame, axis, taps, weights) + 2 ** (_FRACTION_BITS - 1)
            frame = jnp.minimum(total >> _FRACTION_BITS, 255).astype(jnp.uint8)
    return frame


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resizes uint8 [y, x, 3] or float32 [y, x] by antialiased bilinear filtering."""
    if image.shape[:2] == size:
        return image
    return np.asarray(Image.fromarray(image).resize(size[::-1], Image.Resampling.BILINEAR))


def resize_mask(numbers: np.ndarray, size: Size) -> np.ndarray:
    """Resizes object `numbers` [y, x] to int32 `size`.

    A pixel goes to the object that covers half of it, and each object keeps at least one pixel.
    """

    def compute_coverage(number: np.integer) -> np.ndarray:
        return resize_image((numbers == number).astype(np.float32), size)

    if numbers.shape == size:
        return numbers.astype(np.int32)
    resized = np.zeros(size, np.int32)
    objects = np.flatnonzero(np.bincount(numbers.ravel())[1:]) + 1
    for number in objects:
        resized[compute_coverage(number) >= 0.5] = number
    for number in objects[~np.isin(objects, resized)]:  # too thin to cover half of any pixel
        coverage = compute_coverage(number)
        is_reassignable = np.bincount(resized.ravel())[resized] > 1
        resized[(resized == 0) & (coverage >= coverage.max() / 2)] = number
        if not (resized == number).any():
            resized.flat[np.where(is_reassignable, coverage, -1).argmax()] = number
    return resized


def resize_logits(logits: np.ndarray, size: Size) -> np.ndarray:
    """Resizes one float32 plane [y, x] bilinearly, without antialiasing."""
    return logits if logits.shape == size else cv2.resize(logits, size[::-1])


def overlay_input_mask(labels: np.ndarray, input_mask: np.ndarray) -> np.ndarray:
    """Returns `labels` [y, x] with each object of `input_mask` [y, x] exactly as it is there."""
    input_ids = np.unique(input_mask[input_mask > 0])
    return np.where(input_mask > 0, input_mask, labels * ~np.isin(labels, input_ids))


def _compute_filter(input_length: int, output_length: int) -> tuple[np.ndarray, np.ndarray]:
    """Returns the input indices and the weights of a triangle filter, each [tap, output pixel]."""
    scale = input_length / output_length
    radius = max(scale, 1)
    centers = (np.arange(output_length) + 0.5) * scale
    first_taps = np.floor(centers - radius + 0.5).astype(int)
    taps = first_taps + np.arange(math.ceil(2 * radius))[:, None]
    weights = np.maximum(1 - np.abs(taps - centers + 0.5) * (1 / radius), 0)
    weights *= (taps >= 0) & (taps < input_length)
    return taps.clip(0, input_length - 1), weights / weights.sum(0)


def _apply_filter(x: Array, axis: int, taps: np.ndarray, weights: np.ndarray) -> Array:
    """Applies a filter from `_compute_filter` along one axis, in the dtype of `weights`."""
    weights = weights.reshape(*weights.shape, *[1] * (x.ndim - axis - 1))
    terms = [jnp.take(x, tap, axis, mode="clip") * w for tap, w in zip(taps, weights, strict=True)]
    return sum(terms[1:], terms[0])
