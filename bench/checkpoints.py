"""Measures checkpoints and the log under the step workload, beside torch.save and plain files."""

import contextlib
import itertools
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import median

import numpy as np
import torch
import xxhash

import embank
from embank._bench.workloads import STEP, Batches, Trainer, Workload
from standalone import (
    NAMES,
    change_one_percent,
    filled_store,
    memory_bytes,
    new_parser,
    report,
    step_of_size,
)

ROW_BYTES = 2 * STEP.dim * 4  # A row and its Adagrad slot.
PIECE = memoryview(np.random.default_rng(0).bytes(8 << 20))  # For one plain read or write.
STRETCH = 100  # The steps between two checkpoints.


def seconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return time.perf_counter() - start


def plain_write(path: Path, size: int) -> None:
    with path.open("wb", buffering=0) as file:
        while size > 0:
            size -= file.write(PIECE[:size])
        os.fsync(file.fileno())


def plain_read(files: list[Path]) -> Sequence[object]:
    buffers = [np.empty(path.stat().st_size, np.uint8) for path in files]
    for path, buffer in zip(files, buffers, strict=True):
        with path.open("rb", buffering=0) as file:
            for first in range(0, len(buffer), len(PIECE)):
                file.readinto(buffer[first : first + len(PIECE)].data)
    return buffers


def evict(files: list[Path]) -> None:
    for path in files:
        with path.open("rb") as file:
            os.fsync(file)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def compare(title: str, peer: str, plain: list[float], ours: list[float]) -> None:
    print(f"\n{title}")
    speed = f"{median(plain) / median(ours):.3g} of its speed; goal: 0.7"
    for who, times, remark in (peer, plain, ""), ("embank", ours, speed):
        report(f"{who} ({min(times):.3g} to {max(times):.3g} s)", median(times), "s", remark)


class Training:
    """A store that has taken some steps and a checkpoint."""

    def __init__(self, store: embank.Store, work: Workload) -> None:
        self.store, self.work, self._trainer = store, work, Trainer(store, NAMES)
        self._batches = itertools.cycle(Batches(work).take(100))
        self.steps(20)
        store.checkpoint()

    def steps(self, count: int) -> list[float]:
        """Gives the seconds of each."""
        return [seconds(self._trainer.run, next(self._batches)) for _ in range(count)]


def idle_checkpoint(training: Training, path: Path, rounds: int) -> float:
    plain, ours = [], []
    size = training.store.checkpoint(full=True).bytes
    for _ in range(rounds):
        plain.append(seconds(plain_write, path, size))
        path.unlink()
        training.steps(1)
        ours.append(seconds(lambda: training.store.checkpoint(full=True)))
    compare("An idle full checkpoint", "plain write and fsync", plain, ours)
    return median(ours)


def busy_checkpoint(training: Training, idle: float, rounds: int) -> None:
    quiet, busy, durations, growth = [], [], [], 0
    for _ in range(rounds):
        quiet += training.steps(STRETCH)
        # This resets the peak. Where it cannot, an earlier peak counts against the checkpoint.
        with contextlib.suppress(OSError):
            Path("/proc/self/clear_refs").write_text("5")
        before, start = memory_bytes("VmRSS"), time.perf_counter()
        writing = training.store.checkpoint(full=True, wait=False)
        training.steps(1)
        busy.append(time.perf_counter() - start)  # The trainer waited for the call too.
        while not writing.done():
            busy += training.steps(1)
        durations.append(time.perf_counter() - start)
        writing.result()
        growth = max(growth, memory_bytes("VmHWM") - before)
    calm, p99 = (float(np.percentile(each, 99)) * 1e3 for each in (quiet, busy))
    duration, share = median(durations), growth / (len(NAMES) * training.work.rows * ROW_BYTES)
    print("\nA full checkpoint during training")
    report(f"p99 of {len(quiet)} quiet steps", calm, "ms")
    report(f"p99 of {len(busy)} steps during it", p99, "ms", f"{p99 / calm:.3g} times; goal: 3")
    report("its duration", duration, "s", f"{duration / idle:.3g} times idle; goal: 4")
    report("growth of peak RSS", growth / 1e6, "MB", f"{share:.3g} of the store; goal: 0.1")


