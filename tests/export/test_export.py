"""What `export` reads, and what it refuses to replace."""

import json
import shutil
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data_pipelines.masks import encode_mask
from tests.export.helpers import MASKS, NAMES, PART, RING, flatten_masks, write_results
from tests.segmentation.helpers import list_names, read_labels, read_tree
from vos_jax.segmentation.frame_files import StoredFrames


@pytest.fixture
def assert_export_error(run_export, capsys):
    def assert_error(message, *arguments):
        expected_files = {name: data for name, data in read_tree().items() if data}
        capsys.readouterr()
        assert run_export(*arguments) == 1
        assert message in capsys.readouterr().err
        assert {name: data for name, data in read_tree().items() if data} == expected_files

    return assert_error


def test_only_an_earlier_export_is_replaced(run_export, assert_export_error):
    assert run_export("coco", "out/a.json") == run_export("yolo", "data") == 0
    assert_export_error("pass --overwrite", "coco", "out/a.json")
    assert_export_error("pass --overwrite", "davis", "data")
    assert_export_error("files that export did not write", "matte", "frames", "--overwrite")
    assert_export_error("is a directory, but this format is a file", "coco", "data", "--overwrite")
    for path in ("p.json", "out/segment.jsonl", "out/masks/00000.png", "frames/00000.png"):
        assert_export_error("an input or a result of segment", "coco", path, "--overwrite")
    Path("data/labels/notes.txt").write_text("a user's file")
    assert run_export("matte", "data", "--overwrite") == 0
    assert list_names("data") == [".vos-jax-export", *list_names("frames"), "labels"]
    assert list_names("data/labels") == ["notes.txt"]
    Path("data/data.yaml").write_text("a user's file")
    assert_export_error("data.yaml was not written by export", "yolo", "data", "--overwrite")


def test_earlier_export_is_not_replaced_if_it_is_an_input(run_export, assert_export_error):
    assert run_export("davis", "data") == 0
    write_results("data/JPEGImages/480p/frames", frames="1:2")
    assert_export_error("00000.jpg is an input of segment", "davis", "data", "--overwrite")


def test_failed_export_keeps_the_earlier_one(run_export, assert_export_error):
    assert run_export("matte", "matte") == run_export("matte", "matte.mov") == 0
    Path("frames/00002.png").write_bytes(b"?")
    for path in ("matte", "matte.mov"):
        assert_export_error("00002.png", "matte", path, "--overwrite", "--video", "frames")


def test_bad_input_is_rejected(assert_export_error):
    assert_export_error("did you mean 'coco'", "coc", "a.json")
    assert_export_error("a directory, or a .mov file", "matte", "a.mp4")
    assert_export_error("there is no object 2; out has 1, 3, 7", "coco", "a.json", "--object", "2")
    Path("out/masks/00001.png").unlink()
    assert_export_error("no such file: out/masks/00001.png", "coco", "a.json")
    write_results(is_finished=False)
    assert_export_error("has not finished", "coco", "a.json")
    shutil.rmtree("out")
    assert_export_error("is not an --output of segment", "coco", "a.json")


def test_moved_video_is_needed_only_for_images(run_export, assert_export_error):
    Path("frames").rename("moved")
    assert run_export("coco", "a.json") == 0
    assert_export_error("pass its path as --video", "davis", "data")
    assert run_export("davis", "data", "--video", "moved") == 0
    Path("moved/00003.png").unlink()
    assert_export_error("only one has 00003", "yolo", "other", "--video", "moved")


def test_changed_video_is_exported_only_if_it_is_passed(run_export, assert_export_error):
    shutil.copy("frames/00003.png", "frames/00001.png")
    assert_export_error("has changed since it was segmented", "yolo", "data")
    assert run_export("coco", "a.json") == run_export("yolo", "data", "--video", "frames") == 0


