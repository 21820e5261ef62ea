"""Scores a preset on DAVIS sequences, and on constructed cases of each kind of tracking error.

python benchmarks/accuracy.py --data DATA --output runs/accuracy
python benchmarks/accuracy.py --data DATA --output runs/fast --weights sam2-fast --suites dev

DATA holds DAVIS (splits train, val and multi) and DAVIS17 (split dev). Each video's scores and a
contact sheet are written to --output. A second run reuses them while its inputs are the same.
"""

import argparse
import hashlib
import json
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import hard_cases
import numpy as np
from hard_cases import Case, Step
from PIL import Image

from data_pipelines.datasets import Sequence, open_dataset
from data_pipelines.storage.ownership import require_local_path
from data_pipelines.video.overlay import draw_overlay
from vos_jax.cli.config import split_overrides
from vos_jax.evaluation.metrics import compute_j_and_f
from vos_jax.runtime.compile_cache import enable_compile_cache
from vos_jax.runtime.source_hash import compute_source_hash
from vos_jax.tracking.tracker import Tracker
from vos_jax.weights.loading import load_weights

SPLITS = {"dev": "DAVIS17", "multi": "DAVIS", "val": "DAVIS"}
SUITES = [*SPLITS, "corrections", "touch-ups", "cutaways", "other-scenes"]
SUITES += ["distractors", "nested", "large-frames"]
_RECOVERED_J = 0.5
_SHEET_FRAME_COUNT, _THUMBNAIL_WIDTH = 12, 320

# By object id, each scored frame's J, F, and whether the ground truth shows the object.
type Scores = dict[str, list[list[float]]]


def iterate_cases(suite: str, data: Path, stride: int) -> Iterator[Case]:
    """Yields the cases of one of `SUITES`. `stride` applies to whole sequences only."""

    def list_sequences(split: str) -> list[Sequence]:
        return list(open_dataset("davis17", data / SPLITS.get(split, "DAVIS"), split).sequences)

    if suite in SPLITS:
        yield from (hard_cases.make_sequence_case(x, stride) for x in list_sequences(suite))
    elif suite == "corrections":
        for sequence in list_sequences("dev"):
            yield from hard_cases.make_correction_cases(sequence)
    elif suite in ("touch-ups", "nested"):
        make_case = (
            hard_cases.make_nested_case if suite == "nested" else hard_cases.make_touch_up_case
        )
        yield from map(make_case, list_sequences("dev"))
    else:
        train = list_sequences("train")
        for index, sequence in enumerate(train):
            others = [train[(index + offset) % len(train)] for offset in (5, 11, 17, 23)]
            if suite in ("cutaways", "other-scenes") and index % 2 == (suite == "cutaways"):
                yield hard_cases.make_cutaway_case(sequence, others, suite == "other-scenes")
            elif suite == "distractors" and index % 8 == 3:
                yield hard_cases.make_distractor_case(sequence)
            elif suite == "large-frames" and index % 8 == 1:
                yield from hard_cases.make_large_frame_cases(sequence, others)


def track_video(tracker: Tracker, steps: Iterable[Step]) -> tuple[dict[str, Any], Image.Image]:
    """Returns the `Scores` and each step's seconds, and a contact sheet."""
    scores: Scores = {}
    seconds, thumbnails = [], []
    tracker.reset()
    for step in steps:
        if step.removed_id is not None:
            tracker.remove(step.removed_id)
        start_time = time.perf_counter()
        labels = tracker.step(step.frame, step.mask)
        seconds.append(time.perf_counter() - start_time)
        masks = tracker.get_masks()
        for object_id, expected in step.ground_truth.items():
            row = [*compute_j_and_f(expected, masks[object_id]), float(expected.any())]
            scores.setdefault(str(object_id), []).append(row)
        thumbnails.append(Image.fromarray(draw_overlay(step.frame, labels)))
        thumbnails[-1].thumbnail((_THUMBNAIL_WIDTH, _THUMBNAIL_WIDTH))
    indices = np.linspace(0, len(thumbnails) - 1, _SHEET_FRAME_COUNT).round().astype(int)
    rows = [np.hstack([thumbnails[i] for i in row]) for row in indices.reshape(2, -1)]
    return {"scores": scores, "seconds": seconds}, Image.fromarray(np.vstack(rows))


