"""How nodes form a cluster, and where rows go."""

import itertools
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import exact_table, let_it_arrive, ones, scanned_ids, state
from cluster import free_address, owners, states
from history import begin, state_after, train, trained
from support import ROOT, Node, run_embank

ALL_UP = {"a": "up", "b": "up", "c": "up"}
TWO_NODES = """\
[[node]]
name = "first"
listen = "127.0.0.1:7555"
data_dir = "one"

[[node]]
name = "second"
listen = "127.0.0.1:7565"
data_dir = "two"
"""


def test_check_prints_every_node(config_file):
    result = run_embank("check", config_file(TWO_NODES))
    assert (result.returncode, result.stderr) == (0, "")
    assert all(word in result.stdout for word in ["first", "second", ":7555", ":7556", ":7565"])
    assert run_embank("check", config_file(result.stdout)).stdout == result.stdout


@pytest.mark.parametrize(
    ("right", "wrong", "word"),
    [
        ('"second"', '"first"', "first"),
        (":7565", ":7555", "127.0.0.1:7555"),
        (":7565", ":7556", "127.0.0.1:7556"),
        (":7565", ":0", "port"),
        ('data_dir = "two"', "", "data_dir"),
    ],
    ids=["name", "address", "the lead's peer", "port 0", "one data_dir"],
)
def test_check_refuses_nodes_that_cannot_work_together(config_file, right, wrong, word):
    path = config_file(TWO_NODES.replace(right, wrong))
    result = run_embank("check", path)
    assert (result.returncode, result.stdout) == (1, "")
    assert word in result.stderr.split(path.name, 1)[1]


def test_a_file_of_several_nodes_needs_a_name(new_cluster, config_file):
    cluster = new_cluster(start=False)
    path = config_file(cluster.config_for(cluster.lead))
    for flags, word in ([], "--node"), (["--node", "omega"], "omega"):
        result = run_embank("serve", path, *flags)
        assert (result.returncode > 0, result.stdout) == (True, "")
        assert word in result.stderr
    with pytest.raises(embank.InvalidArgumentError, match="node"):
        embank.open(config=path)


def test_the_example_file_runs(config_file, request):
    text = (ROOT / "configs/cluster.toml").read_text()
    path = config_file(re.sub(r"127\.0\.0\.1:\d+", lambda _: free_address(), text))
    for name in "cba":
        node = Node(path, "--node", name)
        request.addfinalizer(node.kill)
    with embank.connect(node.address) as store:
        store.table("users").push(np.arange(100), ones(100, 64))
        assert states(store) == ALL_UP
        assert store.checkpoint().path.startswith(str(path.parent / "data" / "checkpoints"))


@pytest.mark.parametrize("order", ["abc", "bac", "cba"])
def test_nodes_start_in_any_order(new_cluster, connect, order):
    cluster = new_cluster(durable=True, start=False)
    for first, end in (0, 4), (4, 8):
        for name in order:
            cluster[name].start()
        store = connect(cluster[order[0]])
        begin(store)
        assert state(train(store, first, end)) == state_after(end)
        cluster.kill()


def test_more_nodes_than_dense_parameters(new_cluster, connect):
    assert state(trained(connect(new_cluster(7, durable=True)))) == state_after(8)


@pytest.mark.parametrize("late", "ac")
def test_calls_wait_for_a_node_that_starts_late(new_cluster, late):
    cluster = new_cluster(start=False)
    for node in cluster.nodes:
        if node.name != late:
            node.start()

    def work():
        with embank.connect(cluster["b"].address, timeout=60) as store:
            return exact_table(store).push(np.arange(100), ones(100, 2))

    with ThreadPoolExecutor(1) as pool:
        working = pool.submit(work)
        let_it_arrive()
        assert not working.done()
        cluster[late].start()
        assert working.result() == 2


def test_status_lists_the_nodes_through_any_of_them(new_cluster, connect):
    cluster = new_cluster(start=False)
    for shards, node in enumerate(cluster.nodes, 1):
        node.keys["shards"] = shards
    table = exact_table(connect(cluster.start()))
    table.push(np.arange(500), ones(500, 2))
    for node in cluster.nodes:
        status = connect(node).status()
        assert [
            (each["name"], each["address"], each["lead"], each["state"], each["problem"])
            for each in status["nodes"]
        ] == [(each.name, each.address, each is cluster.lead, "up", None) for each in cluster.nodes]
        assert [each["shards"] for each in status["nodes"]] == [1, 2, 3]
        assert (status["version"], status["tables"]["t"]["rows"]) == (2, 500)
    printed = run_embank("status", cluster.address).stdout
    assert all(node.address in printed for node in cluster.nodes)


def test_rows_are_spread_by_their_hash_and_shards_count_per_node(new_cluster, connect):
    cluster = new_cluster(start=False)
    cluster["b"].keys["shards"] = 5
    store, ids = connect(cluster.start()), np.arange(-1500, 1500)
    assert exact_table(store, "default").num_shards == 2 + 5 + 2
    table = exact_table(store, shards=1)
    for name in store.tables():
        store.table(name).push(ids, ones(len(ids), 2))
        assert sorted(scanned_ids(store.table(name))) == ids.tolist()
    assert [sorted(scanned_ids(table, shard=shard)) for shard in range(table.num_shards)] == [
        ids[owners(ids, 3) == node].tolist() for node in range(3)
    ]


def test_a_table_is_usable_through_every_node_once_it_is_created(new_cluster, connect):
    stores = [connect(node) for node in new_cluster().nodes]
    for dim, (creator, user) in enumerate(list(itertools.permutations(stores, 2)) * 3, 1):
        exact_table(creator, dim=dim)
        user.table("t").push(np.arange(50), ones(50, dim))
        assert (user.table("t").pull(np.arange(50)) == -1).all()
        creator.drop_table("t")
        with pytest.raises(embank.NotFoundError):
            user.table("t")


def test_tables_of_the_file_are_created_once(new_cluster, connect):
    cluster = new_cluster(config='[tables.t]\ndim = 2\ninitializer = "ones"\n', durable=True)
    for _ in range(2):
        store = connect(cluster)
        assert (store.version, store.tables()) == (1, ["t"])
        assert (store.table("t").pull(np.arange(50)) == 1).all()
        cluster.kill()
        cluster.start()


def test_rows_go_straight_to_their_owner(new_cluster, connect):
    cluster = new_cluster(proxies=True)
    table, ids = exact_table(connect(cluster["b"]), dim=1024), cluster["c"].ids(2000)
    table.push(ids, ones(2000, 1024))
    assert (table.pull(ids) == -1).all()
    elsewhere = sum(proxy.carried for proxy in cluster.proxies() if proxy is not cluster["c"].front)
    assert cluster["c"].front.carried > 2 * 2000 * 4096 > 20 * elsewhere
