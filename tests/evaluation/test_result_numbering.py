"""Results that share neither stored ids nor colors with the ground truth."""

import numpy as np
import pytest

from tests.evaluation.test_results import ENCODERS, LABELS, score_images, write_images


@pytest.mark.parametrize(
    "formats",
    [
        ("rgb", "palette"),
        ("rgb", "gray"),
        ("rgb", "davis_rgb"),
        ("octree", "palette"),
        ("octree", "gray"),
        ("palette", "octree"),
        ("palette", "rgb"),
    ],
    ids="-".join,
)
@pytest.mark.parametrize("stored_ids", [(0, 1, 2, 3), (0, 3, 1, 2)])
def test_ids_are_matched_on_the_first_frame(tmp_path, formats, stored_ids):
    ground_truth = map(ENCODERS[formats[0]], LABELS)
    results = map(ENCODERS[formats[1]], np.uint8(stored_ids)[LABELS])
    assert score_images(tmp_path, ground_truth, results) == [[1] * 4] * 3


@pytest.mark.parametrize(
    ("ground_truth_format", "expected"), [("short_palette", [[1] * 4] * 3), ("octree", None)]
)
def test_indices_are_ids_without_a_first_result_only_if_they_are_stable(
    tmp_path, capsys, ground_truth_format, expected
):
    write_images(tmp_path / "partial/a", map(ENCODERS["palette"], LABELS))
    (tmp_path / "partial/a/00000.png").unlink()
    ground_truth = map(ENCODERS[ground_truth_format], LABELS)
    assert score_images(tmp_path, ground_truth, [], f"--results={tmp_path}/partial") == expected
    assert ("--mask-format ids" in capsys.readouterr().err) == (expected is None)


def test_objects_that_swap_after_the_first_frame_are_not_matched(tmp_path):
    results = map(ENCODERS["palette"], [LABELS[0], *np.uint8([0, 2, 3, 1])[LABELS[1:]]])
    scores = score_images(tmp_path, map(ENCODERS["rgb"], LABELS), results)
    assert [j[2] for j in scores] == [0] * 3


def test_id_that_the_first_frame_lacks_is_refused(tmp_path, capsys):
    results = map(ENCODERS["palette"], [0 * LABELS[0], *LABELS[1:]])
    assert score_images(tmp_path, map(ENCODERS["rgb"], LABELS), results) is None
    assert "covers no object" in capsys.readouterr().err
