"""Reading one slot of the bank: attention (Eq. 1), usage counts (Eq. 6), nearest entries (Eq. 3).

A CPU reads the bank in cache-sized chunks up to its last valid row, so the cost follows the entry
count. An accelerator reads every row in a few unrolled chunks, so it never waits for the host.
"""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from vos_jax.bank import Bank, unit
from vos_jax.ops.precision import multiply_matrices
from vos_jax.ops.target import is_cpu_target

_MASKED_LOGIT = -1e30  # -inf would give the same outputs, but NaN gradients
_ACCELERATOR_CHUNK_FACTOR = 16
_ROW_ALIGNMENT = 64  # of a chunk; otherwise a GPU pads its attention weights in a further pass
_MAX_UNROLLED_CHUNKS = 16  # bounds the compile time of a very large bank


class Tokens(NamedTuple):
    """What queries attend to.

    Attributes:
      keys: [row, key channel].
      values: [row, value channel].
      valid: bool [row].
      log_count: [row]; added to the logits, so that a token can count as several.
    """

    keys: Array
    values: Array
    valid: Array
    log_count: Array | float = 0.0


class Readout(NamedTuple):
    """The result of `read_bank`.

    Attributes:
      values: [query, value channel].
      hits: int32 [row]; the number of queries that gave each entry more than the usage threshold.
    """

    values: Array
    hits: Array


def read_bank(
    bank: Bank,
    slot: Array | int,
    queries: Array,
    make_tokens: Callable[[Bank], Tokens],
    *,
    extra: Tokens | None = None,
    chunk: int | None = None,
    top_k: int | None = None,
    usage_threshold: float = 1e-3,
    usage_stride: int = 1,
) -> Readout:
    """Computes scaled dot-product attention over one slot's entries.

    Args:
      bank: all slots.
      slot: the index of the slot to read.
      queries: [query, key channel].
      make_tokens: converts some rows of one slot, a `Bank` of [row, ...], to keys and values.
      extra: further tokens that share the softmax.
      chunk: the rows that a CPU reads at a time. None reads all rows at once, as `jax.grad` needs.
      top_k: attend only to each query's best `top_k` entries.
      usage_threshold: the probability above which a query counts as a hit.
      usage_stride: estimate the hits from every n-th query.
    """
    queries = queries * queries.shape[-1] ** -0.5
    query_count = len(queries)

    def compute_logits(tokens: Tokens, stride: int = 1) -> Array:  # [query, row]
        logits = multiply_matrices(queries[::stride], tokens.keys.T, jnp.float32)
        return jnp.where(tokens.valid, logits + tokens.log_count, _MASKED_LOGIT)

    min_logit = None
    if top_k is not None:

        def update_top_k(best: Array, rows: Bank, _: Array | int) -> Array:
            logits = jnp.concatenate([best, compute_logits(make_tokens(rows))], 1)
            return lax.top_k(logits, top_k)[0]

        initial = jnp.full((query_count, top_k), _MASKED_LOGIT)
        min_logit = _fold_chunks(update_top_k, initial, bank, slot, chunk)[:, -1:]

    def compute_entry_logits(tokens: Tokens, stride: int = 1) -> Array:
        logits = compute_logits(tokens, stride)
        if min_logit is None:
            return logits
        return jnp.where(logits >= min_logit[::stride], logits, _MASKED_LOGIT)

    def attend_to_chunk(softmax: _OnlineSoftmax, rows: Bank, _: Array | int) -> _OnlineSoftmax:
        tokens = make_tokens(rows)
        return softmax.add_chunk(compute_entry_logits(tokens), tokens.values.astype(queries.dtype))

    value_width = jax.eval_shape(lambda: make_tokens(_slice_rows(bank, slot, 0, 1))).values.shape[
        -1
    ]
    softmax = _OnlineSoftmax(
        max_logit=jnp.full((query_count, 1), _MASKED_LOGIT),
        denominator=jnp.zeros((query_count, 1)),
        numerator=jnp.zeros((query_count, value_width)),
    )
    if extra is not None:
        softmax = softmax.add_chunk(compute_logits(extra), extra.values.astype(queries.dtype))
    softmax = _fold_chunks(attend_to_chunk, softmax, bank, slot, chunk)
    denominator = jnp.maximum(softmax.denominator, 1.0)  # below 1 only if no token was read

    # The probabilities are known only now, so hits need a second pass. XLA removes it if unused.
    hit_logit = softmax.max_logit + jnp.log(denominator * usage_threshold)
    hit_logit = lax.stop_gradient(hit_logit)[::usage_stride]

    def count_hits(hits: Array, rows: Bank, start: Array | int) -> Array:
        is_hit = compute_entry_logits(make_tokens(rows), usage_stride) > hit_logit
        counts = usage_stride * is_hit.sum(0, dtype=jnp.int32) * rows.valid
        previous = lax.dynamic_slice_in_dim(hits, start, rows.capacity)
        return lax.dynamic_update_slice_in_dim(hits, previous + counts, start, 0)

    hits = _fold_chunks(count_hits, jnp.zeros(bank.capacity, jnp.int32), bank, slot, chunk)
    return Readout((softmax.numerator / denominator).astype(queries.dtype), hits)


