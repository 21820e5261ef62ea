"""Scores and times corrective clicks, and scores tracking from boxes and from simulated clicks.

python benchmarks/clicks.py corrections --data DATA --output runs/clicks --stride 16
python benchmarks/clicks.py redefinitions --data DATA --output runs/clicks
python benchmarks/clicks.py latency --data DATA --output runs/clicks --sequences bike-packing
python benchmarks/clicks.py prompts --data DATA --output runs/clicks --splits dev val

DATA holds DAVIS (split val) and DAVIS17 (split dev). Each sequence's scores are written to
--output, and a second run reuses them: choose another --output after a change to the code.
"""

import argparse
import collections
import contextlib
import functools
import io
import itertools
import json
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import jax
import numpy as np
from accuracy import SPLITS
from hard_cases import make_correction_cases, make_sequence_case

from data_pipelines.datasets import Sequence, open_dataset
from data_pipelines.prompts import Prompt
from data_pipelines.storage.atomic import write_file_atomically
from vos_jax.evaluation.boxes import BoxPromptTracker
from vos_jax.evaluation.clicks import ClickPromptTracker, find_next_click
from vos_jax.evaluation.ensemble import EnsembleTracker
from vos_jax.evaluation.metrics import compute_j_and_f
from vos_jax.notebook.annotator.session import AnnotationSession
from vos_jax.notebook.annotator.view_state import describe_session
from vos_jax.runtime.compile_cache import enable_compile_cache
from vos_jax.tracking.prompter import load_prompter
from vos_jax.tracking.saved_tracker import SavedTracker
from vos_jax.tracking.tracker import Tracker
from vos_jax.weights.loading import load_weights
from vos_jax.weights.storage import Weights

ROWS = ("masks", "boxes", "1-click", "3-click", "5-click")
_LATER_OFFSETS = 2, 4  # in frames of the whole sequence, from a committed click
_TIMED_CLICK_COUNT = 5
_MIN_CLICK_DISTANCE = 20  # pixels
_LOWERING_EVENT = "/jax/core/compile/jaxpr_to_mlir_module_duration"  # also for a cached program
_THIN_OBJECT = "kite-surf", "1"

type Scores = dict[str, Any]
type ScoreSequence = Callable[[Sequence], Scores]


class _Click(NamedTuple):
    changed_fraction: float  # of the union of the masks before and after it
    frame_index: int
    prompts: dict[int, Prompt]  # for one object
    before: SavedTracker
    after: SavedTracker  # without the click


def score_corrections(tracker: Tracker, stride: int, sequence: Sequence) -> Scores:
    """Previews one click in each object's largest error, on each frame of an uncorrected run.

    The positive and the negative click that change most are then committed, each on its own.

    Returns:
      Rows of J without and with a click, by kind of mask.
    """
    first_step, *steps = make_sequence_case(sequence, stride).steps
    tracker.reset()
    tracker.step(first_step.frame, first_step.mask)
    scores = collections.defaultdict(list)
    largest_clicks: dict[bool, _Click] = {}  # by whether it is positive
    for position, step in enumerate(steps, 1):
        before, tracked, prompts = tracker.snapshot(), tracker.preview(step.frame), {}
        for key, expected in step.ground_truth.items():
            if click := find_next_click(expected, tracked[key]):
                prompts[key] = _add_click(None, click, expected)
        corrected = tracker.preview(step.frame, prompts)
        tracker.step(step.frame)
        for key, prompt in prompts.items():
            expected = step.ground_truth[key]
            scores["clicked frame"].append(
                [_compute_j(expected, x[key]) for x in (tracked, corrected)]
            )
            change = 1 - _compute_j(tracked[key], corrected[key]) / 100
            largest = largest_clicks.get(bool(prompt.points))
            min_change = largest.changed_fraction if largest else 0
            if change > min_change and position * stride + max(_LATER_OFFSETS) < len(sequence):
                largest_clicks[bool(prompt.points)] = _Click(
                    change, position * stride, {key: prompt}, before, tracker.snapshot()
                )
    for largest in largest_clicks.values():
        for kind, row in _score_later_frames(tracker, sequence, largest):
            scores[kind].append(row)
    return scores


def _score_later_frames(
    tracker: Tracker, sequence: Sequence, click: _Click
) -> Iterator[tuple[str, list[float]]]:
    indices = [click.frame_index + offset for offset in _LATER_OFFSETS]
    tracker.resume(click.after)
    tracked = [tracker.step(sequence.frame(index)) for index in indices]
    tracker.resume(click.before)
    tracker.step(sequence.frame(click.frame_index), click.prompts)
    for index, labels in zip(indices, tracked, strict=True):
        pair, expected = (labels, tracker.step(sequence.frame(index))), sequence.mask(index).ids
        for key in tracker.object_ids:
            kind = "later frames" if key in click.prompts else "later frames, other objects"
            yield kind, [_compute_j(expected == key, x == key) for x in pair]