def restore(checkpoint: str, rows: int, rounds: int) -> None:
    files = sorted(Path(checkpoint).iterdir())
    for where, prepare in ("the disk", evict), ("the page cache", plain_read):
        plain, ours = [], []
        for _ in range(rounds):
            prepare(files)
            start, buffers = time.perf_counter(), plain_read(files)
            plain.append(time.perf_counter() - start)
            del buffers  # Neither contender is timed while it frees its memory.
            prepare(files)
            start = time.perf_counter()
            with embank.open(restore=checkpoint) as store:
                ours.append(time.perf_counter() - start)
                assert len(store.table(NAMES[-1])) == rows
        compare(f"A restore from {where}", "plain read into memory", plain, ours)


def checkpoints(work: Workload, path: Path, rounds: int) -> None:
    with filled_store(work, path.parent, "log", keep=1) as store:
        training = Training(store, work)
        busy_checkpoint(training, idle_checkpoint(training, path, rounds), rounds)
        full = store.checkpoint(full=True).bytes / 1e6
        change_one_percent(store, work, seed=1)
        part = store.checkpoint().bytes / 1e6
        print("\nAfter 1% of the rows changed")
        report("a full checkpoint", full, "MB")
        report("an incremental one", part, "MB", f"{part / full:.3g} of it; goal: 0.02")
        newest = store.checkpoint(full=True)
        store.close()
        restore(newest.path, work.rows, rounds)

    state, blocked = {name: torch.rand(2, work.rows, work.dim) for name in NAMES}, []
    for _ in range(rounds):
        blocked.append(seconds(torch.save, state, path))
        path.unlink()
    print("\ntorch.save of the same numbers")
    report("training stops for", median(blocked), "s")


def steps_across_two_cuts(training: Training) -> float:
    """Seconds in all. A store with no log takes the same checkpoints, so they cancel out."""
    training.store.checkpoint(full=True)
    total = sum(training.steps(STRETCH))
    for _ in range(2):
        writing = training.store.checkpoint(wait=False)
        total += sum(training.steps(STRETCH))
        writing.result()
    return total


def checksummed_writes(path: Path, size: int) -> float:
    """Seconds in all, for a file that is started afresh as often as the log is cut."""
    record, total = np.random.default_rng(0).bytes(size), 0.0
    for _ in range(3):
        with path.open("wb") as file:
            start = time.perf_counter()
            for _ in range(STRETCH):
                file.writelines([xxhash.xxh3_64_digest(record), record])
                file.flush()
            total += time.perf_counter() - start
        path.unlink()
    return total


def log(work: Workload, path: Path, rounds: int) -> None:
    with (
        filled_store(work, path.parent, "log", keep=1) as store,
        filled_store(work, path.parent, "checkpoint", keep=1) as bare_store,
    ):
        logged, bare = Training(store, work), Training(bare_store, work)
        before = store.status()["storage"]["log_bytes"]
        logged.steps(20)
        size = (store.status()["storage"]["log_bytes"] - before) // 20
        times = [
            (*map(steps_across_two_cuts, (bare, logged)), checksummed_writes(path, size))
            for _ in range(rounds)
        ]
    without, with_log, plain = np.median(times, axis=0) * 1e3 / (3 * STRETCH)
    added = with_log - without
    print("\nThe log, over two cuts")
    report("mean step without it", without, "ms")
    report("mean step with it", with_log, "ms")
    report(f"plain checksummed write of {size / 1e6:.1f} MB", plain, "ms")
    report("what the log adds", added, "ms", f"{added / plain:.3g} times that; goal: 1.5")


def main() -> None:
    parser = new_parser(__doc__, rounds=3)
    parser.add_argument("--only", choices=["checkpoints", "log"], help="default: both")
    options = parser.parse_args()
    work = step_of_size(options.gigabytes, ROW_BYTES)
    print(f"embank {embank.__version__}; {options.gigabytes:g} GB of rows and slots")
    with tempfile.TemporaryDirectory(dir=options.dir) as folder:
        for part in checkpoints, log:
            if options.only in (None, part.__name__):
                part(work, Path(folder, "plain"), options.rounds)


if __name__ == "__main__":
    main()
