"""Check the installation and the first device, on seeded weights.

Prints the versions and devices, compares tracking and training on the device with the CPU, and
measures speed and memory. It downloads nothing, and exits with status 1 on a mismatch.
"""

import argparse


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--quick", action="store_true", help="use small networks and frames, to end within a minute"
    )


def run(args: argparse.Namespace) -> int:
    from vos_jax.diagnostics.report import run_checks

    return 0 if run_checks(args.quick) else 1
