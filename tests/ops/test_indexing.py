"""The sort-free operations against NumPy's sort, on both code paths."""

import jax
import numpy as np
import pytest

from vos_jax.ops import indexing
from vos_jax.ops.target import Target, use_target


@pytest.fixture(autouse=True, params=[True, False], ids=["cpu", "accelerator"])
def each_target(request):
    with use_target(Target(is_cpu=request.param)):
        yield


def test_select_smallest_matches_a_stable_sort():
    rng, select = np.random.default_rng(0), jax.jit(indexing.select_smallest)
    special = np.float32(
        [-np.inf, -1e30, -1, -0.0, 0.0, 1, 1 + 2**-23, 1e30, np.inf, np.nan, -np.nan]
    )
    for count in [-3, 0, 1, 200, *rng.integers(0, 200, 60)]:
        floats = np.where(rng.random(200) < 0.8, rng.choice(special, 200), rng.normal(size=200))
        keys = floats.astype(np.float32), rng.choice(np.int32([-5, 0, 1, 256, 2**31 - 1]), 200)
        valid = rng.random(200) < 0.8
        order = np.lexsort((keys[1], keys[0], ~valid))
        expected = valid & np.isin(np.arange(200), order[: max(count, 0)])
        np.testing.assert_array_equal(select(keys, valid, np.int32(count)), expected)


def test_sum_by_key_returns_each_groups_sum_size_and_first_element():
    values = np.float32([[1], [2], [4], [8]])
    totals, sizes, is_first = indexing.sum_by_key(values, np.array([7, 3, 7, 9]))
    assert totals[:, 0].tolist() == [5, 2, 5, 8]
    assert (sizes.tolist(), is_first.tolist()) == ([2, 1, 2, 1], [True, True, False, True])


@pytest.mark.parametrize("length", [1, 128, 129, 20_000])
def test_prefix_sums_match_numpy(length):
    mask = np.random.default_rng(0).random(length) < 0.5
    np.testing.assert_array_equal(jax.jit(indexing.compute_prefix_sums)(mask), np.cumsum(mask))


def test_count_by_bin_counts_only_masked_elements():
    bins, mask = np.array([0, 2, 2, 2]), np.array([True, True, False, True])
    assert indexing.count_by_bin(bins, mask, 4).tolist() == [1, 0, 2, 0]
