"""Measures what a training step costs on three nodes and on one, all on this machine."""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import embank
from embank._bench import positive, start_node
from embank._bench.workloads import STEP, Batches, Ids
from peers.embank_store import EmbankStep, fill
from peers.servers import reserved_address
from worker import cpu_seconds

GOAL = 1.5  # The most CPU time that three nodes may spend for each unit that one spends.
MODES = {"memory": "in memory", "log": "with the log"}


class Cost(NamedTuple):
    """Milliseconds for each step. CPU time is user and system time, of all threads."""

    wall: float
    nodes: float
    client: float
    total: float


class Cluster(NamedTuple):
    store: embank.Store
    pids: list[int]


@contextlib.contextmanager
def running_cluster(size: int, log: bool, shards: int | None) -> Iterator[Cluster]:
    with contextlib.ExitStack() as stack:
        lines = []
        for number in range(size):
            lines += ["[[node]]", f'name = "n{number}"', f'listen = "{reserved_address(stack)}"']
            lines += [f'peer = "{reserved_address(stack)}"'] if size > 1 else []
            lines += [f'data_dir = "n{number}"'] if log else []
            lines += [f"shards = {shards}"] if shards else []
        if log:  # No checkpoint may fall into a round.
            lines += ["[storage]", 'max_log_bytes = "1000GiB"', "[checkpoint]", 'every = "never"']
        config = Path(stack.enter_context(tempfile.TemporaryDirectory())) / "cluster.toml"
        config.write_text("\n".join(lines))

        nodes = [start_node(stack, str(config), "--node", f"n{number}") for number in range(size)]
        store = stack.enter_context(embank.connect(nodes[-1][0]))
        yield Cluster(store, [pid for _, pid in nodes])


def timed_round(step: EmbankStep, pids: list[int], batches: list[Ids]) -> Cost:
    """The clocks stop only when a pull has seen the last push."""
    probe = STEP.probe(batches[-1])
    time.sleep(0.05)  # Lets the other cluster's threads stop spinning.
    step.pull(probe)

    def clocks() -> list[float]:
        return [time.perf_counter(), sum(map(cpu_seconds, pids)), time.process_time()]

    start = clocks()
    for batch in batches:
        step.run(batch)
    step.pull(probe)
    wall, nodes, client = np.subtract(clocks(), start) * 1e3 / len(batches)
    return Cost(wall, nodes, client, nodes + client)


def measure(log: bool, arguments: argparse.Namespace) -> list[list[Cost]]:
    """The rounds of one node and of three, taken in turn on the same fresh batches."""
    supply = Batches()
    with (
        running_cluster(1, log, arguments.shards) as one,
        running_cluster(3, log, arguments.shards) as three,
    ):
        for cluster in one, three:
            fill(cluster.store, STEP)
        steps = [(EmbankStep(cluster.store, STEP), cluster.pids) for cluster in (one, three)]
        costs: list[list[Cost]] = [[], []]
        for _ in range(1 + arguments.rounds):
            batches = supply.take(arguments.steps)
            for rounds, (step, pids) in zip(costs, steps, strict=True):
                rounds.append(timed_round(step, pids, batches))
        on_one, on_three = (step.as_array(step.pull(batches[-1])) for step, _ in steps)
        if not np.array_equal(on_one, on_three):
            sys.exit("one node and three computed different rows")
    return [rounds[1:] for rounds in costs]  # The first round warms up.


def report(title: str, one: list[Cost], three: list[Cost]) -> None:
    def line(name: str, figures: list[float]) -> None:
        print(f"  {name:<30}" + "".join(f"{figure:>12.2f}" for figure in figures))

    columns = "wall", "CPU, nodes", "CPU, client", "CPU, total"
    print(f"\n{title:<32}" + "".join(f"{column:>12}" for column in columns))
    for name, rounds in ("1 node, median ms", one), ("3 nodes, median ms", three):
        line(name, [statistics.median(column) for column in zip(*rounds, strict=True)])
    ratios = np.divide(three, one)
    line("3 : 1, median of the rounds", np.median(ratios, axis=0).tolist())
    line("3 : 1, lowest", ratios.min(axis=0).tolist())
    line("3 : 1, highest", ratios.max(axis=0).tolist())
    sys.stdout.flush()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=list(MODES), help="default: both")
    parser.add_argument("--rounds", type=positive, default=9, help="timed rounds; default: 9")
    parser.add_argument("--steps", type=positive, default=20, help="in a round; default: 20")
    parser.add_argument("--shards", type=positive, help="per table and node; default: the node's")
    arguments = parser.parse_args()

    print(f"embank {embank.__version__}, {len(os.sched_getaffinity(0))} cores")
    print(f"The goal for CPU time is a ratio of at most {GOAL}.")
    for mode in [arguments.only] if arguments.only else MODES:
        report(f"step, {MODES[mode]}", *measure(mode == "log", arguments))


if __name__ == "__main__":
    main()
