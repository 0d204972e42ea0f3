"""Clients follow an alter or a rename, with no error and no lost or doubled push."""

import itertools
import json
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import contents, exact_table, ones, refused, state
from cluster import sync
from data_directory import eventually
from stock_connection import EXACT, part

IDS = np.arange(60)
# None of these changes what a push of small whole numbers does to the ids above.
HARMLESS = [
    {"combiner": "sum"},
    {"max_rows": 4096},
    {"vocabulary_size": 100, "ttl_steps": 10**6},
    {"optimizer": embank.SGD(1.0, flavor="tensorflow"), "max_rows": None},
    {"combiner": "mean", "vocabulary_size": None, "ttl_steps": None},
    {"optimizer": embank.SGD(1.0)},
]


@pytest.fixture(params=["shared_node", "shared_cluster"])
def pair(request, connect):
    """Two clients of a store that has no tables."""
    server = request.getfixturevalue(request.param)
    mine, other = connect(server), connect(server)
    for name in mine.tables():
        mine.drop_table(name)
    return mine, other


def assert_pushed(table, times):
    assert (table.pull(IDS) == -times).all()
    assert table.steps == times


def alter_meanwhile(table, workers):
    """Calls each worker again and again while the table is altered. Gives the counts of calls."""
    counts, done = [0] * len(workers), threading.Event()

    def work(number):
        while not done.is_set():
            workers[number]()
            counts[number] += 1

    with ThreadPoolExecutor(len(workers)) as pool:
        futures = [pool.submit(work, number) for number in range(len(workers))]
        try:
            for _ in range(3):
                so_far = max(counts)
                eventually(lambda n=so_far: min(counts) > n or any(f.done() for f in futures))
                for options in HARMLESS:
                    table.alter(**options)
        finally:
            done.set()
        for future in futures:
            future.result()
    return counts


def training(store):
    table = store.table("t")
    shards = table.num_shards

    def step():
        rows = table.pull(IDS)
        assert (rows[:, 0] == rows[:, 1]).all()
        table.push(IDS, ones(60, 2))

    def step_in_background():
        futures = [table.push(IDS, ones(60, 2), wait=False) for _ in range(4)]
        for future in futures:
            future.result()

    def look():
        table.assign([70], ones(1, 2))
        assert table.retrieve([70]).rows.tolist() == [[1, 1]]
        table.remove([70])
        assert table.num_shards == shards

    return [step, step_in_background, look]


def test_threads_train_through_their_own_clients_alters(shared_store):
    table = exact_table(shared_store)
    steps, bursts, _ = alter_meanwhile(table, training(shared_store))
    assert_pushed(table, steps + 4 * bursts)


def test_training_goes_on_through_another_clients_alters(pair):
    mine, other = pair
    steps, bursts, _ = alter_meanwhile(exact_table(other), training(mine))
    assert_pushed(mine.table("t"), steps + 4 * bursts)


@pytest.mark.parametrize("size", [1, 3])
def test_a_stock_client_that_gives_only_names_notices_nothing(size, new_cluster, connect, dial):
    nodes = new_cluster(size)
    table, pusher, puller = exact_table(connect(nodes)), dial(nodes), dial(nodes)
    client, numbers = pusher.ok("hello")["client"], itertools.count(1)

    def push():
        change = {"client": client, "sequence": next(numbers)}
        pusher.ok("push", change=change, tables=[part(IDS, ones(60, 2))])

    pushes, _ = alter_meanwhile(table, [push, lambda: puller.pull(IDS)])
    assert_pushed(table, pushes)


def test_each_call_follows_an_alter_that_its_client_has_not_heard_of(pair):
    mine, other = pair
    table = exact_table(mine, vocabulary_size=10)
    theirs = other.table("t")
    theirs.alter(vocabulary_size=None)
    table.push([50], ones(1, 2))
    # A member may answer a read from before the alter, unless the reader has seen its version.
    assert theirs.alter(combiner="sum") == mine.version
    assert table.pull(embank.Bags([50, 50], [0, 2])).tolist() == [[-2, -2]]
    theirs.alter(optimizer=embank.Adagrad(0.5))
    table.assign([1], ones(1, 2), {"accumulator": 3 * ones(1, 2)})
    assert theirs.alter(optimizer=embank.Adam()) == mine.version
    assert table.retrieve([1]).slots.keys() == {"m", "v"}
    theirs.alter(dtype=np.float16)
    table.remove([1])
    theirs.alter(vocabulary_size=51)
    with refused(other, match="vocabulary"):
        table.push([51], ones(1, 2), wait=False).result()
    assert contents(table).keys() == {50}


