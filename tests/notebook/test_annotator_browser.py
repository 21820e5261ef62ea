"""The annotator in Chromium, with a real kernel. Screenshots are saved in the test's `tmp_path`."""

import io
import json

import numpy as np
import pytest
from PIL import Image
from pycocotools import mask as coco_mask

from data_pipelines.prompts_file import read_prompts_file
from tests.notebook import color_scene
from tests.notebook.color_scene import BLUE, FRAME_COUNT, GREEN, RED, get_box, get_center
from tests.notebook.jupyter_browser import TIMEOUT_SECONDS, run_cell_in_browser
from vos_jax import Prompt

OBJECT_NAME = "<b>=1+1</b>"
CELL_SOURCE = """\
import pytest
from tests.notebook.color_scene import install_color_tracker
from vos_jax.notebook import Annotator

def pause_until_stopped(title, count, total):  # on the fifth frame of the first run
    record_progress(title, count, total)
    if count == 5:
        annotator.session.report_progress = record_progress
        annotator._stop_event.wait()
        record_progress(title, count, total)

install_color_tracker(pytest.MonkeyPatch())
annotator = Annotator("frames", "out")
record_progress = annotator.session.report_progress
annotator.session.report_progress = pause_until_stopped
annotator"""


class AnnotatorPage:
    def __init__(self, page):
        self.page, self.root = page, page.locator(".vos-annotator")

    def get_part(self, name):
        return self.root.locator(f"[data-part={name}]")

    def press_button(self, name):
        self.root.get_by_role("button", name=name, exact=True).click()

    def wait_for_text(self, part_name, text):
        self.get_part(part_name).filter(has_text=text).wait_for()

    def wait_for_marks(self, count):
        """Waits until the frame displays exactly `count` boxes and points."""
        from playwright.sync_api import expect

        marks = self.get_part("marks").locator("rect, circle")
        expect(marks).to_have_count(count, timeout=1000 * TIMEOUT_SECONDS)

    def move_mouse(self, x, y):
        """Moves to the center of a pixel of the frame."""
        self.get_part("stage").scroll_into_view_if_needed()
        bounds = self.get_part("stage").bounding_box()
        scale = bounds["width"] / self.get_part("canvas").evaluate("x => x.viewBox.baseVal.width")
        self.page.mouse.move(bounds["x"] + scale * (x + 0.5), bounds["y"] + scale * (y + 0.5))

    def click_pixel(self, x, y, button="left"):
        self.move_mouse(x, y)
        self.page.mouse.down(button=button)
        self.page.mouse.up(button=button)

    def drag_box(self, x0, y0, x1, y1):
        self.move_mouse(x1 - 1, y1 - 1)
        self.page.mouse.down()
        self.move_mouse(x0, y0)
        self.page.mouse.up()

    def read_displayed_color(self, x, y):
        image = Image.open(io.BytesIO(self.get_part("stage").screenshot())).convert("RGB")
        scale = image.width / color_scene.draw_colors(0).shape[1]
        return np.array(image.getpixel((scale * (x + 0.5), scale * (y + 0.5))))


@pytest.mark.browser
def test_click_track_correct_and_export(tmp_path):
    color_scene.write_scene(tmp_path / "frames")
    with run_cell_in_browser(tmp_path, CELL_SOURCE) as page:
        view, script_errors = AnnotatorPage(page), []
        view.wait_for_text("status", "Click an object")
        page.on("pageerror", lambda error: script_errors.append(error))
        view.click_pixel(*get_center(RED, 0), button="right")
        view.wait_for_text("error", "an object needs a box, or a point on it")
        page.screenshot(path=tmp_path / "error.png")

        view.click_pixel(*get_center(RED, 0))
        view.get_part("name").fill(OBJECT_NAME)
        view.press_button("New object")
        view.drag_box(*get_box(BLUE, 0))
        view.wait_for_marks(2)
        assert view.get_part("objects").locator("*").all_inner_texts() == [f"1: {OBJECT_NAME}", "2"]
        assert view.get_part("error").is_hidden()

        view.press_button("Track")
        view.wait_for_text("status", f"segmenting: 5 of {FRAME_COUNT}")
        page.screenshot(path=tmp_path / "progress.png")
        view.press_button("Stop")
        view.wait_for_text("status", "Stopped.")
        view.press_button("Track")
        view.wait_for_text("status", "All frames are tracked")

        view.get_part("slider").fill("11")
        view.get_part("stage").press("ArrowRight")
        view.wait_for_text("frame", "00012")
        view.press_button(f"1: {OBJECT_NAME}")
        green_pixel = np.add(get_center(GREEN, 12), 4)  # beside the click's mark
        assert view.read_displayed_color(*green_pixel)[0] < 20
        view.click_pixel(*get_center(GREEN, 12))
        view.click_pixel(*get_center(RED, 12), button="right")
        view.wait_for_marks(2)
        view.press_button("Undo")
        view.wait_for_marks(1)
        assert view.read_displayed_color(*green_pixel)[0] > 80  # object 1's red tint
        view.press_button("Export")
        view.wait_for_text("error", "track first")
        view.press_button("Track")
        view.wait_for_text("status", "All frames are tracked")
        view.press_button("Export")
        view.wait_for_text("status", "Exported to out/exports/coco.json")
        assert not script_errors
        assert page.locator(".jp-OutputArea-child").count() == 1  # nothing is printed in the cell

    objects = read_prompts_file(tmp_path / "out/prompts.json")
    assert objects[1].prompts == (
        ("00000", Prompt(points=get_center(RED, 0))),
        ("00012", Prompt(points=get_center(GREEN, 12))),
    )
    assert objects[2].prompts == (("00000", Prompt(get_box(BLUE, 0))),)
    content = json.loads((tmp_path / "out/exports/coco.json").read_bytes())
    category = content["categories"][0]
    assert category["name"] == OBJECT_NAME
    rows = [row for row in content["annotations"] if row["category_id"] == category["id"]]
    masks = [coco_mask.decode(row["segmentation"]) for row in rows]
    colors = [color_scene.list_covered_colors(mask, index) for index, mask in enumerate(masks)]
    assert colors == 12 * [[RED]] + 12 * [[RED, GREEN]]
