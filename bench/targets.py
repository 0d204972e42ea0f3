"""The speed that embank aims for, and whether a run's results reach it."""

import math
import operator
from collections.abc import Iterator
from typing import Any, NamedTuple

import logged
from alter import TABLES
from clients import STORES as BUSY_STORES
from contenders import (
    EMBEDDED,
    FBGEMM,
    HOST,
    HOST_LOG,
    PYTORCH,
    RPC_TCP,
    TCP,
    TLS,
    System,
    on_nodes,
)
from embank._bench.workloads import LARGE_LOOKUP, SMALL_LOOKUP, STEP, Workload
from sections import IN_MEMORY, MORE_IDS, MORE_ROWS, NODES_PULL, SHAPES, UNSCALED

RELATIONS = {">=": operator.ge, "<=": operator.le}
# The layers' speed against PyTorch: embedded, and on a node of the same host with its log.
LAYER_GOALS = {
    "large": (4, 2.5),
    "bags": (5, 3),
    "small": (2, 1.5),
    "wide": (2, 1.5),
    "tiny": (1.2, 0.8),
}
# Where the disk needs longer for the log's bytes than a target allows, this many times as long.
DISK_MARGIN = 1.2


class Target(NamedTuple):
    work: str
    what: str
    relation: str
    bound: float
    value: float  # NaN if it was not measured.
    ms: float = math.nan  # With a log: the time of a step, and the bytes that it logs.
    log_bytes: float = math.nan


def _place(system: System) -> str:
    return system.name.removeprefix("embank, ")


class _Targets:
    def __init__(self, results: dict[str, Any]) -> None:
        self._results = results

    def _figure(self, *keys: str) -> float:
        found = self._results
        for key in keys[:-1]:
            found = found.get(key, {})
        return float(found.get(keys[-1], math.nan))

    def _timed(self, workload: Workload, system: System, figure: str = "ms") -> float:
        return self._figure("workloads", workload.title, system.name, figure)

    def _against(self, work: Workload, ours: System, other: System, goal: str) -> Target:
        """A goal with >= is for our speed against the other's, and one with <= for our time."""
        relation, bound = goal.split()
        ms, theirs = self._timed(work, ours), self._timed(work, other)
        what, value = ("speed", theirs / ms) if relation == ">=" else ("time", ms / theirs)
        log_bytes = self._timed(work, ours, "log_bytes") or math.nan
        title, what = f"{work.title}, {_place(ours)}", f"{what} against {_place(other)}"
        return Target(title, what, relation, float(bound), value, ms, log_bytes)

    def layers(self) -> Iterator[Target]:
        for shape, (embedded, on_node) in LAYER_GOALS.items():
            yield self._against(SHAPES[shape], EMBEDDED, PYTORCH, f">= {embedded}")
            if shape == "large":
                yield self._against(SHAPES[shape], EMBEDDED, FBGEMM, ">= 2")
            yield self._against(SHAPES[shape], HOST_LOG, PYTORCH, f">= {on_node}")

    def log(self) -> Iterator[Target]:
        for system in IN_MEMORY:
            ms, plain, log_bytes, checkpoints = (
                self._figure("log", system.name, figure)
                for figure in ("ms", "plain_ms", "log_bytes", "checkpoints")
            )
            value = ms / plain if checkpoints >= logged.CHECKPOINTS else math.nan
            work = f"the log, {_place(system)}"
            yield Target(work, "mean time against no log", "<=", 1.5, value, ms, log_bytes)

    def transports(self) -> Iterator[Target]:
        yield self._against(STEP, TCP, RPC_TCP, ">= 2")
        yield self._against(LARGE_LOOKUP, TCP, RPC_TCP, ">= 2.5")
        yield self._against(LARGE_LOOKUP, HOST, EMBEDDED, "<= 2")
        yield self._against(SMALL_LOOKUP, HOST, EMBEDDED, "<= 2")
        yield self._against(STEP, TLS, TCP, "<= 1.6")
        yield self._against(NODES_PULL, on_nodes(TCP, 3), TCP, "<= 4")

    def clients(self) -> Iterator[Target]:
        for system in BUSY_STORES:
            alone, together, small_p99 = (
                self._figure("clients", system.name, figure)
                for figure in ("alone_per_s", "together_per_s", "small_p99_ms")
            )
            work = f"16 clients, {_place(system)}"
            yield Target(work, "small pulls' p99, in steps", "<=", 2, small_p99 * alone / 1e3)
            yield Target(work, "throughput against one client", ">=", 1, together / alone)

    def sizes(self) -> Iterator[Target]:
        for name in TABLES:
            ratio = self._figure("alter", name, "peak") / self._figure("alter", name, "after")
            yield Target(f"alter, {name}", "peak memory, against the new table", "<=", 1.1, ratio)
        for more, workload in ("rows", MORE_ROWS), ("batch", MORE_IDS):
            for system in IN_MEMORY:
                growth = self._timed(workload, system) / self._timed(UNSCALED, system)
                work, per_id = f"10 times the {more}, {_place(system)}", UNSCALED.ids / workload.ids
                yield Target(work, "time per id, against before", "<=", 1.5, growth * per_id)


def _judge(target: Target, disk_bytes_a_second: float) -> dict[str, Any]:
    work, what, relation, bound, value, ms, log_bytes = target
    judged: dict[str, Any] = {"work": work, "what": what, "goal": f"{relation} {bound:g}"}
    if math.isnan(value):
        return judged | {"value": None, "met": None, "disk": None}
    met, disk = RELATIONS[relation](value, bound), None
    if not math.isnan(disk_ms := log_bytes / disk_bytes_a_second * 1e3):
        allowed = ms * (value / bound if relation == ">=" else bound / value)
        lifted = DISK_MARGIN * disk_ms if disk_ms > allowed else None
        met = met if lifted is None else ms <= lifted
        disk = {"ms": disk_ms, "allowed_ms": allowed, "lifted_ms": lifted, "taken_ms": ms}
    return judged | {"value": value, "met": met, "disk": disk}


def assess(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Every target. Its value is None if the run lacks its section or one of its contenders."""
    run = _Targets(results)
    targets = *run.layers(), *run.log(), *run.transports(), *run.clients(), *run.sizes()
    return [_judge(target, results.get("disk_bytes_per_s", math.nan)) for target in targets]
