import json
import shutil

import numpy as np
import pytest

from data_pipelines.masks.palette import DEFAULT_PALETTE
from data_pipelines.storage.atomic import write_file_atomically
from tests.evaluation.commands import read_files
from tests.helpers import fake_datasets
from tests.helpers.crashes import record_snapshots
from tests.helpers.fake_datasets import make_box_labels, read_table, write_davis, write_masks
from tests.helpers.media import encode_image
from vos_jax.cli import main


@pytest.fixture
def run_score(tmp_path):
    """Scores `tmp_path/results` against `tmp_path/data` into `tmp_path/out`; returns the status."""

    def run_command(*more, dataset="davis17", split="val", root="data", results="results"):
        paths = {"root": root, "results": results, "output": "out"}
        flags = [f"--{flag}={tmp_path / path}" for flag, path in paths.items()]
        return main(["score", f"--dataset={dataset}", f"--split={split}", *flags, *more])

    return run_command


@pytest.fixture
def ground_truth(tmp_path):
    """A DAVIS tree with two objects, and perfect results."""
    labels = make_box_labels(6, {1: 0, 2: 0})
    write_davis(tmp_path / "data", {"a": labels})
    write_masks(tmp_path / "results/a", labels)
    return labels


def read_scores(tmp_path):
    return json.loads((tmp_path / "out/scores.json").read_text())


@pytest.mark.parametrize(("method", "means"), [("stm", (86.95, 94.04)), ("osvos", (78.55, 83.67))])
def test_per_frame_scores_match_the_published_ones(shared_data, tmp_path, run_score, method, means):
    assert run_score(root=shared_data / "DAVIS", results=shared_data / "published" / method) == 0
    published = json.loads((shared_data / "published" / f"{method}.json").read_text())
    actual = read_scores(tmp_path)
    assert {entry["sequence"] for entry in actual["objects"]} == set(published)
    for entry in actual["objects"]:
        np.testing.assert_allclose(entry["j"], published[entry["sequence"]]["J"], rtol=0, atol=1e-3)
        np.testing.assert_allclose(entry["f"], published[entry["sequence"]]["F"], rtol=0, atol=1e-3)
    summary = actual["summary"]
    assert (100 * summary["J-Mean"], 100 * summary["F-Mean"]) == pytest.approx(means, abs=0.01)


def test_score_writes_the_official_tables_and_a_record(tmp_path, run_score, ground_truth):
    ground_truth[[0, 5]] = 0  # the first and last frames do not count
    ground_truth[4][ground_truth[4] == 2] = 0
    write_masks(tmp_path / "results/a", ground_truth)
    assert run_score() == 0
    assert (tmp_path / "out/global_results-val.csv").read_text() == (
        "J&F-Mean,J-Mean,J-Recall,J-Decay,F-Mean,F-Recall,F-Decay\n"
        "0.875,0.875,0.875,0.250,0.875,0.875,0.250\n"
    )
    assert (tmp_path / "out/per-sequence_results-val.csv").read_text() == (
        "Sequence,J-Mean,F-Mean\na_1,1.000,1.000\na_2,0.750,0.750\n"
    )
    last = read_table(tmp_path / "out/per-frame_results-val.csv")[-1]
    assert last == {"Sequence": "a_2", "Frame": "00004", "J": "0.000000", "F": "0.000000"}
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert record["version"] == 1
    assert record["masks"] == str(tmp_path / "results")
    assert record["dataset"] == {"name": "davis17", "root": str(tmp_path / "data"), "split": "val"}


def test_a_gap_in_the_ids_is_no_object_and_a_lost_object_scores_zero(tmp_path, run_score):
    labels = make_box_labels(5, {1: 0, 3: 0})
    write_davis(tmp_path / "data", {"a": labels})
    write_masks(tmp_path / "results/a", labels * (labels == 1))
    assert run_score() == 0
    assert [(entry["id"], entry["j"]) for entry in read_scores(tmp_path)["objects"]] == [
        (1, [1, 1, 1]),
        (3, [0, 0, 0]),
    ]
    assert read_scores(tmp_path)["summary"]["J&F-Mean"] == 0.5


def test_void_counts_as_background(tmp_path, run_score):
    labels = make_box_labels(3, {1: 0, 255: 0})
    write_davis(tmp_path / "data", {"a": labels})
    write_masks(tmp_path / "results/a", (labels > 0).astype(np.uint8))
    assert run_score() == 0
    assert [(entry["id"], entry["j"]) for entry in read_scores(tmp_path)["objects"]] == [(1, [0.5])]


