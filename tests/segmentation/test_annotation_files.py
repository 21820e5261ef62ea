"""Input masks from COCO files, LabelMe files and one directory per object."""

import base64
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.helpers.media import encode_image, save_frames
from tests.segmentation.helpers import (
    FRAMES,
    LEFT,
    RIGHT,
    read_labels,
    read_tracks,
    write_json,
    write_mask,
    write_object_masks,
)
from vos_jax.cli import main
from vos_jax.export.coco import encode_rle
from vos_jax.segmentation.job_inputs import Job, open_inputs
from vos_jax.segmentation.object_options import ObjectOption

WHOLE, OTHER, PART = LEFT > 0, RIGHT > 0, np.zeros(LEFT.shape, bool)
PART[8:20, 8:20] = True
WHOLE_POLYGON = [4, 4, 28, 4, 28, 30, 4, 30]


def read_objects(*paths):
    job = Job(Path("frames"), [ObjectOption("--mask", path) for path in paths])
    return open_inputs(job).objects


def assert_masks_equal(actual, expected):
    assert list(actual) == list(expected)
    np.testing.assert_array_equal(list(actual.values()), list(expected.values()))


def write_coco(*annotations, file_names=("clip\\00000.jpg", "00003.jpg"), height=48):
    content = {
        "images": [
            {"id": index, "file_name": name, "height": height, "width": 64}
            for index, name in enumerate(file_names)
        ],
        "categories": [{"id": 5, "name": "dog"}],
        "annotations": [
            {"image_id": 0, "category_id": 5, "segmentation": [WHOLE_POLYGON]} | annotation
            for annotation in annotations
        ],
    }
    write_json("a.json", content)


def write_labelme(path, *shapes, image_path=None):
    image_path = image_path or f"{Path(path).stem}.png"
    image = {"imagePath": image_path, "imageHeight": 48, "imageWidth": 64}
    defaults = {"label": "dog", "shape_type": "rectangle", "points": [[27, 29], [4, 4]]}
    write_json(path, image | {"shapes": [defaults | shape for shape in shapes]})


def test_overlap_reaches_object_masks_and_export(run_segment):
    write_object_masks("given", {"3/00000": WHOLE, "9/00000": PART})
    assert run_segment("--per-object", "--no-overlay", mask="given") == 0
    np.testing.assert_array_equal(read_labels()[0], np.where(PART, 9, 3 * WHOLE))
    masks = {key: read_labels(f"out/object_masks/{key}") == 255 for key in (3, 9)}
    assert len(masks[3]) == len(masks[9]) == 6
    assert_masks_equal({key: value[0] for key, value in masks.items()}, {3: WHOLE, 9: PART})
    assert [int(row["area"]) for row in read_tracks()[:2]] == [WHOLE.sum(), PART.sum()]

    assert run_segment("--no-overlay", mask="given", output="plain") == 0
    assert not Path("plain/object_masks").exists()
    assert main(["export", "plain", "--format", "coco", "--output", "a.json"]) == 0
    objects = read_objects("a.json")
    for index in range(6):
        expected = {key: value[index] for key, value in masks.items() if value[index].any()}
        assert_masks_equal(objects.read_input(index) or {}, expected)

    assert main(["export", "plain", "--format", "yolo", "--output", "yolo"]) == 0
    shutil.copy("frames/00003.png", "frames/00001.png")
    assert main(["export", "plain", "--format", "yolo", "--output", "stale"]) == 1


def test_object_directories_without_ids_are_numbered_by_first_frame(run_segment):
    write_object_masks("given", {"000/00002": OTHER, "001/00000": WHOLE, "cat/00000": PART})
    objects = read_objects("given")
    assert objects.names == {1: "001", 2: "cat", 3: "000"}
    assert objects.start_indices == {1: 0, 2: 0, 3: 2}


def test_coco_annotations_of_one_image_are_separate_objects(run_segment):
    crowd = {"iscrowd": 1, "segmentation": encode_rle(OTHER)}
    write_coco({}, crowd, {"segmentation": encode_rle(PART)}, file_names=["photo.jpg"])
    objects = read_objects("a.json")
    assert_masks_equal(objects.read_input(0), {1: WHOLE, 2: PART})
    assert objects.names == {1: "dog", 2: "dog"}


def test_coco_track_ids_identify_objects_across_frames(run_segment):
    from_cvat = {"iscrowd": 1, "attributes": {"track_id": 8}, "segmentation": encode_rle(OTHER)}
    write_coco({"track_id": 8}, {"track_id": 2, "image_id": 1}, from_cvat | {"image_id": 1})
    objects = read_objects("a.json")
    assert objects.frame_indices == {8: [0, 3], 2: [3]}
    assert_masks_equal(objects.read_input(3), {2: WHOLE, 8: OTHER})


def test_coco_float_categories_keep_names_and_untracked_objects_stay_apart(run_segment):
    untracked = {"category_id": 5.0, "track_id": -1}
    write_coco(untracked, untracked | {"segmentation": encode_rle(OTHER)})
    objects = read_objects("a.json")
    assert_masks_equal(objects.read_input(0), {1: WHOLE, 2: OTHER})
    assert objects.names == {1: "dog", 2: "dog"}


def test_labelme_files_beside_frames_are_read(run_segment):
    patch = base64.b64encode(encode_image(np.ones((12, 12), np.uint8))).decode()
    mask_shape = {"shape_type": "mask", "points": [[8, 8], [19, 19]], "mask": patch}
    polygon = {"shape_type": "polygon", "points": [[36, 20], [59, 20], [59, 43], [36, 43]]}
    cat = {"label": "cat", "group_id": 0}
    write_labelme("frames/00001.json", {}, mask_shape | cat, polygon | cat)
    write_labelme("frames/00004.json", {"shape_type": "circle", "points": [[30, 20], [30, 30]]})
    objects = read_objects("frames")
    assert objects.names == {1: "dog", 2: "cat"} and objects.frame_indices == {1: [1, 4], 2: [1]}
    assert_masks_equal(objects.read_input(1), {1: WHOLE, 2: PART | OTHER})
    assert objects.read_input(4)[1].sum() == pytest.approx(np.pi * 10.5**2, rel=0.02)


