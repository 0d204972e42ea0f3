"""Pushes that name their round, as `embank.torch` makes them: (job, rank, size)."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import assert_same_bits, exact_table, noise, ones, refused, state
from data_directory import eventually, settings
from stock_connection import part

IDS = np.arange(100)  # Enough to reach every node of a cluster.
JOB, OTHER_JOB = 2**64 - 1, 5


def push(store, round_, gradients=None, wait=True, dense=None):
    gradients = ones(len(IDS), 2) if gradients is None else gradients
    return store._push({"t": (IDS, gradients)}, dense, None, None, wait, round=round_)


def assert_must_wait(client, gradients, **round_):
    """By a stock client, since ours would try again until its deadline."""
    message = client.refused("push", "busy", tables=[part(IDS, gradients)], round=round_)
    assert "that wait for" in message


def wait_until_waiting(store, count):
    eventually(lambda: store.status()["waiting_pushes"] == count)


@pytest.fixture
def pool():
    with ThreadPoolExecutor(4) as threads:
        yield threads


def test_each_job_has_its_own_rounds_and_plain_pushes_pass_them(store, pool):
    table = store.create_table("t", 2, optimizer="adam", initializer=0.0)
    twin = store.create_table("twin", 2, optimizer="adam", initializer=0.0)
    table.pull(IDS)  # Every push below is stale, which a default node does not mind.
    gradients = [noise(rank, len(IDS), 2) * 100**rank for rank in range(3)]
    early = [pool.submit(push, store, (JOB, rank, 3), gradients[rank]) for rank in (2, 0)]
    other = pool.submit(push, store, (OTHER_JOB, 1, 2))
    wait_until_waiting(store, 3)

    version = push(store, None)
    assert push(store, (OTHER_JOB, 0, 2)) == other.result() == version + 1
    assert not any(each.done() for each in early)
    last = push(store, (JOB, 1, 3), gradients[1])
    assert [each.result() for each in early] == [last, last] == [version + 2] * 2

    for total in ones(len(IDS), 2), 2 * ones(len(IDS), 2), sum(gradients):
        twin.push(IDS, total)
    assert_same_bits(table.pull(IDS), twin.pull(IDS))
    assert (table.steps, store.status()["waiting_pushes"]) == (3, 0)


def test_a_late_round_names_the_missing_ranks(new_store):
    store = new_store(timeout=1)
    exact_table(store)
    with refused(store, embank.TimeoutError, "1 of 3 pushes arrived, and none from rank 0, 2"):
        push(store, (JOB, 1, 3))


def test_a_file_that_states_the_mode_decides(serve, connect):
    store = connect(serve(settings(training={"mode": "async"})))
    exact_table(store)
    assert push(store, (JOB, 0, 2)) == 2

    store = connect(serve(settings(training={"mode": "sync", "grads_to_wait": 4})), rank=0)
    exact_table(store)
    with refused(store, match="has 2 ranks.*grads_to_wait = 4"):
        push(store, (JOB, 0, 2))


def test_other_changes_of_a_client_pass_its_waiting_push_and_an_alter_keeps_it(serve, connect):
    node = serve()
    first, second = connect(node), connect(node)
    table = exact_table(first)
    waiting = push(first, (JOB, 0, 2), wait=False)
    wait_until_waiting(second, 1)
    table.assign([0], ones(1, 2))
    second.table("t").alter(optimizer=embank.SGD(lr=1.0, momentum=0.5))
    assert push(second, (JOB, 1, 2)) == waiting.get()
    assert table.pull([0, 1]).tolist() == [[-1, -1], [-2, -2]]


def test_rounds_replay_to_the_same_bits(served, connect, pool):
    store = served.open()
    store.create_table("t", 2, optimizer="adam")
    store.init_dense({"w": [0, 0]}, optimizer=embank.SGD(lr=1.0))
    ranks = [connect(served) for _ in range(2)]
    for step in range(3):
        pushes = [
            pool.submit(push, own, (JOB, r, 2), noise(step + r, len(IDS), 2), dense={"w": [r, 1]})
            for r, own in enumerate(ranks)
        ]
        assert len({each.result() for each in pushes}) == 1
        if step == 0:
            store.checkpoint()
    assert store.pull_dense()["w"].tolist() == [-1.5, -3]
    expected = state(store)
    served.crash()
    assert state(served.open()) == expected


@pytest.mark.parametrize("nodes", [1, pytest.param(3, marks=pytest.mark.long)])
def test_an_open_round_fills_beyond_the_memory_limit_while_other_jobs_wait(
    serve, new_cluster, connect, dial, pool, nodes
):
    config = settings(limits={"max_bytes_in_flight": "1MiB"})
    node = serve(config) if nodes == 1 else new_cluster(nodes, config)
    stores = [connect(node) for _ in range(4)]
    dim = 16384
    exact_table(stores[0], dim=dim)
    large = ones(len(IDS), dim)
    waiting = [pool.submit(push, stores[rank], (JOB, rank, 4), large) for rank in range(3)]
    wait_until_waiting(stores[3], 3)
    if nodes == 1:
        assert_must_wait(dial(node), large, job=OTHER_JOB, rank=0, size=2)
    else:  # A node that relays a stock client's push would try again too.
        with pytest.raises(embank.UnavailableError, match="that wait for"):
            push(connect(node, timeout=2), (OTHER_JOB, 0, 2), large)
    assert {push(stores[3], (JOB, 3, 4), large), *(each.result() for each in waiting)} == {2}


def test_jobs_that_open_their_rounds_with_little_do_not_all_pass_the_limit(serve, connect, dial):
    node = serve(settings(limits={"max_bytes_in_flight": "1MiB"}))
    store, dim, jobs = connect(node), 4096, range(1, 6)
    exact_table(store, dim=dim)
    large, little = ones(len(IDS), dim), {"t": ([0], ones(1, dim))}
    with ThreadPoolExecutor(2 * len(jobs)) as pool:
        for job in jobs:
            pool.submit(store._push, little, None, None, None, True, round=(job, 0, 3))
        wait_until_waiting(store, len(jobs))
        for job in jobs[:-1]:
            pool.submit(push, store, (job, 1, 3), large)
        wait_until_waiting(store, 2 * len(jobs) - 1)
        try:
            assert_must_wait(dial(node), large, job=jobs[-1], rank=1, size=3)
        finally:
            store.drop_table("t")  # Ends the pushes that wait.


def test_stock_clients_fill_a_round_through_any_nodes(new_cluster, connect, dial, pool):
    cluster = new_cluster()
    table = exact_table(connect(cluster), dim=1)
    clients = [dial(node) for node in cluster.nodes[1:]]
    rows = [part(IDS, np.ones(len(IDS)))]
    assert "no rank 2" in clients[0].refused("push", tables=rows, round={"rank": 2, "size": 2})
    replies = [
        pool.submit(client.ok, "push", tables=rows, round={"job": JOB, "rank": rank, "size": 2})
        for rank, client in enumerate(clients)
    ]
    assert [each.result()["version"] for each in replies] == [2, 2]
    assert (table.steps, set(table.pull(IDS).flat)) == (1, {-2})


@pytest.mark.long
@pytest.mark.parametrize("nodes", [1, 2])
def test_one_connection_brings_all_ranks_of_a_large_round(serve, new_cluster, connect, dial, nodes):
    served = serve() if nodes == 1 else new_cluster(nodes)
    dim, size = 16384, 4
    ids = np.arange(400)  # 25 MiB for each rank.
    table = exact_table(connect(served), dim=dim)
    push = {"context": {"timeoutMillis": 20_000}, "tables": [part(ids, ones(len(ids), dim))]}
    pushes = (push | {"round": {"job": JOB, "rank": rank, "size": size}} for rank in range(size))
    replies = dial(served if nodes == 1 else served.nodes[1]).call_at_once("push", pushes)
    assert [reply["status"]["error"] for reply in replies] == ["none"] * size
    assert (table.steps, set(table.pull([0]).flat)) == (1, {-size})
