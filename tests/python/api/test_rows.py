"""pull, push, assign, retrieve, remove and contains on one table."""

import numpy as np
import pytest

import embank
from checks import (
    DTYPES,
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    contents,
    exact_table,
    floats,
    noise,
    ones,
    refused,
    state,
)


def test_pull_gives_rows_in_the_order_asked_and_repeats_them(shared_store):
    table = shared_store.create_table("t", 3, shards=4)
    rows = noise(0, 50, 3)
    table.assign(np.arange(50), rows)
    ids = np.random.default_rng(1).integers(0, 50, 300)
    assert_same_bits(table.pull(ids), rows[ids])


def test_pulled_rows_belong_to_the_caller(shared_store):
    table = exact_table(shared_store)
    table.assign([1], ones(1, 2))
    first = table.pull([1])
    first += 10
    second = table.pull([1])
    table.push([1], ones(1, 2))
    assert table.pull([1]).tolist() == [[0, 0]]
    shared_store.close()
    assert (first.tolist(), second.tolist()) == ([[11, 11]], [[1, 1]])


def test_pull_fills_out(shared_store):
    table = shared_store.create_table("t", 5)
    ids = np.arange(6).reshape(2, 3)
    buffer = np.full((4, 3, 5), 9, np.float32)
    out = buffer[1:3]
    assert table.pull(ids, out=out) is out
    assert_same_bits(out, table.pull(ids))
    assert (buffer[[0, 3]] == 9).all()


def test_pull_fills_an_out_that_is_not_contiguous(shared_store):
    table = shared_store.create_table("t", 5)
    features = np.full((3, 12), 9, np.float32)
    table.pull([1, 2, 3], out=features[:, 2:7])
    assert_same_bits(features[:, 2:7], table.pull([1, 2, 3]))
    assert (np.delete(features, np.s_[2:7], axis=1) == 9).all()


@pytest.mark.parametrize(
    "out",
    [ones(2, 5), ones(3, 4), ones(5, 3), np.ones((3, 5)), np.broadcast_to(ones(3, 5), (3, 5))],
    ids=["short", "narrow", "transposed", "float64", "read-only"],
)
def test_unfit_out_is_refused_and_left_alone(shared_store, out):
    table = shared_store.create_table("users", 5)
    with refused(shared_store, match="out") as caught:
        table.pull([1, 2, 3], out=out)
    assert "users" in str(caught.value)
    assert (out == 1).all()


def test_duplicates_are_summed_and_then_applied_once(shared_store):
    table = shared_store.create_table("t", 1, optimizer=embank.Adagrad(lr=1), initializer="zeros")
    table.push([3, 1, 3], floats([[1], [5], [2]]))
    got = table.retrieve([3, 1])
    assert got.slots["accumulator"].tolist() == [[9], [25]]
    assert_close(got.rows, [[-1], [-1]])
    assert (len(table), table.steps) == (2, 1)


def test_one_id_repeated_very_often(shared_store):
    table = exact_table(shared_store)
    table.push(np.full(100_000, 7), ones(100_000, 2))
    assert table.pull([7]).tolist() == [[-100_000, -100_000]]


def test_lr_holds_for_one_push(shared_store):
    table = exact_table(shared_store, dim=1)
    for id_, lr in enumerate([0.25, None, 3, 0, np.float32(0.5)]):
        table.push([id_], ones(1, 1), lr=lr)
    assert table.pull(np.arange(5)).ravel().tolist() == [-0.25, -1, -3, 0, -0.5]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_lr_of_zero_leaves_finite_values(shared_store, name):
    """Warm-up schedules start at zero. Ftrl divides by lr, so it may refuse."""
    table = shared_store.create_table("t", 2, optimizer=OPTIMIZERS[name])
    try:
        table.push([1], ones(1, 2), lr=0)
    except embank.InvalidArgumentError:
        assert (name, len(table)) == ("ftrl", 0)
    got = table.retrieve([1])
    assert all(np.isfinite(values).all() for values in [got.rows, *got.slots.values()])


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.float64,
        np.float16,
        np.asfortranarray,
        lambda a: a.astype(">f4"),
        lambda a: np.repeat(a, 2, axis=1)[:, ::2],
        lambda a: a[::-1].copy()[::-1],
        lambda a: np.frombuffer(b"x" + a.tobytes(), np.float32, offset=1).reshape(a.shape),
    ],
    ids=["list", "float64", "float16", "fortran", "big-endian", "strided", "reversed", "unaligned"],
)
def test_rows_and_gradients_in_any_layout(shared_store, form):
    table = exact_table(shared_store, dim=4)
    values = floats(np.arange(12).reshape(3, 4))
    table.assign([1, 2, 3], form(3 * values))
    table.push([1, 2, 3], form(values))
    assert_same_bits(table.pull([1, 2, 3]), 2 * values)


