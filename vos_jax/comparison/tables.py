"""Builds the tables of a comparison, independently of the output format."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from vos_jax.comparison.caveats import find_overlapping_sequences
from vos_jax.comparison.estimates import Estimate, estimate_mean
from vos_jax.comparison.pairing import Comparison, Row
from vos_jax.comparison.runs import BANK_EVENTS

type Cell = str | int | Estimate | None  # a string is unescaped user input; None is a missing value


class Table(NamedTuple):
    header: list[str]
    rows: list[list[Cell]]

    @property
    def columns(self) -> list[tuple[Cell, ...]]:
        return list(zip(*self.rows, strict=True))


def format_metric_name(metric: str) -> str:
    """Returns the column name of a key of `summarize_scores`."""
    return metric.removesuffix("-Mean")


def build_summary_table(comparison: Comparison) -> Table:
    """Returns the means of each row of `comparison`. Empty columns are omitted."""
    rows, metrics = comparison.rows, comparison.metrics
    seed_counts = [len(row.runs) for row in rows]
    measurements = [_summarize_logs(row) for row in rows]
    columns: dict[str, Sequence[Cell]] = {
        "Run": [row.name for row in rows],
        "Seeds": seed_counts if max(seed_counts) > 1 else [],
        "Sequences trained on": [
            len(find_overlapping_sequences(row.runs, "trained_on")) or None for row in rows
        ],
        **{format_metric_name(key): [row.summary.get(key) for row in rows] for key in metrics},
        **{name: [values[name] for values in measurements] for name in measurements[0]},
        f"{format_metric_name(metrics[0])} difference": comparison.differences,
    }
    columns = {name: cells for name, cells in columns.items() if any(cells)}
    return Table(list(columns), [list(cells) for cells in zip(*columns.values(), strict=True)])


def build_object_table(comparison: Comparison, has_all_metrics: bool = True) -> Table:
    """Returns each object's scores in every row, and the range of the first metric over the rows.

    Args:
      comparison: the runs.
      has_all_metrics: whether to include every metric of `Row.object_scores`, or only the first.
    """
    rows = comparison.rows
    metrics = list(rows[0].object_scores)[: None if has_all_metrics else 1]
    column_names = [f"{row.name} {format_metric_name(key)}" for row in rows for key in metrics]
    columns = [row.object_scores[metric] for row in rows for metric in metrics]
    if len(rows) > 1:
        column_names.append(f"{format_metric_name(metrics[0])} range")
        columns.append(np.ptp([row.object_scores[metrics[0]] for row in rows], axis=0))
    table_rows: list[list[Cell]] = [
        [scores.sequence, scores.name or scores.id, *map(Estimate, values)]
        for scores, values in zip(comparison.objects, np.transpose(columns).tolist(), strict=True)
    ]
    return Table(["Sequence", "Object", *column_names], table_rows)


def build_settings_table(comparison: Comparison) -> Table:
    """Returns the settings that differ among the rows that record their section, such as `bank`."""
    settings_by_row = [_format_row_settings(row) for row in comparison.rows]
    sections_by_row = [set(map(_get_section, settings)) for settings in settings_by_row]
    table_rows: list[list[Cell]] = []
    for name in dict.fromkeys(name for settings in settings_by_row for name in settings):
        values = [settings.get(name) for settings in settings_by_row]
        recorded_values = {
            value
            for value, sections in zip(values, sections_by_row, strict=True)
            if _get_section(name) in sections
        }
        if len(recorded_values) > 1:
            table_rows.append([name, *values])
    return Table(["Setting", *(row.name for row in comparison.rows)], table_rows)


def _summarize_logs(row: Row) -> dict[str, Estimate | None]:
    """Returns the throughput and the bank's statistics, by column name."""

    def estimate_column(values: list[float], decimals: int) -> Estimate | None:
        return estimate_mean(values)._replace(decimals=decimals) if values else None

    def count_events(name: str) -> list[float]:
        return row.compute_frame_means(lambda log: (log.bank_events or {}).get(name))

    frame_seconds = row.compute_frame_means(lambda log: log.seconds)
    return {
        "Frames/s": estimate_column([1 / seconds for seconds in frame_seconds], 2),
        "Bank size": estimate_column(row.compute_frame_means(lambda log: sum(log.bank_sizes)), 0),
        **{f"{name.title()}/frame": estimate_column(count_events(name), 1) for name in BANK_EVENTS},
    }


def _get_section(setting_name: str) -> str:
    return setting_name.partition(".")[0]


def _format_row_settings(row: Row) -> dict[str, str]:
    """Returns each setting's distinct values over the runs of `row`, separated by commas."""
    values_by_name: dict[str, list[str]] = {}
    for run in row.runs:
        for name, value in (run.settings | run.environment | {"root": run.dataset.root}).items():
            values_by_name.setdefault(name, []).append(_format_setting_value(value))
    return {name: ", ".join(dict.fromkeys(values)) for name, values in values_by_name.items()}


def _format_setting_value(value: Any) -> str:
    """Returns `value` in the syntax of `--config.<setting>=VALUE`."""
    if isinstance(value, list):
        return ",".join(map(_format_setting_value, value)) or "()"
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)
