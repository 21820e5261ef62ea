"""Recovers the flat colors of a mask that was antialiased, resampled, compressed or dithered.

The model is an image of flat colors, blurred. It is fitted, and rejected if it leaves a residual.
"""

import functools

import cv2
import numpy as np

from data_pipelines.masks.artifacts import classify_edges
from data_pipelines.masks.mask import AmbiguousMaskError
from data_pipelines.masks.palette import (
    DISTINCT_DISTANCE,
    INVISIBLE_DISTANCE,
    compute_color_coverage,
    compute_color_distance,
    fit_blend,
)
from data_pipelines.masks.residue import RESIDUE_AREA_FRACTION

_DENOISE_SIGMA = 0.8  # pixels: averages dither and ringing, and preserves an 8-pixel object
_NOISE_DISTANCE = 16  # the largest error that denoising leaves in a flat region
_BLOCK_SIZE = 8  # pixels: how far JPEG spreads a color
_FLAT_FRACTION = 0.3  # of a color's contrast: the variation at the center of an 8-pixel object
_MAX_RESIDUAL_AREA = 8  # pixels: a smaller residual is a corner, not an object
_MIN_COVERAGE = 0.85  # of the pixels, by the most frequent colors: the rest are edges
_MAX_FIT_SIZE = 2**30  # colors times pixels: limits time and memory, at 32 colors for 8K
_MAX_SAMPLE_COUNT = 2**20  # pixels: limits the time that a large photograph takes to reject

HARD_EDGES_REMEDY = (
    "save it as a PNG with hard edges and one color per object, or pass --mask-format binary "
    "(mask_format= in Python) if it shows a single object"
)
_PHOTOGRAPH_MESSAGE = f"it has too many colors, like a photograph; {HARD_EDGES_REMEDY}"


