"""The padded bank against a reference implementation on Python lists."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from vos_jax import InputError, matching
from vos_jax.bank import Bank, append_entries, create_empty_bank, evict_entries, merge_entries
from vos_jax.ops.target import Target, use_target
from vos_jax.policies import POLICIES, Adaptive, RecentAndAdaptive

SLOTS, CELLS, WIDTH = 3, 8, 4
# Eager dispatch would compile each operation separately.
compiled_create_empty_bank = jax.jit(create_empty_bank, static_argnums=1)


@pytest.fixture(params=[True, False], ids=["cpu", "accelerator"])
def each_target(request):
    with use_target(Target(is_cpu=request.param)):
        yield


@pytest.fixture(autouse=True)
def cpu_target():
    with use_target(Target(is_cpu=True)):
        yield


@dataclasses.dataclass
class Entry:
    key: np.ndarray
    value: np.ndarray
    birth: int
    position: int
    given: bool
    usage: float = 0.0


def normalize_vector(x):
    return x / np.linalg.norm(x)


def write_to_list(policy, entries, new, frame, limit, same_position):
    """The adaptive bank's rules, one entry at a time. Returns entries, merges and evictions."""
    births = sorted({e.birth for e in entries + new if e.given and policy.pin_given})
    pinned = {id(e) for e in entries if e.given and e.birth in births[:1] + births[-1:]}
    groups, appended = {}, []
    for x in new:
        candidates = [
            (normalize_vector(x.key) @ normalize_vector(e.key), -index)
            for index, e in enumerate(entries)
            if id(e) not in pinned and (e.position == x.position or not same_position)
        ]
        if not x.given and candidates and max(candidates)[0] > policy.merge_threshold:
            groups.setdefault(-max(candidates)[1], []).append(x)
        else:
            appended.append(x)
    rate = policy.merge_rate
    for index, group in groups.items():
        for part in ("key", "value"):
            old, parts = getattr(entries[index], part), [getattr(x, part) for x in group]
            if policy.merge_rule == "moving_average":
                blend = (1 - rate) * old + rate * np.mean(parts, 0)
            else:
                mean = np.mean([normalize_vector(x) for x in parts], 0)
                blend = np.linalg.norm(old) * ((1 - rate) * normalize_vector(old) + rate * mean)
            setattr(entries[index], part, blend)
    excess = max(0, len(entries) + len(appended) - limit)
    # The sort is stable, and the list is in order of age: ties go oldest first.
    ranked = sorted(entries, key=lambda e: (id(e) in pinned, e.usage / (frame - e.birth)))
    evicted = {id(e) for e in ranked[:excess]}
    return [e for e in entries if id(e) not in evicted] + appended, len(new) - len(appended), excess


@functools.partial(jax.jit, static_argnums=(0, 1))
def write_to_bank(policy, same_position, bank, new, hits, frame, limit):
    def find_nearest(bank, new):
        search = functools.partial(
            matching.find_nearest_entries, on="key", same_position=same_position, chunk=7
        )
        return jax.vmap(lambda slot: search(bank, slot, new))(jnp.arange(len(bank.valid)))

    bank = bank.replace(notes=policy.observe(bank, hits))
    return policy.write(bank, new, frame, limit, find_nearest)


@functools.partial(jax.jit, static_argnums=0)
def make_frame_entries(policy, keys, values, frame, active, given):
    new = Bank.from_frame({"key": keys, "value": values}, frame, active, given)
    return new.replace(notes=policy.notes(new, jnp.ones(new.valid.shape)))


def make_bank_with_random_padding(like, capacity, rng):
    """An empty bank whose padding holds random values."""

    def make_noise(x):
        return rng.normal(0, 50, x.shape).astype(x.dtype)

    bank = compiled_create_empty_bank(like, capacity)
    return jax.tree.map(make_noise, bank).replace(valid=bank.valid)


def get_rows_by_age(bank, slot):
    bank = jax.device_get(bank)
    rows = np.flatnonzero(bank.valid[slot])
    return rows[np.lexsort((bank.position[slot, rows], bank.birth[slot, rows]))]


