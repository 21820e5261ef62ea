import io
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from data_pipelines.datasets import open_dataset
from data_pipelines.video.frames import read_frame
from tests.evaluation.commands import (
    VIDEOS,
    assert_same_masks,
    assert_same_run,
    make_command,
    make_weights,
    read_json,
)
from tests.helpers import fake_datasets
from tests.helpers.fake_datasets import make_box_labels, read_results, write_davis
from tests.helpers.media import encode_image
from tests.helpers.processes import ROOT, make_host_flags, start_process, wait_for_exit_codes
from tests.helpers.tiny import make_tiny_weights
from vos_jax import Tracker, read_mask
from vos_jax.cli import main
from vos_jax.cli.config import read_config
from vos_jax.evaluation import tracking
from vos_jax.evaluation.ensemble import EnsembleTracker
from vos_jax.evaluation.protocol import create_tasks

LATE_OBJECT_LABELS = make_box_labels(9, {1: 2, 3: 4})


def test_masks_equal_those_of_a_tracker_given_the_first_mask(workspace):
    masks = read_results(workspace / "reference/masks")
    assert len(masks) == 22
    tracker, sequence = (
        Tracker(make_weights()),
        open_dataset("davis17", workspace / "davis", "val")[1],
    )
    for index, ground_truth in enumerate(VIDEOS["b"]):
        labels = tracker.step(sequence.frame(index), None if index else ground_truth)
        np.testing.assert_array_equal(masks[f"b/{index:05d}"], labels)
    # Otherwise, the comparisons in this file would hold for any tracker.
    assert len({masks[f"{name}/0000{index}"].tobytes() for name in "ab" for index in (1, 2)}) == 4


def test_record_describes_the_run(workspace):
    run = read_json(workspace / "reference/run.json")
    assert run["weights_sha256"] == make_weights().digest()
    assert run["config"]["bank.budget"] == 120
    assert (run["masks"], run["frames"], run["sequences"]) == ("masks", 22, list("abcd"))
    assert run["frames_per_second"] > 0
    assert len(set(run["masks_sha256"].values())) == len(run["masks_sha256"]) == 4
    logs = [read_json(workspace / f"reference/tracking/{name}.json") for name in "abcd"]
    assert run["bank"]["mean_size"] == np.mean([x for log in logs for x in log["bank"]["size"]])
    assert run["bank"]["evicted"] == sum(sum(log["bank"]["evicted"]) for log in logs)
    assert run["peak_host_bytes"] > 1e8
    assert {"vos-jax", "jax", "python"} < set(run["versions"])
    bank = read_json(workspace / "reference/tracking/a.json")["bank"]
    assert {name: len(values) for name, values in bank.items()} == dict.fromkeys(
        ("size", "merged", "evicted", "expired"), 7
    )
    assert bank["size"][0] == 3 * 12  # slots times positions
    for frame in range(1, 7):
        added = 3 * 12 - bank["merged"][frame] - bank["evicted"][frame] - bank["expired"][frame]
        assert bank["size"][frame] == bank["size"][frame - 1] + added


def test_score_and_validate_agree_with_evaluate(workspace, tmp_path):
    data = ["--dataset=davis17", f"--root={workspace}/davis", "--split=val"]
    assert (
        main(["score", *data, f"--results={workspace}/reference/masks", f"--output={tmp_path}"])
        == 0
    )
    scores = read_json(workspace / "reference/scores.json")
    assert read_json(tmp_path / "scores.json") == scores
    dataset = open_dataset("davis17", workspace / "davis", "val")
    assert tracking.validate_weights(make_weights(), dataset) == scores["summary"]


def test_validation_stops_within_a_sequence(workspace):
    tasks = create_tasks(open_dataset("davis17", workspace / "davis", "val"))
    responses = iter([False, False, True])  # a fourth poll would raise
    assert tracking.score_tasks(make_weights(), tasks[:1], responses.__next__) is None
    assert tracking.score_tasks(make_weights(), []) == []


