"""Writes the report and its exports, and replaces only files that `compare` wrote.

The report's first line lists the checksums of its exports, so an edited export is not replaced.
"""

import dataclasses
import zlib
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.storage.atomic import write_file_atomically
from data_pipelines.storage.ownership import require_local_path
from vos_jax.comparison import table_formats, tables
from vos_jax.comparison.pairing import Comparison

_FORMATTERS = {
    ".csv": table_formats.format_csv_table,
    ".md": table_formats.format_markdown_tables,
    ".tex": table_formats.format_latex_tables,
}
_SIGNATURE_PREFIX = b"<!-- vos-jax compare, version 1, exports:"


@dataclasses.dataclass(frozen=True)
class OutputFiles:
    """The files of one comparison.

    Attributes:
      report_path: the HTML report.
      export_paths: the summary tables. Each has an object table beside it, `<stem>-objects`.
    """

    report_path: Path
    export_paths: list[Path]

    @property
    def paths(self) -> list[Path]:
        object_table_paths = map(_get_object_table_path, self.export_paths)
        return [self.report_path, *self.export_paths, *object_table_paths]

    def check_paths(self, overwrite: bool) -> None:
        """Raises InputError for an invalid path or, unless `overwrite`, an unrelated file."""
        require_local_path(self.report_path, "--output")
        if self.report_path.suffix.lower() not in (".html", ".htm"):
            raise InputError(f"--output must be an .html file, not {self.report_path}")
        for path in self.export_paths:
            require_local_path(path, "--export")
            if path.suffix.lower() not in _FORMATTERS:
                raise InputError(f"--export takes {', '.join(_FORMATTERS)} files, not {path}")
        resolved_paths = [path.resolve() for path in self.paths]
        for path in resolved_paths:
            if resolved_paths.count(path) > 1:
                raise InputError(f"{path} would be written twice; change --export")
            if path.is_dir():
                raise InputError(f"cannot write {path}: it is a directory")
            ancestor = next(parent for parent in path.parents if parent.exists())
            if not ancestor.is_dir():
                raise InputError(f"cannot write {path}: {ancestor} is not a directory")
            if path.exists() and not overwrite and not self._is_previous_output(path):
                raise InputError(
                    f"{path} was not written by this comparison, or has been edited: "
                    "choose another name, or pass --overwrite"
                )

    def write_files(self, comparison: Comparison, page: str) -> None:
        """Writes the HTML `page` and the tables of `comparison`, each file atomically."""
        exports, notes = {}, [comparison.scope, *comparison.notes]
        summary = tables.build_summary_table(comparison)
        settings = tables.build_settings_table(comparison)
        main_tables = [summary, settings] if settings.rows else [summary]
        for path in self.export_paths:
            suffix = path.suffix.lower()
            format_tables = _FORMATTERS[suffix]
            exports[path] = format_tables(main_tables, notes).encode()
            # Separate J and F columns would exceed the page width in Markdown and LaTeX.
            object_table = tables.build_object_table(comparison, has_all_metrics=suffix == ".csv")
            exports[_get_object_table_path(path)] = format_tables([object_table], notes).encode()
        checksums = b" ".join(map(_compute_checksum, exports.values()))
        signature = b"%s %s -->\n" % (_SIGNATURE_PREFIX, checksums)
        write_file_atomically(self.report_path, signature + page.encode(errors="backslashreplace"))
        for path, content in exports.items():
            write_file_atomically(path, content)

    def _is_previous_output(self, path: Path) -> bool:
        """Returns whether `path` is an existing report, or an unedited export of that report."""
        if not self.report_path.is_file():
            return False
        with self.report_path.open("rb") as file:
            signature = file.readline()
        return signature.startswith(_SIGNATURE_PREFIX) and (
            path == self.report_path.resolve() or _compute_checksum(path.read_bytes()) in signature
        )


def _get_object_table_path(export_path: Path) -> Path:
    return export_path.with_stem(f"{export_path.stem}-objects")


def _compute_checksum(content: bytes) -> bytes:
    return b"%08x" % zlib.crc32(content)
