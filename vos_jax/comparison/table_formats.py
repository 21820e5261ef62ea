"""Formats a table as plain text, CSV, Markdown or LaTeX, and escapes user input for each."""

import re
from collections.abc import Callable, Sequence

from vos_jax.comparison.estimates import Estimate
from vos_jax.comparison.tables import Cell, Table
from vos_jax.evaluation.reports import format_csv

_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    # Braces keep these from being parsed as arguments of a preceding \\, or as ligatures.
    | {character: f"{{{character}}}" for character in "[]*`"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "-": "-{}"}
)


def escape_unprintable(text: str) -> str:
    """Backslash-escapes line breaks, control characters and the surrogates of non-UTF-8 paths."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def format_text_table(table: Table) -> str:
    return "\n".join("  ".join(row).rstrip() for row in _align_cells(table, escape_unprintable))


def format_csv_table(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Returns only the first of `tables`, with columns for deviations and interval bounds."""
    table = tables[0]
    columns = []
    for name, cells in zip(table.header, table.columns, strict=True):
        split_cells = [_split_cell(cell) for cell in cells]
        for suffix in dict.fromkeys(["", *(key for fields in split_cells for key in fields)]):
            values = (fields.get(suffix, "") for fields in split_cells)
            columns.append([escape_unprintable(name) + suffix, *values])
    return format_csv(zip(*columns, strict=True), decimals=4)


def format_markdown_tables(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Returns pipe tables, followed by one paragraph for each of the `notes`."""
    return "\n\n".join([*map(_format_pipe_table, tables), *map(_escape_markdown, notes)]) + "\n"


def format_latex_tables(tables: Sequence[Table], notes: Sequence[str]) -> str:
    """Returns a booktabs `tabular` for each of `tables`, preceded by the `notes` as comments."""
    comments = [f"% {escape_unprintable(note)}" for note in ("Needs booktabs.", *notes)]
    return "\n".join([*comments, "\n\\par\\medskip\n".join(map(_format_tabular, tables)), ""])


def _format_pipe_table(table: Table) -> str:
    header, *body = _align_cells(table, _escape_markdown)
    delimiter_row = [
        "-" * max(len(name) - 1, 2) + (":" if _is_numeric_column(cells) else "-")
        for name, cells in zip(header, table.columns, strict=True)
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, delimiter_row, *body))


def _format_tabular(table: Table) -> str:
    rows = _align_cells(table, _escape_latex, _format_latex_number)
    header, *body = (rf"{' & '.join(row)} \\" for row in rows)
    alignment = "".join("r" if _is_numeric_column(cells) else "l" for cells in table.columns)
    lines = [rf"\begin{{tabular}}{{{alignment}}}", r"\toprule", header, r"\midrule", *body]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}"])


def _align_cells(
    table: Table, escape_text: Callable[[str], str], format_number: Callable[[Cell], str] = str
) -> list[list[str]]:
    """Returns the header and the rows as strings, padded to the width of each column."""

    def format_cell(cell: Cell) -> str:
        if cell is None:
            return ""
        return escape_text(cell) if isinstance(cell, str) else format_number(cell)

    columns = []
    for name, cells in zip(table.header, table.columns, strict=True):
        texts = [escape_text(name), *map(format_cell, cells)]
        width, pad_text = (
            max(map(len, texts)),
            str.rjust if _is_numeric_column(cells) else str.ljust,
        )
        columns.append([pad_text(text, width) for text in texts])
    return [list(row) for row in zip(*columns, strict=True)]


def _is_numeric_column(cells: Sequence[Cell]) -> bool:
    return not any(isinstance(cell, str) for cell in cells)


def _split_cell(cell: Cell) -> dict[str, str | float]:
    """Returns the CSV fields of `cell`, keyed by the suffix of their column names."""
    if not isinstance(cell, Estimate):
        return {} if cell is None else {"": escape_unprintable(str(cell))}
    low, high = cell.interval or (None, None)
    fields = {"": cell.value, " deviation": cell.deviation, " low": low, " high": high}
    return {suffix: value for suffix, value in fields.items() if value is not None}


def _escape_markdown(text: str) -> str:
    text = re.sub(r"[\\`*_\[\]|~$]", r"\\\g<0>", escape_unprintable(text))
    # Some renderers ignore a backslash before &, < and >, so these become HTML entities.
    # An ampersand that starts no entity, as in "J&F", is not escaped.
    text = re.sub(r"&(?=#?\w+;)", "&amp;", text).replace("<", "&lt;").replace(">", "&gt;")
    return re.sub(r"^#", r"\\#", text)


def _escape_latex(text: str) -> str:
    return escape_unprintable(text).translate(_LATEX_ESCAPES)


def _format_latex_number(cell: Cell) -> str:
    return "$" + str(cell).replace("±", r"\pm").replace(" [", r"\ [") + "$"
