"""Times a converted model's training step beside the same model on torch.nn.

All contenders run one loop with torch's own Adagrad, take turns on the same batches, and must end
with the same rows.
"""

import argparse
import contextlib
import copy
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import nn

import embank
import embank.torch
from embank._bench import positive
from embank._bench.workloads import LR, STEP, Batches, Workload

PEER = "torch.nn"
MAX_NORM = 1.0


@dataclass(frozen=True)
class Case:
    work: Workload
    clips: bool = False
    has_tied_head: bool = False  # Its loss scores every row, so every row has a gradient.


SMALL = replace(STEP, tables=2, rows=10_000, dim=32, ids=64, per_round=200)
CASES = {
    "26 tables, 4,096 ids": Case(STEP),
    "the same, clipped": Case(STEP, clips=True),
    "2 tables, 64 ids": Case(SMALL),
    "the same, clipped ": Case(SMALL, clips=True),
    "a tied head": Case(replace(STEP, tables=1, rows=50_000, ids=256), has_tied_head=True),
}


class Model(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        work, self.has_tied_head = case.work, case.has_tied_head
        self.tables = nn.ModuleList(
            nn.Embedding(work.rows, work.dim, sparse=not case.has_tied_head)
            for _ in range(work.tables)
        )
        self.gradients = list(torch.tensor(work.gradients()))

    def backward(self, batch: torch.Tensor) -> None:
        rows = [table(ids) for table, ids in zip(self.tables, batch, strict=True)]
        if self.has_tied_head:
            scores = nn.functional.linear(rows[0], self.get_parameter("tables.0.weight"))
            torch.autograd.backward(nn.functional.cross_entropy(scores, batch[0].flip(0)))
        else:
            torch.autograd.backward(rows, self.gradients)


def clip_sparse(model: Model) -> None:
    """torch's own function refuses sparse gradients, and dense ones would be far slower."""
    values = []
    for weight in model.parameters():
        assert weight.grad is not None
        weight.grad = weight.grad.coalesce()
        values.append(weight.grad._values())
    factor = (MAX_NORM / (nn.utils.get_total_norm(values) + 1e-6)).clamp(max=1)
    torch._foreach_mul_(values, factor)


def trainer(model: Model, case: Case, is_peer: bool) -> Callable[[torch.Tensor], None]:
    optimizer = torch.optim.Adagrad(model.parameters(), LR, initial_accumulator_value=0.1)

    def step(batch: torch.Tensor) -> None:
        optimizer.zero_grad()
        model.backward(batch)
        if case.clips and is_peer:
            clip_sparse(model)
        elif case.clips:
            nn.utils.clip_grad_norm_(model.parameters(), MAX_NORM)
        optimizer.step()

    return step


@contextlib.contextmanager
def store_on_node() -> Iterator[embank.Store]:
    command = sys.executable, "-m", "embank", "serve", "--listen", "127.0.0.1:0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as node:
        try:
            assert node.stdout is not None
            with embank.connect(node.stdout.readline().split()[-1].decode()) as store:
                yield store
        finally:
            node.terminate()


def measure(case: Case, rounds: int) -> dict[str, float]:
    """The median milliseconds of a step, at each contender's best number of torch's threads."""
    with embank.open() as embedded, store_on_node() as remote:
        models = {PEER: Model(case)}
        for name, store in ("embedded", embedded), ("node", remote):
            models[name] = embank.torch.convert(copy.deepcopy(models[PEER]), store)
        steps = {name: trainer(model, case, name == PEER) for name, model in models.items()}
        batches, medians = Batches(case.work, 0), dict.fromkeys(models, float("inf"))
        for threads in 1, 2:
            torch.set_num_threads(threads)
            times: dict[str, list[float]] = {name: [] for name in models}
            for _ in range(1 + rounds):  # The first warms up.
                taken = [torch.from_numpy(each) for each in batches.take(case.work.per_round)]
                for name, step in steps.items():
                    start = time.perf_counter()
                    for batch in taken:
                        step(batch)
                    with torch.no_grad():
                        models[name].tables[-1](taken[-1][-1, :1])  # It waits for the last push.
                    times[name].append((time.perf_counter() - start) * 1e3 / len(taken))
            medians = {n: min(medians[n], statistics.median(times[n][1:])) for n in models}
        with torch.no_grad():
            rows = [model.tables[0](torch.arange(case.work.rows)) for model in models.values()]
        for ours in rows[1:]:
            torch.testing.assert_close(ours, rows[0], rtol=0, atol=1e-3)
        return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
    print(f"{'median ms, and speed against the peer':40}{PEER:>9}{'embedded':>17}{'node':>17}")
    for title, case in CASES.items():
        tiny = replace(case, work=replace(case.work, rows=200, ids=16, per_round=2))
        times = measure(tiny if options.tiny else case, options.rounds)
        peer = times.pop(PEER)
        ours = "".join(f"{each:10.3f} {peer / each:5.2f}x" for each in times.values())
        print(f"{title:40}{peer:9.3f}{ours}", flush=True)


if __name__ == "__main__":
    main()
