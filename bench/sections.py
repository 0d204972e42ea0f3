"""Which workloads make a run, and who takes part in each."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from contenders import EMBEDDED, OTHERS, TCP, TLS, System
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
    peers: Collection[str]
    tls: bool
    rounds: int
    tiny: bool

    def sized(self, workload: Workload) -> Workload:
        if not self.tiny:
            return workload
        ids = max(workload.ids // 64, min(workload.ids, 16))
        tables = min(workload.tables, 3)
        return replace(workload, tables=tables, rows=workload.rows // 200, ids=ids, per_round=2)

    def systems(self, others: Collection[str], tls: bool = False) -> list[System]:
        """embank, and those of `others` that the user asked for."""
        chosen = [one for name, one in OTHERS.items() if name in others and name in self.peers]
        return [EMBEDDED, TCP, *([TLS] if tls else []), *chosen]

    def race(self, systems: Sequence[System], *workloads: Workload) -> dict[str, Figures]:
        with running([(one, self.sized(work)) for work in workloads for one in systems]) as ready:
            return Race(ready).run(self.rounds)

    def races(self, section: str) -> Iterator[dict[str, Figures]]:
        if section == "step":
            yield self.race(self.systems(OTHERS.keys() - {"gather"}, self.tls), STEP)
        elif section == "lookup":
            # PyTorch's lookup is index_select, which takes part as the limit "gather".
            systems = self.systems(OTHERS.keys() - {"pytorch", "copy"}, self.tls)
            with running([(system, self.sized(LARGE_LOOKUP)) for system in systems]) as ready:
                yield Race(ready).run(self.rounds)
                for process in ready:  # Both lookups read the same table.
                    process.workload = self.sized(SMALL_LOOKUP)
                yield Race(ready).run(self.rounds)
        elif section == "scale":
            yield self.race(self.systems([]), UNSCALED, MORE_ROWS, MORE_IDS)
        else:
            yield self.race(self.systems(["pytorch", "fbgemm"]), VARIANTS[section])
