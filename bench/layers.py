"""Times a converted model's training step beside the same model on torch.nn.

Each contender has a process of its own and runs one loop with torch's own Adagrad. They take turns
on the same batches, and must end with the same rows.
"""

import argparse
import contextlib
import multiprocessing
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, replace
from unittest import mock

import torch
from torch import nn

import embank
import embank.torch
from embank._bench import positive
from embank._bench.workloads import LR, STEP, Batches, Floats, Workload
from processes import TUNED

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


class Trainer:
    """One contender. `address` is a node's, or "" for a store in this process, or None."""

    def __init__(self, case: Case, address: str | None) -> None:
        torch.sparse.check_sparse_tensor_invariants.disable()  # type: ignore[no-untyped-call]
        torch.manual_seed(0)
        self.case, self.is_peer, self.model = case, address is None, Model(case)
        if address is not None:
            embank.torch.convert(self.model, embank.connect(address) if address else embank.open())
        parameters = self.model.parameters()
        self.optimizer = torch.optim.Adagrad(parameters, LR, initial_accumulator_value=0.1)
        self.batches = Batches(case.work)

    def step(self, batch: torch.Tensor) -> None:
        self.optimizer.zero_grad()
        self.model.backward(batch)
        if self.case.clips and self.is_peer:
            clip_sparse(self.model)
        elif self.case.clips:
            nn.utils.clip_grad_norm_(self.model.parameters(), MAX_NORM)
        self.optimizer.step()

    def rows(self, count: int) -> Floats:
        with torch.no_grad():
            rows: Floats = self.model.tables[-1](torch.arange(count)).numpy()
        return rows


trainers: list[Trainer] = []  # A contender's process has one.


def start(case: Case, address: str | None) -> None:
    trainers.append(Trainer(case, address))


def timed_round(threads: int) -> float:
    torch.set_num_threads(threads)
    (trainer,) = trainers
    batches = [torch.from_numpy(each) for each in trainer.batches.take(trainer.case.work.per_round)]
    began = time.perf_counter()
    for batch in batches:
        trainer.step(batch)
    trainer.rows(1)  # It waits for the last push.
    return (time.perf_counter() - began) * 1e3 / len(batches)


def final_rows() -> Floats:
    return trainers[0].rows(trainers[0].case.work.rows)


@contextlib.contextmanager
def running_node() -> Iterator[str]:
    command = sys.executable, "-m", "embank", "serve", "--listen", "127.0.0.1:0"
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as node:
        try:
            assert node.stdout is not None
            yield node.stdout.readline().split()[-1].decode()
        finally:
            node.terminate()


def measure(case: Case, rounds: int) -> dict[str, float]:
    """The median milliseconds of a step, at each contender's best number of torch's threads."""
    with contextlib.ExitStack() as stack:
        addresses = {PEER: None, "embedded": "", "node": stack.enter_context(running_node())}
        spawning, workers = multiprocessing.get_context("spawn"), {}
        for name, address in addresses.items():
            workers[name] = stack.enter_context(ProcessPoolExecutor(1, spawning))
            with mock.patch.dict(os.environ, TUNED if name == PEER else {}):
                workers[name].submit(start, case, address).result()
        medians = dict.fromkeys(workers, float("inf"))
        for threads in {1, len(os.sched_getaffinity(0))}:
            times: dict[str, list[float]] = {name: [] for name in workers}
            for _ in range(1 + rounds):  # The first warms up.
                for name, worker in workers.items():
                    times[name].append(worker.submit(timed_round, threads).result())
            medians = {n: min(medians[n], statistics.median(times[n][1:])) for n in workers}
        theirs, *ours = (worker.submit(final_rows).result() for worker in workers.values())
        torch.testing.assert_close(ours, [theirs] * len(ours), rtol=0, atol=1e-3)
        return medians


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=5, help="default: 5")
    parser.add_argument("--tiny", action="store_true", help="only to see that it runs")
    options = parser.parse_args()
    print(f"{'median ms, and speed against the peer':40}{PEER:>9}{'embedded':>17}{'node':>17}")
    for title, case in CASES.items():
        tiny = replace(case, work=replace(case.work, rows=200, ids=16, per_round=2))
        times = measure(tiny if options.tiny else case, options.rounds)
        peer = times.pop(PEER)
        ours = "".join(f"{each:10.3f} {peer / each:5.2f}x" for each in times.values())
        print(f"{title:40}{peer:9.3f}{ours}", flush=True)


if __name__ == "__main__":
    main()
