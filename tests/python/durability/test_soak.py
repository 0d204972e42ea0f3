"""A node that runs for long keeps its size, and one with nothing to do rests."""

import contextlib
import os
import threading
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embank
from certificates import Authority
from checks import exact_table, ones
from cluster import free_address
from data_directory import PATIENCE, settings
from guards import TOKEN, with_tokens

pytestmark = pytest.mark.long

MINUTES = float(os.environ.get("EMBANK_SOAK_MINUTES", 30))
CLIENTS, ROWS, DIM, BATCH = 64, 100_000, 32, 512


def cpu_seconds(process):
    tasks = Path(f"/proc/{process.pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def footprint(process, folder):
    """Resident bytes, descriptors and bytes on disk."""
    own = Path(f"/proc/{process.pid}")
    disk = 0
    for parent, _, names in os.walk(folder):
        for name in names:
            with contextlib.suppress(FileNotFoundError):
                disk += os.path.getsize(os.path.join(parent, name))
    resident = int((own / "statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
    return resident, len(os.listdir(own / "fd")), disk


def fetch(address, route):
    request = urllib.request.Request(f"http://{address}{route}")
    request.add_header("Authorization", f"Bearer {TOKEN}")
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as reply:
        return reply.read()


def train(address, seed, done):
    """Gives how often it pushed each id."""
    random, pushed = np.random.default_rng(seed), np.zeros(ROWS, np.int64)
    with embank.connect(address, token=TOKEN, timeout=PATIENCE) as store:
        while not done.wait(random.uniform(0.1, 0.3)):
            ids, fresh = random.integers(ROWS, size=BATCH), random.integers(2**62, size=32)
            store.pull({"t": ids, "capped": fresh})
            store.push({"t": (ids, ones(BATCH, DIM)), "capped": (fresh, ones(32, DIM))})
            np.add.at(pushed, ids, 1)
    return pushed


def test_memory_descriptors_and_disk_stay_flat(tmp_path, serve, connect):
    http = free_address()
    keys = settings(node={"data_dir": "data", "http": http}, checkpoint={"every": "10s"})
    node = serve(with_tokens(tmp_path) + keys)
    store = connect(node, token=TOKEN)
    table = exact_table(store, dim=DIM)
    exact_table(store, "capped", DIM, max_rows=50_000)
    done, samples = threading.Event(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        clients = [pool.submit(train, node.address, seed, done) for seed in range(CLIENTS)]
        try:
            end = time.monotonic() + 60 * MINUTES
            while time.monotonic() < end and not any(client.done() for client in clients):
                time.sleep(1)
                fetch(http, "/metrics")
                with embank.connect(node.address, token=TOKEN) as visitor:
                    visitor.table("t").pull(np.arange(BATCH))
                samples.append(footprint(node.process, tmp_path / "data"))
        finally:
            done.set()
        pushed = sum(client.result() for client in clients)
    assert (table.pull(np.arange(ROWS))[:, 0] == -pushed).all()

    # The first fifth is for warming up.
    fifths = np.array_split(np.array(samples), 5)
    peaks, medians = (np.array([f(each, axis=0) for each in fifths]) for f in (np.max, np.median))
    print(f"\n{store.version} versions. RSS, descriptors and disk in each fifth, median and peak:")
    print(np.hstack([medians, peaks]).astype(np.int64))
    assert (medians[-1] <= 1.1 * medians[1]).all()
    assert (peaks[-1] <= 1.25 * peaks[1]).all()


@pytest.mark.parametrize("size", [1, 3])
def test_an_idle_node_uses_under_a_hundredth_of_a_core(tmp_path, new_cluster, connect, size):
    tls = settings(tls=Authority(tmp_path).issue() | {"clients": False})
    cluster = new_cluster(size, tls, durable=True, start=False)
    for node in cluster.nodes:
        node.keys["http"] = free_address()
    cluster.start()
    for _ in range(CLIENTS):
        exact_table(connect(cluster)).push(np.arange(100), ones(100, 2))
    seconds, before = 20, [cpu_seconds(node.process) for node in cluster.nodes]
    time.sleep(seconds)
    shares = (np.array([cpu_seconds(node.process) for node in cluster.nodes]) - before) / seconds
    print("\nshares of a core:", shares.round(4))
    assert 0 < shares.max() < 0.01
