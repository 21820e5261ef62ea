"""`AnnotationSession`: the annotator's state and operations, without a user interface."""

import bisect
import contextlib
import dataclasses
import io
from collections.abc import Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from data_pipelines.errors import InputError
from data_pipelines.prompts import Prompt, clip_prompt
from data_pipelines.prompts_file import read_prompts_file, validate_object_name, write_prompts_file
from data_pipelines.storage.ownership import require_local_path
from data_pipelines.video.frames import open_video
from vos_jax.export.job import export_results
from vos_jax.notebook.annotator.annotations import (
    Annotations,
    ObjectAnnotation,
    collect_events,
    collect_history,
    convert_from_file_objects,
    convert_to_file_objects,
)
from vos_jax.notebook.annotator.frame_cache import FrameCache
from vos_jax.notebook.annotator.replay import TrackerReplayer
from vos_jax.runtime.compile_cache import enable_compile_cache
from vos_jax.segmentation.directory import SegmentationDirectory
from vos_jax.segmentation.frame_files import StoredFrames, get_labels_name
from vos_jax.segmentation.frame_selection import FrameSelection
from vos_jax.segmentation.job import compute_frame_fingerprints, segment_video
from vos_jax.segmentation.job_inputs import Job, open_inputs
from vos_jax.segmentation.propagation import ReportProgress
from vos_jax.tracking.tracker import Tracker
from vos_jax.types import PathLike


class _UndoEntry(NamedTuple):
    annotations: Annotations
    position: int
    selected_id: int


class _Preview(NamedTuple):
    dependencies: Hashable
    packed_mask: np.ndarray  # from `np.packbits`


