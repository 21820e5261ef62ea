"""Seeded weights and a synthetic clip, which need no download."""

import math
import zlib
from collections.abc import Sequence

import numpy as np
from flax import traverse_util

from vos_jax.model import Model
from vos_jax.types import Size
from vos_jax.weights.storage import Weights, get_expected_shapes


def make_seeded_weights(model: Model) -> Weights:
    """Returns `model` with `make_seeded_tensor` for each of its tensors."""
    network = model.network
    tensors = {
        path: make_seeded_tensor(path, shape, network.seeded_means.get(path))
        for path, shape in get_expected_shapes(network).items()
    }
    return Weights(model, traverse_util.unflatten_dict(tensors, sep="/"))


def make_seeded_tensor(path: str, shape: tuple[int, ...], mean: float | None = None) -> np.ndarray:
    """Returns float32 noise that depends only on the arguments.

    Without a `mean`, it is scaled by the tensor's role in its Flax `path` to preserve the
    activations' variance, so that every tensor affects the output.
    """
    noise = np.random.default_rng(zlib.crc32(path.encode())).standard_normal(shape, np.float32)
    if mean is not None:
        return mean + noise
    if path.endswith("kernel"):
        return noise / math.prod(shape[:-1]) ** 0.5
    if path.endswith(("scale", "variance")):
        return 1 + 0.1 * noise
    return noise * (0.1 if path.endswith(("bias", "mean")) else 0.5)


def make_box_video(
    count: int = 6, size: Size = (48, 64), ids: Sequence[int] = (1, 2)
) -> tuple[np.ndarray, np.ndarray]:
    """Returns a clip in which a textured box for each of `ids` moves over noise.

    Returns:
      The frames, uint8 [count, *size, 3], and their masks, int32 [count, *size].
    """
    rng = np.random.default_rng(0)
    frames = rng.integers(0, 96, (count, *size, 3), np.uint8)
    masks = np.zeros((count, *size), np.int32)
    height, width = size[0] // (len(ids) + 1), size[1] // 3
    for row, object_id in enumerate(ids):
        texture = rng.integers(0, 64, (height, width, 3)) + rng.integers(64, 192, 3)
        for index in range(count):
            top, left = 2 + row * height, index % (size[1] // 2)
            box = np.s_[index, top : top + height, left : left + width]
            frames[box], masks[box] = texture, object_id
    return frames, masks
