"""Ground truth and results that store the same objects in different formats."""

import cv2
import numpy as np
import pytest
from PIL import Image

from data_pipelines.masks.palette import DEFAULT_PALETTE
from tests.evaluation.commands import read_json
from tests.helpers.fake_datasets import make_box_labels, write_masks, write_videos
from vos_jax.cli import main

COLORS = np.uint8([(0, 0, 0), (255, 0, 0), (0, 0, 255), (0, 255, 0)])
# Objects come and go, so that each file has other colors, in another order of area.
LABELS = make_box_labels(6, {1: 0, 2: 0, 3: 0})
LABELS[1][LABELS[1] == 1] = LABELS[2][LABELS[2] < 3] = LABELS[3, 36:] = LABELS[4] = 0
FOREGROUND = make_box_labels(6, {1: 0})


def make_palette_image(ids, colors=DEFAULT_PALETTE):
    image = Image.fromarray(ids)
    image.putpalette(colors.tobytes())
    return image


ENCODERS = {
    "palette": make_palette_image,
    "gray": Image.fromarray,
    "davis_rgb": lambda ids: Image.fromarray(DEFAULT_PALETTE[ids]),
    "davis_quantized": lambda ids: Image.fromarray(DEFAULT_PALETTE[ids]).quantize(),
    "davis_octree": lambda ids: Image.fromarray(DEFAULT_PALETTE[ids]).quantize(method=2),
    "rgb": lambda ids: Image.fromarray(COLORS[ids]),
    "quantized": lambda ids: Image.fromarray(COLORS[ids]).quantize(),
    "octree": lambda ids: Image.fromarray(COLORS[ids]).quantize(method=2),
    "short_palette": lambda ids: make_palette_image(ids, COLORS),
    "1 bit": lambda ids: Image.fromarray(ids > 0),
    "binary": lambda ids: Image.fromarray(np.uint8(255) * (ids > 0)),
    "binary_palette": lambda ids: make_palette_image(np.uint8(255) * (ids > 0)),
}


def write_images(directory, images):
    directory.mkdir(parents=True, exist_ok=True)
    for index, image in enumerate(images):
        image.save(directory / f"{index:05d}.png")


def score_images(root, ground_truth, results, *flags, dataset="davis17"):
    """Returns each object's J on frames 1 to 4, or None if `score` fails."""
    write_videos(root, {"a": LABELS}, "480p")
    for year in ("2016", "2017"):
        (root / "ImageSets" / year).mkdir(parents=True, exist_ok=True)
        (root / "ImageSets" / year / "val.txt").write_text("a")
    write_images(root / "Annotations/480p/a", ground_truth)
    write_images(root / "results/a", results)
    paths = [f"--root={root}", f"--results={root}/results", f"--output={root}/out"]
    if main(["score", f"--dataset={dataset}", "--split=val", *paths, *flags]):
        return None
    return [entry["j"] for entry in read_json(root / "out/scores.json")["objects"]]


@pytest.mark.parametrize(
    "formats",
    [
        ("davis_rgb", "palette"),
        ("davis_rgb", "gray"),
        ("davis_quantized", "palette"),
        ("davis_octree", "palette"),
        ("davis_quantized", "davis_rgb"),
        ("palette", "davis_rgb"),
        ("palette", "davis_quantized"),
        ("gray", "davis_rgb"),
        ("quantized", "rgb"),
        ("rgb", "quantized"),
        ("quantized", "quantized"),
    ],
    ids="-".join,
)
def test_objects_are_matched_by_color(tmp_path, formats):
    images = (map(ENCODERS[name], LABELS) for name in formats)
    assert score_images(tmp_path, *images) == [[1] * 4] * 3


@pytest.mark.parametrize("ground_truth_format", ["davis_rgb", "davis_quantized"])
def test_swapped_objects_are_not_matched(tmp_path, ground_truth_format):
    labels = make_box_labels(6, {1: 0, 2: 0})
    results = map(make_palette_image, np.uint8([0, 2, 1])[labels])
    ground_truth = map(ENCODERS[ground_truth_format], labels)
    assert score_images(tmp_path, ground_truth, results) == [[0] * 4] * 2


@pytest.mark.parametrize("dataset", ["davis16", "davis17"])
@pytest.mark.parametrize(
    "formats",
    [
        ("palette", "binary_palette"),
        ("binary", "binary_palette"),
        ("davis_rgb", "binary"),
        ("davis_rgb", "palette"),
        ("davis_quantized", "palette"),
    ],
    ids="-".join,
)
def test_single_object_is_matched_in_any_format(tmp_path, formats, dataset):
    images = (map(ENCODERS[name], 2 * FOREGROUND) for name in formats)
    assert score_images(tmp_path, *images, dataset=dataset) == [[1] * 4]


def test_binary_results_for_several_objects_are_refused(tmp_path, capsys):
    results = map(ENCODERS["binary_palette"], LABELS)
    assert score_images(tmp_path, map(make_palette_image, LABELS), results) is None
    assert "a/00001.png" in capsys.readouterr().err


