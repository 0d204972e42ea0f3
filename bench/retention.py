"""What admission, expiry and a cap add to a step. docs/performance.md has the method."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import embank
from embank._bench.workloads import LR, STEP, Batches, Ids, Trainer

PLAIN = "no rules"
RULES: dict[str, dict[str, int]] = {
    PLAIN: {},
    "admit_after=2, ttl_steps=1000": {"admit_after": 2, "ttl_steps": 1000},
    "admit_after=2, ttl_steps=100": {"admit_after": 2, "ttl_steps": 100},
    "max_rows=50_000": {"max_rows": 50_000},
}
STEPS_IN_ROUND = 20
NAMES = [f"step{i}" for i in range(STEP.tables)]


class ArrivingBatches:
    """The step's batches, in which every 20th id is one that comes only once."""

    def __init__(self) -> None:
        self._batches = Batches()
        self._random = np.random.default_rng(1)

    def take(self, count: int) -> list[Ids]:
        batches = self._batches.take(count)
        for batch in batches:
            batch[:, ::20] = self._random.integers(2**32, 2**63, batch[:, ::20].shape)
        return batches


class RuledTrainer(Trainer):
    """Its tables start empty, so the rules decide which ids have rows."""

    def __init__(self, rules: dict[str, Any]) -> None:
        super().__init__(embank.open(), NAMES)
        for name in NAMES:
            self.store.create_table(name, STEP.dim, optimizer=embank.Adagrad(lr=LR), **rules)

    def timed(self, batches: list[Ids]) -> float:
        """Milliseconds for each step. The clock stops only when a pull has seen the last push."""
        start = time.perf_counter()
        for batch in batches:
            self.run(batch)
        self.pull(STEP.probe(batches[-1]))
        return (time.perf_counter() - start) * 1e3 / len(batches)

    def counts(self) -> Ids:
        """Rows, admissions, and rows that left."""
        tables = self.store.status()["tables"].values()
        each = [(t["rows"], t["admissions"], t["evictions"] + t["expirations"]) for t in tables]
        total: Ids = np.sum(each, axis=0)
        return total


def compare(title: str, take: Callable[[int], list[Ids]], rounds: int) -> None:
    trainers = {name: RuledTrainer(rules) for name, rules in RULES.items()}
    # The warm-up outlasts the longest ttl_steps, so that rows come and go at a steady rate.
    for _ in range(1200 // STEPS_IN_ROUND):
        batches = take(STEPS_IN_ROUND)
        for trainer in trainers.values():
            trainer.timed(batches)

    before = {name: trainer.counts() for name, trainer in trainers.items()}
    times: dict[str, list[float]] = {name: [] for name in trainers}
    for _ in range(rounds):
        batches = take(STEPS_IN_ROUND)
        for name, trainer in trainers.items():
            times[name].append(trainer.timed(batches))

    print(f"\n{title:<32}{'median ms':>10}{'ratio':>8}{'rows':>10}  admitted and gone, a step")
    for name, trainer in trainers.items():
        ratio = statistics.median(np.divide(times[name], times[PLAIN]))
        now = trainer.counts()
        admitted, gone = (now - before[name])[1:] // (rounds * STEPS_IN_ROUND)
        median = statistics.median(times[name])
        print(f"{name:<32}{median:>10.2f}{ratio:>8.3f}{now[0]:>10}  {admitted}, {gone}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=25, help="timed rounds; default: 25")
    rounds = max(parser.parse_args().rounds, 1)

    compare("step", Batches().take, rounds)
    compare("step, with ids never seen", ArrivingBatches().take, rounds)


if __name__ == "__main__":
    main()