def summarize_sequences(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yields each object's J&F, their mean, and the time per frame."""
    means = []
    for name, result in results.items():
        values = [100 * np.mean(np.array(x)[:, :2]) for x in result["scores"].values()]
        means += values
        yield f"{name}: {', '.join(f'{x:.1f}' for x in values)}"
    frame_counts = [len(x["seconds"]) for x in results.values()]
    # The first two steps may compile.
    seconds = np.average(
        [np.mean(x["seconds"][2:]) for x in results.values()], weights=frame_counts
    )
    yield f"J&F {np.mean(means):.2f} over {len(means)} objects; {seconds:.3f} s per frame"


def summarize_cutaways(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yields both errors of presence: objects that are not back, and false masks."""
    recovered_count = false_count = absent_count = 0
    for name, result in results.items():
        j, _, is_visible = np.array(result["scores"]["1"]).T
        is_recovered, is_false = j[is_visible > 0].max() > _RECOVERED_J, j[is_visible == 0] < 1
        recovered_count += is_recovered
        false_count, absent_count = false_count + is_false.sum(), absent_count + len(is_false)
        if is_false.any() or not is_recovered:
            yield f"{name}: {'back' if is_recovered else 'lost'}, {is_false.sum()} false masks"
    yield (
        f"{recovered_count} of {len(results)} objects are back within 3 frames; "
        f"{false_count} of {absent_count} cutaway frames show a false mask"
    )


def summarize_differences(results: dict[str, dict[str, Any]]) -> Iterator[str]:
    """Yields each object's mean J beside its reference's."""
    differences = []
    for name, result in results.items():
        for object_id, scores in result["scores"].items():
            j, reference = (
                100 * np.array(x)[:, 0] for x in (scores, result["reference"][object_id])
            )
            differences.append(np.mean(j - reference))
            yield (
                f"{name}, object {object_id}: J {j.mean():.1f}, reference {reference.mean():.1f}; "
                f"worst frame {np.min(j - reference):+.1f}"
            )
    yield f"J less the reference's: mean {np.mean(differences):+.1f}, worst {min(differences):+.1f}"


def score_case(tracker: Tracker, case: Case, path: Path) -> dict[str, Any]:
    """Tracks `case` and its references, and writes its contact sheet beside `path`."""
    result, sheet = track_video(tracker, case.steps)
    sheet.save(path.with_suffix(".jpg"))
    result["reference"] = {}
    for steps in case.references:
        result["reference"] |= track_video(tracker, steps)[0]["scores"]
    return result


def run_benchmark() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--weights", default="sam2")
    parser.add_argument("--suites", nargs="+", choices=SUITES, default=SUITES)
    parser.add_argument("--cases", nargs="+", default=[""], help="only names that contain one")
    parser.add_argument("--stride", type=int, default=1, help="of the frames of whole sequences")
    arguments, settings = split_overrides(sys.argv[1:])
    args = parser.parse_args(arguments)
    require_local_path(args.output, "--output")
    enable_compile_cache()
    weights = load_weights(args.weights, settings)
    tracker, model = Tracker(weights), weights.model
    identity = [weights.digest(), model.settings(), compute_source_hash(model), args.stride]
    identity += [str(args.data.resolve()), Path(hard_cases.__file__).read_text()]
    run_key = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:12]
    for suite in args.suites:
        directory = args.output / run_key / suite
        directory.mkdir(parents=True, exist_ok=True)
        results = {}
        for case in iterate_cases(suite, args.data, args.stride):
            path = directory / f"{case.name}.json"
            if any(name in case.name for name in args.cases):
                if not path.exists():
                    path.write_text(json.dumps(score_case(tracker, case, path)))
                results[case.name] = json.loads(path.read_text())
        summarize: Callable[..., Iterator[str]] = summarize_differences
        if suite in SPLITS:
            summarize = summarize_sequences
        elif suite in ("cutaways", "other-scenes"):
            summarize = summarize_cutaways
        if results:
            print(f"{suite}:", *summarize(results), sep="\n  ", flush=True)


if __name__ == "__main__":
    run_benchmark()
