"""Clip sampling, augmentation, batching and `preview`."""

import collections
import contextlib
import dataclasses
import itertools
import threading

import numpy as np
import pytest
from PIL import Image

from data_pipelines.errors import InputError
from data_pipelines.masks import VOID, encode_mask
from data_pipelines.sampling.augment import Augmentation, warp_frame
from data_pipelines.sampling.batches import Mixture, iterate_batches
from data_pipelines.sampling.clips import ClipConfig, choose_frames, sample_clip
from data_pipelines.sampling.dataset_config import TrainingDatasetConfig
from data_pipelines.sampling.file_check import check_files
from tests.helpers import fake_datasets
from vos_jax.cli import main

CLIP_CONFIG = ClipConfig(frames=3, size=32, max_objects=2)
COLORS = {1: (255, 0, 0), 7: (0, 255, 0), 200: (0, 0, 255), VOID: (255, 255, 255)}


def write_images(root, count=1):
    """Writes images with one color per id, so that a frame determines its expected labels."""
    ids = np.zeros((120, 160), np.uint8)
    ids[20:60, 30:80], ids[20:60, 80:130], ids[60:100, 30:80], ids[60:100, 80:130] = COLORS
    frame = np.zeros((*ids.shape, 3), np.uint8)
    for label, color in COLORS.items():
        frame[ids == label] = color
    for name in ("images", "masks"):
        (root / name).mkdir(parents=True)
    for number in range(count):
        Image.fromarray(frame).save(root / f"images/{number}.png")
        (root / f"masks/{number}.png").write_bytes(encode_mask(ids, has_void=True))
    return TrainingDatasetConfig("images", str(root))


def take_batches(stream, count, *args, **kwargs):
    with contextlib.closing(iterate_batches(stream, *args, **kwargs)) as iterator:
        return list(itertools.islice(iterator, count))


@pytest.mark.parametrize("size", [32, 200])
def test_labels_move_with_their_frames(tmp_path, size):
    image = write_images(tmp_path).open("")[0]
    augmentation = Augmentation(degrees=40, shear=20, flip=0.5, colour=0, hue=0)
    observed = set()
    for seed in range(10):
        clip, _ = sample_clip(
            image,
            np.random.default_rng(seed),
            dataclasses.replace(CLIP_CONFIG, size=size),
            augmentation,
        )
        assert clip.objects == 2
        assert not np.array_equal(clip.frames[1], clip.frames[2])
        for label in (1, 2, VOID):
            color = np.median(clip.frames[0][clip.labels[0] == label], axis=0)
            is_exact = (clip.frames == color).all(axis=-1)
            assert (clip.labels[is_exact] == label).all()
            assert is_exact.sum() > 0.5 * (clip.labels == label).sum()
            observed.add((label == VOID, *color))
    assert observed == {(label == VOID, *color) for label, color in COLORS.items()}


def test_unrolled_clips_are_consecutive_and_have_late_objects(tmp_path):
    labels = fake_datasets.make_box_labels(4, {1: 0, 2: 2})
    fake_datasets.write_davis(tmp_path, {"a": labels}, "train")
    sequence = TrainingDatasetConfig("davis17", str(tmp_path), "train").open("")[0]
    late_counts = collections.Counter()
    for unroll, seed in itertools.product((False, True), range(12)):
        config = dataclasses.replace(CLIP_CONFIG, unroll=unroll)
        clip, name = sample_clip(sequence, np.random.default_rng(seed), config, Augmentation())
        assert clip.labels.max() == clip.objects
        late_counts[unroll] += clip.labels[0].max() < clip.objects
        assert not unroll or {*np.diff([int(x) for x in name[2:-1].split()])} in ({1}, {-1})
    assert late_counts[False] == 0 < late_counts[True]


def test_shrinking_averages_and_does_not_shift():
    frame = np.zeros((64, 64, 3), np.uint8)
    frame[:, :32:4] = 200
    small = warp_frame(frame, np.diag([1 / 4, 1 / 4, 1]), 16)
    assert (small[:, :8] == 50).all() and (small[:, 8:] == 0).all()


