"""The arguments with which hosts connect, and their compilation cache. Nothing here connects."""

import socket
from unittest import mock

import jax
import pytest

from vos_jax.runtime.compile_cache import enable_compile_cache
from vos_jax.runtime.distributed import initialize_distributed

HOST_ADDRESSES = {"node0": "10.1.2.3", "debian-host": "127.0.1.1"}


@pytest.fixture
def jax_config(monkeypatch):
    """The values that were passed to `jax.config.update`, which is not called."""
    values = {}
    monkeypatch.setattr(jax.config, "update", values.__setitem__)
    return values


@pytest.fixture
def jax_initialize(monkeypatch, jax_config):
    def resolve_host(host, *arguments, **options):
        return [(socket.AF_INET, socket.SOCK_STREAM, 6, "", (HOST_ADDRESSES[host], 0))]

    for name in ("CUDA_VISIBLE_DEVICES", "JAX_LOCAL_DEVICE_IDS", "JAX_COORDINATOR_BIND_ADDRESS"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(socket, "getaddrinfo", resolve_host)
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock())
    return jax.distributed.initialize


@pytest.mark.parametrize(
    ("host", "is_bound"),
    [
        *((host, True) for host in ("127.0.0.1", "localhost", "[::1]", "node0")),
        *((host, True) for host in ("10.0.0.5", "192.168.1.2", "100.64.0.1", "[fd00::1]")),
        ("debian-host", False),
    ],
)
def test_coordinator_listens_on_its_private_address(jax_initialize, jax_config, host, is_bound):
    initialize_distributed(f"{host}:7700", 2, 0)
    options = jax_initialize.call_args.kwargs
    assert options["coordinator_bind_address"] == (f"{host}:7700" if is_bound else None)
    assert options["cluster_detection_method"] == "deactivate"
    assert jax_config == {"jax_enable_preemption_service": False}


def test_environment_overrides_the_bind_address(jax_initialize, monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_BIND_ADDRESS", "10.0.0.6:7700")
    initialize_distributed("10.0.0.5:7700", 2, 0)
    assert jax_initialize.call_args.kwargs["coordinator_bind_address"] == "10.0.0.6:7700"


@pytest.mark.parametrize(
    ("host", "requested_ids", "variable", "expected_ids"),
    [
        ("127.0.0.1", None, None, [1]),
        ("127.0.0.1", [2, 3], None, [2, 3]),
        ("127.0.0.1", None, "CUDA_VISIBLE_DEVICES", None),
        ("127.0.0.1", None, "JAX_LOCAL_DEVICE_IDS", None),
        ("10.0.0.5", None, None, None),
        ("10.0.0.5", [0], None, [0]),
    ],
)
def test_processes_on_one_machine_get_separate_gpus(
    jax_initialize, monkeypatch, host, requested_ids, variable, expected_ids
):
    if variable:
        monkeypatch.setenv(variable, "3")
    initialize_distributed(f"{host}:7700", 2, 1, requested_ids)
    assert jax_initialize.call_args.kwargs["local_device_ids"] == expected_ids


@pytest.mark.parametrize(
    ("process_count", "named_directory", "expected_directory"),
    [(1, None, "/cache/vos-jax/compiled"), (2, None, None), (2, "/shared", "/shared")],
)
def test_several_hosts_cache_only_in_a_named_directory(
    jax_config, monkeypatch, process_count, named_directory, expected_directory
):
    monkeypatch.setattr(jax, "process_count", lambda: process_count)
    monkeypatch.setenv("XDG_CACHE_HOME", "/cache")
    monkeypatch.delenv("JAX_COMPILATION_CACHE_DIR")
    if named_directory:
        monkeypatch.setenv("JAX_COMPILATION_CACHE_DIR", named_directory)
    enable_compile_cache()
    assert jax_config == {"jax_compilation_cache_dir": expected_directory}


def test_small_programs_are_cached_unless_the_environment_sets_a_minimum(jax_config, monkeypatch):
    option = "jax_persistent_cache_min_compile_time_secs"
    monkeypatch.setenv(option.upper(), "5")
    enable_compile_cache()
    assert option not in jax_config
    monkeypatch.delenv(option.upper())
    enable_compile_cache()
    assert jax_config[option] == 0.1
