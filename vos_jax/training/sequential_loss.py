"""A sum of losses whose gradient needs the activations of only one term at a time."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

type _LossFn = Callable[[Any, Any, Any], tuple[Array, tuple[Any, Any]]]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def sum_losses_sequentially(
    compute_loss: _LossFn, shared: Any, carry: Any, items: Any
) -> tuple[Array, Any]:
    """Returns the sum of the items' losses, and their stacked auxiliary outputs.

    Its gradient is accumulated in the forward loop, so it stores one item's activations and
    recomputes none. Only the sum is differentiable, and only with respect to `shared`.

    Args:
      compute_loss: maps `shared`, the carry and one item to `loss, (next carry, outputs)`. It must
        not close over a traced array.
      shared: a pytree of arrays.
      carry: the first item's carry. No gradient flows through a carry.
      items: a pytree of [item, ...].
    """

    def process_item(carry: Any, item: Any) -> tuple[Any, Any]:
        loss, (carry, outputs) = compute_loss(shared, carry, item)
        return carry, (loss, outputs)

    losses, outputs = lax.scan(process_item, carry, items)[1]
    return losses.sum(), outputs


def _compute_forward(compute_loss: _LossFn, shared: Any, carry: Any, items: Any) -> tuple[Any, Any]:
    primals, structure = jax.tree.flatten(shared)

    @functools.partial(jax.value_and_grad, has_aux=True)
    def differentiate_loss(perturbed: list[Array | None], carry: Any, item: Any) -> Any:
        leaves = [p.value if x is None else x for p, x in zip(primals, perturbed, strict=True)]
        return compute_loss(jax.tree.unflatten(structure, leaves), carry, item)

    def add_gradients(state: tuple[Any, Any], item: Any) -> tuple[Any, Any]:
        total, carry = state
        (loss, (carry, outputs)), gradients = differentiate_loss(perturbed, carry, item)
        return (jax.tree.map(jnp.add, total, gradients), carry), (loss, outputs)

    perturbed = [
        x.value if x.perturbed and jnp.issubdtype(x.value.dtype, jnp.floating) else None
        for x in primals
    ]
    carry, items = jax.tree.map(lambda x: x.value, (carry, items))
    (gradients, _), (losses, outputs) = lax.scan(
        add_gradients, (jax.tree.map(jnp.zeros_like, perturbed), carry), items
    )
    return (losses.sum(), outputs), jax.tree.unflatten(structure, gradients)


def _compute_backward(_: _LossFn, gradients: Any, cotangents: Any) -> tuple[Any, None, None]:
    return jax.tree.map(lambda x: (cotangents[0] * x).astype(x.dtype), gradients), None, None


sum_losses_sequentially.defvjp(_compute_forward, _compute_backward, symbolic_zeros=True)
