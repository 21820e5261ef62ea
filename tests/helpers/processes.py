"""Runs Python in subprocesses, also as the hosts of one job."""

import os
import socket
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def start_process(*arguments, **environment):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"} | environment
    return subprocess.Popen([sys.executable, *arguments], cwd=ROOT, env=environment)


def wait_for_exit_codes(*processes):
    try:
        return [process.wait(600) for process in processes]
    finally:
        for process in processes:
            process.kill()


def make_host_flags():
    """Returns the command-line flags of each of two hosts, with a free port on 127.0.0.1."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        shared_flags = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--num-processes=2"]
    return [[*shared_flags, f"--process-id={index}"] for index in (0, 1)]
