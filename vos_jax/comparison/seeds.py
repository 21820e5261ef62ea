"""Groups the runs that repeat one experiment with different seeds."""

import itertools
from collections import Counter
from typing import Any

from vos_jax.comparison.overlap import format_names
from vos_jax.comparison.runs import Run
from vos_jax.settings import diff_settings

_SEED_SETTING = "training.seed"


def group_seeds(runs: list[Run]) -> tuple[dict[str, list[Run]], list[str]]:
    """Returns the groups by row name, and a note for each name that is not one experiment.

    Runs form a group only if their recorded settings and code are equal, except for the seed. They
    must also have the same name, or else distinct training seeds.
    """
    name_counts = Counter(run.name for run in runs)
    groups: list[list[Run]] = []

    def belongs_to_group(run: Run, group: list[Run]) -> bool:
        if _list_differences(run, group[0]):
            return False
        if name_counts[run.name] > 1 or name_counts[group[0].name] > 1:
            return run.name == group[0].name
        # A repeated seed gets a separate row, since it would bias the deviation toward 0.
        return run.settings.get(_SEED_SETTING) not in [x.settings.get(_SEED_SETTING) for x in group]

    for run in runs:
        if group := next((group for group in groups if belongs_to_group(run, group)), None):
            group.append(run)
        else:
            groups.append([run])

    groups_by_name: dict[str, list[Run]] = {}
    notes = []
    for group in groups:
        name = base_name = _derive_row_name(group)
        for number in itertools.count(2):
            if name not in groups_by_name:
                break
            name = f"{base_name} ({number})"
        groups_by_name[name] = group
        if differences := _list_differences(groups_by_name[base_name][0], group[0]):
            notes.append(
                f"{base_name} and {name} are not seeds of one experiment: they differ in "
                f"{format_names(differences)}."
            )
    return groups_by_name, notes


def _list_differences(first: Run, second: Run) -> list[str]:
    """Returns the names of the settings, other than the seed, that distinguish two experiments."""

    def describe_experiment(run: Run) -> dict[str, Any]:
        return run.settings | {_SEED_SETTING: None, "code": run.environment.get("code")}

    return list(diff_settings(describe_experiment(first), describe_experiment(second)))


def _derive_row_name(runs: list[Run]) -> str:
    """Returns a pattern that matches the runs' names, such as "ft-*" for "ft-0" and "ft-1"."""
    names = list(dict.fromkeys(run.name for run in runs))
    if len(names) == 1:
        return names[0]
    prefix = _find_common_prefix(names)
    suffix = _find_common_prefix([name[len(prefix) :][::-1] for name in names])[::-1]
    return f"{prefix}*{suffix}" if prefix else ", ".join(names)


def _find_common_prefix(names: list[str]) -> str:
    columns = itertools.takewhile(lambda chars: len(set(chars)) == 1, zip(*names, strict=False))
    return "".join(chars[0] for chars in columns)
