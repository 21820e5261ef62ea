"""Executes the notebook that the first argument names, in place.

The kernel uses Unix sockets. With `jupyter execute`, two kernels that start together can choose
the same TCP port.
"""

import sys
import tempfile

import nbformat
from nbclient import NotebookClient
from traitlets.config import Config

path = sys.argv[1]
print(f"executing {path}", flush=True)
notebook = nbformat.read(path, as_version=4)
with tempfile.TemporaryDirectory() as socket_directory:
    config = Config(KernelManager={"transport": "ipc", "ip": f"{socket_directory}/kernel"})
    NotebookClient(notebook, timeout=600, config=config).execute()
nbformat.write(notebook, path)
