"""The videos of the long-video benchmark, whose ground truth must be exact."""

import numpy as np
import pytest

from benchmarks.long_clips import Timeline, build_long_sequence, drift_colors
from data_pipelines.datasets.shapes import make_shapes_dataset


@pytest.mark.parametrize("source_length", [2, 49, 80])
def test_source_frames_are_consecutive_and_last_tenth_repeats_the_first(source_length):
    timeline = Timeline(2000)
    indices = np.array([timeline.get_source_index(i, source_length) for i in range(2000)])
    assert indices[0] == 0 and indices[700] == source_length - 1
    assert indices[timeline.first_tenth].tolist() == indices[timeline.last_tenth].tolist()
    assert [len(cutaway) for cutaway in timeline.cutaways] == [300, 300]
    assert set(np.flatnonzero(abs(np.diff(indices)) != 1) + 1) <= {700, 1500}


def test_masks_match_their_frames_and_are_empty_in_cutaways():
    dataset, timeline = make_shapes_dataset("val"), Timeline(40)
    source, video = dataset[1], build_long_sequence(dataset, dataset[1], timeline)
    for index in range(40):
        if any(index in cutaway for cutaway in timeline.cutaways):
            assert video.frames[index] not in source.frames and not video.mask(index).ids.any()
        else:
            assert video.masks[index] == source.masks[source.frames.index(video.frames[index])]


def test_colors_drift_to_the_opposite_hue_inside_the_mask_only():
    frame, mask = np.full((1, 2, 3), (200, 0, 0), np.uint8), np.array([[True, False]])
    np.testing.assert_array_equal(drift_colors(frame, mask, 0), frame)
    assert drift_colors(frame, mask, 1).tolist() == [[[0, 200, 200], [200, 0, 0]]]
