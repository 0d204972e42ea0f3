"""The memory and the time that it takes to alter a large table from SGD to Adam."""

import multiprocessing
import time
from pathlib import Path
from typing import Any

import numpy as np

import embank
from processes import BenchError
from standalone import memory_bytes

# Small rows and retention are the hard cases: most of such a table is not its records.
TABLES: dict[str, dict[str, int]] = {
    "dim 64": {"dim": 64},
    "dim 4": {"dim": 4},
    "dim 16, with a cap": {"dim": 16, "ttl_steps": 100_000, "max_rows": 1 << 30},
}
BATCH = 20_000


def _alter(options: dict[str, Any], size: float) -> dict[str, float]:
    with embank.open(timeout=300) as store:

        def table_bytes() -> int:
            return int(store.status()["tables"]["t"]["bytes"])

        table = store.create_table("t", optimizer=embank.SGD(), **options)
        rows, random = np.ones((BATCH, options["dim"]), np.float32), np.random.default_rng(0)
        idle = memory_bytes("VmRSS")
        while (before := table_bytes()) < size:
            ids = random.integers(-(2**63), 2**63, BATCH)
            table.assign(ids, rows)
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        start = time.perf_counter()
        table.alter(optimizer=embank.Adam())
        len(table)  # It queues behind the rewrite on every shard.
        seconds = time.perf_counter() - start
        peak = memory_bytes("VmHWM") - idle
        if not np.array_equal(table.pull(ids), rows):
            raise BenchError("the alter changed the rows")
        return {"before": before, "after": table_bytes(), "peak": peak, "seconds": seconds}


def measure(size: float) -> dict[str, dict[str, float]]:
    """Sizes are in bytes. The peak is of resident memory, less that of an empty store."""
    # Each table gets a process of its own, which has no freed memory to reuse.
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        return {name: pool.apply(_alter, (options, size)) for name, options in TABLES.items()}
