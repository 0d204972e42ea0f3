"""Nodes that come back: from their logs with nothing lost, or from a checkpoint, and say so."""

from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

import embank
from checks import exact_table, let_it_arrive, ones, state
from cluster import states
from data_directory import PATIENCE, eventually, settings, versions
from history import change, state_after, train, trained

IDS = np.arange(60)
UPDATE = {"t": (IDS, ones(60, 2))}


def kill_and_start(cluster, names):
    for name in names:
        cluster[name].kill()
    cluster.start()


@pytest.mark.parametrize(
    ("durability", "names"),
    [*(("log", names) for names in ["a", "b", "bc", "ac", "abc"]), ("fsync", "abc")],
)
def test_killed_nodes_replay_their_logs(new_cluster, connect, durability, names):
    cluster = new_cluster(config=settings(storage={"durability": durability}), durable=True)
    store = trained(connect(cluster))
    kill_and_start(cluster, names)
    assert state(train(store, 8, 12)) == state_after(12)
    store.checkpoint()
    train(store, 12, 20)
    for _ in range(2):
        kill_and_start(cluster, names)
    assert state(train(store, 20, 24)) == state_after(24)


@pytest.mark.parametrize("name", "ac")
def test_calls_wait_while_a_node_is_away(new_cluster, connect, name):
    cluster = new_cluster(durable=True)
    store = connect(cluster[name], timeout=PATIENCE)
    exact_table(store).push(*UPDATE["t"])
    with ThreadPoolExecutor(2) as pool:
        with cluster[name].dead():
            pushing = pool.submit(lambda: [store.push(UPDATE, wait=False) for _ in range(20)])
            pulling = pool.submit(store.pull, {"t": IDS})
            let_it_arrive()
            assert not pulling.done()
        assert [future.result() for future in pushing.result()] == list(range(3, 23))
        assert (pulling.result()["t"] <= -1).all()
    assert (store.table("t").pull(IDS) == -21).all()


@pytest.mark.parametrize("killed", ["c", "ac"])
def test_a_push_that_a_node_prepared_but_never_heard_of_again_is_applied(
    new_cluster, connect, killed
):
    cluster = new_cluster(durable=True, proxies=True)
    store = connect(cluster["b"], timeout=PATIENCE)
    table = exact_table(store)
    table.pull(IDS)
    cluster["c"].uplink.stall()
    pushing = store.push(UPDATE, wait=False)
    let_it_arrive()
    for name in killed:
        cluster[name].kill()
    cluster["c"].uplink.sever()
    cluster["c"].uplink.heal()
    cluster.start()
    assert pushing.result() == store.version == 2
    assert (table.pull(IDS) == -1).all()


@pytest.fixture
def straddling(new_cluster, connect):
    """Two pushes were in flight. One took version 2, and the lead restarted. The other waits."""
    cluster = new_cluster(durable=True, proxies=True)
    store = connect(cluster["b"], timeout=PATIENCE)
    table = exact_table(store)
    table.pull(IDS)
    with cluster.lead.frozen():
        first = table.push(cluster["b"].ids(1), ones(1, 2), wait=False)
        cluster["c"].front.stall()
        second = table.push(cluster["c"].ids(1), ones(1, 2), wait=False)
    assert first.result() == 2
    cluster.lead.restart()
    return cluster, table, second


def test_a_client_reads_its_push_that_was_in_flight_across_a_restart(straddling):
    cluster, table, pushing = straddling
    let_it_arrive()
    cluster["c"].uplink.stall(["reply"])
    cluster["c"].front.heal()
    with ThreadPoolExecutor(1) as pool:
        pulling = pool.submit(lambda: (pushing.result(), table.pull(cluster["c"].ids(1)).tolist()))
        wait([pulling], timeout=0.5)
        cluster["c"].uplink.heal()
        assert pulling.result() == (3, [[-1, -1]])