def test_a_background_push_counts_its_duplicates_for_a_new_admit_after(pair):
    mine, other = pair
    table = exact_table(mine)
    other.table("t").alter(admit_after=3)
    table.push(np.concatenate([IDS, IDS, IDS[::2]]), ones(150, 2), wait=False).result()
    assert table.contains(IDS).tolist() == [True, False] * 30


def test_a_background_push_does_not_go_to_another_table_of_its_name(pair):
    mine, other = pair
    table = exact_table(mine)
    other.rename_table("t", "old")
    exact_table(other)
    with refused(other, embank.NotFoundError):
        table.push([1], ones(1, 2), wait=False).result()


@pytest.mark.parametrize("wait", [True, False])
def test_an_own_lr_lasts_until_the_optimizer_is_altered(pair, wait):
    mine, other = pair
    exact_table(other)
    mine.create_table("t", 2, optimizer=embank.SGD(8))

    def step_of(store, name):
        before = store.table(name).pull([1])[0, 0] if wait else other.table(name).pull([1])[0, 0]
        store.push({name: ([1], ones(1, 2))}, wait=wait)
        store.flush()
        return before - other.table(name).pull([1])[0, 0]

    def copy_of(store):
        return pickle.loads(pickle.dumps(store))

    other.table("t").alter(combiner="sum")
    assert step_of(mine, "t") == step_of(copy_of(mine), "t") == 8
    other.rename_table("t", "u")
    assert step_of(mine, "u") == step_of(copy_of(mine), "u") == 8
    other.table("u").alter(optimizer=embank.SGD(2))
    assert step_of(mine, "u") == step_of(copy_of(mine), "u") == 2
    other.table("u").alter(optimizer=embank.SGD(4))
    assert mine.table("u").lr == 4


def test_altering_to_the_stored_optimizer_keeps_the_callers_own_lr(pair):
    mine, _ = pair
    exact_table(mine)
    table = mine.create_table("t", 2, optimizer=embank.SGD(8))
    table.alter(optimizer=embank.SGD(1))
    assert table.lr == pickle.loads(pickle.dumps(table)).lr == 8


@pytest.mark.parametrize("renames", [False, True])
def test_the_version_of_the_latest_pull_stays_with_the_table(serve, connect, renames):
    node = serve("[training]\nmax_staleness = 0")
    mine, other = connect(node), connect(node)
    exact_table(mine).pull([1])
    other.table("t").push([1], ones(1, 2))
    other.rename_table("t", "u") if renames else other.table("t").alter(combiner="sum")
    with refused(other, embank.StalePushError):
        mine.push({"u" if renames else "t": ([1], ones(1, 2))})


@pytest.mark.parametrize("size", [1, 3])
def test_a_push_that_waits_for_its_round_joins_it_after_an_alter(size, new_cluster, connect):
    nodes = new_cluster(size, sync(2))
    first, second = (exact_table(connect(nodes, rank=rank)) for rank in range(2))
    for options in HARMLESS:
        first.pull(IDS), second.pull(IDS)
        waiting = first.push(IDS, ones(60, 2), wait=False)
        eventually(lambda: second.store.status()["waiting_pushes"] == 1)
        second.alter(**options)
        assert second.push(IDS, 0 * ones(60, 2)) == waiting.result()
    assert_pushed(first, len(HARMLESS))