def test_a_push_leaves_its_arguments_alone(shared_store):
    table = exact_table(shared_store)
    ids, grads = np.array([5, 1, 5]), ones(3, 2)
    table.push(ids, grads)
    assert ids.tolist() == [5, 1, 5]
    assert (grads == 1).all()


def test_assign_overwrites_and_the_last_duplicate_wins(shared_store):
    table = shared_store.create_table("t", 1, optimizer=embank.Adagrad(), shards=3)
    table.push([0], ones(1, 1))
    values = floats(np.arange(1000))[:, None]
    table.assign(np.arange(1000) % 10, values, {"accumulator": 2 * values})
    got = table.retrieve(np.arange(10))
    assert_same_bits(got.rows, values[-10:])
    assert_same_bits(got.slots["accumulator"], 2 * values[-10:])
    assert (len(table), table.steps) == (10, 1)


def test_slots_that_assign_does_not_give_start_afresh(shared_store):
    table = shared_store.create_table("t", 1, optimizer=embank.Ftrl(initial_accumulator=0.5))
    table.push([1, 2], ones(2, 1))
    table.assign([1], [[7.0]])
    table.assign([2], [[8.0]], {"linear": [[3.0]]})
    got = table.retrieve([1, 2])
    assert got.slots["accumulator"].tolist() == [[0.5], [0.5]]
    assert got.slots["linear"].tolist() == [[0], [3]]


def test_assign_sets_the_step_count(shared_store):
    table = exact_table(shared_store)
    table.assign([], ones(0, 2), steps=2**40)
    table.push([1], ones(1, 2))
    assert table.steps == 2**40 + 1
    table.assign([1], ones(1, 2), steps=0)
    assert table.steps == 0


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_table_copied_shard_by_shard_trains_on_to_the_same_bits(shared_store, name, dtype):
    spec = dict(dim=6, optimizer=OPTIMIZERS[name], dtype=dtype, seed=1)
    source = shared_store.create_table("source", **spec, shards=3)
    copy = shared_store.create_table("copy", **spec, shards=2)
    for step in range(3):
        source.push(np.arange(step, 40, 2), noise(step, len(range(step, 40, 2)), 6))
    for shard in range(source.num_shards):
        for part in source.scan(shard):
            copy.assign(part.ids, part.rows, part.slots, steps=source.steps)
    assert contents(copy) == contents(source)

    for table in source, copy:
        table.push(np.arange(50), noise(9, 50, 6))
    assert contents(copy) == contents(source)


def test_retrieve_gives_stored_and_initial_values_in_the_order_asked(shared_store):
    table = shared_store.create_table("t", 2, optimizer=embank.Adam(), initializer="ones")
    table.assign([5], [[2.0, 3.0]], {"m": [[4.0, 5.0]], "v": [[6.0, 7.0]]})
    got = table.retrieve([9, 5, 5])
    assert isinstance(got, embank.Rows)
    assert got.ids.tolist() == [9, 5, 5]
    assert got.rows.tolist() == [[1, 1], [2, 3], [2, 3]]
    assert got.slots["m"].tolist() == [[0, 0], [4, 5], [4, 5]]
    assert got.slots["v"].tolist() == [[0, 0], [6, 7], [6, 7]]


def test_a_removed_id_is_like_one_never_seen(shared_store):
    table = shared_store.create_table("t", 4, optimizer=embank.Adagrad(lr=1))
    initial = table.pull([1])
    table.push([1, 2], ones(2, 4))
    trained_once = contents(table)
    table.remove([1, 1, 99])
    assert table.contains([1, 2, 99]).tolist() == [False, True, False]
    assert len(table) == 1
    assert_same_bits(table.pull([1]), initial)
    table.push([1], ones(1, 4))
    assert contents(table) == trained_once


def test_reads_change_nothing(shared_store):
    table = shared_store.create_table("t", 2, optimizer=embank.Adam())
    table.push([1], ones(1, 2))
    before = state(shared_store)
    table.pull([1, 2])
    table.retrieve([1, 3])
    table.contains([1, 4])
    shared_store.pull({"t": embank.Bags([1, 5], [0, 2])})
    shared_store.status()
    assert state(shared_store) == before


@pytest.mark.parametrize(
    "stride", [1, 2**20, 2**32, 2**46], ids=["dense", "2^20", "2^32", "high bits only"]
)
def test_growth_and_removal_lose_no_row(shared_store, stride):
    table = exact_table(shared_store, dim=1, shards=2)
    numbers = np.arange(120_000)
    ids, values = numbers * stride, floats(numbers)[:, None]
    for part in np.array_split(numbers, 7):
        table.push(ids[part], -values[part])
    table.remove(ids[::3])
    kept = numbers % 3 != 0
    assert len(table) == kept.sum()
    assert np.array_equal(table.contains(ids), kept)
    assert np.array_equal(table.pull(ids), values * kept[:, None])

    table.push(-1 - ids, values)
    assert np.array_equal(table.pull(-1 - ids), -values)
    assert np.array_equal(table.pull(ids), values * kept[:, None])
