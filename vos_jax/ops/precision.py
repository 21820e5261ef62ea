"""Mixed precision: bfloat16 operands in the large products, and float32 everywhere else."""

import contextlib
from collections.abc import Iterator
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from vos_jax.ops.target import get_target

Precision = Literal["auto", "highest"]

_ROUNDS_OPERANDS = jax.make_user_context(False)


@contextlib.contextmanager
def use_precision(precision: Precision, dtype: str) -> Iterator[None]:
    """Sets the precision of the products that are traced in this context.

    Args:
      precision: "auto" rounds the operands of `multiply_matrices`, convolutions and attention to
        bfloat16 if the target has matrix units for it; other products have JAX's default precision.
        "highest" keeps float32 operands exact on every device.
      dtype: the dtype of the activations.
    """
    target = get_target()
    is_exact = dtype == "float32" and (precision == "highest" or not target.has_bfloat16)
    with (
        jax.default_matmul_precision("highest" if is_exact else None),
        _ROUNDS_OPERANDS(target.has_bfloat16 and not is_exact),
    ):
        yield


def round_operand(x: Array) -> Array:
    """Returns `x` in the dtype in which large products take it."""
    return x.astype(jnp.bfloat16) if _ROUNDS_OPERANDS.value else x


def multiply_matrices(a: Array, b: Array, dtype: DTypeLike | None = None) -> Array:
    """Returns `a @ b`, with `b` in the operand dtype of `a`.

    Args:
      a: [..., row, inner].
      b: [..., inner, column].
      dtype: of the result; by default, that of `a`.
    """
    operand = round_operand(a)
    return jnp.matmul(operand, b.astype(operand.dtype), preferred_element_type=dtype or a.dtype)


def multiply_exactly(a: Array | np.ndarray, b: Array) -> Array:
    """Returns `a @ b` in full precision, for coordinates and for values with tight thresholds."""
    return jnp.matmul(a, b, precision="highest")
