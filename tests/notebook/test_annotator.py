"""The annotator without a browser."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from data_pipelines.prompts_file import ObjectPrompts, read_prompts_file, write_prompts_file
from data_pipelines.video.frames import open_video
from tests.notebook import color_scene
from tests.notebook.color_scene import BLUE, FRAME_COUNT, GREEN, RED, get_box, get_center
from vos_jax import InputError, Prompt, notebook, read_mask
from vos_jax.notebook import AnnotationSession
from vos_jax.notebook.annotator import frame_cache


@pytest.fixture
def session(tmp_path, monkeypatch):
    """A session in which object 1 has a click on the red square of the first frame."""
    monkeypatch.chdir(tmp_path)
    color_scene.install_color_tracker(monkeypatch)
    session = AnnotationSession(color_scene.write_scene(tmp_path / "frames"), "out")
    click_square(session, 0, RED)
    return session


def click_square(session, position, color, is_positive=True):
    session.select_frame(position)
    session.add_point(*get_center(color, session.frame_index), is_positive)


def read_colors(session, position):
    """Returns the squares that each displayed mask of a frame covers, by object id."""
    session.select_frame(position)
    masks = session.read_masks()
    return {x: color_scene.list_covered_colors(masks[x], session.frame_index) for x in masks}


def record_progress(session):
    calls = []
    session.report_progress = lambda *arguments: calls.append(arguments)
    return calls


def test_previews_equal_the_masks_that_tracking_writes(session, capsys):
    session.track_objects()
    progress = record_progress(session)
    click_square(session, 12, GREEN)
    assert [count for _, count, _ in progress] == [11, 12]  # from the stored state of 10 frames
    assert read_colors(session, 12) == {1: [RED, GREEN]}
    assert (session.count_current_frames(), read_colors(session, 22)) == (12, {1: [RED]})

    # The stored state of 20 frames lacks the correction, so the replay continues from frame 12.
    click_square(session, 22, BLUE)
    click_square(session, 22, RED, is_positive=False)
    assert [count for _, count, _ in progress] == list(range(11, 23))
    assert read_colors(session, 22) == {1: [GREEN, BLUE]}

    def read_prompted_masks():
        return [session.select_frame(x) or session.read_masks()[1] for x in (0, 12, 22)]

    previews = read_prompted_masks()
    progress.clear()
    session.track_objects()
    assert [count for title, count, _ in progress if title == "segmenting"] == list(range(11, 25))
    assert session.is_up_to_date() and read_colors(session, 15) == {1: [RED, GREEN]}
    for name, preview in zip(("00000", "00012", "00022"), previews, strict=True):
        np.testing.assert_array_equal(read_mask(f"out/masks/{name}.png").ids == 1, preview)
    notebook.run("segment", "frames", "--prompts=out/prompts.json", "--output=out")
    assert "already done" in capsys.readouterr().out


def test_an_earlier_edit_invalidates_the_previews_that_depend_on_it(session):
    click_square(session, 8, BLUE)
    click_square(session, 4, GREEN)
    assert read_colors(session, 8) == {}
    click_square(session, 8, RED, is_positive=False)
    assert read_colors(session, 8) == {1: [GREEN, BLUE]}


def test_undo_restores_the_file_the_frame_and_the_mask(session):
    expected_content = Path("out/prompts.json").read_bytes()
    click_square(session, 0, GREEN)
    session.rename_object("square")
    session.add_object()
    session.select_frame(5)
    session.set_box(get_box(GREEN, 5))
    click_square(session, 5, BLUE)
    assert read_prompts_file("out/prompts.json")[2].prompts == (
        ("00005", Prompt((9, 24, 50, 52), [(49, 51)])),  # the box grew to contain the point
    )
    session.delete_object()
    for _ in range(6):
        session.undo_edit()
    assert (session.position, list(session.annotations)) == (0, [1])
    assert read_colors(session, 0) == {1: [RED]}
    assert Path("out/prompts.json").read_bytes() == expected_content


def test_a_rejected_edit_changes_nothing(session):
    click_square(session, 3, RED, is_positive=False)
    expected = session.annotations, Path("out/prompts.json").read_bytes()
    session.select_frame(0)
    for message, edit in {
        "nothing was found": lambda: session.set_box((70, 2, 90, 20)),
        "outside the frame": lambda: session.add_point(96, 5),
        "control character": lambda: session.rename_object("a\nb"),
        "on its first frame": session.clear_frame,
        "an absence must start": session.mark_absent,
        "track first": lambda: session.export_results("coco", "coco.json"),
    }.items():
        with pytest.raises(InputError, match=message):
            edit()
        assert (session.annotations, Path("out/prompts.json").read_bytes()) == expected
    session.undo_edit()
    assert list(session.annotations[1].prompts) == [0]


def test_an_absence_lasts_until_the_next_click(session):
    session.select_frame(4)
    session.mark_absent()
    click_square(session, 9, GREEN)
    assert read_prompts_file("out/prompts.json")[1].absent == (("00004", "00008"),)
    preview = read_colors(session, 9)
    session.track_objects()
    assert [read_colors(session, x) for x in (3, 4, 8, 9)] == [{1: [RED]}, {}, {}, preview]


def test_a_new_session_continues_an_interrupted_one(session):
    def interrupt_tracking(title, count, total):
        if count == 15:
            raise KeyboardInterrupt

    session.report_progress = interrupt_tracking
    with pytest.raises(KeyboardInterrupt):
        session.track_objects()
    assert session.count_current_frames() == 15 and read_colors(session, 14) == {1: [RED]}
    session = AnnotationSession("frames", "out")
    assert session.count_current_frames() == 15
    session.track_objects()
    session.rename_object("=1+1")
    with pytest.raises(InputError, match="track first"):
        session.export_results("coco", "coco.json")
    session.track_objects()
    session.export_results("coco", "coco.json")
    content = json.loads(Path("coco.json").read_bytes())
    assert (content["categories"][0]["name"], len(content["annotations"])) == ("=1+1", FRAME_COUNT)
    with pytest.raises(InputError, match="another command, which differs in video"):
        AnnotationSession(shutil.copytree("frames", "other"), "out")


def test_results_from_other_inputs_are_replaced_only_with_overwrite(session):
    session.track_objects()
    arguments = "segment", "frames", "--output=out"
    notebook.run(*arguments, "--point={},{}".format(*get_center(GREEN, 0)))
    expected_content = Path("out/masks/00005.png").read_bytes()
    with pytest.raises(InputError, match="track first"):
        session.export_results("coco", "coco.json")
    for track_objects in session.track_objects, lambda: AnnotationSession("frames", "out"):
        with pytest.raises(InputError, match="Track would replace them"):
            track_objects()
    assert Path("out/masks/00005.png").read_bytes() == expected_content
    AnnotationSession("frames", "out", overwrite=True).track_objects()

    session = AnnotationSession("frames", Path("out").rename("moved"))
    click_square(session, 22, GREEN)
    session.track_objects()
    assert read_colors(session, 23) == {1: [RED, GREEN]}


def test_edits_keep_the_other_entries_of_the_prompts_file(session):
    prompts = [("00002", Prompt(get_box(RED, 2))), ("00020", Prompt(points=(30, 10), restart=True))]
    entry = ObjectPrompts("red", tuple(prompts), (("00006", "00008"),), "00022")
    write_prompts_file("out/prompts.json", {7: entry})
    with pytest.raises(InputError, match="was changed outside this annotator"):
        click_square(session, 0, GREEN)
    session = AnnotationSession("frames", "out", frames="2:16:2")
    click_square(session, 5, GREEN)
    assert read_colors(session, 5) == {7: [RED, GREEN]}
    prompts.insert(1, ("00012", Prompt(points=get_center(GREEN, 12))))
    assert read_prompts_file("out/prompts.json") == {7: replace(entry, prompts=tuple(prompts))}


def test_the_frame_cache_returns_any_frame_of_a_video_file(monkeypatch):
    expected_frames = notebook.read_frames(notebook.DEMO_VIDEO, count=24)
    monkeypatch.setattr(frame_cache, "_MAX_BYTES", 3 * expected_frames[0].nbytes)
    cache = frame_cache.FrameCache(open_video(notebook.DEMO_VIDEO))
    for index in (0, 1, 4, 23, 22, 20, 21, 2):
        np.testing.assert_array_equal(cache.read_frame(index), expected_frames[index])
    assert len(cache._frames) == 3
