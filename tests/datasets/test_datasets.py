import json
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as rle

from data_pipelines.datasets import LAYOUTS, Sequence, Target, open_dataset
from data_pipelines.datasets.holdout import split_holdout
from data_pipelines.errors import InputError
from data_pipelines.masks import encode_mask
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.video.frames import open_video
from tests.helpers import fake_datasets
from tests.helpers.fake_datasets import make_box_labels, write_davis, write_videos
from tests.helpers.media import encode_image
from vos_jax.segmentation.input_masks import InputMasks

LABELS = make_box_labels(4, {1: 0, 3: 0})
FRAME_BYTES = encode_image(np.zeros((48, 64, 3), np.uint8), "JPEG")


def read_ground_truth(sequence):
    return np.stack([sequence.mask(index).ids for index in sequence.annotated])


@pytest.mark.parametrize(
    ("name", "split", "directory", "subdirectory", "listing"),
    [
        ("davis17", "val", "", "480p", "ImageSets/2017/val.txt"),
        ("davis17-full", "test-dev", "", "Full-Resolution", "ImageSets/2017/test-dev.txt"),
        ("longvideos", "val", "", "", "val.txt"),
        ("mose", "valid", "valid", "", "unused.txt"),
        ("folders", "all", "", "", "unused.txt"),
        ("folders", "mine", "", "", "mine.txt"),
        ("folders", "mine", "mine", "", "unused.txt"),
    ],
)
def test_video_layouts_are_read(tmp_path, name, split, directory, subdirectory, listing):
    write_videos(
        tmp_path / directory, {"clip 2": LABELS, "clip 10": LABELS}, subdirectory, only=(0, 2)
    )
    write_file_atomically(tmp_path / listing, b"\xef\xbb\xbfclip 2 \r\n\r\nclip 10\r\n")
    write_file_atomically(
        tmp_path / directory / "JPEGImages" / subdirectory / "clip 2" / "._00001.jpg", b""
    )
    dataset = pickle.loads(pickle.dumps(open_dataset(name, tmp_path, split)))
    assert [sequence.name for sequence in dataset] == ["clip 2", "clip 10"]
    assert dataset[0].frame_names == ("00000", "00001", "00002", "00003")
    assert dataset[0].frame(3).shape == (48, 64, 3)
    np.testing.assert_array_equal(read_ground_truth(dataset[0]), LABELS[[0, 2]])
    assert dataset.missing_files() == []


@pytest.mark.parametrize(("name", "subdirectory"), [("davis16", "480p"), ("davis16-full", "1080p")])
def test_davis16_download_is_read(tmp_path, name, subdirectory):
    write_videos(tmp_path, {"bear": LABELS}, subdirectory)
    for index, ids in enumerate(LABELS):
        image = Image.fromarray(np.uint8(255) * (ids > 0)).convert("LA" if index == 2 else "L")
        image.save(tmp_path / f"Annotations/{subdirectory}/bear/{index:05d}.png")
    line = "/JPEGImages/480p/bear/0000{0}.jpg /Annotations/480p/bear/0000{0}.png \n"
    write_file_atomically(
        tmp_path / "ImageSets/480p/val.txt", "".join(map(line.format, range(4))).encode()
    )
    (bear,) = open_dataset(name, tmp_path, "val")
    np.testing.assert_array_equal(read_ground_truth(bear), LABELS > 0)


@pytest.mark.parametrize("names", [("0.0", "0.25", "0.5", "1.0"), ("t_-2", "t_-1", "t_0", "t_1")])
def test_frames_are_the_series_in_time_order(tmp_path, capsys, names):
    write_videos(tmp_path, {"a": LABELS}, names=names)
    (tmp_path / "JPEGImages/a/cover.jpg").write_bytes(FRAME_BYTES)
    assert open_dataset("folders", tmp_path)[0].frame_names == names
    assert "cover.jpg is not named like the frames" in capsys.readouterr().err


