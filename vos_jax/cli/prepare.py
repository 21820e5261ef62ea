"""Pack a local copy of DAVIS 2017 or YouTube-VOS as a TFDS data set, in ArrayRecord files.

The output then serves as the root of that data set, for evaluation and for training.
"""

import argparse
from pathlib import Path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--dataset", required=True, choices=("davis17", "ytvos18", "ytvos19"))
    parser.add_argument("--root", type=Path, required=True, help="the data set as downloaded")
    parser.add_argument(
        "--split", nargs="+", default=[], metavar="S", help="default: every split in the root"
    )
    parser.add_argument(
        "--output", required=True, metavar="DIR", help="a TFDS data directory; may be gs://..."
    )


def run(args: argparse.Namespace) -> None:
    from data_pipelines.datasets.builders import prepare_dataset

    for split, dataset in prepare_dataset(
        args.dataset, args.root, args.output, tuple(args.split)
    ).items():
        print(f"{split}: {sum(map(len, dataset))} frames in {len(dataset)} sequences")
    print(f"read it with --dataset {args.dataset} --root {args.output}")
