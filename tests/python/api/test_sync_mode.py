"""Sync mode: a round takes one push from each rank and is one version."""

import itertools
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import (
    SLACK,
    assert_close,
    assert_same_bits,
    exact_table,
    floats,
    let_it_arrive,
    noise,
    ones,
    refused,
    state,
    within,
)


def sync(ranks, more=""):
    return f'[training]\nmode = "sync"\ngrads_to_wait = {ranks}\n{more}'


def gradient(value, name="t"):
    return {name: ([1], value * ones(1, 2))}


@pytest.fixture
def ranks(serve, connect):
    """ranks(count) gives a client for each rank of a new node."""

    def start(count, more="", timeout=20):
        node = serve(sync(count, more))
        return [connect(node, rank=rank, timeout=timeout) for rank in range(count)]

    return start


def test_a_round_sums_row_gradients_and_averages_dense_ones(ranks):
    a, b = ranks(2)
    optimizer, rows = embank.SGD(lr=0.1), noise(0, 4, 2)
    grads_a, grads_b = noise(1, 3, 2), noise(2, 3, 2)
    table = a.create_table("t", 2, optimizer=optimizer)
    table.assign(np.arange(4), rows)
    a.init_dense({"test_1": [10, 20, 30], "test_2": [20, 40, 60]}, optimizer=optimizer)
    base, before = a.version, state(a)

    dense_a = {"test_1": floats([1, 2, 3]), "test_2": floats([2, 4, 6])}
    first = a.push({"t": ([3, 1, 3], grads_a)}, dense=dense_a, base_version=base, wait=False)
    let_it_arrive()
    assert not first.done()
    assert state(a) == before

    dense_b = {"test_1": floats([0, 0, 7]), "test_2": floats([9, 9, 6])}
    second = b.push({"t": ([2, 2, 3], grads_b)}, dense=dense_b, base_version=base)
    assert first.result() == second == base + 1
    assert table.steps == 1
    assert_close(a.pull_dense()["test_1"], [9.95, 19.9, 29.5])
    assert_close(a.pull_dense()["test_2"], [19.45, 39.35, 59.4])
    np.subtract.at(rows, [3, 1, 3, 2, 2, 3], 0.1 * np.concatenate([grads_a, grads_b]))
    assert_close(table.pull(np.arange(4)), rows)

    with refused(a, embank.StalePushError):
        b.push({"t": ([2, 2, 3], grads_b)}, dense=dense_b, base_version=base)


def test_ranks_may_name_different_tables_and_parameters(ranks):
    a, b = ranks(2)
    left, right = exact_table(a, "left"), exact_table(a, "right")
    a.init_dense({"mean": floats([0]), "rows": np.zeros((3, 1))}, optimizer=embank.SGD(lr=1))
    dense = {"mean": floats([8]), "rows": ([0, 2], floats([[1], [2]]))}
    first = a.push(gradient(1, "left"), dense=dense, wait=False)
    assert b.push(gradient(2, "right"), dense={"rows": ([2], floats([[4]]))}) == first.result()
    assert (left.pull([1])[0, 0], right.pull([1])[0, 0]) == (-1, -2)
    assert (left.steps, right.steps) == (1, 1)
    got = a.pull_dense()
    assert (got["mean"].tolist(), got["rows"].tolist()) == ([-4], [[-1], [0], [-6]])


def test_a_rank_with_nothing_to_push_still_fills_the_round(ranks):
    a, b = ranks(2)
    table = exact_table(a)
    first = a.push(gradient(1), wait=False)
    assert b.push({}) == first.result() == 2
    assert table.pull([1])[0, 0] == -1


def test_a_round_is_one_step_of_the_optimizer(ranks):
    a, b = ranks(2)
    table = a.create_table("t", 2, optimizer=embank.Adagrad(lr=1), initializer="zeros")
    first = a.push(gradient(1), wait=False)
    assert b.push(gradient(2)) == first.result()
    assert table.retrieve([1]).slots["accumulator"].tolist() == [[9, 9]]
    assert_close(table.pull([1]), [[-1, -1]])


def test_gradients_are_added_in_rank_order_whatever_the_order_of_arrival(ranks):
    stores = ranks(3)
    table = exact_table(stores[0], dim=64)
    stores[0].init_dense({"w": np.zeros(64)}, optimizer=embank.SGD(lr=1))
    # Two gradients a rank, so that "each rank's sum first" shows too.
    grads = noise(0, 3, 2, 64) * floats([1e4, 1, 1e2])[:, None, None]
    sums = grads[:, 0] + grads[:, 1]
    dense_results = set()
    for id_, order in enumerate(itertools.permutations(range(3))):
        stores[0].assign_dense({"w": np.zeros(64)})
        futures, options = [], {"base_version": stores[0].version, "wait": False}
        for rank in order:
            entry = {"t": ([id_, id_], grads[rank])}
            futures.append(stores[rank].push(entry, dense={"w": sums[rank]}, **options))
            let_it_arrive()
        assert len({future.result() for future in futures}) == 1
        assert_same_bits(table.pull([id_])[0], -(sums[0] + sums[1] + sums[2]))
        dense_results.add(stores[0].pull_dense()["w"].tobytes())
    assert len(dense_results) == 1


def test_the_next_push_of_a_rank_joins_the_next_round(ranks):
    a, b = ranks(2)
    exact_table(a)
    ahead = [a.push(gradient(value), wait=False) for value in (1, 10, 100)]
    for version, total in (2, 1001), (3, 2011), (4, 3111):
        assert b.push(gradient(1000)) == version
        assert b.table("t").pull([1])[0, 0] == -total
    assert [future.result() for future in ahead] == [2, 3, 4]


