"""A limit: as many bytes as a step moves to and from memory, copied in order on all cores."""

import os
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

from contenders import Contender
from embank._bench.workloads import Ids, Workload, count_distinct


class PlainCopy(Contender):
    def __init__(self, workload: Workload) -> None:
        self._dim, self._cores = workload.dim, len(os.sched_getaffinity(0))
        self._pool = ThreadPoolExecutor(self._cores)
        # Together as large as the tables and their slots, so that the cache helps it no more.
        size = workload.tables * max(workload.rows, 4 * workload.ids) * workload.dim
        self._source, self._target = np.ones(size, np.float32), np.ones(size, np.float32)
        self._next = 0

    def prepare(self, batch: Ids) -> int:
        """How many numbers to copy. Each is read once and written once."""
        # For every id, a row is written and a gradient is read. A distinct id's row is read by the
        # pull, and with its slot it is read and written by the push.
        return (2 * batch.size + 5 * count_distinct(batch)) * self._dim // 2

    def pull(self, batch: Any) -> None:
        first = self._next if self._next + batch <= len(self._source) else 0
        self._next = first + batch
        targets, sources = (
            np.array_split(numbers[first : self._next], self._cores)
            for numbers in (self._target, self._source)
        )
        list(self._pool.map(np.copyto, targets, sources))

    def as_array(self, rows: None) -> None:
        return None


def start(workload: Workload) -> Contender:
    return PlainCopy(workload)
