"""`sam2`'s presence threshold, and the pointers that hold its references."""

import jax
import numpy as np
import pytest

import vos_jax
from tests.helpers.tiny import make_box_video, make_tiny_weights
from vos_jax.networks.sam2.appearance import compute_color_histogram, compute_presence_threshold

IS_LEFT = np.broadcast_to(np.arange(256) < 128, (256, 256))
IMAGE = np.where(IS_LEFT[..., None], np.float32([1, 0, 0]), np.float32([0, 0, 1]))


@pytest.mark.parametrize(
    ("mask", "reference_height", "expected"),
    [
        (np.s_[:, :32], 64, 0),
        (np.s_[:, 32:], 64, 6),
        (np.s_[:, 32:], 0, 0),
        (np.s_[:, 16:40], 64, 4.15),  # a third has other colors
        (np.s_[:4, 28:34], 64, 4.15),  # the same, in a fragment of a large object
        (np.s_[:4, 28:34], 1, 0),  # the same, but the object has too few pixels to tell
        (np.s_[:4, :6], 64, 0),  # a fragment in the object's colors
    ],
)
def test_other_colors_raise_the_threshold(mask, reference_height, expected):
    reference = IS_LEFT[::4, ::4] & (np.arange(64)[:, None] < reference_height)
    references = np.pad(compute_color_histogram(IMAGE, reference)[None], ((0, 1), (0, 0)))
    logits = np.full((64, 64), -5.0)
    logits[mask] = 5
    threshold = compute_presence_threshold(4, IMAGE, references, logits)
    assert threshold == pytest.approx(expected, abs=0.01)


def test_the_policy_first_makes_a_frame_independent_of_the_frames_between():
    weights = make_tiny_weights("sam2", {"bank.policy": "first", "network.zoom": 1})
    (frames, masks), outputs = make_box_video(11, ids=(1,)), []
    for indices in (range(11), [0, *range(9, 0, -1), 10]):
        pairs = ((frames[i], None if i else masks[0]) for i in indices)
        outputs.append(list(vos_jax.Tracker(weights).track(pairs))[-1].output)
    assert outputs[0].logits.planes[1].std() > 0.1
    jax.tree.map(np.testing.assert_array_equal, *outputs)
