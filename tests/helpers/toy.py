"""A network that compiles quickly, and the arguments of a short run that trains it."""

import dataclasses

import flax.linen as nn
import jax.numpy as jnp

from tests.helpers.processes import ROOT
from vos_jax.networks.paper.network import Features, Paper
from vos_jax.networks.training_mode import BATCH_AXES
from vos_jax.ops.convolution import Conv

STEPS = 6
SHORT_RUN_SETTINGS = {
    "network.name": "toy",
    "batch": 4,
    "clips": 4 * STEPS,
    "optimizer.learning_rate": 1e-3,
    "optimizer.max_gradient_norm": None,  # clipping would hide a wrong gradient scale
    "validation.sequences": ("val-0", "val-1"),
    "validation.every": 3,
    "checkpoint_every": 2,
    "keep_checkpoints": STEPS,
    "log_every": 1,
}


class ToyLayers(nn.Module):
    width: int

    def setup(self):
        self.query_encoder, self.memory_encoder = Conv(self.width, 1), Conv(self.width, 1)
        self.key, self.value = nn.Dense(2 * self.width), nn.Dense(8 * self.width)
        self.decoder, self.refinement = nn.Dense(self.width), Conv(1, 1, use_bias=False)

    def encode(self, frame):
        r1 = nn.tanh(self.query_encoder(frame[::2, ::2]))
        return Features(frame, self.key(self.sample_cells(r1)), None, None, None, r1, None, None)

    def decode(self, features, readout):
        rows, columns, _ = features.r1.shape
        filters = self.decoder(readout).reshape(rows // 8, columns // 8, -1)
        color_distance = jnp.sum((features.frame[::2, ::2] - readout[0, :3]) ** 2, -1)
        return jnp.sum(filters.repeat(8, 0).repeat(8, 1) * features.r1, -1) - 10 * color_distance

    def refine(self, features, mask):
        return self.refinement(features.r1 * mask[..., None])[..., 0]

    def memorize(self, features, mask):
        x = self.sample_cells(self.memory_encoder(features.r1 * mask[::2, ::2, None]))
        # Storing each slot's mean color gives nonzero scores without training.
        mean_color = jnp.einsum("yx,yxc", mask, features.frame) / (mask.sum() + 1)
        return {"key": self.key(x), "value": self.value(x).at[:, :3].set(mean_color)}

    def sample_cells(self, x):
        return x[4::8, 4::8].reshape(-1, self.width)

    def __call__(self, frame):
        features = self.encode(frame)
        value = self.memorize(features, frame[..., 0])["value"]
        self.refine(features, self.decode(features, value))


@dataclasses.dataclass(frozen=True)
class Toy(Paper):
    """`paper`'s bank, slots and refinement around six layers."""

    name = "toy"

    @property
    def layers(self):
        return ToyLayers(self.width)


class StochasticToyLayers(ToyLayers):
    def setup(self):
        super().setup()
        self.norm, self.dropout = nn.BatchNorm(momentum=0.5, axis_name=BATCH_AXES), nn.Dropout(0.3)

    def encode(self, frame, train=False):
        features = super().encode(frame)
        return features._replace(r1=self.dropout(self.norm(features.r1, not train), not train))


@dataclasses.dataclass(frozen=True)
class StochasticToy(Toy):
    """`Toy` with dropout and batch normalization."""

    name = "stochastic_toy"

    @property
    def layers(self):
        return StochasticToyLayers(self.width)


def make_train_arguments(workdir, settings=None):
    flags = [
        f"--config.{name}={value}"
        for name, value in (SHORT_RUN_SETTINGS | (settings or {})).items()
    ]
    return ["train", f"--config={ROOT / 'configs/smoke.py'}", f"--workdir={workdir}", *flags]
