"""The speed that embank aims for, and whether a run's results reach it."""

import operator
from collections.abc import Callable, Iterator
from typing import Any

from contenders import (
    EMBEDDED,
    FBGEMM,
    GATHER,
    PYTORCH,
    RAW_TCP,
    REDIS,
    TCP,
    TENSORFLOW,
    TORCH_RPC,
    System,
)
from embank._bench.workloads import LARGE_LOOKUP, SMALL_LOOKUP, STEP, Workload
from sections import MORE_IDS, MORE_ROWS, UNSCALED

# The work, what is compared, the goal, and how to compute it.
Target = tuple[str, str, str, Callable[[], float]]
RELATIONS = {">=": operator.ge, "<=": operator.le, "<": operator.lt}


def _targets(results: dict[str, Any]) -> Iterator[Target]:
    def ms(workload: Workload, system: System, figure: str = "ms") -> float:
        return float(results["workloads"][workload.title][system.name][figure])

    def speed(
        workload: Workload, ours: System, *others: System, figure: str = "ms"
    ) -> Callable[[], float]:
        """The sum of the others' times, divided by ours."""
        return lambda: sum(ms(workload, one, figure) for one in others) / ms(workload, ours, figure)

    def against_servers(workload: Workload) -> Callable[[], float]:
        return lambda: min(speed(workload, TCP, server)() for server in (TORCH_RPC, TENSORFLOW))

    def time_per_id(workload: Workload, ours: System) -> Callable[[], float]:
        return lambda: ms(workload, ours) / ms(UNSCALED, ours) * UNSCALED.ids / workload.ids

    def clients(figure: str) -> float:
        return float(results["clients"][figure])

    work = "step, embedded"
    yield work, "speed against PyTorch", ">= 6", speed(STEP, EMBEDDED, PYTORCH)
    yield work, "speed against FBGEMM", ">= 1.2", speed(STEP, EMBEDDED, FBGEMM)
    work = "step, TCP"
    yield work, "speed against the faster server", ">= 3", against_servers(STEP)
    yield work, "speed against PyTorch", ">= 3", speed(STEP, TCP, PYTORCH)
    yield work, "speed against embedded + raw TCP", ">= 0.9", speed(STEP, TCP, EMBEDDED, RAW_TCP)
    work, large = "lookup of 16,384, embedded", LARGE_LOOKUP
    yield work, "speed against index_select", ">= 0.7", speed(large, EMBEDDED, GATHER)
    work = "lookup of 16,384, TCP"
    yield work, "speed against the faster server", ">= 3", against_servers(large)
    yield work, "speed against Redis", ">= 15", speed(large, TCP, REDIS)
    yield work, "speed against index_select + raw TCP", ">= 0.9", speed(large, TCP, GATHER, RAW_TCP)
    work, small = "lookup of 16, TCP", SMALL_LOOKUP
    yield work, "speed against Redis, p50", ">= 1.4", speed(small, TCP, REDIS, figure="p50_ms")
    yield work, "speed against Redis, p99", ">= 1", speed(small, TCP, REDIS, figure="p99_ms")
    yield work, "speed against raw TCP, p50", ">= 0.25", speed(small, TCP, RAW_TCP, figure="p50_ms")
    work = "16 clients at once"
    yield (
        work,
        "throughput against one client",
        ">= 1",
        lambda: clients("together_per_s") / clients("alone_per_s"),
    )
    yield (
        work,
        "small pulls' p99, in steps",
        "< 2",
        lambda: clients("small_p99_ms") * clients("alone_per_s") / 1e3,
    )
    for more, workload in ("rows", MORE_ROWS), ("batch", MORE_IDS):
        for where, ours in ("embedded", EMBEDDED), ("TCP", TCP):
            work = f"10 times the {more}, {where}"
            yield work, "time per id, against before", "<= 1.5", time_per_id(workload, ours)


def assess(results: dict[str, Any]) -> list[dict[str, Any]]:
    """Every target. Its value is None if the run lacks one of its contenders."""
    assessed: list[dict[str, Any]] = []
    for work, what, goal, compute in _targets(results):
        relation, bound = goal.split()
        try:
            value = compute()
        except KeyError:
            value = None
        met = None if value is None else RELATIONS[relation](value, float(bound))
        assessed.append({"work": work, "what": what, "goal": goal, "value": value, "met": met})
    return assessed
