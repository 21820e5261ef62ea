"""Renders the HTML report as one self-contained file."""

import base64
from pathlib import Path

import jinja2

from vos_jax.comparison import charts, tables
from vos_jax.comparison.estimates import RESAMPLE_COUNT
from vos_jax.comparison.frame_overlays import FrameOverlays
from vos_jax.comparison.pairing import Comparison


def render_page(comparison: Comparison, overlays: list[FrameOverlays]) -> str:
    """Returns the report's HTML, with the charts and the `overlays` embedded as data URLs."""
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["base64"] = lambda data: base64.b64encode(data).decode()
    rows = comparison.rows
    difference_bounds = [
        bound
        for difference in comparison.differences
        if difference
        for bound in difference.interval or (difference.value,)
    ]
    return environment.get_template("report.html").render(
        comparison=comparison,
        get_row_color=charts.get_row_color,
        resample_count=RESAMPLE_COUNT,
        max_difference=max([0.1, *map(abs, difference_bounds)]),
        summary=tables.build_summary_table(comparison),
        settings=tables.build_settings_table(comparison),
        objects=tables.build_object_table(comparison),
        summary_metrics=[*map(tables.format_metric_name, comparison.metrics)],
        metrics=[*map(tables.format_metric_name, rows[0].object_scores)],
        score_chart=charts.render_score_chart(rows),
        bank_size_chart=charts.render_bank_size_chart(rows),
        sparklines=[
            [charts.format_sparkline_points(scores.mean(0)) for scores in paired_scores]
            for paired_scores in zip(*(row.frame_scores for row in rows), strict=True)
        ],
        overlays=overlays,
    )