def test_16_bit_frames_share_the_intensity_range_of_their_video(tmp_path):
    write_videos(tmp_path, {"a": LABELS})
    for index, file in enumerate(sorted((tmp_path / "JPEGImages/a").iterdir())):
        levels = 29000 + (1 + index) * np.asarray(Image.open(file).convert("L"), np.uint16)
        Image.fromarray(levels).save(file.with_suffix(".png"))
        file.unlink()
    frames = list(map(open_dataset("folders", tmp_path)[0].frame, range(4)))
    np.testing.assert_equal(frames, list(open_video(tmp_path / "JPEGImages/a").iterate_frames()))
    assert np.ptp(frames[0]) < 128 < np.ptp(frames[3])


def test_davis16_merges_the_objects_of_the_2017_download(tmp_path):
    write_videos(tmp_path, {"bear": LABELS}, "480p")
    write_file_atomically(tmp_path / "ImageSets/2016/val.txt", b"bear\n")
    np.testing.assert_array_equal(
        read_ground_truth(open_dataset("davis16", tmp_path, "val")[0]), LABELS > 0
    )


def test_youtube_vos_lists_objects_and_required_frames(tmp_path):
    fake_datasets.write_youtube_vos(tmp_path, "train", {"t": LABELS})
    fake_datasets.write_youtube_vos(
        tmp_path, "valid", {"v": make_box_labels(8, {1: 2, 2: 4})}, {("v", 2): "okapi"}
    )
    (video,) = open_dataset("ytvos18", tmp_path, "valid")
    assert (len(video), video.required, video.annotated) == (8, (2, 4, 6), (2, 4))
    assert video.targets == (
        Target(1, 2, None, "person", True, scored=(4, 6)),
        Target(2, 4, None, "okapi", False, scored=(6,)),
    )
    (tmp_path / "valid_all_frames/JPEGImages").rename(tmp_path / "valid_all_frames/nested")
    with pytest.raises(InputError, match=r"JPEGImages in .*valid_all_frames; found nested"):
        open_dataset("ytvos18", tmp_path, "valid")
    shutil.rmtree(tmp_path / "valid_all_frames")
    (video,) = open_dataset("ytvos18", tmp_path, "valid")
    assert video.frame_names == ("00010", "00012", "00014", "00016")
    assert (video.required, video.annotated) == ((1, 2, 3), (1, 2))


def test_the_hold_out_is_seeded_and_its_unseen_categories_leave_training():
    categories = ["person"] * 100 + [f"kind {number % 19}" for number in range(100)]
    videos = [
        Sequence(str(number), (), (), {}, (Target(1, 0, category=category),))
        for number, category in enumerate(categories)
    ]

    def get_names(part):
        return {video.name for video in part}

    holdout, remainder = split_holdout(videos, seed=0)
    assert len(holdout) + len(remainder) == len(get_names(holdout) | get_names(remainder)) == 200
    unseen = {video.targets[0].category for video in holdout if not video.targets[0].seen}
    assert len(unseen) == 2
    assert not unseen & {video.targets[0].category for video in remainder}
    assert sum(video.targets[0].seen for video in holdout) == 10
    assert get_names(split_holdout(videos[::-1], seed=0)[0]) == get_names(holdout)
    assert get_names(split_holdout(videos, seed=1)[0]) != get_names(holdout)


def test_color_keeps_its_id_across_masks(tmp_path):
    labels = np.concatenate(
        [
            make_box_labels(1, {1: 0, 2: 0}),
            make_box_labels(1, {2: 0}),
            make_box_labels(1, {3: 0, 2: 0}),
        ]
    )
    write_videos(tmp_path, {"a": labels})
    colors = np.uint8([(0, 0, 0), (0, 255, 0), (255, 0, 0), (0, 0, 255)])
    for index, ids in enumerate(labels):
        (tmp_path / f"Annotations/a/{index:05d}.png").write_bytes(encode_image(colors[ids]))
    np.testing.assert_array_equal(read_ground_truth(open_dataset("folders", tmp_path)[0]), labels)


