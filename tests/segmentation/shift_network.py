"""A network that compiles and runs quickly, for the tests of `segment`'s files and options."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

from tests.helpers.color_network import ChannelNetwork
from vos_jax.networks.base import Prediction
from vos_jax.policies import RecentAndAdaptive
from vos_jax.slots import prepend_background


@dataclasses.dataclass(frozen=True)
class ShiftNetwork(ChannelNetwork):
    """Predicts the mean memorized mask, one pixel to the right, perturbed by the frame's colors.

    Each mask thus depends on the weights, on its frame and on the earlier frames.
    """

    name = "shift"

    @property
    def layers(self):
        return nn.Dense(1)

    def default_policy(self):
        return RecentAndAdaptive()

    def blank_entry(self):
        return {"x": jnp.zeros(8 * 8)}

    def encode(self, variables, frame):
        return nn.tanh(self.layers.apply(variables, frame))[..., 0]

    def predict(self, variables, features, memory, slots):
        bank = memory.bank
        total = (bank.entries["x"] * bank.valid[..., None]).sum(1)
        mean = (total / jnp.maximum(total.max(), 1e-6)).reshape(-1, 8, 8)
        objects = 8 * (jnp.roll(mean.repeat(4, 1).repeat(4, 2), 1, 2) - 0.5) + 3 * features
        return Prediction(prepend_background(slots.mask(objects)), jnp.zeros_like(bank.birth), {})

    def memorize(self, variables, features, prediction, memory, slots, given):
        mask = nn.sigmoid(prediction.logits[1] - prediction.logits[0])
        return {"x": jnp.tile(mask.reshape(8, 4, 8, 4).mean((1, 3)).ravel(), (1, 4, 1))}, {}
