"""Input normalization."""

import numpy as np
from jax import Array

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406], np.float32)

_IMAGENET_STD = np.array([0.229, 0.224, 0.225], np.float32)


def normalize_image(image: Array) -> Array:
    """Standardizes an RGB `image` [y, x, 3] in [0, 1] with the ImageNet statistics."""
    return (image - _IMAGENET_MEAN) / _IMAGENET_STD