@pytest.mark.parametrize("mode", ["P", "RGB"])
def test_edited_id_map_is_exported(run_export, mode):
    image = Image.open("out/masks/00000.png")
    image.paste(0, (0, 0, 64, 25))
    image.convert(mode).save("out/masks/00000.png")
    assert run_export("davis", "all") == run_export("davis", "one", "--object", "1") == 0
    expected = flatten_masks(MASKS[0])
    expected[:25] = 0
    np.testing.assert_array_equal(read_labels("all/Annotations/480p/frames")[0], expected)
    assert PART[25:].any()
    np.testing.assert_array_equal(read_labels("one/Annotations/480p/frames")[0], expected > 0)


@pytest.mark.parametrize("level", [38, 255], ids=["luma", "white"])
def test_gray_level_of_an_edited_id_map_is_no_new_object(run_export, assert_export_error, level):
    image = Image.fromarray(PART * np.uint8(level))
    image.save("out/masks/00001.png")
    assert_export_error(f"00001.png has the value {level}, which is no object", "coco", "a.json")
    write_results(masks=[{3: RING}] * 4)
    image.save("out/masks/00001.png")
    assert run_export("davis", "data") == 0
    np.testing.assert_array_equal(read_labels("data/Annotations/480p/frames")[1], 3 * PART)


@pytest.mark.parametrize(
    ("lower_mask", "expected_ids"), [(RING, [3]), (PART, [1, 3])], ids=["erased", "fully_covered"]
)
def test_only_an_erased_object_loses_its_covered_pixels(run_export, lower_mask, expected_ids):
    write_results(masks=[{1: lower_mask, 3: PART}, {}, {}, {}])
    labels = PART * np.uint8(3)
    labels[0, 63] = 3  # so that the id map is edited in both cases
    Path("out/masks/00000.png").write_bytes(encode_mask(labels))
    assert run_export("coco", "a.json") == 0
    annotations = json.loads(Path("a.json").read_text())["annotations"]
    assert [annotation["track_id"] for annotation in annotations] == expected_ids


def test_objects_follow_edits_and_an_unedited_mask_is_decoded_once(run_export, monkeypatch):
    decoded_names, read_masks = [], StoredFrames.read_masks

    def record_read(stored, name):
        decoded_names.append(name)
        return read_masks(stored, name)

    def export_class_names():
        assert run_export("coco", "a.json", "--overwrite") == 0
        return [x["name"] for x in json.loads(Path("a.json").read_text())["categories"]]

    monkeypatch.setattr(StoredFrames, "read_masks", record_read)
    write_results(masks=[{1: RING}, {3: PART}, {}, {}])
    assert export_class_names() == [NAMES[1], NAMES[3]]
    assert decoded_names == ["00000", "00001", "00002", "00003"]
    Path("out/masks/00001.png").write_bytes(encode_mask(PART * np.uint8(7)))
    assert export_class_names() == [NAMES[1], NAMES[7]]
    Path("out/tracks.csv").write_text("edited")
    assert export_class_names() == [NAMES[1], NAMES[7]]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_directory_of_an_earlier_release_is_exported(run_export, version):
    command = {"video": str(Path("frames").resolve()), "overlay": False}
    header = {"version": 1, "command": command | {"mask": "m.png", "mask_frame": None}}
    if version == 2:
        state = {"fingerprint": "0", "frame_count": 4, "superseded": []}
        header = {
            "version": 2,
            "command": command | {"objects": [["--mask", "m.png", None]]},
        } | state
    if version == 3:
        header = json.loads(Path("out/segment.jsonl").read_text().splitlines()[0]) | {"version": 3}
        del header["video_sha256"]
    files = sorted(Path("out/masks").iterdir(), reverse=True)
    rows = [header, *([f"masks/{file.name}", zlib.crc32(file.read_bytes())] for file in files)]
    Path("out/segment.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    assert run_export("davis", "data") == 0
    shutil.rmtree("frames")
    assert run_export("mots", "mots") == 0
    for directory in ("data/Annotations/480p/frames", "mots/instances/frames"):
        np.testing.assert_array_equal(read_labels(directory).astype(int) % 1000, read_labels())


def test_export_does_not_import_jax(request):
    code = "import sys, vos_jax.cli, vos_jax.export.job; sys.exit('jax' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=request.config.rootpath).returncode == 0
