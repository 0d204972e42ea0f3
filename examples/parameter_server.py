"""Workers that keep nothing: the rows and the dense weights are both in the store.

python parameter_server.py [HOST:PORT] [--workers N]

The model is logistic regression on the product of a user's row and an item's, in numpy. A step is
one atomic push of both tables and the dense weights, so a worker may die or join at any time.
"""

import argparse
import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

import embank
from local_node import die_with_parent, node_at

USERS, ITEMS, DIM, BATCH, STEPS = 200, 100, 8, 256, 300

Array: TypeAlias = NDArray[Any]


def clicks(random: np.random.Generator, count: int) -> tuple[Array, Array, Array]:
    """Users mostly click on the items of their own group, of which there are four."""
    users, items = random.integers(USERS, size=count), random.integers(ITEMS, size=count)
    return users, items, random.random(count) < np.where(users % 4 == items % 4, 0.9, 0.1)


def declare(store: embank.Store) -> None:
    """Creates the model. Every worker calls it: the first one wins, and the rest change nothing."""
    optimizer = embank.Adagrad(lr=0.2, initial_accumulator=1e-4)
    for name in ("users", "items"):
        store.create_table(name, DIM, optimizer=optimizer)
    store.init_dense({"weights": np.ones(DIM), "bias": 0.0}, optimizer=optimizer)


def forward(store: embank.Store, users: Array, items: Array) -> tuple[Array, dict[str, Array]]:
    """The chance of each click, and all that was pulled for it."""
    dense = store.pull_dense()
    assert dense is not None  # Only a pull with `since` can find nothing new.
    model = {**store.pull({"users": users, "items": items}), **dense}
    logits = (model["users"] * model["items"]) @ model["weights"] + model["bias"]
    return (1 + np.tanh(logits / 2)) / 2, model


def step(store: embank.Store, users: Array, items: Array, labels: Array) -> None:
    chances, model = forward(store, users, items)
    errors = (chances - labels) / len(labels)
    by_product = np.outer(errors, model["weights"])
    store.push(
        {
            "users": (users, by_product * model["items"]),
            "items": (items, by_product * model["users"]),
        },
        dense={"weights": errors @ (model["users"] * model["items"]), "bias": errors.sum()},
    )


def work(address: str, rank: int) -> None:
    random = np.random.default_rng([1, rank])
    with embank.connect(address, rank=rank) as store:
        declare(store)
        for _ in range(STEPS):
            batch = clicks(random, BATCH)
            while True:
                try:
                    step(store, *batch)
                    break
                except embank.StalePushError:
                    pass  # The node has a max_staleness. Nothing changed, so pull again.


def report(store: embank.Store) -> None:
    users, items, labels = clicks(np.random.default_rng(0), 10_000)
    chances, _ = forward(store, users, items)
    loss = -np.log(np.where(labels, chances, 1 - chances)).mean()
    print(f"after {store.table('users').steps} steps: held-out loss {loss:.4f}")


def main(address: str, workers: int) -> None:
    spawn = multiprocessing.get_context("spawn")
    with embank.connect(address) as store:
        declare(store)
        report(store)
        with ProcessPoolExecutor(workers, spawn, initializer=die_with_parent) as pool:
            list(pool.map(work, [address] * workers, range(workers)))
        report(store)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Trains with the dense weights in the store too.")
    parser.add_argument("address", nargs="?", help="HOST:PORT of a node; by default it starts one")
    parser.add_argument("--workers", type=int, default=2, help="processes (default: 2)")
    options = parser.parse_args()
    if options.workers < 1:
        parser.error("--workers must be at least 1")
    try:
        with node_at(options.address) as address:
            main(address, options.workers)
    except embank.Error as error:
        sys.exit(str(error))
