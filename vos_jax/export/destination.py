"""Moves a complete export into place. In a directory, it replaces only an earlier export."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from data_pipelines.errors import InputError, prefix_errors
from data_pipelines.storage.atomic import add_path_to_errors, write_file_atomically
from data_pipelines.storage.ownership import lock_output_directory
from data_pipelines.storage.versioning import StoredFormat

_FORMAT = StoredFormat("export listing")
_LISTING = ".vos-jax-export"  # JSON, without the suffix by which readers find annotation files
_STAGING_PREFIX = ".vos-jax-export-"


def check_destination(path: Path, is_directory: bool, overwrite: bool) -> None:
    """Raises InputError if an export to `path` would replace something unasked.

    Args:
      path: the value of `--output`.
      is_directory: whether the format is a directory, and not one file.
      overwrite: whether a file, or a directory that holds an export, may be replaced.
    """
    if not path.exists():
        return
    if path.is_dir() != is_directory:
        kinds = ("a file", "a directory")
        raise InputError(
            f"{path} is {kinds[path.is_dir()]}, but this format is {kinds[is_directory]}"
        )
    if is_directory and not _read_listing(path):
        if any(not entry.name.startswith(".") for entry in path.iterdir()):
            raise InputError(f"{path} has files that export did not write: choose another --output")
    elif not overwrite:
        raise InputError(f"{path} exists: choose another --output, or pass --overwrite")


def check_inputs_unlisted(directory: Path, input_paths: Iterable[Path]) -> None:
    """Raises InputError if the earlier export in `directory` has a file of `input_paths`."""
    resolved_paths = {path.resolve() for path in input_paths}
    for name in sorted(_read_listing(directory)):
        path = (directory / name).resolve()
        if not resolved_paths.isdisjoint((path, *path.parents)) and path.exists():
            raise InputError(f"{directory / name} is an input of segment: choose another --output")


@contextlib.contextmanager
def stage_directory(path: Path) -> Iterator[Path]:
    """Yields an empty directory, whose files replace the export in `path` if the block succeeds."""
    with lock_output_directory(path), add_path_to_errors(path):
        for leftover_directory in path.glob(f"{_STAGING_PREFIX}*"):  # of a killed export
            shutil.rmtree(leftover_directory)
        with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=path) as staging_directory:
            yield Path(staging_directory)
            _commit_files(Path(staging_directory), path)


def _commit_files(staging_directory: Path, directory: Path) -> None:
    new_names, old_names = _list_files(staging_directory), _read_listing(directory)
    existing_names = _list_files(directory)
    if foreign_names := (new_names & existing_names) - old_names:
        raise InputError(f"{directory / min(foreign_names)} was not written by export: move it")
    _write_listing(directory, old_names | new_names)  # so that a kill leaves no unlisted file
    for name in sorted(new_names):
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.move(staging_directory / name, directory / name)
    for name in (old_names & existing_names) - new_names:
        (directory / name).unlink()
        for parent in Path(name).parents[:-1]:
            with contextlib.suppress(OSError):  # it is not empty
                (directory / parent).rmdir()
    _write_listing(directory, new_names)


def _list_files(directory: Path) -> set[str]:
    return {x.relative_to(directory).as_posix() for x in directory.rglob("*") if not x.is_dir()}


def _read_listing(directory: Path) -> set[str]:
    """Returns the relative paths of the files that an export wrote in `directory`."""
    path = directory / _LISTING
    if not path.exists():
        return set()
    with prefix_errors(str(path)):
        try:
            content = json.loads(path.read_bytes())
        except ValueError:
            content = None  # reported as a record without a version
        return set(_FORMAT.migrate_record(content).get("files", ()))


def _write_listing(directory: Path, names: Iterable[str]) -> None:
    record = _FORMAT.add_version({"files": sorted(names)})
    write_file_atomically(directory / _LISTING, json.dumps(record).encode())
