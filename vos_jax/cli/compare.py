"""Compare runs, other methods' masks or checkpoints, in a table and an HTML report.

Differences are from the first RUN. Masks and weights are scored on the data set of the first
finished run, or on the one that --dataset, --root and --split name.
"""

from __future__ import annotations

import argparse
import dataclasses
from pathlib import Path
from typing import TYPE_CHECKING

from data_pipelines.errors import InputError
from vos_jax.cli import options
from vos_jax.cli.evaluation_config import read_evaluation_config
from vos_jax.cli.score import add_dataset_arguments
from vos_jax.evaluation.config import EvaluationConfig
from vos_jax.runtime.compile_cache import enable_compile_cache
from vos_jax.settings import check_setting

if TYPE_CHECKING:
    from data_pipelines.datasets import Dataset
    from vos_jax.comparison.inputs import ComparisonInput
    from vos_jax.comparison.pairing import Comparison
    from vos_jax.comparison.runs import Run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        help="the --output of evaluate or score; a directory of <sequence>/<frame>.png; a "
        "training work directory, or one of its checkpoints/<step>; or any weights",
    )
    parser.add_argument("--output", type=Path, required=True, metavar="FILE.html")
    parser.add_argument(
        "--export",
        type=Path,
        nargs="+",
        action="extend",
        default=[],
        metavar="FILE",
        help="also write the tables, as .csv, .md or .tex",
    )
    parser.add_argument(
        "--names",
        nargs="+",
        default=[],
        metavar="NAME",
        help="one for each RUN; runs with the same name and settings are seeds of one row",
    )
    parser.add_argument(
        "--all-checkpoints",
        action="store_true",
        help="evaluate every checkpoint of a work directory, and not only its best",
    )
    parser.add_argument(
        "--frames", type=int, default=6, metavar="N", help="frames to show (default: %(default)s)"
    )
    parser.add_argument(
        "--overwrite", action="store_true", help="also replace files that compare did not write"
    )
    add_dataset_arguments(parser, required=())
    options.add_config_argument(parser)


def run(args: argparse.Namespace) -> None:
    from vos_jax.comparison.frame_overlays import render_overlays
    from vos_jax.comparison.frame_selection import select_divergent_frames
    from vos_jax.comparison.inputs import find_inputs
    from vos_jax.comparison.outputs import OutputFiles
    from vos_jax.comparison.page import render_page
    from vos_jax.comparison.pairing import compare_runs

    check_setting(args.frames >= 0, "--frames", args.frames, "0 or more")
    output_files = OutputFiles(args.output, args.export)
    output_files.check_paths(args.overwrite)
    inputs = find_inputs(args.runs, args.names, args.all_checkpoints)
    comparison = compare_runs(_load_runs(inputs, args), args.sequences)
    try:
        overlays = render_overlays(comparison, select_divergent_frames(comparison, args.frames))
    except (InputError, OSError) as error:  # the stored scores are valid without the data set
        overlays = []
        comparison.notes.append(f"No frames are shown (pass --root if the data has moved): {error}")
    output_files.write_files(comparison, render_page(comparison, overlays))
    _print_summary(comparison, output_files.paths)


def _print_summary(comparison: Comparison, output_paths: list[Path]) -> None:
    from vos_jax.comparison.table_formats import escape_unprintable, format_text_table
    from vos_jax.comparison.tables import build_settings_table, build_summary_table

    print(escape_unprintable(comparison.scope))
    for table in (build_summary_table(comparison), build_settings_table(comparison)):
        if table.rows:
            print(f"\n{format_text_table(table)}")
    print()
    for note in comparison.notes:
        print("note:", escape_unprintable(note))
    print("wrote", escape_unprintable(", ".join(map(str, output_paths))))


def _load_runs(inputs: list[ComparisonInput], args: argparse.Namespace) -> list[Run]:
    """Returns a run for each input. Weights are evaluated last, so that bad input fails early."""
    from vos_jax.comparison.runs import migrate_runs, read_run, score_masks

    config, model_settings = read_evaluation_config(args)
    weights_inputs = [item for item in inputs if item.kind == "weights"]
    if (args.config or args.overrides) and not weights_inputs:
        raise InputError("--config applies to weights, and no RUN is weights")
    runs = {
        item: _replace_missing_root(read_run(Path(item.source), item.name), args.root)
        for item in inputs
        if item.kind == "run"
    }
    if len(runs) < len(inputs):
        dataset = _open_dataset(args, config, list(runs.values()))
    for item in inputs:
        if item.kind == "masks":
            runs[item] = score_masks(Path(item.source), item.name, dataset)
    if weights_inputs:
        from vos_jax.comparison.weights_evaluation import evaluate_weights  # imports JAX

        enable_compile_cache()
        cache_directory = args.output.with_name(f"{args.output.stem}-runs")
        for item in weights_inputs:
            runs[item] = evaluate_weights(item, dataset, config, model_settings, cache_directory)
    return migrate_runs([runs[item] for item in inputs])


def _replace_missing_root(run: Run, root: str | None) -> Run:
    """Returns `run` with the data set root `root`, if its recorded root does not exist."""
    if root is None or Path(run.dataset.root).exists():
        return run
    root = root if "://" in root else str(Path(root).expanduser().resolve())
    return dataclasses.replace(run, dataset=run.dataset._replace(root=root))


def _open_dataset(args: argparse.Namespace, config: EvaluationConfig, runs: list[Run]) -> Dataset:
    """Opens the data set of `args`, with defaults from `config` and then from `runs[0]`."""
    from vos_jax.comparison.overlap import require_same_dataset
    from vos_jax.comparison.runs import DatasetLocation

    default_name, default_root, default_split = runs[0].dataset[:3] if runs else ("", "", "")
    name = args.dataset or config.dataset or default_name
    root = args.root or default_root
    split = args.split or config.split or default_split
    if not (name and root and split):
        raise InputError("masks and weights need a data set: give --dataset, --root and --split")
    require_same_dataset([name, *(run.dataset.name for run in runs)])
    location = DatasetLocation(name, root, split, runs[0].dataset.mask_options if runs else ())
    dataset = location.open_dataset().select_sequences(tuple(args.sequences))
    # A sequence that a finished run lacks is excluded from the comparison, so it is not tracked.
    sequence_names = {sequence.name for sequence in dataset}
    common_names = sequence_names.intersection(*(run.sequence_names for run in runs))
    if not common_names:
        raise InputError(f"no selected sequence of {name} {split} is in all the finished runs")
    return dataset.select_sequences(tuple(common_names))
