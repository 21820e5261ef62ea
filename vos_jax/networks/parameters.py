"""Keeps Flax from tracing initializers whose values are not needed.

`Module.param` traces a parameter's initializer on every call, even if only to check its shape. That
is over a third of the time to trace a network. JAX's initializers take the shape as an argument, so
they need no trace. Every other case goes to `Module.param`, which raises its usual errors.
"""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax.numpy as jnp


def skip_initializers(create_zeros: bool = False) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which Flax modules read their parameters without tracing initializers.

    Args:
      create_zeros: also skip them in `Module.init`, whose result then serves only for its shapes.
    """

    def call_method(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        if type(module).param is not nn.Module.param or "param" in vars(module):
            return method(*args, **kwargs)
        # An override on the instance also covers Flax's own layers. `setattr` is frozen.
        vars(module)["param"] = functools.partial(_get_param, module, create_zeros)
        try:
            return method(*args, **kwargs)
        finally:
            del vars(module)["param"]

    return nn.intercept_methods(call_method)


def _get_param(
    module: nn.Module, create_zeros: bool, /, name: str, init_fn: Any, *args: Any, **kwargs: Any
) -> Any:
    """Returns `module.param(name, init_fn, *args, **kwargs)`."""
    defining_module = str(getattr(init_fn, "__module__", ""))
    is_jax_initializer = defining_module.startswith("jax.") and "initializers" in defining_module
    if is_jax_initializer and args and isinstance(args[0], tuple | list) and not kwargs:
        stored: Any = module.get_variable("params", name)
        if stored is None and create_zeros and module.is_initializing():
            return module.variable("params", name, jnp.zeros, *args).value
        if getattr(stored, "shape", None) == tuple(args[0]):
            return module.variable("params", name).value
    return nn.Module.param(module, name, init_fn, *args, **kwargs)