@pytest.mark.parametrize(
    ("colors", "ids"),
    [
        ([(0, 0, 0), (255, 0, 0), (0, 255, 0)], [0, 1, 2]),
        ([(0, 0, 0), (255, 0, 0), (255, 255, 255)], [0, 1, 2]),
        ([(0, 0, 0), (255, 255, 255), (255, 0, 0)], [0, 1, 2]),
        ([0, 128, 255], [0, 128, 255]),
        ([0, 255, 128], [0, 1, 128]),
    ],
)
def test_segment_and_the_reader_give_a_late_color_the_same_id(tmp_path, colors, ids):
    labels = np.concatenate([make_box_labels(2, {1: 0, 2: 1}), make_box_labels(1, {1: 1, 2: 0})])
    write_videos(tmp_path, {"a": labels})
    for index, image in enumerate(np.uint8(colors)[labels]):
        (tmp_path / f"Annotations/a/{index:05d}.png").write_bytes(encode_image(image))
    input_masks = InputMasks(tmp_path / "Annotations/a", open_video(tmp_path / "JPEGImages/a"))
    for actual in (
        read_ground_truth(open_dataset("folders", tmp_path)[0]),
        list(map(input_masks.read_ids, range(3))),
    ):
        np.testing.assert_array_equal(actual, np.take(ids, labels))


GRAY_LEVELS = np.uint8([0, 60, 170, 255])[make_box_labels(1, {1: 0, 2: 0, 3: 0})[0]]


