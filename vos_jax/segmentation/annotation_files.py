"""Reads masks that are stored per object: COCO JSON, LabelMe, and one directory per object."""

import base64
import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import Image, ImageDraw

from data_pipelines.datasets import coco
from data_pipelines.datasets.layout import read_json
from data_pipelines.errors import InputError, format_size, prefix_errors
from data_pipelines.images import open_image
from data_pipelines.masks import read_mask
from data_pipelines.prompts_file import validate_object_name

_MAX_COORDINATE = 2**20  # Pillow draws with 32-bit integers

type _ReadMask = Callable[[], np.ndarray]  # returns bool [H, W]


class Annotation(NamedTuple):
    """One object on one image."""

    label: str | None  # a category, a LabelMe label, or a directory's name
    track_id: int | None  # with `label`, identifies the object across images
    read_mask: _ReadMask


class AnnotatedImage(NamedTuple):
    """The objects that the file `path` has on the image called `name`, without an extension."""

    path: Path
    name: str
    annotations: Sequence[Annotation]


def read_annotation_file(path: Path, shape: tuple[int, ...]) -> list[AnnotatedImage]:
    """Returns the annotated images of a COCO or LabelMe file, whose size must be `shape` [H, W]."""
    content = read_json(path)
    with prefix_errors(str(path)):
        try:
            if isinstance(content, dict) and "shapes" in content:
                return list(_parse_labelme(path, content, shape))
            if isinstance(content, dict) and "annotations" in content:
                return list(_parse_coco(path, content, shape))
        except InputError:
            raise
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            cause = f"an entry has no {error}" if isinstance(error, KeyError) else error
            raise InputError(f"it is malformed: {cause}") from None
        raise InputError(
            'it is neither COCO, with "annotations", nor LabelMe, with "shapes"; '
            "pass a file of boxes and points as --prompts"
        )


def describe_object_mask(path: Path, read_options: Mapping[str, Any]) -> AnnotatedImage:
    """Describes the binary mask `<object>/<frame>.png`. `read_options` are for `read_mask`."""

    def read_binary_mask() -> np.ndarray:
        mask = read_mask(path, **read_options)
        foreground = mask.ids > 0
        if not foreground.any():
            return mask.void  # 0/255 in the DAVIS palette
        if mask.ids[foreground].min() != mask.ids.max():
            raise InputError(
                "it has several objects, but its directory is one object; "
                "pass --mask-format binary to merge them"
            )
        return foreground

    label = validate_object_name(path.parent.name)
    return AnnotatedImage(path, path.stem, [Annotation(label, None, read_binary_mask)])


def _parse_coco(path: Path, content: Any, shape: tuple[int, ...]) -> Iterator[AnnotatedImage]:
    images = {coco.parse_image_id(image["id"]): image for image in content["images"]}
    if len(images) < len(content["images"]):
        raise InputError('two entries of "images" have the same id')
    labels = {_normalize_id(entry["id"]): entry["name"] for entry in content.get("categories", ())}
    annotations = collections.defaultdict(list)
    for index, entry in enumerate(content["annotations"]):
        with prefix_errors(f"annotations[{index}]"):
            if coco.parse_integer(entry.get("iscrowd") or 0, "iscrowd") and not (
                isinstance(entry.get("attributes"), dict)  # CVAT marks every RLE as a crowd
            ):
                continue
            if (image_id := coco.parse_image_id(entry["image_id"])) not in images:
                raise InputError(f"no image has the id {image_id!r}")
            _check_size(images[image_id]["height"], images[image_id]["width"], shape)
            segmentation = coco.parse_segmentation(entry.get("segmentation") or [], list(shape))
            if not segmentation:
                raise InputError("it has no segmentation; pass boxes as --prompts or --box")
            track_id = entry.get("track_id", (entry.get("attributes") or {}).get("track_id"))
            label = labels.get(_normalize_id(entry.get("category_id")))
            annotation = Annotation(
                None if label is None else validate_object_name(label),
                _parse_track_id(track_id, "track_id"),
                functools.partial(coco.decode_segmentation, segmentation, *shape),
            )
        annotations[image_id].append(annotation)
    for image_id, image_annotations in annotations.items():
        yield AnnotatedImage(path, _get_stem(images[image_id]["file_name"]), image_annotations)


