"""Fast gradients of convolutions inside loops on a CPU."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.extend import core

_CANONICAL_DIMENSIONS = lax.conv_dimension_numbers((1,) * 4, (1,) * 4, ("NHWC", "HWIO", "NHWC"))


def call_with_canonical_convolutions[T](function: Callable[..., T], *arguments: Any) -> T:
    """Calls `function`, with the operands of each 2D convolution transposed to NHWC and HWIO.

    XLA's fast CPU kernel needs that layout, and XLA converts to it only outside loops. The gradient
    of a convolution has another layout, and would be about 20 times slower inside a loop.
    """
    jaxpr, shapes = jax.make_jaxpr(function, return_shape=True)(*arguments)
    results = core.jaxpr_as_fun(_rewrite_jaxprs(jaxpr, {}))(*jax.tree.leaves(arguments))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)


def _rewrite_jaxprs(value: Any, cache: dict[int, Any]) -> Any:
    """Rewrites a jaxpr, or the jaxprs in an equation's parameter. `cache` keeps them shared."""
    if type(value) is tuple:
        return tuple(_rewrite_jaxprs(x, cache) for x in value)
    if isinstance(value, core.Jaxpr):
        if id(value) not in cache:
            cache[id(value)] = value.replace(eqns=[_rewrite_equation(x, cache) for x in value.eqns])
        return cache[id(value)]
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_rewrite_jaxprs(value.jaxpr, cache))
    return value


def _rewrite_equation(equation: core.JaxprEqn, cache: dict[int, Any]) -> core.JaxprEqn:
    parameters = equation.params
    if equation.primitive is not core.primitives.conv_general_dilated_p:
        return equation.replace(
            params={k: _rewrite_jaxprs(x, cache) for k, x in parameters.items()}
        )
    dimensions = parameters["dimension_numbers"]
    if dimensions == _CANONICAL_DIMENSIONS or len(dimensions.lhs_spec) != 4:
        return equation
    lhs_order, rhs_order, out_order = (
        np.array(spec)[np.argsort(canonical_spec)]
        for spec, canonical_spec in zip(dimensions, _CANONICAL_DIMENSIONS, strict=True)
    )

    @jax.jit  # a single equation
    def convolve(lhs: Array, rhs: Array) -> Array:
        return equation.primitive.bind(
            lhs.transpose(lhs_order),
            rhs.transpose(rhs_order),
            **parameters | {"dimension_numbers": _CANONICAL_DIMENSIONS},
        ).transpose(np.argsort(out_order))

    (call,) = jax.make_jaxpr(lambda *x: convolve(*x))(*(x.aval for x in equation.invars)).eqns
    return call.replace(invars=equation.invars, outvars=equation.outvars)