def test_crops_that_do_not_fit_are_still_random_and_inside():
    rng = np.random.default_rng(0)
    crops = np.linalg.inv([Augmentation().sample_crop((480, 854), 400, rng) for _ in range(100)])
    corners, ends = crops[:, :2, 2], (crops @ [400, 400, 1])[:, :2]
    assert corners.min() > -1e-6 and (ends < np.array([854, 480]) + 1e-6).all()
    assert np.ptp(corners[:, 0]) > 300


def test_stretched_crops_keep_the_image_aspect_ratio():
    augmentation = Augmentation(crop_area=(1, 1), crop_aspect=(1, 1), stretch=True)
    crop = augmentation.sample_crop((100, 400), 50, np.random.default_rng(0))
    np.testing.assert_allclose(crop, np.diag([50 / 400, 50 / 100, 1]), atol=1e-9)


@pytest.mark.parametrize(
    ("setting", "measure", "expected"),
    [
        ({"degrees": 20}, lambda m: np.degrees(np.arctan2(m[1, 0], m[0, 0])), (-20, 20)),
        ({"shear": 10}, lambda m: np.degrees(np.arctan(m[0, 1])), (-10, 10)),
        ({"scale": (0.9, 1.1)}, lambda m: m[1, 1] - 1, (-0.1, 0.1)),
        ({"shift": 0.1}, lambda m: m[0, 2], (-20, 20)),
        ({"flip": 0.3}, lambda m: m[0] @ [0, 0, 1], (0, 200)),
    ],
    ids=["degrees", "shear", "scale", "shift", "flip"],
)
def test_each_motion_fills_its_range(setting, measure, expected):
    identity = {"degrees": 0, "shear": 0, "scale": (1, 1), "shift": 0}
    augmentation, rng = Augmentation(**identity | setting), np.random.default_rng(0)
    values = [measure(augmentation.sample_motion((100, 200), rng)) for _ in range(300)]
    assert (min(values), max(values)) == pytest.approx(expected, rel=0.05)


def test_jitter_changes_colors_a_little_and_keeps_gray_neutral():
    frame = np.array([[[120, 120, 120], [180, 60, 40]]], np.uint8)
    rng = np.random.default_rng(0)
    results = np.array([Augmentation().jitter_colors(frame, rng) for _ in range(50)], int)
    assert np.ptp(results[:, 0, 0], axis=-1).max() <= 1
    assert 10 < np.abs(results - frame).max() < 60


def test_frames_keep_their_largest_gap_and_short_videos_repeat():
    rng, annotated = np.random.default_rng(0), tuple(range(0, 50, 5))
    gaps = np.diff([choose_frames(annotated, 5, 3, rng) for _ in range(200)])
    assert set(gaps.ravel()) == {-15, -10, -5, 5, 10, 15}
    assert (np.ptp(np.sign(gaps), axis=1) == 0).all()
    assert len(set(choose_frames(annotated, 10, None, rng))) == 10
    assert choose_frames((3, 4, 5), 6, 1, rng) == [3, 4, 5, 4, 3, 4]
    assert choose_frames((0,), 3, None, rng) == [0, 0, 0]


def test_an_image_without_objects_gives_an_empty_clip(tmp_path):
    source = write_images(tmp_path)
    (tmp_path / "masks/0.png").write_bytes(encode_mask(np.zeros((120, 160), np.uint8)))
    clip, _ = sample_clip(source.open("")[0], np.random.default_rng(0), CLIP_CONFIG, Augmentation())
    assert clip.objects == 0 and not clip.labels.any()


def test_mixtures_follow_their_weights_and_cover_each_source(tmp_path):
    images = dataclasses.replace(write_images(tmp_path, 4), weight=3)
    mixture = Mixture.open(
        {
            "still": images,
            "video": TrainingDatasetConfig("shapes"),
            "off": TrainingDatasetConfig(weight=0),
        }
    )
    names = take_batches(mixture.create_clip_stream(CLIP_CONFIG, seed=0), 1, 36)[0].names
    counts = collections.Counter(name.partition("[")[0] for name in names)
    assert counts == {f"still/{n}": 6 for n in range(4)} | {f"video/all-{n}": 2 for n in range(6)}


