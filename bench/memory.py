"""Measures the peak memory of a table that grows to 10 million rows, with Adagrad."""

import multiprocessing

import numpy as np

import embank
from standalone import memory_bytes, report

ROWS, BATCH = 10_000_000, 100_000


def grow(dim: int) -> None:
    table = embank.open().create_table("t", dim, optimizer=embank.Adagrad())
    grads, random = np.ones((BATCH, dim), np.float32), np.random.default_rng(0)
    for _ in range(ROWS // BATCH):
        table.push(random.integers(-(2**63), 2**63, BATCH), grads)
    what = f"dim {dim}, {len(table) * dim * 8 / 1e9:.3g} GB of rows and slots: peak RSS"
    report(what, memory_bytes("VmHWM") / 1e9, "GB")


if __name__ == "__main__":
    # Each table gets a process of its own, because a peak cannot be reset.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        pool.map(grow, (16, 64), chunksize=1)
