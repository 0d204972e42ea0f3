"""What the benchmarks of checkpoints, followers and memory share."""

import argparse
import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

import embank
from embank._bench import positive
from embank._bench.workloads import LR, STEP, Ids, Workload, random_matrix

NAMES = STEP.table_names()
# Only the benchmark starts checkpoints, so that nothing else disturbs a measurement.
NO_CHECKPOINTS = '[storage]\nmax_log_bytes = "1000GB"\n[checkpoint]\nevery = "never"\n'


def new_parser(description: str, rounds: int) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--gigabytes", type=float, default=2.0, help="default: 2")
    parser.add_argument("--rounds", type=positive, default=rounds, help=f"default: {rounds}")
    parser.add_argument("--dir", type=Path, help="where to write; default: the temporary folder")
    return parser


def step_of_size(gigabytes: float, row_bytes: int) -> Workload:
    return replace(STEP, rows=max(100, int(gigabytes * 1e9) // (STEP.tables * row_bytes)))


@contextlib.contextmanager
def filled_store(
    work: Workload, parent: Path | None, durability: str, keep: int
) -> Iterator[embank.Store]:
    """An embedded store in a new folder. Its slots are not zeros, which a disk may skip."""
    with tempfile.TemporaryDirectory(dir=parent) as folder:
        config, data = Path(folder, "config.toml"), Path(folder, "data")
        config.write_text(f"{NO_CHECKPOINTS}keep = {keep}\n")
        with embank.open(data, config=config, durability=durability, timeout=300) as store:
            tables = [store.create_table(n, work.dim, optimizer=embank.Adagrad(LR)) for n in NAMES]
            for table, first, rows in work.initial_rows():
                ids = np.arange(first, first + len(rows))
                tables[table].assign(ids, rows, {"accumulator": np.square(rows)})
            yield store


def change_one_percent(store: embank.Store, work: Workload, seed: int) -> dict[str, Ids]:
    """Gives the ids that changed in each table."""
    random, grads = np.random.default_rng(seed), random_matrix(work.rows // 100, work.dim, seed=1)
    changed = {name: random.choice(work.rows, len(grads), replace=False) for name in NAMES}
    store.push({name: (ids, grads) for name, ids in changed.items()})
    return changed


def memory_bytes(field: str, process: int | str = "self") -> int:
    """`field` is VmRSS for a process's resident memory, or VmHWM for the peak of that."""
    lines = Path(f"/proc/{process}/status").read_text().splitlines()
    return next(int(line.split()[1]) << 10 for line in lines if line.startswith(field))


def report(what: str, figure: float, unit: str, remark: str = "") -> None:
    print(f"  {what:<52}{figure:>10.4g} {unit:<3} {remark}".rstrip(), flush=True)
