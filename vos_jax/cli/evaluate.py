"""Track a data set, then score it or write its submission zip.

Run again with the same --output, it keeps the sequences that are finished.
"""

import argparse
import dataclasses

from data_pipelines.errors import InputError
from data_pipelines.storage.ownership import require_local_path
from vos_jax.cli import options
from vos_jax.cli.config import add_print_config_argument, print_settings
from vos_jax.cli.evaluation_config import read_evaluation_config
from vos_jax.cli.score import add_dataset_arguments, add_run_arguments, open_selected_dataset
from vos_jax.evaluation.config import EvaluationOptions
from vos_jax.runtime import distributed
from vos_jax.runtime.compile_cache import enable_compile_cache


def add_arguments(parser: argparse.ArgumentParser) -> None:
    # `--print-config` needs neither --root nor --output, so `run` checks for them.
    add_dataset_arguments(parser, required=())
    add_run_arguments(parser, is_output_required=False)
    parser.add_argument(
        "--boxes",
        action="store_true",
        help="start each object from the box around its first mask, and not from that mask",
    )
    parser.add_argument(
        "--clicks",
        type=int,
        metavar="N",
        help="start each object from N simulated clicks, each in the largest error so far",
    )
    parser.add_argument(
        "--batch-size",
        type=int,
        metavar="N",
        help="sequences whose steps run as one batch; twice as many are in progress (default: up "
        "to 8 for a large data set on a GPU or a TPU, and otherwise 1)",
    )
    options.add_weights_argument(parser)
    options.add_config_argument(parser)
    add_print_config_argument(parser)
    options.add_host_arguments(parser)


def run(args: argparse.Namespace) -> None:
    from vos_jax.evaluation import benchmark, records, reports
    from vos_jax.weights.loading import load_model, load_weights
    from vos_jax.weights.provenance import read_training_settings

    config, model_settings = read_evaluation_config(args)
    metrics = tuple(args.metrics) or config.metrics
    evaluation_options = EvaluationOptions(
        config.flip, config.scales, args.temporal, args.boxes, args.batch_size, args.clicks, metrics
    )
    name, split = args.dataset or config.dataset, args.split or config.split
    if args.print_config:
        settings = dataclasses.asdict(config) | {"dataset": name, "split": split}
        print_settings(
            settings | {"metrics": metrics} | load_model(args.weights, model_settings).settings()
        )
        return
    if missing := [f"--{option}" for option in ("root", "output") if getattr(args, option) is None]:
        raise InputError(f"the following arguments are required: {', '.join(missing)}")
    if not name or not split:
        raise InputError("give --dataset and --split, or a --config that names them")
    output_directory = require_local_path(args.output, "--output")
    dataset = open_selected_dataset(args, name, split)
    result_count = sum(len(sequence.result_frames) for sequence in dataset)
    if name.startswith("ytvos") and sum(map(len, dataset)) < 2 * result_count:
        print("note: tracking every fifth frame; published scores need the all_frames download")

    distributed.initialize_distributed(
        args.coordinator, args.num_processes, args.process_id, args.local_device_ids
    )
    enable_compile_cache()
    record = benchmark.evaluate_dataset(
        load_weights(args.weights, model_settings),
        dataset,
        output_directory,
        evaluation_options,
        read_training_settings(args.weights),
        args.overwrite,
    )
    if record is None:
        return
    print(
        f"{name} {split}: {record['frames']} frames in {len(dataset)} sequences, "
        f"{record['frames_per_second']:.1f} frames per second per device, "
        f"after {record['compile_seconds']:.0f} s of compilation"
    )
    if trained_on := record.get("training_overlap", {}).get("trained_on"):
        print(f"note: the weights were trained on {len(trained_on)} of these sequences")
    if "scores" in record:
        print(reports.format_summary(record["scores"]))
    if config.reported:
        print(f"reported for {config.dataset} {config.split}: {config.reported}")
    path = output_directory if "scores" in record else output_directory / records.SUBMISSION
    print(f"wrote {path}")
