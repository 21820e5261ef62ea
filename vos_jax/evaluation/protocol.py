"""The semi-supervised protocol: which masks a tracker is given, and which frames are scored."""

import dataclasses
import functools
import sys

import numpy as np

from data_pipelines.datasets import Dataset, Rules, Sequence, Target
from data_pipelines.datasets.videos import LVOS_UNSEEN_LIST
from data_pipelines.errors import InputError
from data_pipelines.masks.color_ids import list_object_ids

# Ids [H, W]; or, if objects may overlap, a bool mask [H, W] for each id.
type InputMask = np.ndarray | dict[int, np.ndarray]


@dataclasses.dataclass(frozen=True)
class Task:
    """A sequence, its objects, and the frames on which they are scored.

    Attributes:
      sequence: the frames and the ground truth.
      targets: the objects, in the order of their ids.
      scored: the ids to score, by frame index. Empty if there is no ground truth to score on.
      scorer: the data set's `Rules.scorer`.
    """

    sequence: Sequence
    targets: tuple[Target, ...]
    scored: dict[int, list[int]]
    scorer: str = "davis"

    @property
    def start_indices(self) -> set[int]:
        """The indices of the frames that have an input mask."""
        return {target.first for target in self.targets}

    @property
    def has_overlaps(self) -> bool:
        """Whether objects may overlap, so that each has separate mask files."""
        return self.sequence.object_masks is not None

    @functools.cached_property
    def palette(self) -> np.ndarray | None:
        """The color of each id in the ground truth, uint8 [256, 3]; None without objects."""
        return self.sequence.mask(max(self.start_indices)).palette if self.targets else None

    def read_input_mask(self, index: int) -> InputMask | None:
        """Returns the masks of the objects that start on frame `index`, or None if none does.

        No other ground truth reaches a tracker.
        """
        starting_ids = [target.id for target in self.targets if target.first == index]
        if not starting_ids:
            return None
        if self.has_overlaps:
            return self.sequence.read_object_masks(index, starting_ids)
        ids = self.sequence.mask(index).ids
        return ids * np.isin(ids, starting_ids)


def create_tasks(dataset: Dataset) -> list[Task]:
    """Returns one task per sequence.

    Raises:
      InputError: if a benchmark has ground truth for only some of its sequences.
    """
    tasks = [_create_task(sequence, dataset.rules) for sequence in dataset]
    if any(task.scored for task in tasks) and not dataset.rules.late_objects:
        for task in tasks:
            other_indices = set(task.sequence.result_frames[:-1]) - task.start_indices
            if not task.scored and max(other_indices, default=-1) > min(task.start_indices):
                raise InputError(
                    f"{task.sequence.name} has {_describe_annotations(task)}, while other "
                    f"sequences of {dataset.name} {dataset.split} have ground truth: its "
                    "annotations are incomplete"
                )
    return tasks


def require_ground_truth(dataset: Dataset, tasks: list[Task]) -> None:
    """Raises InputError if no frame of `tasks` is scored."""
    if not any(task.scored for task in tasks):
        annotations = " or ".join(sorted(set(map(_describe_annotations, tasks))))
        raise InputError(
            f"cannot score {dataset.name} {dataset.split}: it has {annotations}; "
            "`evaluate` writes a zip for a benchmark's server"
        )


def report_caveats(tasks: list[Task]) -> None:
    """Says on stderr what the scores of `tasks` leave out, and what official scores would need."""
    if not (scored_tasks := [task for task in tasks if task.scored]):
        return
    scorer, target = scored_tasks[0].scorer, scored_tasks[0].targets[0]
    if scorer == "lvos" and target.seen is None:
        print(
            "note: these means are pooled over all objects; for LVOS's official J&F-Mean, copy "
            f"{LVOS_UNSEEN_LIST} from its evaluation tool into --root",
            file=sys.stderr,
        )
    if scorer == "ytvos" and target.scored is None:
        print(
            "note: this prepared data does not list each object's frames, so an object is also "
            "scored on the others' frames; for the official protocol, run prepare again",
            file=sys.stderr,
        )
    for task in tasks:
        name = task.sequence.name
        if not task.scored:
            print(f"unscored: {name} has {_describe_annotations(task)}", file=sys.stderr)
            continue
        for object_id in sorted({t.id for t in task.targets}.difference(*task.scored.values())):
            reason = "has no scored frame after its first mask"
            print(f"unscored: object {object_id} of {name} {reason}", file=sys.stderr)


def _describe_annotations(task: Task) -> str:
    if task.sequence.masks.keys() <= task.start_indices:
        return "first masks only"
    return "ground truth only on frames that the protocol excludes, such as the last"


def _create_task(sequence: Sequence, rules: Rules) -> Task:
    indices = sequence.masks.keys() & set(sequence.result_frames)
    if sequence.targets:
        targets = tuple(_skip_empty_masks(sequence, target) for target in sequence.targets)
        # A meta file's input masks need not show the objects that started earlier.
        if sequence.masks.keys() <= {target.first for target in targets}:
            indices = set()
    else:
        targets, input_only_indices = _find_targets(sequence, rules.late_objects)
        indices -= input_only_indices
    is_sparse = len(sequence.masks) < len(sequence) - min(sequence.masks, default=0)
    if not (rules.score_last_frame or (rules.score_sparse_last_frame and is_sparse)):
        indices -= set(sequence.result_frames[-1:])
    spans = {
        t.id: range(t.first + 1, t.stop or len(sequence)) if t.scored is None else set(t.scored)
        for t in targets
    }
    scored = {index: [i for i, span in spans.items() if index in span] for index in sorted(indices)}
    return Task(sequence, targets, {i: ids for i, ids in scored.items() if ids}, rules.scorer)


def _skip_empty_masks(sequence: Sequence, target: Target) -> Target:
    """Starts an object that has separate mask files on the first one that shows it."""
    for index in sorted(sequence.object_masks[target.id]) if sequence.object_masks else ():
        if sequence.read_object_masks(index, [target.id])[target.id].any():
            return dataclasses.replace(target, first=index)
    return target


def _find_targets(sequence: Sequence, late_objects: bool) -> tuple[tuple[Target, ...], set[int]]:
    """Returns the objects in the masks, and the indices of masks that show only new objects.

    Such a mask introduces its objects. It does not state that the earlier ones are absent.
    """
    if not sequence.masks:
        raise InputError(f"{sequence.name} has no mask to start from")
    first_indices: dict[int, int] = {}
    input_only_indices = set()
    for index in sequence.annotated if late_objects else sequence.annotated[:1]:
        object_ids = list_object_ids(sequence.mask(index))
        if object_ids and first_indices.keys().isdisjoint(object_ids):
            input_only_indices.add(index)
        first_indices = dict.fromkeys(object_ids, index) | first_indices
    if not first_indices:
        raise InputError(f"the first mask {sequence.masks[min(sequence.masks)]} is empty")
    targets = tuple(Target(object_id, first) for object_id, first in sorted(first_indices.items()))
    return targets, input_only_indices
