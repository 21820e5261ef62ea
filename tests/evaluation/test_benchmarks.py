"""Each benchmark's own metrics, and the metrics that users register."""

import re
import shutil
import sys

import numpy as np
import pytest

from data_pipelines.datasets import open_dataset
from tests.evaluation import benchmark_trees as trees
from tests.evaluation.commands import read_json
from tests.helpers.fake_datasets import read_table
from tests.helpers.media import encode_image
from tests.helpers.processes import ROOT
from vos_jax.cli import main
from vos_jax.evaluation.metrics import METRICS, Metric
from vos_jax.evaluation.protocol import create_tasks
from vos_jax.evaluation.scoring import ObjectScores, compute_headline_terms

TREES = {
    "sav": (trees.write_sav, "val"),
    "lvos": (trees.write_lvos, "valid"),
    "mosev2": (trees.write_mosev2, "train"),
    "vost": (trees.write_vost, "val"),
    "ytvos19": (trees.write_youtube_vos, "valid"),
}
# What each benchmark's official tool computes on those trees, headline first. YouTube-VOS's tool
# was not available: its scores are from the DAVIS tool's functions, applied as the docs describe.
EXPECTED_SCORES = {
    "sav": {"J&F-Mean": 0.931522, "J-Mean": 0.903136, "F-Mean": 0.959907},
    "lvos": {"J&F-Mean": 0.765355}
    | {"J-Mean": 0.739805, "J-seen-Mean": 0.720624, "J-unseen-Mean": 0.758986}
    | {"F-Mean": 0.790904, "F-seen-Mean": 0.795467, "F-unseen-Mean": 0.786340}
    | {"V-Mean": 0.356558, "V-seen-Mean": 0.350028, "V-unseen-Mean": 0.363087},
    "mosev2": {"J&F_new": 0.748091, "J-Mean": 0.746757, "F_new": 0.749425}
    | {"disappear_J&F_new": 0.916672, "reappear_J&F_new": 0.778779}
    | {"F-Mean": 0.775303, "J&F-Mean": 0.761030},
    "vost": {"J_last-Mean": 0.866994, "J_last-Recall": 1, "J_last-Decay": 0.038917}
    | {"J-Mean": 0.901278, "J-Recall": 1, "J-Decay": 0.058772},
    "ytvos19": {"G": 0.752636, "J-Seen": 0.817280, "F-Seen": 0.814436}
    | {"J-Unseen": 0.636910, "F-Unseen": 0.741920},
}


@pytest.fixture
def run_score(tmp_path):
    """Scores a benchmark's tree, which it writes on first use, into `out`; returns the status."""

    def run_command(dataset, *flags):
        write_tree, split = TREES[dataset]
        if not (tmp_path / "data").exists():
            write_tree(tmp_path / "data", tmp_path / "results")
        paths = [f"--root={tmp_path}/data", f"--results={tmp_path}/results"]
        data = [f"--dataset={dataset}", f"--split={split}", *paths]
        return main(["score", *data, f"--output={tmp_path}/out", *flags])

    return run_command


@pytest.fixture
def registry(monkeypatch):
    """`METRICS`, whose new entries are removed after the test."""
    monkeypatch.setattr(METRICS, "_classes", dict(METRICS._classes))
    return METRICS


@pytest.mark.parametrize("dataset", TREES)
def test_scores_equal_those_of_the_official_tool(tmp_path, run_score, capsys, dataset):
    assert run_score(dataset) == 0
    record, expected = read_json(tmp_path / "out/run.json"), EXPECTED_SCORES[dataset]
    assert {name: record["scores"][name] for name in expected} == pytest.approx(expected, abs=1e-6)
    headline = next(iter(expected))
    assert record["headline"] == record["main_metrics"][0] == headline
    output = capsys.readouterr()
    assert (output.out.splitlines()[1].split()[0], output.err) == (headline, "")
    objects = [ObjectScores(**x) for x in read_json(tmp_path / "out/scores.json")["objects"]]
    values, weights = compute_headline_terms(objects)
    assert np.average(values, weights=weights) == pytest.approx(expected[headline], abs=1e-6)


def test_lvos_without_its_unseen_list_does_not_use_the_official_names(tmp_path, run_score, capsys):
    trees.write_lvos(tmp_path / "data", tmp_path / "results")
    (tmp_path / "data/unseen_videos.txt").unlink()
    assert run_score("lvos") == 0
    assert "copy unseen_videos.txt" in capsys.readouterr().err
    (table,) = read_table(tmp_path / "out/global_results-valid.csv")
    assert list(table) == ["J&F-Pooled", "J-Pooled", "F-Pooled"]
    assert float(table["J-Pooled"]) == round((2 * 0.720624 + 3 * 0.758986) / 5, 3)


