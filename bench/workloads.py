"""The shapes of the workloads, and their batches."""

import numpy as np
from numpy.typing import NDArray

Ids = NDArray[np.int64]
Floats = NDArray[np.float32]

DIM = 64
LR = 0.01

# step: pull a row for every id of every table, then push a gradient for every id, with Adagrad.
TABLES = 26
TABLE_ROWS = 100_000
BATCH = 4096
ZIPF = 1.05

# lookup: pull uniform ids from one large table.
LOOKUP_ROWS = 2_000_000


class StepBatches:
    """An endless supply of batches, of shape (TABLES, BATCH). None comes twice."""

    def __init__(self, seed: int = 0) -> None:
        self._random = np.random.default_rng(seed)
        weights = np.arange(1, TABLE_ROWS + 1, dtype=np.float64) ** -ZIPF
        self._cumulative = np.cumsum(weights) / weights.sum()
        self._ids_by_rank = np.stack([self._random.permutation(TABLE_ROWS) for _ in range(TABLES)])

    def take(self, count: int) -> list[Ids]:
        draws = self._random.random((count, TABLES, BATCH))
        ranks = np.minimum(np.searchsorted(self._cumulative, draws), TABLE_ROWS - 1)
        return [np.take_along_axis(self._ids_by_rank, batch, axis=1) for batch in ranks]


class LookupBatches:
    def __init__(self, width: int, seed: int = 0) -> None:
        self._random = np.random.default_rng(seed)
        self._width = width

    def take(self, count: int) -> list[Ids]:
        return list(self._random.integers(0, LOOKUP_ROWS, (count, self._width)))


def random_matrix(*shape: int, seed: int) -> Floats:
    matrix = np.random.default_rng(seed).standard_normal(shape, dtype=np.float32)
    matrix *= 0.01
    return matrix
