"""Which workloads make a run, and who takes part in each."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from contenders import COPY, EMBEDDED, FBGEMM, GATHER, PYTORCH, TCP, System
from embank._bench.workloads import LARGE_LOOKUP, SMALL_LOOKUP, STEP, Workload
from processes import running
from rounds import Figures, Race

# Where tables grow there are fewer of them, so that all contenders fit in memory at once.
VARIANTS = {
    "uniform": replace(STEP, title="step, uniform ids", uniform=True, per_round=8),
    "dim16": replace(STEP, title="step, dim 16", dim=16),
    "dim256": replace(STEP, title="step, dim 256, 8 tables", dim=256, tables=8, per_round=8),
    "bags": replace(STEP, title="step, 1,024 bags of 20", ids=20 * 1024, bag=20, per_round=4),
    "adam": replace(STEP, title="step, Adam", optimizer="adam", per_round=8),
    "log": replace(STEP, title="step, with the log", log=True, per_round=8),
}
UNSCALED = replace(STEP, title="step, 8 tables", tables=8, per_round=40)
MORE_ROWS = replace(UNSCALED, title="step, 8 tables, 10 times the rows", rows=10 * STEP.rows)
MORE_IDS = replace(
    UNSCALED, title="step, 8 tables, 10 times the batch", ids=10 * STEP.ids, per_round=4
)


@dataclass(frozen=True)
class Plan:
    systems: Sequence[System]
    rounds: int
    tiny: bool

    def sized(self, workload: Workload) -> Workload:
        if not self.tiny:
            return workload
        ids = max(workload.ids // 64, min(workload.ids, 16))
        tables = min(workload.tables, 3)
        return replace(workload, tables=tables, rows=workload.rows // 200, ids=ids, per_round=2)

    def race(
        self, workloads: Sequence[Workload], takes_part: Callable[[System], bool]
    ) -> dict[str, Figures]:
        systems = list(filter(takes_part, self.systems))
        with running([(one, self.sized(work)) for work in workloads for one in systems]) as ready:
            return Race([(process, process.workload) for process in ready]).run(self.rounds)


def step(plan: Plan) -> Iterator[dict[str, Figures]]:
    yield plan.race([STEP], lambda system: system is not GATHER)


def lookup(plan: Plan) -> Iterator[dict[str, Figures]]:
    # PyTorch's lookup is index_select, which takes part as a limit.
    systems = [system for system in plan.systems if system not in (PYTORCH, COPY)]
    with running([(system, plan.sized(LARGE_LOOKUP)) for system in systems]) as ready:
        for workload in LARGE_LOOKUP, SMALL_LOOKUP:
            yield Race([(process, plan.sized(workload)) for process in ready]).run(plan.rounds)


def scale(plan: Plan) -> Iterator[dict[str, Figures]]:
    yield plan.race([UNSCALED, MORE_ROWS, MORE_IDS], (EMBEDDED, TCP).__contains__)


def _variant(workload: Workload) -> Callable[[Plan], Iterator[dict[str, Figures]]]:
    def run(plan: Plan) -> Iterator[dict[str, Figures]]:
        yield plan.race([workload], (EMBEDDED, TCP, PYTORCH, FBGEMM).__contains__)

    return run


RACES = {"step": step, "lookup": lookup, "scale": scale} | {
    name: _variant(workload) for name, workload in VARIANTS.items()
}
