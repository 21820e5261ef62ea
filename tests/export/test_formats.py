"""Each format reads back as the masks that were exported."""

import json
from pathlib import Path
from xml.etree import ElementTree

import av
import cv2
import numpy as np
import pytest
import yaml
from PIL import Image
from pycocotools import mask as rle
from pycocotools.coco import COCO

from data_pipelines.datasets import open_dataset
from data_pipelines.masks import VOID
from data_pipelines.sampling.batches import Mixture
from data_pipelines.sampling.clips import ClipConfig
from data_pipelines.sampling.dataset_config import TrainingDatasetConfig
from data_pipelines.sampling.file_check import check_files
from tests.export.helpers import FRAMES, MASKS, NAMES, RING, flatten_masks, write_results
from tests.helpers.media import save_frames, save_video
from tests.segmentation.helpers import list_names, read_labels
from vos_jax.export.polygons import trace_boundary_pixels, trace_pixel_edges

LABELS = np.array([flatten_masks(masks) for masks in MASKS])


def assert_masks_equal(actual, expected=MASKS):
    assert [list(masks) for masks in actual] == [list(masks) for masks in expected]
    for actual_masks, expected_masks in zip(actual, expected, strict=True):
        np.testing.assert_array_equal(list(actual_masks.values()), list(expected_masks.values()))


def sample_pixel_centers(vertices):
    return rle.decode(rle.frPyObjects([np.ravel(vertices).tolist()], *RING.shape))[..., 0] > 0


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()


def fill_polygon(vertices):
    return cv2.fillPoly(np.zeros(RING.shape, np.uint8), [vertices.astype(np.int32)], 1) > 0


def test_coco_keeps_overlaps_names_and_track_ids(run_export):
    assert run_export("coco", "a.json") == 0
    coco = COCO("a.json")
    assert [image["file_name"] for image in coco.imgs.values()] == list_names("frames")
    assert_masks_equal(
        [{x["track_id"]: coco.annToMask(x) for x in coco.imgToAnns[key]} for key in coco.imgs]
    )
    assert {x["track_id"]: coco.cats[x["category_id"]]["name"] for x in coco.anns.values()} == NAMES
    assert (coco.anns[1]["bbox"], coco.anns[1]["area"]) == ([0, 4, 40, 44], RING.sum())


def test_cvat_tracks_keep_pixels_and_end_when_objects_vanish(run_export):
    assert run_export("cvat", "a.xml") == 0
    root, masks, outside_frames = ElementTree.parse("a.xml"), [{} for _ in MASKS], {}
    for track in root.iter("track"):
        object_id = int(track.get("id"))
        assert track.get("label") == NAMES[object_id]
        for shape in track:
            vertices = [pair.split(",") for pair in shape.get("points").split(";")]
            if shape.get("outside") == "1":
                outside_frames[object_id] = int(shape.get("frame"))
            else:
                masks[int(shape.get("frame"))][object_id] = sample_pixel_centers(np.int32(vertices))
    assert_masks_equal(masks)
    assert outside_frames == {1: 2, 3: 1, 7: 2}
    assert [name.text for name in root.iterfind(".//label/name")] == list(NAMES.values())


def test_mots_text_and_images_agree(run_export):
    assert run_export("mots", "mots") == 0
    expected = np.choose(LABELS, [0, 1001, 0, 2003, 0, 0, 0, 3007])
    np.testing.assert_array_equal(read_labels("mots/instances/frames"), expected)
    ids = np.zeros_like(expected)
    for line in Path("mots/instances_txt/frames.txt").read_text().splitlines():
        index, mots_id, class_id, height, width = map(int, line.split()[:5])
        ids[index] += mots_id * rle.decode(
            {"size": [height, width], "counts": line.split()[5]}
        ).astype(int)
        assert class_id == mots_id // 1000
    np.testing.assert_array_equal(ids, expected)
    assert Path("mots/instances/labels.txt").read_text("utf-8").splitlines() == [*NAMES.values()]


def test_reserved_ids_and_classes_are_avoided(run_export):
    object_ids = [*range(1, 10), 255, 1000]
    masks = {key: np.roll(np.eye(48, 64, dtype=bool), i, 1) for i, key in enumerate(object_ids)}
    write_results(names={key: f"name {key}" for key in masks}, masks=[masks] * 4)
    assert run_export("mots", "mots") == run_export("davis", "davis") == 0
    assert read_labels("mots/instances/frames")[0, 0, 8:11].tolist() == [9009, 11010, 12011]
    assert read_labels("davis/Annotations/480p/frames")[0, 0, :11].tolist() == [*range(1, 12)]


