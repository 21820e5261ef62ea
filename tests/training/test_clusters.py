"""`train` on several devices and hosts, and with a work directory in a bucket."""

import contextlib
import importlib.util
import itertools
import json
import signal
import sys
import threading

import fsspec.config
import jax
import numpy as np
import pytest

from data_pipelines.datasets.shapes import make_shapes_dataset
from tests.helpers.processes import make_host_flags, wait_for_exit_codes
from tests.helpers.toy import STEPS, make_train_arguments
from tests.training.gcs_server import GcsServer
from tests.training.runs import (
    assert_same_gradients,
    call_after_each_step,
    delete_checkpoints_after,
    list_saved_steps,
    read_metric,
    share_gradient_functions,
    start_function,
    use_unrolled_run,
)
from vos_jax import InputError, load_weights
from vos_jax.cli import main
from vos_jax.runtime import distributed
from vos_jax.training import loop
from vos_jax.training.step import Trainer
from vos_jax.training.validation import Validator
from vos_jax.training.workdir import Workdir

pytestmark = pytest.mark.usefixtures("toy_network")

BUCKET_WORKDIR = "gs://test-bucket/run"
LOCK_URL, LOCK_NAME = f"{BUCKET_WORKDIR}/.lock", "run/.lock"
LOCAL_RUN_FLAGS = ["--config.checkpoint_every=1", f"--config.keep_checkpoints={STEPS}"]


@pytest.fixture
def gcs_server():
    if importlib.util.find_spec("gcsfs") is None:  # not imported: it reads the environment first
        pytest.skip("needs the gcs extra")
    with GcsServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        yield server
        server.shutdown()


def refuse_other_addresses(event, arguments):
    if event in ("socket.connect", "socket.getaddrinfo"):
        address = arguments[1] if event == "socket.connect" else arguments
        assert not isinstance(address, tuple) or address[0] == "127.0.0.1", address


def run_as_one_of_two_hosts():
    """The scenarios share two processes, because starting one takes longer than a scenario."""
    sys.addaudithook(refuse_other_addresses)
    local_directory, *arguments = sys.argv[1:]
    train_arguments = arguments[:-3]  # without the host flags, once connected
    share_gradient_functions(pytest.MonkeyPatch())
    assert main([*arguments, f"--workdir={local_directory}/local", *LOCAL_RUN_FLAGS]) == 0
    assert (jax.process_count(), jax.device_count()) == (2, 4)
    host = jax.process_index()

    with pytest.raises(InputError, match=r"host 1: .* all hosts share"):
        Workdir(f"{local_directory}/host-{host}")

    def run_out_of_memory():
        if host == 1:
            raise MemoryError("in validation")
        return False

    weights = load_weights(f"{local_directory}/local")
    dataset = make_shapes_dataset("val").select_sequences(("val-0", "val-2"))
    expected = (MemoryError, "^in valid") if host else (InputError, "host 1: MemoryError: in valid")
    with pytest.raises(expected[0], match=expected[1]):
        Validator.from_dataset(dataset).compute_scores(weights, run_out_of_memory)

    with pytest.MonkeyPatch.context() as patch:  # host 1 cannot read its fourth batch
        open_batches = loop._open_batches

        def open_failing_batches(*parameters):
            with contextlib.closing(open_batches(*parameters)) as batches:
                yield from itertools.islice(batches, 3 if host else None)
            raise InputError("an unreadable file")

        patch.setattr(loop, "_open_batches", open_failing_batches)
        assert main(train_arguments) == 1

    with pytest.MonkeyPatch.context() as patch:
        call_after_each_step(patch, lambda _: host and signal.raise_signal(signal.SIGTERM))
        assert main([*train_arguments, "--config.checkpoint_every=1"]) == 128 + signal.SIGTERM
    assert main(train_arguments) == 0

    # Host 1 fails inside a step, and must exit although host 0 waits in that step's collective.
    def run_step_out_of_memory(*_):
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory")

    distributed._EXIT_BARRIER_TIMEOUT_MS = 100
    train_arguments += [f"--workdir={local_directory}/failed", "--config.validation.dataset="]
    if host == 0:
        with pytest.raises(jax.errors.JaxRuntimeError, match="Gloo"):
            main(train_arguments)
        signal.raise_signal(signal.SIGTERM)  # JAX's preemption service would ignore it
    Trainer.make_parallel_step = lambda _: run_step_out_of_memory
    return main(train_arguments)


