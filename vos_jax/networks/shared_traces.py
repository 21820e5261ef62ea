"""Traces and lowers equal Flax modules once, although each has its own parameters.

`nn.jit` cannot do this, because its cache key includes the module's name. XLA inlines the calls, so
the compiled program does not change.
"""

import contextlib
import functools
from collections.abc import Callable, Collection
from typing import Any

import flax.linen as nn
import jax

from vos_jax.types import Variables


def share_traces(classes: Collection[type[nn.Module]]) -> contextlib.AbstractContextManager[None]:
    """Returns a context in which modules with equal fields and argument shapes share one trace.

    `Module.init` works in it only together with `skip_initializers(create_zeros=True)`.

    Args:
      classes: the modules to which this applies. Their `__call__` takes only pytrees of arrays,
        uses no random keys, and creates no variables but "params".
    """

    def call_method(method: Callable[..., Any], args: Any, kwargs: Any, context: Any) -> Any:
        module = context.module
        # The module that `_apply_module` calls is a root, and has an empty path.
        if type(module) not in classes or context.method_name != "__call__" or not module.path:
            return method(*args, **kwargs)
        root = module.clone(parent=None, name=None)
        if not module.is_initializing():
            return _apply_module(root, module.variables, args, kwargs)
        output, variables = _initialize_module(root, args, kwargs)
        for name, value in variables["params"].items():
            module.put_variable("params", name, value)
        return output

    return nn.intercept_methods(call_method)


@functools.partial(jax.jit, static_argnums=0)
def _apply_module(module: nn.Module, variables: Variables, args: Any, kwargs: Any) -> Any:
    return module.apply(variables, *args, **kwargs)


@functools.partial(jax.jit, static_argnums=0)
def _initialize_module(module: nn.Module, args: Any, kwargs: Any) -> tuple[Any, Any]:
    return module.init_with_output({}, *args, **kwargs)
