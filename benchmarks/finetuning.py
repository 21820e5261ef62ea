"""Measures whether fine-tuning on a sequence helps on its other frames.

    python benchmarks/finetuning.py --root DAVIS --output out [--config.clips=100 ...]

For each sequence of the DAVIS train split, it copies every third annotated frame to a data set of
its own, which is all that training and validation see. It then tracks the whole sequence, and
prints J&F on the other annotated frames.
"""

import argparse
import contextlib
import dataclasses
import statistics
import sys
from pathlib import Path
from typing import Any

from data_pipelines.datasets import Dataset, Sequence, open_dataset
from data_pipelines.storage.atomic import write_file_atomically
from vos_jax.cli.config import read_config, split_overrides
from vos_jax.evaluation.protocol import create_tasks
from vos_jax.runtime.compile_cache import enable_compile_cache
from vos_jax.training.loop import run_training
from vos_jax.training.validation import Validator, select_scored_frames
from vos_jax.weights.loading import load_weights
from vos_jax.weights.workdir_format import list_checkpoints

# The default's refinement did not train on these.
DEFAULT_SEQUENCES = ("bmx-bumps", "horsejump-low", "kite-walk", "scooter-gray", "swing")
TRAINING_STRIDE = 3


def copy_training_frames(sequence: Sequence, root: Path) -> None:
    """Writes every third annotated frame and its mask to `root`, in the layout `folders`."""
    for index in sequence.annotated[::TRAINING_STRIDE]:
        stem = f"{sequence.name}/{sequence.frame_names[index]}"
        write_file_atomically(root / f"JPEGImages/{stem}.jpg", sequence.frames[index].read_bytes())
        write_file_atomically(root / f"Annotations/{stem}.png", sequence.masks[index].read_bytes())


def measure_sequence(dataset: Dataset, settings: dict[str, Any], directory: Path) -> list[float]:
    """Returns J&F of the initial weights, the exported weights and the last checkpoint.

    Args:
      dataset: one sequence.
      settings: the training config's.
      directory: receives the training data and the work directory.
    """
    (task,), workdir = create_tasks(dataset), directory / "run"
    copy_training_frames(task.sequence, directory / "data")
    with contextlib.redirect_stdout(sys.stderr):
        source = {"sources.mine.root": str(directory / "data")}
        if status := run_training(settings | source, str(workdir)):
            sys.exit(status)
    annotated = task.sequence.annotated
    validator = Validator(
        [select_scored_frames(task, {*annotated} - {*annotated[::TRAINING_STRIDE]})]
    )
    exported = load_weights(workdir)
    initial = load_weights(settings["start_from"], exported.model.settings())
    last = load_weights(list_checkpoints(workdir)[-1])
    candidates = initial, exported, last
    distinct = {weights.digest(): weights for weights in candidates}
    scores = {key: validator.compute_scores(x, lambda: False) or {} for key, x in distinct.items()}
    return [scores[weights.digest()]["J&F"] for weights in candidates]


def print_row(name: str, scores: list[float]) -> None:
    print(f"| {name} | " + " | ".join(f"{score:.2f}" for score in scores) + " |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--root", required=True, help="DAVIS, in the 2017 layout")
    parser.add_argument("--output", required=True, type=Path, help="one for each config")
    parser.add_argument("--weights", default="sam2")
    parser.add_argument("--sequences", nargs="+", default=DEFAULT_SEQUENCES)
    parser.add_argument("--config", default="configs/finetune.py")
    arguments, overrides = split_overrides(sys.argv[1:])
    args = parser.parse_args(arguments)
    settings = read_config(args.config, {**overrides, "start_from": args.weights})
    enable_compile_cache()

    dataset = open_dataset("davis17", args.root, "train").select_sequences(tuple(args.sequences))
    print("| Sequence | Before | After | Last checkpoint |\n|---|---|---|---|")
    rows = []
    for sequence in dataset:
        single_sequence = dataclasses.replace(dataset, sequences=(sequence,))
        rows.append(measure_sequence(single_sequence, settings, args.output / sequence.name))
        print_row(sequence.name, rows[-1])
    print_row("Mean", [statistics.mean(column) for column in zip(*rows, strict=True)])


if __name__ == "__main__":
    main()
