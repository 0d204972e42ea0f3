"""Measures checkpoints and the log under the step workload, beside torch.save and plain files."""

import argparse
import contextlib
import itertools
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import xxhash

import embank
from embank._bench.workloads import DIM, LR, STEP, TABLES, Batches, Trainer, random_matrix
from figures import memory_bytes, report

ROW_BYTES = 2 * DIM * 4  # A row and its Adagrad slot.
PIECE = 8 << 20  # The bytes of one plain read or write.
NAMES = [f"step{i}" for i in range(TABLES)]

# Only the benchmark starts checkpoints, so that quiet steps are quiet.
CONFIG = '[storage]\nmax_log_bytes = "1000GB"\n[checkpoint]\nevery = "never"\nkeep = 1\n'


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def reset_peak_memory() -> None:
    """Where the kernel cannot reset it, an earlier peak counts against the checkpoint."""
    with contextlib.suppress(OSError):
        Path("/proc/self/clear_refs").write_text("5")


def sync(path: Path, evict: bool = False) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    os.fsync(descriptor)
    if evict:
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    os.close(descriptor)


def plain_write(path: Path, size: int, piece: memoryview) -> None:
    with path.open("wb", buffering=0) as file:
        while size > 0:
            size -= file.write(piece[:size])
        os.fsync(file.fileno())


def plain_read(files: list[Path]) -> list[object]:
    buffers: list[object] = []
    for path in files:
        buffer = np.empty(path.stat().st_size, np.uint8)
        with path.open("rb", buffering=0) as file:
            for first in range(0, len(buffer), PIECE):
                file.readinto(buffer[first : first + PIECE].data)
        buffers.append(buffer)
    return buffers


def spread(values: list[float]) -> str:
    return f"({min(values):.3g} to {max(values):.3g} s)"


