"""Figures of the uncertain-region refinement, as in the paper's Figure 3."""

import itertools

import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import to_rgb
from matplotlib.figure import Figure
from matplotlib.image import AxesImage
from matplotlib.patches import Rectangle

from data_pipelines.errors import InputError
from data_pipelines.video.overlay import draw_overlay
from vos_jax.inside.style import BLUE, ORANGE, RED, create_figure
from vos_jax.inside.tracing import Snapshot

type Box = tuple[int, int, int, int]  # x0, y0, x1, y1, in the frame's pixels


def draw_uncertainty(snapshot: Snapshot) -> Figure:
    """Draws the masks beside the uncertainty map, with each window as a dashed rectangle.

    Args:
      snapshot: from `trace`, with a `close_up`.
    """
    height, width = snapshot.labels.shape
    figure = create_figure(12, 0.8 + min(5.4 * height / width, 7), f"Frame {snapshot.index}")
    mask_axes, uncertainty_axes = figure.subplots(1, 2)
    _draw_panel(mask_axes, draw_overlay(snapshot.frame, snapshot.labels), "Masks")
    image = _draw_panel(uncertainty_axes, _require_uncertainty(snapshot), "Uncertainty U")
    figure.colorbar(image, uncertainty_axes.inset_axes((1.02, 0, 0.03, 1)))
    windows = snapshot.require_close_up().unrefined.windows
    for (rows, columns), axes in itertools.product(windows, (mask_axes, uncertainty_axes)):
        corner = columns.start - 0.5, rows.start - 0.5
        extent = columns.stop - columns.start, rows.stop - rows.start
        if extent != (width, height):
            axes.add_patch(Rectangle(corner, *extent, fill=False, color="white", linestyle="--"))
    return figure


def draw_refinement(snapshot: Snapshot, box: Box | None = None, threshold: float = 0.7) -> Figure:
    """Draws the masks before and after the refinement, their uncertainty, and the changed pixels.

    Args:
      snapshot: from `trace`, with a `close_up`.
      box: the crop `(x0, y0, x1, y1)`, in pixels; by default the objects' padded bounding box.
      threshold: the uncertainty above which a pixel is highlighted.
    """
    unrefined_labels = snapshot.require_close_up().unrefined.labels
    crop = _compute_crop(box, (unrefined_labels > 0) | (snapshot.labels > 0))
    frame, unrefined, refined = snapshot.frame[crop], unrefined_labels[crop], snapshot.labels[crop]
    uncertainty = _require_uncertainty(snapshot)[crop]
    is_changed = unrefined != refined
    uncertain_regions = {BLUE: unrefined > 0, RED: uncertainty > threshold}
    changed_regions = {ORANGE: is_changed & (refined > 0), BLUE: is_changed & (refined == 0)}
    change_title = f"(f) {is_changed.sum():,} pixels added (orange) or removed (blue)"
    panels = {
        "(a) Frame": frame,
        "(b) Uncertainty U": uncertainty,
        f"(c) Objects in blue, U > {threshold} in red": _tint_regions(
            frame, uncertain_regions, 0.6
        ),
        "(d) Before the refinement": draw_overlay(frame, unrefined),
        "(e) After the refinement": draw_overlay(frame, refined),
        change_title: _tint_regions(frame // 2, changed_regions, 1),
    }
    panel_height = min(4.2 * frame.shape[0] / frame.shape[1], 4.5)
    figure = create_figure(13, 1.1 + 2 * panel_height, f"Frame {snapshot.index}")
    for axes, (title, image) in zip(figure.subplots(2, 3).flat, panels.items(), strict=True):
        _draw_panel(axes, image, title)
    return figure


def _require_uncertainty(snapshot: Snapshot) -> np.ndarray:
    if (uncertainty := snapshot.require_close_up().unrefined.uncertainty) is None:
        raise InputError('the network\'s `details` have no "uncertainty" to draw')
    return uncertainty


def _compute_crop(box: Box | None, foreground: np.ndarray) -> tuple[slice, slice]:
    """Returns the slices of `box`, or else of the padded bounds of `foreground` (bool [y, x])."""
    if box is None:
        return _compute_padded_bounds(foreground.any(1)), _compute_padded_bounds(foreground.any(0))
    (x0, y0, x1, y1), (height, width) = box, foreground.shape
    if not (0 <= x0 < x1 <= width and 0 <= y0 < y1 <= height):
        raise InputError(f"the box {box} must be (x0, y0, x1, y1) within {width}x{height}")
    return slice(y0, y1), slice(x0, x1)


def _compute_padded_bounds(is_set: np.ndarray) -> slice:
    """Returns the padded range of the true values of a 1-D array; all of it if there are none."""
    margin = len(is_set) // 20
    return slice(max(is_set.argmax() - margin, 0), len(is_set) - is_set[::-1].argmax() + margin)


def _tint_regions(frame: np.ndarray, regions: dict[str, np.ndarray], opacity: float) -> np.ndarray:
    """Blends each color into its region (bool [y, x]) of `frame`. Later regions take precedence."""
    image = frame.copy()
    for color, region in regions.items():
        image[region] = (1 - opacity) * frame[region] + opacity * 255 * np.array(to_rgb(color))
    return image


def _draw_panel(axes: Axes, image: np.ndarray, title: str) -> AxesImage:
    axes.set_title(title, fontsize=11)
    axes.set_axis_off()
    return axes.imshow(image, cmap="magma", vmin=0, vmax=1)  # RGB images ignore the color map