@use_unrolled_run
def test_four_devices_on_two_hosts_train_fail_stop_and_resume_together(
    reference_workdir, gcs_server, tmp_path, capfd
):
    arguments = [str(tmp_path), *make_train_arguments(BUCKET_WORKDIR, {"keep_checkpoints": 1})]
    environment = gcs_server.make_environment(tmp_path) | {"JAX_NUM_CPU_DEVICES": "2"}
    hosts = [
        start_function(run_as_one_of_two_hosts, [*arguments, *flags], **environment)
        for flags in make_host_flags()
    ]
    assert wait_for_exit_codes(*hosts) == [-signal.SIGTERM, 1]
    stdout, stderr = capfd.readouterr()
    assert stderr.count("error: out of memory") == 1 and not list_saved_steps(tmp_path / "failed")
    assert stderr.count("error: host 1: an unreadable file\n") == 2
    assert "resumed at step 3" in stdout and "stopped at step 5" in stdout
    assert f"finished at step {STEPS}: {BUCKET_WORKDIR}" in stdout

    assert_same_gradients(tmp_path / "local", reference_workdir)
    expected_score = pytest.approx(read_metric(reference_workdir, "validation/J")[0])
    assert read_metric(tmp_path / "local", "validation/J")[0] == expected_score
    gcs_server.download_objects("run/", workdir := tmp_path / "bucket")
    for name, tolerance in (("loss", 1e-3), ("validation/J&F", 0.1)):
        expected = read_metric(reference_workdir, name)
        np.testing.assert_allclose(read_metric(workdir, name), expected, atol=tolerance)
    scores = dict(read_metric(workdir, "validation/J&F"))
    assert list_saved_steps(workdir) == ([3, 6] if scores[3] > scores[6] else [6])
    for source in ("checkpoints/6", "weights.safetensors"):
        actual, expected = (
            load_weights(x / source).tensors() for x in (workdir, reference_workdir)
        )
        assert all(np.allclose(actual[name], x, atol=1e-3) for name, x in expected.items())
    assert list(workdir.glob("tensorboard/events.*")) and not (workdir / ".lock").exists()

    delete_checkpoints_after(workdir := tmp_path / "local", 2)
    assert main([*make_train_arguments(workdir), *LOCAL_RUN_FLAGS]) == 0  # on one device
    assert "resumed at step 2" in capfd.readouterr().out
    expected_losses = read_metric(reference_workdir, "loss")
    np.testing.assert_allclose(read_metric(workdir, "loss"), expected_losses, atol=1e-3)


@pytest.fixture
def bucket_lock(gcs_server, tmp_path, monkeypatch):
    """The `bucket_lock` module, with a short lease and with gcsfs directed to `gcs_server`."""
    environment = gcs_server.make_environment(tmp_path)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setitem(fsspec.config.conf, "gcs", json.loads(environment["FSSPEC_GCS"]))
    import gcsfs

    assert gcsfs.GCSFileSystem is gcsfs.core.GCSFileSystem, "imported before the variables were set"
    from vos_jax.training import bucket_lock

    monkeypatch.setattr(bucket_lock, "RENEWAL_INTERVAL_SECONDS", 0.05)
    return bucket_lock


def test_bucket_lock_excludes_a_second_run_until_released(bucket_lock, gcs_server):
    with contextlib.closing(bucket_lock.BucketLock(LOCK_URL)) as lock:
        with pytest.raises(
            InputError, match="another run is still writing to gs://test-bucket/run"
        ):
            bucket_lock.BucketLock(LOCK_URL)
        lock.verify_ownership()
    assert not gcs_server.objects
    bucket_lock.BucketLock(LOCK_URL).close()


def test_bucket_lock_of_a_killed_run_expires(bucket_lock, gcs_server, monkeypatch):
    monkeypatch.setattr(bucket_lock, "LEASE_TIMEOUT_SECONDS", 0.2)
    gcs_server.objects[LOCK_NAME] = (next(gcs_server.generations), b"never renewed")
    with contextlib.closing(bucket_lock.BucketLock(LOCK_URL)) as lock:
        lock.verify_ownership()


def test_run_that_lost_its_bucket_lock_neither_writes_nor_releases_it(bucket_lock, gcs_server):
    with contextlib.closing(bucket_lock.BucketLock(LOCK_URL)) as lock:
        with gcs_server.lock:
            gcs_server.objects[LOCK_NAME] = successor = (next(gcs_server.generations), b"successor")
        with pytest.raises(InputError, match="taken over by another run"):
            lock.verify_ownership()
    assert gcs_server.objects[LOCK_NAME] == successor


def test_bucket_without_gcsfs_is_a_one_line_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(InputError, match="pip install gcsfs"):
        Workdir(BUCKET_WORKDIR)
