"""A node that is started by mistake is kept out, and the store loses nothing."""

import contextlib
import re
import subprocess

import pytest

from checks import state
from cluster import BINARY, free_address
from data_directory import settings
from history import state_after, train, trained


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


def files_of(node):
    return {path: path.read_bytes() for path in node.data_dir.rglob("*") if path.is_file()}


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
    before = files_of(cluster[owner])
    assert "node" in cluster[name].refusal("--data", cluster[owner].data_dir).splitlines()[-1]
    assert files_of(cluster[owner]) == before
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
