"""Aligns runs object by object, and groups seeds into rows. Scores range from 0 to 100."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from vos_jax.comparison import caveats
from vos_jax.comparison.estimates import Estimate, estimate_mean, estimate_paired_difference
from vos_jax.comparison.overlap import find_common_sequences
from vos_jax.comparison.runs import Run, TrackingLog
from vos_jax.comparison.seeds import group_seeds
from vos_jax.evaluation.scoring import (
    ObjectScores,
    compute_headline_terms,
    list_main_metrics,
    summarize_scores,
)

_STANDARD_METRICS = ("J&F-Mean", "J-Mean", "F-Mean")
# With fewer sequences, a 95% percentile interval covers clearly less than 95%.
_MIN_RELIABLE_SEQUENCE_COUNT = 20


@dataclasses.dataclass(frozen=True)
class Row:
    """A row of the summary table.

    Attributes:
      name: the row's label.
      runs: one run for each seed. All have the same objects, in the same order.
    """

    name: str
    runs: list[Run]

    @functools.cached_property
    def summary(self) -> dict[str, Estimate]:
        """The mean over seeds of each metric of `summarize_scores` that all runs have."""
        summaries = [summarize_scores(run.objects) for run in self.runs]
        return {
            metric: estimate_mean([100 * summary[metric] for summary in summaries])
            for metric in summaries[0]
            if all(metric in summary for summary in summaries)
        }

    @functools.cached_property
    def frame_scores(self) -> list[np.ndarray]:
        """For each object, [2, frame]: J and F, averaged over seeds."""
        return [
            100 * np.mean([(scores.j, scores.f) for scores in scores_by_seed], axis=0)
            for scores_by_seed in zip(*(run.objects for run in self.runs), strict=True)
        ]

    @functools.cached_property
    def object_scores(self) -> dict[str, np.ndarray]:
        """The arrays [object] of J&F, J and F, averaged over seeds.

        The headline metric precedes them if it is another one, and is defined for an object.
        """
        summaries = [[scores.summarize() for scores in run.objects] for run in self.runs]
        headline = list_main_metrics(self.runs[0].objects)[0]
        return {
            metric: 100 * np.mean([[x[metric] for x in objects] for objects in summaries], axis=0)
            for metric in (headline, *_STANDARD_METRICS)
            if all(metric in x for objects in summaries for x in objects)
        }

    def compute_frame_means(self, get_total: Callable[[TrackingLog], float | None]) -> list[float]:
        """Returns, for each run, the sum of `get_total` over its logs, per frame.

        It is empty if a compared sequence has no log, or `get_total` returns None for it.
        """
        rates = []
        for run in self.runs:
            totals = [x for log in run.logs.values() if (x := get_total(log)) is not None]
            if len(totals) < len(run.sequence_names):
                return []
            rates.append(sum(totals) / sum(len(log.bank_sizes) for log in run.logs.values()))
        return rates


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Runs that are aligned on the same objects.

    Attributes:
      rows: the runs, grouped by seed. The first row is the baseline.
      notes: caveats, which are printed with the scores.
    """

    rows: list[Row]
    notes: list[str]

    @property
    def baseline(self) -> Run:
        return self.rows[0].runs[0]

    @property
    def objects(self) -> list[ObjectScores]:
        return self.baseline.objects

    @property
    def scope(self) -> str:
        """A line with the data set, the splits, and the object and sequence counts."""
        splits = dict.fromkeys(run.dataset.split for row in self.rows for run in row.runs)
        objects = _format_count(len(self.objects), "object")
        sequences = _format_count(len(self.baseline.sequence_names), "sequence")
        return f"{self.baseline.dataset.name} {', '.join(splits)}: {objects} in {sequences}"

    @functools.cached_property
    def metrics(self) -> list[str]:
        """The keys of `Row.summary` to show: the benchmark's headline first, and users' last."""
        names = (list_main_metrics(row.runs[0].objects) for row in self.rows)
        return list(dict.fromkeys(name for row_names in names for name in row_names))

    @functools.cached_property
    def differences(self) -> list[Estimate | None]:
        """Each row's headline metric minus the baseline's; None for the baseline."""
        baseline_scores, *other_scores = (
            100 * np.mean([compute_headline_terms(run.objects)[0] for run in row.runs], axis=0)
            for row in self.rows
        )
        names, weights = [x.sequence for x in self.objects], compute_headline_terms(self.objects)[1]
        differences = (scores - baseline_scores for scores in other_scores)
        return [None, *(estimate_paired_difference(x, names, weights) for x in differences)]


def compare_runs(runs: list[Run], sequence_names: Sequence[str] = ()) -> Comparison:
    """Aligns `runs` on `sequence_names`, by default on all sequences that they have in common."""
    common_names, notes = find_common_sequences(runs, list(sequence_names))
    runs = [caveats.add_training_overlap(run.select_sequences(common_names)) for run in runs]
    groups, grouping_notes = group_seeds(runs)
    rows = [Row(name, group) for name, group in groups.items()]
    notes += grouping_notes + caveats.list_caveats(groups)
    sequence_count = len(common_names)
    if len(rows) > 1 and sequence_count == 1:
        notes.append("One sequence gives no interval.")
    elif len(rows) > 1 and sequence_count < _MIN_RELIABLE_SEQUENCE_COUNT:
        notes.append(f"With only {sequence_count} sequences, the intervals tend to be too narrow.")
    return Comparison(rows, notes)


def _format_count(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"
