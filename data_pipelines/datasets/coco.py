"""Reads COCO instance annotations. Masks are rasterized on demand."""

import collections
import contextlib
import dataclasses
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from data_pipelines.datasets.layout import find, read_json
from data_pipelines.datasets.sequence import Sequence
from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.masks import VOID, Mask, make_literal_mask

MIN_AREA = 500  # pixels; the paper's authors also omit smaller instances
_MAX_OBJECT_COUNT = VOID - 1
_MAX_COORDINATE = 2**16  # pycocotools allocates memory in proportion to a polygon's perimeter

type _Segmentation = list[list[float]] | dict[str, Any]  # polygons, or a run-length encoding
type _AnnotationsByImage = dict[int | str, list[tuple[float, _Segmentation]]]  # with their areas


@dataclasses.dataclass(frozen=True)
class _SerializedAnnotations:
    """A `ByteSource` of one image's annotations as JSON, a tenth of the size of Python floats."""

    name: str
    text: bytes

    def read_bytes(self) -> bytes:
        return self.text

    def is_file(self) -> bool:
        return True

    def __str__(self) -> str:
        return self.name


def read_coco(root: Path, split: str) -> list[Sequence]:
    """Returns a one-frame sequence for each image that has an instance of `MIN_AREA` or more.

    Args:
      root: the directory that contains `annotations/` and the image directories.
      split: a name such as "train2017" or "val"; "all" is train and val.
    """
    if split == "all":
        return read_coco(root, "train") + read_coco(root, "val")
    split = split if split[-1:].isdigit() else f"{split}2017"
    path, image_directory = find(root, f"annotations/instances_{split}.json"), find(root, split)
    content = read_json(path)
    try:
        return _parse_instances(content, path, image_directory)
    except (KeyError, TypeError) as error:
        raise InputError(f"{path} does not contain COCO instances: {error!r}") from None


def _parse_instances(content: Any, path: Path, image_directory: Path) -> list[Sequence]:
    """Validates the JSON `content` of `path`, and groups its annotations by image."""
    images = {}
    for index, image in enumerate(content["images"]):
        with _name_record_in_errors(path, "image", index, image):
            shape = [parse_integer(image[key], key) for key in ("height", "width")]
            if not 0 < min(shape) <= max(shape) <= _MAX_COORDINATE:
                raise InputError(f"height and width must be 1 to {_MAX_COORDINATE}, not {shape}")
            images[parse_image_id(image["id"])] = image_directory / image["file_name"], shape

    instances: _AnnotationsByImage = collections.defaultdict(list)
    crowds: _AnnotationsByImage = collections.defaultdict(list)
    for index, annotation in enumerate(content["annotations"]):
        with _name_record_in_errors(path, "annotation", index, annotation):
            image_id = parse_image_id(annotation["image_id"])
            if image_id not in images:
                parse_integer(image_id, "image_id")  # a subset may list fewer images
                continue
            area = annotation["area"]
            if not isinstance(area, int | float) or not math.isfinite(area):
                raise InputError(f"area must be a number, not {area!r}")
            is_crowd = parse_integer(annotation.get("iscrowd") or 0, "iscrowd")
            if is_crowd or area >= MIN_AREA:
                segmentation = parse_segmentation(annotation["segmentation"], images[image_id][1])
                (crowds if is_crowd else instances)[image_id].append((area, segmentation))

    sequences = []
    for image_id, (file, shape) in images.items():
        # Largest first, so that a small instance is drawn over the one behind it.
        ordered = sorted(instances[image_id], key=lambda item: -item[0])[:_MAX_OBJECT_COUNT]
        if ordered:
            groups = [[item[1] for item in group] for group in (ordered, crowds[image_id])]
            text = json.dumps([*shape, *groups], separators=(",", ":")).encode()
            masks = {0: _SerializedAnnotations(f"{path} ({file.name})", text)}
            sequences.append(
                Sequence(file.stem, (file.stem,), (file,), masks, decode_mask=_rasterize_mask)
            )
    return sequences


