"""Tone mapping of HLG and PQ video (ITU-R BT.2100) to sRGB.

FFmpeg's `scale` filter can do this, but takes several CPU-seconds to build its lookup table for
each conversion context.
"""

import functools

import cv2
import numpy as np
from av.video.reformatter import ColorPrimaries, ColorTrc

HDR_TRANSFERS = (ColorTrc.ARIB_STD_B67, ColorTrc.SMPTE2084)  # HLG and PQ

_REFERENCE_WHITE_NITS = 203  # diffuse white; linear light below is relative to it
_HLG_PEAK_NITS, _HLG_SYSTEM_GAMMA = 1000, 1.2
_KNEE = 0.7  # linear light above this is compressed towards 1
_MAX_LINEAR = 8  # brighter values are clipped

_BT2020_LUMINANCE = np.float32([[0.2627, 0.6780, 0.0593]])
_TO_BT709 = {  # linear RGB, by the source's primaries
    ColorPrimaries.BT709: np.eye(3),
    ColorPrimaries.SMPTE432: np.array(
        [[1.2249, -0.2249, 0], [-0.0421, 1.0421, 0], [-0.0196, -0.0786, 1.0982]]
    ),
    ColorPrimaries.BT2020: np.array(
        [[1.6605, -0.5876, -0.0729], [-0.1246, 1.1329, -0.0083], [-0.0182, -0.1006, 1.1188]]
    ),
}


def tone_map_frame(signal: np.ndarray, transfer: int, primaries: int) -> np.ndarray:
    """Converts an HDR frame to sRGB uint8 [H, W, 3].

    Args:
      signal: full-range nonlinear RGB, uint16 [H, W, 3].
      transfer: one of `HDR_TRANSFERS`.
      primaries: FFmpeg's code for the color primaries; BT.2020 is assumed for an unknown one.
    """
    linear = _create_linearization_table(transfer)[signal]
    if transfer == ColorTrc.ARIB_STD_B67:  # scene light to display light
        gain = cv2.transform(linear, _BT2020_LUMINANCE) ** np.float32(_HLG_SYSTEM_GAMMA - 1)
        linear *= gain[..., None] * np.float32(_HLG_PEAK_NITS / _REFERENCE_WHITE_NITS)
    matrix = _TO_BT709.get(primaries, _TO_BT709[ColorPrimaries.BT2020])  # type: ignore[call-overload]
    indices = cv2.transform(linear, matrix * (65535 / _MAX_LINEAR))
    return _create_srgb_table()[np.clip(indices, 0, 65535, out=indices).astype(np.uint16)]


@functools.cache
def _create_linearization_table(transfer: int) -> np.ndarray:
    """Returns float32 [65536]: scene light in [0, 1] for HLG, and display light for PQ."""
    signal = np.linspace(0, 1, 65536)
    if transfer == ColorTrc.ARIB_STD_B67:
        highlights = (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
        return np.where(signal <= 0.5, signal**2 / 3, highlights).astype(np.float32)
    power = signal ** (1 / 78.84375)
    ratio = np.maximum(power - 0.8359375, 0) / (18.8515625 - 18.6875 * power)
    return (10000 * ratio ** (1 / 0.1593017578125) / _REFERENCE_WHITE_NITS).astype(np.float32)


@functools.cache
def _create_srgb_table() -> np.ndarray:
    """Returns uint8 [65536]: the tone-mapped sRGB level of linear light from 0 to `_MAX_LINEAR`."""
    linear = np.linspace(0, _MAX_LINEAR, 65536)
    excess = np.maximum(linear - _KNEE, 0)
    linear = np.minimum(linear, _KNEE) + (1 - _KNEE) * excess / (excess + 1 - _KNEE)
    encoded = np.where(linear <= 0.0031308, 12.92 * linear, 1.055 * linear ** (1 / 2.4) - 0.055)
    return np.rint(255 * encoded).astype(np.uint8)
