"""Which images of a directory are the frames of a video, and their order. Only names are used."""

import collections
import itertools
import os
import re
from collections.abc import Iterable, Sequence
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple

from data_pipelines.errors import InputError
from data_pipelines.images import list_images

# The group captures a number with its sign, its dots or commas and its exponent, so that `split`
# alternates between text and numeric fields. A hyphen after a digit, as in a date, is text.
_NUMERIC_FIELD = re.compile(r"((?:(?<!\d)[-+])?\d+(?:[.,]\d+)*(?:e[-+]\d\d(?![\da-f]))?)")

# Matches the name of a file's first duplicate, such as `clip (1)`, and captures the original's.
_FIRST_DUPLICATE = re.compile(r"(.+?)[ _-]?\(?(?<!\d)[12]\)?")

# A second series with at least this fraction of the largest one's length could be the video too.
_AMBIGUOUS_LENGTH_RATIO = 0.25


class _ParsedName(NamedTuple):
    """A name such as `t_0.25s`, as `texts=("t_", "s")` and `numbers=(0.25,)`."""

    texts: tuple[str, ...]
    numbers: tuple[Decimal, ...]

    def get_sort_key(self) -> tuple[str, list[tuple[Decimal, str]]]:
        return self.texts[0], list(zip(self.numbers, self.texts[1:], strict=True))


def sort_frame_names(names: Iterable[str]) -> list[str]:
    """Returns file stems in time order: by the values of their numbers, with signs and decimals."""
    parsed = _parse_names(sorted(names))
    return sorted(parsed, key=lambda name: parsed[name].get_sort_key())


def parse_frame_numbers(names: Sequence[str]) -> list[tuple[Decimal, ...]]:
    """Returns the numbers in each of the file stems `names`, by which they are sorted."""
    parsed = _parse_names(names)
    return [parsed[name].numbers for name in names]


def list_frame_files(
    directory: Path, exclude: Iterable[str | os.PathLike[str]] = ()
) -> tuple[list[Path], list[Path]]:
    """Splits a directory's images into the frames of its video and the other images.

    Args:
      directory: the directory to list.
      exclude: files that are in neither result, such as input masks.

    Returns:
      The frames in time order, and the images outside their series.

    Raises:
      InputError: two images have the same frame number, or there are several series.
    """
    images = list_images(directory)
    if excluded := [Path(file).stat() for file in exclude if Path(file).is_file()]:
        inodes = {(status.st_dev, status.st_ino) for status in excluded}
        images = [file for file in images if _get_inode(file) not in inodes]
    if not images:
        return [], []
    all_series = group_series(images)
    frames, ignored = all_series[0], list(itertools.chain(*all_series[1:]))
    if len(frames) == 1:  # names without a common pattern
        return images, []
    runner_up = all_series[1] if ignored else []
    if len(runner_up) >= max(2, _AMBIGUOUS_LENGTH_RATIO * len(frames)) or (
        len(ignored) > len(frames)
    ):
        raise InputError(
            f"{directory} holds more than one series of images: {len(frames)} named like "
            f"{frames[0].name}, and {len(ignored)} more such as {runner_up[0].name}; "
            "move the video's frames to a separate directory, or name them all alike"
        )
    parsed = _parse_names([file.stem for file in frames])
    for file, next_file in itertools.pairwise(frames):
        if parsed[file.stem] == parsed[next_file.stem]:
            raise InputError(
                f"{directory} has two images for one frame: {file.name} and {next_file.name}"
            )
    return frames, ignored


