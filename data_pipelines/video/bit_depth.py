"""Conversion of high-bit-depth and transparent frames to RGB uint8, consistently over a video."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from data_pipelines.video.raw_frame import RawFrame

_MAX_SAMPLED_FRAMES = 32
_MAX_SAMPLED_PIXELS = 1 << 15  # per frame

# The maxima of normalized floats, and of the bit depths that cameras store in 16-bit files.
_NOMINAL_WHITES = (1, 255, 1023, 4095, 16383, 65535)
_NOMINAL_TOLERANCE = 0.02  # resampling overshoots a nominal range by about this fraction
_MIN_NOMINAL_COVERAGE = 0.4  # samples that span less of their nominal range are stretched

_OUTLIER_FRACTION = 0.001  # of the samples, clipped at each end
_DETAIL_MARGIN = 0.25  # of the span; an extreme within it is not an outlier
_FILL_VALUE_DISTANCE = 6  # from the other samples, in multiples of their span
_FILL_VALUE_MARGIN = 0.1  # of the span, so that a fill value stays distinct from the other samples

_NEAR_WHITE = 224  # a color whose channels all reach this level is invisible on white


class IntensityRange(NamedTuple):
    """How the frames of one video are converted to RGB uint8.

    Attributes:
      black: the high-bit-depth sample value that maps to 0.
      white: the high-bit-depth sample value that maps to 255.
      background: the gray level, 0 or 255, onto which transparent pixels are composited.
    """

    black: float
    white: float
    background: int = 255


def select_sampled_indices(frame_count: int) -> Sequence[int]:
    """Returns the evenly spaced indices of the frames from which a video's range is computed."""
    count = min(frame_count, _MAX_SAMPLED_FRAMES)
    return np.linspace(0, frame_count - 1, count).round().astype(int).tolist()


def is_display_ready(frame: RawFrame) -> bool:
    """Returns whether `frame` is opaque RGB uint8, which needs no `IntensityRange`."""
    return frame.samples.dtype == np.uint8 and frame.alpha is None


def compute_intensity_range(frames: Iterable[RawFrame]) -> IntensityRange | None:
    """Returns one range for `frames`, or None if none of them needs one."""
    filtered, extremes, layers = [], [], []
    for frame in frames:
        if is_display_ready(frame):
            continue
        step = math.ceil(math.sqrt(frame.samples[..., 0].size / _MAX_SAMPLED_PIXELS))
        if frame.alpha is not None:
            is_visible = frame.alpha[::step, ::step] > 0
            layers.append(frame.samples[::step, ::step][is_visible])
        if frame.samples.dtype != np.uint8:
            samples = np.ascontiguousarray(frame.samples, np.float32)
            # The median removes hot and dead pixels, and defective rows and columns.
            filtered.append(_select_finite(cv2.medianBlur(samples, 3)[::step, ::step]))
            if (finite := _select_finite(samples)).size:
                extremes += [float(finite.min()), float(finite.max())]
    if not filtered and not layers:
        return None
    low, high = _compute_robust_bounds(np.concatenate(filtered)) if filtered else (0, 255)
    # The filters also remove fine detail: restore the extremes near the bounds, or all of them if
    # such detail is the only content.
    margin = _DETAIL_MARGIN * (high - low) or math.inf
    values = [low, high, *(value for value in extremes if low - margin <= value <= high + margin)]
    intensity_range = _round_to_nominal_range(min(values), max(values))
    is_light = [_quantize(layer, intensity_range).min(axis=1) >= _NEAR_WHITE for layer in layers]
    if 2 * sum(map(np.count_nonzero, is_light)) > sum(map(len, is_light)):
        return intensity_range._replace(background=0)
    return intensity_range


def render_frame(
    frame: RawFrame, get_intensity_range: Callable[[], IntensityRange | None] | None = None
) -> np.ndarray:
    """Returns `frame` as RGB uint8 [H, W, 3].

    Args:
      frame: the decoded frame.
      get_intensity_range: returns the video's range; called only if `frame` needs one. Without
        it, or if it returns None, the range is computed from `frame` alone.
    """
    if is_display_ready(frame):
        return frame.samples
    video_range = get_intensity_range() if get_intensity_range else None
    intensity_range = video_range or compute_intensity_range([frame])
    assert intensity_range is not None
    pixels = _quantize(frame.samples, intensity_range)
    if frame.alpha is not None:
        opacity = frame.alpha[..., None] / np.float32(255)
        pixels = np.rint(pixels * opacity + intensity_range.background * (1 - opacity))
    return np.repeat(pixels.astype(np.uint8), 3 // pixels.shape[2], axis=2)


def _quantize(samples: np.ndarray, intensity_range: IntensityRange) -> np.ndarray:
    """Returns `samples` as uint8, with NaN as 0."""
    if samples.dtype == np.uint8:
        return samples
    black, white, _ = intensity_range
    scaled = (samples.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
    return np.rint(np.fmin(np.fmax(scaled, 0), 255)).astype(np.uint8)


def _select_finite(samples: np.ndarray) -> np.ndarray:
    return samples[np.isfinite(samples)]


def _compute_robust_bounds(samples: np.ndarray) -> tuple[float, float]:
    """Returns the bounds of `samples` [N] without outliers, and without fill values.

    A fill value is a constant far from all other samples, whatever its area: the padding of a CT
    slice, a blank frame, or a saturated region.
    """
    if not samples.size:
        return 0, 0
    low, high = _compute_quantiles(samples)
    for is_content in (samples > low, samples < high, (samples > low) & (samples < high)):
        if not is_content.any():
            continue
        inner_low, inner_high = _compute_quantiles(samples[is_content])
        span = inner_high - inner_low
        has_low_fill = inner_low - low > _FILL_VALUE_DISTANCE * span > 0
        has_high_fill = high - inner_high > _FILL_VALUE_DISTANCE * span > 0
        if has_low_fill or has_high_fill:
            margin = _FILL_VALUE_MARGIN * span
            return inner_low - margin * has_low_fill, inner_high + margin * has_high_fill
    return low, high


def _compute_quantiles(samples: np.ndarray) -> tuple[float, float]:
    fractions = [_OUTLIER_FRACTION, 1 - _OUTLIER_FRACTION]
    low, high = np.quantile(samples, fractions, method="nearest")
    return float(low), float(high)


def _round_to_nominal_range(low: float, high: float) -> IntensityRange:
    """Returns a bit depth's whole range if the samples use enough of it, otherwise their bounds."""
    for white in _NOMINAL_WHITES:
        tolerance = _NOMINAL_TOLERANCE * white
        is_inside = -tolerance <= low and high <= white + tolerance
        if is_inside and (low == high or high - low >= _MIN_NOMINAL_COVERAGE * white):
            return IntensityRange(0, white)
    return IntensityRange(low, high if high > low else low + abs(low))
