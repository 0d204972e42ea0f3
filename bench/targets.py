"""The speed that embank aims for, and whether a run's results reach it."""

import math
import operator
from collections.abc import Iterator
from typing import Any

import numpy as np

from alter import TABLES
from contenders import EMBEDDED, OTHERS, TCP, System
from embank._bench.workloads import LARGE_LOOKUP, SMALL_LOOKUP, STEP, Workload
from sections import MORE_IDS, MORE_ROWS, UNSCALED

RELATIONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


def _targets(results: dict[str, Any]) -> Iterator[tuple[str, str, str, float]]:
    """The work, what is compared, the goal, and the value, which is NaN if it was not measured."""

    def ms(workload: Workload, system: System, figure: str = "ms") -> float:
        figures = results["workloads"].get(workload.title, {}).get(system.name, {})
        return float(figures.get(figure, math.nan))

    def speed(workload: Workload, ours: System, *others: str, figure: str = "ms") -> float:
        """The sum of the others' times, divided by ours."""
        return sum(ms(workload, OTHERS[one], figure) for one in others) / ms(workload, ours, figure)

    def against_servers(workload: Workload) -> float:
        return float(np.minimum(speed(workload, TCP, "rpc"), speed(workload, TCP, "tensorflow")))

    work = "step, embedded"
    yield work, "speed against PyTorch", ">= 6", speed(STEP, EMBEDDED, "pytorch")
    yield work, "speed against FBGEMM", ">= 1.2", speed(STEP, EMBEDDED, "fbgemm")
    work, floor = "step, TCP", ms(STEP, EMBEDDED) + ms(STEP, OTHERS["tcp"])
    yield work, "speed against the faster server", ">= 3", against_servers(STEP)
    yield work, "speed against PyTorch", ">= 3", speed(STEP, TCP, "pytorch")
    yield work, "speed against embedded + raw TCP", ">= 0.9", floor / ms(STEP, TCP)
    work, large = "lookup of 16,384, embedded", LARGE_LOOKUP
    yield work, "speed against index_select", ">= 0.7", speed(large, EMBEDDED, "gather")
    work = "lookup of 16,384, TCP"
    yield work, "speed against the faster server", ">= 3", against_servers(large)
    yield work, "speed against Redis", ">= 15", speed(large, TCP, "redis")
    yield work, "speed against index_select + raw TCP", ">= 0.9", speed(large, TCP, "gather", "tcp")
    work, small = "lookup of 16, TCP", SMALL_LOOKUP
    yield work, "speed against Redis, p50", ">= 1.4", speed(small, TCP, "redis", figure="p50_ms")
    yield work, "speed against Redis, p99", ">= 1", speed(small, TCP, "redis", figure="p99_ms")
    yield work, "speed against raw TCP, p50", ">= 0.25", speed(small, TCP, "tcp", figure="p50_ms")
    work, clients = "16 clients at once", results.get("clients", {})
    alone, together, small_p99 = (
        clients.get(figure, math.nan)
        for figure in ("alone_per_s", "together_per_s", "small_p99_ms")
    )
    yield work, "throughput against one client", ">= 1", together / alone
    yield work, "small pulls' p99, in steps", "< 2", small_p99 * alone / 1e3
    for name in TABLES:
        sizes = results.get("alter", {}).get(name)
        ratio = sizes["peak"] / sizes["after"] if sizes else math.nan
        yield f"alter, {name}", "peak memory, against the new table", "<= 1.1", ratio
    for more, workload in ("rows", MORE_ROWS), ("batch", MORE_IDS):
        for where, ours in ("embedded", EMBEDDED), ("TCP", TCP):
            growth = ms(workload, ours) / ms(UNSCALED, ours) * UNSCALED.ids / workload.ids
            yield f"10 times the {more}, {where}", "time per id, against before", "<= 1.5", growth


def assess(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Every target. Its value is None if the run lacks one of its contenders."""
    assessed: list[dict[str, Any]] = []
    for work, what, goal, figure in _targets(results):
        relation, bound = goal.split()
        value = None if math.isnan(figure) else figure
        met = None if value is None else RELATIONS[relation](value, float(bound))
        assessed.append({"work": work, "what": what, "goal": goal, "value": value, "met": met})
    return assessed