def _parse_labelme(path: Path, content: Any, shape: tuple[int, ...]) -> Iterator[AnnotatedImage]:
    _check_size(content["imageHeight"], content["imageWidth"], shape)
    annotations: list[Annotation] = []
    later_holes: list[_ReadMask] = []
    for index, entry in reversed(list(enumerate(content["shapes"]))):
        with prefix_errors(f"shapes[{index}]"):
            if entry["label"] in ("__ignore__", "_background_"):  # LabelMe's names for no object
                if entry.get("shape_type") not in ("point", "points", "line", "linestrip"):
                    later_holes = [*later_holes, _parse_labelme_shape(entry, shape)]
                continue
            annotation = Annotation(
                validate_object_name(entry["label"]),
                _parse_track_id(entry.get("group_id"), "group_id"),
                functools.partial(_subtract_holes, _parse_labelme_shape(entry, shape), later_holes),
            )
        annotations.append(annotation)
    if annotations:
        name = _get_stem(content.get("imagePath") or path.name)
        yield AnnotatedImage(path, name, annotations[::-1])


def _subtract_holes(rasterize_shape: _ReadMask, holes: Sequence[_ReadMask]) -> np.ndarray:
    mask = rasterize_shape()
    for rasterize_hole in holes:
        mask &= ~rasterize_hole()
    return mask


def _parse_labelme_shape(entry: Any, shape: tuple[int, ...]) -> _ReadMask:
    """Returns a function that rasterizes the shape as LabelMe does, outline included."""
    kind, points = entry.get("shape_type") or "polygon", np.array(entry["points"], float)
    is_polygon = kind in ("polygon", "oriented_rectangle")
    if not is_polygon and kind not in ("rectangle", "circle", "mask"):
        raise InputError(f"a {kind} has no area; draw a polygon, or pass points as --prompts")
    has_point_count = len(points) > 2 if is_polygon else len(points) == 2 or kind == "rectangle"
    if points.shape[1:] != (2,) or not has_point_count or not abs(points).max() < _MAX_COORDINATE:
        raise InputError(f"the points {entry['points']} do not make a {kind}")
    patch = base64.b64decode(entry["mask"]) if kind == "mask" else b""

    def rasterize_shape() -> np.ndarray:
        image = Image.new("L", (shape[1], shape[0]))
        draw = ImageDraw.Draw(image)
        if is_polygon:
            draw.polygon(points.ravel().tolist(), fill=1, outline=1)
        elif kind == "rectangle":
            draw.rectangle([*points.min(0), *points.max(0)], fill=1, outline=1)
        elif kind == "circle":
            draw.circle(points[0].tolist(), math.dist(*points), fill=1, outline=1)
        else:
            corner = round(points[0, 0]), round(points[0, 1])
            image.paste(open_image(patch, "a shape's mask").convert("L"), corner)
        return np.asarray(image) > 0

    return rasterize_shape


def _normalize_id(value: Any) -> str:
    """Returns "12" for 12, 12.0 and "12"."""
    return str(value).removesuffix(".0")


def _parse_track_id(value: Any, field: str) -> int | None:
    """Returns None for null, and for the -1 that marks an untracked detection."""
    return None if value in (None, -1, "-1") else coco.parse_integer(value, field)


def _check_size(height: Any, width: Any, shape: tuple[int, ...]) -> None:
    size = coco.parse_integer(height, "height"), coco.parse_integer(width, "width")
    if size != shape:
        raise InputError(
            f"its image is {format_size(size)}, but the frames are {format_size(shape)}"
        )


def _get_stem(file_name: str) -> str:
    return Path(file_name.replace("\\", "/")).stem