def test_yolo_has_one_polygon_for_each_object(run_export):
    assert run_export("yolo", "yolo") == 0
    names = yaml.safe_load(Path("yolo/data.yaml").read_bytes())["names"]
    object_ids = {name: object_id for object_id, name in NAMES.items()}
    masks = []
    for path in sorted(Path("yolo/labels/train").iterdir()):
        assert Image.open(f"yolo/images/train/{path.stem}.jpg").size == (64, 48)
        rows = [np.float64(line.split()) for line in path.read_text().splitlines()]
        polygons = {object_ids[names[int(x[0])]]: x[1:].reshape(-1, 2) * (64, 48) for x in rows}
        masks.append({key: fill_polygon(polygon) for key, polygon in polygons.items()})
    assert [(masks[index][1] != MASKS[index][1]).sum() for index in (0, 1)] == [2, 2]  # the cut
    assert_masks_equal(masks[2:], MASKS[2:])


@pytest.mark.parametrize("density", [0.002, 0.3, 0.6, 0.98])
def test_polygons_keep_holes_and_parts(density):
    mask = np.random.default_rng(0).random(RING.shape) < density
    np.testing.assert_array_equal(sample_pixel_centers(trace_pixel_edges(mask)), mask)
    polygons = trace_boundary_pixels(mask)
    assert min(map(len, polygons)) >= 3
    for convert_vertices in (np.trunc, np.rint):
        filled = [fill_polygon(convert_vertices(polygon)) for polygon in polygons]
        assert compute_iou(np.any(filled, axis=0), mask) >= 0.98


@pytest.mark.parametrize("split", ["train", "val"])
def test_davis_opens_as_a_data_set(run_export, split):
    assert run_export("davis", "davis") == 0
    (sequence,) = open_dataset("davis17", "davis", split)
    np.testing.assert_array_equal([sequence.mask(index).ids for index in range(4)], LABELS)
    assert abs(sequence.frame(3) - FRAMES[3].astype(int)).mean() < 4
    names = json.loads(Path("davis/davis_semantics.json").read_text())["frames"]
    assert names == {str(key): name for key, name in NAMES.items()}


@pytest.mark.parametrize("unroll", [False, True])
def test_davis_supplies_training_clips(run_export, unroll):
    assert run_export("davis", "davis") == 0
    mixture = Mixture.open({"exported": TrainingDatasetConfig("davis17", "davis", "train")})
    check_files(mixture.datasets)
    stream = mixture.create_clip_stream(ClipConfig(frames=3, size=32, unroll=unroll), seed=0)
    for clip, _ in (stream[index] for index in range(8)):
        assert clip.frames.shape == (3, 32, 32, 3) and clip.labels[0].any()
        assert set(np.unique(clip.labels)) - {0, VOID} == set(range(1, clip.objects + 1))


def test_davis_sequence_starts_with_an_object(run_export):
    write_results(masks=[{}, *MASKS[1:]])
    assert run_export("davis", "davis") == 0
    assert open_dataset("davis17", "davis", "val")[0].frame_names == ("00001", "00002", "00003")


def test_matte_frames_have_a_background_of_zeros(run_export):
    assert run_export("matte", "matte", "--object", "1") == 0
    for matte, frame, masks in zip(read_labels("matte"), FRAMES, MASKS, strict=True):
        mask = masks.get(1, ~np.ones_like(RING))
        assert not matte[~mask].any() and (matte[mask, 3] == 255).all()
        np.testing.assert_array_equal(matte[mask, :3], frame[mask])


def test_matte_video_may_have_an_odd_size(run_export):
    save_frames(Path("odd"), FRAMES[:1, 1:, 1:])
    write_results("odd", masks=[{1: RING[1:, 1:]}])
    assert run_export("matte", "matte.mov") == 0
    with av.open("matte.mov") as container:
        alpha = next(container.decode(video=0)).to_ndarray(format="rgba")[..., 3]
    np.testing.assert_array_equal(alpha, 255 * RING[1:, 1:])


def test_matte_video_keeps_alpha_and_timing_of_selected_frames(run_export):
    save_video(Path("v.mp4"), FRAMES)
    write_results("v.mp4", frames="1::2")
    assert run_export("matte", "matte.mov") == run_export("coco", "a.json") == 0
    with av.open("matte.mov") as container, av.open("v.mp4") as source:
        frames, source_frames = (list(x.decode(video=0)) for x in (container, source))
    assert [frame.time for frame in frames] == pytest.approx([0, source_frames[2].time])
    mattes = np.array([frame.to_ndarray(format="rgba") for frame in frames], int)
    is_object = LABELS[1::2] > 0
    np.testing.assert_array_equal(mattes[..., 3], 255 * is_object)
    expected = np.array([frame.to_ndarray(format="rgb24") for frame in source_frames[1::2]])
    assert abs(mattes[..., :3] - expected)[is_object].mean() < 3
    assert [image["frame"] for image in COCO("a.json").imgs.values()] == [1, 3]
