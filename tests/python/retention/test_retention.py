"""Admission, expiry and the cap, a rule at a time. test_retention_model.py mixes them."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embank
import imported_table
from checks import contents, exact_table, ones, refused, scanned_ids
from cluster import sync
from support import run_embank

SAMPLE = Path(__file__).parents[1] / "samples" / "format-1-retention"


def push(table, *ids):
    table.push(list(ids), ones(len(ids), 2))


def values(table, *ids):
    return table.pull(list(ids))[:, 0].tolist()


def test_the_push_that_reaches_the_count_is_the_first_applied(shared_store):
    table = exact_table(shared_store, admit_after=3)
    push(table, 1, 2, 2, 3, 3, 3)
    assert (values(table, 1, 2, 3), len(table)) == ([0, 0, -3], 1)
    table.pull([1] * 10)
    push(table, 1, 2)
    assert values(table, 1, 2, 3) == [0, -1, -3]
    assert table.contains([1, 2]).tolist() == [False, True]


def test_assign_admits_and_remove_clears_the_count(shared_store):
    table = exact_table(shared_store, admit_after=2)
    push(table, 1, 2)
    table.assign([1], [[7, 7]])
    table.remove([2])
    push(table, 1, 2)
    assert values(table, 1, 2) == [6, 0]


def test_the_oldest_counts_are_forgotten(shared_store):
    table = exact_table(shared_store, admit_after=2, max_pending=3)
    push(table, 9)
    push(table, 5, 4, 7, 6)
    push(table, 9, 4, 5, 6, 7)
    assert sorted(scanned_ids(table)) == [5, 6, 7]


def test_the_ranks_of_a_round_count_together(serve, connect):
    node = serve(sync(2))
    tables = [exact_table(connect(node, rank=rank), admit_after=3) for rank in (0, 1)]
    with ThreadPoolExecutor() as pool:
        for each in pool.submit(push, tables[0], 1, 1, 2), pool.submit(push, tables[1], 1, 2):
            each.result()
    assert values(tables[0], 1, 2) == [-3, 0]


def test_a_refused_push_counts_nothing(shared_store):
    table = exact_table(shared_store, admit_after=2)
    with pytest.raises(embank.InvalidArgumentError):
        table.push([1, 2], [[1, 1], [np.nan, 1]])
    push(table, 1)
    assert len(table) == 0


def test_rows_expire_by_steps_that_reach_none_of_their_shards(shared_store):
    table, other = exact_table(shared_store, ttl_steps=2, shards=4), exact_table(shared_store, "u")
    push(table, *range(50))
    push(table, 0)
    push(other, 0)
    assert len(table) == 50
    push(table)
    assert (scanned_ids(table), values(table, 0, 1)) == ([0], [-2, 0])


def test_setting_the_steps_back_revives_nothing(shared_store):
    table = exact_table(shared_store, ttl_steps=3)
    table.assign(np.arange(20_000), ones(20_000, 2))
    table.assign([-1], [[1, 1]], steps=3)
    table.assign([], [], steps=0)
    push(table), push(table)
    assert (scanned_ids(table), table.steps) == ([-1], 2)
    push(table)
    assert len(table) == 0


def test_a_change_is_applied_whole_and_then_the_oldest_rows_leave(shared_store):
    table = shared_store.create_table("t", 2, optimizer=embank.Adagrad(), max_rows=3, shards=3)
    push(table, 8, 2, 5)
    fresh = contents(table)[2]
    push(table, 1, 2)
    assert sorted(scanned_ids(table)) == [1, 2, 8]
    push(table, 3, 4, 6, 7)
    assert sorted(scanned_ids(table)) == [4, 6, 7]
    push(table, 2)
    assert contents(table)[2] == fresh


@pytest.mark.parametrize("cap", [1, 1000, 2047, 5003, 20_000])
def test_a_table_fills_its_cap_exactly(shared_store, cap):
    table = exact_table(shared_store, max_rows=cap, shards=3)
    table.push(np.arange(3 * cap), ones(3 * cap, 2))
    assert len(table) == cap
    assert cap // shared_store.status()["tables"]["t"]["partitions"] >= min(cap, 1024)


@pytest.mark.parametrize("option", ["admit_after", "max_pending", "ttl_steps", "max_rows"])
def test_the_options_are_checked_and_part_of_the_spec(shared_store, option):
    for bad in 0, -1, 1.5, "3", True, 2**64:
        with refused(shared_store, match=option):
            exact_table(shared_store, **{option: bad})
    assert getattr(exact_table(shared_store, **{option: 4}).spec, option) == 4
    with refused(shared_store, match=f"{option} is 4"):
        exact_table(shared_store, **{option: 5})


def test_status_tells_what_came_and_went(serve, connect):
    node = serve("[tables.t]\ndim = 2\nshards = 2\nadmit_after = 2\nttl_steps = 2\nmax_rows = 3\n")
    store = connect(node)
    push(store.table("t"), 1, 1, 2, 2, 3, 3, 4, 4, 5)
    push(store.table("t"), 4)
    push(store.table("t"))
    status = store.status()["tables"]["t"]
    keys = "rows", "pending", "admissions", "evictions", "expirations", "balance"
    assert [status[key] for key in keys] == [1, 1, 4, 1, 2, 2.0]
    lines = [line.split() for line in run_embank("status", node.address).stdout.splitlines()]
    assert lines[-2:] == [["PENDING", "ADMITTED", "EVICTED", "EXPIRED", "TABLE"], list("1412t")]


def test_an_imported_table_takes_the_rules(directory, tmp_path):
    store = directory.open(restore=imported_table.build(tmp_path / "imported", steps=50))
    with refused(store, match=r"max_rows of 100 would evict"):
        store.create_table("t", 4, max_rows=100)
    store.create_table("t", 4, admit_after=2, ttl_steps=2).push([3, 4], ones(2, 4))
    directory.crash()
    table = directory.open().table("t")
    assert len(table) == len(imported_table.IDS)
    table.push([4], ones(1, 4))
    assert sorted(scanned_ids(table)) == [3, 4]


def test_an_import_loads_into_a_capped_table(shared_store, tmp_path):
    table = shared_store.create_table("t", 4, max_rows=100)
    shared_store.load(imported_table.build(tmp_path / "imported"))
    assert sorted(scanned_ids(table)) == imported_table.IDS[-100:].tolist()


def test_ids_that_came_and_went_between_checkpoints_are_in_neither(embedded):
    store = embedded.open()
    table = exact_table(store, admit_after=2, max_pending=10, max_rows=10)
    store.checkpoint()
    ids = np.concatenate([np.arange(200_000), np.arange(100_000)])
    table.push(ids, ones(len(ids), 2))
    increment = store.checkpoint()
    assert not increment.full
    assert increment.bytes < 50_000


def test_diff_sees_counts_and_ages(tmp_path):
    def written(name, *pushes):
        with embank.open(tmp_path / name, shards=len(name)) as store:
            table = exact_table(store, admit_after=2, ttl_steps=9)
            for ids in pushes:
                push(table, *ids)
                path = store.checkpoint().path
            return path

    first = written("a", [1, 1, 2], [])
    assert run_embank("diff", first, written("bb", [2, 1, 1], [])).returncode == 0
    for other, id_ in (written("c", [1, 1], []), 2), (written("d", [2], [1, 1]), 1):
        result = run_embank("diff", first, other)
        assert (result.returncode, f"such as for id {id_}" in result.stdout) == (1, True)


def test_diff_takes_a_checkpoints_removals_before_its_rows(embedded):
    store = embedded.open()
    table = exact_table(store, dim=2048, ttl_steps=9, shards=1)
    ids, grads = np.arange(1000), ones(1000, 2048)
    table.push(ids, grads)
    store.checkpoint()
    table.remove(ids)
    table.push(ids, grads)
    increment = store.checkpoint()
    assert not increment.full
    assert len(list(Path(increment).glob("table*"))) > 1
    assert run_embank("diff", increment.path, store.checkpoint(full=True).path).returncode == 0


def test_the_stored_sample(tmp_path):
    with embank.open(shutil.copytree(SAMPLE, tmp_path / "sample")) as store:
        table = store.table("t")
        assert (values(table, 1, 2, 3, 4, 5), table.steps) == ([-3, 0, 0, 0, 7], 1)
        push(table, 2, 3, 4)
        assert values(table, 1, 2, 3, 4, 5) == [0, -1, -1, 0, 7]
