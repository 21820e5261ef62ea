"""The functions that the notebooks call, so that their cells contain no logic."""

from vos_jax.notebook.annotator.session import AnnotationSession
from vos_jax.notebook.annotator.widget import Annotator
from vos_jax.notebook.clips import DEMO_MASK, DEMO_VIDEO, read_frames, sample_dataset, save_mask
from vos_jax.notebook.commands import run
from vos_jax.notebook.devices import print_devices
from vos_jax.notebook.display import Report, draw_frame

__all__ = [
    "DEMO_MASK",
    "DEMO_VIDEO",
    "AnnotationSession",
    "Annotator",
    "Report",
    "draw_frame",
    "print_devices",
    "read_frames",
    "run",
    "sample_dataset",
    "save_mask",
]
