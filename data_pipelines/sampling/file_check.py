"""Checks that every file of a training run can be decoded."""

from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

from tqdm import tqdm

from data_pipelines.datasets import Dataset, Sequence
from data_pipelines.errors import InputError


def check_files(datasets: Mapping[str, Dataset], validation: Dataset | None = None) -> None:
    """Decodes every file that a run will read, and raises InputError if any fails.

    Args:
      datasets: the training sets by name. Only their annotated frames are read.
      validation: the validation set, all of whose frames are read.
    """
    reports = []
    for name, dataset in [*datasets.items(), *([("validation", validation)] if validation else [])]:
        pool = ThreadPoolExecutor()
        try:
            results = pool.map(_find_errors, dataset, [dataset is validation] * len(dataset))
            progress = tqdm(results, f"checking {name}", len(dataset), leave=False, disable=None)
            errors = [error for sequence_errors in progress for error in sequence_errors]
        finally:
            pool.shutdown(cancel_futures=True)  # otherwise Ctrl-C would wait for the whole data set
        if errors:
            reports.append(f"{name} has {len(errors)} ({errors[0]})")
    if reports:
        raise InputError(f"missing or unreadable frames or masks: {'; '.join(reports)}")


def _find_errors(sequence: Sequence, check_all_frames: bool) -> list[str]:
    if not sequence.masks:
        return [f"{sequence.name} has no mask"]
    errors = []
    first_shape: tuple[int, ...] = ()
    for index in range(len(sequence)) if check_all_frames else sequence.annotated:
        try:
            shape = sequence.frame(index).shape
            first_shape = first_shape or shape
            sequence.check_size(sequence.frames[index], shape, first_shape)
            if index in sequence.masks:
                sequence.check_size(sequence.masks[index], sequence.mask(index).ids.shape, shape)
        except (InputError, OSError) as error:
            errors.append(str(error))
    return errors
