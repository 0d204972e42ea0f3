"""store.pull and store.push: many tables and features in one call."""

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
    ones,
    refused,
    within,
)


def test_one_pull_serves_ids_and_bags_of_several_tables(shared_store):
    users = shared_store.create_table("users", 3)
    tags = shared_store.create_table("tags", 5, combiner="sum")
    got = shared_store.pull({"users": [[1], [2]], "tags": embank.Bags([7, 8], [0, 0, 2])})
    assert (list(got), got.version) == (["users", "tags"], shared_store.version)
    assert_same_bits(got["users"], users.pull([[1], [2]]))
    assert_close(got["tags"], [np.zeros(5), tags.pull([7, 8]).sum(axis=0)])


def test_one_push_is_one_version_and_one_step_of_each_table_it_names(shared_store):
    tables = [exact_table(shared_store, name) for name in ["a", "b", "no ids", "absent"]]
    before = shared_store.version
    version = shared_store.push(
        {
            "a": ([1], ones(1, 2)),
            "b": (embank.Bags([1, 2], [0, 2]), ones(1, 2)),
            "no ids": ([], ones(0, 2)),
        }
    )
    assert version == shared_store.version == before + 1
    assert [table.steps for table in tables] == [1, 1, 1, 0]
    assert [table.pull([1])[0, 0] for table in tables] == [-1, -0.5, 0, 0]


def test_calls_that_name_no_table(shared_store):
    version = shared_store.version
    got = shared_store.pull({})
    assert (len(got), got.version) == (0, version)
    assert shared_store.push({}) == shared_store.version


def test_several_features_of_one_table_give_a_tuple(shared_store):
    table = shared_store.create_table("t", 4)
    history = np.array([[1, 2, 3], [4, 5, 6]])
    got = shared_store.pull({"t": (history, embank.Bags([1, 2], [0, 2]), np.array([2]))})["t"]
    assert isinstance(got, tuple)
    sequence, pooled, single = got
    assert_same_bits(sequence, table.pull(history))
    assert_close(pooled, table.pull([[1, 2]]).mean(axis=1))
    assert_same_bits(single, table.pull([2]))
    (alone,) = shared_store.pull({"t": (history,)})["t"]
    assert_same_bits(alone, sequence)


def test_features_that_share_a_table_make_one_update(shared_store):
    table = shared_store.create_table("t", 1, optimizer=embank.Adagrad(lr=1), initializer="zeros")
    shared_store.push(
        {
            "t": [
                ([1, 2], floats([[1], [10]])),
                (embank.Bags([1, 3], [0, 2]), floats([[4]])),
                ([[1]], floats([[[4]]])),
            ]
        }
    )
    got = table.retrieve([1, 2, 3])
    assert got.slots["accumulator"].tolist() == [[(1 + 2 + 4) ** 2], [100], [4]]
    assert_close(got.rows, [[-1], [-1], [-1]])
    assert table.steps == 1


@pytest.mark.parametrize(
    ("lr", "expected"),
    [
        (None, [1, 1, 1]),
        (0.5, [0.5, 0.5, 0.5]),
        ({"a": 2, "b": 3, None: 4}, [2, 3, 4]),
        ({"b": 3}, [1, 3, 1]),
        ({None: 4}, [1, 1, 4]),
    ],
    ids=str,
)
def test_forms_of_lr(store, lr, expected):
    a, b = exact_table(store, "a", 1), exact_table(store, "b", 1)
    store.init_dense({"w": floats([0])}, optimizer=embank.SGD(lr=1))
    update = {"a": ([1], ones(1, 1)), "b": ([1], ones(1, 1))}
    store.push(update, dense={"w": ones(1)}, lr=lr)
    store.push(update, dense={"w": ones(1)})
    got = [a.pull([1]).item(), b.pull([1]).item(), store.pull_dense()["w"].item()]
    assert got == [-rate - 1 for rate in expected]


def test_an_lr_for_an_unknown_table_is_refused(shared_store):
    exact_table(shared_store, "users")
    with refused(shared_store, (embank.InvalidArgumentError, embank.NotFoundError), "usres"):
        shared_store.push({"users": ([1], ones(1, 2))}, lr={"usres": 0.5})


def test_many_tables(shared_store):
    dims = {f"feature{i}": 1 + i % 9 for i in range(100)}
    for name, dim in dims.items():
        exact_table(shared_store, name, dim)
    shared_store.push({name: ([1], i * ones(1, dims[name])) for i, name in enumerate(dims)})
    got = shared_store.pull({name: [1] for name in reversed(dims)})
    for i, (name, dim) in enumerate(dims.items()):
        assert got[name].tolist() == [[-i] * dim]


def test_an_older_min_version_gives_the_live_rows(shared_store):
    table = exact_table(shared_store)
    older = table.push([1], ones(1, 2))
    newest = table.push([1], ones(1, 2))
    for version in 0, older, newest:
        got = shared_store.pull({"t": [1]}, min_version=version)
        assert (got.version, got["t"].tolist()) == (newest, [[-2, -2]])


def test_a_future_min_version_waits_for_it(shared_store):
    table = exact_table(shared_store)
    awaited = shared_store.version + 2
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(shared_store.pull, {"t": [1]}, min_version=awaited)
        for _ in range(2):
            let_it_arrive()
            assert not waiting.done()
            table.push([1], ones(1, 2))
        got = waiting.result()
    assert (got.version, got["t"].tolist()) == (awaited, [[-2, -2]])


def test_a_min_version_that_never_comes_times_out(new_store):
    store = new_store(timeout=1)
    table = exact_table(store)
    with within(1 + SLACK), pytest.raises(embank.TimeoutError, match="987"):
        store.pull({"t": [1]}, min_version=987)
    assert table.push([1], ones(1, 2)) == 2