def test_a_client_is_told_if_its_push_that_was_in_flight_across_a_restart_is_lost(
    straddling, connect
):
    cluster, table, pushing = straddling
    other = connect(cluster.lead)
    assert other.checkpoint().version == 2
    cluster["c"].front.heal()
    assert pushing.result() == 3
    other.restore(force=True)
    with pytest.raises(embank.RolledBackError):
        table.pull(IDS)


def test_a_node_catches_up_with_what_it_missed_also_from_a_new_lead(new_cluster, connect):
    cluster = new_cluster(durable=True)
    store, ids = connect(cluster["b"]), cluster["b"].ids(3)
    table = store.create_table("t", 2, optimizer="adam")
    with cluster["c"].dead():
        for _ in range(300):
            table.push(ids, ones(3, 2))
        cluster.lead.restart()
    table.push(*UPDATE["t"])
    with embank.open() as reference:
        expected = reference.create_table("t", 2, optimizer="adam")
        for _ in range(300):
            expected.push(ids, ones(3, 2))
        expected.push(*UPDATE["t"])
        assert state(store) == state(reference)


def test_stale_pushes_are_still_told_from_fresh_ones_after_the_lead_restarts(new_cluster, connect):
    cluster = new_cluster(config=settings(training={"max_staleness": 2}), durable=True)
    store = connect(cluster)
    exact_table(store)
    assert [store.push(UPDATE) for _ in range(4)] == [2, 3, 4, 5]
    cluster.lead.restart()
    with pytest.raises(embank.StalePushError):
        store.push(UPDATE, base_version=2)
    assert store.push(UPDATE, base_version=3) == 6


def assert_told_once(store, version):
    with pytest.raises(embank.RolledBackError) as caught:
        store.pull({"users": IDS})
    assert caught.value.version == store.version == version


@pytest.mark.parametrize("name", "ac")
@pytest.mark.parametrize("loss", ["durability", "no data_dir", "wiped"])
def test_the_cluster_goes_back_to_its_checkpoint_and_tells_who_saw_more(
    new_cluster, connect, loss, name
):
    config = {
        "durability": settings(storage={"durability": "checkpoint"}),
        "no data_dir": settings(checkpoint={"dir": "checkpoints"}),
        "wiped": "",
    }
    cluster = new_cluster(config=config[loss], durable=loss != "no data_dir")
    early = trained(connect(cluster))
    kept = early.checkpoint().version
    writer = train(connect(cluster["a"]), 8, 16)
    readers = [connect(node) for node in cluster.nodes]
    for reader in readers:
        reader.pull({"users": IDS}, min_version=writer.version)

    cluster[name].wipe() if loss == "wiped" else cluster[name].kill()
    cluster.start()
    for store in writer, *readers:
        assert_told_once(store, kept)
    assert state(early) == state_after(8)
    for number, store in enumerate([writer, *readers], 8):
        store.pull({}, min_version=store.version)
        change(store, number)
    assert state(early) == state_after(12)


@pytest.mark.parametrize("name", "ac")
@pytest.mark.parametrize("durable", [False, True], ids=["in memory", "wiped"])
def test_with_no_checkpoint_the_cluster_starts_empty(new_cluster, connect, durable, name):
    cluster = new_cluster(durable=durable)
    store = trained(connect(cluster["b"]), 16)
    cluster[name].wipe() if durable else cluster[name].kill()
    cluster.start()
    assert_told_once(store, 0)
    assert store.tables() == []
    assert state(trained(store)) == state_after(8)


def test_a_rollback_is_not_undone_by_the_logs_that_the_others_kept(new_cluster, connect):
    cluster = new_cluster(durable=True)
    trained(connect(cluster)).checkpoint()
    train(connect(cluster), 100, 120)
    cluster["b"].wipe()
    train(connect(cluster.start()), 8, 12)
    for names in "c", "a", "abc":
        kill_and_start(cluster, names)
        assert state(connect(cluster)) == state_after(12)