@pytest.mark.usefixtures("each_target")
@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("settings", "same_position", "capacity"),
    [
        ({}, False, 48),
        ({"merge_rule": "moving_average", "merge_rate": 0.3}, False, 101),
        ({"pin_given": True}, True, 48),
    ],
    ids=["paper", "padded, with a moving average", "pinned and in place"],
)
def test_adaptive_bank_follows_the_list_model(seed, settings, same_position, capacity):
    rng, policy = np.random.default_rng(seed), Adaptive(budget=96, **settings)
    starts, centers = np.array([0, 0, 25]), rng.normal(size=(12, WIDTH))
    lists, bank, totals = [[] for _ in range(SLOTS)], None, np.zeros(2, int)
    for frame in range(45):
        active = starts <= frame
        given = (starts == frame) | (active & (rng.random(SLOTS) < 0.08))
        shape = (SLOTS, CELLS, WIDTH)
        keys = centers[rng.integers(12, size=shape[:2])] + rng.normal(0, 0.5, shape)
        keys, values = keys.astype(np.float32), rng.normal(size=shape).astype(np.float32)
        new = make_frame_entries(policy, keys, values, frame, active, given)
        bank = make_bank_with_random_padding(new, capacity, rng) if bank is None else bank
        limit = policy.budget // active.sum()

        hits = np.zeros((SLOTS, capacity), np.int32)
        for slot, entries in enumerate(lists):  # most entries are never used, so they tie
            for row, entry in zip(get_rows_by_age(bank, slot), entries, strict=True):
                hits[slot, row] = rng.integers(1, 10**6) * (rng.random() < 0.05)
                entry.usage += np.log1p(hits[slot, row])
        bank, counts = write_to_bank(policy, same_position, bank, new, hits, frame, limit)

        assert bank.size.sum() <= policy.budget
        for slot in range(SLOTS):
            new_entries = [
                Entry(keys[slot, i], values[slot, i], frame, i, given[slot])
                for i in range(CELLS * active[slot])
            ]
            lists[slot], *events = write_to_list(
                policy, lists[slot], new_entries, frame, limit, same_position
            )
            totals += events
            assert [len(lists[slot]), *events, 0] == [x[slot] for x in jax.device_get(counts)]
            rows = get_rows_by_age(bank, slot)
            stored = {"birth": bank.birth, "position": bank.position} | bank.entries | bank.notes
            for name, array in stored.items():
                expected = [getattr(entry, name) for entry in lists[slot]]
                actual = np.asarray(array)[slot, rows]
                np.testing.assert_allclose(actual, np.reshape(expected, actual.shape), atol=1e-4)
    assert totals.min() > 20, "the run must exercise both merging and eviction"


@pytest.mark.parametrize(
    ("name", "settings", "expected_frames"),
    [
        ("first", {}, {0, 9}),
        ("latest", {}, {17}),
        ("first_and_latest", {}, {0, 9, 17}),
        ("first_and_latest", {"recent": 5}, {0, 9, 13, 14, 15, 16, 17}),
        ("first_and_latest", {"recent": 2, "write_every": 4}, {0, 9, 12, 16}),
        ("first_and_latest", {"recent": 5, "budget": 4 * CELLS}, {0, 9, 16, 17}),
        ("recent_and_adaptive", {"recent": 2, "keep_every": 99}, {0, 3, 9, 16, 17}),
        ("recent_and_adaptive", {"recent": 2, "long_term": 1}, {0, 9, 16, 17}),
        ("recent_and_adaptive", {"recent": 2, "long_term": 1, "write_every": 4}, {0, 9, 12, 16}),
        ("recent_and_adaptive", {"budget": 3 * CELLS}, {0, 9, 17}),
        ("every_fifth", {}, {0, 3, 5, 9, 10, 15, 17}),
        ("every_fifth", {"write_every": 2}, {0, 3, 9, 10, 16}),
        ("every_fifth", {"budget": 4 * CELLS}, {0, 9, 15, 17}),
    ],
)
def test_each_policy_retains_the_expected_frames(name, settings, expected_frames):
    policy = dataclasses.replace(POLICIES.create(name), **settings)
    limit = min(policy.limit(CELLS, objects=1, background=False), 100)
    x, is_set, bank = np.ones((1, CELLS, WIDTH), np.float32), np.ones(1, bool), None
    for frame in range(18):
        new = make_frame_entries(policy, x, x, frame, is_set, is_set & (frame in (0, 3, 9)))
        bank = compiled_create_empty_bank(new, limit) if bank is None else bank
        bank, _ = write_to_bank(policy, False, bank, new, np.zeros_like(bank.birth), frame, limit)
    bank = jax.device_get(bank)
    assert sorted(bank.birth[bank.valid].tolist()) == sorted(list(expected_frames) * CELLS)


def test_the_budget_is_shared_as_in_the_released_code():
    limits = [Adaptive().limit(1620, objects, background=True) for objects in (1, 2, 3)]
    assert limits == [120_000, 100_000, 75_000]
    assert Adaptive(budget=4050).limit(1620, 1, background=True) == 1620
    with pytest.raises(InputError, match=r"bank\.budget=4049 .* at least 4050"):
        Adaptive(budget=4049).limit(1620, 1, background=True)


def make_small_bank(keys):
    is_set = jnp.ones(1, bool)
    return Bank.from_frame({"key": jnp.asarray([keys], jnp.float32)}, 0, is_set, ~is_set)


