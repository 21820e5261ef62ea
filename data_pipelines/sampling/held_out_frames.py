"""Withholds some annotated frames of a training set, for validation."""

import dataclasses

from data_pipelines.datasets import Dataset, Sequence


def hold_out_frames(dataset: Dataset, interval: int) -> tuple[Dataset, dict[str, tuple[int, ...]]]:
    """Returns `dataset` without the held-out masks, and their frame indices by sequence name.

    Args:
      dataset: a sequence with one mask, or with an empty first mask, keeps all its masks.
      interval: every n-th annotated frame is held out, counted back from the last. The first never
        is: it is the tracker's input.
    """
    held_out = {
        sequence.name: sequence.annotated[:0:-interval]
        for sequence in dataset
        if len(sequence.masks) > 1 and sequence.mask(sequence.annotated[0]).ids.any()
    }

    def remove_masks(sequence: Sequence) -> Sequence:
        indices = set(held_out.get(sequence.name, ()))
        masks = {index: mask for index, mask in sequence.masks.items() if index not in indices}
        return dataclasses.replace(sequence, masks=masks)

    return dataclasses.replace(dataset, sequences=tuple(map(remove_masks, dataset))), held_out