@pytest.mark.parametrize(
    ("name", "images", "masks", "content", "ids"),
    [
        ("ecssd", "images", "ground_truth_mask", encode_image(GRAY_LEVELS), GRAY_LEVELS > 127),
        (
            "msra10k",
            "MSRA10K_Imgs_GT/Imgs",
            "MSRA10K_Imgs_GT/Imgs",
            encode_image(GRAY_LEVELS),
            GRAY_LEVELS > 127,
        ),
        (
            "pascal-s",
            "datasets/imgs/pascal",
            "datasets/masks/pascal",
            encode_image(GRAY_LEVELS),
            GRAY_LEVELS // 127,
        ),
        (
            "voc",
            "JPEGImages",
            "SegmentationObject",
            encode_mask(GRAY_LEVELS, has_void=True),
            GRAY_LEVELS % 255,
        ),
        ("images", "images", "masks", encode_mask(LABELS[0]), LABELS[0]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_image_layouts_are_read(tmp_path, name, images, masks, content, ids):
    write_file_atomically(tmp_path / "ImageSets/Segmentation/trainval.txt", b"7\n8\n")
    write_file_atomically(tmp_path / images / "7.jpg", FRAME_BYTES)
    write_file_atomically(tmp_path / masks / "7.png", content)
    write_file_atomically(tmp_path / masks / "8.png", content)
    dataset = open_dataset(name, tmp_path)
    assert (len(dataset[0]), dataset[0].frame(0).shape) == (1, (48, 64, 3))
    np.testing.assert_array_equal(dataset[0].mask(0).ids, ids)
    np.testing.assert_array_equal(dataset[0].mask(0).void, (GRAY_LEVELS == 255) & (name == "voc"))
    assert dataset.missing_files() == [str(tmp_path / images / "8.jpg")]


@pytest.mark.filterwarnings("ignore:__array__ implementation")
def test_coco_draws_polygons_runs_and_crowds(tmp_path):
    expected = np.zeros((48, 64), np.uint8)
    expected[:30, :30], expected[10:40, 20:40] = 1, 2
    packed = rle.encode(np.asfortranarray(expected == 2))
    shapes = [
        ({"size": [48, 64], "counts": packed["counts"].decode()}, 600, 0),
        ([[0, 0, 30, 0, 30, 30, 0, 30]], 900, 0),
        ([[50, 0, 55, 0, 55, 5]], 12, 0),
        ({"size": [48, 64], "counts": [48 * 60, 48 * 4]}, 192, 1),
    ]
    content = {
        "images": [{"id": n, "file_name": f"{n}.jpg", "height": 48, "width": 64} for n in (1, 2)],
        "annotations": [
            {"image_id": 1, "segmentation": shape, "area": area, "iscrowd": crowd}
            for shape, area, crowd in shapes
        ],
    }
    write_file_atomically(
        tmp_path / "annotations/instances_val2017.json", json.dumps(content).encode()
    )
    write_file_atomically(tmp_path / "val2017/1.jpg", FRAME_BYTES)
    (image,) = pickle.loads(pickle.dumps(open_dataset("coco", tmp_path, "val")))
    np.testing.assert_array_equal(image.mask(0).ids, expected)
    assert image.mask(0).void[:, 60:].all()
    assert not image.mask(0).void[:, :60].any()


@pytest.mark.parametrize(
    ("name", "directory", "split", "count"),
    [
        ("davis17", "DAVIS", "train", 33),
        ("ecssd", "ECSSD", "all", 1000),
        ("coco", "COCO", "all", 97),
    ],
)
@pytest.mark.filterwarnings("ignore:__array__ implementation")  # inside pycocotools
def test_real_files_are_read(shared_data, name, directory, split, count):
    dataset = open_dataset(name, shared_data / directory, split)
    assert (len(dataset), dataset.missing_files()) == (count, [])
    for sequence in dataset.sequences[:97]:
        assert sequence.mask(0).ids.shape == sequence.frame(0).shape[:2]
        assert sequence.mask(0).ids.any()


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_wrong_root_names_what_was_expected_and_found(tmp_path, name):
    (tmp_path / "Downloads").mkdir()
    with pytest.raises(InputError, match=rf"expected \S.* in {tmp_path}; found Downloads in"):
        open_dataset(name, tmp_path, "val")


def test_a_wrong_split_names_the_others(tmp_path):
    with pytest.raises(InputError, match=r"expected ImageSets/2017/valid.txt .* found val.txt"):
        open_dataset("davis17", write_davis(tmp_path, {"a": LABELS}), "valid")


def test_sequence_name_cannot_escape_its_directory(tmp_path):
    write_davis(tmp_path, {"a": LABELS})
    (tmp_path / "ImageSets/2017/val.txt").write_text("../480p/a")
    with pytest.raises(InputError, match="cannot be the name of a sequence"):
        open_dataset("davis17", tmp_path, "val")


@pytest.mark.parametrize("content", ['{"videos": ', '{"videos": {"v": {}}}', "[]"])
def test_a_damaged_meta_file_is_named(tmp_path, content):
    fake_datasets.write_youtube_vos(tmp_path, "valid", {"v": LABELS})
    (tmp_path / "valid/meta.json").write_text(content)
    with pytest.raises(InputError, match=r"valid/meta\.json"):
        open_dataset("ytvos18", tmp_path, "valid")


def test_missing_frames_and_first_masks_are_listed(tmp_path):
    fake_datasets.write_youtube_vos(tmp_path, "train", {"v": LABELS})
    deleted_paths = [
        tmp_path / "train/JPEGImages/v/00012.jpg",
        tmp_path / "train/Annotations/v/00010.png",
    ]
    for file in deleted_paths:
        file.unlink()
    assert open_dataset("ytvos18", tmp_path, "train").missing_files() == list(
        map(str, deleted_paths)
    )


def test_a_meta_file_may_be_saved_on_windows(tmp_path):
    fake_datasets.write_youtube_vos(tmp_path, "valid", {"v": LABELS})
    plain, meta = open_dataset("ytvos18", tmp_path, "valid"), tmp_path / "valid/meta.json"
    text = json.dumps(json.loads(meta.read_text()), indent=1)
    meta.write_bytes(f"\ufeff{text}\n".replace("\n", " \r\n\r\n").encode())
    assert open_dataset("ytvos18", tmp_path, "valid") == plain
