"""A follower serves what the checkpoints hold, a version at a time. This also runs on GPUs."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import (
    DTYPES,
    assert_same_bits,
    contents,
    devices_of,
    exact_table,
    let_it_arrive,
    noise,
    ones,
    refused,
    state,
)
from data_directory import eventually, settings
from following import without_slots
from history import IDS, begin, train, trained
from support import on_devices


@contextlib.contextmanager
def pulling(pull, threads=2):
    """Calls `pull` again and again throughout the block. Gives the list of its results."""
    results, done = [], threading.Event()

    def work():
        while not done.is_set():
            results.append(pull())

    with ThreadPoolExecutor(threads) as pool:
        workers = [pool.submit(work) for _ in range(threads)]
        try:
            yield results
        finally:
            done.set()
        for worker in workers:
            worker.result()


def assert_reads_alike(served, trainer):
    ids = np.append(IDS, [1000, -1000])
    features = {"users": ids, "tags": embank.Bags(ids[:50], [0, 7, 7, 50], noise(0, 50) ** 2)}
    got, expected = served.pull(features), trainer.pull(features)
    assert got.version == got.newest_version == expected.version
    for name in features:
        assert_same_bits(got[name], expected[name])
        assert np.array_equal(served.table(name).contains(ids), trainer.table(name).contains(ids))


@pytest.mark.parametrize("dtype", DTYPES)
def test_it_follows_increments_and_full_checkpoints(embedded, follow, dtype):
    trainer = trained(embedded.open(), dtype=dtype)
    trainer.checkpoint()
    newest = train(trainer, 8, 13).checkpoint()
    follower = follow(embedded.path, settings(node={"shards": 3}))
    assert state(follower.store) == without_slots(embank.Checkpoint(newest))
    assert follower.store.table("users").num_shards == 3
    kinds = set()
    for first, end, full in (13, 16, False), (16, 20, False), (20, 28, True), (28, 28, True):
        newest = train(trainer, first, end).checkpoint(full=full)
        kinds.add(newest.full)
        follower.assert_reaches(newest)
        assert_reads_alike(follower.store, trainer)
    assert kinds == {False, True}
    assert follower.status()["problem"] is None


def test_tables_lie_on_the_devices_of_the_node(embedded, follow):
    trainer = embedded.open(on_devices("cpu"))
    exact_table(trainer, "free", device="auto").push([1], ones(1, 2))
    exact_table(trainer, "bound", device="cpu").push([1], ones(1, 2))
    asked = exact_table(trainer, "asked", device="auto")
    asked.push([1], ones(1, 2))
    newest = trainer.checkpoint()
    kind = "cpu" if embank._native.gpu_problem(0) else "cuda"
    follower = follow(embedded.path, '[tables.asked]\ndim = 2\ndevice = "cpu"\nshards = 5\n')
    follower.assert_reaches(newest)
    kinds = {
        name: {device.split(":")[0] for device in devices_of(follower.store.table(name))}
        for name in trainer.tables()
    }
    assert kinds == {"free": {kind}, "bound": {"cpu"}, "asked": {"cpu"}}
    assert follower.store.table("asked").num_shards == 5


def test_a_table_from_any_device_loads_on_the_cpu(embedded, follow):
    newest = trained(embedded.open()).checkpoint()
    follower = follow(embedded.path, on_devices("cpu"))
    follower.assert_reaches(newest)
    assert set(devices_of(follower.store.table("users"))) == {"cpu"}


@pytest.mark.parametrize("full", [False, True], ids=["increment", "full"])
def test_removed_ids_read_as_initial_rows_again(embedded, follow, full):
    trainer = embedded.open()
    table = trainer.create_table("t", 3, optimizer=embank.Adagrad(lr=0.5))
    ids = np.arange(3000)
    initial = table.pull(ids)
    table.push(ids, ones(3000, 3))
    trainer.checkpoint()
    follower = follow(embedded.path)
    table.remove([*range(1000), 5, 5, 9999])
    table.push([7, 5000], 2 * ones(2, 3))
    follower.assert_reaches(trainer.checkpoint(full=full))
    served, gone = follower.store.table("t"), np.delete(ids[:1000], 7)
    assert len(served) == 2002
    assert not served.contains(gone).any()
    assert_same_bits(served.pull(gone), initial[gone])


def test_expired_evicted_and_pending_ids_have_no_rows(embedded, follow):
    trainer = embedded.open()
    rules = {"admit": {"admit_after": 2}, "ttl": {"ttl_steps": 2}, "cap": {"max_rows": 50}}
    tables = [exact_table(trainer, name, **options) for name, options in rules.items()]
    trainer.checkpoint()
    follower = follow(embedded.path)
    for step in range(5):
        for table in tables:
            table.push(np.arange(30 * step, 30 * step + 40), ones(40, 2))
        follower.assert_reaches(trainer.checkpoint())
    assert [len(follower.store.table(name)) for name in rules] == [40, 70, 50]


def test_a_pull_never_mixes_two_versions(embedded, follow):
    """Each version gives all rows its number, and swaps which half of the ids is stored."""
    trainer, ids = embedded.open(), np.arange(2000)
    tables = [exact_table(trainer, name, dim=64) for name in "ab"]

    def publish(number):
        for table in tables:
            table.remove(ids[1 - number % 2 :: 2])
            table.assign(ids[number % 2 :: 2], number * ones(1000, 64))
        return trainer.checkpoint(full=number % 3 == 0).version

    numbers = {publish(1): 1}
    served = follow(embedded.path).store

    def pull():
        got = served.pull({"a": ids[::-7], "b": ids[::-7]})
        rows = np.stack([got["a"], got["b"]])
        by_parity = [np.unique(rows[:, ids[::-7] % 2 == parity]).tolist() for parity in (0, 1)]
        stored = served.table("b").contains(ids[:200]).sum()
        return got.version, by_parity, stored, len(served.table("a"))

    with pulling(pull) as results:
        for number in range(2, 10):
            version = publish(number)
            numbers[version] = number
            eventually(lambda version=version: results and results[-1][0] == version)
    for version, by_parity, stored, size in results:
        number = numbers[version]
        expected = [[0], [number]] if number % 2 else [[number], [0]]
        assert (by_parity, stored, size) == (expected, 100, 1000)


def test_tables_come_and_go_under_a_client_that_pulls(embedded, follow):
    trainer = embedded.open()
    for name in "stays", "changes", "goes":
        exact_table(trainer, name).assign([1, 2], ones(2, 2))
    trainer.checkpoint()
    follower = follow(embedded.path)
    served = follower.store

    def pull():
        got = served.pull({"stays": [1], "changes": [1, 2]})
        return got.version, got["changes"].tolist()

    expected = dict([pull()])
    with pulling(pull, threads=4) as results:
        for number, (dim, full) in enumerate([(2, False), (3, False), (3, True), (1, True)]):
            trainer.drop_table("changes")
            exact_table(trainer, "changes", dim).assign([2 - number % 2], ones(1, dim))
            exact_table(trainer, f"new{number}").push([number], ones(1, 2))
            if number == 1:
                trainer.drop_table("goes")
            newest = trainer.checkpoint(full=full)
            expected[newest.version] = trainer.table("changes").pull([1, 2]).tolist()
            follower.assert_reaches(newest)
    assert results
    assert all(rows == expected[version] for version, rows in results)
    with pytest.raises(embank.NotFoundError, match="'goes' is not in checkpoint"):
        served.pull({"goes": [1]})


def test_it_refuses_changes_but_finds_tables_that_exist(embedded, follow):
    trainer = trained(embedded.open())
    trainer.checkpoint()
    served = follow(embedded.path).store
    users = served.table("users")
    for change in [
        lambda: users.push([1], ones(1, 5)),
        lambda: users.assign([1], ones(1, 5)),
        lambda: users.remove([1]),
        lambda: served.push({}, dense={"bias": 1.0}),
        lambda: served.assign_dense({"bias": 1.0}),
        lambda: served.init_dense({"bias": 1.0}),
        lambda: served.drop_table("users"),
        lambda: served.create_table("other", 2),
        served.checkpoint,
        served.restore,
    ]:
        with refused(served, match="read-only"):
            change()
    with refused(served, match="dim"):
        served.create_table("tags", 4, optimizer=embank.Adagrad(lr=0.1), combiner="sum")
    tags = served.create_table("tags", 3, optimizer=embank.Adagrad(lr=0.1), combiner="sum")
    assert tags.spec.optimizer == trainer.table("tags").spec.optimizer
    assert served.version == trainer.version


def test_retrieve_gives_rows_and_no_slots(embedded, follow):
    trainer = trained(embedded.open())
    trainer.checkpoint()
    got = follow(embedded.path).store.table("users").retrieve(IDS)
    assert got.slots == {}
    assert_same_bits(got.rows, trainer.table("users").pull(IDS))


def test_min_version_waits_for_its_checkpoint_or_its_deadline(embedded, follow, connect):
    trainer = embedded.open()
    begin(trainer)
    first = trainer.checkpoint()
    follower = follow(embedded.path)
    wanted = train(trainer, 0, 2).version
    with pytest.raises(embank.TimeoutError, match=f"min_version {wanted}.* {first.version}$"):
        connect(follower, timeout=0.5).pull({"users": [1]}, min_version=wanted)
    assert follower.store.pull_dense(since=first.version) is None
    with ThreadPoolExecutor() as pool:
        rows = pool.submit(follower.store.pull, {"users": IDS}, min_version=wanted)
        dense = pool.submit(follower.store.pull_dense, since=first.version, min_version=wanted)
        let_it_arrive()
        trainer.checkpoint()
        assert rows.result().version == dense.result().version == wanted
    assert_same_bits(rows.result()["users"], trainer.table("users").pull(IDS))
    assert_same_bits(dense.result()["w"], trainer.pull_dense()["w"])


@pytest.mark.parametrize("full", [False, True], ids=["increment", "full"])
def test_a_split_pull_keeps_its_version_while_others_get_the_next(
    embedded, follow, proxy_for, connect, full
):
    """While the split pull lasts, the next checkpoint is served from on top of the old rows."""
    trainer = embedded.open()
    wide, ids = exact_table(trainer, dim=4096, device="cpu"), np.arange(2500)  # 41 MB
    wide.assign(ids[[0, -1]], ones(2, 4096))
    first = trained(trainer).checkpoint()
    follower = follow(embedded.path)
    proxy = proxy_for(follower)
    slow = connect(proxy)
    slow.table("t")
    wide.assign(ids[[0, -1]], 2 * ones(2, 4096))
    train(trainer, 8, 16).table("users").remove(IDS[::3])
    proxy.stall(["reply"])
    carried = proxy.carried
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(slow.pull, {"t": ids})
        eventually(lambda: proxy.carried > carried + 16_000)
        assert follower.store.version == first.version
        second = trainer.checkpoint(full=full)
        try:
            newer = follower.store.pull({"t": ids[[0, -1]]}, min_version=second.version)
            assert_reads_alike(follower.store, trainer)
            assert len(follower.store.table("users")) == len(trainer.table("users"))
            scanned = pool.submit(contents, follower.store.table("users"))
            let_it_arrive()
        finally:
            proxy.heal()
        older = pull.result()
    assert (older.version, older.newest_version) == (first.version, first.version)
    assert (older["t"][[0, -1]] == 1).all()
    assert (newer["t"] == 2).all()
    assert scanned.result() == without_slots(trainer)["rows"]["users"]