def test_each_frame_is_read_once(workspace, tmp_path, monkeypatch):
    paths, read_bytes = [], Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: paths.append(path) or read_bytes(path))
    assert main(make_command(workspace, tmp_path)) == 0
    frame_paths = sorted(path for path in paths if path.suffix == ".jpg")
    assert frame_paths == sorted((workspace / "davis").rglob("*.jpg"))


@pytest.mark.parametrize("red", [(128, 0, 0), (255, 0, 0)])
def test_masks_have_the_colors_of_painted_ground_truth(workspace, tmp_path, red):
    root = write_davis(tmp_path / "davis", {"d": VIDEOS["d"]})
    colors = np.uint8([(0, 0, 0), red, (0, 0, 0), (0, 0, 255)])
    for index, ids in enumerate(VIDEOS["d"]):
        (root / f"Annotations/480p/d/{index:05d}.png").write_bytes(encode_image(colors[ids]))
    assert main(make_command(workspace, tmp_path / "run", root=root)) == 0
    first_mask = Image.open(tmp_path / "run/masks/d/00000.png").convert("RGB")
    np.testing.assert_array_equal(first_mask, colors[VIDEOS["d"][0]])
    expected = tracking.validate_weights(make_weights(), open_dataset("davis17", root, "val"))
    assert read_json(tmp_path / "run/scores.json")["summary"] == expected


def test_print_config_needs_no_data(workspace, capsys):
    flags = [f"--weights={workspace}/tiny.safetensors", "--config.flip=true", "--split=train"]
    config_flag = f"--config={ROOT}/configs/eval_davis17.py"
    assert (
        main(["evaluate", config_flag, *flags, "--config.bank.policy=first", "--print-config"]) == 0
    )
    settings = json.loads(capsys.readouterr().out)
    expected = {"dataset": "davis17", "split": "train", "flip": True, "bank.policy": "first"}
    assert expected.items() < settings.items()
    assert settings["network.width"] == make_weights().model.network.width
    assert main(["evaluate", config_flag, *flags]) == 1
    assert "--root, --output" in capsys.readouterr().err


def test_prepared_data_gives_the_same_run(workspace, tmp_path):
    assert (
        main(["prepare", "--dataset=davis17", f"--root={workspace}/davis", f"--output={tmp_path}"])
        == 0
    )
    assert main(make_command(workspace, tmp_path / "run", root=tmp_path)) == 0
    assert_same_run(tmp_path / "run", workspace / "reference")


# XLA's rounding on a CPU depends on its thread count, which four devices raise to four or more.
# So the run on one device is in the same process, where it also reuses that device's programs.
FOUR_DEVICES_THEN_ONE_SCRIPT = """
import json, sys, jax
from vos_jax.cli import main

assert main(json.loads(sys.argv[1])) == 0
devices = jax.local_devices()
jax.local_devices = lambda *_, **__: devices[:1]
assert main(json.loads(sys.argv[2])) == 0
"""


def test_four_devices_give_the_same_run(workspace, tmp_path):
    commands = [json.dumps(make_command(workspace, tmp_path / name)) for name in ("4", "1")]
    process = start_process("-c", FOUR_DEVICES_THEN_ONE_SCRIPT, *commands, JAX_NUM_CPU_DEVICES="4")
    assert wait_for_exit_codes(process) == [0]
    for count in (4, 1):
        assert len(read_json(tmp_path / f"{count}/run.json")["devices"]) == count
    assert_same_run(tmp_path / "4", tmp_path / "1")


# Both commands run in the same processes, which saves their startup time.
SUCCEED_THEN_FAIL_SCRIPT = """
import json, sys
from vos_jax.cli import main

assert [main(json.loads(arguments)) for arguments in sys.argv[1:]] == [0, 1]
"""


