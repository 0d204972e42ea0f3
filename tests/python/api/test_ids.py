"""The forms that ids may take."""

import numpy as np
import pytest

import embank
from checks import INT64_MAX, INT64_MIN, assert_same_bits, exact_table, floats, ones, scanned_ids

GRID = np.arange(24).reshape(4, 6)
FORMS = {
    "list": [3, 1, 2],
    "tuple": (3, 1, 2),
    "range": range(3, 9, 2),
    "nested list": [[1, 2], [3, 4]],
    "list of numpy integers": [np.int32(3), np.uint64(1), np.int64(2)],
    "scalar": 5,
    "no dimensions": np.array(5),
    "three dimensions": GRID.reshape(2, 3, 4),
    "strided": GRID[::2, 1::2],
    "transposed": GRID.T,
    "reversed": GRID.ravel()[::-1],
    "big-endian": GRID.astype(">i8"),
    "unaligned": np.frombuffer(b"x" + GRID.tobytes(), np.int64, offset=1),
    "negative int8": np.array([-128, -1], np.int8),
    "negative int32": np.array([-(2**31), -1], np.int32),
    "large uint8": np.array([255, 128], np.uint8),
    "large uint32": np.array([2**32 - 1, 2**31], np.uint32),
    "empty list": [],
    "empty array": np.zeros((0,), np.int64),
    "empty matrix": np.zeros((3, 0), np.int32),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_verb_takes_every_form(shared_store, form):
    ids = FORMS[form]
    plain = np.array(ids, np.int64)
    flat = plain.ravel().tolist()
    values = floats(np.arange(1, 2 * plain.size + 1)).reshape(*plain.shape, 2)
    table = exact_table(shared_store)

    table.assign(ids, 3 * values)
    table.push(ids, values)
    assert sorted(scanned_ids(table)) == sorted(flat)
    assert_same_bits(table.pull(ids), 2 * values)
    assert_same_bits(table.pull(flat), 2 * values.reshape(-1, 2))
    assert table.retrieve(ids).ids.ravel().tolist() == flat
    found = table.contains(ids)
    assert (found.dtype, found.shape, found.all()) == (bool, plain.shape, True)
    table.remove(ids)
    assert (len(table), table.steps) == (0, 1)


def test_broadcast_arrays(shared_store):
    table = exact_table(shared_store)
    table.push(np.broadcast_to(7, (5,)), np.broadcast_to(floats([1, 2]), (5, 2)))
    assert table.pull([7]).tolist() == [[-5, -10]]


def test_tensors(shared_store):
    torch = pytest.importorskip("torch")
    table = exact_table(shared_store)
    ids = torch.arange(6, dtype=torch.int32).reshape(2, 3).T
    grads = torch.arange(12.0).reshape(3, 2, 2)
    table.push(ids, grads)
    assert np.array_equal(table.pull(ids.long()), -grads.numpy())
    with pytest.raises(embank.InvalidArgumentError):
        table.pull(ids.float())


@pytest.mark.parametrize("shards", [1, 7])
def test_no_id_is_reserved(shared_store, shards):
    ids = [0, -1, -2, INT64_MIN, INT64_MAX, INT64_MIN + 1, INT64_MAX - 1, 2**32, 2**53, 2**53 + 1]
    values = floats(np.arange(1, 11))[:, None]
    table = exact_table(shared_store, dim=1, shards=shards)
    table.push([12345], ones(1, 1))
    assert not table.contains(ids).any()
    table.push(ids + ids, np.concatenate([values, values]))
    assert_same_bits(table.pull(ids), -2 * values)
    assert sorted(scanned_ids(table)) == sorted([*ids, 12345])
    for count, id_ in enumerate(ids, 1):
        table.remove([id_])
        assert table.contains(ids).tolist() == [False] * count + [True] * (10 - count)


def test_uint64_is_taken_by_bit_pattern(shared_store):
    table = exact_table(shared_store, dim=1)
    unsigned = np.array([2**64 - 1, 2**63, 2**63 + 1], np.uint64)
    signed = [-1, INT64_MIN, INT64_MIN + 1]
    table.assign(unsigned, floats([[1], [2], [3]]))
    assert table.pull(signed).tolist() == [[1], [2], [3]]
    assert table.pull(unsigned.astype(">u8")).tolist() == [[1], [2], [3]]
    got = table.retrieve(unsigned).ids
    assert (got.dtype, got.tolist()) == (np.int64, signed)
    assert {part.ids.dtype for part in table.scan()} == {np.dtype(np.int64)}


def test_a_list_may_mix_both_sides_of_2_to_the_63(shared_store):
    table = exact_table(shared_store, dim=1, combiner="sum")
    mixed = [2**64 - 1, -1, 2**63 + 1, 2**53 + 1]
    table.push(mixed, ones(4, 1))
    assert sorted(scanned_ids(table)) == [INT64_MIN + 1, -1, 2**53 + 1]
    assert table.pull([mixed[:2], mixed[2:]]).tolist() == [[[-2], [-2]], [[-1], [-1]]]
    assert shared_store.pull({"t": embank.Bags(mixed, [0, 4])})["t"].tolist() == [[-6]]
