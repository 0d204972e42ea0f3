"""Runs contenders in turn on the same fresh batches, so that all meet the same noise."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from statistics import median
from typing import Any

import numpy as np

from contenders import Setting
from embank._bench.workloads import Batches, Floats
from processes import BenchError, Process, say_once
from worker import Round, bytes_logged

TRIALS = 3  # The short rounds in which each setting is tried.

# The results of one workload, as they go into the JSON file: for each contender, its figures.
Figures = dict[str, dict[str, Any]]


def describe(setting: Setting) -> str:
    return ", ".join(f"{name}={value}" for name, value in setting.items())


def check_same_rows(title: str, rows: Mapping[str, Floats]) -> None:
    (first, expected), *others = rows.items()
    for name, found in others:
        # Adagrad's first step is lr * sign(g), so a sum that rounds across 0 moves a number far.
        if found.shape != expected.shape or np.mean(np.abs(found - expected) <= 1e-5) < 0.9999:
            raise BenchError(f"{title}: {name} and {first} computed different rows")


class Race:
    """Processes with the same workload get the same batches, in the same order."""

    def __init__(self, processes: Sequence[Process]) -> None:
        self._processes = processes
        self._supplies = {one.workload: Batches(one.workload) for one in processes}

    def _round(
        self, settings: Mapping[Process, Setting], share: float = 1
    ) -> Iterator[tuple[Process, Round]]:
        batches = {
            workload: supply.take(max(1, round(workload.per_round * share)))
            for workload, supply in self._supplies.items()
        }
        for process in self._processes:
            process.call("load", batches[process.workload], settings[process])
            taken = process.call("run")
            if not (process.system.spins or process.call("await_quiet")):
                say_once(f"warning: {process.system.name} uses the CPU while others are timed")
            yield process, taken

    def _fastest_settings(self) -> dict[Process, Setting]:
        """Also the warm-up. Every contender runs every trial, as all must see the same pushes."""
        calls: dict[tuple[Process, str], list[float]] = defaultdict(list)
        for turn in range(TRIALS * max(len(one.settings) for one in self._processes)):
            settings = {one: one.settings[turn % len(one.settings)] for one in self._processes}
            for process, taken in self._round(settings, share=0.2):
                calls[process, describe(settings[process])] += taken.calls
        return {
            one: min(one.settings, key=lambda setting: median(calls[one, describe(setting)]))
            for one in self._processes
        }

    def _check(self) -> None:
        for workload, supply in self._supplies.items():
            (batch,) = supply.take(1)
            alike = [one for one in self._processes if one.workload == workload]
            rows = {one.system.name: one.call("rows", batch) for one in alike}
            check_same_rows(workload.title, {k: v for k, v in rows.items() if v is not None})

    def run(self, rounds: int) -> dict[str, Figures]:
        """Gives the figures of each workload, by its title."""
        settings = self._fastest_settings()
        measured: dict[Process, list[Round]] = defaultdict(list)
        for _ in range(rounds):
            for process, taken in self._round(settings):
                measured[process].append(taken)
        self._check()

        results: dict[str, Figures] = defaultdict(dict)
        for process, its in measured.items():
            calls = np.concatenate([one.calls for one in its]) * 1e3
            each_round = [(one.end - one.start) * 1e3 / len(one.calls) for one in its]
            results[process.workload.title][process.system.name] = {
                "role": process.system.role,
                "version": process.version,
                "ms": median(each_round),
                "rounds_ms": each_round,
                "p50_ms": float(np.percentile(calls, 50)),
                "p99_ms": float(np.percentile(calls, 99)),
                "cpu_ms": sum(one.cpu for one in its) * 1e3 / len(calls),
                "rounds_server_cpu_ms": [one.server_cpu * 1e3 / len(one.calls) for one in its],
                "log_bytes": bytes_logged([one.log_growth for one in its], len(its[0].calls)),
                "setting": describe(settings[process]),
            }
        return results
