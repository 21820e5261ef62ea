"""`segment` compiles the step in a thread, once, and only if it may have a step to run."""

import threading

import jax
import pytest

from tests.segmentation.helpers import LEFT, RIGHT, write_mask
from vos_jax.cli import main


@pytest.fixture
def compiling_threads():
    """Lists the name of the thread of each compilation of the step."""
    names = []

    def record_thread(event, _duration, fun_name="", **_):
        if event.endswith("backend_compile_duration") and "_run_step" in fun_name:
            names.append(threading.current_thread().name)

    jax.monitoring.register_event_duration_secs_listener(record_thread)
    yield names
    jax.monitoring.unregister_event_duration_listener(record_thread)


def test_the_first_step_uses_the_program_that_the_thread_compiles(run_segment, compiling_threads):
    write_mask("mask.png", LEFT + RIGHT)
    assert run_segment("--no-overlay", "--config.bank.usage_threshold=0.002") == 0  # a new model
    assert compiling_threads[0] == "compile_step"
    assert len(compiling_threads) == (1 if jax.default_backend() == "cpu" else 2)


def test_finished_results_start_no_compilation(run_segment, monkeypatch, capsys):
    assert run_segment("--no-overlay") == 0
    monkeypatch.delattr("vos_jax.Tracker.start_compilation")
    assert run_segment("--no-overlay") == 0
    assert "already done" in capsys.readouterr().out


def test_interrupted_process_exits_without_the_compiling_thread(
    run_segment, weights_path, monkeypatch
):
    def interrupt_command(*_):
        raise KeyboardInterrupt

    arguments = ["segment", "frames", "--mask=mask.png", "--output=out", "--weights", weights_path]
    exit_statuses, compilation_end = [], threading.Event()
    monkeypatch.setattr(jax.stages.Lowered, "compile", lambda _: compilation_end.wait())
    monkeypatch.setattr("vos_jax.segmentation.job.compute_frame_fingerprints", interrupt_command)
    monkeypatch.setattr("os._exit", exit_statuses.append)
    monkeypatch.setattr("sys.argv", ["vos-jax", *arguments])
    try:
        assert main(arguments) == 130 and not exit_statuses  # the caller's process continues
        main()
        assert exit_statuses == [130]
    finally:
        compilation_end.set()
