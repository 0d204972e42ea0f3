"""A node that gets SIGTERM and comes back makes its clients wait, and no more."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import exact_table, let_it_arrive, ones
from cluster import sync
from data_directory import PATIENCE

IDS = np.arange(100)
UPDATE = {"t": (IDS, ones(100, 2))}


@contextlib.contextmanager
def kept_busy(*calls):
    """Repeats each call on a thread of its own. None may fail. Gives the counts, at the end."""
    done, counts = threading.Event(), []

    def repeat(call):
        count = 0
        while not done.is_set():
            call()
            count += 1
        return count

    with ThreadPoolExecutor(len(calls)) as pool:
        loops = [pool.submit(repeat, call) for call in calls]
        try:
            yield counts
        finally:
            done.set()
    counts += [loop.result() for loop in loops]


@pytest.mark.parametrize(("size", "name"), [(1, "a"), (2, "a"), (2, "b")])
def test_every_kind_of_call_waits(new_cluster, connect, size, name):
    cluster = new_cluster(size, durable=True)
    store = connect(cluster, timeout=PATIENCE)
    table = exact_table(store)
    store.init_dense({"w": ones(2)})
    with kept_busy(
        lambda: store.push(UPDATE),
        lambda: table.pull(IDS),
        lambda: (store.pull_dense(), store.tables(), len(table), store.checkpoints()),
        lambda: embank.connect(cluster[name].address, timeout=PATIENCE).close(),
    ) as counts:
        for _ in range(2):
            let_it_arrive()
            cluster[name].stop()
            cluster[name].start()
    assert (table.pull(IDS) == -counts[0]).all()


@pytest.mark.parametrize("size", [1, 2])
def test_calls_that_wait_on_the_node_go_on_waiting(new_cluster, connect, size):
    cluster = new_cluster(size, sync(2), durable=True)
    first, second = (connect(cluster, rank=rank, timeout=PATIENCE) for rank in (0, 1))
    exact_table(first)
    with ThreadPoolExecutor(1) as pool:
        push, pull = first.push(UPDATE, wait=False), pool.submit(second.pull, {"t": IDS}, 2)
        let_it_arrive()
        cluster.lead.stop()
        cluster.lead.start()
        assert second.push(UPDATE) == push.result() == 2
        assert (pull.result()["t"] == -2).all()