def score_redefinitions(tracker: Tracker, sequence: Sequence) -> Scores:
    """Narrows two objects to one by three clicks, and the reverse.

    Returns:
      For "narrow" and "widen", J on the clicked frame without and with the clicks; and on later
      frames, J of a new tracker that starts from the clicked mask, and of the corrected tracker.
    """
    scores: Scores = {}
    for case in itertools.islice(make_correction_cases(sequence), 2):
        clicked, *later = case.references[0]
        tracker.reset()
        for step in list(case.steps)[: -len(later) - 1]:
            tracker.step(step.frame, step.mask)
        expected, prompt = clicked.mask[1], None
        mask = tracked = tracker.preview(clicked.frame)[1]
        for _ in range(3):
            if click := find_next_click(expected, mask):
                prompt = _add_click(prompt, click, expected)
                mask = tracker.preview(clicked.frame, {1: prompt})[1]
        columns = []
        for source in prompt or mask, mask:
            tracker.step(clicked.frame, {1: source})
            columns.append(
                [_compute_j(x.ground_truth[1], tracker.step(x.frame) > 0) for x in later[1::2]]
            )
            tracker.reset()
        kind = case.name.split()[-1]
        scores[f"{kind}, clicked frame"] = [[_compute_j(expected, x) for x in (tracked, mask)]]
        scores[f"{kind}, later frames"] = list(zip(*columns[::-1], strict=True))
    return scores


def summarize_pairs(results: dict[str, Scores]) -> Iterator[str]:
    """Yields, for each kind of mask, the mean of both columns and their extreme differences."""
    for kind in dict.fromkeys(kind for scores in results.values() for kind in scores):
        rows = np.array([row for scores in results.values() for row in scores.get(kind, ())])
        gains, (before, after) = np.diff(rows), rows.mean(0)
        yield (
            f"{kind}: {len(rows)} masks, J {before:.1f} to {after:.1f}; "
            f"worst {gains.min():+.1f}, best {gains.max():+.1f}"
        )


def time_clicks(weights: str, sequence: Sequence) -> Scores:
    """Clicks on each object in the annotator: on the first frame, and then on a tracked frame.

    A click's time includes `Tracker.preview` or the prompter, saving, and encoding the image.

    Returns:
      By kind of click, rows of seconds, CPU seconds and compiled programs.
    """
    scores, events = collections.defaultdict(list), []
    jax.monitoring.register_event_duration_secs_listener(
        lambda event, duration_secs, **_: events.append(event)
    )

    def read_counters() -> np.ndarray:
        return np.array([time.perf_counter(), time.process_time(), events.count(_LOWERING_EVENT)])

    with tempfile.TemporaryDirectory() as directory, contextlib.redirect_stdout(io.StringIO()):
        video = Path(str(sequence.frames[0])).parent
        session = AnnotationSession(video, directory, frames="0:1", weights=weights)
        object_ids = np.unique(sequence.mask(0).ids)[1:].tolist()
        for position, stage in enumerate(("new", "tracked")):
            session.select_frame(position)
            for number, key in enumerate(object_ids, 1):
                if number not in session.annotations:
                    session.add_object()
                session.select_object(number)
                expected = sequence.mask(position).ids == key
                empty, is_clicked = np.zeros_like(expected), np.zeros(expected.shape, np.uint8)
                for count in range(_TIMED_CLICK_COUNT):
                    # A repeated click would find its result cached.
                    mask = np.where(is_clicked, expected, session.read_masks().get(number, empty))
                    if not (click := find_next_click(expected, mask)):
                        break
                    cv2.circle(is_clicked, click, _MIN_CLICK_DISTANCE, (1,), cv2.FILLED)
                    start = read_counters()
                    session.add_point(*click, is_positive=bool(expected[click[::-1]]))
                    describe_session(session)
                    kind = "further" if count else "first on a further object"
                    kind = "first on the frame" if (number, count) == (1, 0) else kind
                    scores[f"{stage}, {kind}"].append((read_counters() - start).tolist())
            if not position:
                session.track_objects()
    return scores


def summarize_times(results: dict[str, Scores]) -> Iterator[str]:
    """Yields the median and the longest time of each kind of click."""
    for kind in dict.fromkeys(kind for scores in results.values() for kind in scores):
        rows = np.array([row for scores in results.values() for row in scores.get(kind, ())])
        (median, cpu_median, _), (longest, cpu_longest, _) = np.median(rows, 0), rows.max(0)
        yield (
            f"{kind}: {len(rows)} clicks, median {median:.2f} s ({cpu_median:.2f} CPU-s), longest "
            f"{longest:.2f} s ({cpu_longest:.2f} CPU-s); {rows[:, 2].sum():.0f} compilations"
        )


