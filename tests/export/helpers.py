"""The results of a `segment` run, written without a tracker."""

import shutil
from pathlib import Path

import numpy as np

from data_pipelines.prompts import Prompt
from data_pipelines.prompts_file import ObjectPrompts, write_prompts_file
from tests.helpers.media import make_square_video
from vos_jax.segmentation.directory import SegmentationDirectory
from vos_jax.segmentation.frame_files import FrameResult, find_overlaps
from vos_jax.segmentation.job_inputs import Job, open_inputs
from vos_jax.segmentation.manifest import Manifest
from vos_jax.segmentation.outputs import OutputWriter

FRAMES = make_square_video(4)
NAMES = {1: "=1+1", 3: '<b> & "é"', 7: "../x"}
RING, PART, OTHER = np.zeros((3, 48, 64), bool)
RING[4:40, :30], RING[10:16, 10:20], RING[42:48, 20:40] = True, False, True
PART[20:30, 5:15], OTHER[5:25, 40:64] = True, True
# By frame and id. A later mask lies on top, and the third frame is empty.
MASKS = [{1: RING, 3: PART}, {1: RING[::-1], 7: OTHER}, {}, {3: PART, 7: OTHER}]


def flatten_masks(masks, shape=RING.shape):
    labels = np.zeros(shape, np.uint16)
    for object_id, mask in masks.items():
        labels[mask] = object_id
    return labels


def write_results(video="frames", frames=None, names=NAMES, masks=MASKS, is_finished=True):
    prompts = [("0" if frames is None else frames[0], Prompt(points=(1, 1)))]
    write_prompts_file("p.json", {key: ObjectPrompts(name, prompts) for key, name in names.items()})
    job = Job(Path(video), prompts=Path("p.json"), frames=frames, overlay=False)
    inputs, directory = open_inputs(job), SegmentationDirectory(Path("out"))
    shutil.rmtree("out", ignore_errors=True)
    fields = {"names": inputs.objects.names, "video_sha256": inputs.video.content_sha256}
    directory.begin_run(Manifest(job.describe_command(), "0", **fields))
    writer = OutputWriter(directory, job, inputs, ["0"] * inputs.video.length)
    with writer.open_streams() as append_frame:
        for position, _ in enumerate(inputs.video.iterate_frames()):
            frame_masks = masks[inputs.video.indices[position]]
            labels = flatten_masks(frame_masks, inputs.video.shape)
            overlaps = find_overlaps(labels, frame_masks.items())
            result = FrameResult(labels, overlaps, dict.fromkeys(frame_masks, 1.0))
            writer.write_masks(position, result)
            append_frame(position, None, result)
    if is_finished:
        directory.finish_run(inputs.video.length)
