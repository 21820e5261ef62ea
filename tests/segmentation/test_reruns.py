"""Running `segment` on an output directory that already has results."""

import json
import os
import shutil
import zlib
from pathlib import Path

import jax
import numpy as np
import pytest

import vos_jax
from data_pipelines.masks import encode_mask
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.storage.ownership import lock_output_directory
from tests.helpers.crashes import record_snapshots
from tests.helpers.media import encode_image
from tests.segmentation.helpers import (
    FRAMES,
    LEFT,
    RIGHT,
    list_names,
    read_labels,
    read_overlay_frames,
    read_tree,
    write_mask,
)


def read_visible_files():
    return {name: data for name, data in read_tree("out").items() if not name.startswith(".")}


def save_scaled_weights(path, scale):
    weights = vos_jax.load_weights(path)
    variables = jax.tree.map(lambda x: x * np.float32(scale), weights.variables)
    vos_jax.save_weights(vos_jax.Weights(weights.model, variables), path)


def test_finished_run_is_already_done(run_segment, monkeypatch, capsys):
    assert run_segment("--soft") == 0
    expected_tree = read_tree()
    os.utime("mask.png", (0, 0))
    monkeypatch.setattr("vos_jax.segmentation.job.VideoPropagator", pytest.fail)
    capsys.readouterr()
    assert run_segment("--soft", video="./frames/") == 0
    assert capsys.readouterr().out.splitlines()[-1].startswith("already done")
    assert read_tree() == expected_tree


def replace_mask_keeping_metadata():
    status = Path("mask.bmp").stat()
    write_file_atomically("mask.bmp", encode_image(LEFT[::-1], "BMP"))
    os.utime("mask.bmp", ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    ("change_files", "options"),
    [
        (lambda: None, ["--overwrite"]),
        (lambda: None, ["--overwrite", "--mask-frame", "1", "--no-overlay"]),
        (replace_mask_keeping_metadata, []),
        (lambda: write_file_atomically("frames/00001.png", encode_image(FRAMES[5])), []),
        (lambda: Path("frames/00005.png").unlink(), []),
        (lambda: save_scaled_weights("w.safetensors", 0.9), []),
        (lambda: Path("out/masks/00001.png").unlink(), []),
    ],
    ids=["overwrite", "command", "mask", "frame", "fewer frames", "weights", "deleted result"],
)
def test_results_are_kept_until_replacement_is_complete(
    run_segment, interrupt_run, weights_path, capsys, change_files, options
):
    paths = {"mask": "mask.bmp", "weights": shutil.copy(weights_path, "w.safetensors")}
    write_file_atomically("mask.bmp", encode_image(LEFT, "BMP"))
    assert run_segment(**paths) == 0
    change_files()
    expected_files = read_visible_files()
    interrupt_run("00003.png", *options, **paths)
    assert read_visible_files() == expected_files
    assert run_segment(*options, **paths) == 0
    assert "resumed the forward pass after 3 frames" in capsys.readouterr().err
    assert run_segment(*options, **paths, output="reference") == 0
    assert read_tree("out") == read_tree("reference")


def test_unfinished_results_are_kept_if_inputs_change(run_segment, interrupt_run):
    interrupt_run("00004.png")
    expected_files = read_visible_files()
    write_mask("mask.png", RIGHT)
    interrupt_run("00002.png")
    assert read_visible_files() == expected_files
    assert run_segment() == run_segment(output="reference") == 0
    assert read_tree("out") == read_tree("reference")


def test_interrupted_commit_is_completed_without_tracking(run_segment, monkeypatch):
    def move_until_third_mask(source, destination):
        if destination.name == "00002.png":
            raise KeyboardInterrupt
        source.replace(destination)

    assert run_segment("--soft") == 0
    write_mask("mask.png", RIGHT)
    assert run_segment(output="reference") == 0
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "move", move_until_third_mask)
        assert run_segment("--overwrite") == 130
    assert len(read_labels()) == len(read_labels("out/soft/7")) == len(FRAMES)
    monkeypatch.setattr("vos_jax.segmentation.job.VideoPropagator", pytest.fail)
    assert run_segment() == 0
    assert read_tree("out") == read_tree("reference")


def test_kill_during_the_commit_leaves_no_stale_file_after_a_rerun(run_segment, tmp_path):
    assert run_segment() == 0
    for index in range(2, len(FRAMES)):
        Path(f"frames/{index:05d}.png").unlink()
    with record_snapshots(tmp_path / "out", ".segment-replacement") as snapshots:
        assert run_segment() == 0
    assert len(read_labels()) == 2
    for snapshot in snapshots:
        assert run_segment(output=str(snapshot)) == 0
        assert read_tree(snapshot) == read_tree("out")


