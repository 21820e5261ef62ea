"""J and F on a validation set during a run, on every device of every host."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Self

import jax

from data_pipelines.datasets import Dataset
from data_pipelines.sampling.batches import Mixture
from data_pipelines.sampling.held_out_frames import hold_out_frames
from vos_jax.evaluation.protocol import Task, create_tasks, require_ground_truth
from vos_jax.evaluation.tracking import score_tasks
from vos_jax.runtime import distributed
from vos_jax.weights.storage import Weights

_METRICS = ("J&F", "J", "F")


class Validator:
    """Scores weights as `evaluate` does. Each host takes a shard of the sequences."""

    def __init__(self, tasks: Sequence[Task]) -> None:
        self._tasks = tasks[jax.process_index() :: jax.process_count()]

    @classmethod
    def from_dataset(cls, dataset: Dataset) -> Self:
        """Returns a validator that scores `dataset` by its own protocol."""
        tasks = create_tasks(dataset)
        require_ground_truth(dataset, tasks)
        return cls([task for task in tasks if task.scored])

    def compute_scores(
        self, weights: Weights, should_stop: Callable[[], bool]
    ) -> dict[str, float] | None:
        """Returns the means over all objects in percent, or None if any host stopped early.

        Every host must call it, outside `synchronize_hosts`.
        """
        with distributed.synchronize_hosts("validate"):
            objects = score_tasks(weights, self._tasks, should_stop)
            summaries = None if objects is None else [x.summarize() for x in objects]
        shards = distributed.gather_from_hosts(summaries)
        if None in shards:
            return None
        rows = [summary for shard in shards for summary in shard]
        return {
            name: 100 * sum(row[f"{name}-Mean"] for row in rows) / len(rows) for name in _METRICS
        }


def select_scored_frames(task: Task, indices: Collection[int]) -> Task:
    """Returns a copy of `task` that is scored only on the frames `indices`."""
    scored = {index: ids for index, ids in task.scored.items() if index in indices}
    return dataclasses.replace(task, scored=scored)


def split_mixture(mixture: Mixture, interval: int) -> tuple[Mixture, Validator | None]:
    """Returns `mixture` without every n-th annotated frame, and a validator that scores those.

    The validator tracks whole sequences from their first masks. It is None if it has no frame.
    """
    datasets, tasks = {}, []
    for name, dataset in mixture.datasets.items():
        datasets[name], held_out = hold_out_frames(dataset, interval)
        sequences = tuple(sequence for sequence in dataset if sequence.name in held_out)
        rules = dataclasses.replace(dataset.rules, score_last_frame=True)
        for task in create_tasks(dataclasses.replace(dataset, sequences=sequences, rules=rules)):
            if (task := select_scored_frames(task, held_out[task.sequence.name])).scored:
                tasks.append(task)
    if not tasks:
        return mixture, None
    return dataclasses.replace(mixture, datasets=datasets), Validator(tasks)