@pytest.mark.parametrize(
    ("dataset", "scored_frames"), [("davis17", ["00003"]), ("longvideos", ["00003", "00007"])]
)
def test_sparse_annotations_are_scored(tmp_path, run_score, dataset, scored_frames):
    labels = make_box_labels(8, {1: 0})
    write_davis(tmp_path / "data", {"a": labels}, only=(0, 3, 7))
    fake_datasets.write_videos(tmp_path / "data", {"a": labels}, only=(0, 3, 7))
    (tmp_path / "data/val.txt").write_text("a\n")
    write_masks(tmp_path / "results/a", labels, only=(3, 7))
    assert run_score(dataset=dataset) == 0
    (entry,) = read_scores(tmp_path)["objects"]
    assert (entry["frames"], entry["j"]) == (scored_frames, [1] * len(scored_frames))


def test_old_tables_are_not_reused(tmp_path, run_score, ground_truth):
    assert run_score("--temporal") == 0
    assert read_table(tmp_path / "out/extra_results-val.csv") == [{"T-Mean": "0.000"}]
    write_masks(tmp_path / "results/a", 0 * ground_truth)
    assert run_score() == 0
    assert read_table(tmp_path / "out/global_results-val.csv")[0]["J&F-Mean"] == "0.000"
    assert not (tmp_path / "out/extra_results-val.csv").exists()


def test_flicker_raises_t(tmp_path, run_score, ground_truth):
    ground_truth[::2, :, :20] = 0
    write_masks(tmp_path / "results/a", ground_truth)
    assert run_score("--temporal") == 0
    assert read_scores(tmp_path)["summary"]["T-Mean"] > 0.1


def test_the_scores_of_other_results_are_kept(tmp_path, run_score, ground_truth, capsys):
    write_masks(tmp_path / "other/a", 0 * ground_truth)
    assert (run_score(), run_score(results="other")) == (0, 1)
    assert "holds another run: its masks" in capsys.readouterr().err
    assert read_scores(tmp_path)["summary"]["J&F-Mean"] == 1


@pytest.mark.parametrize(
    ("inject_fault", "message"),
    [
        (lambda root, _: (root / "results/a/00002.png").unlink(), "a/00002.png (1 of 4"),
        (lambda root, _: shutil.rmtree(root / "results/a"), "expected a in"),
        (lambda root, _: (root / "results/a/00002.png").write_text("?"), "00002.png is not a"),
        (lambda root, ids: write_masks(root / "results/a", ids[:, :40]), "64x40, but"),
        (lambda root, ids: write_masks(root / "results/a", 3 * ids), "has the id 3"),
        (lambda root, ids: write_davis(root / "data", {"a": 0 * ids}), "00000.png is empty"),
        (lambda root, ids: write_davis(root / "data", {"b": ids}, only=[0]), "first masks only"),
        (
            lambda root, ids: write_davis(root / "data", {"a": ids, "b": ids}, only=[0]),
            "b has first masks only, while other",
        ),
    ],
)
def test_errors_are_one_line_with_a_failing_status(
    tmp_path, run_score, ground_truth, capsys, inject_fault, message
):
    inject_fault(tmp_path, ground_truth)
    assert run_score() == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_rgb_results_are_matched_by_color(tmp_path, run_score, ground_truth):
    for index, ids in enumerate(ground_truth):
        (tmp_path / f"results/a/{index:05d}.png").write_bytes(encode_image(DEFAULT_PALETTE[ids]))
    assert run_score() == 0
    assert read_scores(tmp_path)["summary"]["J&F-Mean"] == 1


def test_black_and_white_results_are_the_only_object(tmp_path, run_score, ground_truth):
    write_davis(tmp_path / "data", {"a": 3 * np.uint8(ground_truth == 1)})
    for index, ids in enumerate(ground_truth):
        (tmp_path / f"results/a/{index:05d}.png").write_bytes(
            encode_image(np.uint8(255) * (ids == 1))
        )
    assert run_score() == 0
    assert [(entry["id"], entry["j"]) for entry in read_scores(tmp_path)["objects"]] == [
        (3, [1] * 4)
    ]


