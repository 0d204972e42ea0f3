"""Rounds whose pushes are spread over several nodes."""

import random
import re
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import SLACK, assert_close, exact_table, let_it_arrive, noise, ones, state, within
from cluster import sync
from data_directory import PATIENCE, eventually

RANKS, STEPS, BATCH, ROWS = 4, 30, 32, 200
IDS = np.arange(60)


def gradient(value, ids=IDS):
    return {"t": (ids, value * ones(len(ids), 2))}


@pytest.fixture
def ranks(connect):
    """ranks(cluster, count) gives a client for each rank, connected to the nodes in turn."""

    def start(cluster, count, timeout=PATIENCE):
        nodes = cluster.nodes * count
        return [connect(nodes[rank], rank=rank, timeout=timeout) for rank in range(count)]

    return start


def create_model(store):
    store.create_table("users", 8, optimizer=embank.Adagrad(lr=0.1, initial_accumulator=0.1))
    store.create_table("tags", 8, optimizer=embank.SGD(lr=0.05, momentum=0.9), combiner="mean")
    store.init_dense({"scale": ones(8), "bias": 0.0}, optimizer=embank.Adam(lr=0.01))


def batch_of(rank, step):
    """Users, three tags for each, and labels. Now and then a rank has none."""
    generator = np.random.default_rng([rank, step])
    size = 0 if (rank + step) % 7 == 0 else BATCH
    users, tags = generator.zipf(1.3, size) % ROWS, generator.integers(ROWS, size=3 * size)
    return users, tags, noise(step, size)


def take_step(store, users, tags, labels, dense_factor):
    """Least squares on bias + scale . (user * mean of tags)."""
    bags = embank.Bags(tags, np.arange(0, len(tags) + 1, 3))
    got, dense = store.pull({"users": users, "tags": bags}), store.pull_dense()
    products = got["users"] * got["tags"]
    errors = ((products * dense["scale"]).sum(1) + dense["bias"] - labels)[:, None] / BATCH
    store.push(
        {
            "users": (users, errors * dense["scale"] * got["tags"]),
            "tags": (bags, errors * dense["scale"] * got["users"]),
        },
        dense={
            "scale": dense_factor * (errors * products).sum(0),
            "bias": dense_factor * errors.sum(),
        },
    )


def train(stores, seed, meanwhile=lambda: None):
    """`seed` decides in which order the ranks arrive."""

    def work(rank):
        delays = random.Random(f"{seed} {rank}")
        create_model(stores[rank])
        for step in range(STEPS):
            time.sleep(delays.uniform(0, 0.005))
            take_step(stores[rank], *batch_of(rank, step), dense_factor=1)

    with ThreadPoolExecutor(RANKS) as pool:
        working = pool.map(work, range(RANKS))
        meanwhile()
        list(working)
    return stores[0]


def test_four_trainers_give_the_same_bits_in_every_run(new_cluster, ranks):
    runs = [
        state(train(ranks(new_cluster(size, sync(RANKS)), RANKS), seed))
        for seed, size in enumerate([1, 2, 3, 3])
    ]
    assert runs[0]["steps"] == {"users": STEPS, "tags": STEPS}
    assert [run == runs[0] for run in runs] == [True] * 4


def test_four_trainers_match_one_process_on_the_joined_batches(new_cluster, ranks):
    store = train(ranks(new_cluster(3, sync(RANKS)), RANKS), seed=0)
    with embank.open() as alone:
        create_model(alone)
        for step in range(STEPS):
            batches = [batch_of(rank, step) for rank in range(RANKS)]
            joined = map(np.concatenate, zip(*batches, strict=True))
            take_step(alone, *joined, dense_factor=1 / RANKS)
        for name in alone.tables():
            assert_close(store.table(name).pull(range(ROWS)), alone.table(name).pull(range(ROWS)))
        for name, expected in alone.pull_dense().items():
            assert_close(store.pull_dense()[name], expected)


def test_kills_during_training_change_no_bit(new_cluster, connect, ranks):
    expected = state(train(ranks(new_cluster(1, sync(RANKS)), RANKS), seed=0))
    cluster = new_cluster(3, sync(RANKS), durable=True)
    watcher = connect(cluster, timeout=PATIENCE)

    def kill_each_node():
        for version, name in zip(range(5, STEPS, 5), "bacab", strict=True):
            watcher.pull({}, min_version=version)
            cluster[name].restart()

    assert state(train(ranks(cluster, RANKS), 1, kill_each_node)) == expected