def test_a_scan_that_meets_an_alter_says_to_scan_again(shared_store):
    table = exact_table(shared_store, shards=2)
    table.push(IDS, ones(60, 2))
    pages = table.scan()
    next(pages)
    table.alter(combiner="sum")
    with pytest.raises(embank.UnavailableError, match="altered during the scan: scan again"):
        list(pages)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"dim": 3}, "dim cannot be altered"),
        ({"seed": 3}, "seed cannot be altered"),
        ({"name": "u"}, "rename_table"),
        ({"max_row": 3}, "max_row.*max_rows"),
        ({"optimizer": None}, "optimizer is no limit"),
        ({"optimizer": embank.Adam}, "instance"),
        ({"ttl_steps": 0}, "ttl_steps"),
        ({"dtype": np.int8}, "dtype"),
        ({}, "needs one or more"),
    ],
    ids=str,
)
def test_a_bad_alter_is_refused_and_names_the_option(shared_store, options, text):
    table = exact_table(shared_store)
    with refused(shared_store, match=f"'t'.*{text}"):
        table.alter(**options)


def test_a_rename_keeps_everything_but_the_name(shared_store):
    table = shared_store.create_table("t", 2, optimizer="adam")
    exact_table(shared_store, "taken")
    table.push(IDS, ones(60, 2))
    before, untrained = contents(table), table.pull([99])
    for old, new, error in [
        ("t", "taken", embank.InvalidArgumentError),
        ("t", "", embank.InvalidArgumentError),
        ("absent", "u", embank.NotFoundError),
    ]:
        with refused(shared_store, error):
            shared_store.rename_table(old, new)
    assert shared_store.rename_table("t", "u") == shared_store.version
    renamed = shared_store.table("u")
    assert (contents(renamed), renamed.steps) == (before, 1)
    assert (renamed.pull([99]) == untrained).all()
    with pytest.raises(embank.NotFoundError, match="renamed to 'u'"):
        table.pull([1])


def change_a_lot(store):
    table = store.create_table("t", 2, optimizer=embank.SGD(1.0))
    table.push(IDS, ones(60, 2))
    store.checkpoint()
    table.alter(optimizer=embank.Adam(0.5), dtype="bfloat16", max_rows=2048)
    table.push(IDS[::2], ones(30, 2))
    store.rename_table("t", "u")
    store.table("u").push(IDS[::3], ones(20, 2))
    return state(store), store.table("u").spec


@pytest.mark.parametrize("end", ["crash", "stop"])
def test_alters_and_renames_outlive_the_process(directory, end):
    expected = change_a_lot(directory.open())
    getattr(directory, end)()
    store = directory.open()
    assert (state(store), store.table("u").spec) == expected


def test_a_cluster_replays_alters_and_renames(new_cluster, connect):
    cluster = new_cluster(3, durable=True)
    expected = change_a_lot(connect(cluster))
    cluster.kill()
    store = connect(cluster.start())
    assert (state(store), store.table("u").spec) == expected


def test_a_followers_clients_follow_too_and_cannot_change_tables(embedded, follow):
    store = embedded.open()
    table = exact_table(store)
    table.push(IDS, ones(60, 2))
    store.checkpoint()
    follower = follow(embedded.path / "checkpoints")
    served = follower.store.table("t")
    table.alter(dtype="float16", combiner="sum")
    follower.assert_reaches(store.checkpoint())
    assert served.pull(embank.Bags([1, 2], [0, 2])).tolist() == [[-2, -2]]
    store.rename_table("t", "u")
    follower.assert_reaches(store.checkpoint())
    for reader in follower.store.table("u"), store.at().table("u"):
        with pytest.raises(embank.InvalidArgumentError, match="read-only"):
            reader.alter(combiner="mean")
        with pytest.raises(embank.InvalidArgumentError, match="read-only"):
            reader.store.rename_table("u", "v")


def test_a_stock_client_alters_and_renames_and_the_log_says_so(serve_logged, dial):
    node = serve_logged()
    client = dial(node)
    old = client.ok("createTable", table="t", spec=json.dumps(EXACT))["table"]
    client.ok("alterTable", table="t", options='{"combiner":\n"sum"}')
    client.refused("pull", "notFound", tables=[part([1], tableId=old["id"])])
    assert "'t'" in client.refused("alterTable", table="t", options="[")
    client.ok("renameTable", table="t", newName="u")
    (new,) = client.ok("describe", tables=["u"])["tables"]
    assert new["origin"] == old["id"] != new["id"]
    assert json.loads(new["spec"])["combiner"] == "sum"
    assert """altered table 't' with {"combiner":\\x0a"sum"} at version 2""" in node.log()
    assert "renamed table 't' to 'u' at version 3" in node.log()
