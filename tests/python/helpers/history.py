"""Seeded histories of changes of every kind, which any store can be led through."""

import hashlib

import numpy as np

import embank
from checks import OPTIMIZERS, contents, noise, state

IDS = np.array([*range(-20, 180), -(2**63), 2**63 - 1])


def begin(store, optimizer=OPTIMIZERS["adam"], dtype="float32", **layout):
    """Creates what is missing, as a training script does each time it starts."""
    store.create_table("users", 5, optimizer=optimizer, dtype=dtype, **layout)
    store.create_table("tags", 3, optimizer=embank.Adagrad(lr=0.1), combiner="sum", **layout)
    store.init_dense({"w": noise(0, 4, 2), "bias": 0.5}, optimizer=optimizer)


def change(store, number):
    """Makes one change, and gives its version. Gradients depend on the rows, as in training."""
    random = np.random.default_rng(number)
    ids, users = random.choice(IDS, 30), store.table("users")
    match number % 8:
        case 3:
            return users.remove(ids[:12])
        case 5:
            return users.assign(ids[:4], noise(number, 4, 5))
        case 6:
            return store.assign_dense({f"added{number % 3}": noise(number, 2)})
    bags = embank.Bags(random.choice(IDS, 9), [0, 4, 4, 9], weights=random.random(9))
    got = store.pull({"users": ids, "tags": bags})
    return store.push(
        {"users": (ids, got["users"] + noise(number, 30, 5)), "tags": (bags, got["tags"] + 1)},
        dense={"w": ([1, 3], noise(number, 2, 2)), "bias": 0.25},
        lr=0.03 if number % 8 == 2 else None,
    )


def train(store, first, end):
    for number in range(first, end):
        change(store, number)
    return store


def trained(store, end=8, **options):
    begin(store, **options)
    return train(store, 0, end)


def state_after(end, **options):
    """What a store in memory holds after the first `end` changes."""
    with embank.open(shards=1) as store:
        return state(trained(store, end, **options))


def training_bits(store, optimizer, dtype, shards):
    """Trains on gradients that depend on earlier pulls. Gives a digest of those, and the rows."""
    random, pulled = np.random.default_rng(0), hashlib.sha256()
    table = store.create_table("t", 19, optimizer=optimizer, dtype=dtype, shards=shards)
    # Small and large batches, since a store may treat them differently.
    for step, count in enumerate([3, 300, 12_000, 1, 300]):
        ids = random.zipf(1.3, count) % 5000 - 100
        offsets = np.sort([0, *random.integers(0, count + 1, count // 4), count])
        combiner = ["sum", "mean", "sqrtn"][step % 3]
        bags = embank.Bags(random.permutation(ids), offsets, random.random(count), combiner)
        rows, pooled = store.pull({"t": (ids, bags)})["t"]
        pulled.update(rows.tobytes() + pooled.tobytes())
        store.push({"t": [(ids, (rows + noise(step, count, 19)) / count), (bags, pooled / count)]})
        table.remove(ids[:2])
        table.assign(ids[-2:], noise(step, len(ids[-2:]), 19))
    result = pulled.hexdigest(), contents(table)
    store.drop_table("t")
    return result
