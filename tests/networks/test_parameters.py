"""`skip_initializers` against Flax's own `param`."""

from unittest import mock

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax.errors import NameInUseError, ScopeParamNotFoundError, ScopeParamShapeError

from vos_jax.networks.parameters import skip_initializers
from vos_jax.networks.training_mode import apply_layers

INPUT = np.float32([1, 2])


class Layers(nn.Module):
    scale_name: str = "scale"

    @nn.compact
    def __call__(self, x):
        bias = self.param("bias", nn.initializers.normal(), (2,))
        # Its argument is not its shape.
        scale = self.param(self.scale_name, lambda _, shape: jnp.ones((1, *shape)), (2,))
        return nn.Dense(1, use_bias=False, name="dense")(x * scale + bias)


def make_variables(**overrides):
    params = {"bias": np.ones(2), "scale": np.full((1, 2), 2), "dense": {"kernel": np.ones((2, 1))}}
    return {"params": {name: x for name, x in (params | overrides).items() if x is not None}}


def test_parameters_are_read_without_tracing_jax_initializers(monkeypatch):
    traced_names, param = [], nn.Module.param

    def record_name(module, name, *arguments):
        traced_names.append(name)
        return param(module, name, *arguments)

    monkeypatch.setattr(nn.Module, "param", record_name)
    assert jax.jit(lambda x: apply_layers(Layers(), "__call__", make_variables(), x))(INPUT) == 8
    assert traced_names == ["scale"]


def test_a_shape_may_be_a_list():
    variables = {"params": {"scale": np.ones(2), "bias": np.zeros(2)}}
    with mock.patch.object(nn.Module, "param") as param:  # `LayerNorm` passes lists
        jax.eval_shape(lambda: apply_layers(nn.LayerNorm(), "__call__", variables, INPUT))
    param.assert_not_called()


def test_shapes_equal_those_of_flax():
    def initialize_variables():
        return Layers().init(jax.random.key(0), INPUT)

    with skip_initializers(create_zeros=True):
        shapes = jax.eval_shape(lambda: initialize_variables())  # a function with no cached trace
    assert shapes == jax.eval_shape(initialize_variables)


@pytest.mark.parametrize(
    ("layers", "overrides", "error_type"),
    [
        (Layers(), {"bias": np.ones(1)}, ScopeParamShapeError),
        (Layers(), {"bias": None}, ScopeParamNotFoundError),
        (Layers(scale_name="bias"), {}, NameInUseError),
    ],
)
def test_invalid_parameters_raise_the_errors_of_flax(layers, overrides, error_type):
    with pytest.raises(error_type):
        jax.eval_shape(lambda: apply_layers(layers, "__call__", make_variables(**overrides), INPUT))
