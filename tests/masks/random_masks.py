"""Draws random objects, and saves them in random modes, colors, edge filters and codecs."""

import io

import cv2
import numpy as np
from PIL import Image

from data_pipelines.masks.palette import DEFAULT_PALETTE
from tests.helpers.media import encode_image

RESAMPLERS = {
    "bilinear": Image.Resampling.BILINEAR,
    "bicubic": Image.Resampling.BICUBIC,
    "lanczos": Image.Resampling.LANCZOS,
}
SCHEMES = ["binary", "gray", "ids", "colors", "davis", "layer"]
CODECS = ["png", "png", "bmp", "tiff", "jpeg", "jpeg to png", "webp", "quantize", "gif", "web"]


def draw_objects(rng, object_count, min_thickness, shape=(96, 128)):
    """Returns ids [H, W] of ellipses and boxes, each at least `min_thickness` thick."""
    ids = np.zeros(shape, np.uint8)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (min_thickness,) * 2)
    while ids.max() < object_count:
        size = rng.integers(min_thickness, rng.choice([min_thickness + 3, min(shape) // 2]), 2)
        left, top = (int(rng.integers(0, side - min_thickness)) for side in shape[::-1])
        candidate, object_id = ids.copy(), int(ids.max()) + 1
        if rng.random() < 0.4:
            candidate[top : top + size[1], left : left + size[0]] = object_id
        else:
            ellipse = ((left, top), tuple(size.astype(float)), rng.uniform(0, 180))
            cv2.ellipse(candidate, ellipse, object_id, -1)
        regions = [np.uint8(candidate == label) for label in range(1, object_id + 1)]
        if all(
            cv2.morphologyEx(region, cv2.MORPH_OPEN, kernel, borderValue=0).sum()
            > 0.9 * region.sum()
            for region in regions
        ):
            ids = candidate
    return ids


def draw_colors(rng, background, count, channel_count=3):
    """Returns [1 + count, C]: `background`, then colors that differ by 64 or more in a channel."""
    colors = [np.resize(background, channel_count)]
    while len(colors) <= count:
        is_saturated = rng.random() < 0.5
        color = rng.choice([0, 128, 255] if is_saturated else 256, channel_count)
        if np.abs(np.array(colors) - color).max(axis=1).min() >= 64:
            colors.append(color)
        elif rng.random() < 0.01:
            del colors[1:]
    return np.array(colors, np.uint8)


def paint_objects(rng, ids, scheme):
    """Returns a Pillow image of `ids` in the colors of `scheme`."""
    count = int(ids.max())
    if scheme == "binary":
        colors = np.uint8(rng.choice([[0, 255], [0, 255], [255, 0], [16, 235]]))
    elif scheme == "gray":
        colors = draw_colors(rng, 0, count, 1)[:, 0]
    elif scheme == "ids":
        colors = np.uint8([0, *rng.choice(np.arange(1, 7), count, replace=False)])
    elif scheme == "davis":
        colors = DEFAULT_PALETTE[: count + 1]
    elif scheme == "colors":
        backgrounds = [(0, 0, 0), (0, 0, 0), (255, 255, 255), (30, 30, 30), (68, 1, 84)]
        colors = draw_colors(rng, rng.choice(backgrounds), count)
    else:
        alpha = [0] + [rng.choice([255, 255, 128])] * count
        colors = np.uint8(np.c_[draw_colors(rng, rng.choice([0, 255]), count), alpha])
    image = Image.fromarray(colors[ids])
    return image.convert("RGB") if image.mode == "L" and rng.random() < 0.3 else image


def soften_edges(rng, image, edge_filter):
    """Returns `image` blurred, or resampled to a larger size and back."""
    if edge_filter == "hard":
        return image
    if edge_filter == "blur":
        return Image.fromarray(cv2.GaussianBlur(np.asarray(image), (0, 0), rng.uniform(0.5, 1.5)))
    scale, resampler = rng.uniform(1.1, 2), RESAMPLERS[edge_filter]
    enlarged = image.resize((round(scale * image.width), round(scale * image.height)), resampler)
    return enlarged.resize(image.size, resampler)


def encode_with_codec(rng, image, codec):
    """Returns the content of a file that holds `image`."""
    quality = int(rng.integers(60, 96))
    if codec == "jpeg to png":
        return encode_image(Image.open(io.BytesIO(encode_image(image, "JPEG", quality=quality))))
    if codec in ("jpeg", "webp"):
        return encode_image(image, codec, quality=quality)
    if codec == "quantize":
        return encode_image(image.quantize(int(rng.choice([32, 256]))))
    if codec == "web":
        return encode_image(image.convert("RGB").convert("P"))
    return encode_image(image, codec)


def make_random_mask_file(seed, min_thickness=8, shape=(96, 128)):
    """Returns ids [H, W], a file that shows them, and a description of its format."""
    rng = np.random.default_rng(seed)
    scheme = rng.choice(SCHEMES)
    max_count = {"binary": 1, "gray": 3}.get(scheme, 4)
    ids = draw_objects(rng, rng.integers(1, max_count + 1), min_thickness, shape)
    codecs = {"ids": ["png", "bmp", "tiff", "gif"], "layer": ["png", "tiff", "webp", "quantize"]}
    codec = rng.choice(codecs.get(scheme, CODECS))
    edge_filter = rng.choice(["hard", "hard", "hard", "blur", *RESAMPLERS])
    image = soften_edges(rng, paint_objects(rng, ids, scheme), edge_filter)
    return ids, encode_with_codec(rng, image, codec), f"{scheme}, {edge_filter}, {codec}"


def has_same_objects(actual, expected, min_iou=0.7):
    """Returns whether ids [H, W] have equally many objects, which overlap one to one."""
    actual_ids, expected_ids = (np.unique(ids[ids > 0]) for ids in (actual, expected))
    return len(actual_ids) == len(expected_ids) and all(
        any(
            np.sum((actual == actual_id) & (expected == expected_id))
            >= min_iou * np.sum((actual == actual_id) | (expected == expected_id))
            for actual_id in actual_ids
        )
        for expected_id in expected_ids
    )
