"""Writes one COCO instances file, with compressed run-length encodings."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, TextIO

import numpy as np
from pycocotools import mask as rle

from data_pipelines.storage.versioning import Record
from vos_jax.export.results import SegmentResults


def write_coco(results: SegmentResults, path: Path) -> None:
    """Writes the JSON file `path`. Each distinct object name is a category."""
    height, width = results.shape
    classes = results.list_classes()
    images = (
        {"id": index + 1, "file_name": file_name, "width": width, "height": height, "frame": index}
        for index, _, file_name in results.frames
    )
    categories = (
        {"id": number, "name": name, "supercategory": ""} for number, name in enumerate(classes, 1)
    )
    annotations = ({"id": number} | x for number, x in enumerate(_iterate_annotations(results), 1))
    with path.open("w", encoding="ascii", newline="") as file:
        file.write('{"info": {"description": "vos-jax export"}, "licenses": []')
        _write_list(file, "categories", categories)
        _write_list(file, "images", images)
        _write_list(file, "annotations", annotations)
        file.write("}\n")


def encode_rle(mask: np.ndarray) -> Any:
    """Returns COCO's compressed run-length encoding of bool `mask` [H, W], as JSON values."""
    encoding = rle.encode(np.asfortranarray(mask, np.uint8))
    return {"size": list(mask.shape), "counts": encoding["counts"].decode()}


def _iterate_annotations(results: SegmentResults) -> Iterator[Record]:
    classes = results.list_classes()
    for frame, masks in results.iterate_masks():
        for object_id, mask in masks.iterate_masks():
            segmentation = encode_rle(mask)
            yield {
                "image_id": frame.source_index + 1,
                "category_id": classes.index(results.class_names[object_id]) + 1,
                "track_id": object_id,
                "attributes": {"track_id": object_id},  # where CVAT and Datumaro look for it
                "iscrowd": 0,
                "area": int(rle.area(segmentation)),
                "bbox": rle.toBbox(segmentation).astype(int).tolist(),
                "segmentation": segmentation,
            }


def _write_list(file: TextIO, key: str, records: Iterable[Record]) -> None:
    file.write(f',\n"{key}": [')
    for index, record in enumerate(records):
        file.write(f"{',' if index else ''}\n{json.dumps(record)}")
    file.write("]")
