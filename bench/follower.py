"""Measures how soon a follower under load serves new checkpoints, and what that costs its pulls."""

import contextlib
import itertools
import multiprocessing
import os
import time
from multiprocessing.connection import Connection
from pathlib import Path
from typing import NamedTuple

import numpy as np

import embank
from embank._bench import positive, start_node
from embank._bench.workloads import STEP, Workload
from standalone import (
    NAMES,
    change_one_percent,
    filled_store,
    memory_bytes,
    new_parser,
    report,
    step_of_size,
)

IDS = 32  # Of each table, in a pull.
QUIET_SECONDS = 1.0  # Before each checkpoint.


def pull_until_told(address: str, rows: int, pipe: Connection) -> None:
    """Pulls without a pause. Sends back each pull's start, end and version, or -1 if it failed."""
    batches = np.random.default_rng(os.getpid()).integers(0, rows, (3125, len(NAMES), IDS))
    requests = [dict(zip(NAMES, batch, strict=True)) for batch in batches]
    pulls = []
    with embank.connect(address, transport="tcp") as store:
        store.pull(requests[0])
        pipe.send("ready")
        for count, request in enumerate(itertools.cycle(requests)):
            if count % 64 == 0 and pipe.poll():
                break
            start = time.time()
            try:
                version = store.pull(request).version
            except embank.Error:
                version = -1
            pulls.append((start, time.time(), version))
    pipe.send(np.array(pulls))


class Round(NamedTuple):
    """A checkpoint's version, and times on the clock that files and all processes share."""

    version: int
    begun: float
    published: float
    merged: float


def one_round(trainer: embank.Store, follower: embank.Store, work: Workload, full: bool) -> Round:
    changed = change_one_percent(trainer, work, seed=trainer.version)
    time.sleep(0.2 + QUIET_SECONDS)
    begun = time.time()
    checkpoint = trainer.checkpoint(full=full)
    assert checkpoint.full == full
    published = Path(checkpoint.path).stat().st_ctime  # It is published by a rename.
    follower.pull({"empty": [0]}, min_version=checkpoint.version)
    list(follower.table("empty").scan())  # A scan waits until the overlay is folded in.
    time.sleep(0.02)  # Gives the follower time to free the overlay.
    merged = time.time()
    served, trained = follower.pull(changed), trainer.pull(changed)
    assert all(np.array_equal(served[name], trained[name]) for name in NAMES)
    return Round(checkpoint.version, begun, published, merged)


def show(pipes: list[Connection], rounds: list[Round], full: bool) -> None:
    """Stops the clients, and reports on their pulls. The goals for time are for increments."""
    for pipe in pipes:
        pipe.send("stop")
    starts, ends, versions = np.concatenate([pipe.recv() for pipe in pipes]).T

    def p99(spans: list[tuple[float, float]]) -> float:
        """In milliseconds, of the pulls that overlap the spans."""
        during = np.any([(ends > first) & (starts < last) for first, last in spans], axis=0)
        return float(np.percentile((ends - starts)[during], 99)) * 1e3

    delays = [ends[versions >= one.version].min() - one.published for one in rounds]
    quiet = p99([(one.begun - QUIET_SECONDS, one.begun) for one in rounds])
    busy = p99([(one.published, one.merged) for one in rounds])
    report("served after its publication, median", np.median(delays), "s")
    report("the same, longest", max(delays), "s", "" if full else "goal: 1 s")
    report(f"failed pulls of {len(versions)}", np.sum(versions < 0), "", "goal: 0")
    report("p99 pull, quiet", quiet, "ms")
    goal = "" if full else "; goal: 2"
    report("p99 pull, until it is folded in", busy, "ms", f"{busy / quiet:.3g} times{goal}")


def start_clients(count: int, address: str, rows: int) -> list[Connection]:
    context = multiprocessing.get_context("spawn")
    pipes = []
    for _ in range(count):
        ours, theirs = context.Pipe()
        context.Process(target=pull_until_told, args=(address, rows, theirs), daemon=True).start()
        pipes.append(ours)
    for pipe in pipes:
        pipe.recv()
    return pipes


def main() -> None:
    parser = new_parser(__doc__, rounds=12)
    parser.add_argument("--clients", type=positive, default=1, help="that pull; default: 1")
    options = parser.parse_args()
    if options.rounds > 16:
        parser.error("--rounds must be at most 16, so that no full checkpoint comes among them")
    work = step_of_size(options.gigabytes, row_bytes=STEP.dim * 4)
    print(f"embank {embank.__version__}; {options.gigabytes:g} GB of rows, and as much of slots")
    print("The clients pull over TCP.")

    with contextlib.ExitStack() as stack:
        trainer = stack.enter_context(filled_store(work, options.dir, "checkpoint", keep=2))
        trainer.create_table("empty", 1)
        folder, start = Path(trainer.checkpoint().path).parent, time.perf_counter()
        address, process = start_node(stack, "--listen", "127.0.0.1:0", "--follow", str(folder))
        report("ready after", time.perf_counter() - start, "s")
        follower = stack.enter_context(embank.connect(address, timeout=300))
        for full, count in (False, options.rounds), (True, max(1, options.rounds // 4)):
            print(f"\n{count} {'full' if full else 'incremental'} checkpoints that changed 1%")
            pipes = start_clients(options.clients, address, work.rows)
            show(pipes, [one_round(trainer, follower, work, full) for _ in range(count)], full)
            report("peak RSS so far", memory_bytes("VmHWM", process) / 1e9, "GB")


if __name__ == "__main__":
    main()
