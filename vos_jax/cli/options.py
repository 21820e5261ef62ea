"""Options that several commands share: `--weights`, `--config`, `--import` and the hosts'."""

import argparse
from pathlib import Path


def add_weights_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--weights`."""
    parser.add_argument(
        "--weights",
        metavar="W",
        help="sam2 (the default), sam2-fast, sam2-best, sam2-exact, a safetensors file, a SAM 2 or "
        "AFB-URR checkpoint, a training work directory or one of its checkpoints/STEP, "
        "hf://OWNER/REPOSITORY/FILE, or a Hugging Face repository",
    )


def add_config_argument(parser: argparse.ArgumentParser, required: bool = False) -> None:
    """Adds `--config`, which also lets the command take `--config.NAME=VALUE`."""
    parser.add_argument(
        "--config",
        metavar="FILE.py[:VARIANT]",
        required=required,
        help="an ml_collections config; any setting can be overridden, as in "
        "--config.bank.budget=50000",
    )


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds an option for each parameter of `initialize_distributed`."""
    group = parser.add_argument_group("several hosts", "run the same command on each host")
    group.add_argument(
        "--coordinator",
        metavar="HOST:PORT",
        help="the address of host 0; or 'auto' under SLURM, Open MPI or on a TPU pod",
    )
    group.add_argument("--num-processes", type=int, metavar="N", help="the number of hosts")
    group.add_argument("--process-id", type=int, metavar="I", help="this host, from 0 to N - 1")
    group.add_argument(
        "--local-device-ids",
        type=_parse_device_ids,
        metavar="I,J",
        help="the GPUs that this process uses, if several processes share a machine",
    )


def add_import_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--import`, as the list `args.imports`."""
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        type=Path,
        metavar="FILE.py",
        help="a file that registers your own network, memory policy or data set; may be repeated",
    )


def _parse_device_ids(text: str) -> list[int]:
    if not all(item.strip().isdecimal() for item in text.split(",")):
        raise argparse.ArgumentTypeError(f"expected indices such as 0 or 0,1, not {text!r}")
    return [int(item) for item in text.split(",")]
