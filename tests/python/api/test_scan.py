"""Reading all that a table stores."""

import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import assert_same_bits, exact_table, noise, ones, refused, scanned_ids

# 40 MB of rows, which no scan may give in one part.
ROWS, DIM = 40_000, 256


@pytest.fixture(params=[1, 3], ids="{} shards".format)
def large_table(request, shared_store):
    table = exact_table(shared_store, dim=DIM, shards=request.param)
    table.assign(np.arange(ROWS), labelled(np.arange(ROWS)))
    return table


def labelled(ids):
    """Rows that tell which id they belong to."""
    return np.broadcast_to(np.float32(ids)[:, None], (len(ids), DIM))


def test_scan_gives_each_row_with_its_slots(shared_store):
    table = shared_store.create_table("t", 3, optimizer=embank.Adam(), shards=3)
    assert scanned_ids(table) == []
    table.push(np.arange(-500, 500), noise(0, 1000, 3))
    assert sorted(scanned_ids(table)) == list(range(-500, 500))
    for part in table.scan():
        expected = table.retrieve(part.ids)
        assert_same_bits(part.rows, expected.rows)
        for slot in "m", "v":
            assert_same_bits(part.slots[slot], expected.slots[slot])


@pytest.mark.parametrize("count", [2, 10, 7000])
def test_the_shards_split_the_ids_between_them(shared_store, count):
    table = exact_table(shared_store, shards=7)
    table.push(np.arange(count), ones(count, 2))
    shards = [scanned_ids(table, shard=shard) for shard in range(table.num_shards)]
    assert sorted(id_ for ids in shards for id_ in ids) == list(range(count))
    assert max(map(len, shards)) <= count / 7 * 1.3 + 5


@pytest.mark.parametrize("shard", [-1, 3, 2**32])
@pytest.mark.one_node("it counts the shards of one node")
def test_unknown_shard_is_refused(shared_store, shard):
    table = exact_table(shared_store, shards=3)
    with refused(shared_store, match="shard"):
        list(table.scan(shard))


def test_parts_are_bounded_and_stay_valid(large_table):
    parts = list(large_table.scan())
    assert max(part.rows.nbytes for part in parts) <= 32 << 20
    assert sum(len(part.ids) for part in parts) == ROWS
    assert all(np.array_equal(part.rows, labelled(part.ids)) for part in parts)


def test_ids_that_stay_come_once_whatever_happens_between_parts(large_table):
    random = np.random.default_rng(0)
    seen, passing = Counter(), random.permutation(np.arange(1, ROWS, 2))
    for count, part in enumerate(large_table.scan()):
        assert np.array_equal(part.rows, labelled(part.ids))
        seen.update(part.ids.tolist())
        if count < 4:
            large_table.remove(passing[count::4])
            new = np.arange(15_000) + ROWS * (count + 1)
            large_table.assign(new, labelled(new))
            staying = 2 * random.integers(0, ROWS // 2, 1000)
            large_table.assign(staying, labelled(staying))
    assert {seen[id_] for id_ in range(0, ROWS, 2)} == {1}


def test_a_scan_may_remove_what_it_is_given(large_table):
    seen = []
    for part in large_table.scan():
        seen += part.ids.tolist()
        large_table.remove(part.ids)
    assert sorted(seen) == list(range(ROWS))
    assert len(large_table) == 0


def test_ids_that_stay_come_once_while_another_thread_writes(large_table):
    done = threading.Event()

    def churn():
        random = np.random.default_rng(0)
        while not done.is_set():
            large_table.remove(2 * random.integers(0, ROWS, 500) + 1)
            large_table.push(random.integers(0, 2 * ROWS, 500), ones(500, DIM))

    with ThreadPoolExecutor(1) as pool:
        writer = pool.submit(churn)
        try:
            scans = [Counter(scanned_ids(large_table)) for _ in range(3)]
        finally:
            done.set()
        writer.result()
    for seen in scans:
        assert {seen[id_] for id_ in range(0, ROWS, 2)} == {1}


def test_a_scan_does_not_run_on_into_a_new_table_of_the_same_name(shared_store, large_table):
    scan, shards = large_table.scan(), large_table.num_shards
    next(scan)
    shared_store.drop_table("t")
    exact_table(shared_store, dim=DIM, shards=shards)
    with pytest.raises(embank.NotFoundError):
        list(scan)
