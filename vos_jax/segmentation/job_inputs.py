"""The options of `segment`, and the validation of the files that they name."""

import dataclasses
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.prompts_file import ObjectPrompts, read_prompts_file
from data_pipelines.storage.versioning import Record
from data_pipelines.video.frames import open_video
from vos_jax.segmentation.absences import AbsenceIntervals
from vos_jax.segmentation.frame_selection import FrameSelection
from vos_jax.segmentation.mask_files import has_id_maps, list_json_files, list_mask_files
from vos_jax.segmentation.object_inputs import ObjectInputs
from vos_jax.segmentation.object_options import ObjectOption
from vos_jax.segmentation.summary import describe_objects, describe_video, format_count
from vos_jax.tracking import limits


@dataclasses.dataclass(frozen=True)
class Job:
    """The options of `segment` that determine its results.

    Attributes:
      video: a video file or a directory of frames.
      objects: each `--mask`, or else each `--box`, `--point` and `--exclude`, in order.
      mask_options: keyword arguments for `read_mask`.
      backward: whether to also track each object backward from its first mask.
      soft: whether to write probabilities.
      overlay: whether to write the overlay video.
      weights: the source for `load_weights`.
      settings: overrides of the model's settings, by dotted name.
      absent: for each `--absent`, an id, a first frame and a last frame.
      remove: for each `--remove`, an id and a frame.
      prompts: a prompts file.
      frames: "FIRST:LAST:STEP", or None for all frames.
      per_object: whether to also write one directory of masks per object.
    """

    video: Path
    objects: Sequence[ObjectOption] = ()
    mask_options: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    backward: bool = False
    soft: bool = False
    overlay: bool = True
    weights: str | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    absent: Sequence[Sequence[str]] = ()
    remove: Sequence[Sequence[str]] = ()
    prompts: Path | None = None
    frames: str | None = None
    per_object: bool = False

    @property
    def mask_paths(self) -> list[Path]:
        return [Path(value) for flag, value, _ in self.objects if flag == "--mask"]

    def describe_command(self) -> Record:
        """Returns the fields as JSON values, with absolute paths, as the manifest stores them."""
        objects = [
            (flag, Path(value).resolve() if flag == "--mask" else value, frame_name)
            for flag, value, frame_name in self.objects
        ]
        paths = {"video": self.video.resolve(), "prompts": self.prompts and self.prompts.resolve()}
        fields = vars(self) | paths | {"objects": objects}
        return json.loads(json.dumps(fields, default=str, sort_keys=True))


class JobInputs(NamedTuple):
    video: FrameSelection
    objects: ObjectInputs
    absences: AbsenceIntervals


def open_inputs(job: Job) -> JobInputs:
    """Validates the job's inputs, and prints what it has read. Loads no weights."""
    job = _expand_sidecar_files(job)
    _check_options(job)
    file_objects = read_prompts_file(job.prompts) if job.prompts else {}
    mask_files = [file for path in job.mask_paths for file in list_mask_files(path)]
    source = open_video(job.video, exclude=mask_files)
    size = source.shape[0], source.shape[1]
    limits.check_limits(size, len(file_objects))
    video = FrameSelection(source, job.frames)
    print(describe_video(video), flush=True)
    objects = ObjectInputs(video, job.objects, job.mask_options, file_objects, job.prompts)
    inputs = JobInputs(video, objects, _parse_absences(job, file_objects, video, objects))
    _restrict_to_selection(objects, video, job.frames)
    limits.check_limits(size, len(objects.frame_indices))
    print(describe_objects(objects, source), flush=True)
    if job.backward and max(objects.start_indices.values()) == video.indices[0]:
        raise InputError(
            "--backward has nothing to track, because every object starts on the first frame, "
            f"{video.get_frame_name(0)}: specify a later one with --mask-frame, or omit --backward"
        )
    _check_empty_masks(inputs, job.backward)
    return inputs


def _expand_sidecar_files(job: Job) -> Job:
    """Replaces a `--mask` that names the frames' directory by the LabelMe files saved there.

    Otherwise the frames would be taken for id maps if each file's `imagePath` is outdated.
    """
    options = []
    for option in job.objects:
        is_video = option.flag == "--mask" and Path(option.value).resolve() == job.video.resolve()
        is_expanded = is_video and option.frame_name is None and has_id_maps(job.video)
        files = list_json_files(job.video) if is_expanded else []
        options += [ObjectOption("--mask", str(file)) for file in files] or [option]
    return dataclasses.replace(job, objects=options)


def _check_options(job: Job) -> None:
    has_prompt_options = len(job.mask_paths) < len(job.objects)
    if has_prompt_options == bool(job.mask_paths or job.prompts):
        raise InputError(
            "specify the objects either with --mask, or with --box and --point, or with "
            "--prompts, which combines with --mask"
        )
    if job.mask_options and not job.mask_paths:
        raise InputError("--mask-format and --mask-background apply only to --mask")
    if job.video.resolve() in map(Path.resolve, job.mask_paths) and has_id_maps(job.video):
        raise InputError(f"{job.video} is both the video and --mask: store the masks separately")


def _parse_absences(
    job: Job, file_objects: Mapping[int, ObjectPrompts], video: FrameSelection, inputs: ObjectInputs
) -> AbsenceIntervals:
    absences = AbsenceIntervals(video.source, inputs)
    for flag, rows in (("--absent", job.absent), ("--remove", job.remove)):
        for values in rows:
            with prefix_errors(" ".join([flag, *values])):
                absences.add_interval(*values)
    for object_id, entry in file_objects.items():
        for index, frame_names in enumerate(entry.absent):
            with prefix_errors(f"{job.prompts}: object {object_id}: absent[{index}]"):
                absences.add_interval(str(object_id), *frame_names)
        if entry.remove is not None:
            with prefix_errors(f"{job.prompts}: object {object_id}: remove"):
                absences.add_interval(str(object_id), entry.remove)
    return absences


def _restrict_to_selection(objects: ObjectInputs, video: FrameSelection, text: str | None) -> None:
    """Ignores the inputs after the last selected frame, and rejects any on a skipped frame."""
    first_index = min(objects.digests)
    dropped_count = objects.drop_inputs_after(video.indices.stop - 1)
    for index in objects.digests or [first_index]:
        if index not in video.indices:
            raise InputError(
                f"frame {video.source.get_frame_name(index)} has a mask or a prompt, but "
                f"--frames {text} skips it"
            )
    if dropped_count:
        print(f"ignored, after --frames: the inputs of {format_count(dropped_count, 'frame')}")


def _check_empty_masks(inputs: JobInputs, backward: bool) -> None:
    """Rejects an empty mask where an object is tracked: it may be a placeholder or a correction."""
    start_indices = inputs.objects.start_indices
    for index, path, mask_id in inputs.objects.empty_masks:
        tracked_ids = {
            object_id
            for object_id, start_index in start_indices.items()
            if mask_id in (None, object_id) and (backward or start_index < index)
        } - inputs.absences.get_hidden_ids(index)
        if tracked_ids and index in inputs.video.indices:
            object_id, name = min(tracked_ids), inputs.video.source.get_frame_name(index)
            raise InputError(
                f"the mask {path} is empty, but object {object_id} is tracked on its frame: pass "
                f"--absent {object_id} {name} {name} if the object is not there, or remove the "
                "file if the frame is not annotated"
            )
