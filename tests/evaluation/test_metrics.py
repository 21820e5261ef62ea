import itertools

import cv2
import numpy as np
import pytest
from scipy.spatial.distance import cdist

from vos_jax.evaluation import stability
from vos_jax.evaluation.metrics import compute_f, compute_j_and_f, compute_statistics


def make_random_mask(rng, size):
    """Returns a random mask, which often touches the frame's edges and is sometimes tiny."""
    mask = np.zeros(size, bool)
    top, bottom = np.clip(np.sort(rng.integers(-20, size[0] + 20, 2)), 0, size[0])
    left, right = np.clip(np.sort(rng.integers(-20, size[1] + 20, 2)), 0, size[1])
    field = cv2.resize(rng.random((6, 8)), size[::-1]) > 0.4
    mask[top:bottom, left:right] = field[top:bottom, left:right]
    return mask


def find_boundary(mask):
    padded = np.pad(mask, (0, 1), "edge")
    return (mask != padded[:-1, 1:]) | (mask != padded[1:, :-1]) | (mask != padded[1:, 1:])


def compute_reference_scores(ground_truth, result):
    """Returns J and F as they are defined, on the whole frame and with exact distances."""
    union = (ground_truth | result).sum()
    j = (ground_truth & result).sum() / union if union else 1
    a, b = (np.argwhere(find_boundary(mask)) for mask in (ground_truth, result))
    if not len(a) or not len(b):
        return j, float(len(a) == len(b))
    is_matched = cdist(a, b) <= np.ceil(0.008 * np.hypot(*ground_truth.shape))
    recall, precision = is_matched.any(1).mean(), is_matched.any(0).mean()
    return j, 2 * precision * recall / (precision + recall) if is_matched.any() else 0


@pytest.mark.parametrize("size", [(30, 41), (150, 200), (480, 854)])
def test_j_and_f_follow_their_definitions(size):
    rng = np.random.default_rng(0)
    for trial in range(60):
        ground_truth = make_random_mask(rng, size)
        result = (
            np.roll(ground_truth, rng.integers(-9, 9, 2), (0, 1))
            if trial % 3
            else make_random_mask(rng, size)
        )
        assert compute_j_and_f(ground_truth, result) == compute_reference_scores(
            ground_truth, result
        )


@pytest.mark.parametrize("radius", [1, 2.5, 7.83, 18])
def test_f_equals_a_dilation_for_any_radius_and_boundary_length(radius):
    rng = np.random.default_rng(0)
    ground_truth, result = rng.random((2, 120, 150)) < np.reshape([0.1, 0.001], (2, 1, 1))
    offsets = np.arange(-radius, radius + 1)
    disk = np.uint8(offsets**2 + offsets[:, None] ** 2 <= radius**2)
    expected, actual = find_boundary(ground_truth), find_boundary(result)
    precision = cv2.dilate(np.uint8(expected), disk)[actual].mean()
    recall = cv2.dilate(np.uint8(actual), disk)[expected].mean()
    assert compute_f(ground_truth, result, radius) == 2 * precision * recall / (precision + recall)


def test_empty_and_full_masks_have_no_boundary():
    empty, full, box = np.zeros((9, 9), bool), np.ones((9, 9), bool), np.zeros((9, 9), bool)
    box[2:5, 2:5] = True
    assert compute_j_and_f(empty, empty) == compute_j_and_f(full, full) == (1, 1)
    assert compute_j_and_f(box, empty) == compute_j_and_f(empty, box) == (0, 0)
    assert compute_j_and_f(full, empty) == (0, 1)  # neither has a boundary


def test_statistics_use_the_official_bins():
    # The bins' edges are 0, 2, 4, 5 and 7, and belong to both neighbors.
    mean, recall, decay = compute_statistics([1, 0.9, 0.8, 0.5, 0.5, 0.3, 0.2, 0.1])
    assert (mean, recall, decay) == pytest.approx((0.5375, 3 / 8, 0.9 - 0.2))
    assert compute_statistics([0.7]) == (0.7, 1, 0)


def test_decay_does_not_wrap_past_256_frames():
    assert compute_statistics(np.linspace(1, 0, 1001)).decay == pytest.approx(0.75)


def make_star_contexts(spikes, shift=0):
    angles = np.linspace(0, 2 * np.pi, 200)
    radii = 40 + spikes * np.cos(5 * angles)
    points = np.stack([radii * np.cos(angles), radii * np.sin(angles)], 1) + 80
    mask = cv2.fillPoly(np.zeros((200, 200), np.uint8), [points.astype(np.int32) + shift], 1)
    return stability.compute_shape_contexts(mask > 0)


def test_stability_ignores_motion_and_grows_with_deformation():
    assert stability.compute_matching_cost(
        make_star_contexts(10), make_star_contexts(10, shift=23)
    ) == pytest.approx(0, abs=1e-3)
    assert stability.compute_matching_cost(make_star_contexts(10), make_star_contexts(14)) > 0.01
    assert stability.compute_matching_cost(
        make_star_contexts(10), make_star_contexts(14)
    ) < stability.compute_matching_cost(make_star_contexts(10), make_star_contexts(30))
    assert stability.compute_shape_contexts(np.zeros((9, 9), bool)) is None


def test_stability_does_not_depend_on_where_a_contour_starts():
    assert (
        stability.compute_matching_cost(
            make_star_contexts(10), np.roll(make_star_contexts(10), 31, axis=0)
        )
        == 0
    )


def test_warping_finds_the_cheapest_of_all_paths():
    costs = np.random.default_rng(0).random((4, 5))
    paths = []
    for steps in range(4, 8):
        for moves in itertools.product([(0, 1), (1, 0), (1, 1)], repeat=steps):
            cells = np.cumsum([(0, 0), *moves], axis=0)
            if tuple(cells[-1]) == (3, 4):
                paths.append(costs[tuple(cells.T)])
    assert stability.compute_warping_cost(costs) == pytest.approx(min(paths, key=sum).mean())
