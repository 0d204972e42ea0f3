"""`keep` counts each job's saves, and backups, apart from other checkpoints."""

from pathlib import Path

import pytest

from checks import exact_table, ones
from data_directory import settings

KEEP_TWO = settings(checkpoint={"keep": 2})


def save(store, *names):
    for name in names:
        exact_table(store, name).push([1], ones(1, 2))
    tables = [(name, True) for name in names]
    return store._checkpoint({"state": b"1"}, full=True, purpose="save", tables=tables)


def test_each_job_keeps_its_own_saves(directory):
    store = directory.open(KEEP_TWO)
    jobs = [("shared", f"own{number}") for number in range(6)] + [("shared",)]
    saves = [[save(store, *tables) for _ in range(3)] for tables in jobs]
    busy = [save(store, "shared", "busy") for _ in range(3)]
    plain = [store.checkpoint(full=True) for _ in range(3)]
    directory.crash()
    store = directory.open(KEEP_TWO)
    kept = [each for own in saves[:-1] for each in own[1:]] + [saves[-1][-1], *busy[1:], *plain[1:]]
    assert store.checkpoints() == kept
    assert directory.folders() == list(map(Path, kept))
    first = store.checkpoints()[0]
    assert first._is_save
    assert first._saved_tables == [(1, "shared", True), (2, "own0", True)]
    assert not store.checkpoints()[-1]._is_save


@pytest.mark.parametrize("change", ["grows", "rotates", "is dropped", "is made anew"])
def test_a_job_whose_tables_change_leaves_few_saves(embedded, change):
    store = embedded.open(KEEP_TWO)
    other = save(store, "other")
    for day in range(12):
        names = {
            "grows": [f"day{each}" for each in range(day + 1)],
            "rotates": ["base", f"day{day}"],
            "is dropped": [f"day{day}"],
            "is made anew": ["day"],
        }[change]
        newest = save(store, *names)
        if change != "grows":
            store.drop_table(names[-1])
    assert len(embedded.folders()) <= 6
    assert {other, newest} <= set(store.checkpoints())


def test_a_released_clients_save_is_one_too(embedded):
    store = embedded.open(KEEP_TWO)
    exact_table(store, "t").push([1], ones(1, 2))
    old = store.checkpoint({"torch_state": b"1"}, full=True)
    for day in range(8):
        save(store, "t", *map(str, range(day)))
        store.checkpoint(full=True)
    assert store.checkpoints()[0] == old
    assert store.checkpoints()[0]._saved_tables == [(1, "t", True)]


def test_backups_push_out_only_backups_and_cut_the_log(directory):
    store = directory.open(KEEP_TWO)
    untagged = store.checkpoint(full=True, tag="for now")
    own = [save(store, "t"), store.checkpoint(full=True), store.checkpoint(full=True)]
    store.untag("for now")
    backups = []
    for _ in range(5):
        store.table("t").push([1], ones(1, 2))
        backups.append(store._checkpoint(full=True, purpose="backup"))
    assert store.checkpoints() == own + backups[-2:]
    assert directory.folders() == list(map(Path, [untagged, *own, *backups[-2:]]))
    assert len(directory.logs()) == 1
    later = store.checkpoint(full=True)
    assert store.checkpoints() == [own[0], own[2], *backups[-2:], later]