def test_two_hosts_give_the_same_run_and_fail_together(workspace, tmp_path, capfd):
    root = shutil.copytree(workspace / "davis", tmp_path / "davis")
    (root / "JPEGImages/480p/b/00000.jpg").write_text("?")
    good, bad = (
        make_command(workspace, tmp_path / "good"),
        make_command(workspace, tmp_path / "bad", root=root),
    )
    hosts = [
        start_process("-c", SUCCEED_THEN_FAIL_SCRIPT, json.dumps(good + host), json.dumps(bad))
        for host in make_host_flags()
    ]
    assert wait_for_exit_codes(*hosts) == [0, 0]
    assert len(read_json(tmp_path / "good/run.json")["devices"]) == 2
    assert_same_run(tmp_path / "good", workspace / "reference")
    line = f"error: host 1: {root}/JPEGImages/480p/b/00000.jpg is not a readable image\n"
    assert capfd.readouterr().err.count(line) == 2
    assert (tmp_path / "bad/tracking/c.json").is_file()  # the other host finished its shard


@pytest.mark.parametrize("dataset", ["davis17", "ytvos18", "lvos", "folders"])
def test_later_ground_truth_does_not_reach_the_tracker(workspace, tmp_path, dataset):
    def run_evaluation(labels, output):
        if dataset == "lvos":
            fake_datasets.write_lvos(root, labels, {1: (2, 8), 3: (4, 8)})
        elif dataset == "ytvos18":
            fake_datasets.write_youtube_vos(root, "train", {"v": labels})
        else:
            write_davis(root, {"v": labels[2:]})
            fake_datasets.write_videos(root / "val", {"v": labels})
        for file in root.rglob("*.jpg"):  # only the ground_truth changes
            file.write_bytes(frame_bytes.setdefault(file, file.read_bytes()))
        assert main(make_command(workspace, output, dataset=dataset, root=root, split=split)) == 0
        return read_json(output / "scores.json")

    root, frame_bytes = tmp_path / "data", {}
    split = {"lvos": "valid", "ytvos18": "train"}.get(dataset, "val")
    corrupt = LATE_OBJECT_LABELS.copy()
    corrupt[3:, :16] = corrupt[3:, :16, ::-1]  # object 1, also on the frame where 3 is given
    corrupt[5:, 16:] = corrupt[5:, 16:, ::-1]
    assert run_evaluation(LATE_OBJECT_LABELS, tmp_path / "clean") != run_evaluation(
        corrupt, tmp_path / "corrupt"
    )
    assert_same_masks(tmp_path / "clean", tmp_path / "corrupt")


def read_submission(run):
    with zipfile.ZipFile(run / "submission.zip") as archive:
        return {name: Image.open(io.BytesIO(archive.read(name))) for name in archive.namelist()}


@pytest.mark.parametrize(("dataset", "split"), [("davis17", "test-dev"), ("mose", "valid")])
def test_submission_has_sequences_at_the_root(workspace, tmp_path, dataset, split):
    write_davis(tmp_path, {"d": VIDEOS["d"]}, "test-dev", only=[0])
    fake_datasets.write_videos(tmp_path / "valid", {"d": VIDEOS["d"]}, only=[0])
    assert (
        main(make_command(workspace, tmp_path / "run", dataset=dataset, root=tmp_path, split=split))
        == 0
    )
    expected = read_results(workspace / "reference/masks")
    np.testing.assert_equal(
        {name: np.asarray(image) for name, image in read_submission(tmp_path / "run").items()},
        {f"{name}.png": ids for name, ids in expected.items() if name.startswith("d/")},
    )
    assert not list((tmp_path / "run").glob("*.csv"))


