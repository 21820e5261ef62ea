"""Refinement-only training (`head.clips`): patches, and the cache of coarse logits."""

import json

import jax
import numpy as np
import pytest
import safetensors.numpy

import vos_jax
from data_pipelines.sampling.batches import Mixture
from data_pipelines.sampling.clips import Clip
from data_pipelines.sampling.pasting import paste_object
from data_pipelines.sampling.patches import Patch, find_examples, sample_patches
from tests.helpers.tiny import make_tiny_weights
from vos_jax.cli import main
from vos_jax.settings import flatten_settings
from vos_jax.training import head, loop
from vos_jax.training.config import parse_train_settings
from vos_jax.weights.loading import load_model
from vos_jax.weights.workdir_format import list_checkpoints


def make_full_frame(coarse_shift=0):
    labels = np.zeros((1, 64, 64), np.uint8)
    labels[0, 8:24, 12:40], labels[0, 32:56, 4:16] = 1, 2
    frames = np.uint8(np.repeat(100 * labels[..., None], 3, -1))
    coarse = np.float16([labels[0, ::4, ::4] == n for n in (1, 2)]) * 2 - 1
    return Patch(frames, labels, np.ones(2, bool), np.roll(coarse, coarse_shift, 2))


def test_patches_are_aligned_and_contain_a_boundary():
    stream = sample_patches(find_examples(make_full_frame(), "boxes"), 32, seed=0)
    patches = [stream[index][0] for index in range(40)]
    for frames, labels, _, coarse in patches:
        assert len(np.unique(labels)) > 1
        np.testing.assert_array_equal(coarse > 0, [labels[0, ::4, ::4] == n for n in (1, 2)])
        assert all(np.ptp(frames[labels == n], axis=0).max() == 0 for n in np.unique(labels))
    assert len({patch.labels.tobytes() for patch in patches}) > len(patches) / 2
    assert not find_examples(make_full_frame(coarse_shift=6), "another object")


def test_pasted_object_is_labeled_and_never_hides_another():
    def make_clip(gray_level):
        labels = np.zeros((3, 64, 64), np.uint8)
        labels[:, 20:44, 20:44] = 1
        return Clip(np.repeat(gray_level * labels[..., None], 3, -1), labels, np.array(1, np.int32))

    results = [
        paste_object(make_clip(100), make_clip(250), np.random.default_rng(seed))
        for seed in range(30)
    ]
    assert {int(result.objects) for result in results} == {1, 2}
    for frames, labels, objects in results:
        assert labels.max() == objects and np.sum(labels[0] == 1) >= 24 * 24 / 2
        assert objects == 1 or frames[labels == 2].mean() > 200 > 120 > frames[labels == 1].mean()


@pytest.mark.usefixtures("local_device")
def test_refinement_trains_alone_from_a_fingerprinted_cache(tmp_path, monkeypatch):
    initial_weights, cache = make_tiny_weights("sam2"), tmp_path / "cache"
    headless = {
        "params": {
            k: x for k, x in initial_weights.variables["params"].items() if k != "refinement"
        }
    }
    model = initial_weights.model.override({"network.refine": False})
    vos_jax.save_weights(
        vos_jax.Weights(model, initial_weights.variables | headless), tmp_path / "start.safetensors"
    )
    # Seeded weights predict noise.
    monkeypatch.setattr("data_pipelines.sampling.patches._MIN_AGREEMENT", 0)
    track_calls, track_clip = [], head._track_clip
    monkeypatch.setattr(
        head, "_track_clip", lambda *args: track_calls.append(1) or track_clip(*args)
    )
    settings = {
        "start_from": str(tmp_path / "start.safetensors"),
        "reset": ("refinement",),
        "head": {"clips": 4, "patch": 32, "cache": str(cache)},
        "clip": {"frames": 2, "size": 64, "max_objects": 2},
        "sources": {"discs": {"dataset": "shapes", "split": "train", "paste": 0.5}},
        "optimizer.learning_rate": 3e-3,
    } | {"clips": 160, "batch": 4, "log_every": 10}

    assert loop.run_training(settings, str(tmp_path / "a")) == 0
    rows = [json.loads(row) for row in (tmp_path / "a/metrics.jsonl").read_text().splitlines()]
    assert rows[-1]["cross_entropy"] < 0.7 * rows[0]["cross_entropy"]
    trained = vos_jax.load_weights(tmp_path / "a").tensors()
    for name, tensor in initial_weights.tensors().items():
        assert np.array_equal(trained[name], tensor) == ("/refinement/" not in name), name
    checkpoint = vos_jax.load_weights(list_checkpoints(tmp_path / "a")[-1], {"bank.recent": 2})
    assert checkpoint.digest() == vos_jax.load_weights(tmp_path / "a").digest()
    assert checkpoint.model == load_model(tmp_path / "a", {"bank.recent": 2})
    paths = str(tmp_path / "a"), str(tmp_path / "head.safetensors")
    assert main(["convert", *paths, "--refinement-only"]) == 0
    refinement_tensors = safetensors.numpy.load_file(tmp_path / "head.safetensors")
    assert refinement_tensors.keys() == {name for name in trained if "/refinement/" in name}

    config, sources, _ = parse_train_settings(flatten_settings(settings))
    clips = Mixture.open(sources).create_clip_stream(config.clip, config.seed)
    head.track_clips(config, vos_jax.load_weights(tmp_path / "a"), clips, cache)
    assert len(track_calls) == 4, "changing only the refinement must not invalidate the cache"
    changed = vos_jax.Weights(
        initial_weights.model, jax.tree.map(lambda x: 1.01 * x, initial_weights.variables)
    )
    head.track_clips(config, changed, clips, cache)
    head.track_clips(config, changed, clips[1:], cache)
    assert len(track_calls) == 9 and len(list(cache.iterdir())) == 4

    next(cache.iterdir()).write_bytes(b"truncated")
    with pytest.raises(vos_jax.InputError, match=r"coarse\.safetensors is damaged"):
        head.track_clips(config, changed, clips[1:], cache)
    with pytest.raises(vos_jax.InputError, match="which this network lacks"):
        loop.run_training(settings | {"network.refine": False, "reset": ()}, str(tmp_path / "b"))
