"""A video of colored squares, and a tracker without weights whose masks a test can predict."""

import dataclasses

import numpy as np

from tests.helpers.color_network import ChannelNetwork, render_channels
from tests.helpers.media import save_frames
from vos_jax import Model, Tracker, Weights
from vos_jax.networks import NETWORKS
from vos_jax.policies import RecentAndAdaptive
from vos_jax.tracking.prompter import Prompter
from vos_jax.window import FULL_FRAME_WINDOW

FRAME_COUNT = 24
RED, GREEN, BLUE = 1, 2, 3
_CORNERS = {RED: (4, 4), GREEN: (4, 24), BLUE: (40, 42)}  # x and y in the first frame
_SIDE = 18


def get_box(color, index):
    """Returns the edges of a square. The red and the green one move right by a pixel per frame."""
    x, y = _CORNERS[color]
    x += index * (color != BLUE)
    return x, y, x + _SIDE, y + _SIDE


def get_center(color, index):
    x0, y0, _, _ = get_box(color, index)
    return x0 + _SIDE // 2, y0 + _SIDE // 2


def draw_colors(index):
    colors = np.zeros((64, 96), np.uint8)
    for color in _CORNERS:
        x0, y0, x1, y1 = get_box(color, index)
        colors[y0:y1, x0:x1] = color
    return colors


def list_covered_colors(mask, index):
    """Returns the squares of frame `index` whose centers are in `mask`."""
    return [color for color in _CORNERS if mask[get_center(color, index)[::-1]]]


def write_scene(directory):
    return save_frames(directory, [render_channels(draw_colors(x)) for x in range(FRAME_COUNT)])


@dataclasses.dataclass(frozen=True)
class ColorView:
    """Like `PromptedView`. A point adds or removes its color, and a box adds its center's color."""

    image: np.ndarray
    previous_logits: np.ndarray | None = None
    window = FULL_FRAME_WINDOW

    @property
    def frame_size(self):
        return self.image.shape[:2]

    def predict_logits(self, prompt):
        centers = [np.reshape(prompt.box, (2, 2)).mean(0)] if prompt.box else []
        channels = np.zeros(3, bool)
        for x, y in (*centers, *prompt.points):
            channels |= self.image[int(y), int(x)] > 0
        for x, y in prompt.exclude:
            channels &= self.image[int(y), int(x)] == 0
        return np.where(self.image[..., channels].any(-1), 10, -10).astype(np.float32)


class ColorPrompter(Prompter):
    def __init__(self):
        pass

    def encode_frame(self, image):
        return ColorView(image)

    def predict_logits(self, image, prompts):
        planes = [ColorView(image).predict_logits(prompt) for prompt in prompts.values()]
        return np.stack([np.zeros_like(planes[0]), *planes])


@dataclasses.dataclass(frozen=True)
class SceneNetwork(ChannelNetwork):
    name = "scene"

    def default_policy(self):
        return RecentAndAdaptive()


def install_color_tracker(monkeypatch):
    """Makes the annotator and the `segment` command track and prompt by color."""
    weights = Weights(Model(SceneNetwork(), RecentAndAdaptive()), {"params": {}})
    monkeypatch.setitem(NETWORKS._classes, SceneNetwork.name, SceneNetwork)
    monkeypatch.setattr(Tracker, "prompter", ColorPrompter())
    for module in ("vos_jax.tracking.tracker", "vos_jax.segmentation.job"):
        monkeypatch.setattr(f"{module}.load_weights", lambda *_: weights)
