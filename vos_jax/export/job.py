"""Exports the results of `segment` in one format."""

import os
from collections.abc import Callable, Collection
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.storage.atomic import stage_atomic_write
from data_pipelines.storage.ownership import require_local_path
from vos_jax.export import coco, cvat, datasets, matte
from vos_jax.export.destination import check_destination, check_inputs_unlisted, stage_directory
from vos_jax.export.results import SegmentResults
from vos_jax.settings import make_unknown_name_error

type _Writer = Callable[[SegmentResults, Path], None]

_FILE_WRITERS: dict[str, _Writer] = {
    "coco": coco.write_coco,
    "cvat": cvat.write_cvat,
    "matte": matte.write_matte_video,
}
_DIRECTORY_WRITERS: dict[str, _Writer] = {
    "mots": datasets.write_mots,
    "yolo": datasets.write_yolo,
    "davis": datasets.write_davis,
    "matte": matte.write_matte_frames,
}
FORMATS = tuple(_FILE_WRITERS | _DIRECTORY_WRITERS)
# Suffixes that ask for one file. A directory with such a name would not be what the user expects.
_FILE_SUFFIXES = (".avi", ".gif", ".json", ".mkv", ".mov", ".mp4", ".png", ".txt", ".webm", ".zip")


def export_results(
    directory: str | os.PathLike[str],
    format_name: str,
    output: str | os.PathLike[str],
    *,
    overwrite: bool = False,
    video: str | os.PathLike[str] | None = None,
    object_ids: Collection[int] | None = None,
) -> None:
    """Writes an export, one frame at a time.

    Args:
      directory: the output directory of a finished `segment` run.
      format_name: one of `FORMATS`.
      output: a local file for "coco" and "cvat"; a `.mov` file or a directory for "matte"; and a
        directory for the other formats.
      overwrite: whether to replace the file `output`, or an earlier export in that directory.
      video: the video that was segmented, if it has moved or changed since.
      object_ids: the objects to export; by default all.
    """
    if format_name not in FORMATS:
        raise make_unknown_name_error("format", format_name, FORMATS)
    path = require_local_path(output, "--output")
    is_matte_video = format_name == "matte" and path.suffix.lower() == ".mov"
    is_directory = format_name in _DIRECTORY_WRITERS and not is_matte_video
    if is_directory and path.suffix.lower() in _FILE_SUFFIXES:
        alternative = ", or a .mov file" if format_name == "matte" else ""
        raise InputError(f"{format_name} is a directory{alternative}, not the file {path}")
    check_destination(path, is_directory, overwrite)
    results = SegmentResults(Path(directory), None if video is None else Path(video), object_ids)
    is_input = any(path.resolve().is_relative_to(x.resolve()) for x in results.input_paths)
    if (is_input and path.exists()) or results.directory.is_output_path(path):
        raise InputError(f"{path} is an input or a result of segment: choose another --output")
    if is_directory:
        check_inputs_unlisted(path, results.input_paths)
    writers = _DIRECTORY_WRITERS if is_directory else _FILE_WRITERS
    with (stage_directory if is_directory else stage_atomic_write)(path) as staged_path:
        writers[format_name](results, staged_path)
