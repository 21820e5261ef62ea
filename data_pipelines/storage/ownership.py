"""Exclusive ownership of a local output directory."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

from data_pipelines.errors import InputError
from data_pipelines.storage.locks import acquire_lock

# `Path` collapses "gs://bucket" to "gs:/bucket", and "gs://" to "gs:".
_URL_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]+):(?:/+|$)(.*)")


def require_local_path(path: str | os.PathLike[str], option: str) -> Path:
    """Returns `path` as a `Path`, unless it is a URL.

    Args:
      path: the option's value, as typed or after conversion to `Path`.
      option: the option's name for the error message, such as "--output".

    Raises:
      InputError: if `path` starts with a URL scheme, such as "gs://".
    """
    if match := _URL_PATTERN.match(os.fspath(path)):
        raise InputError(
            f"{option} must be a local path, not the URL {match[1]}://{match[2]}; "
            "write to a local directory and upload it, or mount the bucket"
        )
    return Path(path)


@contextlib.contextmanager
def lock_output_directory(directory: Path, lock_name: str | None = None) -> Iterator[None]:
    """Creates `directory` and locks it until the block exits or the process dies.

    Args:
      directory: a local directory.
      lock_name: the name of a file in `directory` to create and lock. NFS locks only files that are
        open for writing. By default the directory itself is locked, which creates no file.

    Raises:
      InputError: if `directory` is a file, or another run holds the lock.
    """
    if directory.exists() and not directory.is_dir():
        raise InputError(f"{directory} is a file, not a directory")
    directory.mkdir(parents=True, exist_ok=True)
    if lock_name is None:
        descriptor = os.open(directory, os.O_RDONLY)
    else:
        descriptor = os.open(directory / lock_name, os.O_WRONLY | os.O_CREAT, 0o666)
    try:
        acquire_lock(descriptor, f"another run is still writing to {directory}")
        yield
    finally:
        os.close(descriptor)
