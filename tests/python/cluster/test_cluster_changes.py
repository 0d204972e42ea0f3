"""Changes that span nodes: the same bits as on one, whole or not at all, and in order."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
import history
from checks import (
    DTYPES,
    OPTIMIZERS,
    assert_same_bits,
    exact_table,
    let_it_arrive,
    noise,
    ones,
    refused,
    state,
)
from cluster import Cluster
from data_directory import settings

IDS = np.arange(60)  # Some on every node.
UPDATE = {"t": (IDS, ones(60, 2))}


@pytest.fixture(scope="module")
def clusters(tmp_path_factory):
    """Clusters of one, two and three nodes. The tests that use them leave no tables."""
    with contextlib.ExitStack() as stack:
        made = [Cluster(tmp_path_factory.mktemp("cluster"), size) for size in (1, 2, 3)]
        yield [stack.enter_context(contextlib.closing(cluster)).start() for cluster in made]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_rows_have_the_same_bits_on_any_number_of_nodes(clusters, connect, name, dtype):
    with embank.open() as reference:
        expected = history.training_bits(reference, OPTIMIZERS[name], dtype, shards=1)
    for cluster in clusters:
        same = history.training_bits(connect(cluster), OPTIMIZERS[name], dtype, None) == expected
        assert same, f"{len(cluster.nodes)} nodes differ from one embedded shard"


@pytest.mark.parametrize("size", [2, 3])
@pytest.mark.parametrize(("name", "dtype"), list(zip(OPTIMIZERS, DTYPES * 2, strict=True)))
def test_a_history_of_every_kind_of_change_gives_the_same_store(
    new_cluster, connect, size, name, dtype
):
    options = {"optimizer": OPTIMIZERS[name], "dtype": dtype}
    store = history.trained(connect(new_cluster(size)), 24, **options)
    assert state(store) == history.state_after(24, **options)


def test_a_node_counts_the_steps_that_pass_it_by(new_cluster, connect):
    """Adam and stochastic rounding both depend on the step."""
    cluster = new_cluster()

    def train(store):
        table = store.create_table("t", 7, optimizer=OPTIMIZERS["adam"], dtype="bfloat16")
        store.init_dense({f"w{n}": noise(n, 3) for n in range(9)}, optimizer=OPTIMIZERS["adam"])
        for step, name in enumerate("aabacccbbaac"):
            if step == 6:
                table.assign(cluster["a"].ids(1), ones(1, 7), steps=1000)
                table.push([], ones(0, 7))
            rows = cluster[name].ids(4), noise(step, 4, 7)
            store.push({"t": rows}, dense={f"w{step % 9}": noise(step, 3)})
        return state(store), list(store.pull_dense())

    with embank.open() as reference:
        assert train(connect(cluster)) == train(reference)


@pytest.mark.parametrize("name", "abc")
def test_a_part_that_one_node_refuses_stops_the_whole_push(new_cluster, connect, name):
    cluster = new_cluster(config=settings(limits={"max_push_bytes": "64KiB"}))
    store, own = connect(cluster), cluster[name].ids(5000)
    exact_table(store)
    exact_table(store, "u")
    store.init_dense({f"w{n}": ones(2) for n in range(9)})
    dense = {f"w{n}": ones(2) for n in range(9)}
    for bad, error in [
        ({"u": (own[:1], [[1, np.nan]])}, embank.InvalidArgumentError),
        ({"u": (own[[0, 0]], 3e38 * ones(2, 2))}, embank.InvalidArgumentError),
        ({"u": (own, ones(5000, 2))}, embank.InvalidArgumentError),
        ({"absent": (own[:1], ones(1, 2))}, embank.NotFoundError),
    ]:
        with refused(store, error):
            store.push(UPDATE | bad, dense=dense)
    with refused(store, match="w4"):
        store.push(UPDATE, dense=dense | {"w4": ones(3)})
    assert store.push(UPDATE, dense=dense) == 4


def test_max_push_bytes_bounds_the_whole_push(new_cluster, connect):
    store = connect(new_cluster(config=settings(limits={"max_push_bytes": "64KiB"})))
    table = exact_table(store)
    with refused(store, match="max_push_bytes"):
        table.push(np.arange(6000), ones(6000, 2))


def test_a_change_whose_part_on_one_node_takes_several_messages(new_cluster, connect):
    cluster = new_cluster()
    store, ids = connect(cluster), np.concatenate([cluster["c"].ids(9000), cluster["a"].ids(1)])
    table, rows = exact_table(store, "wide", dim=1024), noise(0, len(ids), 1024)  # 35 MiB
    exact_table(store)
    store.init_dense({"w": rows}, optimizer=embank.SGD(lr=1))
    assert table.assign(ids, 3 * rows) == 4
    assert store.push({"wide": (ids, rows)} | UPDATE, dense={"w": rows}) == 5
    assert_same_bits(table.pull(ids), 3 * rows - rows)
    assert not store.pull_dense()["w"].any()
    elsewhere = {"t": (cluster["b"].ids(1), ones(1, 2))}
    assert store.push(elsewhere | {"wide": [(ids, rows), ([], rows[:0])]}) == 6


def test_pushes_in_flight_keep_their_order_across_nodes(new_cluster, connect):
    cluster = new_cluster()
    store = connect(cluster)
    table = exact_table(store, dim=64)
    batches = [cluster["c"].ids(3000), cluster["a"].ids(1), IDS, cluster["b"].ids(2)] * 25
    futures = [table.push(ids, ones(len(ids), 64), wait=False) for ids in batches]
    assert table.assign(IDS, ones(60, 64)) == 102
    assert [future.result() for future in futures] == list(range(2, 102))
    assert (table.pull(IDS) == 1).all()


def test_clients_of_all_nodes_lose_no_push_and_read_their_own(new_cluster, connect):
    stores = [connect(node) for node in new_cluster().nodes * 2]
    exact_table(stores[0])

    def work(store):
        versions = []
        for _ in range(50):
            versions.append(store.push(UPDATE))
            got = store.pull({"t": IDS})
            held = 1 - got["t"]  # The version that each row is from.
            assert versions[-1] <= got.version <= held.min() <= held.max() <= got.newest_version
        return versions

    with ThreadPoolExecutor(len(stores)) as pool:
        versions = [version for each in pool.map(work, stores) for version in each]
    assert sorted(versions) == list(range(2, 302))
    assert (stores[0].pull({"t": IDS}, min_version=301)["t"] == -300).all()


def test_min_version_waits_on_a_node_that_the_change_does_not_touch(new_cluster, connect):
    cluster = new_cluster()
    reader, table = connect(cluster["a"]), exact_table(connect(cluster["b"]))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(reader.pull, {"t": cluster["c"].ids(1)}, min_version=2)
        let_it_arrive()
        assert not waiting.done()
        table.push(cluster["b"].ids(1), ones(1, 2))
        assert waiting.result().version == 2


def test_one_of_the_clients_that_race_to_init_dense_wins_on_every_node(new_cluster, connect):
    stores = [connect(node) for node in new_cluster().nodes]

    def init(number):
        return stores[number].init_dense({f"w{n}": number * ones(2) for n in range(9)})

    with ThreadPoolExecutor(3) as pool:
        won = list(pool.map(init, range(3)))
    assert sorted(won) == [False, False, True]
    for store in stores:
        assert [each.tolist() for each in store.pull_dense().values()] == [
            [won.index(True)] * 2
        ] * 9


def test_pull_dense_since_gives_all_parameters_if_one_changed(new_cluster, connect):
    store = connect(new_cluster())
    names = [f"w{n}" for n in range(9)]
    store.init_dense(dict.fromkeys(names, ones(2)))
    exact_table(store)
    for name in names:
        before = store.push(UPDATE)
        assert store.pull_dense(since=before - 1) is None
        store.push({}, dense={name: ones(2)})
        assert list(store.pull_dense(since=before)) == names


def test_staleness_counts_the_steps_taken_on_other_nodes(new_cluster, connect):
    cluster = new_cluster(config=settings(training={"max_staleness": 1}))
    slow, fast = exact_table(connect(cluster["c"])), exact_table(connect(cluster["b"]))
    ours, theirs = cluster["c"].ids(1), cluster["b"].ids(1)
    slow.pull(ours)
    fast.push(theirs, ones(1, 2))
    fast.push(theirs, ones(1, 2))
    with refused(fast.store, embank.StalePushError, "'t'"):
        slow.push(IDS, ones(60, 2))
    slow.store.pull({"t": ours}, min_version=3)
    assert slow.push(IDS, ones(60, 2)) == 4


def test_modulation_gives_every_node_the_same_lr(new_cluster, connect):
    cluster = new_cluster(config=settings(training={"staleness_modulation": True}))
    store = connect(cluster)
    table = exact_table(store)
    for _ in range(4):
        table.push(cluster["a"].ids(100)[-1:], ones(1, 2))
    store.push(UPDATE, base_version=1)
    assert (table.pull(IDS) == -0.25).all()
