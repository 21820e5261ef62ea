"""The residual block shared by the networks."""

import flax.linen as nn
from jax import Array

from vos_jax.ops.convolution import Conv


class Residual(nn.Module):
    """Two pre-activation 3x3 convolutions with a skip connection, on [y, x, channel]."""

    @nn.compact
    def __call__(self, x: Array) -> Array:
        y = Conv(x.shape[-1], name="conv1")(nn.relu(x))
        return x + Conv(x.shape[-1], name="conv2")(nn.relu(y))