def score_tracking(tracker: EnsembleTracker, stride: int, sequence: Sequence) -> Scores:
    """Returns each object's J&F over the frames after the first."""
    scores, steps = collections.defaultdict(list), list(make_sequence_case(sequence, stride).steps)
    results = tracker.track_frames((step.frame, step.mask) for step in steps)
    for step, result in zip(steps, results, strict=True):
        for key, expected in step.ground_truth.items():
            scores[str(key)].append(compute_j_and_f(expected, result.labels == key))
    return {key: 100 * float(np.mean(values)) for key, values in scores.items()}


def summarize_tracking(results: dict[str, Scores]) -> Iterator[str]:
    """Yields each object's J&F, and their mean with and without `kite-surf`'s thin lines."""
    for name, scores in results.items():
        yield f"{name}: {', '.join(f'{x:.1f}' for x in scores.values())}"
    values = {(name, key): x for name, scores in results.items() for key, x in scores.items()}
    others = [x for key, x in values.items() if key != _THIN_OBJECT]
    yield f"J&F {np.mean([*values.values()]):.1f}; without the thin lines {np.mean(others):.1f}"


def create_scorers(weights: Weights, rows: Iterable[str], stride: int) -> dict[str, ScoreSequence]:
    """Returns a function for each of `rows`. They share the encoding of a first frame."""
    arguments, prompter = (weights, jax.devices()[0], False, (1.0,)), load_prompter(weights)
    scorers: dict[str, ScoreSequence] = {}
    for row in rows:
        if row == "masks":
            tracker = EnsembleTracker(*arguments)
        elif row == "boxes":
            tracker = BoxPromptTracker(*arguments, prompter=prompter)
        else:
            tracker = ClickPromptTracker(*arguments, int(row[0]), prompter=prompter)
        scorers[row] = functools.partial(score_tracking, tracker, stride)
    return scorers


def score_sequences(
    sequences: Iterable[Sequence], scorers: dict[str, ScoreSequence], directory: Path
) -> dict[str, dict[str, Scores]]:
    """Returns the scores by row and sequence. Those that `directory` has are not computed."""
    results: dict[str, dict[str, Scores]] = {row: {} for row in scorers}
    for sequence in sequences:
        for row, score_sequence in scorers.items():
            if not (path := directory / row / f"{sequence.name}.json").exists():
                write_file_atomically(path, json.dumps(score_sequence(sequence)).encode())
            results[row][sequence.name] = json.loads(path.read_text())
    return results


def _add_click(prompt: Prompt | None, click: tuple[int, int], expected: np.ndarray) -> Prompt:
    """Returns `prompt` and `click`, which is positive if it is in the mask `expected` [y, x]."""
    points, exclude = ([*prompt.points], [*prompt.exclude]) if prompt else ([], [])
    (points if expected[click[::-1]] else exclude).append(click)
    return Prompt(points=points, exclude=exclude)


def _compute_j(expected: np.ndarray, mask: np.ndarray) -> float:
    return 100 * compute_j_and_f(expected, mask)[0]


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=["corrections", "redefinitions", "latency", "prompts"])
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--weights", default="sam2")
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=["dev"])
    parser.add_argument("--sequences", nargs="+", help="by default all of the splits")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS, help="of `prompts`")
    parser.add_argument("--stride", type=int, default=1, help="of the tracked frames")
    args = parser.parse_args()
    enable_compile_cache()
    summarize, scorers = summarize_pairs, {}
    if args.suite == "prompts":
        scorers = create_scorers(load_weights(args.weights), args.rows, args.stride)
        summarize = summarize_tracking
    elif args.suite == "latency":
        scorers[args.suite] = functools.partial(time_clicks, args.weights)
        summarize = summarize_times
    elif args.suite == "redefinitions":
        scorers[args.suite] = functools.partial(score_redefinitions, Tracker(args.weights))
    else:
        scorers[args.suite] = functools.partial(
            score_corrections, Tracker(args.weights), args.stride
        )
    directory = args.output / f"{Path(args.weights).stem}-stride-{args.stride}"
    for split in args.splits:
        dataset = open_dataset("davis17", args.data / SPLITS[split], split)
        sequences = [x for x in dataset if not args.sequences or x.name in args.sequences]
        for row, results in score_sequences(sequences, scorers, directory / split).items():
            print(f"{split}, {row}:", *summarize(results), sep="\n  ", flush=True)


if __name__ == "__main__":
    run_benchmark()
