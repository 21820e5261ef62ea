from pathlib import Path

import pytest

from tests.export.helpers import FRAMES, write_results
from tests.helpers.media import save_frames
from vos_jax.cli import main


@pytest.fixture
def run_export(tmp_path, monkeypatch):
    """Runs the command in a directory that contains `frames/` and its results, `out/`."""
    monkeypatch.chdir(tmp_path)
    save_frames(Path("frames"), FRAMES)
    write_results()

    def run_command(format_name, output, *options):
        return main(["export", "out", "--format", format_name, "--output", output, *options])

    return run_command
