"""Score a directory of masks against a data set's ground truth.

Writes the benchmark's official scores and per-frame scores as CSVs, and run.json.
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from data_pipelines.datasets import Dataset


def add_dataset_arguments(
    parser: argparse.ArgumentParser, required: tuple[str, ...] = ("dataset", "root", "split")
) -> None:
    """Adds the options that select a data set, of which `required` names the mandatory ones."""
    parser.add_argument(
        "--dataset",
        metavar="NAME",
        required="dataset" in required,
        help="davis16, davis17, davis16-full, davis17-full, ytvos18, ytvos19, longvideos, mose, "
        "mosev2, lvos, sav, vost, folders, or one that --import adds",
    )
    parser.add_argument(
        "--root", required="root" in required, help="the data set as downloaded, or as prepared"
    )
    parser.add_argument(
        "--split", metavar="S", required="split" in required, help="such as val or test-dev"
    )
    parser.add_argument(
        "--sequences",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="only these of the split",
    )


def add_run_arguments(parser: argparse.ArgumentParser, is_output_required: bool = True) -> None:
    """Adds the options that only `score` and `evaluate` share."""
    parser.add_argument(
        "--output", type=Path, required=is_output_required, metavar="DIR", help="a local directory"
    )
    parser.add_argument(
        "--overwrite",
        action="store_true",
        help="replace the results in --output, once the new ones are complete",
    )
    parser.add_argument("--temporal", action="store_true", help="also measure temporal stability T")
    parser.add_argument(
        "--metrics",
        nargs="+",
        action="extend",
        default=[],
        metavar="NAME",
        help="also compute these registered metrics, such as one that --import adds",
    )
    parser.add_argument(
        "--mask-format",
        metavar="FORMAT",
        help="how to read ambiguous ground truth: ids, colors or binary",
    )
    parser.add_argument(
        "--mask-background", metavar="COLOR", help="the background of ambiguous ground truth"
    )


def open_selected_dataset(args: argparse.Namespace, name: str, split: str) -> "Dataset":
    """Opens a split under `--root`, with `--sequences` and the mask options applied."""
    from data_pipelines.datasets import open_dataset

    options = {"mask_format": args.mask_format, "background": args.mask_background}
    dataset = open_dataset(name, args.root, split).select_sequences(tuple(args.sequences))
    return dataset.set_mask_options(**{k: v for k, v in options.items() if v is not None})


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_dataset_arguments(parser)
    add_run_arguments(parser)
    parser.add_argument(
        "--results",
        type=Path,
        required=True,
        metavar="DIR",
        help="holds <sequence>/<frame>.png; for sav, <sequence>/<object>/<frame>.png",
    )


def run(args: argparse.Namespace) -> None:
    from data_pipelines.datasets import find
    from data_pipelines.storage.ownership import lock_output_directory, require_local_path
    from vos_jax.evaluation import protocol, records, reports, scoring
    from vos_jax.evaluation.existing_run import REPLACED_SPLITS, inspect_output_directory

    output_directory = require_local_path(args.output, "--output")
    results_directory = require_local_path(args.results, "--results")
    dataset = open_selected_dataset(args, args.dataset, args.split)
    tasks = protocol.create_tasks(dataset)
    protocol.require_ground_truth(dataset, tasks)
    find(results_directory, next(task.sequence.name for task in tasks if task.scored))
    identity = records.describe_run(dataset, results_directory, output_directory)
    inspect_output_directory(output_directory, identity, args.overwrite)  # fail before scoring
    objects = scoring.score_directory(tasks, results_directory, args.temporal, args.metrics)

    with lock_output_directory(output_directory):
        existing = inspect_output_directory(output_directory, identity, args.overwrite)
        record = dict(existing.record if existing.is_same else identity)
        if not existing.is_same:  # first, so that a rerun after a crash recognizes the CSVs
            records.write_record(
                output_directory / records.RUN, record | {REPLACED_SPLITS: existing.splits}
            )
        scores = reports.write_scores(output_directory, dataset.split, objects)
        current_files = reports.list_score_files(output_directory, dataset.split)
        existing.remove_stale_files(output_directory, current_files)
        record.pop(REPLACED_SPLITS, None)
        records.write_record(output_directory / records.RUN, record | scores)

    protocol.report_caveats(tasks)
    scored_count = sum(bool(task.scored) for task in tasks)
    print(f"{dataset.name} {dataset.split}: {len(objects)} objects in {scored_count} sequences")
    print(reports.format_summary(scores["scores"]))
    print(f"wrote {output_directory}")
