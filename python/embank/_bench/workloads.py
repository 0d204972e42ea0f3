"""The shapes of the workloads, and their rows and batches."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]

DIM = 64
LR = 0.01
TABLES = 26
TABLE_ROWS = 100_000
BATCH = 4096
ZIPF = 1.05

ADAGRAD_EPS = 1e-10
ADAM_EPS = 1e-8


@dataclass(frozen=True)
class Workload:
    """A step pulls a row for every id of every table, then pushes a gradient for every id.

    A lookup only pulls, from one table.
    """

    title: str
    kind: Literal["step", "lookup"] = "step"
    tables: int = TABLES
    rows: int = TABLE_ROWS
    dim: int = DIM
    ids: int = BATCH  # For each table.
    uniform: bool = False
    bag: int = 1  # This many ids are summed into one row, and share one gradient.
    optimizer: Literal["adagrad", "adam"] = "adagrad"
    log: bool = False
    per_round: int = 10

    def gradients(self) -> Floats:
        return random_matrix(self.tables, self.ids // self.bag, self.dim, seed=100)

    def initial_rows(self) -> Iterator[tuple[int, int, Floats]]:
        """(table, first id, rows), in parts. No two rows are alike."""
        # Shifted copies of one block, because drawing every number would take longer than a run.
        block = random_matrix(min(self.rows, 20_000), self.dim, seed=0)
        shifts = np.random.default_rng(1)
        for table in range(self.tables):
            for first in range(0, self.rows, len(block)):
                shift = shifts.standard_normal(self.dim, dtype=np.float32) * np.float32(0.01)
                yield table, first, block[: self.rows - first] + shift

    def table_starts(self) -> Ids:
        """Added to a batch, it gives the ids in one matrix that holds all tables."""
        return np.arange(self.tables, dtype=np.int64)[:, None] * self.rows

    def probe(self, batch: Ids) -> Ids:
        """A few of a batch's ids from every table."""
        return np.ascontiguousarray(batch[..., : math.ceil(64 / self.bag) * self.bag])


STEP = Workload("step")


class Batches:
    """An endless supply. None comes twice. A step's has a line of ids for each table."""

    def __init__(self, workload: Workload = STEP, seed: int = 0) -> None:
        self._workload = workload
        self._random = np.random.default_rng(seed)
        if not workload.uniform:
            weights = np.arange(1, workload.rows + 1, dtype=np.float64) ** -ZIPF
            self._cumulative = np.cumsum(weights) / weights.sum()
            self._ids_by_rank = np.stack(
                [self._random.permutation(workload.rows) for _ in range(workload.tables)]
            )

    def take(self, count: int) -> list[Ids]:
        work = self._workload
        shape = (count, work.tables, work.ids) if work.kind == "step" else (count, work.ids)
        if work.uniform:
            return list(self._random.integers(0, work.rows, shape))
        draws = self._random.random(shape)
        ranks = np.minimum(np.searchsorted(self._cumulative, draws), work.rows - 1)
        return [np.take_along_axis(self._ids_by_rank, batch, axis=1) for batch in ranks]


def count_distinct(batch: Ids) -> int:
    """Within each table."""
    ordered = np.sort(np.atleast_2d(batch))
    return len(ordered) + int(np.count_nonzero(np.diff(ordered)))


def random_matrix(*shape: int, seed: int) -> Floats:
    matrix = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    matrix *= 0.01
    return matrix
