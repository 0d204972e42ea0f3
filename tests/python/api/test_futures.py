"""Pushes with wait=False."""

import concurrent.futures
import signal
import threading

import numpy as np
import pytest

import embank
from checks import exact_table, floats, ones

STRICT = "[training]\nmax_staleness = 0\n"
UPDATE = {"t": ([1], ones(1, 2))}


def failed_push(store):
    """A push that has failed on the node, and whose error nobody has read."""
    base = store.version
    store.push(UPDATE)
    future = store.push(UPDATE, base_version=base, wait=False)
    assert concurrent.futures.wait([future], 30).done == {future}
    return future


def test_the_future_gives_the_version(shared_store):
    table = exact_table(shared_store)
    future = shared_store.push(UPDATE, wait=False)
    assert isinstance(future, concurrent.futures.Future)
    called = threading.Event()
    future.add_done_callback(lambda _: called.set())
    assert future.result(30) == shared_store.version
    assert called.wait(30)
    assert table.pull([1]).tolist() == [[-1, -1]]


def test_a_callback_may_use_the_store(new_store):
    store = new_store(timeout=10)
    table = exact_table(store, dim=64)
    seen = concurrent.futures.Future()
    future = store.push({"t": (np.arange(50_000), ones(50_000, 64))}, wait=False)
    future.add_done_callback(lambda _: seen.set_result(table.pull([1])[0, 0]))
    assert seen.result(20) == -1


def test_the_arrays_may_be_reused_at_once(store):
    table = exact_table(store, dim=16, combiner="sum")
    store.init_dense({"w": np.zeros(4)}, optimizer=embank.SGD(lr=1))
    ids, grads, weights, dense = np.arange(2000), ones(2000, 16), ones(2000), ones(4)
    for _ in range(30):
        ids[:] = np.arange(2000)
        grads[:] = weights[:] = dense[:] = 1
        bags = embank.Bags(ids, [0, 2000], weights)
        store.push({"t": [(ids, grads), (bags, grads[:1])]}, dense={"w": dense}, wait=False)
        ids[:] = -1
        grads[:] = weights[:] = dense[:] = np.nan
    store.flush()
    assert len(table) == 2000
    assert (table.pull(np.arange(2000)) == -60).all()
    assert (store.pull_dense()["w"] == -30).all()


def test_pushes_keep_their_order_whatever_their_size(shared_store):
    exact_table(shared_store)
    first = shared_store.version + 1
    futures = [
        shared_store.push({"t": (np.arange(count), ones(count, 2))}, wait=False)
        for count in [100_000, *[1] * 99] * 3
    ]
    assert shared_store.push(UPDATE) == first + 300
    shared_store.flush()
    assert [future.result(0) for future in futures] == list(range(first, first + 300))


def test_other_changes_stay_behind_earlier_pushes(shared_store):
    table = exact_table(shared_store)
    for _ in range(5):
        shared_store.push({"t": (np.arange(50_000), ones(50_000, 2))}, wait=False)
    table.assign([1], floats([[7, 7]]))
    shared_store.flush()
    assert table.pull([1, 2]).tolist() == [[7, 7], [-5, -5]]


def test_close_waits_for_pushes_in_flight(serve, connect):
    node = serve()
    store = connect(node)
    exact_table(store)
    futures = [store.push(UPDATE, wait=False) for _ in range(100)]
    store.close()
    assert [future.result(0) for future in futures] == list(range(2, 102))
    assert connect(node).version == 101


@pytest.mark.parametrize("read", ["result", "exception"])
def test_an_error_that_was_read_is_not_raised_again(new_store, read):
    store = new_store(STRICT)
    exact_table(store)
    future = failed_push(store)
    if read == "result":
        with pytest.raises(embank.StalePushError):
            future.result()
    else:
        assert isinstance(future.exception(), embank.StalePushError)
    store.flush()
    assert store.push(UPDATE) == 3


@pytest.mark.parametrize(
    "call",
    [
        lambda store: store.flush(),
        lambda store: store.push(UPDATE),
        lambda store: store.push(UPDATE, wait=False),
        lambda store: store.table("t").push(*UPDATE["t"]),
    ],
    ids=["flush", "push", "push without waiting", "table.push"],
)
def test_an_error_that_nobody_read_is_raised_once_by_the_next_call(new_store, call):
    store = new_store(STRICT)
    exact_table(store)
    failed_push(store)
    with pytest.raises(embank.StalePushError):
        call(store)
    store.flush()
    assert store.push(UPDATE) == 3


def test_close_raises_an_unread_error_and_still_closes(new_store):
    store = new_store(STRICT)
    exact_table(store)
    failed_push(store)
    with pytest.raises(embank.StalePushError):
        store.close()
    with pytest.raises(embank.InvalidArgumentError, match="closed"):
        store.tables()


def test_a_failed_push_does_not_cancel_later_ones(serve, connect):
    node = serve(STRICT)
    store = connect(node)
    table = exact_table(store)
    store.push(UPDATE)
    with node.frozen():
        stale = store.push(UPDATE, base_version=1, wait=False)
        fresh = store.push(UPDATE, wait=False)
        assert not stale.done()
    assert isinstance(stale.exception(30), embank.StalePushError)
    assert fresh.result(30) == 3
    assert table.pull([1]).tolist() == [[-2, -2]]


def test_a_future_that_says_it_is_cancelled_was_not_applied(serve, connect):
    node = serve()
    store = connect(node)
    table = exact_table(store)
    with node.frozen():
        cancelled = store.push(UPDATE, wait=False).cancel()
    store.flush()
    assert table.steps == (0 if cancelled else 1)


def test_many_unread_errors_are_raised_once_and_say_whose_they_are(serve, connect):
    node = serve(STRICT)
    store = connect(node)
    table = exact_table(store)
    store.push(UPDATE)
    node.process.send_signal(signal.SIGSTOP)
    futures = [store.push(UPDATE, base_version=1, wait=False) for _ in range(3)]
    node.process.send_signal(signal.SIGCONT)
    concurrent.futures.wait(futures, 30)
    with pytest.raises(embank.StalePushError, match=r"3 earlier pushes.*not sent"):
        store.push(UPDATE)
    store.push(UPDATE)
    assert table.steps == 2


def test_background_pushes_find_a_table_that_was_created_again(serve, connect):
    node = serve()
    store, other = connect(node), connect(node)
    table = exact_table(store)
    other.drop_table("t")
    exact_table(other)
    assert isinstance(store.push(UPDATE, wait=False).exception(), embank.NotFoundError)
    store.push(UPDATE, wait=False).result()
    assert table.steps == 1
