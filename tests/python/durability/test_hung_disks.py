"""A disk that hangs costs a bounded amount of memory and time, and is named."""

import contextlib
import select
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import exact_table, ones
from cluster import NO_ANSWER, answered
from data_directory import PATIENCE, eventually, settings
from injected_faults import Fault, faults_fixture  # noqa: F401
from support import BINARY, run_python
from web import write_checkpoint

pytestmark = pytest.mark.footprint

MIB = 1 << 20
DIM = 4096
ROWS = 1024  # That many rows take 16 MiB.
GRADS = ones(ROWS, DIM)


def in_vain(clients, call, times):
    """Has each client try that often, and gives the errors."""

    def attempts(client):
        errors = []
        for _ in range(times):
            try:
                call(client)
            except NO_ANSWER as error:
                errors.append(error)
        return errors

    with ThreadPoolExecutor(len(clients)) as pool:
        return [error for errors in pool.map(attempts, clients) for error in errors]


def impatient_tables(connect, node):
    return [answered(lambda: connect(node, timeout=0.4).table("t")) for _ in range(4)]


@pytest.mark.parametrize("size", [1, 2])
def test_changes_that_wait_for_a_hung_checkpoint_folder(faults, new_cluster, connect, size):
    config = settings(checkpoint={"dir": "shared"}, storage={"durability": "checkpoint"})
    cluster = new_cluster(size, config, durable=True)
    node, folder = cluster.nodes[-1], cluster.folder / "shared"
    store = connect(node, timeout=PATIENCE)
    table, batches = exact_table(store, dim=DIM), node.ids(6 * ROWS).reshape(6, ROWS)
    for ids in batches:
        table.push(ids, GRADS)
    clients = impatient_tables(connect, node)

    with faults.during(Fault.HUNG_WRITES, folder):
        checkpoint = store.checkpoint(wait=False)
        with contextlib.suppress(*NO_ANSWER):
            for ids in batches:
                connect(node, timeout=1.5).table("t").push(ids, GRADS)
        start = node.peak_memory()
        errors = in_vain(clients, lambda client: client.push(batches[-1], GRADS), 6)
        assert len(errors) == 24
        assert node.peak_memory() - start < 200 * MIB  # Of 384 MiB sent to it.
        with pytest.raises(embank.UnavailableError, match=str(folder)) as caught:
            connect(node, timeout=2).table("t").push([batches[0, 0]], ones(1, DIM))
        assert caught.value.applied is False
        assert (table.pull(batches[-1]) == -1).all()
        waiting = table.push(batches[-1], GRADS, wait=False)
    waiting.result()
    assert (table.pull(batches[-1]) == -2).all()
    assert (store.at(checkpoint.result()).table("t").pull(batches[:, 0]) == -1).all()


@pytest.mark.parametrize("size", [1, 2])
def test_changes_that_wait_for_a_hung_log(faults, new_cluster, connect, size):
    cluster = new_cluster(size, settings(checkpoint={"dir": "shared"}), durable=True)
    node = cluster.nodes[-1]
    table, ids = exact_table(connect(node, timeout=PATIENCE), dim=DIM), node.ids(ROWS)
    table.push(ids, GRADS)
    clients = impatient_tables(connect, node)
    eventually(lambda: node.log_bytes() > GRADS.nbytes)
    time.sleep(0.2)  # For the last commit, which a member logs after the answer.

    with faults.during(Fault.HUNG_WRITES, node.data_dir):
        with pytest.raises(embank.UnavailableError, match=str(node.data_dir)) as caught:
            connect(node, timeout=2).table("t").push(ids[:1], GRADS[:1])
        assert caught.value.applied is False
        start = node.peak_memory()
        assert len(in_vain(clients, lambda client: client.push(ids, GRADS), 6)) == 24
        assert node.peak_memory() - start < 250 * MIB  # Of 384 MiB sent to it.
        assert (table.pull(ids) == -1).all()
    table.push(ids, GRADS)
    rows = table.pull(ids)
    assert (rows == rows[0, 0]).all()
    node.restart()
    assert (table.pull(ids) == rows).all()


