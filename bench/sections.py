"""Which workloads make a run, and who takes part in each."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace

from contenders import EMBEDDED, HOST, HOST_LOG, OTHERS, TCP, TCP_LOG, TLS, System, on_nodes
from embank._bench.workloads import LARGE_LOOKUP, LAYERS, SMALL_LOOKUP, STEP, Workload
from processes import running
from rounds import Figures, Race

SHAPES = {
    "large": replace(LAYERS, title="layers, large"),
    "bags": replace(LAYERS, title="layers, bags", tables=8, ids=20 * 1024, bag=20, per_round=8),
    "small": replace(LAYERS, title="layers, small", dim=16, ids=256, per_round=40),
    "wide": replace(LAYERS, title="layers, wide", tables=200, rows=20_000, dim=16, ids=512),
    "tiny": replace(LAYERS, title="layers, tiny", tables=2, dim=32, ids=256, per_round=200),
}
_ONE_TABLE = replace(LAYERS, tables=1, rows=50_000, ids=256, per_round=4)
LAYER_VARIANTS = {
    "collection": replace(LAYERS, title="layers, large, one collection", variant="collection"),
    "clipped": replace(LAYERS, title="layers, large, clipped", variant="clipped"),
    "tiny-clipped": replace(SHAPES["tiny"], title="layers, tiny, clipped", variant="clipped"),
    "tied-head": replace(_ONE_TABLE, title="layers, a tied head", variant="tied head"),
}
# Where tables grow there are fewer of them, so that all contenders fit in memory at once.
STEP_VARIANTS = {
    "uniform": replace(STEP, title="step, uniform ids", uniform=True, per_round=8),
    "dim16": replace(STEP, title="step, dim 16", dim=16),
    "dim256": replace(STEP, title="step, dim 256, 8 tables", dim=256, tables=8, per_round=8),
    "pooled": replace(STEP, title="step, 1,024 bags of 20", ids=20 * 1024, bag=20, per_round=4),
    "adam": replace(STEP, title="step, Adam", optimizer="adam", per_round=8),
}
# A race of its own, because these servers do not fit in memory beside all the others.
SERVERS_STEP = replace(STEP, title="step, other servers", per_round=4)
NODES_PULL = replace(SMALL_LOOKUP, title="pull of 64 ids", rows=STEP.rows, ids=64)
UNSCALED = replace(STEP, title="step, 8 tables", tables=8, per_round=40)
MORE_ROWS = replace(UNSCALED, title="step, 8 tables, 10 times the rows", rows=10 * STEP.rows)
MORE_IDS = replace(
    UNSCALED, title="step, 8 tables, 10 times the batch", ids=10 * STEP.ids, per_round=4
)

IN_MEMORY = EMBEDDED, HOST, TCP


@dataclass(frozen=True)
class Plan:
    peers: Collection[str]
    rounds: int
    tiny: bool

    def sized(self, workload: Workload) -> Workload:
        if not self.tiny:
            return workload
        ids = max(workload.ids // 64, min(workload.ids, 16))
        tables = min(workload.tables, 3)
        return replace(workload, tables=tables, rows=workload.rows // 200, ids=ids, per_round=2)

    def others(self, *names: str) -> list[System]:
        """Those of the peers and limits `names` that the user asked for."""
        return [system for name in names if name in self.peers for system in OTHERS[name]]

    def race(self, systems: Sequence[System], *workloads: Workload) -> dict[str, Figures]:
        with running([(one, self.sized(work)) for work in workloads for one in systems]) as ready:
            return Race(ready).run(self.rounds)

    def races(self, section: str) -> Iterator[dict[str, Figures]]:
        if layers := (SHAPES | LAYER_VARIANTS).get(section):
            others = self.others("pytorch", *["fbgemm"] * (section in ("large", "bags")))
            yield self.race([EMBEDDED, HOST_LOG, TCP_LOG, *others], layers)
        elif section == "step":
            others = self.others("pytorch", "fbgemm", "rpc", "copy", "tcp")
            yield self.race([*IN_MEMORY, TLS, *others], STEP)
        elif section == "servers":
            yield self.race([HOST, TCP, *self.others("tensorflow", "redis")], SERVERS_STEP)
        elif section == "lookup":
            # PyTorch's lookup is index_select, which takes part as the limit "gather".
            others = self.others("fbgemm", "rpc", "tensorflow", "redis", "gather", "tcp")
            systems = [*IN_MEMORY, TLS, *others]
            with running([(system, self.sized(LARGE_LOOKUP)) for system in systems]) as ready:
                yield Race(ready).run(self.rounds)
                for process in ready:  # Both lookups read the same table.
                    process.workload = self.sized(SMALL_LOOKUP)
                yield Race(ready).run(self.rounds)
        elif section == "nodes":
            yield self.race([HOST, on_nodes(HOST, 3), TCP, on_nodes(TCP, 3)], NODES_PULL)
        elif section == "scale":
            yield self.race(IN_MEMORY, UNSCALED, MORE_ROWS, MORE_IDS)
        else:
            others = self.others("pytorch", "fbgemm")
            yield self.race([*IN_MEMORY, *others], STEP_VARIANTS[section])
