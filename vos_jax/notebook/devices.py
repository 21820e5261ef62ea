"""Reports which devices a notebook will run on."""

import sys

import jax


def print_devices() -> None:
    """Prints JAX's version and devices and, on Colab, a warning if none is a GPU or a TPU."""
    devices = jax.devices()
    print(f"JAX {jax.__version__} on {len(devices)} x {devices[0].device_kind}")
    if devices[0].platform == "cpu" and "google.colab" in sys.modules:
        print(
            "Warning: JAX found no GPU or TPU, so this notebook will run slowly on the CPU. "
            "Select an accelerator under Runtime > Change runtime type, and run this cell again. "
            'If one is selected, notebook.run("check", "--quick") reports why JAX cannot use it.',
            file=sys.stderr,
        )
