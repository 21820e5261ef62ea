"""Scores as files and as a printed table. For DAVIS, the first two CSVs are its tool's."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path

from data_pipelines.storage.atomic import write_file_atomically
from vos_jax.evaluation.records import Record, write_record
from vos_jax.evaluation.scorers import get_scorer
from vos_jax.evaluation.scoring import ObjectScores, list_main_metrics, summarize_scores

_LINE_LENGTH = 100
_TABLES = ("global", "per-sequence", "per-frame", "extra")
SCORES = "scores.json"
# A key of `scores.json`. Release 0.2.0 lacks it, and numbered RGB objects in (R, G, B) order.
HAS_PALETTE_IDS = "has_palette_ids"


def write_scores(output_directory: Path, split: str, objects: list[ObjectScores]) -> Record:
    """Writes the CSVs and `scores.json`. Each replaces an earlier file atomically.

    Args:
      output_directory: the directory to write to.
      split: the split's name, which is part of each CSV's name.
      objects: the scores of all objects.

    Returns:
      The keys of `run.json` that hold the scores.
    """
    summary = summarize_scores(objects)
    official = {x: summary[x] for x in get_scorer(objects[0].scorer).columns if x in summary}
    extra = {name: value for name, value in summary.items() if name not in official}
    metric_names = (name for scores in objects for name in scores.metrics | scores.requested)
    columns = dict.fromkeys(["J-Mean", "F-Mean", *metric_names])
    per_object = [
        (_format_object_name(scores), *(values.get(name, "") for name in columns))
        for scores, values in zip(objects, map(ObjectScores.summarize, objects), strict=True)
    ]
    per_frame = [
        (_format_object_name(scores), *row)
        for scores in objects
        for row in zip(scores.frames, scores.j, scores.f, strict=True)
    ]
    global_path, sequence_path, frame_path, extra_path, json_path = list_score_files(
        output_directory, split
    )
    _write_csv(global_path, [official.keys(), official.values()])
    _write_csv(sequence_path, [("Sequence", *columns), *per_object])
    _write_csv(frame_path, [("Sequence", "Frame", "J", "F"), *per_frame], decimals=6)
    if extra:
        _write_csv(extra_path, [extra.keys(), extra.values()])
    else:
        extra_path.unlink(missing_ok=True)
    rows = [vars(scores) for scores in objects]
    write_record(json_path, {"summary": summary, "objects": rows, HAS_PALETTE_IDS: True})
    main_metrics = list_main_metrics(objects)
    return {"scores": summary, "headline": main_metrics[0], "main_metrics": main_metrics}


def list_score_files(output_directory: Path, split: str) -> list[Path]:
    """Returns every path that `write_scores` may write."""
    name = split.replace("/", "_")
    return [
        *(output_directory / f"{table}_results-{name}.csv" for table in _TABLES),
        output_directory / SCORES,
    ]


def format_summary(summary: dict[str, float]) -> str:
    """Returns pairs of aligned lines: the names and the values."""
    lines = ["", ""]
    for name, value in summary.items():
        width = max(len(name), 6) + 2
        if len(lines[-2]) + width > _LINE_LENGTH:
            lines += ["", ""]
        lines[-2:] = f"{lines[-2]}{name:>{width}}", f"{lines[-1]}{value:{width}.3f}"
    return "\n".join(line[2:] for line in lines)


def format_csv(rows: Iterable[Iterable[object]], decimals: int = 3) -> str:
    """Returns `rows` as CSV. A cell is a number, or a string that is escaped for spreadsheets."""
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        [_escape_formula(cell) if isinstance(cell, str) else f"{cell:.{decimals}f}" for cell in row]
        for row in rows
    )
    return text.getvalue()


def _format_object_name(scores: ObjectScores) -> str:
    return f"{scores.sequence}_{scores.name or scores.id}"


def _write_csv(path: Path, rows: Iterable[Iterable[object]], decimals: int = 3) -> None:
    write_file_atomically(path, format_csv(rows, decimals).encode(errors="surrogateescape"))


def _escape_formula(name: str) -> str:
    """Prevents a spreadsheet from evaluating a name such as "=1+1" as a formula."""
    return f"'{name}" if name.lstrip().startswith(("=", "+", "-", "@")) else name
