"""`store.at` and `embank.Checkpoint`: reading a checkpoint where it lies."""

import copy
import multiprocessing
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embank
from checks import DTYPES, assert_same_bits, exact_table, ones, scanned_ids, state
from history import IDS, train, trained
from support import run_python

# Stored and not, with duplicates, in no order.
ASKED = np.array([*IDS[::-1], 10**9, *IDS[:9]]).reshape(2, -1)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_view_answers_as_the_store_did(directory, dtype):
    store = trained(directory.open(), dtype=dtype, shards=3)
    store.checkpoint()
    written = train(store, 8, 12).checkpoint()
    bags = embank.Bags(IDS, [0, 0, 70, len(IDS)], weights=np.linspace(1, 2, len(IDS)))

    def answers(source):
        users = source.table("users")
        got, rows = source.pull({"users": (ASKED, bags), "tags": bags}), users.retrieve(ASKED)
        arrays = [*got["users"], got["tags"], rows.rows, *rows.slots.values()]
        shards = [scanned_ids(users, shard=shard) for shard in range(users.num_shards)]
        return {
            "arrays": [(a.shape, a.tobytes()) for a in [*arrays, users.contains(ASKED)]],
            "facts": (source.tables(), users.spec, got.version, source.pull_dense().version),
            "scanned": sorted(id_ for shard in shards for id_ in shard),
            **state(source),
        }

    expected = answers(store)
    train(store, 12, 20)
    for view in store.at(written.version), embank.Checkpoint(written.path):
        assert answers(view) == expected


def test_a_view_refuses_changes(directory):
    store = trained(directory.open())
    view = store.at(store.checkpoint())
    table = view.table("users")
    for change in [
        lambda: table.push([1], ones(1, 5)),
        lambda: table.push([1], ones(1, 5), wait=False).result(),
        lambda: table.assign([1], ones(1, 5)),
        lambda: table.remove([1]),
    ]:
        with pytest.raises(embank.InvalidArgumentError):
            change()
    assert state(view) == state(store)


def test_a_view_names_what_it_lacks(directory):
    store = directory.open()
    exact_table(store, vocabulary_size=10)
    view = store.at(store.checkpoint())
    with pytest.raises(embank.NotFoundError, match="absent"):
        view.table("absent")
    with pytest.raises(embank.NotFoundError):
        view.pull_dense()
    with pytest.raises(embank.InvalidArgumentError, match="10"):
        view.table("t").pull([10])
    assert (len(view.table("t")), view.table("t").pull([]).shape) == (0, (0, 2))


def test_a_closed_view_says_so_and_leaves_the_store_open(directory):
    store = trained(directory.open())
    with store.at(store.checkpoint()) as view:
        table = view.table("users")
        copied = copy.deepcopy(table)
    for call in view.tables, view.verify, lambda: table.pull([1]), lambda: copied.pull([1]):
        with pytest.raises(embank.InvalidArgumentError, match="closed"):
            call()
    assert store.version == view.version


def test_a_table_keeps_its_view_open(embedded):
    store = trained(embedded.open("[checkpoint]\nkeep = 1\n"))
    table, expected = store.at(store.checkpoint()).table("users"), store.table("users").pull(IDS)
    train(store, 8, 12).checkpoint(full=True)
    assert_same_bits(table.pull(IDS), expected)
    assert table.store.status()["version"] == table.store.version == store.version - 4


def test_threads_share_a_view(directory):
    store = trained(directory.open())
    view = store.at(store.checkpoint())
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(state, [view] * 8)) == [state(store)] * 8


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_view_goes_on_after_pickling_or_a_fork(directory):
    store = trained(directory.open())
    store.checkpoint({"a": b"1"})
    views, expected = [store.at()], state(store)
    copy = pickle.loads(pickle.dumps(views[0]))
    assert (state(copy), copy.extra) == (expected, {"a": b"1"})
    assert len(pickle.loads(pickle.dumps(copy.table("tags")))) == len(store.table("tags"))

    def child():
        with views.pop() as view:
            assert (state(view), view.extra) == (expected, {"a": b"1"})

    process = multiprocessing.get_context("fork").Process(target=child, daemon=True)
    process.start()
    process.join(60)
    assert process.exitcode == 0
    assert state(views[0]) == expected


def test_a_client_needs_no_sight_of_the_nodes_files(served, monkeypatch):
    store = trained(served.open())
    store.checkpoint({"a": b"1"})
    monkeypatch.setattr("os.path.isdir", lambda path: False)
    monkeypatch.delattr(embank._native, "open_checkpoint")
    (listed,) = pickle.loads(pickle.dumps(store.checkpoints()))
    assert listed.extra == {"a": b"1"}
    assert state(pickle.loads(pickle.dumps(store.at()))) == state(store)


def test_a_folder_of_checkpoints_opens_its_newest(embedded):
    store = trained(embedded.open())
    first = store.checkpoint()
    second = train(store, 8, 100).checkpoint()  # Its version has one more digit.
    assert embank.Checkpoint(embedded.path / "checkpoints") == second
    store.restore(first)
    assert embank.Checkpoint(embedded.path / "checkpoints") == first


def test_checkpoints_open_wherever_they_are_moved_or_copied(embedded, tmp_path):
    store = trained(embedded.open())
    base, old = store.checkpoint(), state(store)
    part, new = train(store, 8, 10).checkpoint(), state(store)
    store.close()
    assert not part.full

    alone = shutil.copytree(base, tmp_path / "a copy")
    moved = (embedded.path / "checkpoints").rename(tmp_path / "moved")
    (moved / Path(base).name).rename(moved / "renamed")
    (tmp_path / "link").symlink_to(moved / Path(part).name)
    for path, expected in (alone, old), (f"{alone}/", old), (moved, new), (tmp_path / "link", new):
        with embank.Checkpoint(path) as view, embank.open(restore=path) as restored:
            assert state(view) == state(restored) == expected


def test_a_path_with_no_checkpoint(tmp_path):
    for path in tmp_path, tmp_path / "absent":
        with pytest.raises(embank.NotFoundError, match=path.name):
            embank.Checkpoint(path)
    for path in None, 7, "", "a\0b":
        with pytest.raises(embank.InvalidArgumentError, match="path"):
            embank.Checkpoint(path)


def test_a_few_rows_are_read_without_loading_the_table(embedded):
    store = embedded.open('[storage]\ndurability = "checkpoint"\n')
    # Rows so wide that the index, and a chunk for each reading thread, are far below the bound.
    table = exact_table(store, dim=512)
    for first in range(0, 80_000, 10_000):
        table.push(np.arange(first, first + 10_000), ones(10_000, 512))
    written = store.checkpoint()
    script = """
        import sys, embank

        def used():
            lines = [*open("/proc/self/status"), *open("/proc/self/io")]
            peak, read = (int(l.split()[1]) for l in lines if l.startswith(("VmHWM", "rchar")))
            return peak * 1024, read

        before = used()
        rows = embank.Checkpoint(sys.argv[1]).table("t").pull([0, 23_456, 79_999, 80_000])
        assert rows[:, 0].tolist() == [-1, -1, -1, 0]
        print(*(now - then for now, then in zip(used(), before)))
    """
    memory, read = map(int, run_python(script, written.path).split())
    assert max(memory, read) < written.bytes / 8