def recover_flat_colors(pixels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Finds the colors of the flat regions, and assigns every pixel to one of them.

    Args:
      pixels: uint8 [H, W, C].

    Returns:
      Labels, uint8 [H, W], and the colors that they index, uint8 [n, C].

    Raises:
      AmbiguousMaskError: if those labels and colors do not explain the image.
    """
    max_color_count = min(255, _MAX_FIT_SIZE // pixels[..., 0].size)
    # Reject most large photographs early. Noise spreads a flat color over only a few bins.
    sample = pixels.reshape(-1, pixels.shape[2])[:: 1 + pixels[..., 0].size // 4096]
    if compute_color_coverage(sample, 2 * max_color_count) < _MIN_COVERAGE:
        raise AmbiguousMaskError(_PHOTOGRAPH_MESSAGE)
    smooth = _blur_pixels(pixels, _DENOISE_SIGMA)
    sigma = _estimate_blur(smooth)
    variation = compute_local_range(smooth, max(2, 1.3 * sigma))
    colors = _find_flat_colors(smooth, variation, max_color_count)
    labels, errors, is_core = _assign_labels(pixels, smooth, variation, colors)
    # Blur mixes the color of a thin region with its surroundings, so a blend there is no evidence.
    regions = ((labels == label).view(np.uint8) for label in range(len(colors)))
    radii = np.array([cv2.distanceTransform(region, cv2.DIST_L2, 3).max() for region in regions])
    if any(_is_blend(colors, label) for label in np.flatnonzero(radii < 4 * sigma).tolist()) or (
        _has_unexplained_region(smooth, labels, colors, errors, is_core, sigma)
    ):
        raise AmbiguousMaskError(
            "flat colors do not explain it, as in a photograph, or when soft edges or noise hide "
            f"the color of a small object; {HARD_EDGES_REMEDY}"
        )
    if classify_edges(labels, colors) != "hard":
        raise AmbiguousMaskError(
            f"an outline could be an object or a soft edge; {HARD_EDGES_REMEDY}"
        )
    return labels, colors


def compute_local_range(pixels: np.ndarray, radius: float) -> np.ndarray:
    """Returns [H, W]: the largest channel range of `pixels` [H, W, C] within `radius`."""
    shape = cv2.MORPH_ELLIPSE if radius < 3 else cv2.MORPH_RECT  # a large ellipse is slow
    kernel = cv2.getStructuringElement(shape, (2 * round(radius) + 1,) * 2)
    return _reduce_channels(cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, kernel))


def _reduce_channels(pixels: np.ndarray) -> np.ndarray:
    return functools.reduce(np.maximum, cv2.split(pixels))


def _blur_pixels(pixels: np.ndarray, sigma: float) -> np.ndarray:
    return cv2.GaussianBlur(pixels, (0, 0), sigma).reshape(pixels.shape)


def _estimate_blur(smooth: np.ndarray) -> float:
    """Returns the sigma of the edges' blur, which is inversely proportional to gradient energy."""
    added_sigma = 1.5
    energy, blurred_energy = (
        cv2.norm(x[1:], x[:-1], cv2.NORM_L2SQR) + cv2.norm(x[:, 1:], x[:, :-1], cv2.NORM_L2SQR) + 1
        for x in (smooth, _blur_pixels(smooth, added_sigma))
    )
    return max(added_sigma / max((energy / blurred_energy) ** 2 - 1, 0.01) ** 0.5, _DENOISE_SIGMA)


def _find_flat_colors(smooth: np.ndarray, variation: np.ndarray, max_count: int) -> np.ndarray:
    """Returns colors [n, C] whose local `variation` [H, W] is small against their differences."""
    indices = np.flatnonzero(np.diff(variation, prepend=np.uint8(255)))  # one for each run
    indices = indices[:: 1 + len(indices) // _MAX_SAMPLE_COUNT]
    samples = smooth.reshape(variation.size, -1)[indices]
    variations, distances = np.float32(variation.take(indices)), np.full(len(indices), 255.0)
    colors: list[np.ndarray] = []
    while len(colors) <= max_count:
        is_new = (distances > DISTINCT_DISTANCE) & (variations < _FLAT_FRACTION * distances)
        if not is_new.any():
            break
        samples, variations, distances = samples[is_new], variations[is_new], distances[is_new]
        flattest = np.argmin((variations + 2) / distances)
        is_same = compute_color_distance(samples, samples[flattest]) <= INVISIBLE_DISTANCE
        is_same &= variations <= variations[flattest] + INVISIBLE_DISTANCE / 2
        colors.append(np.median(samples[is_same], axis=0).round())
        distances = np.minimum(distances, compute_color_distance(samples, colors[-1]))
    if not 0 < len(colors) <= max_count:
        raise AmbiguousMaskError(_PHOTOGRAPH_MESSAGE)
    return np.array(colors, np.uint8)


def _assign_labels(
    pixels: np.ndarray, smooth: np.ndarray, variation: np.ndarray, colors: np.ndarray
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fits each pixel outside the flat cores of `colors` as a blend of the nearest and a second.

    Returns:
      The label with the larger weight, the fit's error, and whether it is in a core, all [H, W].
    """
    gaps = (compute_color_distance(colors[:, None], colors) + 255 * np.eye(len(colors))).min(axis=1)
    cores = [
        cv2.inRange(smooth, color - gap / 4, color + gap / 4) & cv2.inRange(variation, 0, gap / 2)
        for color, gap in zip(colors, gaps, strict=True)
    ]
    labels = functools.reduce(np.maximum, (core & label for label, core in enumerate(cores)))
    is_core = functools.reduce(np.maximum, cores) > 0
    blended = np.flatnonzero(~is_core)
    if len(blended) * len(colors) > 32 * _MAX_SAMPLE_COUNT:
        raise AmbiguousMaskError(_PHOTOGRAPH_MESSAGE)
    maps = (cv2.distanceTransform(255 - core, cv2.DIST_L1, 3, dstType=cv2.CV_8U) for core in cores)
    distances = [distance_map.take(blended) for distance_map in maps]
    blends, nearest = pixels.reshape(labels.size, -1)[blended], np.argmin(distances, axis=0)
    errors, min_costs = np.zeros_like(labels), np.full(len(blended), np.inf)
    for label, color in enumerate(colors):
        weight, error = fit_blend(blends, colors[nearest], color)
        # A blend can resemble a third color, so prefer colors whose cores are nearby.
        distance = np.float32(distances[label])
        cost = error + 2 * DISTINCT_DISTANCE * distance / (distance + _BLOCK_SIZE)
        is_best, min_costs = cost < min_costs, np.minimum(cost, min_costs)
        labels.put(blended[is_best], np.where(weight > 0.5, label, nearest)[is_best])
        errors.put(blended[is_best], error[is_best])
    return labels, errors, is_core


def _is_blend(colors: np.ndarray, label: int) -> bool:
    """Returns whether `colors[label]` is close to a blend of two others of `colors` [n, C]."""
    others = np.delete(colors, label, axis=0)
    return any(fit_blend(colors[[label]], others, x)[1].min() <= DISTINCT_DISTANCE for x in others)


def _compute_largest_area(region: np.ndarray) -> int:
    """Returns the area of the largest connected component of `region`, bool [H, W]."""
    if not region.any():
        return 0
    return int(np.bincount(cv2.connectedComponents(region.view(np.uint8))[1][region]).max())


def _has_unexplained_region(
    smooth: np.ndarray,
    labels: np.ndarray,
    colors: np.ndarray,
    blend_errors: np.ndarray,
    is_core: np.ndarray,
    sigma: float,
) -> bool:
    """Returns whether `smooth` may show an object that `colors[labels]`, blurred by `sigma`, lacks.

    Hard labels cannot reproduce a part that is narrower than the blur, so a residual can be a
    hairline of a known object. It is evidence of another object if it is wider than the blur, if
    its color is not a blend, or if it is isolated; weak evidence must also cover a larger area.
    """
    rendering = cv2.merge([cv2.LUT(labels, np.resize(channel, 256)) for channel in colors.T])
    residual = _reduce_channels(cv2.absdiff(smooth, _blur_pixels(rendering, sigma)))
    contrast = compute_local_range(rendering, max(2 * sigma, _BLOCK_SIZE / 2))
    is_residual = residual > np.maximum(contrast // 4, _NOISE_DISTANCE)  # allows a 1-pixel shift
    kernel = np.ones((round(2.5 * sigma + 1),) * 2, np.uint8)  # a hairline, at half of its peak
    is_peak = is_residual & (residual > cv2.dilate(residual, kernel) // 2)
    is_wide = cv2.morphologyEx(is_peak.view(np.uint8), cv2.MORPH_OPEN, kernel, borderValue=0) > 0
    edge_error = 0 if is_core.all() else np.percentile(blend_errors[~is_core], 90)
    max_error = int(np.clip(3 * edge_error, _NOISE_DISTANCE, 2 * DISTINCT_DISTANCE))
    is_distinct = is_wide | (is_residual & (blend_errors > max_error // 2))

    areas = cv2.calcHist([labels], [0], None, [len(colors)], [0, len(colors)]).ravel()
    canvas = colors[areas.argmax()].astype(float)
    is_visible = cv2.inRange(smooth, canvas - _NOISE_DISTANCE, canvas + _NOISE_DISTANCE) == 0
    spots = np.asarray(cv2.connectedComponents(is_visible.view(np.uint8))[1], np.int32)
    has_core = np.zeros(spots.max() + 1, bool)
    has_core[spots[is_visible & is_core & (labels != areas.argmax())]] = True
    is_isolated = is_visible & ~is_core
    is_isolated[is_isolated] = ~has_core[spots[is_isolated]]

    max_hairline_fraction = 1 / 2 if len(colors) == 2 else 1 / 8  # a second object is less likely
    residue_area = RESIDUE_AREA_FRACTION * areas.min() * (len(colors) > 1)
    return bool(
        np.count_nonzero(is_residual) > (areas.sum() - areas.max()) * max_hairline_fraction
        or _compute_largest_area(is_distinct & is_isolated) > _MAX_RESIDUAL_AREA / 2
        or _compute_largest_area(is_residual & (blend_errors > max_error)) > _MAX_RESIDUAL_AREA
        or _compute_largest_area(is_distinct) > max(_MAX_RESIDUAL_AREA, residue_area)
        or _compute_largest_area(is_isolated) > max(_MAX_RESIDUAL_AREA, 4 * residue_area)
    )
