"""An interrupted `segment` run resumes, and writes the files of an uninterrupted run."""

import signal
import subprocess
import sys
from pathlib import Path

import pytest

from data_pipelines.storage.atomic import write_file_atomically
from tests.helpers.media import make_square_video, save_video
from tests.segmentation.helpers import LEFT, RIGHT, read_labels, read_tree, write_mask

CHECKPOINT_PATH = Path("out/.segment-unfinished/tracker.safetensors")


@pytest.mark.parametrize(
    ("failing_name", "message"),
    [
        ("soft/255/00001.png", "backward pass after 2"),
        ("masks/00000.png", "backward pass after 3"),
        ("out/masks/00002.png", "forward pass after 2"),
        ("masks/00005.png", "forward pass after 5"),
    ],
)
def test_run_resumes_after_full_disk(run_segment, interrupt_run, capsys, failing_name, message):
    write_mask("given/00001.png", LEFT)
    write_mask("given/00003.png", (RIGHT > 0) * 255)  # the id that data sets use for void
    options = ["--backward", "--soft", "--absent", "7", "00002", "00002", "--remove", "7", "00004"]
    assert run_segment(*options, mask="given", output="reference") == 0
    interrupt_run(failing_name, *options, mask="given")
    assert run_segment(*options, mask="given") == 0
    assert f"resumed the {message} frames" in capsys.readouterr().err
    assert read_tree("out") == read_tree("reference")


def test_run_resumes_twice(run_segment, interrupt_run, capsys):
    interrupt_run("00002.png")
    interrupt_run("00004.png")
    assert run_segment() == run_segment(output="reference") == 0
    assert "resumed the forward pass after 4 frames" in capsys.readouterr().err
    assert read_tree("out") == read_tree("reference")


@pytest.mark.parametrize(
    ("change_files", "message"),
    [
        (lambda: Path("out/masks/00001.png").unlink(), "were edited or deleted"),
        (lambda: write_file_atomically(CHECKPOINT_PATH, b"?"), "damaged"),
    ],
)
def test_invalid_checkpoint_restarts_run(run_segment, interrupt_run, capsys, change_files, message):
    interrupt_run("00004.png")
    change_files()
    assert run_segment() == run_segment(output="reference") == 0
    (line,) = (line for line in capsys.readouterr().err.splitlines() if "restarting" in line)
    assert CHECKPOINT_PATH.name in line and message in line
    assert read_tree("out") == read_tree("reference")


def test_restart_deletes_no_unfinished_mask(interrupt_run):
    interrupt_run("00004.png")
    CHECKPOINT_PATH.unlink()
    interrupt_run("00001.png")
    assert len(read_labels()) == 4


KILL_AT_FRAME_12 = """
import os, pathlib, signal, sys
from tests.segmentation.shift_network import ShiftNetwork
from vos_jax import cli, networks
networks.NETWORKS.register(ShiftNetwork.name)(ShiftNetwork)
from vos_jax.segmentation.checkpointing import SegmentationCheckpointer
SegmentationCheckpointer._is_save_due = lambda self: self._tracker.frame_count == 10
replace_file = pathlib.Path.replace
def replace_or_kill(source, path):
    if path.stem == "00012":
        os.kill(os.getpid(), signal.SIGKILL)
    return replace_file(source, path)
pathlib.Path.replace = replace_or_kill
cli.main(sys.argv[1:])
"""


def test_killed_run_resumes_in_another_process(run_segment, weights_path, capsys, request):
    video = save_video(Path("v.mp4"), make_square_video(16)).resolve()
    assert run_segment(video="v.mp4", output="reference") == 0
    paths = [video, "--mask", Path("mask.png").resolve(), "--output", Path("out").resolve()]
    command = [sys.executable, "-c", KILL_AT_FRAME_12, "segment", *paths, "--weights", weights_path]
    assert subprocess.run(command, cwd=request.config.rootpath).returncode == -signal.SIGKILL
    modification_time = Path("out/masks/00009.png").stat().st_mtime_ns
    assert run_segment(video="v.mp4") == 0
    assert "resumed the forward pass after 10 frames" in capsys.readouterr().err
    assert Path("out/masks/00009.png").stat().st_mtime_ns == modification_time
    assert read_tree("out") == read_tree("reference")