def test_batches_depend_on_the_seed_alone():
    mixture = Mixture.open({"discs": TrainingDatasetConfig("shapes")})
    stream = mixture.create_clip_stream(CLIP_CONFIG, seed=0)
    expected = take_batches(stream, 5, 4)
    for batch, resumed in zip(
        expected[2:], take_batches(stream, 3, 4, first_step=2, workers=2), strict=True
    ):
        assert batch.names == resumed.names
        np.testing.assert_array_equal(batch.clips.frames, resumed.clips.frames)
    assert take_batches(stream, 1, 1, first_step=5)[0].names == expected[1].names[1:2]
    second_host = take_batches(stream, 1, 4, first_step=3, host_index=1, host_count=2)[0]
    np.testing.assert_array_equal(second_host.clips.frames, expected[3].clips.frames[1::2])
    assert (
        take_batches(mixture.create_clip_stream(CLIP_CONFIG, seed=1), 1, 4)[0].names
        != expected[0].names
    )
    assert len({frames.tobytes() for batch in expected for frames in batch.clips.frames}) == 20


def test_batches_are_prefetched():
    sampled = threading.Semaphore(0)
    stream = Mixture.open({"discs": TrainingDatasetConfig("shapes")}).create_clip_stream(
        CLIP_CONFIG, seed=0
    )
    with contextlib.closing(
        iterate_batches(stream.map(lambda clip: sampled.release() or clip), 2)
    ) as batches:
        next(batches)
        assert all(sampled.acquire(timeout=60) for _ in range(3 * 2))


def test_bad_files_are_counted_by_source(tmp_path):
    sources = {name: write_images(tmp_path / name, 3) for name in ("a", "b", "good")}
    (tmp_path / "a/images/0.png").unlink()
    (tmp_path / "a/masks/2.png").write_bytes((tmp_path / "a/masks/2.png").read_bytes()[:-40])
    Image.new("RGB", (10, 20)).save(tmp_path / "b/images/1.png")
    with pytest.raises(InputError, match=r"a has 2 \(.*0\.jpg.*b has 1 \(.*160x120, but.*10x20\)$"):
        check_files(Mixture.open(sources).datasets)


@pytest.mark.parametrize("config", ["smoke", "sam2_refinement"])
def test_preview_refuses_a_mistyped_network_setting(tmp_path, capsys, config):
    command = ["preview", "--config", f"configs/{config}.py", "--output", str(tmp_path / "a.png")]
    assert main([*command, "--config.network.refien=false"]) == 1
    assert "did you mean 'network.refine'" in capsys.readouterr().err


def test_preview_draws_a_row_for_each_clip(tmp_path):
    output = tmp_path / "sheet.png"
    command = ["preview", "--config", "configs/smoke.py", "--output", str(output), "--clips", "5"]
    assert main([*command, "--config.clip.size=40", "--config.clip.frames=4"]) == 0
    sheet = np.array(Image.open(output))
    assert (sheet.shape[0] // 58, sheet.shape[1] // 44) == (5, 4)
    assert (sheet == (255, 0, 0)).all(axis=-1).any()  # the first object's outline


def test_preview_refuses_a_url(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["preview", "--config=smoke.py", "--output=gs://bucket/clips.png"]) == 1
    assert "must be a local path" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_preview_replaces_only_files_that_it_wrote(tmp_path, capsys):
    (output := tmp_path / "mask.png").write_bytes(
        original := encode_mask(np.ones((4, 4), np.uint8))
    )
    command = ["preview", "--config=configs/smoke.py", f"--output={output}", "--clips=1"]
    assert main(command) == 1
    assert "not written by preview" in capsys.readouterr().err and output.read_bytes() == original
    assert main([*command, "--overwrite"]) == main(command) == 0
    assert output.read_bytes() != original
