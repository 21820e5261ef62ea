"""Writes "CVAT for video 1.1" XML, with a track of polygons for each object.

The shapes are not masks, because CVAT imports only the first shape of a track of masks.
"""

import shutil
import tempfile
from pathlib import Path
from xml.sax.saxutils import escape, quoteattr

import numpy as np

from vos_jax.export.polygons import trace_pixel_edges
from vos_jax.export.results import SegmentResults


def write_cvat(results: SegmentResults, path: Path) -> None:
    """Writes the XML file `path`. Frames are numbered as in the whole video."""
    # The file is ordered by track and the masks by frame, so each track is spooled to a file.
    with tempfile.TemporaryDirectory(prefix=".", dir=path.parent) as spool_directory:
        _spool_shapes(results, Path(spool_directory))
        with path.open("w", encoding="utf-8", newline="") as file:
            file.write(_format_header(results))
            for object_id, name in results.class_names.items():
                file.write(f'  <track id="{object_id}" label={quoteattr(name)} source="auto">\n')
                with Path(spool_directory, str(object_id)).open() as shapes:
                    shutil.copyfileobj(shapes, file)
                file.write("  </track>\n")
            file.write("</annotations>\n")


def _spool_shapes(results: SegmentResults, directory: Path) -> None:
    """Appends each object's shapes to the file named by its id."""
    previous_points: dict[int, str] = {}
    for frame, masks in results.iterate_masks():
        points = {object_id: _format_points(mask) for object_id, mask in masks.iterate_masks()}
        # CVAT extends a track until a shape is `outside`, which needs points too.
        for object_id, text in (previous_points | points).items():
            is_covered = object_id in masks.overlaps
            with (directory / str(object_id)).open("a") as file:
                file.write(
                    f'    <polygon frame="{frame.source_index}" keyframe="1" '
                    f'outside="{int(object_id not in points)}" occluded="0" '
                    f'z_order="{-int(is_covered)}" points="{text}"/>\n'
                )
        previous_points = points


def _format_points(mask: np.ndarray) -> str:
    return ";".join(f"{x},{y}" for x, y in trace_pixel_edges(mask).tolist())


def _format_header(results: SegmentResults) -> str:
    indices, (height, width) = [frame.source_index for frame in results.frames], results.shape
    step = indices[1] - indices[0] if len(indices) > 1 else 1
    labels = "".join(
        f"        <label><name>{escape(name)}</name><attributes/></label>\n"
        for name in results.list_classes()
    )
    return f"""<?xml version="1.0" encoding="utf-8"?>
<annotations>
  <version>1.1</version>
  <meta>
    <task>
      <name>{results.sequence_name}</name>
      <size>{len(indices)}</size>
      <mode>interpolation</mode>
      <start_frame>{indices[0]}</start_frame>
      <stop_frame>{indices[-1]}</stop_frame>
      <frame_filter>{f"step={step}" if step > 1 else ""}</frame_filter>
      <labels>
{labels}      </labels>
      <original_size><width>{width}</width><height>{height}</height></original_size>
    </task>
  </meta>
"""
