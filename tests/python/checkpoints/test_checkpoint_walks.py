"""Seeded walks through changes, checkpoints, restores and restarts, in any order."""

import contextlib
import random
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import embank
from checks import exact_table, ones, state
from data_directory import settings
from history import change, trained


def seeds(short, long):
    later = (pytest.param(seed, marks=pytest.mark.long) for seed in range(short, long))
    return pytest.mark.parametrize("seed", [*range(short), *later])


def replayed(numbers):
    with embank.open(shards=1) as store:
        trained(store, 0)
        for number in numbers:
            change(store, number)
        return state(store)


@seeds(3, 40)
def test_the_store_is_always_the_replay_of_its_history(embedded, seed):
    generator = random.Random(seed)

    def reopen():
        storage = {"durability": generator.choice(["log", "fsync"])}
        node, checkpoint = {"shards": generator.randint(1, 4)}, {"keep": generator.randint(1, 3)}
        return embedded.open(settings(node=node, storage=storage, checkpoint=checkpoint))

    store, numbers, histories = trained(reopen(), 0), [], {}
    for _ in range(60):
        match generator.choice(["change"] * 4 + ["checkpoint"] * 2 + ["restore", "crash", "stop"]):
            case "change":
                numbers = [*numbers, generator.randrange(10**6)]
                change(store, numbers[-1])
            case "checkpoint":
                written = store.checkpoint(full=generator.random() < 0.2)
                histories[written] = numbers
                assert store.checkpoints()[-1] == written
            case "restore" if histories:
                chosen = generator.choice(list(histories))
                try:
                    numbers = histories[store.restore(chosen)]
                except embank.NotFoundError:
                    assert chosen not in store.checkpoints()
            case "crash" | "stop" as end:
                getattr(embedded, end)()
                store = reopen()
        assert state(store) == replayed(numbers)
    for listed in store.checkpoints():
        assert state(store.at(listed)) == replayed(numbers[: listed.version - 3])


@seeds(1, 10)
def test_everything_at_once_keeps_each_checkpoint_whole(directory, seed):
    store = directory.open(settings(checkpoint={"every_versions": 7, "keep": 2}))
    for name in "ab":
        exact_table(store, name, dim=16, shards=3)
    update = dict.fromkeys("ab", (range(2000), ones(2000, 16)))
    store.checkpoint()
    done = threading.Event()

    def check(source):
        got = source.pull({"a": range(2000), "b": range(2000)})
        assert got["a"].min() == got["a"].max() == got["b"].min() == got["b"].max()

    def come_and_go():
        exact_table(store, "brief").push([1], ones(1, 2))
        store.drop_table("brief")

    def read_newest():
        with store.at() as view:
            check(view)

    def repeat(action, expected=()):
        while not done.is_set():
            with contextlib.suppress(embank.RolledBackError, *expected):
                action()

    with ThreadPoolExecutor(4) as pool:
        workers = [
            pool.submit(repeat, lambda: store.push(update)),
            pool.submit(repeat, lambda: check(store)),
            pool.submit(repeat, come_and_go, [embank.NotFoundError]),
            pool.submit(repeat, read_newest),
        ]
        try:
            for action in random.Random(seed).choices([store.checkpoint, store.restore], k=25):
                action()
        finally:
            done.set()
    for worker in workers:
        worker.result()
    expected = state(store)
    directory.stop()
    store = directory.open()
    assert state(store) == expected
    assert store.table("a").pull(0)[0] == -store.table("b").steps
