"""One checkpoint across nodes, going back to it, and resizing through it."""

import shutil
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embank
import ledger
from checks import OPTIMIZERS, exact_table, ones, refused, state
from data_directory import PATIENCE, eventually, flip_bit, settings, versions
from format_reader import read_state
from history import IDS, state_after, train, trained
from support import run_embank

OPTIONS = {"optimizer": OPTIMIZERS["adam"], "dtype": "bfloat16"}


def test_full_and_incremental_checkpoints_hold_the_whole_store(new_cluster, connect):
    cluster = new_cluster(durable=True)
    stores = [connect(node) for node in cluster.nodes]
    store = trained(stores[0])
    exact_table(store, dim=100).push(np.arange(3000), ones(3000, 100))
    for number, asker in enumerate(stores):
        train(store, 8 + 3 * number, 11 + 3 * number)
        written = asker.checkpoint({"position": b"%d" % number})
        assert (written.version, written.full) == (store.version, number == 0)
        assert written.bytes == sum(path.stat().st_size for path in Path(written).iterdir())
        assert read_state(Path(written)) == state(store)
        with stores[number - 1].at(written) as view:
            assert (view.extra, state(view)) == ({"position": b"%d" % number}, state(store))
    assert Path(written).parent == cluster.folder / "checkpoints"
    assert run_embank("verify", Path(written).parent).returncode == 0
    assert [each.checkpoints() for each in stores] == [store.checkpoints()] * 3


def test_the_checkpoints_of_three_nodes_and_of_one_do_not_differ(new_cluster, connect, embedded):
    cluster = new_cluster(durable=True)
    trained(connect(cluster), 16)
    written = run_embank("checkpoint", cluster.address).stdout.splitlines()[-1]
    result = run_embank("diff", written, trained(embedded.open(), 16).checkpoint().path)
    assert result.returncode == 0, result.stdout + result.stderr


def test_a_checkpoint_is_of_one_version_while_pushes_go_on(new_cluster, connect):
    cluster = new_cluster(durable=True)
    store, done = connect(cluster, timeout=PATIENCE), threading.Event()
    ledger.prepare(store)
    base = store.version

    def work(number):
        client = connect(cluster.nodes[number], timeout=PATIENCE)
        for mark in ledger.marks_of(number):
            ledger.push(client, mark)
            if done.is_set():
                return

    with ThreadPoolExecutor(3) as pool:
        working = pool.map(work, range(3))
        try:
            for number in range(8):
                store.pull({}, min_version=store.version + 10)
                with embank.Checkpoint(store.checkpoint(full=number % 4 == 0)) as view:
                    assert len(ledger.applied(view)) == view.version - base
        finally:
            done.set()
        list(working)


def test_automatic_checkpoints_are_written_and_pruned(new_cluster, connect):
    config = settings(checkpoint={"every_versions": 5, "keep": 1})
    store = connect(new_cluster(config=config, durable=True))
    table = exact_table(store)
    for version in 5, 10, 15:
        while table.push(np.arange(60), ones(60, 2)) < version:
            pass
        eventually(lambda: versions(store) == [version])  # noqa: B023


def test_restore_takes_every_node_back_and_tells_the_other_clients(new_cluster, connect):
    cluster = new_cluster(durable=True)
    store = trained(connect(cluster["b"]))
    first = store.checkpoint()
    train(store, 8, 12).checkpoint()
    other = train(connect(cluster["c"]), 100, 110)
    other.drop_table("tags")
    assert store.restore(first, force=True) == first
    assert state(store) == state_after(8)
    with pytest.raises(embank.RolledBackError) as caught:
        other.pull({"users": IDS})
    assert caught.value.version == first.version
    assert state(train(other, 8, 16)) == state_after(16)
    cluster.kill()
    assert state(connect(cluster.start())) == state_after(16)
    _, undo, newest = store.checkpoints(abandoned=True)
    assert (undo.abandoned, store.at(undo).tables(), newest) == (True, ["users"], first)


@pytest.mark.parametrize("name", "ac")
def test_a_kill_right_after_a_restore_does_not_undo_it(new_cluster, connect, name):
    cluster = new_cluster(durable=True)
    store = trained(connect(cluster))
    store.checkpoint()
    train(store, 8, 20).restore()
    cluster[name].restart()
    assert state(store) == state_after(8)


def test_a_damaged_file_of_any_node_stops_a_restore_on_all(new_cluster, connect):
    store = connect(new_cluster(durable=True))
    table = exact_table(store, shards=1)
    table.push(np.arange(60), ones(60, 2))
    files = sorted(Path(store.checkpoint()).glob("*.safetensors"))
    table.push(np.arange(60), ones(60, 2))
    assert len(files) == 3
    for path in files:
        flip_bit(path, -1)
        with refused(store, embank.CorruptCheckpointError, path.name):
            store.restore()
        flip_bit(path, -1)


@pytest.mark.parametrize("way", ["the same folder", "--restore"])
@pytest.mark.parametrize(("before", "after"), [(3, 2), (2, 4), (1, 3), (3, 1)])
def test_a_cluster_is_resized_through_a_checkpoint(
    new_cluster, connect, tmp_path, way, before, after
):
    config = settings(checkpoint={"dir": str(tmp_path / "checkpoints")})
    old = new_cluster(before, config, durable=True)
    store = trained(connect(old), **OPTIONS)
    store.checkpoint()
    written = train(store, 8, 10).checkpoint()
    old.stop()

    if way == "--restore":
        new = new_cluster(after, durable=True, start=False).start("--restore", written.path)
        shutil.rmtree(tmp_path / "checkpoints")
    else:
        new = new_cluster(after, config, durable=True)
    store = connect(new)
    assert store.table("users").num_shards == 2 * after
    assert state(train(store, 10, 14)) == state_after(14, **OPTIONS)
    assert read_state(Path(store.checkpoint())) == state_after(14, **OPTIONS)
    train(store, 14, 18)
    new.kill()
    assert state(connect(new.start())) == state_after(18, **OPTIONS)


@pytest.mark.parametrize("after", [1, 2])
def test_a_client_finds_the_store_after_its_node_has_left(new_cluster, connect, after):
    cluster = new_cluster(config=settings(checkpoint={"dir": "checkpoints"}), durable=True)
    store = trained(connect(cluster["c"]))
    store.checkpoint()
    cluster.stop()
    del cluster.nodes[after:]
    for node in cluster.nodes:
        shutil.rmtree(node.data_dir)
    cluster.start()
    assert state(train(store, 8, 12)) == state_after(12)


def test_from_a_process_to_a_cluster_and_back(new_cluster, connect, embedded):
    written = trained(embedded.open()).checkpoint()
    cluster = new_cluster(config=settings(checkpoint={"dir": "checkpoints"}), start=False)
    written = train(connect(cluster.start("--restore", written.path)), 8, 12).checkpoint()
    with embank.open(restore=written.path) as store:
        assert state(train(store, 12, 16)) == state_after(16)


def test_restore_at_the_start_applies_only_to_an_empty_cluster(new_cluster, connect, embedded):
    written = trained(embedded.open()).checkpoint()
    cluster = new_cluster(durable=True, start=False).start("--restore", written.path)
    store = train(connect(cluster), 8, 12)
    cluster.lead.kill()
    cluster.start("--restore", written.path)
    assert state(store) == state_after(12)
