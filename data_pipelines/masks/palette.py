"""The default palette of object ids, and arithmetic on colors."""

import functools

import numpy as np

WHITE = 0xFFFFFF  # packed by `pack_colors`

# Color distances are the largest difference in any channel, out of 255.
MAX_ROUNDING_ERROR = 2  # how far resampling or a color conversion moves a flat region
INVISIBLE_DISTANCE = 8  # up to this distance, two colors look identical
DISTINCT_DISTANCE = 32  # above this distance, two colors differ by more than compression noise
MIN_VISIBLE_LEVEL = 64  # an image with no level this high looks black, so its levels are ids
MAX_COLOR_COUNT = 4096  # more distinct colors than this are a photograph's, or artifacts


def _make_voc_palette() -> np.ndarray:
    """Returns the DAVIS and PASCAL VOC palette: an id's bits are interleaved over R, G and B."""
    ids, channels = np.arange(256)[:, None], np.arange(3)
    bit_planes = [((ids >> (3 * bit + channels)) & 1) << (7 - bit) for bit in range(3)]
    palette = np.sum(bit_planes, axis=0).astype(np.uint8)
    palette.flags.writeable = False
    return palette


DEFAULT_PALETTE = _make_voc_palette()


def pack_colors(colors: np.ndarray) -> np.ndarray:
    """Converts colors [..., C] to integers [...] that sort in channel order, such as 0xRRGGBB."""
    packed = colors[..., 0] if colors.shape[-1] == 1 else colors[..., 0].astype(np.uint32)
    for channel in range(1, colors.shape[-1]):
        packed <<= 8
        packed |= colors[..., channel]
    return packed


def unpack_colors(colors: np.ndarray | int) -> np.ndarray:
    """Converts 0xRRGGBB [...] to uint8 [..., 3]."""
    return (np.asarray(colors)[..., None] >> np.array([16, 8, 0])).astype(np.uint8)


def pad_palette(colors: np.ndarray) -> np.ndarray:
    """Extends `colors` [n, 3] to uint8 [256, 3] with the default palette's remaining entries."""
    colors = np.asarray(colors, np.uint8).reshape(-1, 3)
    return np.concatenate([colors, DEFAULT_PALETTE[len(colors) :]])


def compute_color_distance(first: np.ndarray, second: np.ndarray | int) -> np.ndarray:
    """Returns the largest channel difference, float32 [...], of broadcastable colors [..., C]."""
    # Channel by channel, since operations over a short last axis are several times slower.
    planes = (np.moveaxis(x, -1, 0) for x in np.broadcast_arrays(first, second))
    differences = (np.subtract(*pair, dtype=np.float32) for pair in zip(*planes, strict=True))
    return functools.reduce(np.maximum, map(abs, differences))


def compute_min_distance(colors: np.ndarray) -> float:
    """Returns the least distance between two of `colors` [n, C], or infinity if n is under 2."""
    first, second = np.triu_indices(len(colors), 1)
    return compute_color_distance(colors[first], colors[second]).min(initial=np.inf)


def compute_color_coverage(pixels: np.ndarray, color_count: int) -> float:
    """Returns the fraction of `pixels` [n, C] that look like the `color_count` most frequent."""
    counts = np.unique(pack_colors(pixels // INVISIBLE_DISTANCE), return_counts=True)[1]
    return np.sort(counts)[-color_count:].sum() / len(pixels)


def fit_blend(
    pixels: np.ndarray, first: np.ndarray, second: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the weight of `second` in the blend closest to `pixels` [n, C], and its error."""
    offsets, direction = (np.subtract(x, first, dtype=np.float32) for x in (pixels, second))
    squared_length = np.einsum("pc,pc->p", direction, direction).clip(min=1)
    weight = (np.einsum("pc,pc->p", offsets, direction) / squared_length).clip(0, 1)
    return weight, compute_color_distance(offsets, weight[:, None] * direction)


def is_grayscale(rgb: np.ndarray) -> bool:
    """Returns whether the three channels of `rgb` [..., 3] are equal."""
    return np.array_equal(rgb[..., 0], rgb[..., 1]) and np.array_equal(rgb[..., 1], rgb[..., 2])
