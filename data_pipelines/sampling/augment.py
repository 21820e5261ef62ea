"""Augmentation of a clip. Each frame is resampled once: flip, affine and crop are one matrix."""

import dataclasses
import math

import cv2
import numpy as np

_LUMA = np.array([0.299, 0.587, 0.114])


@dataclasses.dataclass(frozen=True)
class Augmentation:
    """The ranges of the random transforms. The defaults are the paper's for DAVIS17.

    One crop applies to the whole clip. The rest is sampled for each frame after the first.

    Attributes:
      crop_area: the range of a crop's area, as a fraction of the image. It shrinks to fit.
      crop_aspect: the range of a crop's width divided by its height.
      stretch: whether `crop_aspect` is relative to the image's aspect ratio.
      degrees: the maximum rotation.
      shift: the maximum translation, as a fraction of the width and the height.
      scale: the range of the zoom factor.
      shear: the maximum shear, in degrees.
      flip: the probability of a horizontal flip.
      colour: the maximum relative change of brightness, contrast and saturation.
      hue: the maximum rotation of the hue, as a fraction of a full turn.
    """

    crop_area: tuple[float, ...] = (0.8, 1.0)
    crop_aspect: tuple[float, ...] = (0.95, 1.05)
    stretch: bool = False
    degrees: float = 15.0
    shift: float = 0.1
    scale: tuple[float, ...] = (0.95, 1.05)
    shear: float = 10.0
    flip: float = 0.0
    colour: float = 0.1
    hue: float = 0.02

    def sample_crop(
        self, shape: tuple[int, ...], size: int, rng: np.random.Generator
    ) -> np.ndarray:
        """Returns the [3, 3] matrix from an image to a random crop of it.

        Args:
          shape: the image's [y, x, ...].
          size: the side of the square to which the crop is scaled.
          rng: the random generator.
        """
        extent = np.array([shape[1], shape[0]])
        area = rng.uniform(min(self.crop_area), max(self.crop_area)) * extent.prod()
        aspect = math.exp(rng.uniform(*np.log(self.crop_aspect)))
        aspect *= extent[0] / extent[1] if self.stretch else 1
        box = np.sqrt([area * aspect, area / aspect])
        box *= min(1, *(extent / box))
        corner = rng.random(2) * (extent - box)
        return np.diag([*(size / box), 1]) @ _make_translation(-corner)

    def sample_motion(self, shape: tuple[int, ...], rng: np.random.Generator) -> np.ndarray:
        """Returns a random [3, 3] affine matrix about the center of an image of `shape`."""
        extent = np.array([shape[1], shape[0]])
        angle, shear = np.radians(rng.uniform(-1, 1, 2) * [self.degrees, self.shear])
        scale = rng.uniform(min(self.scale), max(self.scale))
        cos, sin = scale * math.cos(angle), scale * math.sin(angle)
        flip = -1 if rng.random() < self.flip else 1
        rotation = np.array([[cos, -sin, 0], [sin, cos, 0], [0, 0, 1]])
        skew = np.array([[flip, math.tan(shear), 0], [0, 1, 0], [0, 0, 1]])
        shift = rng.uniform(-self.shift, self.shift, 2) * extent
        return (
            _make_translation(extent / 2 + shift) @ rotation @ skew @ _make_translation(-extent / 2)
        )

    def jitter_colors(self, frame: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Changes the brightness, contrast, saturation and hue of a uint8 [y, x, 3] `frame`."""
        brightness, contrast, saturation = 1 + rng.uniform(-self.colour, self.colour, 3)
        hue = 2 * math.pi * rng.uniform(-self.hue, self.hue)
        hue_rotation = cv2.Rodrigues(np.full(3, hue / math.sqrt(3)))[0]
        saturation_matrix = saturation * np.eye(3) + (1 - saturation) * _LUMA
        offset = (1 - contrast) * brightness * (_LUMA @ cv2.mean(frame[::8])[:3])
        linear = brightness * contrast * hue_rotation @ saturation_matrix
        return cv2.transform(frame, np.column_stack([linear, np.full(3, offset)]))


def warp_frame(frame: np.ndarray, matrix: np.ndarray, size: int) -> np.ndarray:
    """Returns the transformed frame as uint8 [size, size, 3], padded with black.

    Args:
      frame: uint8 [y, x, 3].
      matrix: [3, 3], from input to output coordinates, measured from the top left corner.
      size: the side of the output.
    """
    # Bilinear sampling skips pixels when it shrinks by two or more, so downsample by area first.
    while abs(np.linalg.det(matrix)) <= 1 / 4 and min(frame.shape[:2]) >= 2:
        height, width = frame.shape[0] // 2, frame.shape[1] // 2
        cropped = frame[: 2 * height, : 2 * width]
        frame = cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)
        matrix = matrix @ np.diag([2, 2, 1])
    return cv2.warpAffine(frame, _convert_to_opencv(matrix), (size, size), flags=cv2.INTER_LINEAR)


def warp_ids(ids: np.ndarray, matrix: np.ndarray, size: int) -> np.ndarray:
    """Returns the transformed ids as [size, size], by nearest neighbor and padded with 0.

    Args:
      ids: uint8 or uint16 [y, x].
      matrix: [3, 3], as for `warp_frame`.
      size: the side of the output.
    """
    return cv2.warpAffine(ids, _convert_to_opencv(matrix), (size, size), flags=cv2.INTER_NEAREST)


def _make_translation(offset: np.ndarray) -> np.ndarray:
    return np.array([[1, 0, offset[0]], [0, 1, offset[1]], [0, 0, 1]])


def _convert_to_opencv(matrix: np.ndarray) -> np.ndarray:
    """Returns `matrix` as [2, 3], with the origin at the center of the first pixel."""
    half = np.full(2, 0.5)
    return (_make_translation(-half) @ matrix @ _make_translation(half))[:2]