class Benchmark:
    def __init__(self, folder: Path, options: argparse.Namespace) -> None:
        self.folder = folder
        self.rounds: int = options.rounds
        self.stretch: int = options.steps // 3  # The steps between two checkpoints.
        self.rows = max(100, int(options.gigabytes * 1e9) // (TABLES * ROW_BYTES))
        self.size = self.rows * TABLES * ROW_BYTES
        self.batches = itertools.cycle(Batches(replace(STEP, rows=self.rows)).take(100))
        self.piece = memoryview(np.random.default_rng(0).bytes(PIECE))
        self.config = folder / "config.toml"
        self.config.write_text(CONFIG)
        self.trainers: dict[embank.Store, Trainer] = {}

    def step(self, store: embank.Store) -> float:
        """Takes one training step, and gives its seconds."""
        return seconds(self.trainers[store].run, next(self.batches))

    @contextlib.contextmanager
    def filled_store(self, durability: str) -> Iterator[embank.Store]:
        rows = random_matrix(10_000, DIM, seed=0)
        with (
            tempfile.TemporaryDirectory(dir=self.folder) as data,
            embank.open(data, config=self.config, durability=durability, timeout=300) as store,
        ):
            for name in NAMES:
                table = store.create_table(name, DIM, optimizer=embank.Adagrad(lr=LR))
                for first in range(0, self.rows, len(rows)):
                    part = rows[: self.rows - first]
                    ids = np.arange(first, first + len(part))
                    table.assign(ids, part, {"accumulator": np.square(part)})
            self.trainers[store] = Trainer(store, NAMES)
            for _ in range(20):
                self.step(store)
            store.checkpoint()
            yield store

    def idle_checkpoint(self, store: embank.Store) -> float:
        plain, ours, path = [], [], self.folder / "plain"
        size = store.checkpoint(full=True).bytes
        for _ in range(self.rounds):
            plain.append(seconds(plain_write, path, size, self.piece))
            path.unlink()
            self.step(store)
            ours.append(seconds(lambda: store.checkpoint(full=True)))
        peer, idle = statistics.median(plain), statistics.median(ours)
        print("\nAn idle full checkpoint")
        report(f"plain write and fsync {spread(plain)}", f"{peer:.3g} s")
        report(f"embank {spread(ours)}", f"{idle:.3g} s", peer / idle, "of its speed; goal: 0.7")
        return idle

    def busy_checkpoint(self, store: embank.Store, idle: float) -> None:
        quiet: list[float] = []
        busy, durations, growth = [], [], 0
        for _ in range(self.rounds):
            quiet += [self.step(store) for _ in range(self.stretch)]
            reset_peak_memory()
            before, start = memory_bytes("VmRSS"), time.perf_counter()
            writing = store.checkpoint(full=True, wait=False)
            self.step(store)
            busy.append(time.perf_counter() - start)  # The trainer waited for the call too.
            while not writing.done():
                busy.append(self.step(store))
            durations.append(time.perf_counter() - start)
            writing.result()
            growth = max(growth, memory_bytes("VmHWM") - before)
        quiet_p99, busy_p99 = (float(np.percentile(each, 99)) * 1e3 for each in (quiet, busy))
        duration = statistics.median(durations)
        print("\nA full checkpoint during training")
        report("median step, quiet", f"{statistics.median(quiet) * 1e3:.3g} ms")
        report("median step, during it", f"{statistics.median(busy) * 1e3:.3g} ms")
        report(f"p99 of {len(quiet)} quiet steps", f"{quiet_p99:.3g} ms")
        ratio = busy_p99 / quiet_p99
        report(f"p99 of {len(busy)} steps during it", f"{busy_p99:.3g} ms", ratio, "times; goal: 3")
        report("its duration", f"{duration:.3g} s", duration / idle, "times idle; goal: 4")
        ratio = growth / self.size
        report("growth of peak RSS", f"{growth / 1e6:.0f} MB", ratio, "of the store; goal: 0.1")

    def increment(self, store: embank.Store) -> None:
        full = store.checkpoint(full=True).bytes
        random, count = np.random.default_rng(1), self.rows // 100
        grads = random_matrix(count, DIM, seed=1)
        store.push({name: (random.choice(self.rows, count, False), grads) for name in NAMES})
        part = store.checkpoint().bytes
        print("\nAfter 1% of the rows changed")
        report("a full checkpoint", f"{full / 1e6:.1f} MB")
        report("an incremental one", f"{part / 1e6:.1f} MB", part / full, "of it; goal: 0.02")

    def restore(self, checkpoint: str) -> None:
        files = sorted(Path(checkpoint).iterdir())

        def timed(read: Callable[[], object], cold: bool) -> float:
            for file in files:
                sync(file, evict=cold)
            if not cold:
                plain_read(files)
            start = time.perf_counter()
            result = read()
            elapsed = time.perf_counter() - start
            if isinstance(result, embank.Store):
                assert len(result.table(NAMES[-1])) == self.rows
                result.close()
            return elapsed

        for cold in True, False:
            plain, ours = [], []
            for _ in range(self.rounds):
                plain.append(timed(lambda: plain_read(files), cold))
                ours.append(timed(lambda: embank.open(restore=checkpoint), cold))
            peer, own = statistics.median(plain), statistics.median(ours)
            print(f"\nA restore, with the files {'evicted from' if cold else 'in'} the page cache")
            report(f"plain read into memory {spread(plain)}", f"{peer:.3g} s")
            report(f"embank {spread(ours)}", f"{own:.3g} s", peer / own, "of its speed; goal: 0.7")

    def torch_save(self) -> None:
        state = {name: torch.rand(2, self.rows, DIM) for name in NAMES}
        blocked, durable, path = [], [], self.folder / "state.pt"
        for _ in range(self.rounds):
            blocked.append(seconds(torch.save, state, path))
            durable.append(blocked[-1] + seconds(sync, path))
            path.unlink()
        print("\ntorch.save of the same numbers")
        report("training stops for", f"{statistics.median(blocked):.3g} s")
        report(f"durable after {spread(durable)}", f"{statistics.median(durable):.3g} s")

    def steps_across_two_cuts(self, store: embank.Store) -> float:
        """Seconds a step. A store with no log takes the same checkpoints, so they cancel out."""
        store.checkpoint(full=True)
        total = 0.0
        for cuts in range(3):
            writing = store.checkpoint(wait=False) if cuts else None
            total += sum(self.step(store) for _ in range(self.stretch))
            if writing is not None:
                writing.result()
        return total / (3 * self.stretch)

    def checksummed_writes(self, size: int) -> float:
        """Seconds a step, for a file that is started afresh as often as the log is cut."""
        record, path, total = np.random.default_rng(0).bytes(size), self.folder / "plain", 0.0
        for _ in range(3):
            with path.open("wb") as file:
                start = time.perf_counter()
                for _ in range(self.stretch):
                    file.write(xxhash.xxh3_64_digest(record))
                    file.write(record)
                    file.flush()
                total += time.perf_counter() - start
            path.unlink()
        return total / (3 * self.stretch)

    def log(self) -> None:
        with self.filled_store("log") as logged, self.filled_store("checkpoint") as bare:
            before = logged.status()["storage"]["log_bytes"]
            for _ in range(20):
                self.step(logged)
            size = (logged.status()["storage"]["log_bytes"] - before) // 20
            rounds = [
                (
                    self.steps_across_two_cuts(bare),
                    self.steps_across_two_cuts(logged),
                    self.checksummed_writes(size),
                )
                for _ in range(self.rounds)
            ]
        without, with_log, plain = np.median(rounds, axis=0) * 1e3
        added = with_log - without
        print("\nThe log, over two cuts")
        report("mean step without it", f"{without:.3g} ms")
        report("mean step with it", f"{with_log:.3g} ms")
        report(f"plain checksummed write of {size / 1e6:.1f} MB", f"{plain:.3g} ms")
        report("what the log adds", f"{added:.3g} ms", added / plain, "times that; goal: 1.5")

    def checkpoints(self, durability: str) -> None:
        with self.filled_store(durability) as store:
            self.busy_checkpoint(store, self.idle_checkpoint(store))
            self.increment(store)
            newest = store.checkpoint(full=True)
            store.close()
            self.restore(newest.path)
        self.torch_save()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--gigabytes", type=float, default=2.0, help="of rows and slots; default: 2")
    add("--rounds", type=int, default=3, help="of each measurement; default: 3")
    add("--steps", type=int, default=300, help="in a run across two cuts of the log; default: 300")
    add("--durability", choices=["checkpoint", "log", "fsync"], default="log", help="default: log")
    add("--only", choices=["checkpoints", "log"], help="default: both")
    add("--dir", type=Path, help="where to write; default: the temporary folder")
    options = parser.parse_args()
    if options.gigabytes <= 0 or options.rounds < 1 or options.steps < 3:
        parser.error("--gigabytes and --rounds must be positive, and --steps at least 3")

    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        benchmark = Benchmark(Path(folder), options)
        print(
            f"embank {embank.__version__}, PyTorch {torch.__version__}, "
            f"{len(os.sched_getaffinity(0))} cores; {benchmark.size / 1e9:.3g} GB of rows and slots"
        )
        if options.only != "log":
            benchmark.checkpoints(options.durability)
        if options.only != "checkpoints":
            benchmark.log()


if __name__ == "__main__":
    main()
