"""Atomic file writes."""

import contextlib
import os
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from data_pipelines.storage.ownership import require_local_path


@contextlib.contextmanager
def stage_atomic_write(path: str | os.PathLike[str]) -> Iterator[Path]:
    """Yields the path of a hidden temporary file, which replaces `path` if the block succeeds.

    Raises:
      InputError: if `path` is a URL, including one that `Path` has collapsed to "gs:/bucket".
    """
    path = require_local_path(path, "the output file")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with add_path_to_errors(path):
            yield partial_path
            partial_path.replace(path)
    except BaseException:
        partial_path.unlink(missing_ok=True)
        raise


def remove_partial_files(directory: Path, pattern: str) -> None:
    """Removes the temporary files that killed processes left for the names matching `pattern`."""
    for partial_path in directory.glob(f".{pattern}.[0-9]*.partial"):
        partial_path.unlink()


@contextlib.contextmanager
def add_path_to_errors(path: Path) -> Iterator[None]:
    """Sets the filename of an `OSError` to `path` if it has none (ENOSPC) or a temporary one."""
    try:
        yield
    except OSError as error:
        has_filename = error.filename and not str(error.filename).endswith(".partial")
        if has_filename or error.errno is None:
            raise
        raise OSError(error.errno, error.strerror, str(path)) from error


def write_file_atomically(path: str | os.PathLike[str], data: bytes) -> None:
    """Writes `data` to `path` completely or not at all, and creates the parent directory."""
    if "://" in os.fspath(path):  # writes to an object store are already atomic
        epath.Path(path).write_bytes(data)
    else:
        with stage_atomic_write(path) as partial_path:
            partial_path.write_bytes(data)