def test_usage_is_not_clamped():
    bank = make_small_bank([[1, 0], [0, 1]]).replace(notes={"usage": jnp.array([[3e5, 2e5]])})
    bank = bank.replace(notes=Adaptive().observe(bank, jnp.ones((1, 2), int)))
    assert evict_entries(bank, Adaptive().priority(bank, 20_000), 1).valid.tolist() == [
        [True, False]
    ]


def test_invalid_new_rows_do_not_overwrite_the_last_row():
    bank, new = make_small_bank([[1, 0], [0, 1]]), make_small_bank([[5, 5]])
    new = new.replace(valid=~new.valid)
    for after in (
        jax.jit(lambda: merge_entries(bank, new, jnp.array([[-1]]), 0.5, True))(),
        jax.jit(append_entries)(bank, new),
    ):
        np.testing.assert_array_equal(after.entries["key"], bank.entries["key"])


def test_equal_entries_merge_into_the_first_and_zero_rows_are_harmless():
    bank, new = make_small_bank([[0, 0], [2, 0], [2, 0]]), make_small_bank([[1, 0], [0, 0]])
    rows, cosines = matching.find_nearest_entries(
        bank, 0, new, on="key", same_position=False, chunk=1
    )
    assert (rows[0], *cosines) == (1, 1, 0)

    def sum_merged_keys(keys):
        merged = merge_entries(
            bank, new.replace(entries={"key": keys}), rows[None], 0.1, keep_norm=True
        )
        return merged.entries["key"].sum()

    assert np.isfinite(jax.jit(jax.grad(sum_merged_keys))(new.entries["key"])).all()


def write_frames(policy, frames, keys, confidence=lambda frame: 1.0, hits=None, kept_count=CELLS):
    """Writes `keys(frame)` [cell, channel] frame after frame, the first with a given mask."""
    limit, is_set, bank = policy.limit(CELLS, objects=1, background=False), np.ones(1, bool), None
    for frame in range(frames):
        x = np.float32(keys(frame))[None]
        new = Bank.from_frame({"key": x, "value": x}, frame, is_set, is_set & (frame == 0))
        new = new.replace(notes=policy.notes(new, np.full((1, CELLS), confidence(frame))))
        new = new.replace(valid=new.given | (np.arange(CELLS) < kept_count))
        bank = compiled_create_empty_bank(new, limit) if bank is None else bank
        used = np.int32(hits(bank)) if hits else np.zeros_like(bank.birth)
        bank, counts = write_to_bank(policy, True, bank, new, used, frame, limit)
        assert counts.size == bank.size <= limit
    return jax.device_get(bank)


def count_entries_by_frame(bank):
    return dict(zip(*np.unique(bank.birth[bank.valid], return_counts=True), strict=True))


LONG_TERM = RecentAndAdaptive(recent=2, long_term=2, keep_every=3, merge_threshold=0.9)


def make_rotating_keys(frame):
    """Keys that differ from those of any of the 15 frames before."""
    return np.tile(np.eye(16)[frame % 16], (CELLS, 1))


def test_the_long_term_bank_keeps_used_entries_under_the_window():
    bank = write_frames(LONG_TERM, 15, make_rotating_keys, hits=lambda bank: 5 * (bank.birth == 3))
    assert count_entries_by_frame(bank) == dict.fromkeys((0, 3, 12, 13, 14), CELLS)


def test_low_confidence_frames_do_not_enter_long_term_memory():
    bank = write_frames(
        LONG_TERM, 300, make_rotating_keys, confidence=lambda frame: float(frame < 7)
    )
    assert count_entries_by_frame(bank) == dict.fromkeys((0, 3, 6, 298, 299), CELLS)


def test_thinned_frames_lengthen_the_long_term_bank_but_do_not_enlarge_it():
    bank = write_frames(
        LONG_TERM, 48, lambda frame: np.tile(np.eye(48)[frame], (CELLS, 1)), kept_count=1
    )
    long_term_frames = range(45, 0, -3)[: 2 * CELLS]
    assert count_entries_by_frame(bank) == {0: CELLS} | dict.fromkeys(
        (*long_term_frames, 46, 47), 1
    )


def test_a_static_image_merges_into_one_frame_and_recent_frames_stay_complete():
    def make_mostly_static_keys(frame):
        keys = make_rotating_keys(frame) * (np.arange(CELLS)[:, None] < 2)
        return keys + (np.arange(CELLS)[:, None] >= 2) * (1 + 0.3 * np.eye(16)[0] * (frame > 3))

    bank = write_frames(LONG_TERM, 13, make_mostly_static_keys)
    assert count_entries_by_frame(bank) == {0: CELLS, 3: CELLS, 6: 2, 9: 2, 11: CELLS, 12: CELLS}
    first, merged = (bank.entries["key"][bank.valid & (bank.birth == n)][-1] for n in (0, 3))
    assert first[0] == first[1] and merged[0] > 1.05 * merged[1]
