"""Several sequences at a time on one device."""

import time
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import jax
import numpy as np
import pytest

from tests.evaluation.commands import make_command
from tests.helpers.fake_datasets import read_results
from vos_jax import Model
from vos_jax.cli import main
from vos_jax.evaluation import device_sharing
from vos_jax.tracking import batching


def test_a_batch_gives_the_masks_of_one_sequence_at_a_time(workspace, tmp_path, monkeypatch):
    lane_counts, run_batched_step = [], batching.run_batched_step

    def count_lanes(model, variables, states, frames):
        lane_counts.append(len(set(map(id, states))))
        return run_batched_step(model, variables, states, frames)

    monkeypatch.setattr(batching, "run_batched_step", count_lanes)
    assert main(make_command(workspace, tmp_path, "--batch-size=2")) == 0
    actual, expected = (read_results(x / "masks") for x in (tmp_path, workspace / "reference"))
    assert actual.keys() == expected.keys()
    # A batched product may round differently, which can flip a pixel.
    assert max((actual[name] != expected[name]).sum() for name in expected) <= 2
    assert max(lane_counts) == 2 and sum(lane_counts) == 22 - 4


def test_a_failed_batch_ends_every_sequence(workspace, tmp_path, monkeypatch, capsys):
    def exhaust_memory(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED")

    monkeypatch.setattr(batching, "run_batched_step", exhaust_memory)
    assert main(make_command(workspace, tmp_path, "--batch-size=3")) == 1
    assert "out of memory" in capsys.readouterr().err


def test_an_incomplete_batch_does_not_wait_for_other_shapes_to_finish(monkeypatch):
    monkeypatch.setattr(batching, "get_batch_size", lambda model, state, size, _: size[0])
    monkeypatch.setattr(batching, "compiled_step", lambda *_: "single")
    monkeypatch.setattr(batching, "run_batched_step", lambda *_: ["padded", "padding"])
    monkeypatch.setattr(batching, "_MAX_OVERTAKING_BATCHES", 2)
    batcher, state = batching.StepBatcher(2), mock.Mock()

    def run_step(batch_size):
        images = jax.device_put(np.zeros((1, batch_size, 4, 3), np.uint8))
        return batcher.run_step(None, None, state, types.SimpleNamespace(images=images))

    with ThreadPoolExecutor(1) as executor, batcher.register_thread(), batcher.register_thread():
        future = executor.submit(run_step, 2)
        while not (batcher._pending or future.done()):
            time.sleep(0.001)
        assert run_step(1) == "single" and batcher._pending
        assert run_step(1) == "single"
        with batcher.register_thread():  # its exit polls the pending batches
            pass
        assert future.result(timeout=10) == "padded"


@pytest.mark.parametrize(
    ("name", "platform", "task_count", "frame_count", "expected"),
    [
        ("sam2", "tpu", 500, 130, 8),
        ("sam2", "tpu", 3, 5000, 3),
        ("sam2", "tpu", 30, 70, 1),
        ("sam2", "cpu", 500, 130, 1),
        ("paper", "tpu", 500, 130, 1),
    ],
)
def test_only_large_jobs_with_small_banks_are_batched(
    name, platform, task_count, frame_count, expected
):
    class Sequence(list):
        def frame(self, index):
            return types.SimpleNamespace(shape=(480, 854, 3))

    tasks = [types.SimpleNamespace(sequence=Sequence(range(frame_count)))] * task_count
    model, device = (
        Model.from_settings({"network.name": name}),
        types.SimpleNamespace(platform=platform),
    )
    assert device_sharing.choose_batch_size(model, tasks, [device]) == expected


def test_concurrent_sequences_divide_the_time_and_compilation_counts_apart(monkeypatch):
    now = [0.0]
    monkeypatch.setattr(device_sharing, "time", types.SimpleNamespace(perf_counter=lambda: now[0]))
    clock = device_sharing.SharedClock()
    with clock.measure_seconds() as read_first:
        now[0] += 1
        with clock.measure_seconds() as read_second:
            now[0] += 6
            assert read_second() == (3, 0)

        @jax.jit
        def trace_slowly(x):
            x = jax.jit(lambda y: y + 1)(x)  # the end of this trace must not end the outer one
            now[0] += 50
            return x

        trace_slowly(np.zeros(1))
        now[0] += 2
        assert read_first() == (6, 50)
