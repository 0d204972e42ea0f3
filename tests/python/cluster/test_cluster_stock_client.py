"""A pycapnp client does no routing: any node takes any call."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from checks import contents, let_it_arrive
from data_directory import settings
from stock_connection import EXACT, float32s, numbers, part

IDS = np.arange(60)
EVERYWHERE = part(IDS, np.ones((60, 2)))


@pytest.fixture
def cluster(new_cluster):
    return new_cluster(config=settings(limits={"max_push_bytes": "1MiB"}), durable=True)


@pytest.fixture
def lines(cluster, dial):
    """lines(names) gives connections to those nodes, of a store at version 1 with one table."""

    def start(names):
        connections = [dial(cluster[name]) for name in names]
        connections[0].ok("createTable", table="t", spec=json.dumps(EXACT))
        return connections

    return start


def test_every_node_serves_the_rows_of_all(lines):
    connections = lines("abc")
    for count, line in enumerate(connections, 1):
        assert line.ok("push", tables=[part(IDS, np.repeat(IDS, 2))])["version"] == 1 + count
        for reader in connections:
            assert reader.pull(IDS[::-1]) == np.repeat(-count * IDS[::-1], 2).tolist()


def test_the_other_verbs(lines):
    a, b, c = lines("abc")
    b.ok("assign", tables=[part(IDS, np.repeat(IDS, 2))], steps=9)
    c.ok("remove", tables=[part(IDS[::2])])
    assert a.ok("contains", tables=[part(IDS)])["tables"][0]["present"] == b"\0\1" * 30
    assert numbers(b.ok("retrieve", tables=[part(IDS)])["tables"][0]["rows"])[::2] == [
        id_ * (id_ % 2) for id_ in IDS
    ]
    (info,) = b.ok("describe", everything=True, usage=True)["tables"]
    assert (info["steps"], len(info["shards"])) == (9, 6)
    assert sum(shard["rows"] for shard in info["shards"]) == 30
    found = b""
    for shard in range(6):
        reply = {"cursor": 0}
        while (reply := c.ok("scan", table="t", shard=shard, cursor=reply["cursor"]))["cursor"]:
            found += reply["rows"]["ids"]
        found += reply["rows"]["ids"]
    assert sorted(np.frombuffer(found, "<i8")) == IDS[1::2].tolist()


def test_dense_parameters_of_all_nodes(lines):
    b, c = lines("bc")
    dense = [{"name": f"w{n}", "shape": [1], "values": float32s([n])} for n in range(9)]
    b.ok("initDense", dense=dense, optimizer=json.dumps({"kind": "sgd", "lr": 2.0}))
    c.ok("push", dense=dense)
    got = b.ok("pullDense")["dense"]
    assert [(each["name"], numbers(each["values"])) for each in got] == [
        (f"w{n}", [-n]) for n in range(9)
    ]


def test_it_gets_the_same_bits_as_our_client(cluster, lines, connect):
    (line,) = lines("c")
    spec = {"dim": 5, "optimizer": {"kind": "adam"}, "dtype": "bfloat16", "seed": 1}
    for name in "theirs", "ours":
        line.ok("createTable", table=name, spec=json.dumps(spec))
    random = np.random.default_rng(0)
    ids, grads = random.zipf(1.3, 2000) % 50, random.standard_normal((2000, 5), np.float32)
    line.ok("push", tables=[part(ids, grads, "theirs")])
    store = connect(cluster)
    store.table("ours").push(ids, grads)
    assert contents(store.table("theirs")) == contents(store.table("ours"))


def test_a_change_that_is_repeated_through_other_nodes_is_applied_once(cluster, lines, dial):
    connections = lines("abc")
    change = {"client": connections[1].ok("hello")["client"], "sequence": 1}
    for line in connections[::-1]:
        assert line.ok("push", change=change, tables=[EVERYWHERE])["version"] == 2
    cluster.kill()
    line = dial(cluster.start())
    assert line.ok("push", change=change, tables=[EVERYWHERE])["version"] == 2
    assert line.pull(IDS) == [-1] * 120


def test_a_change_that_is_being_routed_stays_resolved_when_the_lead_restarts(cluster, lines):
    a, b = lines("ab")
    change = {"client": b.ok("hello")["client"], "sequence": 1}
    with ThreadPoolExecutor(1) as pool:
        cluster["c"].kill()
        pushing = pool.submit(b.call, "push", change=change, tables=[EVERYWHERE])
        let_it_arrive()
        assert not a.ok("resolve", change=change)["applied"]
        cluster.lead.kill()
        cluster.start()
        assert not pushing.result()["applied"]
    assert b.pull(IDS) == [0] * 120


def test_a_resolved_change_stays_so_once_a_checkpoint_has_cut_the_log(cluster, lines, connect):
    (b,) = lines("b")
    change = {"client": b.ok("hello")["client"], "sequence": 1}
    assert not b.ok("resolve", change=change)["applied"]
    connect(cluster).checkpoint()
    cluster.lead.restart()
    assert "aborted" in b.refused("push", "timeout", change=change, tables=[EVERYWHERE])


def test_a_split_change_is_one_change(lines):
    b, c = lines("bc")
    b.ok("beginSplit", bytes=3 * 60 * 16)
    for _ in range(2):
        b.ok("addParts", tables=[EVERYWHERE])
    assert c.pull(IDS) == [0] * 120
    assert b.ok("push", tables=[EVERYWHERE], split=True)["version"] == 2
    assert c.pull(IDS) == [-3] * 120


def test_checkpoint_and_restore(lines):
    b, c = lines("bc")

    def finish(line, method, job):
        reply = line.ok(method, job=job)
        while reply["state"] != "done":
            reply = line.ok("awaitJob", job=job)
        return reply["checkpoint"]

    b.ok("push", tables=[EVERYWHERE])
    written = finish(b, "checkpoint", 1)
    assert c.ok("checkpoints")["checkpoints"] == [written]
    b.ok("push", tables=[EVERYWHERE])
    assert finish(c, "restore", 2) == written
    assert (b.version(), b.pull(IDS)) == (2, [-1] * 120)


def test_a_node_that_is_down_is_named(cluster, lines):
    (line,) = lines("b")
    with cluster["c"].dead():
        for method, tables in ("pull", [part(IDS)]), ("push", [EVERYWHERE]):
            status = line.call(method, context={"timeoutMillis": 500}, tables=tables)["status"]
            assert status["error"] in ("unavailable", "timeout")
            assert "node 'c'" in status["message"]
        assert line.pull(cluster["a"].ids(1)) == [0, 0]
    cluster.await_up()
    assert line.ok("push", tables=[EVERYWHERE])["version"] == 2