@contextlib.contextmanager
def _name_record_in_errors(path: Path, kind: str, index: int, record: Any) -> Iterator[None]:
    """Converts the block's errors to an InputError that names `record`, by id or by index."""
    try:
        yield
    except (InputError, KeyError, TypeError) as error:
        has_id = isinstance(record, dict) and "id" in record
        subject = f"{kind} {record['id']!r}" if has_id else f"the {kind} at index {index}"
        cause = f"it has no {error}" if isinstance(error, KeyError) else error
        raise InputError(f"{path}: {subject}: {cause}") from None


def parse_integer(value: Any, field: str) -> int:
    """Accepts 12, 12.0 and "12"."""
    if isinstance(value, int) or (isinstance(value, str) and value.isdecimal()):
        return int(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    raise InputError(f"{field} must be an integer, not {value!r}")


def parse_image_id(value: Any) -> int | str:
    """Accepts an integer, or the text that some exporters use instead."""
    is_text = isinstance(value, str) and not value.isdecimal()
    return value if is_text else parse_integer(value, "an image id")


def parse_segmentation(segmentation: Any, shape: list[int]) -> _Segmentation:
    """Returns `segmentation` in a form that is safe for pycocotools, for an image of `shape`."""
    if isinstance(segmentation, dict):
        size = [parse_integer(side, "size") for side in segmentation["size"]]
        if size != shape:
            raise InputError(f"its size is {size}, but its image's height and width are {shape}")
        counts = segmentation["counts"]
        if not isinstance(counts, str):
            counts = [parse_integer(count, "a run length") for count in counts]
            if sum(counts) != math.prod(shape) or min(counts) < 0:
                raise InputError(f"its run lengths do not add up to {math.prod(shape)} pixels")
        return {"size": size, "counts": counts}
    if not isinstance(segmentation, list) or not all(isinstance(x, list) for x in segmentation):
        raise InputError("segmentation must be a list of polygons, or a run-length encoding")
    for polygon in segmentation:
        for value in polygon:
            if not (isinstance(value, (int, float)) and abs(value) <= _MAX_COORDINATE):
                raise InputError(
                    f"a polygon coordinate must be a number within ±{_MAX_COORDINATE}, "
                    f"not {json.dumps(value)}"
                )
        if len(polygon) % 2:
            raise InputError(f"a polygon must be x,y pairs, but one has {len(polygon)} coordinates")
    values = [value for polygon in segmentation for value in polygon]
    if any(value % 1 for value in values) and max(values) <= 1:
        raise InputError("its polygon coordinates are fractions of the image, but must be pixels")
    # pycocotools would interpret two points as a box.
    return [polygon for polygon in segmentation if len(polygon) >= 6]


def _rasterize_mask(text: bytes, name: str) -> Mask:
    """Numbers the instances from 1. Crowds are void, since their objects are not outlined."""
    height, width, instances, crowds = json.loads(text)
    ids = np.zeros((height, width), np.uint8)
    for object_id, segmentation in [*((VOID, crowd) for crowd in crowds), *enumerate(instances, 1)]:
        if segmentation:
            with prefix_errors(name):
                ids[decode_segmentation(segmentation, height, width)] = object_id
    return make_literal_mask(ids)


def decode_segmentation(segmentation: _Segmentation, height: int, width: int) -> np.ndarray:
    """Returns bool [height, width]."""
    from pycocotools import mask as rle

    counts = segmentation["counts"] if isinstance(segmentation, dict) else None
    if isinstance(segmentation, list):
        segmentation = rle.merge(rle.frPyObjects(segmentation, height, width))
    elif isinstance(counts, list):
        segmentation = rle.frPyObjects(segmentation, height, width)
    try:
        mask = rle.decode(segmentation) > 0
    except ValueError as error:
        raise InputError(f"invalid run-length encoding: {error}") from None
    # pycocotools leaves the pixels after the last run uninitialized.
    if isinstance(counts, str) and not counts.startswith(
        rle.encode(mask.view(np.uint8))["counts"].decode()
    ):
        raise InputError(f"a run-length encoding does not add up to {height * width} pixels")
    return mask
