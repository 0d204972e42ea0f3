"""While a node is dead, frozen or cut off: it is named, and what does not need it goes on."""

import json
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import SLACK, exact_table, let_it_arrive, ones, within
from cluster import NO_ANSWER, answered, states
from data_directory import PATIENCE, eventually
from support import run_embank

IDS = np.arange(60)
UPDATE = {"t": (IDS, ones(60, 2))}
OUTAGES = pytest.mark.parametrize("outage", ["dead", "frozen"])


@pytest.fixture
def cluster(new_cluster, connect):
    """At version 2, with -1 in the rows of IDS."""
    cluster = new_cluster(durable=True, proxies=True)
    table = exact_table(connect(cluster))
    table.push(*UPDATE["t"])
    assert (table.pull(IDS) == -1).all()
    return cluster


@pytest.fixture
def hasty(cluster, connect):
    """A client of node b whose calls take a second at most, and which has reached every node."""
    store = answered(lambda: connect(cluster["b"], timeout=1))
    answered(lambda: store.pull({"t": IDS}))
    return store


@OUTAGES
@pytest.mark.parametrize("name", "ac")
def test_pulls_that_do_not_need_the_node_go_on(cluster, connect, outage, name):
    old = connect(cluster["b"])
    old.pull({"t": IDS})
    ids = np.concatenate([node.ids(5) for node in cluster.nodes if node.name != name])
    with getattr(cluster[name], outage)():
        assert (old.pull({"t": ids})["t"] == -1).all()
        eventually(lambda: states(old)[name] == "down")
        for store in old, connect(cluster["b"]):
            assert (store.table("t").pull(ids) == -1).all()
            assert store.table("t").pull(ids[:0]).shape == (0, 2)


@OUTAGES
@pytest.mark.parametrize("name", "ac")
def test_calls_that_need_the_node_name_it_by_their_deadline(cluster, hasty, connect, outage, name):
    with getattr(cluster[name], outage)():
        for call in lambda: hasty.pull({"t": IDS}), lambda: hasty.push(UPDATE):
            with within(1 + SLACK), pytest.raises(NO_ANSWER, match=f"node '{name}'") as caught:
                call()
    assert caught.value.applied is False or name == "a"
    assert answered(caught.value.resolve) is None
    store = connect(cluster)
    assert store.push(UPDATE) == 3
    assert (store.table("t").pull(IDS) == -2).all()


@OUTAGES
def test_changes_that_do_not_touch_the_node_go_on(cluster, hasty, connect, outage):
    store = connect(cluster["b"])
    table, ids = store.table("t"), np.concatenate([cluster[name].ids(5) for name in "ab"])
    with getattr(cluster["c"], outage)():
        assert table.push(ids, ones(10, 2)) == 3
        with pytest.raises(NO_ANSWER):
            hasty.push(UPDATE)
        assert [table.push(ids, ones(10, 2)) for _ in range(20)] == list(range(4, 24))
        assert (table.pull(ids) == -22).all()
    got = store.pull({"t": cluster["c"].ids(5)})
    assert (got.version, got["t"].tolist(), table.steps) == (23, [[-1, -1]] * 5, 22)


@OUTAGES
@pytest.mark.parametrize("name", "ac")
def test_status_names_the_node(cluster, connect, outage, name):
    with getattr(cluster[name], outage)():
        store = connect(cluster["b"])
        eventually(lambda: states(store)[name] == "down")
        command = "status", cluster["b"].address, "--timeout", PATIENCE
        with ThreadPoolExecutor(2) as pool:
            text, as_json = pool.map(lambda more: run_embank(*command, *more), [[], ["--json"]])
    (down,) = (node for node in json.loads(as_json.stdout)["nodes"] if node["state"] == "down")
    assert (down["name"], bool(down["problem"])) == (name, True)
    assert any(down["address"] in line and "DOWN" in line for line in text.stdout.splitlines())
    eventually(lambda: set(states(store).values()) == {"up"})


def test_status_does_not_call_a_store_empty_that_no_node_serves(cluster, connect):
    cluster.kill()
    cluster["b"].start()
    assert connect(cluster["b"]).status()["version"] is None
    text = run_embank("status", cluster["b"].address).stdout
    assert ("not known" in text, "no tables" in text) == (True, False)


