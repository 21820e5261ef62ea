"""Writes the formats that are data set directories: MOTS, YOLO and DAVIS."""

import itertools
import json
from pathlib import Path

import numpy as np
from PIL import Image

from data_pipelines.errors import InputError
from data_pipelines.images import encode_png
from data_pipelines.masks import VOID, encode_mask
from vos_jax.export.coco import encode_rle
from vos_jax.export.polygons import trace_boundary_pixels
from vos_jax.export.results import SegmentResults

_MOTS_CLASS_STRIDE = 1000  # a MOTS id is class * 1000 + instance
_MOTS_IGNORED_CLASS = 10
_MAX_MOTS_CLASS = 64  # the limit of a 16-bit PNG


def write_mots(results: SegmentResults, directory: Path) -> None:
    """Writes both forms of MOTS, 16-bit PNGs and text. Neither allows overlaps."""
    class_names = results.list_classes()  # line n of labels.txt is class n
    if len(class_names) >= _MOTS_IGNORED_CLASS:
        class_names.insert(_MOTS_IGNORED_CLASS - 1, "")
    if len(class_names) > _MAX_MOTS_CLASS:
        raise InputError(
            f"MOTS holds {_MAX_MOTS_CLASS - 1} classes, but the objects have "
            f"{len(class_names) - 1} names: select fewer with --object"
        )
    instance_ids = _fit_ids(results, _MOTS_CLASS_STRIDE - 1)
    mots_ids = {
        object_id: (class_names.index(name) + 1) * _MOTS_CLASS_STRIDE + instance_ids[object_id]
        for object_id, name in results.class_names.items()
    }
    image_directory = _create_directory(directory, "instances", results.sequence_name)
    labels_text = "".join(f"{name or 'ignored'}\n" for name in class_names)
    (directory / "instances/labels.txt").write_text(labels_text, "utf-8")
    text_path = _create_directory(directory, "instances_txt") / f"{results.sequence_name}.txt"
    with text_path.open("w") as file:
        for frame, masks in results.iterate_masks():
            ids = _map_ids(masks.labels, mots_ids)
            png = encode_png(Image.fromarray(ids))
            (image_directory / f"{frame.source_index:06d}.png").write_bytes(png)
            for mots_id in map(mots_ids.__getitem__, masks.list_visible_ids()):
                if (mask := ids == mots_id).any():
                    fields = frame.source_index, mots_id, mots_id // _MOTS_CLASS_STRIDE, *mask.shape
                    print(*fields, encode_rle(mask)["counts"], file=file)


def write_yolo(results: SegmentResults, directory: Path) -> None:
    """Writes an Ultralytics segmentation data set. Each distinct object name is a class."""
    class_names, (height, width) = results.list_classes(), results.shape
    image_directory = _create_directory(directory, "images/train")
    label_directory = _create_directory(directory, "labels/train")
    for frame, masks, image in results.iterate_images():
        _write_jpeg(image_directory / f"{frame.name}.jpg", image)
        with (label_directory / f"{frame.name}.txt").open("w") as file:
            for object_id, mask in masks.iterate_masks():
                class_index = class_names.index(results.class_names[object_id])
                for polygon in trace_boundary_pixels(mask):
                    coordinates = (polygon / (width, height)).ravel().tolist()
                    print(class_index, " ".join(f"{x:.6f}" for x in coordinates), file=file)
    # A JSON string is a quoted YAML string. Ultralytics requires `val`.
    names = json.dumps(class_names, ensure_ascii=False)
    text = f"train: images/train\nval: images/train\nnames: {names}\n"
    (directory / "data.yaml").write_text(text, "utf-8")


def write_davis(results: SegmentResults, directory: Path) -> None:
    """Writes a DAVIS 2017 data set of one sequence, which both `train` and `val` list."""
    sequence_name, davis_ids = results.sequence_name, _fit_ids(results, VOID - 1)
    image_directory = _create_directory(directory, "JPEGImages/480p", sequence_name)
    mask_directory = _create_directory(directory, "Annotations/480p", sequence_name)
    file_names = [f"{frame.name}.jpg" for frame in results.frames]
    keeps_names = file_names == sorted(file_names)  # the official tool sorts them as text
    # A DAVIS sequence starts with its objects' first mask.
    items = itertools.dropwhile(lambda item: not item[1].labels.any(), results.iterate_images())
    for frame, masks, image in items:
        name = frame.name if keeps_names else f"{frame.source_index:06d}"
        _write_jpeg(image_directory / f"{name}.jpg", image)
        png = encode_mask(_map_ids(masks.labels, davis_ids), results.palette)
        (mask_directory / f"{name}.png").write_bytes(png)
    for split in ("train", "val"):
        split_path = _create_directory(directory, "ImageSets/2017") / f"{split}.txt"
        split_path.write_text(f"{sequence_name}\n", "utf-8")
    names = {davis_ids[object_id]: name for object_id, name in results.class_names.items()}
    (directory / "davis_semantics.json").write_text(json.dumps({sequence_name: names}))


def _fit_ids(results: SegmentResults, max_id: int) -> dict[int, int]:
    """Maps the object ids to themselves or, if one exceeds `max_id`, to 1, 2, 3..."""
    object_ids = list(results.class_names)
    if len(object_ids) > max_id:
        raise InputError(f"this format holds {max_id} objects: select fewer with --object")
    is_too_large = max(object_ids, default=0) > max_id
    return {key: number if is_too_large else key for number, key in enumerate(object_ids, 1)}


def _map_ids(labels: np.ndarray, new_ids: dict[int, int]) -> np.ndarray:
    """Returns `labels` [H, W] as uint16, with each id replaced by `new_ids[id]`."""
    table = np.zeros(max(new_ids, default=0) + 1, np.uint16)
    table[list(new_ids)] = list(new_ids.values())
    return table[labels]


def _create_directory(*parts: str | Path) -> Path:
    Path(*parts).mkdir(parents=True, exist_ok=True)
    return Path(*parts)


def _write_jpeg(path: Path, image: np.ndarray) -> None:
    Image.fromarray(image).save(path, "JPEG", quality=95, subsampling=0)
