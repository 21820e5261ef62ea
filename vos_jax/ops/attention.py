"""Multi-head attention without usage counts. `matching.read_bank` attends to the bank."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from vos_jax.ops.precision import round_operand
from vos_jax.ops.target import is_cpu_target


@functools.partial(jax.jit, static_argnames="heads")  # equal blocks are then traced once
def compute_attention(
    queries: Array, keys: Array, values: Array, heads: int, is_valid: Array | None = None
) -> Array:
    """Computes scaled dot-product attention, with a float32 softmax.

    Args:
      queries: [batch, query, channel] or [query, channel].
      keys: [batch, token, channel] or [token, channel].
      values: the same shape as `keys`.
      heads: the number of heads, which divides the channels.
      is_valid: bool [token]; the tokens to attend to. By default all.

    Returns:
      An array with the shape and the dtype of `queries`.
    """
    q, k, v = (x.reshape(*x.shape[:-1], heads, -1) for x in (queries, keys, values))
    if is_cpu_target():
        return _attend_on_cpu(q, k, v, is_valid).reshape(queries.shape)
    q, k, v = map(round_operand, (q, k, v))
    output = jax.nn.dot_product_attention(q, k, v, mask=is_valid)
    return output.reshape(queries.shape).astype(queries.dtype)


def _attend_on_cpu(q: Array, k: Array, v: Array, is_valid: Array | None) -> Array:
    """Takes [..., token, head, channel]. Normalizing after the second product saves one pass."""
    q, k, v = (x.swapaxes(-2, -3) for x in (q, k, v))
    scores = jnp.matmul(q * q.shape[-1] ** -0.5, k.mT, preferred_element_type=jnp.float32)
    if is_valid is not None:
        scores = jnp.where(is_valid, scores, -jnp.inf)
    weights = jnp.exp(scores - lax.stop_gradient(scores.max(-1, keepdims=True)))
    output = (weights.astype(v.dtype) @ v) / weights.sum(-1, keepdims=True)
    return output.astype(v.dtype).swapaxes(-2, -3)
