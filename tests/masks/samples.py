"""Two small shapes, and helpers that paint them."""

import cv2
import numpy as np
from PIL import Image

ROWS, COLUMNS = np.mgrid[:60, :81]
DISC = (ROWS - 28) ** 2 + (COLUMNS - 25) ** 2 < 17**2
BOX = (abs(ROWS - 30) < 12) & (abs(COLUMNS - 62) < 10)
BLACK, WHITE, RED, GREEN = (0, 0, 0), (255, 255, 255), (255, 0, 0), (0, 200, 0)
NOISE = np.random.default_rng(0).integers(0, 256, (*DISC.shape, 3), np.uint8)


def paint_shapes(background, disc, box=None, dtype=np.uint8):
    """Returns [H, W, ...] with these values. Without `box`, there is only the disc."""
    values = np.array([background, disc, background if box is None else box], dtype)
    return values[DISC + 2 * BOX]


def make_palette_image(indices, colors):
    image = Image.fromarray(indices)
    image.putpalette(np.array(colors, np.uint8).tobytes())
    return image


def blur_pixels(pixels, sigma=1.0):
    return cv2.GaussianBlur(pixels, (0, 0), sigma)


def assert_ids_close(actual, expected):
    """Asserts the same ids, with under 5% of the objects' pixels labeled differently."""
    np.testing.assert_array_equal(np.unique(actual), np.unique(expected))
    assert np.count_nonzero(actual != expected) < 0.05 * np.count_nonzero(expected)
