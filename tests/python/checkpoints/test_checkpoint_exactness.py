"""A checkpoint is the store at one version, and training from it gives the same bits."""

import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import DTYPES, OPTIMIZERS, noise, state
from data_directory import settings
from history import begin, state_after, train, trained


@pytest.fixture
def layout(request):
    """layout(shards) is the config of a node. Restored tables go where created ones do."""
    devices = ["cuda:0" if request.config.getoption("gpu") else "cpu"]
    return lambda shards: settings(node={"shards": shards, "devices": devices})


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_an_interrupted_run_equals_one_never_interrupted(
    embedded, tmp_path, config_file, layout, name, dtype
):
    options = {"optimizer": OPTIMIZERS[name], "dtype": dtype}
    store = trained(embedded.open(layout(1)), **options)
    store.checkpoint()
    assert not train(store, 8, 12).checkpoint().full
    train(store, 12, 16)
    embedded.crash()

    store = embedded.open(layout(3))
    begin(store, **options)
    written = train(store, 16, 20).checkpoint()
    with embank.open(
        tmp_path / "next", config=config_file(layout(1)), restore=written, shards=2
    ) as store:
        begin(store, **options)
        assert store.table("users").num_shards == 2
        train(store, 100, 104).restore()
        assert state(train(store, 20, 28)) == state_after(28, **options)


def test_so_does_one_that_moves_between_a_process_and_a_node(embedded, served, config_file, layout):
    written = trained(embedded.open(), shards=2).checkpoint()
    train(served.open(layout(5), restore=written), 8, 16)
    served.crash()
    written = train(served.open(layout(3)), 16, 24).checkpoint()
    with embank.open(config=config_file(layout(1)), restore=written) as store:
        assert state(train(store, 24, 32)) == state_after(32)


def create(store, rows, shards):
    for name, dtype in ("a", "float32"), ("b", "bfloat16"):
        table = store.create_table(name, 32, optimizer="adam", dtype=dtype, shards=shards)
        table.assign(np.arange(rows), noise(0, rows, 32))
    store.init_dense({"w": noise(0, 3)}, optimizer="adam")


def change(store, rows, seed):
    """Unlike a step of training, it does not depend on what came before it."""
    ids = np.random.default_rng(seed).integers(0, 2 * rows, 200)
    if seed % 5 == 0:
        return store.table("a").remove(ids)
    if seed % 7 == 0:
        return store.table("b").assign(ids, noise(seed, 200, 32))
    pair = ids, noise(seed, 200, 32)
    return store.push({"a": pair, "b": pair}, dense={"w": noise(seed, 3)})


def sorted_state(source):
    """What the store holds, like `checks.state`, but quick on large tables."""
    found = [source.version, source.pull_dense()["w"].tobytes()]
    for name in "ab":
        pages = list(source.table(name).scan())
        ids = np.concatenate([page.ids for page in pages])
        numbers = np.concatenate([np.hstack([page.rows, *page.slots.values()]) for page in pages])
        order = ids.argsort()
        found += [source.table(name).steps, ids[order].tobytes(), numbers[order].tobytes()]
    return found


@pytest.mark.parametrize("rows", [8000, pytest.param(300_000, marks=pytest.mark.long)])
def test_under_concurrent_pushes_each_checkpoint_equals_a_replay(directory, rows):
    store = directory.open(settings(checkpoint={"keep": 10}))
    create(store, rows, shards=3)
    seeds, seed_by_version, done = itertools.count(), {}, threading.Event()

    def work():
        while not done.is_set():
            seed = next(seeds)
            seed_by_version[change(store, rows, seed)] = seed

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(work) for _ in range(3)]
        try:
            written = []
            for number in range(6):
                store.pull({}, min_version=store.version + 2)
                written.append(store.checkpoint(full=number == 3))
        finally:
            done.set()
        for worker in workers:
            worker.result()

    with embank.open() as replay:
        create(replay, rows, shards=1)
        for checkpoint in written:
            while replay.version < checkpoint.version:
                change(replay, rows, seed_by_version[replay.version + 1])
            with store.at(checkpoint) as view, embank.open(restore=checkpoint) as restored:
                same = sorted_state(view) == sorted_state(restored) == sorted_state(replay)
            assert same, checkpoint