def test_ranks_in_lockstep_see_the_same_rows(ranks):
    stores = ranks(4)
    exact_table(stores[0])

    def work(store):
        table, seen = store.table("t"), []
        for _ in range(50):
            seen.append((table.pull([1])[0, 0], table.push([1], ones(1, 2))))
        return seen

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, stores)) == [[(-4 * i, i + 2) for i in range(50)]] * 4


@pytest.mark.parametrize("rank", [None, 2])
def test_a_missing_or_impossible_rank_is_refused(serve, connect, rank):
    store = connect(serve(sync(2)), rank=rank, timeout=10)
    exact_table(store).assign([1], ones(1, 2))
    with refused(store, match="rank"):
        store.push(gradient(1))


def test_one_gradient_a_round_needs_no_rank(new_store):
    store = new_store(sync(1))
    table = exact_table(store)
    table.pull([1])
    assert table.push([1], ones(1, 2)) == 2
    with refused(store, embank.StalePushError):
        table.push([1], ones(1, 2))


def test_max_staleness_is_the_tolerance(new_store):
    store = new_store(sync(1, "max_staleness = 1"))
    exact_table(store)
    assert [store.push(gradient(1), base_version=1) for _ in range(2)] == [2, 3]
    with refused(store, embank.StalePushError):
        store.push(gradient(1), base_version=1)


@pytest.mark.parametrize("lr", [0.5, None])
def test_an_lr_that_differs_between_ranks_is_refused(ranks, lr):
    a, b = ranks(2, timeout=1)
    table = exact_table(a)
    futures = [a.push(gradient(1), lr=0.25, wait=False), b.push(gradient(1), lr=lr, wait=False)]
    errors = [future.exception() for future in futures]
    assert all(isinstance(error, embank.Error) for error in errors)
    assert any(isinstance(e, embank.InvalidArgumentError) and "lr" in str(e) for e in errors)
    assert (a.version, len(table)) == (1, 0)


def test_a_refused_push_is_neither_kept_nor_counted(ranks):
    a, b = ranks(2)
    table = exact_table(a)
    first = a.push(gradient(0), wait=False)
    assert b.push(gradient(0)) == first.result() == 2

    waiting = a.push(gradient(1), wait=False)
    with refused(b, embank.StalePushError):
        b.push(gradient(10), base_version=1)
    with refused(b):
        b.push(gradient(np.nan))
    assert not waiting.done()
    assert b.push(gradient(100)) == waiting.result() == 3
    assert table.pull([1])[0, 0] == -101


def test_a_round_that_never_fills_times_out_and_the_push_is_withdrawn(ranks):
    stores = ranks(3, timeout=1.5)
    table = exact_table(stores[0], "users")
    with within(1.5 + SLACK):
        futures = [store.push(gradient(1, "users"), wait=False) for store in stores[:2]]
        errors = [future.exception() for future in futures]
    assert [(type(error), error.applied) for error in errors] == [(embank.TimeoutError, False)] * 2
    assert all(re.search(r"\b2\b.*\b3\b", str(error)) for error in errors)
    assert (stores[0].version, len(table)) == (1, 0)

    futures = [store.push(gradient(10, "users"), wait=False) for store in reversed(stores)]
    assert [future.result() for future in futures] == [2, 2, 2]
    assert table.pull([1])[0, 0] == -30


def test_other_changes_go_ahead_of_the_open_round_and_make_nothing_stale(ranks):
    a, b = ranks(2)
    table = exact_table(b)
    waiting = a.push(gradient(1), base_version=1, wait=False)
    let_it_arrive()
    assert table.assign([1], 100 * ones(1, 2)) == 2
    assert table.remove([5]) == 3
    exact_table(b, "other")
    assert b.push(gradient(2), base_version=1) == waiting.result() == 5
    assert table.pull([1])[0, 0] == 97


def test_a_table_dropped_under_an_open_round_fails_its_push_whole(ranks):
    a, b = ranks(2, timeout=2)
    kept = exact_table(a, "kept")
    exact_table(a, "dropped")
    waiting = a.push(gradient(1, "kept") | gradient(1, "dropped"), wait=False)
    let_it_arrive()
    b.drop_table("dropped")
    successor = exact_table(b, "dropped", dim=5)
    other = b.push(gradient(10, "kept"), wait=False)
    assert isinstance(waiting.exception(), embank.NotFoundError)
    assert a.push(gradient(100, "kept")) == other.result()
    assert (kept.pull([1])[0, 0], len(successor)) == (-110, 0)


def wait_for_waiting_pushes(store, count):
    deadline = time.monotonic() + SLACK
    while store.status()["waiting_pushes"] != count:
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_closing_a_client_withdraws_its_waiting_push(ranks):
    a, b = ranks(2)
    exact_table(a)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(a.push, gradient(1))
        wait_for_waiting_pushes(b, 1)
        a.close()
        assert isinstance(waiting.exception(), embank.InvalidArgumentError)
    assert b.status()["waiting_pushes"] == 0


def test_a_killed_trainers_push_leaves_the_round(serve, connect):
    node = serve(sync(2))
    a, b = connect(node, rank=0), connect(node, rank=1)
    table = exact_table(a)
    script = "import embank, sys; embank.connect(sys.argv[1], rank=0).table('t').push(1, [99, 99])"
    with subprocess.Popen([sys.executable, "-c", script, node.address]) as trainer:
        try:
            wait_for_waiting_pushes(a, 1)
        finally:
            trainer.kill()
    wait_for_waiting_pushes(a, 0)
    future = b.push(gradient(1), wait=False)
    assert a.push(gradient(2)) == future.result()
    assert table.pull(1).tolist() == [-3, -3]
