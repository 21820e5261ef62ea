"""Networks without weights that segment by color, so that a test knows the correct masks."""

import dataclasses

import jax.numpy as jnp
import numpy as np

import vos_jax
from vos_jax.networks import Network
from vos_jax.networks.base import Prediction
from vos_jax.policies import RecentAndAdaptive
from vos_jax.slots import prepend_background


@dataclasses.dataclass(frozen=True)
class ColorNetwork(Network):
    """Object 1 is whatever is red in its 32x32 view, and object 2 whatever is green."""

    has_background, merge_on, layers = False, "x", None
    default_policy = resized = None

    def working_size(self, size):
        return 128, 128

    def view_size(self, size):
        return size[0] // 4, size[1] // 4

    def blank_entry(self):
        return {"x": jnp.zeros(1)}

    def encode(self, variables, frame):
        return frame

    def predict(self, variables, features, memory, slots):
        objects = slots.mask(20 * features[..., :2].transpose(2, 0, 1) - 10)
        return Prediction(prepend_background(objects), jnp.zeros_like(memory.bank.birth), {})

    def memorize(self, variables, features, prediction, memory, slots, given):
        return {"x": jnp.zeros((2, 4, 1))}, {}


@dataclasses.dataclass(frozen=True)
class ChannelNetwork(ColorNetwork):
    """An object is every channel that any of its memorized masks contained."""

    has_independent_objects = True

    def working_size(self, size):
        return size

    def view_size(self, size):
        return 32, 32

    def blank_entry(self):
        return {"x": jnp.zeros(3)}

    def predict(self, variables, features, memory, slots):
        bank = memory.bank
        channels = (bank.entries["x"] * bank.valid[..., None]).max(1) > 0.1  # [slot, channel]
        objects = 20 * (features * channels[:, None, None]).max(-1) - 10
        return Prediction(prepend_background(slots.mask(objects)), jnp.zeros_like(bank.birth), {})

    def memorize(self, variables, features, prediction, memory, slots, given):
        mask = (prediction.logits[1] > prediction.logits[0])[..., None]
        color = (features * mask).sum((0, 1)) / jnp.maximum(mask.sum(), 1)
        return {"x": jnp.tile(color, (1, 4, 1))}, {}


def make_channel_tracker(policy=RecentAndAdaptive()):  # noqa: B008
    return vos_jax.Tracker(vos_jax.Weights(vos_jax.Model(ChannelNetwork(), policy), {"params": {}}))


def render_channels(ids):
    """Returns RGB uint8 [..., 3], in which ids 1, 2 and 3 are red, green and blue."""
    return 255 * np.eye(4, dtype=np.uint8)[ids, 1:]


def compute_iou(first, second):
    return (first & second).sum() / (first | second).sum()
