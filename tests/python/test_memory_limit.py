"""At a node's `memory` limit, only what needs new rows is refused."""

import itertools

import numpy as np
import pytest

import embank
from checks import exact_table, ones, refused
from data_directory import eventually, settings
from support import run_embank

DIM, BATCH, LIMIT = 256, 500, 8 << 20
CONFIG = settings(node={"memory": "8MiB", "shards": 2})


def batch(number):
    return np.arange(number * BATCH, (number + 1) * BATCH), ones(BATCH, DIM)


def fill(table, first=0):
    """Pushes new rows until they are refused. Gives the number of that batch."""
    for number in itertools.count(first):
        assert (number - first) * BATCH * DIM * 4 < 4 * LIMIT, "nothing was refused"
        try:
            table.push(*batch(number))
        except embank.OutOfCapacityError:
            return number


def test_all_else_goes_on_at_the_limit(directory):
    store = directory.open(CONFIG)
    table, other = exact_table(store, "big", DIM), exact_table(store, "other")
    other.push([1], ones(1, 2))
    taken = fill(table)
    assert 0.8 * LIMIT < taken * BATCH * DIM * 4 < LIMIT
    with refused(store, embank.OutOfCapacityError, r"'big'.*memory limit of 8 MiB"):
        store.push({"other": ([1], ones(1, 2)), "big": [batch(0), batch(taken)]})
    with refused(store, embank.OutOfCapacityError):
        table.assign(*batch(taken))

    stored = np.arange(taken * BATCH)
    table.push(stored, ones(len(stored), DIM))
    table.assign(*batch(1))
    assert table.pull([0, BATCH, 10**9])[:, 0].tolist() == [-2, 1, 0]
    assert len(store.at(store.checkpoint()).table("big")) == len(stored)
    table.remove(batch(0)[0])
    table.push(*batch(taken))
    memory = store.status()["nodes"][0]["memory"]
    assert 0.8 * LIMIT < memory["used"] <= memory["limit"] == LIMIT


def test_refusals_dropped_tables_and_restores_leave_nothing_charged(embedded):
    store = embedded.open(CONFIG)
    empty = store.checkpoint()
    taken = fill(exact_table(store, dim=DIM))
    for leave in lambda: store.drop_table("t"), lambda: store.restore(empty):
        leave()
        eventually(lambda: store.status()["nodes"][0]["memory"]["used"] == 0)
        assert fill(exact_table(store, dim=DIM)) == taken


def test_a_store_over_its_limit_still_opens_whole(directory):
    table = exact_table(directory.open(), dim=DIM)
    for number in range(24):
        table.push(*batch(number))
        if number == 18:
            directory.store.checkpoint()
    directory.crash()
    table = directory.open(CONFIG).table("t")
    table.push(*batch(23))
    assert (len(table), fill(table, 24)) == (24 * BATCH, 24)


def test_a_capped_table_goes_on_in_the_room_that_it_has(new_store):
    store = new_store(CONFIG)
    capped = exact_table(store, "capped", DIM, max_rows=1000)
    for number in range(3):
        capped.push(*batch(number))
    fill(exact_table(store, dim=DIM))
    for number in range(3, 30):
        capped.push(*batch(number))
    assert len(capped) == 1000


def test_ids_are_still_counted_at_the_limit(new_store):
    store = new_store(CONFIG)
    counting = exact_table(store, "counting", DIM, admit_after=2)
    fill(exact_table(store, dim=DIM))
    counting.push(*batch(0))
    with refused(store, embank.OutOfCapacityError):
        counting.push(*batch(0))


def test_expired_rows_make_room_though_no_step_has_freed_them(new_store):
    table = exact_table(new_store(CONFIG), dim=DIM, ttl_steps=100)
    taken = fill(table)
    table.assign([], [], steps=1000)
    ids = np.arange(-(taken - 1) * BATCH, 0)
    table.push(ids, ones(len(ids), DIM))
    assert len(table) == len(ids)


def test_a_full_node_is_named_and_the_others_change_nothing(new_cluster, connect):
    cluster = new_cluster(2, start=False)
    cluster["b"].keys["memory"] = "8MiB"
    store = connect(cluster.start())
    table = exact_table(store, dim=DIM)
    taken = fill(table)
    with refused(store, embank.OutOfCapacityError, r"node 'b'.*memory limit"):
        table.push(*batch(taken))
    assert "of 8 MiB on b" in run_embank("status", cluster.address).stdout


@pytest.mark.parametrize("value", ['"lots"', "0", "-1", "true"])
def test_a_bad_limit_is_named(config_file, value):
    with pytest.raises(embank.InvalidArgumentError, match="memory"):
        embank.open(config=config_file(f"[[node]]\nmemory = {value}\n"))
