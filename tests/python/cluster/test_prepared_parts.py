"""The parts that wait for a commit on a cluster's nodes: their lease, and their room."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from checks import SLACK, exact_table, ones, within
from cluster import sync
from data_directory import PATIENCE, eventually, settings

MIB = 1 << 20
DIM = 4096  # 64 rows have 1 MiB.
SMALL_BUDGET = settings(limits={"max_bytes_in_flight": "1MiB"})


def update(cluster, mebibytes):
    """A push of `mebibytes[name]` MiB to each named node."""
    ids = np.concatenate([cluster[name].ids(int(64 * size)) for name, size in mebibytes.items()])
    return {"t": (ids, ones(len(ids), DIM))}


@pytest.mark.long
@pytest.mark.parametrize("slow", "ab")
def test_a_part_that_takes_longer_than_a_lease_to_arrive(new_cluster, connect, slow):
    cluster = new_cluster(2, proxies=True)
    store = connect(cluster, timeout=PATIENCE)
    exact_table(store, dim=DIM)
    cluster[slow].front.rate = 2 * MIB // 13
    assert store.push(update(cluster, {"a": 2, "b": 2})) == 2
    assert all(node.front.carried < 3 * MIB for node in cluster.nodes)  # Each was sent once.


@pytest.mark.footprint
@pytest.mark.parametrize("absence", ["dead", "frozen"])
def test_pushes_that_wait_for_an_absent_member_hold_little_and_block_nobody(
    new_cluster, connect, absence
):
    cluster = new_cluster(2, SMALL_BUDGET, durable=True)
    store = connect(cluster.lead, timeout=2 * PATIENCE)
    table = exact_table(store, dim=DIM)
    for_both, for_lead = update(cluster, {"a": 8, "b": 1 / 64}), update(cluster, {"a": 8})
    store.push(for_both)
    start, logged, trainers = cluster.lead.peak_memory(), cluster.lead.log_bytes(), 16
    with ThreadPoolExecutor(trainers) as pool:
        with getattr(cluster["b"], absence)():
            count = trainers if absence == "dead" else 2  # A frozen node is noticed later.
            pushes = [pool.submit(store.push, for_both) for _ in range(count)]
            eventually(lambda: cluster.lead.log_bytes() - logged >= count * 8 * MIB)
            with within(SLACK):
                assert store.push(for_lead) == 3
        assert sorted(push.result() for push in pushes) == list(range(4, 4 + count))
    assert cluster.lead.peak_memory() - start < 64 * MIB  # Of 128 MiB sent to it at once.
    assert (table.pull(for_lead["t"][0]) == -2 - count).all()


def test_pushes_that_each_hold_one_nodes_room_do_not_wait_for_each_other(new_cluster, connect):
    cluster = new_cluster(3, SMALL_BUDGET)
    store = connect(cluster, timeout=PATIENCE)
    table = exact_table(store, dim=DIM)
    large = update(cluster, dict.fromkeys("abc", 2))
    with ThreadPoolExecutor(4) as pool, within(2 * SLACK):
        list(pool.map(store.push, [large] * 12))
    assert (table.pull(large["t"][0]) == -12).all()


def test_a_round_fills_although_each_rank_sends_more_than_the_budget(new_cluster, connect):
    cluster = new_cluster(2, SMALL_BUDGET + sync(3))
    ranks = [connect(cluster, rank=rank, timeout=PATIENCE) for rank in range(3)]
    exact_table(ranks[0], dim=DIM)
    pushes = [
        store.push(update(cluster, {"a": size, "b": 6 - size}), wait=False)
        for size, store in enumerate(ranks, 2)
        for _ in range(2)
    ]
    assert [push.result() for push in pushes] == [2, 3] * 3
