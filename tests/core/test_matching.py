import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vos_jax import matching
from vos_jax.bank import Bank
from vos_jax.ops.target import Target, use_target

# Eager dispatch would compile each operation separately.
read_bank = jax.jit(
    matching.read_bank, static_argnames=("make_tokens", "chunk", "top_k", "usage_stride")
)


@pytest.fixture(autouse=True)
def cpu_target():
    with use_target(Target(is_cpu=True)):
        yield


def make_tokens(rows):
    return matching.Tokens(rows.entries["key"], rows.entries["value"], rows.valid)


def make_random_bank(rng, capacity, valid):
    entries = {
        "key": np.float32(rng.normal(0, 3, (2, capacity, 8))),
        "value": np.float32(rng.normal(size=(2, capacity, 5))),
    }
    is_set = np.ones(2, bool)
    return jax.device_get(jax.jit(Bank.from_frame)(entries, 0, is_set, is_set)).replace(valid=valid)


@pytest.mark.parametrize("top_k", [None, 3, 64])
@pytest.mark.parametrize(("chunk", "is_cpu"), [(None, True), (7, True), (25, True), (1, False)])
def test_reading_is_a_softmax_over_the_valid_entries(chunk, is_cpu, top_k, monkeypatch):
    monkeypatch.setattr(matching, "_ROW_ALIGNMENT", 8)  # so that 50 rows are several chunks
    rng = np.random.default_rng(0)
    valid = (rng.random((2, 50)) < 0.7) & (np.arange(50) >= 9)  # the first chunk is empty
    bank, queries = make_random_bank(rng, 50, valid), rng.normal(size=(11, 8)).astype(np.float32)
    with use_target(Target(is_cpu)):
        readout = read_bank(bank, 1, queries, make_tokens, chunk=chunk, top_k=top_k)
    readout = jax.device_get(readout)

    keys, values = (np.asarray(bank.entries[name])[1, valid[1]] for name in ("key", "value"))
    weights = np.exp(queries @ keys.T / 8**0.5)
    if top_k:
        weights *= (-weights).argsort(1).argsort(1) < top_k
    probabilities = weights / weights.sum(1, keepdims=True)
    np.testing.assert_allclose(readout.values, probabilities @ values, atol=1e-5)
    np.testing.assert_array_equal(readout.hits[valid[1]], (probabilities > 1e-3).sum(0))
    assert not readout.hits[~valid[1]].any()


def test_a_token_that_counts_as_several_is_read_as_its_copies_are():
    rng = np.random.default_rng(0)
    bank, queries = (
        make_random_bank(rng, 9, np.ones((2, 9), bool)),
        rng.standard_normal((5, 8), "f"),
    )
    counts = np.int32([1, 4, 1] * 3)

    def make_counted_tokens(rows):
        return make_tokens(rows)._replace(log_count=jnp.log(counts)[rows.position])

    copies = jax.tree.map(lambda x: x.repeat(counts, 1), bank)
    actual = read_bank(bank, 0, queries, make_counted_tokens, chunk=4).values
    np.testing.assert_allclose(actual, read_bank(copies, 0, queries, make_tokens).values, atol=1e-5)


def test_hits_can_be_estimated_from_some_queries():
    rng = np.random.default_rng(0)
    bank, queries = (
        make_random_bank(rng, 20, np.ones((2, 20), bool)),
        rng.standard_normal((10, 8), "f"),
    )
    estimate = read_bank(bank, 0, queries, make_tokens, top_k=4, usage_stride=3).hits
    np.testing.assert_array_equal(
        estimate, 3 * read_bank(bank, 0, queries[::3], make_tokens, top_k=4).hits
    )


def test_rows_past_the_fill_are_never_read():
    """A masked NaN would propagate into the weighted sum if its chunk were visited."""
    bank = make_random_bank(np.random.default_rng(0), 64, np.tile(np.arange(64) < 13, (2, 1)))
    is_unused = np.arange(64)[:, None] >= 16
    bank = bank.replace(
        entries={k: np.where(is_unused, np.nan, x) for k, x in bank.entries.items()}
    )
    assert np.isfinite(read_bank(bank, 0, jnp.ones((3, 8)), make_tokens, chunk=8).values).all()
    assert np.isnan(read_bank(bank, 0, jnp.ones((3, 8)), make_tokens, chunk=None).values).all()


def test_a_large_bank_needs_no_query_by_bank_matrix():
    capacity, queries = 100_000, jnp.ones((500, 8))
    bank = make_random_bank(np.random.default_rng(0), capacity, np.ones((2, capacity), bool))
    program = read_bank.lower(bank, 0, queries, make_tokens, chunk=128).compile()
    scratch = program.memory_analysis().temp_size_in_bytes
    assert scratch < 4 * capacity * len(queries) / 20


def test_gradients_are_finite_with_padding_and_with_an_empty_slot():
    valid = np.arange(10) < np.array([[4], [0]])
    bank = make_random_bank(np.random.default_rng(0), 10, valid)

    def sum_readout(entries, slot):
        readout = read_bank(bank.replace(entries=entries), slot, jnp.ones((3, 8)), make_tokens)
        return readout.values.sum()

    differentiate = jax.jit(jax.grad(sum_readout))
    filled, empty = (np.asarray(differentiate(bank.entries, slot)["key"]) for slot in (0, 1))
    assert filled[0, :4].any() and not filled[0, 4:].any()
    assert np.isfinite(filled).all() and np.isfinite(empty).all()
