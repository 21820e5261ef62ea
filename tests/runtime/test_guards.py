"""Guards for URLs, mixed batches and a missing CPU backend. No test here compiles a program."""

import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

from data_pipelines.errors import InputError
from data_pipelines.storage.atomic import stage_atomic_write, write_file_atomically
from vos_jax.cli import main
from vos_jax.tracking import batching


def test_a_url_never_becomes_a_local_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match="not the URL gs://bucket/cache/file"):
        write_file_atomically(Path("gs://bucket/cache") / "file", b"")
    with pytest.raises(InputError, match="not the URL"), stage_atomic_write("gs://bucket/a.mp4"):
        pass
    assert not list(tmp_path.iterdir())
    write_file_atomically("12:30/gs:/file", b"data")
    assert Path("12:30/gs:/file").read_bytes() == b"data"


@pytest.mark.parametrize("second_dtype", [np.uint8, np.float32])
def test_a_batch_has_one_image_dtype(monkeypatch, second_dtype):
    def list_dtypes(model, variables, states, views):
        return [{x.images.dtype for x in views}] * len(views)

    monkeypatch.setattr(batching, "run_batched_step", list_dtypes)
    monkeypatch.setattr(batching, "get_batch_size", lambda *_: 2)
    batcher, state = batching.StepBatcher(2), mock.Mock()
    registrations = [batcher.register_thread() for _ in range(2)]

    def run_step(registration, dtype):
        views = types.SimpleNamespace(images=jax.device_put(np.zeros((1, 4, 4, 3), dtype)))
        try:
            return batcher.run_step(None, None, state, views)
        finally:
            registration.__exit__(None, None, None)

    for registration in registrations:  # before either step, so that the first waits for the second
        registration.__enter__()
    with ThreadPoolExecutor(2) as executor:
        results = list(executor.map(run_step, registrations, [np.uint8, second_dtype]))
    assert results == [{np.dtype(np.uint8)}, {np.dtype(second_dtype)}]


def test_check_explains_a_missing_cpu_backend(monkeypatch, capsys):
    devices = jax.local_devices()

    def list_devices(backend=None):
        if backend == "cpu":
            raise RuntimeError("Unknown backend cpu. Available backends are ['cuda']")
        return devices

    monkeypatch.setattr(jax, "local_devices", list_devices)
    assert main(["check", "--quick"]) == 1
    output = capsys.readouterr()
    assert "jaxlib" in output.out and "JAX_PLATFORMS excludes" in output.err
