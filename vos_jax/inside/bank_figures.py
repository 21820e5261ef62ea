"""Figures of the bank: its entries, one frame's update (the paper's Figure 2), and its history."""

from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from data_pipelines.errors import InputError
from vos_jax.inside.style import BLUE, DARK_BLUE, LIGHT_BLUE, ORANGE, RED, create_figure
from vos_jax.inside.tracing import Snapshot

_AGE_LABEL = "Age in frames"
_MAX_BIN_COUNT = 300  # of a histogram over frames, for any video length


def draw_bank(snapshot: Snapshot, object_id: int | None = None) -> Figure:
    """Plots an object's entries by age and, if the policy records it, their usage.

    Args:
      snapshot: from `trace`.
      object_id: by default the first object; 0 is the background, if the network has a slot for it.
    """
    object_id = snapshot.resolve_object_id(object_id)
    entries = snapshot.banks[object_id]
    title = (
        f"{_format_object(object_id)}: {len(entries.age):,} entries after frame {snapshot.index}"
    )
    panel_count = 1 if entries.usage is None else 3
    figure = create_figure(max(4.4 * panel_count, 6), 3.8, title)
    age_axes, *usage_axes = figure.subplots(1, panel_count, squeeze=False)[0]
    edges = _compute_bin_edges(entries.age.max(initial=0))
    age_axes.hist(
        [entries.age[entries.given], entries.age[~entries.given]],
        edges.tolist(),
        stacked=True,
        color=[ORANGE, BLUE],
        label=["input mask", "predicted"],
    )
    age_axes.margins(y=0.2)
    age_axes.legend(frameon=False, ncols=2, loc="upper center")
    _label_axes(age_axes, "Ages", _AGE_LABEL, "Entries")
    if entries.usage is not None:
        by_age_axes, by_cell_axes = usage_axes
        usage_rates = entries.usage / np.maximum(entries.age, 1)  # the eviction priority
        entry_counts = np.maximum(np.histogram(entries.age, edges)[0], 1)
        mean_rates = np.histogram(entries.age, edges, weights=usage_rates)[0] / entry_counts
        by_age_axes.stairs(mean_rates, edges, fill=True, color=BLUE)
        _label_axes(by_age_axes, "Usage by age", _AGE_LABEL, "An entry's mean usage per frame")
        cell_rates = np.bincount(entries.position, usage_rates, np.prod(snapshot.grid))
        image = by_cell_axes.imshow(cell_rates.reshape(snapshot.grid), cmap="magma", vmin=0)
        figure.colorbar(image, by_cell_axes.inset_axes((1.03, 0, 0.04, 1)), label="Usage per frame")
        by_cell_axes.set(title="Usage by grid cell", xticks=[], yticks=[])
    return figure


def draw_bank_update(snapshot: Snapshot, object_id: int | None = None) -> Figure:
    """Plots an object's kept, merged, appended and evicted entries, before and after a frame.

    Args:
      snapshot: from `trace`, with a `close_up`.
      object_id: by default the first object; 0 is the background, if the network has a slot for it.
    """
    object_id = snapshot.resolve_object_id(object_id)
    update = snapshot.require_close_up().updates[object_id]
    title = f"{_format_object(object_id)}: the bank update of frame {snapshot.index}"
    figure = create_figure(12, 5.4, title)
    before_axes, after_axes = figure.subplots(1, 2, sharex=True, sharey=True)
    layers = [
        (before_axes, update.kept, LIGHT_BLUE, "kept"),
        (before_axes, update.evicted, ORANGE, "to be evicted"),
        (before_axes, update.merged_from, DARK_BLUE, "merge targets"),
        (after_axes, update.kept, LIGHT_BLUE, "kept"),
        (after_axes, update.appended, RED, "appended"),
        (after_axes, update.merged_to, DARK_BLUE, "moved by a merge"),
    ]
    for axes, points, color, name in layers:
        label = f"{len(points):,} {name}"
        axes.scatter(*points.T, s=7, color=color, linewidths=0, label=label, rasterized=True)
    segments = np.stack([update.merged_from, update.merged_to], 1)
    after_axes.add_collection(LineCollection(list(segments), color="black", linewidth=0.5))
    for axes, title in ((before_axes, "Before"), (after_axes, "After")):
        axes.set(title=title, xticks=[], yticks=[])
        axes.legend(
            loc="upper center", bbox_to_anchor=(0.5, 0), ncols=3, frameon=False, markerscale=3
        )
    return figure


def draw_bank_history(snapshots: Iterable[Snapshot]) -> Figure:
    """Plots the bank's size, merges, evictions and source frames over time, summed over slots.

    Args:
      snapshots: from `trace`. Only counts are retained, so this may be a long generator.
    """
    history = [
        (snapshot.index, snapshot.counts, _count_entries_by_source_frame(snapshot))
        for snapshot in snapshots
    ]
    if not history:
        raise InputError(
            "there are no snapshots to draw; `trace` returns a generator, so store its items in "
            "a list to use them twice"
        )
    frame_indices, counts_by_frame, sources_by_frame = zip(*history, strict=True)
    figure = create_figure(13.2, 3.8, "The bank over time")
    size_axes, update_axes, source_axes = figure.subplots(1, 3)
    sizes = [counts["size"] for counts in counts_by_frame]
    size_axes.plot(frame_indices, sizes, color=BLUE, linewidth=2)
    size_axes.set_ylim(bottom=0)
    _label_axes(size_axes, "Size", "Frame", "Entries")
    for name, color in (("evicted", ORANGE), ("expired", "gray"), ("merged", DARK_BLUE)):
        values = [counts[name] for counts in counts_by_frame]
        update_axes.plot(frame_indices, values, color=color, label=name, drawstyle="steps-mid")
    update_axes.set_ylim(0, 1.15 * max(update_axes.get_ylim()[1], 1))
    update_axes.legend(frameon=False, ncols=2, loc="upper center")
    _label_axes(update_axes, "Merges and evictions", "Frame", "Entries")
    edges = _compute_bin_edges(max(frame_indices))
    histograms = np.array(
        [np.histogram(sources, edges, weights=counts)[0] for sources, counts in sources_by_frame]
    )
    mesh = source_axes.pcolormesh(
        frame_indices, (edges[:-1] + edges[1:]) / 2, histograms.T, cmap="Blues", rasterized=True
    )
    figure.colorbar(mesh, label="Entries")
    _label_axes(source_axes, "Entries by source frame", "Frame", "Source frame")
    source_axes.yaxis.set_major_locator(MaxNLocator("auto", integer=True))
    return figure


def _count_entries_by_source_frame(snapshot: Snapshot) -> tuple[np.ndarray, np.ndarray]:
    """Returns the indices of the frames that have entries in the bank, and their entry counts."""
    ages = np.concatenate([np.zeros(0, int), *(bank.age for bank in snapshot.banks.values())])
    return np.unique(snapshot.index - ages, return_counts=True)


def _compute_bin_edges(max_value: int) -> np.ndarray:
    """Returns the edges of bins of equal integer width that cover 0 to `max_value`."""
    bin_width = max_value // _MAX_BIN_COUNT + 1
    return np.arange(0, max_value + bin_width + 1, bin_width) - 0.5


def _format_object(object_id: int) -> str:
    return f"Object {object_id}" if object_id else "Background"


def _label_axes(axes: Axes, title: str, x_label: str, y_label: str) -> None:
    axes.set(title=title, xlabel=x_label, ylabel=y_label)
    axes.spines[["top", "right"]].set_visible(False)
    axes.xaxis.set_major_locator(MaxNLocator("auto", integer=True))
