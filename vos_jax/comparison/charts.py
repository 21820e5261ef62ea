"""SVG charts of scores and bank sizes over time.

Run names are user input, so the charts contain none; the HTML page draws the legend.
"""

import io

import matplotlib
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter, StrMethodFormatter

from vos_jax.comparison.pairing import Row

_COLORS = (  # the first six are colorblind-safe
    *("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9"),
    *("#6a3d9a", "#8c564b", "#7f7f7f", "#a6a800"),
)
_CURVE_POINT_COUNT = 50


def get_row_color(row_index: int) -> str:
    return _COLORS[row_index % len(_COLORS)]


def resample_curve(values: np.ndarray, point_count: int) -> np.ndarray:
    """Returns [point_count]: the means of `values` [frame] over intervals of equal length.

    `point_count` may exceed the number of frames.
    """
    edges = np.linspace(0, len(values), point_count + 1)
    cumulative_sums = np.append(0, np.cumsum(values))
    interval_sums = np.diff(np.interp(edges, np.arange(len(cumulative_sums)), cumulative_sums))
    return interval_sums * point_count / len(values)


def format_sparkline_points(scores: np.ndarray) -> str:
    """Returns the SVG `points` attribute of `scores` [frame], for a 100x100 view box."""
    heights = 100 - resample_curve(scores, min(max(len(scores), 2), _CURVE_POINT_COUNT + 1))
    points = np.stack([np.linspace(0, 100, len(heights)), heights], 1).round().astype(int)
    return " ".join(map(str, points.ravel().tolist()))


def render_score_chart(rows: list[Row]) -> bytes:
    """Returns an SVG of each row's mean J&F, with every object resampled to the same length."""
    axes = _create_axes("Fraction of an object's scored frames", "J&F")
    fractions = (np.arange(_CURVE_POINT_COUNT) + 0.5) / _CURVE_POINT_COUNT
    for index, row in enumerate(rows):
        curves = [resample_curve(scores.mean(0), _CURVE_POINT_COUNT) for scores in row.frame_scores]
        axes.plot(fractions, np.mean(curves, axis=0), color=get_row_color(index), linewidth=2)
    # The padding keeps the y-axis from magnifying the rounding errors of a constant curve.
    y_min, y_max = axes.get_ylim()
    axes.set(xlim=(0, 1), ylim=(y_min - 0.5, y_max + 0.5))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    return _encode_svg(axes)


def render_bank_size_chart(rows: list[Row]) -> bytes | None:
    """Returns an SVG of the bank size's mean and range, or None if no run has a tracking log."""
    axes = _create_axes("Frame", "Entries in the bank")
    for index, row in enumerate(rows):
        if curves := [log.bank_sizes for run in row.runs for log in run.logs.values()]:
            sizes = np.full((len(curves), max(map(len, curves))), np.nan)  # [sequence, frame]
            for padded_curve, curve in zip(sizes, curves, strict=True):
                padded_curve[: len(curve)] = curve
            frame_indices, color = range(sizes.shape[1]), get_row_color(index)
            bounds = np.nanmin(sizes, 0), np.nanmax(sizes, 0)
            axes.fill_between(frame_indices, *bounds, color=color, alpha=0.12, linewidth=0)
            axes.plot(frame_indices, np.nanmean(sizes, 0), color=color, linewidth=2)
    axes.margins(x=0)
    axes.set_ylim(bottom=0)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))
    axes.yaxis.set_major_formatter(StrMethodFormatter("{x:,.0f}"))
    return _encode_svg(axes) if axes.lines else None


def _create_axes(x_label: str, y_label: str) -> Axes:
    figure = Figure(figsize=(6, 3.1), layout="constrained")
    axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[:].set_color("#b8bfc9")
    axes.tick_params(length=0, labelcolor="#5b6472", pad=6)
    axes.grid(axis="y", color="#e8ebef")
    return axes


def _encode_svg(axes: Axes) -> bytes:
    buffer, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure is not None
    with matplotlib.rc_context({"svg.hashsalt": "vos-jax"}):  # makes element ids deterministic
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()
