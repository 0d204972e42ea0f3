"""A client that does not read, or a node that does not answer, costs the others bounded memory."""

import importlib.util
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from checks import exact_table, ones
from cluster import NO_ANSWER, answered, sync
from data_directory import PATIENCE, eventually, settings
from injected_faults import Fault, faults_fixture  # noqa: F401
from support import run_embank

MIB = 1 << 20
GREEDY_CLIENT = Path(__file__).parents[1] / "helpers" / "greedy_client.py"
DIM = 4096
IDS = np.arange(1024)  # Their rows have 16 MiB.


def settled_peaks(nodes):
    """The peak memory of each node, once it has stopped growing."""
    before = None
    while (peaks := [node.peak_memory() for node in nodes]) != before:
        before = peaks
        time.sleep(0.3)
    return np.array(peaks)


@pytest.mark.skipif(not importlib.util.find_spec("capnp"), reason="needs pycapnp")
@pytest.mark.parametrize("size", [1, 3])
def test_a_client_that_does_not_read_its_replies(new_cluster, connect, proxy_for, tmp_path, size):
    cluster, pulls = new_cluster(size), 64
    table = exact_table(connect(cluster, timeout=PATIENCE), dim=DIM)
    table.push(IDS, ones(len(IDS), DIM))
    start = settled_peaks(cluster.nodes)
    (schema := tmp_path / "embank.capnp").write_text(run_embank("schema").stdout)
    proxy = proxy_for(cluster)
    proxy.stall(["reply"])
    arguments = schema, *proxy.address.split(":"), str(pulls), str(len(IDS))
    with subprocess.Popen(
        [sys.executable, GREEDY_CLIENT, *arguments], stdout=subprocess.PIPE
    ) as greedy:
        try:
            eventually(lambda: proxy.carried > 10 * IDS.nbytes)
            for count in range(2, 6):
                table.push(IDS, ones(len(IDS), DIM))
                assert (table.pull(IDS) == -count).all()
            assert max(settled_peaks(cluster.nodes) - start) < 600 * MIB  # Of 1 GiB in replies.
            proxy.heal()
            assert int(greedy.communicate(timeout=2 * PATIENCE)[0]) == pulls * 16 * MIB
        finally:
            greedy.kill()


@pytest.mark.parametrize("name", "ac")
def test_pushes_that_wait_for_a_frozen_node_do_not_pile_up(new_cluster, connect, name):
    cluster = new_cluster()
    store = connect(cluster["b"], timeout=PATIENCE)
    table = exact_table(store, dim=DIM)
    ids = np.concatenate([cluster["b"].ids(len(IDS)), cluster[name].ids(1)])
    grads = ones(len(ids), DIM)
    table.push(ids, grads)
    clients = [answered(lambda: connect(cluster["b"], timeout=0.5).table("t")) for _ in range(8)]
    start = cluster["b"].peak_memory()

    def push_in_vain(client):
        for _ in range(10):
            with pytest.raises(NO_ANSWER) as caught:
                client.push(ids, grads)
            assert caught.value.applied is False or name == "a"

    with cluster[name].frozen(), ThreadPoolExecutor(len(clients)) as pool:
        list(pool.map(push_in_vain, clients))
        assert cluster["b"].peak_memory() - start < 800 * MIB  # Of 1,280 MiB sent to it.
        if name != "a":
            assert table.push(ids[:-1], 0 * grads[:-1]) == 3
    table.push(ids, grads)
    rows = table.pull(ids)
    assert (rows == rows[0, 0]).all()


@pytest.mark.footprint
@pytest.mark.parametrize("config", ["", sync(2)], ids=["async", "sync"])
def test_pushes_whose_trainers_have_left_do_not_pile_up(faults, new_cluster, connect, config):
    limit = settings(limits={"max_bytes_in_flight": "4MiB"})
    cluster = new_cluster(1, limit + config, durable=True)
    ranks = [connect(cluster, rank=rank, timeout=PATIENCE) for rank in (0, 1)]
    table, ids = exact_table(ranks[0], dim=DIM), IDS[:512]
    update = {"t": (ids, ones(len(ids), DIM))}
    trainers = [
        answered(lambda: connect(cluster, rank=0, timeout=0.5).table("t")) for _ in range(4)
    ]

    def push_in_vain(trainer):
        for _ in range(8):
            with pytest.raises(NO_ANSWER):
                trainer.push(ids, 0 * update["t"][1])

    start = cluster.lead.peak_memory()
    with faults.during(Fault.HUNG_WRITES, cluster.lead.data_dir), ThreadPoolExecutor(4) as pool:
        list(pool.map(push_in_vain, trainers))
        assert cluster.lead.peak_memory() - start < 150 * MIB  # Of 256 MiB sent to it.
    for push in [store.push(update, wait=False) for store in ranks]:
        push.result()
    assert (table.pull(ids) == -2).all()
