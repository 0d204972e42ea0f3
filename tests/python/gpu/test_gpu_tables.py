"""Tables on GPUs: where their shards go, what they compute, and how they end."""

import threading

import numpy as np
import pytest
import torch

import embank
from checks import DTYPES, OPTIMIZERS, contents, devices_of, exact_table, noise, ones, refused
from gpu_mode import count_gpus
from support import on_devices, run_python

GPUS = [f"cuda:{ordinal}" for ordinal in range(count_gpus())]


def test_shards_spread_over_all_gpus_with_one_on_each_by_default(shared_store):
    assert sorted(devices_of(exact_table(shared_store))) == sorted(GPUS)
    table = exact_table(shared_store, "more", shards=3 * len(GPUS))
    assert sorted(devices_of(table)) == sorted(GPUS * 3)
    table.push(np.arange(500), ones(500, 2))
    shards = shared_store.status()["tables"]["more"]["shards"]
    assert sum(shard["rows"] for shard in shards) == 500
    assert all(shard["rows"] > 0 for shard in shards)


def test_a_table_may_name_its_device(shared_store):
    assert devices_of(exact_table(shared_store, "last", device=GPUS[-1])) == GPUS[-1:]
    assert devices_of(exact_table(shared_store, "two", device="cuda:0", shards=2)) == ["cuda:0"] * 2
    assert set(devices_of(exact_table(shared_store, "host", device="cpu"))) == {"cpu"}
    assert devices_of(exact_table(shared_store, "last", device="cpu")) == GPUS[-1:]


def test_a_gpu_that_is_not_there_is_refused(shared_store):
    absent = f"cuda:{len(GPUS)}"
    with refused(shared_store, match=absent):
        exact_table(shared_store, device=absent)


def test_auto_is_the_cpu_in_process_and_every_gpu_on_a_node(serve, connect):
    with embank.open() as store:
        assert set(devices_of(exact_table(store, device="auto"))) == {"cpu"}
    assert sorted(devices_of(exact_table(connect(serve()), device="auto"))) == sorted(GPUS)


@pytest.mark.parametrize(
    ("devices", "expected"),
    [("auto", GPUS), ("cuda", GPUS), (GPUS[-1], GPUS[-1:]), ("cpu", ["cpu"])],
)
def test_auto_follows_the_configuration(new_store, devices, expected):
    table = exact_table(new_store(on_devices(devices)), device="auto")
    assert set(devices_of(table)) == set(expected)


def test_the_stores_default_number_of_shards_holds_for_gpus():
    with embank.open(shards=len(GPUS) + 1) as store:
        assert exact_table(store).num_shards == len(GPUS) + 1


def train(table):
    """Gives all that it pulled, and all that the table then holds. One id is very hot."""
    random, pulled = np.random.default_rng(0), []
    for step, count in enumerate([3, 1500, 200]):
        ids = random.zipf(1.3, count) % 400 - 100
        offsets = np.sort([0, *random.integers(0, count + 1, count // 4), count])
        combiner = ["sum", "mean", "sqrtn"][step]
        bags = embank.Bags(random.permutation(ids), offsets, random.random(count), combiner)
        rows, pooled = table.store.pull({table.name: (ids, bags)})[table.name]
        pulled.append(rows.tobytes() + pooled.tobytes())
        table.store.push({table.name: [(ids, rows + noise(step, *rows.shape)), (bags, pooled)]})
        table.remove(ids[:2])
        table.assign(ids[-2:], noise(step, 2, table.dim))
    return pulled, contents(table)


@pytest.mark.parametrize(("dtype", "dim"), list(zip(DTYPES, [16, 19, 40], strict=True)))
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_gpu_and_cpu_tables_hold_the_same_bits(name, dtype, dim):
    options = {"optimizer": OPTIMIZERS[name], "dtype": dtype, "seed": 1}
    with embank.open() as store:
        on_cpu = train(store.create_table("on cpu", dim, device="cpu", **options))
        same = train(store.create_table("on gpus", dim, **options)) == on_cpu
    assert same


def test_a_push_to_gpu_and_cpu_tables_is_atomic(shared_store):
    tables = [exact_table(shared_store, device, device=device) for device in ("cuda", "cpu")]
    good, bad = ([1], ones(1, 2)), ([1], ones(1, 2) * np.nan)
    for entries in {"cuda": good, "cpu": bad}, {"cuda": bad, "cpu": good}:
        with refused(shared_store):
            shared_store.push(entries)
    shared_store.push({"cuda": good, "cpu": good})
    assert [table.pull([1]).tolist() for table in tables] == [[[-1, -1]]] * 2


def test_close_finishes_pushes_in_flight_and_ends_other_calls():
    store = embank.open()
    table = exact_table(store, dim=16)
    pulling, errors = threading.Event(), []

    def pull_until_closed():
        try:
            while True:
                table.pull(np.arange(500))
                pulling.set()
        except embank.Error as error:
            errors.append(error)

    thread = threading.Thread(target=pull_until_closed)
    thread.start()
    assert pulling.wait(30)
    futures = [store.push({"t": (np.arange(500), ones(500, 16))}, wait=False) for _ in range(10)]
    store.close()
    thread.join(30)
    assert [future.result(0) for future in futures] == list(range(2, 12))
    assert "closed" in str(errors[0])


def test_rows_outlive_their_table_and_store(cuda):
    ids = torch.arange(2000, device=cuda)
    with embank.open() as store:
        tables = [store.create_table(name, 8, initializer=embank.Ones()) for name in "ab"]
        rows = [table.pull(ids) for table in tables]
        store.drop_table("a")
    assert (torch.cat(rows) == 1).all()


def test_python_may_exit_with_pushes_in_flight():
    script = """
        import numpy as np, embank
        table = embank.open().create_table("t", 16, device="cuda")
        for _ in range(10):
            table.push(np.arange(500), np.ones((500, 16)), wait=False)
        print("sent")
    """
    assert run_python(script) == "sent"