def test_id_255_of_grayscale_ground_truth_is_an_object_in_the_results(
    tmp_path, run_score, ground_truth
):
    gray_levels = np.uint8([0, 128, 255])[ground_truth]
    gray_levels[2][gray_levels[2] == 128] = 0
    write_masks(tmp_path / "results/a", gray_levels)
    for index, levels in enumerate(gray_levels):
        (tmp_path / f"data/Annotations/480p/a/{index:05d}.png").write_bytes(encode_image(levels))
    assert run_score() == 0
    objects = read_scores(tmp_path)["objects"]
    assert [(entry["id"], entry["j"]) for entry in objects] == [(128, [1] * 4), (255, [1] * 4)]


def test_a_name_like_a_formula_stays_text(tmp_path, run_score, ground_truth):
    write_davis(tmp_path / "data", {"=1+1,2": ground_truth})
    write_masks(tmp_path / "results/=1+1,2", ground_truth)
    assert run_score() == 0
    for table in ("per-sequence", "per-frame"):
        assert read_table(tmp_path / f"out/{table}_results-val.csv")[0]["Sequence"] == "'=1+1,2_1"


def test_lvos_objects_count_between_their_start_and_end(tmp_path, run_score):
    labels = make_box_labels(7, {1: 0, 2: 2})
    names = fake_datasets.write_lvos(tmp_path / "data", labels, {1: (0, 4), 2: (2, 6)})
    write_masks(tmp_path / "results/v", labels, names)
    assert run_score(dataset="lvos", split="valid") == 0
    assert [entry["frames"] for entry in read_scores(tmp_path)["objects"]] == [
        names[1:4],
        names[3:6],
    ]


def test_youtube_vos_reports_seen_unseen_and_g(tmp_path, run_score):
    labels = make_box_labels(7, {1: 0, 2: 0, 3: 2})
    videos = {f"v{number}": labels * (labels < 3) for number in range(3)} | {"rare": labels}
    fake_datasets.write_youtube_vos(tmp_path / "data", "train", videos, {("rare", 3): "okapi"})
    for name in videos:
        names = [f"{10 + index:05d}" for index in range(7)]
        write_masks(tmp_path / "results" / name, labels * (labels < 3), names)
    assert run_score(dataset="ytvos18", split="holdout") == 0
    assert read_table(tmp_path / "out/extra_results-holdout.csv") == [
        {"G": "0.500", "J-Seen": "1.000", "F-Seen": "1.000"}
        | {"J-Unseen": "0.000", "F-Unseen": "0.000"}
    ]
    assert read_scores(tmp_path)["summary"]["J&F-Mean"] == pytest.approx(4 / 5)
    assert read_scores(tmp_path)["objects"][-1]["frames"] == ["00014", "00016"]


def test_first_masks_of_late_objects_are_not_ground_truth(tmp_path, run_score, capsys):
    fake_datasets.write_youtube_vos(
        tmp_path / "data", "valid", {"a": make_box_labels(7, {1: 0, 2: 2})}
    )
    assert run_score(dataset="ytvos19", split="valid") == 1
    assert "first masks only" in capsys.readouterr().err


def list_scored_frames(tmp_path):
    """Returns the indices of each object's scored frames, after checking that J is 1 on all."""
    objects = read_scores(tmp_path)["objects"]
    assert {j for entry in objects for j in entry["j"]} == {1}
    return {f"{x['sequence']}_{x['id']}": list(map(int, x["frames"])) for x in objects}


@pytest.mark.parametrize(("dataset", "split"), [("davis17", "val"), ("folders", "all")])
@pytest.mark.parametrize("frame_count", [1, 2])
def test_short_sequence_is_named_as_unscored(
    tmp_path, run_score, ground_truth, capsys, dataset, split, frame_count
):
    videos = {"a": ground_truth, "short": ground_truth[:frame_count]}
    write_davis(tmp_path / "data", videos)
    fake_datasets.write_videos(tmp_path / "custom", videos)
    root = "data" if dataset == "davis17" else "custom"
    assert run_score(dataset=dataset, split=split, root=root) == 0
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("unscored: short has")


