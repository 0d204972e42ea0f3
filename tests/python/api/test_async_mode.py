"""Async mode: each push is a version, with limits on staleness if asked for."""

import numpy as np
import pytest

import embank
from checks import assert_close, exact_table, floats, noise, ones, refused

ONE = ([1], ones(1, 2))


def limited_to(steps):
    return f"[training]\nmax_staleness = {steps}\n"


def test_each_push_is_applied_at_once(store):
    optimizer, rows, grads = embank.SGD(lr=0.1), noise(0, 4, 2), noise(1, 3, 2)
    table = store.create_table("t", 2, optimizer=optimizer)
    table.assign(np.arange(4), rows)
    store.init_dense({"test_1": [10, 20, 30], "test_2": [20, 40, 60]}, optimizer=optimizer)
    base = store.version

    dense = {"test_1": floats([1, 2, 3]), "test_2": floats([2, 4, 6])}
    assert store.push({"t": ([3, 1, 3], grads)}, dense=dense, base_version=base) == base + 1
    rows[[1, 3]] -= 0.1 * np.stack([grads[1], grads[0] + grads[2]])
    assert_close(table.pull(np.arange(4)), rows)
    assert_close(store.pull_dense()["test_1"], [9.9, 19.8, 29.7])

    assert store.push({}, dense={"test_1": floats([0, 0, 7])}, base_version=base) == base + 2
    assert_close(store.pull_dense()["test_1"], [9.9, 19.8, 29.0])
    assert_close(store.pull_dense()["test_2"], [19.8, 39.6, 59.4])
    assert_close(table.pull(np.arange(4)), rows)


def test_by_default_any_staleness_is_accepted_at_the_full_lr(store):
    table = exact_table(store)
    table.pull([1])
    for _ in range(50):
        table.push(*ONE)
    assert table.pull([1]).tolist() == [[-50, -50]]


@pytest.mark.parametrize("limit", [0, 3])
def test_a_push_past_max_staleness_is_refused(new_store, limit):
    store = new_store(limited_to(limit))
    exact_table(store, "users")
    base = store.version
    for _ in range(limit + 1):
        store.push({"users": ONE}, base_version=base)
    with refused(store, embank.StalePushError, "users"):
        store.push({"users": ONE}, base_version=base)
    assert store.push({"users": ONE}, base_version=base + 1) == base + limit + 2


def test_staleness_counts_only_the_steps_of_the_tables_in_the_push(new_store):
    store = new_store(limited_to(0))
    quiet, busy = exact_table(store, "quiet"), exact_table(store, "busy")
    store.init_dense({"w": ones(1)})
    base = store.version
    busy.push(*ONE)
    quiet.assign(*ONE)
    quiet.remove([1])
    store.assign_dense({"w": ones(1)})
    with refused(store, embank.StalePushError, "busy"):
        store.push({"quiet": ONE, "busy": ONE}, base_version=base)
    assert store.push({"quiet": ONE}, dense={"w": ones(1)}, base_version=base) == base + 5
    with refused(store, embank.StalePushError, "dense"):
        store.push({}, dense={"w": ones(1)}, base_version=base)


def test_setting_the_step_count_makes_nothing_stale(new_store):
    store = new_store(limited_to(0))
    table = exact_table(store)
    base = store.version
    table.assign(*ONE, steps=1000)
    assert store.push({"t": ONE}, base_version=base) == base + 2


def test_the_base_defaults_to_the_latest_pull_of_each_table(new_store):
    store = new_store(limited_to(0))
    a, b = exact_table(store, "a"), exact_table(store, "b")
    a.pull([1])
    a.push(*ONE)
    b.push(*ONE)
    b.push(*ONE)  # Never pulled, so always fresh.
    b.pull([1])
    for push in lambda: a.push(*ONE), lambda: store.push({"a": ONE, "b": ONE}):
        with pytest.raises(embank.StalePushError):
            push()
    b.push(*ONE)
    store.pull({"a": [1]})
    a.push(*ONE)
    b.pull([1])
    a.pull([1])
    store.push({"a": ONE, "b": ONE})
    assert (a.steps, b.steps) == (3, 4)


def test_a_dropped_table_in_a_background_push_leaves_the_other_tables_base(serve, connect):
    node = serve(limited_to(0))
    store, other = connect(node), connect(node)
    a, _ = exact_table(store, "a"), exact_table(store, "b")
    a.pull([1])
    other.drop_table("b")
    error = store.push({"a": ONE, "b": ONE}, wait=False).exception(30)
    assert isinstance(error, embank.NotFoundError)
    other.push({"a": ONE})
    with refused(other, embank.StalePushError):
        a.push(*ONE)


def test_the_pushes_of_another_client_make_a_pull_stale(serve, connect):
    node = serve(limited_to(1))
    slow, fast = exact_table(connect(node)), exact_table(connect(node))
    slow.pull([1])
    fast.push(*ONE)
    fast.push(*ONE)
    fast.pull([1])
    with pytest.raises(embank.StalePushError):
        slow.push(*ONE)
    slow.pull([1])
    assert slow.push(*ONE) == 4


@pytest.mark.parametrize(
    ("base_step", "lr", "expected"),
    [(0, None, 1 / 5), (2, None, 1 / 3), (4, None, 1), (5, None, 1), (2, 6, 2)],
)
def test_modulation_divides_the_lr_by_the_staleness(new_store, base_step, lr, expected):
    store = new_store("[training]\nstaleness_modulation = true\n")
    table, other = exact_table(store), exact_table(store, "other")
    versions = [store.version]
    for _ in range(5):
        other.push(*ONE)
        versions.append(table.push(*ONE))
    store.push({"t": ([2], ones(1, 2))}, base_version=versions[base_step], lr=lr)
    assert_close(table.pull([1, 2])[:, 0], [-5, -expected])


def test_modulation_takes_the_stalest_table_for_the_whole_push(new_store):
    store = new_store("[training]\nstaleness_modulation = true\n")
    busy, quiet = exact_table(store, "busy"), exact_table(store, "quiet")
    store.init_dense({"w": floats([0])}, optimizer=embank.SGD(lr=1))
    base = store.version
    for _ in range(4):
        busy.push([9], ones(1, 2))
    store.push({"busy": ONE, "quiet": ONE}, dense={"w": ones(1)}, base_version=base)
    got = [busy.pull([1])[0, 0], quiet.pull([1])[0, 0], store.pull_dense()["w"][0]]
    assert got == [-0.25] * 3
