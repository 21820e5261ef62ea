import errno

import pytest

import vos_jax
from data_pipelines.storage.atomic import write_file_atomically
from tests.helpers.media import save_frames
from tests.segmentation.helpers import FRAMES, LEFT, fill_prompt, read_tree, write_mask
from tests.segmentation.shift_network import ShiftNetwork
from vos_jax.cli import main
from vos_jax.diagnostics.seeded import make_seeded_weights
from vos_jax.networks import NETWORKS
from vos_jax.segmentation.checkpointing import SegmentationCheckpointer


@pytest.fixture(scope="module")
def weights_path(tmp_path_factory):
    """Seeded weights of `ShiftNetwork`, which is registered while the module's tests run."""
    path = tmp_path_factory.mktemp("weights") / "shift.safetensors"
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(NETWORKS._classes, ShiftNetwork.name, ShiftNetwork)
        model = vos_jax.Model.from_settings({"network.name": ShiftNetwork.name})
        vos_jax.save_weights(make_seeded_weights(model), path)
        yield str(path)


@pytest.fixture
def run_segment(tmp_path, monkeypatch, weights_path):
    """Runs the command in a directory that contains `frames/` and `mask.png`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("vos_jax.cli.segment.enable_compile_cache", lambda: None)
    save_frames(tmp_path / "frames", FRAMES)
    write_mask("mask.png", LEFT)

    def run_command(*options, video="frames", mask="mask.png", output="out", weights=weights_path):
        mask_option = ["--mask", mask] if mask else []
        paths = [video, *mask_option, "--output", output, "--weights", weights]
        return main(["segment", *paths, *options])

    return run_command


@pytest.fixture
def tracker_inputs(monkeypatch):
    """Lists the (frame, input) of each step. A prompt is tracked as its filled box and points."""
    steps = []

    class RecordingTracker(vos_jax.Tracker):
        def track(self, pairs):
            ((frame, inputs, absent),) = pairs
            steps.append((frame, inputs))
            if isinstance(inputs, dict):
                inputs = {key: fill_prompt(value) for key, value in inputs.items()}
            return super().track([(frame, inputs, absent)])

    monkeypatch.setattr("vos_jax.segmentation.job.Tracker", RecordingTracker)
    return steps


@pytest.fixture
def assert_cli_error(run_segment, capsys):
    """Asserts that the command fails with one line, before it loads weights or writes anything."""

    def assert_error(message, *options, **paths):
        expected_tree = read_tree()
        capsys.readouterr()
        assert run_segment(*options, **{"weights": "missing.safetensors"} | paths) == 1
        (line,) = capsys.readouterr().err.splitlines()
        assert message in line
        assert read_tree() == expected_tree

    return assert_error


@pytest.fixture
def interrupt_run(run_segment, monkeypatch, capsys):
    """Runs the command with a checkpoint after each frame, on a disk that is full at one file."""

    def run_until_disk_full(failing_name, *options, **paths):
        def write_or_fail(path, data):
            if path.as_posix().endswith(failing_name):
                raise OSError(errno.ENOSPC, "No space left on device", str(path))
            write_file_atomically(path, data)

        with monkeypatch.context() as patch:
            patch.setattr(SegmentationCheckpointer, "_is_save_due", lambda _: True)
            patch.setattr("vos_jax.segmentation.directory.write_file_atomically", write_or_fail)
            assert run_segment(*options, **paths) == 1
        assert failing_name in capsys.readouterr().err.splitlines()[-1]

    return run_until_disk_full
