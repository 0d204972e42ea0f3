"""Dense parameters."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import (
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    exact_table,
    floats,
    let_it_arrive,
    noise,
    ones,
    refused,
    state,
)

EXACT = embank.SGD(lr=1.0)


def test_the_first_init_wins(store):
    first = {"v0": noise(0, 3, 2), "v1": noise(1, 10, 32)}
    assert store.init_dense(first, version=1) is True
    before = state(store)
    assert store.init_dense({"v0": ones(3, 2), "v1": ones(10, 32)}, version=2) is False
    assert store.init_dense({"other": ones(1)}, optimizer=embank.Adam()) is False
    assert state(store) == before
    got = store.pull_dense()
    assert (got.version, sorted(got)) == (1, ["v0", "v1"])
    for name, values in first.items():
        assert_same_bits(got[name], values)


def test_one_of_many_racing_inits_wins(store):
    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(lambda i: store.init_dense({"w": floats([i])}), range(6)))
    assert sum(won) == store.version == 1
    assert store.pull_dense()["w"].tolist() == [won.index(True)]


@pytest.mark.parametrize(("asked", "taken"), [(None, 3), (1, 3), (100, 100), (2**40, 2**40)])
def test_init_takes_the_larger_of_its_version_and_the_next(store, asked, taken):
    table = exact_table(store)
    table.push([1], ones(1, 2))
    store.init_dense({"w": ones(1)}, version=asked)
    assert store.version == store.pull_dense().version == taken
    assert table.push([1], ones(1, 2)) == taken + 1
    assert store.pull({"t": [1]}, min_version=taken)["t"].tolist() == [[-2, -2]]


def test_there_is_nothing_before_init(store):
    exact_table(store)
    for call in [
        store.pull_dense,
        lambda: store.pull_dense(since=0),
        lambda: store.assign_dense({"w": ones(1)}),
        lambda: store.push({"t": ([1], ones(1, 2))}, dense={"w": ones(1)}),
    ]:
        with refused(store, embank.NotFoundError, "dense"):
            call()


def test_since_gives_none_until_something_dense_changes(store):
    store.init_dense({"a": ones(2), "b": ones(2)}, optimizer=EXACT)
    assert sorted(store.pull_dense(since=0)) == ["a", "b"]
    assert store.pull_dense(since=1) is None
    exact_table(store).push([1], ones(1, 2))
    assert store.pull_dense(since=1) is None

    version = store.push({}, dense={"a": ones(2)})
    got = store.pull_dense(since=version - 1)
    assert (got.version, got["a"].tolist(), got["b"].tolist()) == (version, [0, 0], [1, 1])
    assert store.pull_dense(since=version) is None
    store.assign_dense({"b": 5 * ones(2)})
    assert store.pull_dense(since=version)["b"].tolist() == [5, 5]


def test_min_version_waits(store):
    store.init_dense({"w": ones(1)}, optimizer=EXACT)
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(store.pull_dense, min_version=2)
        let_it_arrive()
        store.push({}, dense={"w": ones(1)})
        assert (waiting.result().version, waiting.result()["w"].tolist()) == (2, [0])


def test_parameters_have_any_rank(store):
    shapes = [(), (1,), (0,), (3, 0), (2, 3), (2, 1, 3, 2, 2), (20_001,), (2, 20_001)]
    values = {f"dense/{shape}:0": noise(0, *shape) for shape in shapes}
    store.init_dense(values, optimizer=EXACT)
    store.push({}, dense={name: -value for name, value in values.items()})
    got = store.pull_dense()
    assert got.keys() == values.keys()
    for name, value in values.items():
        assert_same_bits(got[name], floats(2 * value))


def test_parameters_in_any_layout(store):
    matrix = floats([[1, 2, 3], [4, 5, 6]])
    store.init_dense({"scalar": 3.0, "list": [1.0, 2.0], "transposed": matrix.T}, optimizer=EXACT)
    store.push({}, dense={"scalar": 1.0, "transposed": np.float64(-matrix).T})
    got = {name: value.tolist() for name, value in store.pull_dense().items()}
    assert got == {"scalar": 2, "list": [1, 2], "transposed": (2 * matrix.T).tolist()}


def test_assign_sets_or_adds(store):
    store.init_dense({"a": ones(2), "b": ones(2)}, optimizer=EXACT)
    store.assign_dense({"a": 5 * ones(2), "new": 7 * ones(1, 1)})
    assert store.version == 2
    store.push({}, dense={"new": ones(1, 1)})
    got = {name: value.tolist() for name, value in store.pull_dense().items()}
    assert got == {"a": [5, 5], "b": [1, 1], "new": [[6]]}


def test_a_table_may_have_the_name_of_a_parameter(store):
    table = exact_table(store, "w")
    store.init_dense({"w": ones(2)}, optimizer=EXACT)
    store.push({"w": ([0], ones(1, 2))}, dense={"w": 3 * ones(2)})
    assert (table.pull([0]).tolist(), store.pull_dense()["w"].tolist()) == ([[-1, -1]], [-2, -2])


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_matrix_trains_like_the_rows_of_a_table(store, name):
    ids, start = np.arange(6), noise(0, 6, 5)
    table = store.create_table("t", 5, optimizer=OPTIMIZERS[name])
    table.assign(ids, start)
    store.init_dense({"w": start, "idle": ones(3)}, optimizer=OPTIMIZERS[name])
    for step in range(3):
        grads = noise(step + 1, 6, 5)
        store.push({"t": (ids, grads)}, dense={"w": grads})
        indexed = ([3, 1, 3], grads[:3])
        store.push({"t": indexed}, dense={"w": indexed})
    got = store.pull_dense()
    assert_close(got["w"], table.pull(ids))
    assert got["idle"].tolist() == [1, 1, 1]


def test_adam_counts_the_pushes_that_hold_dense_gradients(store):
    table = exact_table(store)
    optimizer = embank.Adam(lr=1.0, betas=(0.5, 0.75))
    store.init_dense({"early": floats([0]), "late": floats([0])}, optimizer=optimizer)
    store.push({}, dense={"early": ones(1)})
    table.push([1], ones(1, 2))
    store.push({}, dense={"early": ones(1), "late": ones(1)})
    assert_close(store.pull_dense()["late"], [-np.sqrt(1 - 0.75**2) / (1 - 0.5**2)])


def test_bad_gradients_are_refused_whole(store):
    exact_table(store)
    store.init_dense({"bias": ones(2), "kernel": ones(3, 2), "scale": 1.0})
    bad = embank.InvalidArgumentError
    for name, gradient, error in [
        ("kernal", ones(3, 2), embank.NotFoundError),
        ("kernel", ones(2, 3), bad),
        ("kernel", ones(6), bad),
        ("kernel", ones(1, 2), bad),
        ("kernel", np.nan * ones(3, 2), bad),
        ("kernel", ([3], ones(1, 2)), bad),
        ("kernel", ([-1], ones(1, 2)), bad),
        ("kernel", ([0], ones(1, 3)), bad),
        ("kernel", ([0, 1], ones(1, 2)), bad),
        ("kernel", ([0], np.inf * ones(1, 2)), bad),
        ("scale", ([1], ones(1)), bad),
    ]:
        with refused(store, error, name):
            store.push({"t": ([1], ones(1, 2))}, dense={"bias": ones(2), name: gradient})


def test_bad_values_are_refused_whole(store):
    with refused(store, match="kernel"):
        store.init_dense({"bias": ones(2), "kernel": floats([np.nan])})
    assert store.init_dense({"bias": ones(2), "kernel": ones(3, 2)})
    for values in ones(2, 3), np.inf * ones(3, 2), "text":
        with refused(store, match="kernel"):
            store.assign_dense({"bias": 2 * ones(2), "new": ones(1), "kernel": values})