class AnnotationSession:
    """Edits the prompts file of one video, and runs `segment --prompts` and `export` on it.

    An edit applies to the selected object on the current frame, and is saved at once. An edit that
    raises an exception changes nothing.

    Attributes:
      video: the selected frames. A position counts these, and an index those of the whole video.
      output_directory: the `--output` of `segment`.
      prompts_path: the prompts file.
      annotations: by object id. There is always an entry for `selected_id`.
      position: the current frame.
      selected_id: the object that edits apply to.
      review_frames: from the latest `track_objects`, frame names with the reason to review each.
      report_progress: is called after each tracked frame. An exception from it interrupts tracking.
    """

    def __init__(
        self,
        video: PathLike,
        output_directory: PathLike,
        *,
        prompts: PathLike | None = None,
        frames: str | None = None,
        weights: PathLike | None = None,
        settings: Mapping[str, Any] | None = None,
        overwrite: bool = False,
    ):
        """Opens the video, any earlier prompts and results, and the weights. Writes nothing.

        Args:
          video: a video file, or a directory of frames.
          output_directory: a local directory for the results.
          prompts: the prompts file, which need not exist; by default `prompts.json` in
            `output_directory`.
          frames: "FIRST:LAST:STEP", as for `segment --frames`.
          weights: a source for `load_weights`.
          settings: overrides of the model's settings, by dotted name.
          overwrite: whether tracking may replace edited results, and those of another command.
        """
        self.output_directory = require_local_path(output_directory, "output_directory").absolute()
        prompts = prompts or self.output_directory / "prompts.json"
        self.prompts_path = require_local_path(prompts, "prompts").absolute()
        self._job = job = Job(
            Path(video).absolute(),
            weights=None if weights is None else str(weights),
            settings=dict(settings or {}),
            prompts=self.prompts_path,
            frames=frames,
        )
        self.video = FrameSelection(open_video(job.video), frames)
        self._frames, self._overwrite = FrameCache(self.video), overwrite
        self._directory = SegmentationDirectory(self.output_directory)
        input_paths = [job.video, self.prompts_path]
        self._directory.check_writable(job.describe_command(), input_paths, overwrite)

        self.review_frames: Sequence[tuple[str, str]] = ()
        self.report_progress: ReportProgress = lambda title, count, total: None
        self._undo_stack: list[_UndoEntry] = []
        self._previews: dict[tuple[int, int], _Preview] = {}  # by frame index and object id
        self._saved_content = self._read_prompts_content()
        with contextlib.redirect_stdout(io.StringIO()):  # `open_inputs` prints a summary
            self.annotations = self._load_annotations() or {1: ObjectAnnotation()}
            self.position, self.selected_id = 0, min(self.annotations)
            enable_compile_cache()
            self._tracker = Tracker.load(job.weights, job.settings)
            self._replayer = TrackerReplayer(self._tracker, job, self.output_directory)
            self._load_results()
        self._own_commands = [job.describe_command()]
        manifest = self._directory.read_manifest()
        if manifest and self._loaded_frame_count == self.video.length:  # a moved prompts file
            self._own_commands.append(manifest.command)
        self._check_stored_command()

    @property
    def frame_index(self) -> int:
        """The current frame's index in the whole video."""
        return self.video.indices[self.position]

    @property
    def can_undo(self) -> bool:
        return bool(self._undo_stack)

    def read_frame(self) -> np.ndarray:
        """Returns the current frame, RGB uint8 [y, x, 3]."""
        return self._frames.read_frame(self.position)

    def read_masks(self) -> dict[int, np.ndarray]:
        """Returns the current frame's non-empty bool masks [y, x] by id. Runs no network.

        A mask is the preview of the object's prompt on this frame, or else its latest tracked mask,
        which is out of date from position `count_current_frames()` on.
        """
        index, name = self.frame_index, self.video.get_frame_name(self.position)
        masks, stored = {}, self._stored
        if stored and stored.get_record(name) and stored.is_intact(get_labels_name(name)):
            masks = dict(stored.read_masks(name).iterate_masks())
        for object_id in self.annotations:
            if preview := self._find_preview(object_id):
                bits = np.unpackbits(preview.packed_mask, axis=1, count=self.video.shape[1])
                masks[object_id] = bits.astype(bool)
        tracked_ids = {key for key, x in self.annotations.items() if x.is_tracked(index)}
        return {key: mask for key, mask in masks.items() if key in tracked_ids and mask.any()}

    def count_current_frames(self) -> int:
        """Returns the number of leading frames whose stored masks match the annotations."""
        changes = collect_events(self.annotations) ^ self._loaded_events
        positions = (bisect.bisect_left(self.video.indices, x.frame_index) for x in changes)
        return min([self._loaded_frame_count, *positions])

    def is_up_to_date(self) -> bool:
        """Returns whether a finished run has the annotations' masks and names."""
        names = {key: x.name for key, x in self.annotations.items() if x.name and x.prompts}
        return self.count_current_frames() == self.video.length and names == self._finished_names

    def select_frame(self, position: int) -> None:
        """Makes `position`, from 0, the current frame."""
        if not 0 <= position < self.video.length:
            raise InputError(f"position must be from 0 to {self.video.length - 1}, not {position}")
        self._frames.read_frame(position)  # raises before the position changes
        self.position = position

    def select_object(self, object_id: int) -> None:
        """Makes further edits apply to `object_id`."""
        if object_id not in self.annotations:
            raise InputError(f"there is no object {object_id}")
        self.selected_id = object_id

    def add_object(self) -> None:
        """Adds an object without prompts, and selects it."""
        object_id = max(self.annotations) + 1
        self._apply_edit({**self.annotations, object_id: ObjectAnnotation()})
        self.selected_id = object_id

    def delete_object(self) -> None:
        """Deletes the selected object from all frames."""
        remaining = {key: x for key, x in self.annotations.items() if key != self.selected_id}
        self._apply_edit(remaining or {1: ObjectAnnotation()})
        self.selected_id = max(self.annotations)

    def rename_object(self, name: str) -> None:
        """Sets the selected object's name. A blank `name` removes it."""
        valid_name = validate_object_name(name.strip()) if name.strip() else None
        self._edit_object(dataclasses.replace(self._get_selected(), name=valid_name))

    def add_point(self, x: int, y: int, is_positive: bool = True) -> None:
        """Adds a click on the pixel in column `x` and row `y`, and previews its result."""
        annotation = self._get_selected().add_point(self.frame_index, (x, y), is_positive)
        clip_prompt(Prompt(points=(x, y)), self.video.shape)
        self._edit_object(annotation, needs_preview=True)

    def set_box(self, box: Sequence[float]) -> None:
        """Replaces the frame's prompt by `box` (x0, y0, x1, y1), and previews its result."""
        prompt = clip_prompt(Prompt(box), self.video.shape)
        annotation = self._get_selected().set_prompt(self.frame_index, prompt)
        self._edit_object(annotation, needs_preview=True)

    def clear_frame(self) -> None:
        """Removes the frame's prompt, or the absence that contains the frame."""
        self._edit_object(self._get_selected().clear_frame(self.frame_index))

    def mark_absent(self) -> None:
        """Declares the object absent from the current frame until its next prompt."""
        frame_count = self.video.source.length
        self._edit_object(self._get_selected().add_absence(self.frame_index, frame_count))

    def undo_edit(self) -> None:
        """Reverts the latest edit, and returns to its frame and object."""
        if not self._undo_stack:
            raise InputError("there is no edit to undo")
        self._save_annotations(self._undo_stack[-1].annotations)
        _, self.position, self.selected_id = self._undo_stack.pop()
        if self.position >= self.count_current_frames():
            self._update_preview()

    def track_objects(self) -> None:
        """Runs `segment`, which recomputes the frames from the first changed input on."""
        if not collect_events(self.annotations):
            raise InputError("there is nothing to track: click an object, or drag a box around it")
        self._check_prompts_file()
        self._check_stored_command()
        try:
            self.review_frames = segment_video(
                self._job,
                self.output_directory,
                self._overwrite,
                tracker=self._tracker,
                report_progress=self.report_progress,
            ).review_frames
        finally:  # an interrupted run has written masks too
            self._replayer.reset_tracker()
            self._load_results()

    def export_results(self, format_name: str, path: PathLike, overwrite: bool = False) -> None:
        """Runs `export`, if the results are up to date.

        Args:
          format_name: as for `export --format`.
          path: the file or directory to write.
          overwrite: whether to replace that file, or an earlier export in that directory.
        """
        self._check_prompts_file()
        self._load_results()  # another run may have replaced them
        if not self.is_up_to_date():
            raise InputError("the results are incomplete or older than the prompts: track first")
        export_results(self.output_directory, format_name, path, overwrite=overwrite)

    def _get_selected(self) -> ObjectAnnotation:
        return self.annotations[self.selected_id]

    def _edit_object(self, annotation: ObjectAnnotation, needs_preview: bool = False) -> None:
        self._apply_edit({**self.annotations, self.selected_id: annotation}, needs_preview)

    def _apply_edit(self, annotations: Annotations, needs_preview: bool = False) -> None:
        previous = _UndoEntry(self.annotations, self.position, self.selected_id)
        if annotations == previous.annotations:
            return
        self._save_annotations(annotations)  # first, because a replay reads the file
        try:
            if needs_preview:
                self._update_preview()
        except BaseException:
            self._save_annotations(previous.annotations)
            raise
        self._undo_stack.append(previous)

    def _update_preview(self) -> None:
        """Computes the mask that tracking will give to the selected object's prompt, if any."""
        index, object_id = self.frame_index, self.selected_id
        if index not in self._get_selected().prompts or self._find_preview(object_id):
            return
        prompts = {object_id: self._get_selected().prompts[index]}
        if self._get_selected().is_refinement(index):
            history = collect_history(self.annotations, index)
            absent_ids = self._replayer.seek_frame(self.position, history, self.report_progress)
            masks = self._tracker.preview(self.read_frame(), prompts, absent_ids)
        else:
            masks = self._tracker.prompter.get_masks(self.read_frame(), prompts)
        packed_mask = np.packbits(masks[object_id], axis=1)
        self._previews[index, object_id] = _Preview(self._get_dependencies(object_id), packed_mask)

    def _find_preview(self, object_id: int) -> _Preview | None:
        preview = self._previews.get((self.frame_index, object_id))
        is_valid = preview and preview.dependencies == self._get_dependencies(object_id)
        return preview if is_valid else None

    def _get_dependencies(self, object_id: int) -> Hashable:
        """Returns all that determines the mask of an object's prompt on the current frame."""
        annotation, index = self.annotations[object_id], self.frame_index
        prompt = annotation.prompts.get(index)
        is_refinement = prompt and annotation.is_refinement(index)
        return prompt, collect_history(self.annotations, index) if is_refinement else None

    def _load_annotations(self) -> Annotations:
        objects = read_prompts_file(self.prompts_path) if self.prompts_path.exists() else {}
        if not objects:
            return {}
        inputs = open_inputs(dataclasses.replace(self._job, frames=None))
        return convert_from_file_objects(objects, inputs.objects, self.video.source)

    def _load_results(self) -> None:
        """Reads the manifest, and compares its frames with the saved annotations."""
        manifest = self._directory.read_manifest()
        self._stored = StoredFrames(self._directory) if manifest else None
        self._finished_names = manifest.names if manifest and manifest.frame_count else None
        self._loaded_events, self._loaded_frame_count = collect_events(self.annotations), 0
        if not self._stored or not self._loaded_events:
            return
        fingerprints = compute_frame_fingerprints(self._job, open_inputs(self._job), self._tracker)
        for position, fingerprint in enumerate(fingerprints):
            record = self._stored.get_record(self.video.get_frame_name(position))
            if record.get("fingerprint") != fingerprint:
                break
            self._loaded_frame_count += 1
        current_indices = self.video.indices[: self._loaded_frame_count]
        self._previews = {k: x for k, x in self._previews.items() if k[0] not in current_indices}

    def _save_annotations(self, annotations: Annotations) -> None:
        self._check_prompts_file()
        objects = convert_to_file_objects(annotations, self.video.source)
        write_prompts_file(self.prompts_path, objects)
        self.annotations, self._saved_content = annotations, self._read_prompts_content()

    def _check_prompts_file(self) -> None:
        if self._read_prompts_content() != self._saved_content:
            raise InputError(
                f"{self.prompts_path} was changed outside this annotator: run its cell again"
            )

    def _check_stored_command(self) -> None:
        """Raises InputError if tracking would replace results that came from other inputs."""
        manifest = self._directory.read_manifest()
        if not manifest or not manifest.entries or self._overwrite:
            return
        if manifest.command not in self._own_commands:
            raise InputError(
                f"{self.output_directory} holds results that did not come from {self.prompts_path} "
                "alone, and Track would replace them: choose another output_directory, pass their "
                "prompts file as prompts, or pass overwrite=True"
            )

    def _read_prompts_content(self) -> bytes | None:
        return self.prompts_path.read_bytes() if self.prompts_path.is_file() else None
