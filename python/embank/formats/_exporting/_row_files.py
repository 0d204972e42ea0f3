"""Writes rows that come in any order to their offsets in files, in bounded memory.

A write for each row would be slow. So the matrix is cut into bands of rows that fit in memory.
Each row is first appended to its band, and then each band is sorted and written back.
"""

import bisect
import itertools
import os
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TypeAlias

import numpy as np

from embank._arrays import Ids
from embank.formats._dtypes import Array, storage
from embank.formats._tensors import FileTensor, bytes_of, grouped, rows_per_block

Page: TypeAlias = tuple[Ids, list[Array]]
"""Ids, and their rows for each target."""


class Target:
    """The range of a file that a tensor's rows go to, or consecutive ranges of several files."""

    def __init__(self, *chunks: FileTensor) -> None:
        self.chunks = chunks
        self.row_bytes = chunks[0].row_bytes
        self._ends = list(itertools.accumulate(chunk.height for chunk in chunks))
        self.height = self._ends[-1]

    def write(self, start: int, rows: Array) -> None:
        self._transfer(start, np.ascontiguousarray(rows), os.pwritev)

    def read(self, start: int, count: int) -> Array:
        rows = np.empty((count, self.chunks[0].width), storage(self.chunks[0].dtype))
        self._transfer(start, rows, os.preadv)
        return rows

    def _transfer(self, start: int, rows: Array, move: Callable[..., int]) -> None:
        while rows.size:
            index = bisect.bisect_right(self._ends, start)
            chunk = self.chunks[index]
            first = start - (self._ends[index] - chunk.height)
            own, rows = rows[: chunk.height - first], rows[chunk.height - first :]
            rest, position = bytes_of(own), chunk.offset + first * self.row_bytes
            descriptor = os.open(chunk.file, os.O_RDWR)
            try:
                while rest:
                    if not (moved := move(descriptor, [rest], position)):
                        raise OSError(f"{chunk.file} was cut short by another program")
                    rest, position = rest[moved:], position + moved
            finally:
                os.close(descriptor)
            start += len(own)


def append(pages: Iterable[list[Array]], targets: Sequence[Target]) -> None:
    start = 0
    for arrays in pages:
        for target, rows in zip(targets, arrays, strict=True):
            target.write(start, rows)
        start += len(arrays[0])
    assert all(target.height == start for target in targets), "rows are missing"


def scatter(
    pages: Iterable[Page],
    targets: Sequence[Target],
    filler: Callable[[Ids], list[Array]],
    scratch: Path,
) -> None:
    """Row i gets the id i. The ids are distinct and below the height; `filler` has the others."""
    height = targets[0].height
    band = rows_per_block(8 + sum(target.row_bytes for target in targets))
    filled = [0 for _ in range(0, height, band)]
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        arrivals = Target(FileTensor(file.name, "int64", [height], 0))
        for ids, arrays in pages:
            for index, own in grouped(ids // band, len(filled), [ids, *arrays]):
                for target, rows in zip([arrivals, *targets], own, strict=True):
                    target.write(index * band + filled[index], rows)
                filled[index] += len(own[0])
        for index, count in enumerate(filled):
            start, size = index * band, min(band, height - index * band)
            assert count <= size, "an id came twice, or is not below the height"
            positions = arrivals.read(start, count).reshape(-1) - start
            if count == size and (positions[1:] > positions[:-1]).all():
                continue
            # For each position, the index of its row among the stored rows and then the filler.
            picks = np.full(size, -1)
            picks[positions] = np.arange(count)
            gaps = np.flatnonzero(picks < 0)
            picks[gaps] = np.arange(count, size)
            fillings = filler(start + gaps) if len(gaps) else []
            for number, target in enumerate(targets):
                rows = target.read(start, count)
                if fillings:
                    rows = np.concatenate([rows, fillings[number]])
                target.write(start, rows.take(picks, axis=0))
