"""Measures how soon a follower under load serves new checkpoints, and what that costs its pulls."""

import argparse
import contextlib
import itertools
import multiprocessing
import os
import statistics
import tempfile
import time
from dataclasses import dataclass, replace
from multiprocessing.connection import Connection
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

import embank
from embank._bench import start_node
from embank._bench.workloads import DIM, STEP, TABLES, random_matrix
from figures import memory_bytes, report
from peers.embank_store import fill, table_names

NAMES = table_names(STEP)
CONFIG = '[checkpoint]\nevery = "never"\nkeep = 2\n'
QUIET_SECONDS = 1.0  # Before each checkpoint.

Span = tuple[float, float]


def pull_until_told(address: str, rows: int, ids: int, pipe: Connection) -> None:
    """Pulls without a pause. Sends back each pull's start, end and version, or -1 if it failed."""
    random = np.random.default_rng(os.getpid())
    batches = random.integers(0, rows, (max(1, 100_000 // ids), TABLES, ids))
    requests = [dict(zip(NAMES, batch, strict=True)) for batch in batches]
    pulls = []
    with embank.connect(address) as store:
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


@dataclass
class Round:
    version: int
    quiet: Span
    written: Span  # From the checkpoint's start to its publication.
    taken_in: Span  # From the publication until the follower has merged it.


class Pulls:
    def __init__(self, records: NDArray[np.float64]) -> None:
        self.starts, self.ends, self.versions = records.T

    def milliseconds(self, spans: list[Span]) -> NDArray[np.float64]:
        """The durations of the pulls that overlap the spans."""
        during = np.any([(self.ends > first) & (self.starts < last) for first, last in spans], 0)
        return np.asarray((self.ends - self.starts)[during] * 1e3)

    def delay(self, round_: Round) -> float:
        return float(self.ends[self.versions >= round_.version].min()) - round_.written[1]


def memory(process: int, field: str) -> str:
    return f"{memory_bytes(field, process) / 1e9:.3g} GB"


class Benchmark:
    def __init__(self, trainer: embank.Store, options: argparse.Namespace) -> None:
        self.trainer = trainer
        self.options = options
        self.rows = max(100, int(options.gigabytes * 1e9) // (TABLES * DIM * 4))
        self.random = np.random.default_rng(0)
        fill(trainer, replace(STEP, rows=self.rows))
        trainer.create_table("empty", 1)
        self.folder = Path(trainer.checkpoint().path).parent

    def round(self, follower: embank.Store, full: bool) -> Round:
        count = self.rows // 100
        changed = {name: self.random.choice(self.rows, count, False) for name in NAMES}
        grads = random_matrix(count, DIM, seed=1)
        self.trainer.push({name: (ids, grads) for name, ids in changed.items()})
        time.sleep(0.2)
        calm = time.time()
        time.sleep(QUIET_SECONDS)
        begun = time.time()
        checkpoint = self.trainer.checkpoint(full=full)
        assert checkpoint.full == full
        published = Path(checkpoint.path).stat().st_ctime  # It is published by a rename.
        follower.pull({"empty": [0]}, min_version=checkpoint.version)
        list(follower.table("empty").scan())  # A scan waits until the overlay is folded in.
        time.sleep(0.02)  # Gives the follower time to free the overlay.
        done = time.time()
        served, trained = follower.pull(changed), self.trainer.pull(changed)
        assert all(np.array_equal(served[name], trained[name]) for name in NAMES)
        return Round(checkpoint.version, (calm, begun), (begun, published), (published, done))

    def under_load(self, address: str, full: bool) -> None:
        context = multiprocessing.get_context("spawn")
        pipes = []
        for _ in range(self.options.clients):
            ours, theirs = context.Pipe()
            arguments = (address, self.rows, self.options.ids, theirs)
            context.Process(target=pull_until_told, args=arguments, daemon=True).start()
            pipes.append(ours)
        for pipe in pipes:
            pipe.recv()
        count = max(1, self.options.rounds // 4) if full else self.options.rounds
        with embank.connect(address, timeout=300) as follower:
            rounds = [self.round(follower, full) for _ in range(count)]
        for pipe in pipes:
            pipe.send("stop")
        self.show(Pulls(np.concatenate([pipe.recv() for pipe in pipes])), rounds, full)

    def show(self, pulls: Pulls, rounds: list[Round], full: bool) -> None:
        def goal(text: str) -> str:
            return "" if full else f"goal: {text}"

        print(f"\n{len(rounds)} {'full' if full else 'incremental'} checkpoints that changed 1%")
        delays = [pulls.delay(each) for each in rounds]
        busy = [last - first for first, last in (each.taken_in for each in rounds)]
        report("served after its publication, median", f"{statistics.median(delays):.3g} s")
        report("the same, longest", f"{max(delays):.3g} s", None, goal("1 s"))
        report("folded in and freed after, median", f"{statistics.median(busy):.3g} s")
        failed = int(np.sum(pulls.versions < 0))
        report(f"failed pulls of {len(pulls.versions)}", str(failed), None, goal("0"))
        quiet = pulls.milliseconds([each.quiet for each in rounds])
        quiet_p99 = float(np.percentile(quiet, 99))
        report("median pull, quiet", f"{np.median(quiet):.3g} ms")
        report(f"p99 of {len(quiet)} quiet pulls", f"{quiet_p99:.3g} ms")
        for what, spans, aim in (
            ("while the trainer writes", [each.written for each in rounds], ""),
            ("until it is folded in", [each.taken_in for each in rounds], goal("2")),
        ):
            times = pulls.milliseconds(spans)
            p99 = float(np.percentile(times, 99))
            figure = f"{p99:.3g} ms"
            report(f"p99 of {len(times)} pulls {what}", figure, p99 / quiet_p99, f"times  {aim}")

    def run(self) -> None:
        start = time.perf_counter()
        with contextlib.ExitStack() as stack:
            flags = "--listen", "127.0.0.1:0", "--follow", str(self.folder)
            address, process = start_node(stack, *flags)
            print("\nThe start, with the files in the page cache")
            report("ready after", f"{time.perf_counter() - start:.3g} s")
            report("RSS", memory(process, "VmRSS"))
            for full in False, True:
                self.under_load(address, full)
                report("peak RSS so far", memory(process, "VmHWM"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--gigabytes", type=float, default=2.0, help="of rows, without slots; default: 2")
    add(
        "--rounds", type=int, default=12, help="increments, and a quarter as many full; default: 12"
    )
    add("--ids", type=int, default=32, help=f"of each of {TABLES} tables in a pull; default: 32")
    add("--clients", type=int, default=1, help="processes that pull; default: 1")
    add("--dir", type=Path, help="where to write; default: the temporary folder")
    options = parser.parse_args()
    if options.gigabytes <= 0 or options.ids < 1 or options.clients < 1:
        parser.error("--gigabytes, --ids and --clients must be positive")
    if not 1 <= options.rounds <= 16:
        parser.error("--rounds must be from 1 to 16: after that many increments comes a full one")

    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        config = Path(folder) / "config.toml"
        config.write_text(CONFIG)
        data = Path(folder) / "data"
        with embank.open(data, config=config, durability="checkpoint", timeout=300) as trainer:
            benchmark = Benchmark(trainer, options)
            print(
                f"embank {embank.__version__}, {len(os.sched_getaffinity(0))} cores; "
                f"{benchmark.rows * TABLES * DIM * 4 / 1e9:.3g} GB of rows, and as much of slots; "
                f"{options.clients} client(s) pull {TABLES} x {options.ids} uniform ids"
            )
            benchmark.run()


if __name__ == "__main__":
    main()