def test_a_node_that_was_down_during_a_rollback_goes_back_too(new_cluster, connect):
    cluster = new_cluster(durable=True)
    trained(connect(cluster)).checkpoint()
    train(connect(cluster), 100, 120)
    with cluster["c"].dead():
        cluster["b"].wipe()
        cluster["b"].start()
    cluster.await_up()
    assert state(train(connect(cluster), 8, 12)) == state_after(12)


def test_the_checkpoints_alone_bring_a_cluster_back(new_cluster, connect):
    cluster = new_cluster(durable=True)
    store = trained(connect(cluster))
    kept = store.checkpoint().version
    train(store, 8, 12)
    for node in cluster.nodes:
        node.wipe()
    cluster.start()
    assert_told_once(store, kept)
    assert state(store) == state_after(8)


def test_a_push_in_flight_is_not_applied_after_a_rollback(new_cluster, connect):
    cluster = new_cluster(config=settings(storage={"durability": "checkpoint"}), durable=True)
    store = connect(cluster["b"], timeout=PATIENCE)
    table = exact_table(store)
    store.checkpoint()
    store.push(UPDATE)
    with cluster["c"].dead():
        pushing = store.push(UPDATE, wait=False)
        let_it_arrive()
    assert isinstance(pushing.exception(), embank.RolledBackError)
    assert (len(table), table.steps) == (0, 0)
    assert store.push(UPDATE) == 2


@pytest.mark.parametrize("name", "ac")
def test_a_node_that_is_told_to_stop_takes_a_checkpoint_first(new_cluster, connect, name):
    cluster = new_cluster(config=settings(storage={"durability": "checkpoint"}), durable=True)
    store = trained(connect(cluster))
    cluster[name].stop()
    cluster.start()
    assert state(store) == state_after(8)
    assert versions(store) == [store.version]


def test_failed_checkpoints_during_an_outage_do_not_hold_up_the_last_one(new_cluster, connect):
    config = settings(storage={"durability": "checkpoint"}, checkpoint={"every_versions": 2})
    cluster = new_cluster(config=config, durable=True, proxies=True)
    store = connect(cluster.lead)
    table, ids = exact_table(store), cluster.lead.ids(1)
    cluster["b"].uplink.sever()
    eventually(lambda: states(store)["b"] == "down")
    table.push(ids, ones(1, 2))
    for _ in range(7):  # The pause before the next automatic one doubles with each.
        with pytest.raises(embank.UnavailableError):
            store.checkpoint()
    cluster["b"].uplink.heal()
    cluster.await_up()
    table.push(ids, ones(1, 2))
    cluster["c"].stop()
    cluster.start()
    assert table.pull(ids).tolist() == [[-2, -2]]


def test_a_node_stops_although_the_lead_is_frozen(new_cluster, connect):
    cluster = new_cluster(durable=True)
    store = trained(connect(cluster))
    with cluster.lead.frozen():
        cluster["b"].stop()
    cluster.start()
    assert state(store) == state_after(8)


def test_nodes_that_are_all_told_to_stop_at_once_lose_nothing(new_cluster, connect):
    cluster = new_cluster(config=settings(storage={"durability": "checkpoint"}), durable=True)
    store = trained(connect(cluster))
    for node in cluster.nodes:
        node.process.terminate()
    cluster.stop()
    cluster.start()
    assert state(store) == state_after(8)


def test_a_long_log_on_any_node_starts_a_checkpoint_that_cuts_it(new_cluster, connect):
    cluster = new_cluster(config=settings(storage={"max_log_bytes": "1MiB"}), durable=True)
    store, ids = connect(cluster, timeout=PATIENCE), cluster["c"].ids(100)
    table = exact_table(store, dim=256)
    for _ in range(100):
        table.push(ids, ones(100, 256))
    eventually(lambda: not store.status()["storage"]["checkpoint_running"])
    with cluster["c"].dead():
        assert cluster["c"].log_bytes() < 5 << 20  # The pushes had 10 MiB.
    assert versions(store)
    assert (table.pull(ids) == -100).all()
