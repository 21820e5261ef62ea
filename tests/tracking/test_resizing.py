"""Resizing on the device against Pillow."""

import numpy as np
import pytest
from PIL import Image

from vos_jax.tracking import resizing


@pytest.mark.parametrize(
    ("input_size", "size"),
    [((48, 85), (128, 128)), ((217, 383), (48, 85)), ((1, 300), (64, 64)), ((96, 40), (48, 40))],
)
def test_resize_frame_equals_pillow(input_size, size):
    frame = np.random.default_rng(0).integers(0, 256, (*input_size, 3), np.uint8)
    frame[:, :8] = 255
    expected = Image.fromarray(frame).resize(size[::-1], Image.Resampling.BILINEAR)
    np.testing.assert_array_equal(resizing.resize_frame(frame, size), expected)


def test_objects_of_a_few_pixels_survive_downscaling():
    mask = np.ones((400, 400), np.uint8)
    mask[:200], mask[50, 50], mask[50, 51], mask[300, 300:303] = 0, 2, 3, 4
    assert np.unique(resizing.resize_mask(mask, (40, 40))).tolist() == [0, 1, 2, 3, 4]