def test_a_trainer_with_an_empty_batch_counts_in_the_round(new_cluster, ranks):
    a, b, c = ranks(new_cluster(3, sync(3)), 3)
    table = exact_table(a)
    futures = [a.push(gradient(1), wait=False), b.push(gradient(1, []), wait=False)]
    eventually(lambda: c.status()["waiting_pushes"] == 2)
    assert not any(future.done() for future in futures)
    assert [c.push({}), *(future.result() for future in futures)] == [2, 2, 2]
    assert (table.pull(IDS) == -1).all()


def test_ranks_may_touch_different_nodes(new_cluster, ranks):
    cluster = new_cluster(3, sync(2))
    a, b = ranks(cluster, 2)
    table, names = exact_table(a), [f"w{n}" for n in range(9)]
    a.init_dense(dict.fromkeys(names, 0.0), optimizer=embank.SGD(lr=1))
    left, right = cluster["b"].ids(1), cluster["c"].ids(1)
    first = a.push(gradient(1, left), dense=dict.fromkeys(names, 8.0), wait=False)
    assert b.push(gradient(2, right)) == first.result() == 3
    assert (table.pull([*left, *right])[:, 0].tolist(), table.steps) == ([-1, -2], 1)
    assert [float(value) for value in a.pull_dense().values()] == [-4] * 9


def test_the_next_push_of_a_rank_joins_the_next_round(new_cluster, ranks):
    a, b = ranks(new_cluster(3, sync(2)), 2)
    exact_table(a)
    ahead = [a.push(gradient(value), wait=False) for value in (1, 10, 100)]
    for version, total in (2, 1001), (3, 2011), (4, 3111):
        assert b.push(gradient(1000)) == version
        assert (b.table("t").pull(IDS) == -total).all()
    assert [future.result() for future in ahead] == [2, 3, 4]


def test_a_stale_push_does_not_count_and_other_changes_go_ahead(new_cluster, ranks):
    a, b = ranks(new_cluster(3, sync(2)), 2)
    table = exact_table(b)
    first = a.push(gradient(0), wait=False)
    assert b.push(gradient(0)) == first.result() == 2
    waiting = a.push(gradient(1), base_version=2, wait=False)
    let_it_arrive()
    with pytest.raises(embank.StalePushError):
        b.push(gradient(10), base_version=1)
    assert table.assign(IDS, 100 * ones(60, 2)) == 3
    assert b.push(gradient(2), base_version=2) == waiting.result() == 4
    assert (table.pull(IDS) == 97).all()


def test_a_round_that_never_fills_says_how_many_arrived_and_is_withdrawn(new_cluster, ranks):
    cluster = new_cluster(3, sync(3))
    hasty, patient = ranks(cluster, 2, timeout=2), ranks(cluster, 3)
    table = exact_table(patient[0])
    with within(2 + SLACK):
        futures = [store.push(gradient(1), wait=False) for store in hasty]
        errors = [future.exception() for future in futures]
    assert [(type(error), error.applied) for error in errors] == [(embank.TimeoutError, False)] * 2
    assert all(re.search(r"\b2\b.*\b3\b", str(error)) for error in errors)
    assert (patient[0].version, len(table)) == (1, 0)

    futures = [store.push(gradient(10), wait=False) for store in patient]
    assert [future.result() for future in futures] == [2, 2, 2]
    assert (table.pull(IDS) == -30).all()


@pytest.mark.parametrize(
    ("size", "rows"), [(3, 60), *(pytest.param(n, 36_000, marks=pytest.mark.long) for n in (1, 3))]
)
def test_a_killed_trainers_push_leaves_the_round(new_cluster, ranks, size, rows):
    cluster = new_cluster(size, sync(2))
    a, b = ranks(cluster, 2)
    table, wide = exact_table(a), exact_table(a, "wide", dim=1024)
    script = (
        f"import embank, numpy; store = embank.connect({cluster.address!r}, rank=0, timeout=600); "
        f"store.table('wide').push(range({rows}), numpy.ones(({rows}, 1024), 'f'))"
    )
    with subprocess.Popen([sys.executable, "-c", script]) as trainer:
        try:
            eventually(lambda: a.status()["waiting_pushes"] == 1)
        finally:
            trainer.kill()
    eventually(lambda: a.status()["waiting_pushes"] == 0)
    future = b.push(gradient(1), wait=False)
    assert a.push(gradient(2)) == future.result()
    assert (table.pull(IDS) == -3).all()
    assert len(wide) == 0


@pytest.mark.parametrize("name", "ac")
def test_an_open_round_outlives_a_node(new_cluster, ranks, name):
    cluster = new_cluster(3, sync(2), durable=True)
    a, b = ranks(cluster, 2)
    table = exact_table(a)
    waiting = a.push(gradient(1), wait=False)
    eventually(lambda: b.status()["waiting_pushes"] == 1)
    cluster[name].restart()
    assert b.push(gradient(10)) == waiting.result() == 2
    assert (table.pull(IDS) == -11).all()
