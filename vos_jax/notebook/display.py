"""Displays frames and reports in a notebook."""

import html
import os
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from data_pipelines.prompts import Prompt
from data_pipelines.video.overlay import draw_overlay
from vos_jax.inside.style import create_figure
from vos_jax.tracking.inputs import validate_mask


def draw_frame(
    frame: np.ndarray, mask: np.ndarray | None = None, prompts: Mapping[int, Prompt] | None = None
) -> Figure:
    """Draws a frame on axes in pixel coordinates.

    Args:
      frame: RGB uint8 [y, x, 3].
      mask: object ids [y, x] to overlay.
      prompts: boxes and points to draw, by object id.
    """
    height, width = frame.shape[:2]
    figure = create_figure(10, 0.9 + min(9.3 * height / width, 8), f"{width} by {height} pixels")
    axes = figure.subplots()
    if mask is not None:
        frame = draw_overlay(frame, validate_mask(mask, (height, width)))
    axes.imshow(frame, extent=(0, width, height, 0))  # box coordinates are pixel edges
    axes.set(xlabel="x", ylabel="y")
    axes.minorticks_on()
    axes.grid(color="white", alpha=0.4, linewidth=0.6)
    for object_id, prompt in (prompts or {}).items():
        _draw_prompt(axes, object_id, prompt)
    return figure


def _draw_prompt(axes: Axes, object_id: int, prompt: Prompt) -> None:
    if prompt.box:
        x0, y0, x1, y1 = prompt.box
        axes.add_patch(Rectangle((x0, y0), x1 - x0, y1 - y0, fill=False, color="yellow", lw=2))
    for points, marker in ((prompt.points, "o"), (prompt.exclude, "X")):
        for x, y in points:
            axes.plot(x, y, marker, color="yellow", markeredgecolor="black", markersize=11)
    x, y, *_ = prompt.box or (prompt.points + prompt.exclude)[0]
    label_style = {"facecolor": "yellow", "linewidth": 0, "pad": 2}
    axes.annotate(str(object_id), (x, y), (6, 6), textcoords="offset points", bbox=label_style)


class Report:
    """Displays the `compare` report at `path` in an iframe, which isolates its style sheet."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._page = Path(path).read_text(encoding="utf-8")

    def _repr_html_(self) -> str:
        return f'<iframe srcdoc="{html.escape(self._page)}" width="100%" height="800"></iframe>'
