"""`share_traces` against plain Flax."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from vos_jax.networks.parameters import skip_initializers
from vos_jax.networks.sam2.layers import Sam2Layers
from vos_jax.networks.sam2.network import Sam2
from vos_jax.networks.shared_traces import share_traces

INPUT = np.float32([1, 2])
WIDTHS = (2, 2, 3, 3, 3)  # the blocks' (input, output) widths have three distinct values


@pytest.fixture
def stack():
    """A module with a new `Block` class, so that no trace is cached; that class; its call log."""
    calls = []

    class Block(nn.Module):
        width: int

        @nn.compact
        def __call__(self, x):
            calls.append((len(x), self.width))
            return nn.Dense(self.width)(x)

    class Stack(nn.Module):
        @nn.compact
        def __call__(self, x):
            for width in WIDTHS:
                x = Block(width)(x)
            return x

    return Stack(), Block, calls


def test_equal_modules_are_traced_once_and_keep_their_own_parameters(stack):
    layers, block_class, calls = stack
    rng, params, expected = np.random.default_rng(0), {}, INPUT
    for index, width in enumerate(WIDTHS):
        kernel, bias = np.float32(rng.normal(size=(len(expected), width))), np.float32([1] * width)
        params[f"Block_{index}"] = {"Dense_0": {"kernel": kernel, "bias": bias}}
        expected = expected @ kernel + bias
    with share_traces([block_class]):
        output = jax.jit(layers.apply)({"params": params}, INPUT)
    assert calls == [(2, 2), (2, 3), (3, 3)]
    np.testing.assert_allclose(output, expected, rtol=1e-5)


def test_initialization_gives_the_shapes_of_flax(stack):
    layers, block_class, calls = stack
    with share_traces([block_class]), skip_initializers(create_zeros=True):
        shapes = jax.eval_shape(lambda: layers.init(jax.random.key(0), INPUT))
    assert calls == [(2, 2), (2, 3), (3, 3)]
    assert shapes == jax.eval_shape(lambda: layers.init(jax.random.key(0), INPUT))


def test_a_subclass_shares_no_traces():
    class SubclassNetwork(Sam2):
        pass

    class SubclassLayers(Sam2Layers):
        pass

    class NetworkWithOwnLayers(Sam2):
        layers = SubclassLayers(None, 64, "float32", False, 0.0)

    assert Sam2().get_repeated_modules() == Sam2Layers.repeated_modules != ()
    assert SubclassNetwork().get_repeated_modules() == ()
    assert NetworkWithOwnLayers().get_repeated_modules() == ()
