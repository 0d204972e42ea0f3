"""Rows stored in 16 bits."""

import numpy as np
import pytest

import embank
from checks import OPTIMIZERS, assert_same_bits, exact_table, floats, noise, ones

pytestmark = pytest.mark.parametrize("dtype", ["float16", "bfloat16"])

# The distance between neighbouring values from 1 to 2.
SPACING = {"float16": 2.0**-10, "bfloat16": 2.0**-7}


def nearest(values, dtype):
    if dtype == "float16":
        return values.astype(np.float16).astype(np.float32)
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + ((bits >> 16) & 1)) & 0xFFFF0000).view(np.float32)


def finite_magnitudes(dtype):
    """Every value from zero to the largest, ascending."""
    if dtype == "float16":
        return np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    return (np.arange(0x7F80, dtype=np.uint32) << 16).view(np.float32)


@pytest.mark.parametrize("dim", [1, 37, 16_384])
def test_assign_rounds_to_nearest_even(shared_store, dtype, dim):
    exact = finite_magnitudes(dtype)
    ties = floats((np.float64(exact[:-1]) + exact[1:]) / 2)
    values = np.concatenate([exact, ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf)])
    values = np.concatenate([values, -values])
    rows = np.resize(values, (len(values) // dim + 1, dim))
    table = shared_store.create_table("t", dim, dtype=dtype)
    table.assign(np.arange(len(rows)), rows)
    assert_same_bits(table.pull(np.arange(len(rows))), nearest(rows, dtype))


def test_initial_rows_are_already_rounded(shared_store, dtype):
    ids = np.arange(200)
    table = shared_store.create_table("t", 19, dtype=dtype, seed=3)
    wide = shared_store.create_table("wide", 19, seed=3)
    initial = table.pull(ids)
    assert_same_bits(initial, nearest(initial, dtype))
    np.testing.assert_allclose(initial, wide.pull(ids), rtol=SPACING[dtype], atol=1e-7)
    table.push(ids, np.zeros_like(initial))
    assert_same_bits(table.pull(ids), initial)


@pytest.mark.parametrize("sign", [1, -1])
@pytest.mark.parametrize("fraction", [0.0625, 0.5, 0.75])
def test_an_update_rounds_up_as_often_as_it_is_near(shared_store, dtype, fraction, sign):
    ids, spacing = np.arange(2000), SPACING[dtype]
    table = exact_table(shared_store, dim=51, dtype=dtype)
    table.assign(ids, sign * ones(2000, 51))
    table.push(ids, -sign * fraction * spacing * ones(2000, 51))

    up = (sign * table.pull(ids) - 1) / spacing
    assert np.unique(up).tolist() == [0, 1]
    assert up.mean() == pytest.approx(fraction, abs=0.008)
    np.testing.assert_allclose(up.mean(axis=0), fraction, atol=0.06)
    np.testing.assert_allclose(up.mean(axis=1), fraction, atol=0.4)


def test_updates_too_small_to_round_to_add_up(shared_store, dtype):
    ids, spacing = np.arange(100), SPACING[dtype]
    table = exact_table(shared_store, dim=40, dtype=dtype)
    table.assign(ids, ones(100, 40))
    for _ in range(160):
        table.push(ids, -spacing / 16 * ones(100, 40))

    # Binomial, if each step draws afresh.
    moved = (table.pull(ids) - 1) / spacing
    assert moved.mean() == pytest.approx(10, abs=0.25)
    assert moved.std() == pytest.approx(np.sqrt(160 / 16 * 15 / 16), rel=0.1)


def test_rounding_is_unbiased_near_zero(shared_store, dtype):
    ids = np.arange(2000)
    table = exact_table(shared_store, dim=50, dtype=dtype)
    table.push(ids, -(2.0**-26) * ones(2000, 50))  # A quarter of the least float16.
    assert np.float64(table.pull(ids)).mean() / 2.0**-26 == pytest.approx(1, abs=0.03)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_only_the_row_is_rounded(shared_store, dtype, name):
    ids, rows = np.arange(50), nearest(noise(0, 50, 21), dtype)
    results = []
    for stored_as in dtype, "float32":
        table = shared_store.create_table(
            stored_as, 21, optimizer=OPTIMIZERS[name], dtype=stored_as
        )
        table.assign(ids, rows)
        table.push(ids, noise(1, 50, 21))
        results.append(table.retrieve(ids))

    narrow, wide = results
    assert_same_bits(narrow.rows, nearest(narrow.rows, dtype))
    np.testing.assert_allclose(narrow.rows, wide.rows, rtol=SPACING[dtype], atol=1e-7)
    assert narrow.slots.keys() == wide.slots.keys()
    for slot, values in wide.slots.items():
        assert_same_bits(narrow.slots[slot], values)


def test_assigned_slots_keep_all_their_bits(shared_store, dtype):
    table = shared_store.create_table("t", 3, optimizer=embank.Adam(), dtype=dtype)
    slots = {"m": noise(0, 2, 3), "v": 1e10 * noise(1, 2, 3) ** 2}
    table.assign([1, 2], ones(2, 3), slots)
    for name, values in table.retrieve([1, 2]).slots.items():
        assert_same_bits(values, slots[name])


def test_bags_are_pooled_in_float32(shared_store, dtype):
    table = shared_store.create_table("t", 3, dtype=dtype, combiner="sum")
    table.assign([1], ones(1, 3))
    got = shared_store.pull({"t": embank.Bags([1] * 4099, [0, 4099])})
    assert got["t"].tolist() == [[4099] * 3]
