import json

import numpy as np
import pytest

from data_pipelines.datasets import open_dataset
from data_pipelines.errors import InputError

pytestmark = pytest.mark.filterwarnings("ignore:__array__ implementation")  # in pycocotools

POLYGON = [0, 0, 30, 0, 30, 48, 0, 48]


def read_coco_ids(root, image=(), annotation=()):
    """Writes a data set of one annotation with these fields overridden, and returns its ids."""
    image = {"id": 12, "file_name": "a.jpg", "height": 48, "width": 64} | dict(image)
    defaults = {"id": 77, "image_id": 12, "area": 1440, "iscrowd": 0, "segmentation": [POLYGON]}
    content = {"images": [image], "annotations": [defaults | dict(annotation)]}
    (root / "val2017").mkdir()
    (root / "annotations").mkdir()
    (root / "annotations/instances_val2017.json").write_text(json.dumps(content))
    (sequence,) = open_dataset("coco", root, "val")
    return sequence.mask(0).ids


@pytest.mark.parametrize(
    ("image", "annotation"),
    [
        ({"height": 48.0, "width": 64.0, "id": 12.0}, {}),
        ({}, {"image_id": 12.0, "iscrowd": 0.0}),
        ({}, {"image_id": "12", "iscrowd": "0"}),
        ({"id": "frame-a"}, {"image_id": "frame-a"}),
        ({}, {"segmentation": {"size": [48.0, 64.0], "counts": [0.0, 1440.0, 1632.0]}}),
    ],
)
def test_integral_values_are_accepted(tmp_path, image, annotation):
    expected = np.tile(np.arange(64) < 30, (48, 1))
    np.testing.assert_array_equal(read_coco_ids(tmp_path, image, annotation), expected)


@pytest.mark.parametrize(
    ("annotation", "cause"),
    [
        *(
            ({"segmentation": [[*POLYGON[:-1], value]]}, "polygon coordinate")
            for value in (None, float("nan"), float("inf"), 1e12, "n/a")
        ),
        ({"segmentation": [POLYGON[:-1]]}, "7 coordinates"),
        ({"segmentation": [[0.1, 0.1, 1, 0.1, 0.5, 0.9]]}, "must be pixels"),
        ({"segmentation": None}, "list of polygons"),
        ({"segmentation": POLYGON}, "list of polygons"),
        ({"segmentation": {"size": [48, 64]}}, "no 'counts'"),
        ({"segmentation": {"size": [64, 48], "counts": [3072]}}, "size"),
        ({"segmentation": {"size": [48, 64], "counts": [0, "n/a"]}}, "run length"),
        ({"segmentation": {"size": [48, 64], "counts": [0, 10]}}, "add up to 3072"),
        ({"image_id": "n/a"}, "image_id"),
        ({"iscrowd": "n/a"}, "iscrowd"),
        ({"area": "n/a"}, "area"),
        ({"area": float("nan")}, "area"),
    ],
)
def test_error_names_the_annotation(tmp_path, annotation, cause):
    with pytest.raises(InputError, match=rf"instances_val2017\.json: annotation 77: .*{cause}"):
        read_coco_ids(tmp_path, annotation=annotation)


@pytest.mark.parametrize("height", ["n/a", None, 47.5, 0, 10**9])
def test_error_names_the_image(tmp_path, height):
    with pytest.raises(InputError, match="image 12: height"):
        read_coco_ids(tmp_path, image={"height": height})


@pytest.mark.parametrize("counts", ["", "0P]1", "0`?`?"])
def test_compressed_run_lengths_must_cover_the_image(tmp_path, counts):
    with pytest.raises(InputError, match="add up to 3072"):
        read_coco_ids(tmp_path, annotation={"segmentation": {"size": [48, 64], "counts": counts}})
