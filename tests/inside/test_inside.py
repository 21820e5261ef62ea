"""The snapshots of `inside.trace`, and the figures that are drawn from them."""

import itertools

import jax
import numpy as np
import pytest

from tests.helpers.tiny import TINY, make_box_video
from vos_jax import InputError, Model, Tracker, Weights, inside
from vos_jax.inside import unrefined

pytestmark = pytest.mark.usefixtures("toy_network")

FRAMES, MASKS = make_box_video(6, ids=(3, 7))
PAIRS = list(itertools.zip_longest(FRAMES, [None, MASKS[1]]))


@pytest.fixture(scope="module")
def weights():
    bank = {"bank.budget": 45, "bank.merge_threshold": 0.995}
    model = Model.from_settings(TINY["paper"] | {"network.name": "toy"} | bank)
    return Weights(model, jax.jit(model.network.initial_variables)(jax.random.key(0)))


@pytest.fixture(scope="module")
def snapshots(weights):
    return list(inside.trace(weights, PAIRS, close_ups=range(5)))


def test_trace_returns_the_same_masks_as_tracker(weights, snapshots):
    expected = [result.labels for result in Tracker(weights).track(PAIRS)]
    np.testing.assert_array_equal([snapshot.labels for snapshot in snapshots], expected)
    assert [snapshot.index for snapshot in snapshots if snapshot.close_up] == [2, 3, 4]


def test_unrefined_labels_equal_tracking_with_refine_disabled(weights, snapshots):
    unrefined_weights = Weights(
        weights.model.override({"network.refine": False}), weights.variables
    )
    # Before frame 2, both banks hold only the entries of the input mask.
    *_, expected = Tracker(unrefined_weights).track(PAIRS[:3])
    labels = snapshots[2].close_up.unrefined.labels
    np.testing.assert_array_equal(labels, expected.labels)
    assert (labels != snapshots[2].labels).any()


def test_slot_entries_and_updates_match_the_bank_statistics(snapshots):
    assert snapshots[0].banks == {} and list(snapshots[1].banks) == [0, 3, 7]
    assert snapshots[1].banks[3].given.all() and not snapshots[1].banks[3].age.any()
    merge_target_count = 0
    for snapshot in snapshots[2:5]:
        assert sum(len(bank.age) for bank in snapshot.banks.values()) == snapshot.counts["size"]
        updates = snapshot.close_up.updates
        assert sum(len(update.evicted) for update in updates.values()) == snapshot.counts["evicted"]
        for object_id, update in updates.items():
            assert len(update.appended) == (snapshot.banks[object_id].age == 0).sum()
            merge_target_count += len(update.merged_to)
    assert 0 < merge_target_count <= sum(snapshot.counts["merged"] for snapshot in snapshots[2:5])
    assert any(snapshot.counts["evicted"] for snapshot in snapshots[2:5])


@pytest.mark.parametrize(
    ("name", "window", "region", "expected"),
    [
        ("paper", [[0, 0], [1, 1]], np.s_[4:8, 6:10], np.s_[6:14, 10:18]),  # 2 pixels of padding
        ("sam2", [[0.5, 0], [1, 0.5]], np.s_[16:, :16], np.s_[33:, :15]),
    ],
)
def test_uncertainty_is_mapped_to_the_window(monkeypatch, name, window, region, expected):
    model = Model.from_settings(TINY[name])
    plane = np.zeros(8 * np.array(model.get_grid(model.network.working_size((44, 60)))))
    plane[region] = 1
    details = {"window": np.array([window]), "uncertainty": plane}
    monkeypatch.setattr(unrefined, "_predict_labels", lambda *_: (np.zeros((44, 60), int), details))
    frame = FRAMES[0, :44, :60]
    uncertainty = unrefined.predict_unrefined(model, {}, None, frame, np.array([0, 1])).uncertainty
    is_expected = np.zeros((44, 60), bool)
    is_expected[expected] = True
    np.testing.assert_array_equal(uncertainty > 0.5, is_expected)


def test_figures_plot_the_snapshot_data(snapshots):
    snapshot = snapshots[4]
    uncertainty = snapshot.close_up.unrefined.uncertainty
    figure = inside.draw_uncertainty(snapshot)
    np.testing.assert_array_equal(figure.axes[1].images[0].get_array(), uncertainty)
    assert figure._repr_png_().startswith(b"\x89PNG")
    cropped = inside.draw_refinement(snapshot, box=(10, 5, 40, 25)).axes[1].images[0].get_array()
    np.testing.assert_array_equal(cropped, uncertainty[5:25, 10:40])
    bars = inside.draw_bank(snapshot, 7).axes[0].patches
    assert sum(bar.get_height() for bar in bars) == len(snapshot.banks[7].age)
    scatters = inside.draw_bank_update(snapshot).axes[1].collections[:3]
    assert sum(len(points.get_offsets()) for points in scatters) == len(snapshot.banks[3].age)
    size_axes, _, source_axes, _ = inside.draw_bank_history(iter(snapshots)).axes
    sizes = [snapshot.counts["size"] for snapshot in snapshots]
    assert list(size_axes.lines[0].get_ydata()) == sizes
    assert list(source_axes.collections[0].get_array().sum(0)) == sizes


def test_invalid_arguments_raise_input_error(snapshots):
    with pytest.raises(InputError, match="frame 5 has no close_up"):
        inside.draw_refinement(snapshots[5])
    with pytest.raises(InputError, match=r"the ids \[0, 3, 7\], not 1"):
        inside.draw_bank(snapshots[5], 1)
    with pytest.raises(InputError, match="within 64x48"):
        inside.draw_refinement(snapshots[2], box=(0, 0, 65, 10))
    with pytest.raises(InputError, match="no snapshots"):
        inside.draw_bank_history([])