def test_labelme_files_beside_extracted_frames_are_read(run_segment):
    save_frames(Path("keyframes"), FRAMES[:2])
    write_labelme("keyframes/00000.json")  # saved without a shape
    write_labelme("keyframes/00001.json", {})
    assert_masks_equal(read_objects("keyframes").read_input(1), {1: WHOLE})
    shutil.copytree("keyframes", "frames", dirs_exist_ok=True)
    assert read_objects("frames").frame_indices == {1: [1]}


def test_id_maps_are_read_if_no_labelme_file_annotates_them(run_segment):
    write_mask("given/00000.png", LEFT)
    write_labelme("given/00000.json", {}, image_path="../frames/00000.png")
    Path("given/notes.json").write_text("?")
    np.testing.assert_array_equal(read_objects("given").read_input(0), LEFT)


@pytest.mark.parametrize("label", ["_background_", "__ignore__"])
def test_labelme_background_shape_erases_earlier_shapes(run_segment, label):
    hole = {"label": label, "points": [[8, 8], [19, 19]]}
    write_labelme("00000.json", {}, hole, hole | {"label": "cat"})
    assert_masks_equal(read_objects("00000.json").read_input(0), {1: WHOLE & ~PART, 2: PART})


def test_labelme_background_shape_without_area_is_skipped(run_segment):
    write_labelme("00000.json", {}, {"label": "__ignore__", "shape_type": "line"})
    assert_masks_equal(read_objects("00000.json").read_input(0), {1: WHOLE})


def test_labelme_file_beside_frames_may_have_an_outdated_image_path(run_segment):
    write_labelme("frames/00001.json", {}, image_path="..\\images\\00001.jpg")
    assert_masks_equal(read_objects("frames").read_input(1), {1: WHOLE})


def test_labelme_file_that_names_two_frames_is_rejected(assert_cli_error):
    write_labelme("renumbered/00002.json", {}, image_path="00003.png")
    for path in ("renumbered", "renumbered/00002.json"):
        assert_cli_error("is named after frame 00002, but annotates the image 00003", mask=path)


def test_invalid_or_ambiguous_annotations_are_rejected(assert_cli_error):
    for arguments, options, message in [
        ([{}, {}, {"image_id": 1}], {}, "several objects labeled 'dog'"),
        ([{}], {"height": 40}, "annotations[0]: its image is 64x40, but the frames are 64x48"),
        ([{}, {"segmentation": []}], {}, "annotations[1]: it has no segmentation"),
        ([{"image_id": 4}], {}, "no image has the id 4"),
        ([{}], {"file_names": ["frame_3.jpg"]}, "--mask-frame 00003 or --mask-frame 00000"),
        ([{}, {"image_id": 1}], {"file_names": ["00000.jpg", "b.jpg"]}, "the image b of a.json"),
        ([{}, {"image_id": 1}], {"file_names": ["a/00000.jpg", "b/00000.jpg"]}, "2 images named"),
        ([{"segmentation": {"size": [48, 64]}}], {}, "an entry has no 'counts'"),
        ([{}, {"segmentation": encode_rle(PART & OTHER)}], {}, "object 2 has no pixel on any"),
        ([], {}, "a.json has no annotated object"),
    ]:
        write_coco(*arguments, **options)
        assert_cli_error(message, mask="a.json")
    write_coco({}, {"image_id": 1})
    assert_cli_error("a.json has 2 annotated images", "--mask-frame", "3", mask="a.json")
    write_json("a.json", {"images": [{"id": 1}, {"id": 1}], "annotations": []})
    assert_cli_error("have the same id", mask="a.json")
    write_json("a.json", {"objects": []})
    assert_cli_error("--prompts takes one file", *["--prompts", "a.json"] * 2)
    assert_cli_error(
        "--mask-frame applies only", "--prompts", "a.json", "--mask-frame", "3", mask=None
    )
    assert_cli_error("pass a file of boxes and points as --prompts", mask="a.json")
    write_labelme("a.json", {"shape_type": "point", "points": [[1, 1]]})
    assert_cli_error("shapes[0]: a point has no area", mask="a.json")
    write_labelme("00002.json", {})
    write_labelme("photo.json", {})
    assert_cli_error("--mask-frame 00003 or", mask=str(Path("photo.json").rename("00003.json")))
    write_object_masks("given", {"1/00000": WHOLE, "1/00001": ~WHOLE & WHOLE})
    assert_cli_error("00001.png is empty, but object 1 is tracked", mask="given")
    write_json("p.json", {"objects": [{"id": 1, "prompts": [{"frame": 0, "points": [1, 1]}]}]})
    assert_cli_error("either add an object or correct", "--prompts", "p.json", mask="00002.json")
    write_object_masks("given", {"1/00001": WHOLE[:40]})
    assert_cli_error("00001.png: it is 64x40, but the frames are 64x48", mask="given")


def test_too_many_objects_are_rejected_before_weights_load(assert_cli_error):
    write_coco(*[{}] * 256)
    assert_cli_error("256 objects are too many", mask="a.json")
    Path("ids.png").write_bytes(encode_image(np.arange(48 * 64, dtype=np.uint16).reshape(48, 64)))
    assert_cli_error("3071 objects are too many", "--mask-format", "ids", mask="ids.png")
