"""Runs contenders in turn on the same fresh batches, so that all meet the same noise."""

import statistics
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from contenders import Setting
from embank._bench.workloads import Batches, Floats, Workload
from processes import BenchError, Process
from worker import Round

TRIALS = 3  # The short rounds in which each setting is tried.

# The results of one workload, as they go into the JSON file: for each contender, its figures.
Figures = dict[str, dict[str, Any]]


def describe(setting: Setting) -> str:
    return ", ".join(f"{name}={value}" for name, value in setting.items())


def milliseconds(taken: Round) -> float:
    return (taken.end - taken.start) * 1e3 / len(taken.calls)


def check_same_rows(title: str, rows: Mapping[str, Floats]) -> None:
    (first, expected), *others = rows.items()
    for name, found in others:
        # Adagrad's first step is lr * sign(g), so a sum that rounds across 0 moves a number far.
        if found.shape != expected.shape or np.mean(np.abs(found - expected) <= 1e-5) < 0.9999:
            raise BenchError(f"{title}: {name} and {first} computed different rows")


class Race:
    """Processes with the same workload get the same batches, in the same order."""

    def __init__(self, entries: Sequence[tuple[Process, Workload]]) -> None:
        self._entries = entries
        self._supplies = {workload: Batches(workload) for _, workload in entries}
        self._trials: dict[Process, dict[str, float]] = {}
        self._restless: set[str] = set()

    def _round(
        self, settings: Mapping[Process, Setting], share: float = 1
    ) -> Iterator[tuple[Process, Round]]:
        batches = {
            workload: supply.take(max(1, round(workload.per_round * share)))
            for workload, supply in self._supplies.items()
        }
        for process, workload in self._entries:
            process.call("load", batches[workload], settings[process])
            taken = process.call("run")
            if not process.call("await_quiet") and process.system.name not in self._restless:
                self._restless.add(process.system.name)
                print(f"warning: {process.system.name} uses the CPU while others are timed")
            yield process, taken

    def _fastest_settings(self) -> dict[Process, Setting]:
        """Also the warm-up. Every contender runs every trial, as all must see the same pushes."""
        processes = [process for process, _ in self._entries]
        times: dict[tuple[Process, str], list[float]] = defaultdict(list)
        for turn in range(TRIALS * max(len(process.settings) for process in processes)):
            settings = {one: one.settings[turn % len(one.settings)] for one in processes}
            for process, taken in self._round(settings, share=0.2):
                times[process, describe(settings[process])] += taken.calls
        for (process, setting), calls in times.items():
            self._trials.setdefault(process, {})[setting] = statistics.median(calls) * 1e3
        return {
            one: min(one.settings, key=lambda setting: self._trials[one][describe(setting)])
            for one in processes
        }

    def _check(self) -> None:
        for workload, supply in self._supplies.items():
            (batch,) = supply.take(1)
            rows = {
                process.system.name: process.call("rows", batch)
                for process, its_workload in self._entries
                if its_workload == workload
            }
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
        for process, workload in self._entries:
            calls = np.concatenate([taken.calls for taken in measured[process]]) * 1e3
            each_round = [milliseconds(taken) for taken in measured[process]]
            results[workload.title][process.system.name] = {
                "role": process.system.role,
                "networked": process.system.networked,
                "version": process.version,
                "ms": statistics.median(each_round),
                "rounds_ms": each_round,
                "p50_ms": float(np.percentile(calls, 50)),
                "p99_ms": float(np.percentile(calls, 99)),
                "cpu_ms": sum(taken.cpu for taken in measured[process]) * 1e3 / len(calls),
                "setting": describe(settings[process]),
                "trials_ms": self._trials[process],
            }
        return results