def find_nearest_entries(
    bank: Bank, slot: Array | int, new: Bank, *, on: str, same_position: bool, chunk: int | None
) -> tuple[Array, Array]:
    """Finds the most similar entry of the bank for each of one slot's new entries.

    Args:
      bank: all slots.
      slot: the index of the slot to search.
      new: the new entries of all slots.
      on: the key of `entries` to compare.
      same_position: consider only entries with the new entry's `position`.
      chunk: as in `read_bank`.

    Returns:
      The rows, int32 [new row], and the cosine similarities, which are below -1 with no candidate.
    """
    directions = unit(new.entries[on][slot].astype(jnp.float32))

    def update_nearest(
        best: tuple[Array, Array], rows: Bank, start: Array | int
    ) -> tuple[Array, Array]:
        allowed = rows.valid
        if same_position:
            allowed &= new.position[slot][:, None] == rows.position
        cosines = multiply_matrices(directions, unit(rows.entries[on].astype(jnp.float32)).T)
        cosines = jnp.where(allowed, cosines, _MASKED_LOGIT)
        cosine = cosines.max(1)
        # Two plain reductions are several times faster than `argmax` on a CPU.
        row = jnp.where(cosines == cosine[:, None], jnp.arange(rows.capacity), rows.capacity).min(1)
        return jnp.where(cosine > best[1], start + row, best[0]), jnp.maximum(cosine, best[1])

    initial = jnp.zeros(new.capacity, jnp.int32), jnp.full(new.capacity, _MASKED_LOGIT)
    return _fold_chunks(update_nearest, initial, bank, slot, chunk)


class _OnlineSoftmax(NamedTuple):
    """A softmax-weighted sum that is accumulated chunk by chunk."""

    max_logit: Array  # [query, 1]
    denominator: Array  # [query, 1]: the sum of exp(logit - max_logit)
    numerator: Array  # [query, value channel]: the same sum, weighting the values

    def add_chunk(self, logits: Array, values: Array) -> Self:
        """Takes `logits` [query, row] and `values` [row, value channel]."""
        max_logit = lax.stop_gradient(jnp.maximum(self.max_logit, logits.max(1, keepdims=True)))
        weights, decay = jnp.exp(logits - max_logit), jnp.exp(self.max_logit - max_logit)
        weighted = multiply_matrices(weights.astype(values.dtype), values, jnp.float32)
        return self._replace(
            max_logit=max_logit,
            denominator=self.denominator * decay + weights.sum(1, keepdims=True),
            numerator=self.numerator * decay + weighted,
        )


def _slice_rows(bank: Bank, slot: Array | int, start: Array | int, count: int) -> Bank:
    """Returns `count` rows of one slot. One slice for both axes avoids copying the slot."""

    def slice_array(x: Array) -> Array:
        corner = (slot, start) + (0,) * (x.ndim - 2)
        return lax.dynamic_slice(x, corner, (1, count, *x.shape[2:]))[0]

    return jax.tree.map(slice_array, bank)


def _fold_chunks[T](
    function: Callable[[T, Bank, Array | int], T],
    carry: T,
    bank: Bank,
    slot: Array | int,
    chunk: int | None,
) -> T:
    """Folds `function(carry, rows, first row)` over chunks that cover a slot's valid rows."""
    capacity = bank.capacity
    if chunk is None or chunk >= capacity:
        return function(carry, _slice_rows(bank, slot, 0, capacity), 0)
    if not is_cpu_target():
        chunk_count = min(-(-capacity // (chunk * _ACCELERATOR_CHUNK_FACTOR)), _MAX_UNROLLED_CHUNKS)
        chunk = -(-capacity // (_ROW_ALIGNMENT * chunk_count)) * _ROW_ALIGNMENT
        for start in range(0, capacity, chunk):
            rows = jax.tree.map(lambda x: x[:, start : start + chunk][slot], bank)  # noqa: B023
            carry = function(carry, rows, start)
        return carry

    def visit_chunk(index: Array, carry: T) -> T:
        start = jnp.minimum(index * chunk, capacity - chunk)
        rows = _slice_rows(bank, slot, start, chunk)
        is_unvisited = start + jnp.arange(chunk) >= index * chunk  # the last chunk may overlap
        return function(carry, rows.replace(valid=rows.valid & is_unvisited), start)

    filled_rows = jnp.max(bank.valid[slot] * jnp.arange(1, capacity + 1))
    return lax.fori_loop(0, -(-filled_rows // chunk), visit_chunk, carry)