def test_object_that_starts_too_late_is_named_as_unscored(tmp_path, run_score, capsys):
    labels = make_box_labels(5, {1: 0, 2: 3})
    fake_datasets.write_videos(tmp_path / "data", {"a": labels})
    write_masks(tmp_path / "results/a", labels)
    assert run_score(dataset="folders", split="all") == 0
    assert "unscored: object 2 of a" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("annotated", "shows_both", "expected"),
    [
        (range(6), False, {"a_1": [1, 3, 4], "a_2": [3, 4]}),
        (range(6), True, {"a_1": [1, 2, 3, 4], "a_2": [3, 4]}),
        ((0, 2, 5), False, {"a_1": [5], "a_2": [5]}),
        ((0, 2), True, {"a_1": [2]}),
        ((0, 5), True, {"a_1": [5]}),
    ],
)
def test_custom_videos_are_scored_on_what_is_annotated(
    tmp_path, run_score, annotated, shows_both, expected
):
    labels = make_box_labels(6, {1: 0, 2: 2})
    write_masks(tmp_path / "results/a", labels)
    if not shows_both:
        labels[2][labels[2] == 1] = 0
    fake_datasets.write_videos(tmp_path / "data", {"a": labels}, only=annotated)
    assert run_score(dataset="folders", split="all") == 0
    assert list_scored_frames(tmp_path) == expected


def test_object_missing_from_a_later_mask_is_scored_as_absent(tmp_path, run_score):
    labels = make_box_labels(5, {1: 0, 2: 0, 3: 2})
    write_masks(tmp_path / "results/a", labels)
    labels[1] = 0
    labels[2][labels[2] == 1] = 0  # this mask starts object 3, and also shows object 2
    fake_datasets.write_videos(tmp_path / "data", {"a": labels})
    assert run_score(dataset="folders", split="all") == 0
    assert [entry["j"] for entry in read_scores(tmp_path)["objects"]] == [[0, 0, 1], [0, 1, 1], [1]]


@pytest.mark.parametrize("name", ["global_results-val.csv", "per-sequence_results-val.csv"])
def test_official_tools_tables_need_overwrite(tmp_path, run_score, ground_truth, capsys, name):
    write_file_atomically(tmp_path / "out" / name, b"official")
    assert run_score() == 1
    assert f"{name} is from no known run" in capsys.readouterr().err
    assert read_files(tmp_path / "out") == {name: b"official"}
    assert run_score("--overwrite") == 0
    assert read_table(tmp_path / "out" / name)[0]["J-Mean"] == "1.000"


def test_overwrite_replaces_scores_only_after_scoring(tmp_path, run_score, ground_truth):
    assert run_score() == 0
    expected = read_files(tmp_path / "out")
    write_davis(tmp_path / "data", {"a": ground_truth}, "train")
    write_masks(tmp_path / "other/a", 0 * ground_truth, only=[1])
    assert run_score("--overwrite", results="other", split="train") == 1
    assert read_files(tmp_path / "out") == expected
    write_masks(tmp_path / "other/a", 0 * ground_truth)
    with record_snapshots(tmp_path / "out", ".staging") as snapshots:
        assert run_score("--overwrite", results="other", split="train") == 0
    for snapshot in snapshots:  # a rerun after a kill
        assert run_score("--overwrite", f"--output={snapshot}", results="other", split="train") == 0
        assert read_files(snapshot) == read_files(tmp_path / "out")
    assert read_scores(tmp_path)["summary"]["J&F-Mean"] == 0
    assert not list((tmp_path / "out").glob("*-val.csv"))


def test_output_url_is_refused(tmp_path, run_score, ground_truth, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert run_score("--output=gs://bucket/scores") == 1
    assert "--output must be a local path" in capsys.readouterr().err
    assert not (tmp_path / "gs:").exists()


@pytest.mark.parametrize(
    ("path", "is_named"), [("@eaDir/a", False), ("#recycle", False), ("New directory", True)]
)
def test_directory_that_is_not_a_sequence_is_skipped(
    tmp_path, run_score, ground_truth, capsys, path, is_named
):
    root = fake_datasets.write_videos(tmp_path / "custom", {"a": ground_truth})
    (root / "JPEGImages" / path).mkdir(parents=True)
    assert run_score(dataset="folders", split="all", root="custom") == 0
    assert list(list_scored_frames(tmp_path)) == ["a_1", "a_2"]
    assert (path in capsys.readouterr().err) == is_named
    write_masks(root / "Annotations/b", ground_truth)  # with masks, missing frames are an error
    (root / "JPEGImages/b").mkdir()
    assert run_score(dataset="folders", split="all", root="custom") == 1