def check_youtube_vos_zip(workspace, root, labels, *settings):
    """Objects 1 and 3 start on frames 2 and 4 of 9, and every second frame is required."""
    data = {"dataset": "ytvos18", "root": root, "split": "valid"}
    assert main(make_command(workspace, root / "run", *settings, **data)) == 0
    images = read_submission(root / "run")
    assert list(images) == [f"Annotations/v/{frame:05d}.png" for frame in (12, 14, 16, 18)]
    assert {(image.mode, image.size[::-1]) for image in images.values()} == {("P", labels[0].shape)}
    first, second, *later = map(np.asarray, images.values())
    np.testing.assert_array_equal(first, labels[2])
    np.testing.assert_array_equal(second == 3, labels[4] == 3)
    assert set(np.unique([second, *later])) == {0, 1, 3}
    assert read_json(root / "run/run.json")["frames"] == 9


def test_youtube_vos_submission_has_the_required_frames(workspace, tmp_path, capsys):
    check_youtube_vos_zip(
        workspace,
        fake_datasets.write_youtube_vos(tmp_path, "valid", {"v": LATE_OBJECT_LABELS}),
        LATE_OBJECT_LABELS,
    )
    assert "all_frames" not in capsys.readouterr().out
    shutil.rmtree(tmp_path / "valid_all_frames")
    assert (
        main(
            make_command(workspace, tmp_path / "o", dataset="ytvos18", root=tmp_path, split="valid")
        )
        == 0
    )
    assert "need the all_frames download" in capsys.readouterr().out


def test_youtube_vos_submission_accepts_real_frames(workspace, tmp_path, shared_data):
    (real,) = open_dataset("davis17", shared_data / "DAVIS", "multi")
    labels = np.stack([real.mask(index).ids for index in range(9)])
    labels *= (labels == 1) & (np.arange(9) >= 2)[:, None, None] | (labels == 3)
    labels[:4] *= labels[:4] != 3
    fake_datasets.write_youtube_vos(tmp_path, "valid", {"v": labels})
    for file in tmp_path.rglob("*.jpg"):
        shutil.copyfile(real.frames[int(file.stem) - 10], file)
    check_youtube_vos_zip(workspace, tmp_path, labels, "--config.network.short_side=32")


def track_video(root, weights, **options):
    (task,) = create_tasks(open_dataset("folders", root))
    inputs = ((task.sequence.frame(i), task.read_input_mask(i)) for i in range(len(task.sequence)))
    results = EnsembleTracker(weights, **options).track_frames(inputs)
    return [(result.labels, result.bank) for result in results]


def test_with_flip_a_mirrored_video_gives_mirrored_masks(tmp_path):
    plain, mirror = (
        fake_datasets.write_videos(tmp_path / name, {"v": LATE_OBJECT_LABELS})
        for name in ("a", "b")
    )
    for file in mirror.glob("*/v/*"):
        pixels = read_frame(file) if file.suffix == ".jpg" else read_mask(file).ids
        file.write_bytes(encode_image(pixels[:, ::-1]))

    def is_symmetric(flip):
        plain_results, mirrored_results = (
            track_video(root, make_weights(), flip=flip) for root in (plain, mirror)
        )
        return all(
            (a == b[:, ::-1]).all()
            for (a, _), (b, _) in zip(plain_results, mirrored_results, strict=True)
        )

    assert is_symmetric(flip=True)
    assert not is_symmetric(flip=False)


def test_scales_enlarge_frames_even_for_a_network_that_would_not(tmp_path):
    root = fake_datasets.write_videos(tmp_path, {"v": make_box_labels(3, {3: 0})})
    small, large, both = (
        track_video(root, make_tiny_weights("paper", {"bank.budget": 300}), scales=scales)
        for scales in ((1,), (2,), (1, 2))
    )
    assert large[0][1]["size"] == 4 * small[0][1]["size"]
    np.testing.assert_array_equal(both[0][0], make_box_labels(1, {3: 0})[0])
    small, large, both = small[1][0], large[1][0], both[1][0]
    assert (small != large).any()
    np.testing.assert_array_equal(both[small == large], small[small == large])


