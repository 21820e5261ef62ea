"""Train or fine-tune a network. Run again, the same command resumes.

The work directory gets weights.safetensors, checkpoints/, metrics.jsonl and tensorboard/, and is
valid as --weights. Here --weights gives the initial weights; it may also be 'imagenet' or 'random'.
--config may also be a work directory's config.json, to repeat or resume with its settings.
"""

import argparse
from typing import Any

from data_pipelines.errors import InputError
from vos_jax.cli import options
from vos_jax.cli.config import add_print_config_argument, print_settings, read_settings
from vos_jax.runtime import distributed
from vos_jax.runtime.compile_cache import enable_compile_cache
from vos_jax.settings import check_setting


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_config_argument(parser, required=True)
    parser.add_argument(
        "--workdir", metavar="DIR", help="a directory or gs://...; required, unless --print-config"
    )
    parser.add_argument(
        "--weights", metavar="W", help="the initial weights (default: the config's start_from)"
    )
    add_print_config_argument(parser)
    options.add_host_arguments(parser)


def run(args: argparse.Namespace) -> int:
    check_setting(args.weights != "", "--weights", args.weights, "a name or a path")
    if args.weights:
        args.overrides["start_from"] = args.weights
    settings = _read_run_settings(args)
    if args.print_config:
        from vos_jax.training.run_spec import resolve_run_spec

        print_settings(resolve_run_spec(settings, args.workdir).settings)
        return 0
    if args.workdir is None:
        raise InputError("--workdir is required: a directory or gs://BUCKET/PREFIX")
    distributed.initialize_distributed(
        args.coordinator, args.num_processes, args.process_id, args.local_device_ids
    )
    enable_compile_cache()

    from vos_jax.training.loop import run_training

    return run_training(settings, args.workdir)


def _read_run_settings(args: argparse.Namespace) -> dict[str, Any]:
    """Reads `--config`, which may also be the config.json of a work directory."""
    if not args.config.endswith(".json"):
        return read_settings(args)
    from vos_jax.training.run_spec import read_run_settings

    return read_run_settings(args.config) | args.overrides
