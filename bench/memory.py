"""Measures the peak memory of a table that grows to 10 million rows, with Adagrad."""

import argparse
import multiprocessing

import numpy as np

import embank
from figures import memory_bytes

ROWS = 10_000_000


def grow(dim: int, batch: int) -> None:
    table = embank.open().create_table("t", dim, optimizer=embank.Adagrad())
    grads = np.ones((batch, dim), np.float32)
    random = np.random.default_rng(0)
    for first in range(0, ROWS, batch):
        count = min(batch, ROWS - first)
        table.push(random.integers(-(2**63), 2**63, count), grads[:count])
    rows = len(table)
    print(f"{dim:>4}{dim * 8:>18}{memory_bytes('VmHWM') / rows:>22.1f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=100_000, help="ids a push; default: 100000")
    batch = parser.parse_args().batch
    print(" dim  row and slot, B  whole process, B a row", flush=True)
    for dim in (16, 64):
        # A process of its own, because a peak cannot be reset.
        child = multiprocessing.get_context("spawn").Process(target=grow, args=(dim, batch))
        child.start()
        child.join()


if __name__ == "__main__":
    main()