def test_sav_objects_overlap_and_start_on_their_first_visible_mask(tmp_path):
    trees.write_sav(tmp_path, tmp_path / "results")
    _, task = create_tasks(open_dataset("sav", tmp_path / "sav_val", "val"))
    assert [(x.name, x.first) for x in task.targets] == [("000", 0), ("001", 0), ("002", 6)]
    masks = task.read_input_mask(0)
    assert list(masks) == [1, 2] and (masks[1] & masks[2]).any()
    np.testing.assert_array_equal(task.sequence.mask(0).ids == 2, masks[2])  # the smaller object


@pytest.mark.parametrize(
    "colors", [[False, True], np.uint8([0, 1]), np.uint8([(0, 0, 0), (0, 0, 9)])], ids=str
)
def test_sav_results_may_use_any_nonzero_value(tmp_path, run_score, colors):
    trees.write_sav(tmp_path / "data", tmp_path / "results")
    for index, mask in enumerate(trees.draw_objects("a", is_result=True)[1]):
        pixels = np.asarray(colors)[mask.astype(int)]
        (tmp_path / f"results/a/000/{index:05d}.png").write_bytes(encode_image(pixels))
    assert run_score("sav") == 0
    scores = read_json(tmp_path / "out/run.json")["scores"]
    assert scores["J-Mean"] == pytest.approx(EXPECTED_SCORES["sav"]["J-Mean"], abs=1e-6)
    assert read_table(tmp_path / "out/per-sequence_results-val.csv")[0]["Sequence"] == "a_000"


@pytest.mark.parametrize(
    ("path", "content", "message"),
    [
        ("results/a/001", None, "a/001/00002.png (5 of 25"),
        ("results/a/001/00002.png", np.uint8([[0, 1, 2]]), "00002.png has 3 distinct values"),
        ("results/a/001/00002.png", np.uint8([[0, 1]]), "is 2x1, but"),
        ("data/sav_val/Annotations_6fps/a/hand/00000.png", np.uint8([[1]]), "found 000, 001, hand"),
        ("data/sav_val/Annotations_6fps/a/0/00000.png", np.uint8([[1]]), "by distinct numbers"),
    ],
)
def test_invalid_sav_file_is_named(tmp_path, run_score, capsys, path, content, message):
    trees.write_sav(tmp_path / "data", tmp_path / "results")
    if content is None:
        shutil.rmtree(tmp_path / path)
    else:
        (tmp_path / path).parent.mkdir(exist_ok=True)
        (tmp_path / path).write_bytes(encode_image(content))
    assert run_score("sav") == 1
    assert message in capsys.readouterr().err


def test_vost_test_split_requires_the_frames_at_5_fps(tmp_path):
    trees.write_vost(tmp_path, tmp_path / "results")
    for path in sorted((tmp_path / "Annotations/a").iterdir())[1:]:
        path.unlink()
    shutil.copytree(tmp_path / "JPEGImages_10fps/a", tmp_path / "JPEGImages/a")
    for path in sorted((tmp_path / "JPEGImages/a").iterdir())[1::2]:
        path.unlink()
    sequence = open_dataset("vost", tmp_path, "val")[0]
    assert (len(sequence), sequence.result_frames) == (14, tuple(range(0, 14, 2)))


@pytest.mark.usefixtures("registry")
def test_documented_metric_is_scored(tmp_path, run_score, monkeypatch, capsys):
    (source,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs/evaluation.md").read_text(), re.S)
    (tmp_path / "my_metrics.py").write_text(source)
    monkeypatch.setattr(sys, "path", list(sys.path))
    assert run_score("mosev2", "--metrics=recall") == 1
    assert "--import FILE.py" in capsys.readouterr().err
    flags = [f"--import={tmp_path}/my_metrics.py", "--metrics", "recall", "j_last"]
    assert run_score("mosev2", *flags, "adaptive_boundary") == 0
    del sys.modules["my_metrics"]
    expected, actual = (trees.draw_labels("a", is_result=x)[1:-1] == 1 for x in (False, True))
    recalls = [b[a].mean() for a, b in zip(expected, actual, strict=True) if a.any()]
    row = read_table(tmp_path / "out/per-sequence_results-train.csv")[0]
    assert row["recall"] == f"{np.mean(recalls):.3f}"
    record = read_json(tmp_path / "out/run.json")
    assert {"recall", "J_last-Mean"} < set(record["main_metrics"]) < set(record["scores"])


@pytest.mark.parametrize(
    ("result", "message"),
    [({"J-Mean": 2}, "redefines the score 'J-Mean'"), ([1, 2], "must return a number")],
)
def test_invalid_metric_is_named(run_score, registry, capsys, result, message):
    registry.register("invalid")(type("Invalid", (Metric,), {"score_object": lambda *_: result}))
    assert run_score("vost", "--metrics=invalid") == 1
    assert message in capsys.readouterr().err
