"""The default model, with its published weights."""

import numpy as np

import vos_jax
from data_pipelines.images import list_images
from tests.helpers.tiny import make_box_video
from vos_jax.evaluation.metrics import compute_j_and_f


def test_the_default_weights_follow_a_moving_box(real_weights):
    tracker, (frames, masks) = vos_jax.Tracker(real_weights), make_box_video(4, (96, 128))
    labels = [tracker.step(frame, None if t else masks[0]) for t, frame in enumerate(frames)]
    for object_id in (1, 2):
        predicted, ground_truth = labels[-1] == object_id, masks[-1] == object_id
        assert (predicted & ground_truth).sum() / (predicted | ground_truth).sum() > 0.9


def test_default_model_predicts_nothing_in_a_cutaway_and_recovers_after_it(
    shared_data, real_weights
):
    """Without `network.caution`, the person in the cutaway is segmented as the hiker."""
    davis = shared_data / "DAVIS"
    hike_paths, other_paths = (
        list_images(davis / "JPEGImages/480p" / name) for name in ("hike", "lucia")
    )
    ground_truth = [
        vos_jax.read_mask(path).ids for path in list_images(davis / "Annotations/480p/hike")
    ]
    tracker = vos_jax.Tracker(real_weights)
    tracker.reserve(ground_truth[0].shape, 2)  # the program of the test above
    tracker.step(vos_jax.read_frame(hike_paths[0]), ground_truth[0])
    labels = [
        tracker.step(vos_jax.read_frame(path))
        for path in (hike_paths[1], *other_paths[:3], hike_paths[2])
    ]
    assert not np.any(labels[1:4])
    assert compute_j_and_f(ground_truth[2] == 1, labels[4] == 1)[0] > 0.8
