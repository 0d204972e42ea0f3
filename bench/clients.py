"""Many clients at once on one node, against one client alone."""

import dataclasses
import statistics
import time
from collections.abc import Sequence
from multiprocessing.connection import wait
from typing import Any

import numpy as np

import embank
from contenders import HOST, TCP, System
from embank._bench.workloads import SMALL_LOOKUP, Batches, Workload
from peers.embank_store import connect
from processes import BenchError, Process, running
from worker import Round

PAUSE = 0.002  # Between small pulls, so that they load the node little.
STORES = HOST, TCP


def _steps_a_second(rounds: Sequence[Round]) -> float:
    seconds = max(one.end for one in rounds) - min(one.start for one in rounds)
    return sum(len(one.calls) for one in rounds) / seconds


def _small_pulls(table: embank.Table, workload: Workload, busy: Sequence[Process]) -> list[float]:
    """Makes small pulls until one of the clients is done, and gives the milliseconds of each."""
    random = np.random.default_rng()
    times: list[float] = []
    while True:
        done = wait([process.pipe for process in busy], PAUSE)
        if done and times:
            return times
        ids = random.integers(0, workload.rows, SMALL_LOOKUP.ids)
        start = time.perf_counter()
        table.pull(ids)
        times.append((time.perf_counter() - start) * 1e3)


def _measure(system: System, workload: Workload, count: int, rounds: int) -> dict[str, Any]:
    """Each client is a process that runs steps. This process makes the small pulls."""
    supply, each = Batches(workload), max(1, workload.per_round // 3)
    alone, together, pulls = [], [], []
    with running([(system, workload)]) as (first,):
        assert first.address is not None
        guest = dataclasses.replace(system, options={**system.options, "address": first.address})
        with (
            running([(guest, workload)] * (count - 1)) as guests,
            connect(first.address, str(system.options["over"])) as store,
        ):
            everyone, table = [first, *guests], store.table(workload.table_names()[0])
            steps = table.steps
            for _ in range(1 + rounds):
                first.call("load", supply.take(2 * workload.per_round), {})
                alone.append(_steps_a_second([first.call("run")]))
                for process in everyone:
                    process.call("load", supply.take(each), {})
                for process in everyone:
                    process.send("run")
                pulls.append(_small_pulls(table, workload, everyone))
                together.append(_steps_a_second([process.receive() for process in everyone]))
                steps += 2 * workload.per_round + count * each
            # The rows depend on the order of the pushes, so only their number can be checked.
            if table.steps != steps:
                raise BenchError(f"{count} clients made {steps} steps, the node {table.steps}")

    del alone[0], together[0], pulls[0]  # The warm-up.
    times = np.concatenate(pulls)
    return {
        "clients": count,
        "alone_per_s": statistics.median(alone),
        "together_per_s": statistics.median(together),
        "alone_rounds": alone,
        "together_rounds": together,
        "small_pulls": len(times),
        "small_p50_ms": float(np.percentile(times, 50)),
        "small_p99_ms": float(np.percentile(times, 99)),
    }


def measure(workload: Workload, count: int, rounds: int) -> dict[str, dict[str, Any]]:
    """The figures for each transport. All clients use it, the one with the small pulls too."""
    return {system.name: _measure(system, workload, count, rounds) for system in STORES}
