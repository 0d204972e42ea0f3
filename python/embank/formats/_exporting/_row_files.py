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

from embank import _native
from embank._arrays import Ids
from embank.formats._dtypes import Array, storage
from embank.formats._exporting._ahead import made_ahead
from embank.formats._exporting._staging import start_writeback
from embank.formats._tensors import FileTensor, bytes_of, rows_per_block

Page: TypeAlias = tuple[Ids, list[Array]]
"""Ids, and their rows for each target."""


class Target:
    """The range of a file that a tensor's rows go to, or consecutive ranges of several files."""

    def __init__(self, *chunks: FileTensor, is_scratch: bool = False) -> None:
        self._is_scratch = is_scratch
        self.chunks = chunks
        self.row_bytes = chunks[0].row_bytes
        self._ends = list(itertools.accumulate(chunk.height for chunk in chunks))
        self.height = self._ends[-1]

    def write(self, start: int, rows: Array, *, for_good: bool = True) -> None:
        """Rows that are written `for_good`, and to no scratch file, go to the disk at once."""
        move = _write_out if for_good and not self._is_scratch else os.pwritev
        self._transfer(start, np.ascontiguousarray(rows), move)

    def read(self, start: int, count: int) -> Array:
        rows = self.empty(count)
        self._transfer(start, rows, os.preadv)
        return rows

    def empty(self, count: int) -> Array:
        """Room for rows, in memory that is used again: a new page costs more than filling it."""
        room = _native.pooled_bytes(count * self.row_bytes)
        return room.view(storage(self.chunks[0].dtype)).reshape(count, self.chunks[0].width)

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


def _write_out(descriptor: int, buffers: list[memoryview], position: int) -> int:
    written = os.pwritev(descriptor, buffers, position)
    start_writeback(descriptor, position, position + written)
    return written


def append(pages: Iterable[list[Array]], targets: Sequence[Target]) -> None:
    start = 0
    for arrays in pages:
        for target, rows in zip(targets, arrays, strict=True):
            target.write(start, rows)
        start += len(arrays[0])
    assert all(target.height == start for target in targets), "rows are missing"


def scatter(
    batches: Iterable[list[Page]],
    targets: Sequence[Target],
    filler: Callable[[Ids], list[Array]],
    scratch: Path,
) -> None:
    """Row i gets the id i. The ids are distinct and below the height; `filler` has the others."""
    height = targets[0].height
    band = rows_per_block(8 + sum(target.row_bytes for target in targets))
    starts = range(0, height, band)
    with tempfile.NamedTemporaryFile(dir=scratch) as file:
        arrivals = Target(FileTensor(file.name, "int64", [height], 0))
        filled = np.zeros(len(starts), np.int64)
        for batch in batches:
            counts, arrays = _by_band(batch, band, len(starts), targets)
            ends = np.cumsum(counts)
            for index in np.flatnonzero(counts).tolist():
                own = slice(ends[index] - counts[index], ends[index])
                for target, rows in zip([arrivals, *targets], arrays, strict=True):
                    target.write(starts[index] + int(filled[index]), rows[own], for_good=False)
            filled += counts

        def in_order(start: int, count: int) -> list[Array]:
            size = min(band, height - start)
            assert count <= size, "an id came twice, or is not below the height"
            positions = arrivals.read(start, count).reshape(-1) - start
            is_gap = np.ones(size, bool)
            is_gap[positions] = False
            gaps = np.flatnonzero(is_gap)
            bands = [target.empty(size) for target in targets]
            for target, rows in zip(targets, bands, strict=True):
                _place(target.read(start, count), positions, rows)
            if len(gaps):
                for filling, rows in zip(filler(start + gaps), bands, strict=True):
                    _place(filling, gaps, rows)
            return bands

        sorted_bands = made_ahead(map(in_order, starts, filled.tolist()))
        for bands, start in zip(sorted_bands, starts, strict=True):
            for target, rows in zip(targets, bands, strict=True):
                target.write(start, rows)


def _by_band(
    batch: list[Page], band: int, count: int, targets: Sequence[Target]
) -> tuple[Ids, list[Array]]:
    """How many rows each band gets, and the ids and each target's rows, grouped by band."""
    ids = np.concatenate([ids for ids, _ in batch])
    bands = ids // band
    order = np.argsort(bands.astype(np.min_scalar_type(count)), kind="stable")  # A radix sort.
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    grouped = [target.empty(len(ids)) for target in targets]
    for page_ids, arrays in batch:
        own, places = places[: len(page_ids)], places[len(page_ids) :]
        for rows, out in zip(arrays, grouped, strict=True):
            _place(rows, own, out)
    return np.bincount(bands, minlength=count), [ids[order], *grouped]


def _place(rows: Array, places: Array, out: Array) -> None:
    """`out[places] = rows`. numpy is quicker at that if it sees a row as one element."""
    row = np.dtype((np.void, out.shape[1] * out.itemsize))
    out.view(row).reshape(-1)[places] = np.ascontiguousarray(rows).view(row).reshape(-1)