@pytest.mark.parametrize(
    ("content", "message", "mask_count"),
    [
        (None, "00002.jpg is missing (1 missing in all)", 0),
        (b"?", "00002.jpg is not a readable image", 2),
        (encode_image(np.zeros((9, 8, 3), np.uint8)), "00002.jpg is 8x9, but the first frame", 2),
    ],
    ids=["missing", "damaged", "resized"],
)
def test_invalid_frame_is_named_and_earlier_masks_are_kept(
    workspace, tmp_path, capsys, content, message, mask_count
):
    frame = write_davis(tmp_path, {"d": VIDEOS["d"]}) / "JPEGImages/480p/d/00002.jpg"
    frame.write_bytes(content) if content else frame.unlink()
    assert main(make_command(workspace, tmp_path / "run", root=tmp_path)) == 1
    assert message in capsys.readouterr().err
    assert len(read_results(tmp_path / "run/masks")) == mask_count


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--config.flop=true"], "did you mean 'flip'"),
        (["--config.scales=0,1"], "scales must be positive"),
        ([f"--config={ROOT}/configs/eval_davis17.py:lates"], "did you mean 'latest'"),
        (["--num-processes=2"], "need --coordinator"),
        (["--coordinator=127.0.0.1"], "must be HOST:PORT"),
        (["--coordinator=127.0.0.1:1", "--num-processes=2", "--process-id=2"], "from 0 to N - 1"),
        (["--clicks=0"], "--clicks must be from 1 to 20"),
        (["--clicks=1", "--boxes"], "omitted with --boxes"),
        (["--metrics=j_lats"], "did you mean 'j_last'"),
        (["--sequences=z"], "has no sequence 'z'"),
        (
            ["--output=gs://bucket/run"],
            "--output must be a local path, not the URL gs://bucket/run",
        ),
    ],
)
def test_invalid_arguments_are_rejected(workspace, tmp_path, capsys, flags, message):
    assert main(make_command(workspace, tmp_path / "run", *flags)) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("config", "policy", "refine", "score"),
    [
        ("davis17.py", "adaptive", True, "74.6"),
        ("davis17.py:first", "first", True, "66.2"),
        ("davis17.py:latest", "latest", True, "68.4"),
        ("davis17.py:first_and_latest", "first_and_latest", True, "73.1"),
        ("davis17.py:first_and_latest_five", "first_and_latest", True, "71.6"),
        ("davis17.py:afb_only", "adaptive", False, "70.2"),
        ("davis17.py:confidence_loss", "adaptive", False, "72.7"),
        ("davis17.py:local_refinement", "adaptive", True, "72.1"),
        ("davis17.py:pretrain_only", "adaptive", True, "60.9"),
        ("davis17.py:every_fifth", "every_fifth", True, "no score"),
        ("ytvos18.py", "adaptive", True, "79.6"),
        ("longvideos.py", "adaptive", True, "83.3"),
    ],
)
def test_configs_match_the_papers_experiments(config, policy, refine, score):
    settings = read_config(f"{ROOT}/configs/eval_{config}")
    assert score in settings.pop("reported")
    assert config.startswith(settings.pop("dataset"))
    del settings["split"]
    model = make_tiny_weights("paper").model.override(settings)
    assert (model.bank.name, model.network.refine) == (policy, refine)


def test_a_config_names_the_data_and_the_reported_score(workspace, tmp_path, capsys):
    config = f"--config={ROOT}/configs/eval_davis17.py:first"
    paths = [f"--root={workspace}/davis", f"--weights={workspace}/tiny.safetensors"]
    assert main(["evaluate", config, *paths, "--sequences=d", f"--output={tmp_path}/run"]) == 0
    assert "reported for davis17 val: J&F 66.2" in capsys.readouterr().out
    assert read_json(tmp_path / "run/tracking/d.json")["bank"]["size"] == [3 * 12] * 4
