"""Point estimates with a standard deviation over seeds or a bootstrap interval over sequences."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

RESAMPLE_COUNT = 10_000
_BATCH_COUNT = 100  # resamples are drawn in batches to bound memory


class Estimate(NamedTuple):
    """A value with its uncertainty and its display format.

    Attributes:
      value: the point estimate.
      deviation: the sample standard deviation, if there are several samples.
      interval: the bounds of the 95% confidence interval, if there is one.
      is_signed: whether a nonnegative value is printed with a plus sign.
      decimals: the number of decimals that are printed.
    """

    value: float
    deviation: float | None = None
    interval: tuple[float, float] | None = None
    is_signed: bool = False
    decimals: int = 1

    def __str__(self) -> str:
        format_spec = f"{'+' if self.is_signed else ''}z.{self.decimals}f"
        text = format(self.value, format_spec)
        if self.deviation is not None:
            text += f" ± {self.deviation:.{self.decimals}f}"
        if self.interval is not None:
            text += f" [{self.interval[0]:{format_spec}}, {self.interval[1]:{format_spec}}]"
        return text


def estimate_mean(values: Sequence[float]) -> Estimate:
    """Returns the mean, with the sample standard deviation if there are several `values`."""
    deviation = float(np.std(values, ddof=1)) if len(values) > 1 else None
    return Estimate(float(np.mean(values)), deviation)


def estimate_paired_difference(
    differences: np.ndarray, sequence_names: Sequence[str], weights: np.ndarray | float = 1.0
) -> Estimate:
    """Returns the mean of `differences`, with a percentile bootstrap interval.

    The bootstrap resamples sequences, because the objects of a sequence have correlated errors.
    A single sequence gives no interval.

    Args:
      differences: float [object], the score differences between two runs.
      sequence_names: [object], the sequence of each object.
      weights: float [object], the weight of each object in the mean.
    """
    _, sequence_indices = np.unique(sequence_names, return_inverse=True)
    sums = np.bincount(sequence_indices, weights * differences)
    total_weights = np.bincount(sequence_indices, weights * np.ones_like(differences))
    estimate = Estimate(float(sums.sum() / total_weights.sum()), is_signed=True)
    if len(sums) == 1:
        return estimate
    rng = np.random.default_rng(0)  # a fixed seed makes the report reproducible
    batch_shape = RESAMPLE_COUNT // _BATCH_COUNT, len(sums)
    batches = (rng.integers(len(sums), size=batch_shape) for _ in range(_BATCH_COUNT))
    means = [sums[batch].sum(1) / total_weights[batch].sum(1) for batch in batches]
    lower_bound, upper_bound = np.percentile(means, (2.5, 97.5))
    return estimate._replace(interval=(float(lower_bound), float(upper_bound)))