@pytest.mark.parametrize("is_inverted", [False, True])
@pytest.mark.parametrize("result_format", ["binary", "1 bit"])
def test_binary_results_have_one_polarity(tmp_path, result_format, is_inverted):
    foreground = FOREGROUND > 0
    foreground[1], foreground[3], foreground[4] = False, ~foreground[3], True
    results = map(ENCODERS[result_format], foreground != is_inverted)
    (j,) = score_images(tmp_path, map(make_palette_image, FOREGROUND), results)
    assert j == pytest.approx([0, 1, 0, FOREGROUND[4].mean()], abs=1e-6)


@pytest.mark.parametrize("first_interpolated_index", [0, 2])
def test_interpolated_gray_ground_truth_is_not_read_as_stored(tmp_path, first_interpolated_index):
    labels = np.uint8([0, 3, 6])[make_box_labels(6, {1: 0, 2: 0})]
    stored = labels.copy()
    for ids in stored[first_interpolated_index:]:
        ids[:] = cv2.GaussianBlur(ids, (0, 0), 0.6)
    scores = score_images(tmp_path, map(Image.fromarray, stored), map(Image.fromarray, labels))
    assert scores == [pytest.approx([1] * 4, abs=0.05)] * 2


@pytest.mark.parametrize("dataset", ["davis16", "davis17"])
@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("peaks", [(90, 90, 90, 90), (255, 90, 120, 250)])
def test_probability_maps_are_cut_at_one_half(tmp_path, peaks, mode, dataset):
    maps = [
        cv2.GaussianBlur(peak * ids, (0, 0), 1)
        for peak, ids in zip(np.uint8([0, *peaks, 0]), FOREGROUND, strict=True)
    ]
    results = (Image.fromarray(levels).convert(mode) for levels in maps)
    (j,) = score_images(tmp_path, map(make_palette_image, FOREGROUND), results, dataset=dataset)
    assert j == pytest.approx([float(peak > 127) for peak in peaks], abs=0.02)


@pytest.mark.parametrize("mode", ["L", "RGB"])
def test_faint_frames_of_probability_maps_are_not_ids(tmp_path, mode):
    peaks = np.uint8([255, 255, 1, 3, 90, 0])
    maps = [cv2.GaussianBlur(p * ids, (0, 0), 1) for p, ids in zip(peaks, FOREGROUND, strict=True)]
    results = (Image.fromarray(levels).convert(mode) for levels in maps)
    (j,) = score_images(tmp_path, map(make_palette_image, FOREGROUND), results)
    assert j == pytest.approx([1, 0, 0, 0], abs=0.02)


@pytest.mark.parametrize("dataset", ["davis16", "davis17"])
@pytest.mark.parametrize(("floor", "peak"), [(10, 100), (0, 90), (0, 200)])
def test_probability_map_with_two_levels_is_cut_at_one_half(tmp_path, floor, peak, dataset):
    results = map(Image.fromarray, np.uint8([floor, peak])[FOREGROUND])
    scores = score_images(tmp_path, map(make_palette_image, FOREGROUND), results, dataset=dataset)
    assert scores == [[float(peak > 127)] * 4]


@pytest.mark.parametrize(
    ("object_id", "level", "expected"),
    [(90, 90, [[1] * 4]), (1, 2, None), (1, 38, None)],
    ids=["id", "wrong id", "palette converted to gray"],
)
def test_gray_label_is_not_a_probability(tmp_path, object_id, level, expected):
    ground_truth = map(make_palette_image, object_id * FOREGROUND)
    results = map(Image.fromarray, level * FOREGROUND)
    assert score_images(tmp_path, ground_truth, results) == expected


@pytest.mark.parametrize("stored_ids", [(0, 2, 1), (0, 1, 2)], ids=["by color", "by index"])
def test_masks_of_an_earlier_release_keep_their_objects(tmp_path, stored_ids):
    labels = make_box_labels(6, {1: 0, 2: 0})
    write_masks(tmp_path / "run/masks/a", np.uint8(stored_ids)[labels])
    (tmp_path / "run/run.json").write_text('{"version": 1, "config": {}}')
    ground_truth = map(ENCODERS["davis_rgb"], labels)
    scores = score_images(tmp_path, ground_truth, [], f"--results={tmp_path}/run/masks")
    assert scores == [[1] * 4] * 2


def test_mask_options_resolve_ambiguous_ground_truth(tmp_path, capsys):
    ground_truth = [Image.fromarray(np.uint8([(0, 0, 255), (0, 0, 0)])[x]) for x in FOREGROUND]
    results = list(map(ENCODERS["binary"], FOREGROUND))
    assert score_images(tmp_path, ground_truth, results) is None
    assert "--mask-background" in capsys.readouterr().err
    assert score_images(tmp_path, ground_truth, results, "--mask-background=blue") == [[1] * 4]
    assert read_json(tmp_path / "out/run.json")["mask_options"] == {"background": "blue"}
