"""At a node's `memory` limit, only what needs new rows is refused."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import exact_table, ones, refused
from cluster import sync
from data_directory import eventually, settings
from support import run_embank

DIM, BATCH, LIMIT = 256, 500, 24 << 20
CONFIG = settings(node={"memory": "24MiB", "shards": 2})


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
    assert 0.7 * LIMIT < taken * BATCH * DIM * 4 < LIMIT
    with refused(store, embank.OutOfCapacityError, r"'big'.*memory limit of 24 MiB"):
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
    for number in range(60):
        table.push(*batch(number))
        if number == 52:
            directory.store.checkpoint()
    directory.crash()
    table = directory.open(CONFIG).table("t")
    table.push(*batch(59))
    assert (len(table), fill(table, 60) < 70) == (60 * BATCH, True)


def test_a_full_capped_table_goes_on(directory):
    store = directory.open(CONFIG)
    exact_table(store, "capped", DIM, max_rows=4096).push(np.arange(6000), ones(6000, DIM))
    directory.stop()
    store = directory.open(CONFIG)
    fill(exact_table(store, dim=DIM))
    for number in range(20, 60):
        store.table("capped").push(*batch(number))
    assert len(store.table("capped")) == 4096


@pytest.mark.one_node("it fills the memory of one node")
def test_only_what_is_new_is_charged(new_store):
    store = new_store(CONFIG)
    old, new = exact_table(store, "old", DIM), exact_table(store, "new", DIM)
    counting = exact_table(store, "counting", DIM, admit_after=5)
    many = np.arange(10_000), ones(10_000, DIM)
    old.push(*many)
    store.push({"old": many, "counting": many, "new": (many[0][:3000], many[1][:3000])})
    new.assign(np.full(30_000, -1), ones(30_000, DIM))
    assert (len(old), len(counting), len(new)) == (10_000, 0, 3001)


def test_the_ranks_of_a_round_are_charged_once_for_an_id(serve, connect):
    node = serve(CONFIG + sync(4))
    tables = [exact_table(connect(node, rank=rank), dim=DIM) for rank in range(4)]
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda table: table.push(np.arange(8000), ones(8000, DIM)), tables))
    assert tables[0].pull([7999])[0, 0] == -4


@pytest.mark.one_node("it fills the memory of one node")
def test_a_load_that_does_not_fit_leaves_no_half_table(embedded, new_store):
    exact_table(embedded.open(), dim=DIM).push(np.arange(30_000), ones(30_000, DIM))
    store = new_store(CONFIG)
    with pytest.raises(embank.OutOfCapacityError):
        store.load(embedded.store.checkpoint())
    assert store.tables() == []


@pytest.mark.one_node("it fills the memory of one node")
def test_ids_are_still_counted_at_the_limit(new_store):
    store = new_store(CONFIG)
    counting = exact_table(store, "counting", DIM, admit_after=2)
    fill(exact_table(store, dim=DIM))
    ids, grads = np.arange(6000), ones(6000, DIM)
    counting.push(ids, grads)
    with refused(store, embank.OutOfCapacityError):
        counting.push(ids, grads)


@pytest.mark.one_node("it fills the memory of one node")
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
