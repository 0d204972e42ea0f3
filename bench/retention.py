"""What admission, expiry and a cap add to a step. docs/performance.md has the method."""

import argparse
import time
from typing import Any

import numpy as np

import embank
from embank._bench import positive
from embank._bench.workloads import LR, STEP, Batches, Ids, Trainer
from standalone import NAMES

RULES: dict[str, dict[str, int]] = {
    "no rules": {},
    "admit_after=2, ttl_steps=1000": {"admit_after": 2, "ttl_steps": 1000},
    "admit_after=2, ttl_steps=100": {"admit_after": 2, "ttl_steps": 100},
    "max_rows=50_000": {"max_rows": 50_000},
}
STEPS_IN_ROUND = 20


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

    def admissions(self) -> int:
        return sum(table["admissions"] for table in self.store.status()["tables"].values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=positive, default=25, help="timed rounds; default: 25")
    rounds = parser.parse_args().rounds
    trainers, supply = [RuledTrainer(rules) for rules in RULES.values()], Batches()

    def one_round() -> list[float]:
        batches = supply.take(STEPS_IN_ROUND)
        return [trainer.timed(batches) for trainer in trainers]

    # The warm-up outlasts the longest ttl_steps, so that rows come and go at a steady rate.
    for _ in range(1200 // STEPS_IN_ROUND):
        one_round()
    before = [trainer.admissions() for trainer in trainers]
    times = np.transpose([one_round() for _ in range(rounds)])

    print(f"{'':<32}{'median ms':>10}{'ratio':>8}  rows created in a step")
    for name, trainer, earlier, own in zip(RULES, trainers, before, times, strict=True):
        created = (trainer.admissions() - earlier) // (rounds * STEPS_IN_ROUND)
        print(f"{name:<32}{np.median(own):>10.2f}{np.median(own / times[0]):>8.3f}  {created}")


if __name__ == "__main__":
    main()
