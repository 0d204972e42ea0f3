"""The benchmark's sizes, rows, ids and training step, for `embank bench` and for bench/."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from embank._arrays import Floats as Floats
from embank._arrays import Ids as Ids
from embank._batches import Bags, Pulled
from embank._store import Store

ZIPF = 1.05
LR = 0.01
ADAGRAD_EPS = 1e-10
ADAM_EPS = 1e-8


@dataclass(frozen=True)
class Workload:
    """A step pulls a row for every id of every table, then pushes a gradient for every id.

    Layers do the same through a PyTorch model and its optimizer. A lookup only pulls, from one
    table.
    """

    title: str
    kind: Literal["step", "layers", "lookup"] = "step"
    tables: int = 26
    rows: int = 100_000
    dim: int = 64
    ids: int = 4096  # For each table.
    uniform: bool = False  # Otherwise the ids follow a Zipf distribution.
    bag: int = 1  # This many ids are summed into one row, and share one gradient.
    optimizer: Literal["adagrad", "adam"] = "adagrad"
    variant: Literal["collection", "clipped", "tied head"] | None = None  # Only for layers.
    per_round: int = 10  # The batches in one timed round.

    @property
    def trains(self) -> bool:
        return self.kind != "lookup"

    def table_names(self) -> list[str]:
        return [f"{self.kind}{number}" for number in range(self.tables)]

    def gradients(self) -> Floats:
        return random_matrix(self.tables, self.ids // self.bag, self.dim, seed=100)

    def initial_rows(self, part_rows: int = 20_000) -> Iterator[tuple[int, int, Floats]]:
        """Yields (table, first id, rows), a part at a time. No two rows are alike."""
        # Shifted copies of one block, because drawing every number would take longer than a run.
        block = random_matrix(min(self.rows, part_rows), self.dim, seed=0)
        shifts = np.random.default_rng(1)
        for table in range(self.tables):
            for first in range(0, self.rows, len(block)):
                shift = shifts.standard_normal(self.dim, dtype=np.float32) * np.float32(0.01)
                yield table, first, block[: self.rows - first] + shift

    def fill(self, store: Store, names: Sequence[str], part_rows: int = 20_000) -> None:
        """Assigns the initial rows to the tables `names`, which exist already."""
        tables = [store.table(name) for name in names]
        for table, first, rows in self.initial_rows(part_rows):
            tables[table].assign(np.arange(first, first + len(rows)), rows)

    def table_starts(self) -> Ids:
        """Added to a batch, it gives the ids in one matrix that holds all tables."""
        return np.arange(self.tables, dtype=np.int64)[:, None] * self.rows

    def probe(self, batch: Ids) -> Ids:
        """A few ids of every table. Pulling them waits until the batch's push is applied."""
        return np.ascontiguousarray(batch[..., : math.ceil(64 / self.bag) * self.bag])


STEP = Workload("step")
LAYERS = Workload("layers", "layers")
LARGE_LOOKUP = Workload(
    "lookup of 16,384", "lookup", 1, 2_000_000, ids=16_384, uniform=True, per_round=40
)
SMALL_LOOKUP = replace(LARGE_LOOKUP, title="lookup of 16", ids=16, per_round=600)


class Batches:
    """An endless supply of fresh batches. A step's batch is a matrix with a line for each table.

    Each table has hot ids of its own, unless `same_hot_ids`, which saves 8 bytes for every row.
    """

    def __init__(
        self, workload: Workload = STEP, seed: int = 0, same_hot_ids: bool = False
    ) -> None:
        self._workload = workload
        self._random = np.random.default_rng(seed)
        if not workload.uniform:
            weights = np.arange(1, workload.rows + 1, dtype=np.float64) ** -ZIPF
            self._cumulative = np.cumsum(weights) / weights.sum()
            rankings = range(1 if same_hot_ids else workload.tables)
            self._ids_by_rank = np.stack(
                [self._random.permutation(workload.rows) for _ in rankings]
            )

    def take(self, count: int) -> list[Ids]:
        work = self._workload
        shape = (count, work.tables, work.ids) if work.trains else (count, work.ids)
        if work.uniform:
            return list(self._random.integers(0, work.rows, shape))
        draws = self._random.random(shape)
        ranks = np.minimum(np.searchsorted(self._cumulative, draws), work.rows - 1)
        return [np.take_along_axis(self._ids_by_rank, batch, axis=1) for batch in ranks]


class Trainer:
    """Runs a workload's steps on the tables `names` of a store."""

    def __init__(self, store: Store, names: Sequence[str], workload: Workload = STEP) -> None:
        self.store, self._names = store, names
        self._grads, self._bag = list(workload.gradients()), workload.bag

    def _features(self, batch: Ids) -> list[Any]:
        if self._bag == 1:
            return list(batch)
        offsets = np.arange(0, batch.shape[1] + 1, self._bag)
        return [Bags(ids, offsets) for ids in batch]

    def pull(self, batch: Ids) -> Pulled:
        return self.store.pull(dict(zip(self._names, self._features(batch), strict=True)))

    def run(self, batch: Ids) -> Pulled:
        features = self._features(batch)
        rows = self.store.pull(dict(zip(self._names, features, strict=True)))
        pairs = zip(features, self._grads, strict=True)
        self.store.push(dict(zip(self._names, pairs, strict=True)))
        return rows


def count_distinct(batch: Ids) -> int:
    """The distinct ids of each table, added up."""
    ordered = np.sort(np.atleast_2d(batch))
    return len(ordered) + int(np.count_nonzero(np.diff(ordered)))


def random_matrix(*shape: int, seed: int) -> Floats:
    matrix = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    matrix *= 0.01
    return matrix