def test_only_files_listed_in_manifest_are_replaced(run_segment, assert_cli_error):
    assert run_segment("--soft") == 0
    write_file_atomically("out/masks/notes.txt", b"a user's file")
    assert_cli_error("another command, which differs in soft")
    assert_cli_error("missing.safetensors", "--overwrite")
    assert_cli_error("mixed with the input", "--overwrite", mask="out/masks/00000.png")
    assert_cli_error("mixed with the input", "--overwrite", video="out/overlay.mp4")
    assert_cli_error("mixed with the input", "--overwrite", output="frames")
    assert_cli_error("is a file", output="mask.png")
    shutil.copytree("out/masks", "other/masks")
    assert_cli_error("not written by segment", "--overwrite", output="other")
    write_mask("third/masks/00000.PNG", RIGHT)
    assert_cli_error("not written by segment", "--overwrite", output="third")

    Path("frames/00005.png").unlink()
    assert run_segment("--overwrite", "--no-overlay") == 0
    assert list_names("out") == ["masks", "segment.jsonl", "tracks.csv"]
    assert list_names("out/masks") == [*list_names("frames"), "notes.txt"]


@pytest.mark.parametrize("name", ["overlay.mp4", "masks/00001.png", "tracks.csv"])
def test_edited_result_requires_overwrite(run_segment, assert_cli_error, weights_path, name):
    assert run_segment() == 0
    expected_tree = read_tree()
    write_mask(f"out/{name}", RIGHT)
    assert_cli_error(f"{name} was edited", weights=weights_path)
    assert run_segment("--overwrite") == 0
    assert read_tree() == expected_tree


def test_too_small_budget_leaves_results_unchanged(run_segment, capsys):
    assert run_segment() == 0
    expected_tree = read_tree()
    assert run_segment("--overwrite", "--config.bank.budget=10") == 1
    assert "bank.budget=10" in capsys.readouterr().err
    assert read_tree() == expected_tree


def test_locked_directory_is_rejected(run_segment, capsys):
    with lock_output_directory(Path("out")):
        assert run_segment() == 1
    assert "another run is still writing to out" in capsys.readouterr().err
    assert not list_names("out")


def write_version_1_directory(weights_path, is_finished):
    """Writes the files of release 0.2.0, whose command omits the unused `absent` and `prompts`."""
    paths = {"video": str(Path("frames").resolve()), "mask": str(Path("mask.png").resolve())}
    options = {"mask_frame": "00001", "backward": True, "soft": False, "overlay": True}
    command = (
        paths | options | {"weights": weights_path, "settings": {}, "remove": [["7", "00004"]]}
    )
    files = {"masks/00000.png": encode_mask(RIGHT), "overlay.mp4": b"an earlier overlay"}
    entries = [[name, zlib.crc32(data)] for name, data in files.items()]
    header = {"command": command, "version": 1}
    rows = [header, ["overlay.mp4", None], [".segment-unfinished/00001.png", 1], *entries]
    lines = [f"{json.dumps(row)}\n" for row in (rows if is_finished else rows[:-1])]
    for name, data in (files | {"segment.jsonl": "".join(lines).encode()}).items():
        write_file_atomically(f"out/{name}", data)
    return ["--mask-frame", "00001", "--backward", "--remove", "7", "00004"]


@pytest.mark.parametrize("is_finished", [False, True])
def test_version_1_directory_is_recognized(
    run_segment, assert_cli_error, weights_path, is_finished
):
    options = write_version_1_directory(weights_path, is_finished)
    assert_cli_error("command, which differs in soft", *options, "--soft", weights=weights_path)
    assert run_segment(*options) == 0
    assert len(read_labels()) == len(read_overlay_frames()) == len(FRAMES)


def test_edited_overlay_of_version_1_is_detected(assert_cli_error, weights_path):
    options = write_version_1_directory(weights_path, is_finished=True)
    write_file_atomically("out/overlay.mp4", b"with titles")
    assert_cli_error("overlay.mp4 was edited", *options, weights=weights_path)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"version": 99}\n', "upgrade vos-jax"),
        ('{"version": 1}\n', "is damaged"),
        ("not JSON\n", "is damaged"),
    ],
)
def test_unreadable_manifest_is_rejected(assert_cli_error, content, message):
    write_file_atomically("out/segment.jsonl", content.encode())
    assert_cli_error(message, "--overwrite")
