"""Bags, forward and backward."""

import numpy as np
import pytest

import embank
from checks import assert_close, assert_same_bits, exact_table, floats, noise, ones
from support import reference_cases

CASES = reference_cases("pooling")
COMBINERS = ["sum", "mean", "sqrtn"]


def pool(store, bags):
    return store.pull({"t": bags})["t"]


def coefficients(combiner, ids, offsets, weights, vocabulary):
    """The matrix C for which the pooled rows are C @ rows."""
    matrix = np.zeros((len(offsets) - 1, vocabulary))
    for bag in range(len(matrix)):
        entries = slice(offsets[bag], offsets[bag + 1])
        w = np.float64(weights[entries])
        divisor = {"sum": 1, "mean": w.sum(), "sqrtn": np.sqrt(w @ w)}[combiner]
        if divisor:
            np.add.at(matrix[bag], ids[entries], w / divisor)
    return matrix


@pytest.mark.parametrize("combiner_of", ["table", "bags"])
@pytest.mark.parametrize("name", CASES)
def test_reference_case(shared_store, name, combiner_of):
    case = CASES[name]
    combiner = {"combiner": case["combiner"]}
    on_table, on_bags = (combiner, {}) if combiner_of == "table" else ({}, combiner)
    table = exact_table(shared_store, dim=case["dim"], **on_table)
    table.assign(case["table_ids"], case["table_rows"])
    bags = embank.Bags(case["ids"], case["offsets"], case["weights"], **on_bags)
    assert_close(pool(shared_store, bags), case["expected"])

    table.remove(case["table_ids"])
    shared_store.push({"t": (bags, case["output_grad"])})
    assert_close(-table.pull(case["table_ids"]), case["expected_row_grads"])


@pytest.mark.parametrize("dim", [1, 7, 67, 16_384])
@pytest.mark.parametrize("combiner", COMBINERS)
def test_random_bags_follow_the_formula(shared_store, combiner, dim):
    random = np.random.default_rng(dim)
    offsets = np.cumsum([0, *random.integers(0, 9, 30)])
    ids = random.integers(0, 20, offsets[-1])
    weights = floats(random.uniform(0.1, 1, len(ids)))
    bags = embank.Bags(ids, offsets, weights, combiner)
    matrix = coefficients(combiner, ids, offsets, weights, 20)
    table = exact_table(shared_store, dim=dim, shards=3)
    rows, grads = noise(1, 20, dim), noise(2, 30, dim)
    table.assign(np.arange(20), rows)

    assert_close(pool(shared_store, bags), matrix @ rows)
    shared_store.push({"t": (bags, grads)})
    assert_close(table.pull(np.arange(20)), rows - matrix.T @ grads)


def test_the_default_combiner_is_mean_and_untrained_rows_count(shared_store):
    table = shared_store.create_table("t", 4)
    got = pool(shared_store, embank.Bags([5, -1, 5], [0, 3]))
    assert_close(got, table.pull([5, -1, 5]).mean(axis=0, keepdims=True))
    assert len(table) == 0


@pytest.mark.parametrize(("combiner", "weights"), [("mean", [2, -2]), ("sqrtn", [0, 0])])
def test_a_zero_divisor_gives_zeros_and_no_gradient(shared_store, combiner, weights):
    table = exact_table(shared_store)
    table.assign([1, 2], floats([[1, 2], [30, 40]]))
    bags = embank.Bags([1, 2], [0, 2], weights, combiner)
    assert pool(shared_store, bags).tolist() == [[0, 0]]
    shared_store.push({"t": (bags, ones(1, 2))})
    assert table.pull([1, 2]).tolist() == [[1, 2], [30, 40]]


@pytest.mark.parametrize("count", [0, 3])
@pytest.mark.parametrize("combiner", COMBINERS)
def test_empty_bags_are_zeros(shared_store, combiner, count):
    table = shared_store.create_table("t", 2, initializer=embank.Ones(), combiner=combiner)
    bags = embank.Bags([], [0] * (count + 1))
    assert_same_bits(pool(shared_store, bags), np.zeros((count, 2), np.float32))
    shared_store.push({"t": (bags, ones(count, 2))})
    assert (len(table), table.steps) == (0, 1)


@pytest.mark.parametrize("shards", [1, 7])
def test_a_bag_is_summed_in_the_order_given(shared_store, shards):
    table = exact_table(shared_store, dim=9, combiner="sum", shards=shards)
    rows = noise(0, 200, 9) * floats(10.0 ** (np.arange(200) % 7))[:, None]
    table.assign(np.arange(200), rows)
    ids = np.random.default_rng(1).integers(0, 200, 500)
    expected = np.add.accumulate(rows[ids])[-1:]
    assert_same_bits(pool(shared_store, embank.Bags(ids, [0, 500])), expected)


def test_bags_take_arrays_of_any_type_and_stride(shared_store):
    table = exact_table(shared_store, dim=1, combiner="sum")
    table.assign([0, 2, 4], floats([[1], [10], [100]]))
    bags = embank.Bags(
        np.arange(6, dtype=np.int32)[::2],
        np.array([3, 1, 0], np.uint8)[::-1],
        np.arange(1, 7, dtype=np.float64)[::2],
    )
    assert pool(shared_store, bags).tolist() == [[1], [530]]