def test_the_lead_logs_who_goes_and_comes(cluster):
    def said(state):
        return re.search(f"node 'c'.* is {state}", cluster.lead.stderr())

    with cluster["c"].dead():
        eventually(lambda: said("down"))
    eventually(lambda: said("up"))


def test_a_node_that_has_not_joined_a_new_lead_is_not_up(cluster, connect):
    cluster["c"].uplink.sever()
    cluster.lead.restart()
    store = connect(cluster.lead)
    assert states(store)["c"] != "up"
    cluster["c"].uplink.heal()
    eventually(lambda: states(store)["c"] == "up")


def test_dense_parameters_are_spread_over_the_nodes(cluster, hasty, connect):
    names = [f"w{n}" for n in range(12)]
    store = connect(cluster["a"])
    store.init_dense(dict.fromkeys(names, ones(100_000)))
    assert all(node.front.carried > 400_000 for node in cluster.nodes)
    with cluster["c"].dead(), pytest.raises(NO_ANSWER, match="node 'c'"):
        hasty.pull_dense()
    assert store.pull_dense().keys() == set(names)


def test_connect_passes_over_a_dead_node(cluster):
    with cluster["c"].dead(), embank.connect([cluster[name].address for name in "cb"]) as store:
        assert store.version == 2


@pytest.mark.parametrize("name", "ac")
def test_a_short_freeze_is_only_a_delay(cluster, connect, name):
    store = connect(cluster["b"])
    with ThreadPoolExecutor(1) as pool:
        with cluster[name].frozen():
            pushing = pool.submit(store.push, UPDATE)
            let_it_arrive()
            assert not pushing.done()
        assert pushing.result() == 3
    assert (store.table("t").pull(IDS) == -2).all()


@pytest.mark.parametrize("partition", ["stall", "sever", "abandon"])
def test_a_node_that_is_cut_off_from_the_lead_never_serves_a_client_older_rows(
    cluster, hasty, connect, partition
):
    getattr(cluster["c"].uplink, partition)()
    assert (connect(cluster["b"]).table("t").pull(cluster["c"].ids(5)) == -1).all()
    try:
        version = hasty.push(UPDATE)
    except NO_ANSWER as error:
        version = answered(error.resolve)
    if version is not None:
        with within(1 + SLACK), pytest.raises(NO_ANSWER, match="node 'c'"):
            hasty.pull({"t": IDS})
    cluster["c"].uplink.heal()
    store = connect(cluster)
    assert store.push(UPDATE) == (version or 2) + 1
    assert (store.table("t").pull(IDS) == 1 - store.version).all()


def test_a_push_that_waits_for_a_node_to_join_is_not_logged_over_and_over(cluster, connect):
    exact_table(connect(cluster), "wide", dim=256).push(np.arange(6000), ones(6000, 256))
    cluster["c"].uplink.sever()
    cluster.lead.restart()
    table = answered(lambda: connect(cluster.lead, timeout=2).table("wide"))
    with pytest.raises(NO_ANSWER, match="node 'c'"):
        table.push(np.arange(6000), ones(6000, 256))
    assert max(node.log_bytes() for node in cluster.nodes) < 20 << 20  # A part has 2 MiB.
    assert connect(cluster.lead).table("wide").push(cluster["b"].ids(2), ones(2, 256)) == 5


@pytest.mark.parametrize("fault", ["cut_request", "cut_reply"])
@pytest.mark.parametrize("name", "ac")
def test_a_push_whose_connection_breaks_is_applied_once(cluster, connect, fault, name):
    store, proxy = connect(cluster["b"]), cluster[name].front
    store.pull({"t": IDS})
    for count, after in enumerate(range(0, 1200, 60), 1):
        getattr(proxy, fault)(after)
        while proxy.cuts < count:
            before = store.version
            assert store.push(UPDATE) == before + 1
    assert (store.table("t").pull(IDS) == 1 - store.version).all()


@OUTAGES
def test_a_checkpoint_names_the_node_that_is_down(cluster, connect, outage):
    store = connect(cluster["b"], timeout=5)
    with getattr(cluster["c"], outage)():
        eventually(lambda: states(store)["c"] == "down")
        with pytest.raises(embank.UnavailableError, match="node 'c'"):
            store.checkpoint()
        assert store.checkpoints() == []
    cluster.await_up()
    with embank.Checkpoint(connect(cluster).checkpoint()) as written:
        assert (written.table("t").pull(IDS) == -1).all()
