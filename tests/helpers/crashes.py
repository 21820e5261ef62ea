"""The states in which SIGKILL can leave an output directory."""

import contextlib
import os
import shutil

import pytest


@contextlib.contextmanager
def record_snapshots(directory, staging_name):
    """Yields a list of copies of `directory`, one from before each rename or removal in the block.

    Writes into the subdirectory `staging_name` are skipped.
    """
    snapshots = []

    def wrap_function(function):
        def copy_and_call(*paths, **options):
            if f"{staging_name}/" not in str(paths[-1]):
                destination = directory.with_name(f"snapshot_{len(snapshots)}")
                snapshots.append(shutil.copytree(directory, destination))
            return function(*paths, **options)

        return copy_and_call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("rename", "replace", "rmdir", "unlink"):
            patch.setattr(os, name, wrap_function(getattr(os, name)))
        yield snapshots
