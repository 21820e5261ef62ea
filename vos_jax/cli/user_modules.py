"""Imports the user's files, for `--import` and `--config`."""

import importlib
import sys
from pathlib import Path

from data_pipelines.errors import InputError

_imported_sources: dict[Path, bytes] = {}  # each file's content when this process imported it


def import_file(path: Path) -> None:
    """Imports `path` as the module `path.stem`, so that configs and worker processes can too."""
    if path.suffixes != [".py"] or not path.is_file():
        raise InputError(f"--import needs an existing file named like NAME.py, not {path}")
    if _imported_sources.setdefault(path.resolve(), source := path.read_bytes()) != source:
        raise InputError(f"{path} has been edited since it was imported; restart the kernel")
    add_parent_to_import_path(path)
    module_path = getattr(importlib.import_module(path.stem), "__file__", None)
    if not module_path or not path.samefile(module_path):
        raise InputError(f"another module is named {path.stem!r}; rename {path}")


def add_parent_to_import_path(path: Path) -> None:
    """Appends the directory of `path` to `sys.path`: last, so that it shadows no library."""
    if (directory := str(path.parent.resolve())) not in sys.path:
        sys.path.append(directory)
