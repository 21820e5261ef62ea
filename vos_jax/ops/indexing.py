"""Selection, grouping and counting without sorts, and on accelerators without loops or atomics.

A GPU adds the terms of a scatter in an arbitrary order, so its rounding is not reproducible, and
a TPU runs scatters and binary searches serially. Both get dense comparisons instead.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from vos_jax.ops.precision import multiply_exactly
from vos_jax.ops.target import get_scan_unroll, is_cpu_target

_PREFIX_BLOCK_SIZE = 128


def select_smallest(keys: Sequence[Array], valid: Array, count: Array) -> Array:
    """Selects the `count` smallest valid elements, by radix selection.

    Args:
      keys: each float32 or int32 [element], the most significant first. Ties go by index.
      valid: bool [element]; the candidates.
      count: an int32 scalar. Nothing is selected if it is 0 or less.

    Returns:
      bool [element].
    """
    is_cpu = is_cpu_target()
    digit_bits = 2 if is_cpu else 8  # fewer comparisons, or fewer kernels
    digit_values = jnp.arange(2**digit_bits, dtype=jnp.uint32)
    shifts = np.arange(32 - digit_bits, -1, -digit_bits, dtype=np.uint32)
    passes = jnp.arange(len(keys)).repeat(len(shifts)), jnp.tile(shifts, len(keys))
    encoded_keys = jnp.stack([_encode_sort_key(key) for key in keys])

    def split_ties(
        carry: tuple[Array, Array], key_and_shift: tuple[Array, Array]
    ) -> tuple[tuple[Array, Array], None]:
        (selected, tied), (key_index, shift) = carry, key_and_shift
        digit = (encoded_keys[key_index] >> shift) & (2**digit_bits - 1)
        # For each value, how many would be selected with all tied elements up to that digit.
        totals = (selected | (tied & (digit <= digit_values[:, None]))).sum(1)
        pivot = (totals < count).sum().astype(jnp.uint32)
        return (selected | (tied & (digit < pivot)), tied & (digit == pivot)), None

    initial = jnp.zeros_like(valid), valid
    (selected, tied), _ = lax.scan(split_ties, initial, passes, unroll=get_scan_unroll())
    return selected | (tied & (compute_prefix_sums(tied) <= count - selected.sum()))


def sum_by_key(values: Array, keys: Array) -> tuple[Array, Array, Array]:
    """Sums `values` [element, channel] over the elements that have equal `keys` [element].

    Returns:
      For each element: its group's sum [element, channel], its group's size [element], and whether
      it is its group's first (bool [element]).
    """
    indices, is_same = jnp.arange(len(keys)), keys[:, None] == keys
    first = jnp.where(is_same, indices, len(keys)).min(1)
    if is_cpu_target():
        total = jax.ops.segment_sum(values, first, len(keys))[first]
    else:
        total = multiply_exactly(is_same.astype(values.dtype), values)
    return total, is_same.sum(1), first == indices


def find_set_indices(mask: Array, ranks: Array) -> Array:
    """Returns the index of the n-th set element of `mask` [element] for each n in `ranks`.

    Ranks count from 1. A rank past the last set element gives `len(mask)`.
    """
    method = "scan" if is_cpu_target() else "compare_all"
    return jnp.searchsorted(compute_prefix_sums(mask), ranks, method=method)


def compute_prefix_sums(x: Array) -> Array:
    """Returns the inclusive prefix sums of bool or int32 `x` [element], as int32.

    `jnp.cumsum` lowers to a loop, unless the backend replaces it. Accelerators get dense blocks.
    """
    if is_cpu_target():
        return jnp.cumsum(x, dtype=jnp.int32)
    width = min(len(x), _PREFIX_BLOCK_SIZE)
    blocks = jnp.pad(x.astype(jnp.int32), (0, -len(x) % width)).reshape(-1, 1, width)
    sums = jnp.where(jnp.tri(width, dtype=bool), blocks, 0).sum(2)  # [block, element]
    if len(sums) > 1:
        sums += (compute_prefix_sums(sums[:, -1]) - sums[:, -1])[:, None]
    return sums.ravel()[: len(x)]


def count_by_bin(bins: Array, mask: Array, bin_count: int) -> Array:
    """Returns float32 [bin_count]: the histogram of `bins` [element] where `mask` is set."""
    if is_cpu_target():
        return jnp.bincount(bins, mask.astype(jnp.float32), length=bin_count)
    return (mask & (bins == jnp.arange(bin_count)[:, None])).sum(1, dtype=jnp.float32)


def _encode_sort_key(x: Array) -> Array:
    """Maps float32 or int32 to uint32 of the same order. As in a sort, -0 is 0 and NaN is last."""
    bits = x
    if jnp.issubdtype(x.dtype, jnp.floating):
        bits = lax.bitcast_convert_type(jnp.abs(x), jnp.int32) * jnp.where(x < 0, -1, 1)
    return lax.bitcast_convert_type(bits.astype(jnp.int32), jnp.uint32) ^ jnp.uint32(2**31)