def test_reads_that_wait_for_a_hung_sync(faults, new_cluster, connect):
    config = settings(checkpoint={"dir": "shared"}, storage={"durability": "fsync"})
    node = new_cluster(1, config, durable=True).lead
    table, ids = exact_table(connect(node, timeout=PATIENCE), dim=DIM), np.arange(ROWS)
    clients, hasty = impatient_tables(connect, node), connect(node, timeout=2).table("t")
    start = node.peak_memory()
    with faults.during(Fault.HUNG_SYNCS, node.data_dir):
        with pytest.raises(embank.UnavailableError, match=str(node.data_dir)) as caught:
            hasty.push([0], ones(1, DIM))
        assert caught.value.applied is None
        assert len(in_vain(clients, lambda client: client.pull(ids), 6)) == 24
        assert node.peak_memory() - start < 200 * MIB  # Of 384 MiB in replies.
    assert caught.value.resolve() == 2
    assert table.pull([0])[0, 0] == -1


def test_close_gives_up_on_a_hung_disk_but_not_on_a_slow_one(faults, tmp_path):
    script = """
        import os, sys, time
        import embank, numpy as np, pytest
        from injected_faults import Fault, Faults

        path, fault, folder, durability = sys.argv[1:]
        store = embank.open(path, durability=durability, timeout=2, shards=8)
        store.create_table("t", 1).assign(np.arange(99), np.ones((99, 1), "f"))
        start = time.monotonic()
        with Faults().during(Fault[fault], f"{path}/{folder}", number=200):
            if fault == "SLOW":
                store.close()
                assert time.monotonic() - start > 5
            else:
                with pytest.raises(embank.UnavailableError, match=f"{path}/{folder}"):
                    store.close()
                if durability == "checkpoint":
                    sys.exit()  # The process can end while the disk hangs.
        with embank.open(path) as store:
            assert len(store.table("t")) == 99
    """
    cases = [
        ("HUNG_WRITES", "log", "log"),
        ("HUNG_SYNCS", "checkpoints", "log"),
        ("HUNG_WRITES", "checkpoints", "checkpoint"),
        ("SLOW", "checkpoints", "checkpoint"),
    ]

    def run(number):
        environment = faults.apart(tmp_path / f"faults{number}")
        run_python(script, tmp_path / str(number), *cases[number], env=environment, timeout=40)

    with ThreadPoolExecutor(len(cases)) as pool:  # Each takes five seconds.
        list(pool.map(run, range(len(cases))))


@pytest.mark.long
@pytest.mark.parametrize(
    ("size", "hung", "stopped"), [(1, "a", "a"), (1, "shared", "a"), (2, "b", "a"), (2, "a", "b")]
)
def test_sigterm_ends_a_node_whichever_disk_hangs(
    faults, new_cluster, connect, size, hung, stopped
):
    config = settings(checkpoint={"dir": "shared"}, storage={"durability": "checkpoint"})
    cluster = new_cluster(size, config, durable=True)
    exact_table(connect(cluster)).push(np.arange(99), ones(99, 2))
    with faults.during(Fault.HUNG_WRITES, cluster.folder / hung):
        cluster[stopped].process.terminate()
        status = cluster[stopped].exit_status()
    if stopped == "a":
        assert status == 1
        assert f"s at {cluster.folder / hung}" in cluster.lead.stderr()


def test_sigterm_ends_a_node_that_reads_from_a_hung_disk(faults, tmp_path):
    write_checkpoint(tmp_path / "data")
    faults.begin(Fault.HUNG_READS, tmp_path / "data")
    with contextlib.ExitStack() as stack:
        nodes = []
        for flag in "--data", "--follow":
            command = [BINARY, "serve", "--listen", "127.0.0.1:0", "--http", "127.0.0.1:0"]
            node = subprocess.Popen([*command, flag, tmp_path / "data"], stderr=subprocess.PIPE)
            nodes.append(stack.enter_context(node))
            stack.callback(node.kill)
            select.select([node.stderr], [], [], PATIENCE)  # It has named its status page.
        time.sleep(0.3)
        for node in nodes:
            node.terminate()
        for node in nodes:
            assert b"hangs" in node.communicate(timeout=20)[1]
            assert node.returncode == 1
