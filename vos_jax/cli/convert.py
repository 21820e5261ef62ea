"""Convert weights, such as a PyTorch checkpoint, to a safetensors file that needs no PyTorch."""

import argparse
import dataclasses
from typing import Any

from data_pipelines.errors import InputError
from data_pipelines.storage.ownership import require_local_path
from vos_jax.cli import options
from vos_jax.cli.config import read_settings
from vos_jax.settings import make_unknown_name_error, split_settings


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="IN", help="anything that --weights takes")
    parser.add_argument("target", metavar="OUT.safetensors", help="a local path")
    parser.add_argument("--overwrite", action="store_true", help="replace an existing OUT")
    parser.add_argument(
        "--refinement-only", action="store_true", help="write only the refinement's tensors"
    )
    parser.add_argument("--preset", metavar="NAME", help="apply its settings, as of sam2-exact")
    parser.add_argument(
        "--merge", action="store_true", help="merge adapters, such as LoRA's, into the base network"
    )
    options.add_config_argument(parser)


def run(args: argparse.Namespace) -> None:
    output_path = require_local_path(args.target, "OUT")
    if output_path.suffix != ".safetensors":
        raise InputError(f"OUT must end in .safetensors: {output_path}")
    if output_path.exists() and not args.overwrite:
        raise InputError(f"{output_path} exists; pass --overwrite to replace it")

    from vos_jax.weights.inheritance import merge_adapters
    from vos_jax.weights.loading import load_weights, save_refinement
    from vos_jax.weights.sources import get_presets
    from vos_jax.weights.storage import save_weights

    presets, settings = get_presets(), read_settings(args)
    bank_overrides: dict[str, Any] = {}
    if args.preset is not None:
        if args.preset not in presets:
            raise make_unknown_name_error("preset", args.preset, presets)
        # Applied afterward, or the preset's `bank.recent` would override a new policy's own.
        bank_overrides, settings = split_settings(settings, "bank")
        settings = {k: v for k, v in presets[args.preset].items() if k != "network.name"} | settings
    weights = load_weights(args.source, settings)
    weights = dataclasses.replace(weights, model=weights.model.override(bank_overrides))
    if args.merge:
        weights = merge_adapters(weights)
    (save_refinement if args.refinement_only else save_weights)(weights, output_path)
    print(f"wrote {weights.model.network.name} weights to {output_path}")
