"""`tracks.csv`, the frames to review, and `--frames`."""

from pathlib import Path

import av
import numpy as np
import pytest

import vos_jax
from data_pipelines.video.frames import open_video
from tests.helpers.media import save_video
from tests.segmentation.helpers import (
    FRAMES,
    LEFT,
    list_names,
    read_labels,
    read_tracks,
    track_frames,
    write_mask,
)
from vos_jax.segmentation.review import find_review_events
from vos_jax.segmentation.tracks import TrackRow


def test_rows_describe_visible_objects(run_segment, weights_path, capsys):
    assert run_segment("--absent", "7", "2", "2", "--no-overlay") == 0
    assert "  00003  object 7: returned" in capsys.readouterr().out.splitlines()
    rows, labels = read_tracks(), read_labels()
    assert ",".join(rows[0]) == (
        "frame,frame_name,timestamp,id,name,area,x0,y0,x1,y1,centroid_x,centroid_y,confidence"
    )
    assert [int(row["frame"]) for row in rows] == [0, 1, 3, 4, 5]
    for row in rows:
        index = int(row["frame"])
        y, x = np.nonzero(labels[index] == 7)
        expected = (
            index / 24,
            len(x),
            x.min(),
            y.min(),
            x.max() + 1,
            y.max() + 1,
            x.mean(),
            y.mean(),
        )
        keys = ["timestamp", "area", "x0", "y0", "x1", "y1", "centroid_x", "centroid_y"]
        assert [float(row[key]) for key in keys] == pytest.approx(expected, abs=0.006)
    _, result = vos_jax.Tracker.load(weights_path).track([(FRAMES[0], LEFT), (FRAMES[1], None)])
    assert float(rows[1]["confidence"]) == pytest.approx(result.confidence[7], abs=1e-4)


def make_row(index, x=0, area=400, confidence=0.9):
    return TrackRow(index, "", 0, 1, "", area, x, 0, x + 20, 20, x + 10, 10, confidence)


def list_reasons(rows, specified_indices=()):
    events = find_review_events(rows, range(60), lambda i: [1] if i in specified_indices else [])
    return {event.frame_index: event.reason for event in events}


def test_steady_motion_needs_no_review():
    assert not list_reasons(make_row(i, x=i * i, confidence=0.9 - i / 200) for i in range(60))


def test_each_kind_of_event_is_found_once():
    rows = [
        make_row(i, 100 * (i >= 30), 400 * 3 ** (i >= 40), 0.5 if 10 <= i < 13 else 0.9)
        for i in range(50)
        if i not in (20, 21)
    ]
    expected = {
        10: "confidence fell from 0.90 to 0.50",
        20: "vanished",
        22: "returned",
        30: "jumped by 100 pixels",
        40: "area jumped from 400 to 1200 pixels",
        50: "vanished",
    }
    assert list_reasons(rows) == expected
    assert list_reasons(rows, specified_indices=(20, 30)).keys() == expected.keys() - {20, 30}
    assert len(list_reasons(make_row(i) for i in range(0, 60, 2))) == 10
    flickering_rows = (make_row(i) for i in range(60) if i not in (20, 22, 24))
    assert list_reasons(flickering_rows) == {20: "vanished", 21: "returned"}


@pytest.mark.parametrize("video", ["frames", "v.mp4"])
def test_selected_frames_keep_their_names_and_indices(run_segment, weights_path, video):
    save_video(Path("v.mp4"), FRAMES)
    frames = np.array(list(open_video(video).iterate_frames()))
    assert run_segment("--frames", "1:5:2", "--mask-frame", "3", "--backward", video=video) == 0
    assert list_names("out/masks") == ["00001.png", "00003.png", "00005.png"]
    for part, indices in ((np.s_[1::-1], [3, 1]), (np.s_[1:], [3, 5])):
        expected = track_frames(weights_path, frames[indices], {0: LEFT})
        np.testing.assert_array_equal(read_labels()[part], expected)
    interval = float(1 / open_video(video).rate)
    rows = read_tracks()
    assert [row["frame"] for row in rows] == ["1", "3", "5"]
    assert float(rows[0]["timestamp"]) == pytest.approx(interval, abs=1e-5)
    with av.open("out/overlay.mp4") as container:
        times = [frame.time for frame in container.decode(video=0)]
    assert times == pytest.approx([0, 2 * interval, 4 * interval])


def test_mask_is_for_first_selected_frame_and_later_inputs_are_ignored(run_segment, capsys):
    write_mask("given/00005.png", LEFT)
    assert run_segment("--frames", "2:3", "--mask", "given", "--no-overlay") == 0
    assert "ignored, after --frames: the inputs of 1 frame" in capsys.readouterr().out
    assert len(read_labels()) == 2 and (read_labels()[0] == LEFT).all()


def test_invalid_selection_is_rejected(assert_cli_error):
    write_mask("00000.png", LEFT)
    assert_cli_error("--frames 3: expected FIRST:LAST", "--frames", "3")
    assert_cli_error("STEP must be a positive integer", "--frames", "::0")
    assert_cli_error("the last frame comes before the first", "--frames", "3:2")
    assert_cli_error("there is no frame '6'", "--frames", ":6")
    assert_cli_error("00001 has a mask or a prompt, but", "--frames", "::2", "--mask-frame", "1")
    assert_cli_error("00004 has a mask or a prompt, but", "--frames", ":2", "--mask-frame", "4")
    assert_cli_error("--mask-frame 00000 or --mask-frame 00002", "--frames", "2:", mask="00000.png")