def group_series(files: Sequence[Path]) -> list[list[Path]]:
    """Partitions `files` into series, longest first, each in time order.

    Names that differ only in their numbers have one pattern. Patterns with the same text before
    the first number are one series (`07_walk`, `08_run`), unless they repeat a frame number
    (`07`, `07_mask`), or a rare pattern is far from the others' numbers (`07`, `480p_preview`).
    An unnumbered name starts the series of its duplicates (`clip`, `clip (1)`, `clip (2)`).
    """
    parsed = _parse_names([file.stem for file in files])
    by_pattern = collections.defaultdict(list)
    for file in files:
        by_pattern[parsed[file.stem].texts].append(file)

    file_counts = collections.Counter(parsed[file.stem].texts[0] for file in files)
    bounds: dict[str, tuple[Decimal, Decimal]] = {}  # per prefix, of the first number
    by_prefix: dict[str, list[Path]] = {}
    # Per prefix: the number tuples in the series, and every leading part of those tuples.
    taken: dict[str, set[tuple[Decimal, ...]]] = collections.defaultdict(set)
    taken_heads: dict[str, set[tuple[Decimal, ...]]] = collections.defaultdict(set)
    all_series = []
    for texts, members in sorted(by_pattern.items(), key=lambda item: -len(item[1])):
        prefix = texts[0]
        numbers = {parsed[file.stem].numbers for file in members}
        heads = {values[:stop] for values in numbers for stop in range(len(values) + 1)}
        is_new = heads.isdisjoint(taken[prefix]) and numbers.isdisjoint(taken_heads[prefix])
        first_numbers = [values[0] for values in numbers if values]
        low, high = min(first_numbers, default=Decimal(0)), max(first_numbers, default=Decimal(0))
        if len(members) > (1 - _AMBIGUOUS_LENGTH_RATIO) * file_counts[prefix]:
            bounds[prefix] = low - (high - low), high + (high - low)
        min_number, max_number = bounds.get(prefix, (low, high))
        if not is_new or high < min_number or low > max_number:
            all_series.append(members)
            continue
        by_prefix.setdefault(prefix, []).extend(members)
        taken[prefix] |= numbers
        taken_heads[prefix] |= heads
    for series in (all_series := [*by_prefix.values(), *all_series]):
        series.sort(key=lambda file: (parsed[file.stem].get_sort_key(), file.name))
    singletons = {series[0].name: series for series in all_series if len(series) == 1}
    for series in all_series:
        match = len(series) > 1 and _FIRST_DUPLICATE.fullmatch(series[0].stem)
        if match and (original := singletons.get(match[1] + series[0].suffix)):
            series.insert(0, original.pop())
    return sorted(filter(None, all_series), key=len, reverse=True)


def _get_inode(file: Path) -> tuple[int, int] | None:
    if not file.exists():  # a broken link, which is reported when it is read
        return None
    status = file.stat()
    return status.st_dev, status.st_ino


def _parse_names(names: Sequence[str]) -> dict[str, _ParsedName]:
    """Parses each numeric field in the context of the same field of the similar names."""
    parts = {name: _NUMERIC_FIELD.split(name.casefold()) for name in names}
    for name_parts in parts.values():
        name_parts[1::2] = [field.replace(",", ".") for field in name_parts[1::2]]
    columns = collections.defaultdict(list)  # by the texts before the field
    for name_parts in parts.values():
        for index in range(1, len(name_parts), 2):
            columns[tuple(name_parts[:index:2])].append(name_parts[index])
    is_signed = {texts: _is_signed(texts[-1], fields) for texts, fields in columns.items()}
    is_decimal = {texts: _is_decimal(fields) for texts, fields in columns.items()}

    parsed = {}
    for name, name_parts in parts.items():
        texts = [name_parts[0]]
        numbers: list[Decimal] = []
        for index in range(1, len(name_parts), 2):
            column, field = tuple(name_parts[:index:2]), name_parts[index]
            if field.startswith("-") and not is_signed[column]:
                texts[-1], field = texts[-1] + "-", field[1:]
            components = [field] if is_decimal[column] else field.split(".")
            numbers += map(Decimal, components)
            texts += ["."] * (len(components) - 1) + [name_parts[index + 1]]
        parsed[name] = _ParsedName(tuple(texts), tuple(numbers))
    return parsed


def _is_signed(preceding_text: str, fields: Sequence[str]) -> bool:
    """Returns whether the hyphens that start `fields` are minus signs rather than separators."""
    # A separator is in every name, apart from one unrelated file's. A sign is not: `t-1`, `t0`.
    unsigned = [field for field in fields if not field.startswith("-")]
    if len(unsigned) > 1 or any(not field.strip("+0.") for field in unsigned):
        return True
    # `t_-2` is negative; `frame-2` is not, nor is the zero-based or padded `page_-00`.
    is_counter = any(re.match(r"-0(\d|$)", field) for field in fields)
    return preceding_text[-1:] in ("", "_", "=") and not is_counter


def _is_decimal(fields: Sequence[str]) -> bool:
    """Returns whether the dots in `fields` are decimal points rather than separators."""
    if any(field.count(".") > 1 for field in fields):
        return False
    if any("e" in field for field in fields):
        return True
    fractions = [field.partition(".")[2] for field in fields if "." in field]
    if len({len(fraction) for fraction in fractions}) <= 1:
        return True
    # Decimals of varying width have no trailing zero, so `1.9, 1.10` counts. Counters of varying
    # width have no leading zero, so `0.05, 0.10, 0.2` does not.
    long_fractions = [fraction for fraction in fractions if len(fraction) > 1]
    has_leading_zero = any(fraction.startswith("0") for fraction in long_fractions)
    return has_leading_zero or not any(fraction.endswith("0") for fraction in long_fractions)
