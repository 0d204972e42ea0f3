"""A node that is started by mistake is kept out, and the store loses nothing."""

import contextlib
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import embank
from checks import exact_table, ones, state
from cluster import free_address, sync
from data_directory import PATIENCE, contents, eventually, settings
from history import state_after, train, trained
from support import BINARY


def appended(**sections):
    return lambda text: text + settings(**sections)


@pytest.mark.parametrize(
    ("edit", "word"),
    [
        (appended(training={"mode": "sync"}), "mode"),
        (appended(training={"max_staleness": 3}), "max_staleness"),
        (appended(limits={"max_push_bytes": "1MiB"}), "max_push_bytes"),
        (appended(storage={"durability": "fsync"}), "durability"),
        (lambda text: text.replace('name = "b"', 'name = "beta"'), "beta"),
        (lambda text: re.sub(r"data_dir.*", "", text), "data"),
    ],
    ids=["mode", "max_staleness", "max_push_bytes", "durability", "a name", "no data_dir"],
)
def test_a_node_with_another_layout_is_refused_with_the_difference(
    new_cluster, connect, edit, word
):
    cluster = new_cluster(durable=True)
    store = trained(connect(cluster["a"]))
    cluster["c"].kill()
    assert word in cluster["c"].refusal(edit=edit).splitlines()[-1]
    cluster.start()
    assert state(store) == state_after(8)


def test_a_node_that_knows_of_one_more_is_refused(new_cluster):
    cluster = new_cluster(start=False)
    cluster.lead.start()
    extra = appended(node={"name": "delta", "listen": free_address()})
    assert re.search(r"nodes.* 4\b.* 3\b", cluster["b"].refusal(edit=extra))


@pytest.mark.parametrize("restored", [False, True], ids=["first epoch", "after a restore"])
def test_the_directory_of_another_store_is_refused(new_cluster, connect, restored):
    ours, theirs = new_cluster(durable=True), new_cluster(durable=True)
    trained(connect(theirs), 5)
    theirs.kill()
    store = trained(connect(ours["a"]), 4)
    if restored:
        store.checkpoint()
        train(store, 100, 101).restore()
    train(store, 4, 8)
    ours["b"].kill()
    assert "store" in ours["b"].refusal("--data", theirs["b"].data_dir).splitlines()[-1]
    ours.start()
    assert state(store) == state_after(8)
    assert state(connect(theirs.start())) == state_after(5)


@pytest.mark.parametrize(("name", "owner"), ["ab", "ba", "bc"])
def test_the_directory_of_another_node_is_refused_and_left_alone(new_cluster, connect, name, owner):
    cluster = new_cluster(durable=True)
    store = trained(connect(cluster), 4)
    for _ in range(2):  # The nodes' segments then have different numbers.
        cluster.lead.restart()
    cluster.await_up()
    store.checkpoint()
    train(store, 4, 8)
    cluster.kill()
    before = contents(cluster[owner].data_dir)
    assert "node" in cluster[name].refusal("--data", cluster[owner].data_dir).splitlines()[-1]
    assert contents(cluster[owner].data_dir) == before
    cluster.start()
    assert state(store) == state_after(8)


def test_old_directories_are_refused_under_a_new_number_of_nodes(new_cluster, connect):
    cluster = new_cluster(durable=True)
    trained(connect(cluster))
    cluster.kill()
    last = cluster.nodes.pop()
    assert "node" in cluster.lead.refusal().splitlines()[-1]
    cluster.nodes.append(last)
    assert state(connect(cluster.start())) == state_after(8)


def test_a_start_with_a_wrong_number_of_nodes_keeps_the_parts_in_the_log(new_cluster, connect):
    cluster = new_cluster(config=sync(2), durable=True)
    stores = [connect(cluster.lead, rank=rank, timeout=PATIENCE) for rank in range(2)]
    tables = [exact_table(store) for store in stores]
    stores[0].checkpoint()
    with ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(tables[0].push, cluster["b"].ids(1), ones(1, 2))
        eventually(lambda: stores[1].status()["waiting_pushes"] == 1)
        cluster["b"].kill()
        assert tables[1].push(cluster["a"].ids(1), ones(1, 2)) == pushing.result() == 2
    last = cluster.nodes.pop()
    assert "layout" in cluster["b"].refusal().splitlines()[-1]
    cluster.nodes.append(last)
    cluster.start()
    assert tables[0].pull(cluster["b"].ids(1)).tolist() == [[-1, -1]]


@pytest.mark.parametrize("checkpoints", [0, 1])
def test_a_node_that_is_started_in_another_folder_takes_nothing_back(
    new_cluster, connect, checkpoints
):
    cluster = new_cluster(durable=True)
    store = trained(connect(cluster), 4)
    for _ in range(checkpoints):
        store.checkpoint()
    train(store, 4, 8)
    cluster["b"].kill()
    elsewhere = appended(checkpoint={"dir": "elsewhere/checkpoints"})
    flags = "--data", cluster.folder / "elsewhere" / "b"
    assert "[checkpoint] dir" in cluster["b"].refusal(*flags, edit=elsewhere).splitlines()[-1]
    cluster.start()
    assert state(store) == state_after(8)


def test_a_new_cluster_refuses_a_node_with_another_folder_of_checkpoints(new_cluster):
    cluster = new_cluster(durable=True, start=False)
    cluster.lead.start()
    elsewhere = appended(checkpoint={"dir": "elsewhere"})
    assert "[checkpoint] dir" in cluster["b"].refusal(edit=elsewhere).splitlines()[-1]


def test_a_new_cluster_takes_the_directory_of_another_only_with_consent(new_cluster, connect):
    theirs, ours = new_cluster(durable=True), new_cluster(durable=True, start=False)
    trained(connect(theirs))
    theirs.kill()
    log = {path.name: path.read_bytes() for path in theirs["b"].data_dir.glob("log/*.log")}
    ours["b"].keys["data_dir"] = str(theirs["b"].data_dir)
    ours["b"].launch()
    assert re.search("another store.*--accept-loss", ours.lead.refusal().splitlines()[-1])
    ours["b"].await_ready()
    store = trained(connect(ours.start("--accept-loss")))
    for _ in range(2):
        store.checkpoint()
    aside = theirs["b"].data_dir.glob("log-abandoned-*/*.log")
    assert log.items() <= {path.name: path.read_bytes() for path in aside}.items()


def test_a_peer_port_that_is_out_of_reach_is_named(new_cluster):
    cluster = new_cluster(start=False)
    wrong = free_address()
    cluster["b"].launch(edit=lambda text: text.replace(cluster.lead.keys["peer"], wrong))
    eventually(lambda: wrong in cluster["b"].stderr())
    with embank.connect(cluster["b"].address) as store:
        assert store.status()["nodes"][1]["state"] == "waiting"


def test_a_second_process_with_the_name_of_a_live_node_is_kept_out(new_cluster, connect):
    cluster = new_cluster(durable=True)
    store = trained(connect(cluster), 4)
    store.checkpoint()
    train(store, 4, 8)
    flags = "--node", "b", "--listen", free_address(), "--data", cluster.folder / "twin"
    command = BINARY, "serve", cluster.folder / "b.toml", *flags
    with subprocess.Popen(command, stdout=subprocess.PIPE) as twin:
        try:
            twin.stdout.readline()
            with contextlib.suppress(subprocess.TimeoutExpired):
                twin.wait(1)
            assert state(train(store, 8, 12)) == state_after(12)
        finally:
            twin.kill()
    assert state(train(store, 12, 16)) == state_after(16)
