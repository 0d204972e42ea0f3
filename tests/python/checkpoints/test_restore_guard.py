"""`store.restore` is refused while another job, whose changes it would undo, is connected."""

import contextlib
import pickle
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import pytest

import embank
from checks import exact_table, ones, refused
from cluster import sync
from stock_connection import part
from vanishing import go_silent


def push(store, name="t"):
    return store.table(name).push([1], ones(1, 2))


@pytest.fixture
def node(served):
    """It has the table `t`, which a client that is gone has made, and a checkpoint of that."""
    with served.open() as store:
        exact_table(store)
        store.checkpoint()
    return served


@contextlib.contextmanager
def running(script, *arguments):
    """A process that has printed its first line. It is killed at the end."""
    command = [sys.executable, "-c", textwrap.dedent(script), *arguments]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


@pytest.mark.parametrize("layout", ["node", "cluster"])
def test_a_live_job_is_neither_undone_nor_disturbed(layout, served, new_cluster, connect):
    server = new_cluster(3, durable=True) if layout == "cluster" else served.open() and served
    trainer, evaluator = connect(server), connect(server)
    exact_table(trainer)
    written = trainer.checkpoint()
    pushes = push(trainer) - 1
    with ThreadPoolExecutor() as pool:
        restoring = pool.submit(evaluator.restore, written)
        while not restoring.done():
            pushes = push(trainer) - 1
    assert isinstance(restoring.exception(), embank.ConflictError)
    for text in "client at 127.0.0.1:", "table 't'", "read_state", "store.load", "force=True":
        assert text in str(restoring.exception())
    assert trainer.table("t").pull([1]).tolist() == [[-pushes] * 2]
    assert evaluator.checkpoints() == [written]

    assert evaluator.restore(written, force=True) == written
    with pytest.raises(embank.RolledBackError):
        push(trainer)


def test_readers_and_earlier_writers_are_not_in_the_way(node, connect):
    earlier, reader, trainer = connect(node), connect(node), connect(node)
    push(earlier)
    written = trainer.checkpoint()
    push(trainer)
    exact_table(reader).pull([1])
    trainer.restore(written)
    assert trainer.version == written.version


def test_a_job_that_has_just_closed_is_not_in_the_way(node, connect):
    other, store = connect(node), connect(node)
    push(other)
    other.close()
    assert store.restore().version == store.version == 1


def test_force_is_a_bool(embedded):
    store = embedded.open()
    store.checkpoint()
    exact_table(store)
    with refused(store, match="force must be"):
        store.restore(force="no")


def test_a_pickled_copy_is_the_same_job(node, connect):
    store = connect(node)
    with pickle.loads(pickle.dumps(store)) as copy:
        push(copy)
        assert store.restore().version == store.version == 1


def test_changes_that_are_undone_already_are_not_in_the_way(node, connect):
    store, other = connect(node), connect(node)
    first = store.checkpoints()[-1]
    push(store)
    second = store.checkpoint()
    push(other)
    store.restore(second, force=True)
    push(store)
    push(store)
    assert store.restore(first) == first


def test_an_abandoned_checkpoint_is_judged_from_where_it_branched_off(node, connect):
    store, other = connect(node), connect(node)
    first = store.checkpoints()[-1]
    for _ in range(5):
        push(store)
    abandoned = store.checkpoint()
    store.restore(first)
    assert push(other) < abandoned.version
    with refused(store, embank.ConflictError):
        store.restore(abandoned)


def test_a_trainer_that_only_pulls_after_a_restart_is_still_known(node, connect):
    trainer = connect(node)
    push(trainer)
    table = trainer.table("t")
    node.crash()
    with ThreadPoolExecutor() as pool:
        waiting = pool.submit(table.pull, [1])
        evaluator = node.open()
        waiting.result()
    with refused(evaluator, embank.ConflictError, "up to version 2"):
        evaluator.restore()


def test_the_ranks_of_sync_mode_are_one_job(served, connect):
    setup = served.open(sync(2))
    exact_table(setup)
    setup.checkpoint()
    ranks = [connect(served, rank=rank) for rank in range(2)]
    with ThreadPoolExecutor() as pool:
        assert list(pool.map(push, ranks)) == [2, 2]
    with refused(setup, embank.ConflictError):
        connect(served, rank=0).restore()
    assert ranks[0].restore().version == setup.checkpoints()[-1].version == 1


def test_a_trainers_environment_does_not_make_one_job(node, connect, monkeypatch):
    launch = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1", "WORLD_SIZE": "2", "RANK": "1"}
    for key, value in launch.items():
        monkeypatch.setenv(key, value)
    trainer = connect(node)
    push(trainer)
    monkeypatch.setenv("RANK", "0")
    with refused(trainer, embank.ConflictError):
        connect(node).restore()


def test_a_killed_trainers_workers_do_not_keep_it_connected(node, connect):
    script = """
        import os, sys, embank
        table = embank.connect(sys.argv[1]).table("t")
        table.push([1], [[1.0, 1.0]])
        if os.fork() == 0:
            print(table.pull([1]), flush=True)
        sys.stdin.read()
    """
    with running(script, node.address) as trainer:
        trainer.kill()
        trainer.wait()
        assert connect(node).restore().version == 1


@pytest.mark.parametrize("layout", ["node", pytest.param("cluster", marks=pytest.mark.long)])
def test_a_stock_client_counts_while_it_is_connected(layout, served, new_cluster, connect, dial):
    server = new_cluster(3, durable=True) if layout == "cluster" else served.open() and served
    store = connect(server)
    exact_table(store)
    store.checkpoint()
    stock = dial(server.nodes[1] if layout == "cluster" else server)
    stock.ok("push", tables=[part([1], [1, 1])])
    with refused(store, embank.ConflictError):
        store.restore()
    stock.kill()
    assert store.restore().version == 1


@pytest.mark.long
def test_a_client_whose_host_has_vanished_stops_counting(node, connect):
    push(connect(node, transport="tcp"))
    go_silent(int(node.address.split(":")[1]))
    assert connect(node).restore().version == 1
