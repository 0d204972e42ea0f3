"""Tensors that stay where they are, and are read a block of rows at a time."""

import math
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import IO, TypeAlias

import numpy as np

from embank.formats._dtypes import Array, storage
from embank.formats._files import damaged

BLOCK_BYTES = 8 << 20

Shape: TypeAlias = tuple[int, ...]


def rows_per_block(row_bytes: int) -> int:
    return max(1, BLOCK_BYTES // max(row_bytes, 1))


class Tensor(ABC):
    """A tensor whose rows, along its first axis, can be streamed. A scalar has one row."""

    big_endian = False
    caption = ""  # What a report calls it, if that is not its key.

    def __init__(self, file: object, dtype: str, shape: Sequence[int]) -> None:
        self.file = str(file)
        self.dtype = dtype
        self.shape: Shape = tuple(int(size) for size in shape)
        if any(size < 0 for size in self.shape):
            raise damaged(file, f"a tensor cannot have the shape {self.shape}")
        self.height = self.shape[0] if self.shape else 1
        self.width = math.prod(self.shape[1:])
        self.row_bytes = self.width * storage(dtype).itemsize
        self.bytes = self.height * self.row_bytes

    @abstractmethod
    def split(self, bounds: Sequence[int]) -> Iterator[Array]:
        """Yields the rows between neighbouring `bounds`, which rise from 0 to the height.

        They are in C order and in this machine's byte order.
        """

    def file_of(self, row: int) -> str:
        return self.file

    def blocks(self, rows: int | None = None) -> Iterator[Array]:
        rows = rows or rows_per_block(self.row_bytes)
        return self.split([*range(0, self.height, rows), self.height])

    def read(self) -> Array:
        if self.bytes == 0:
            return np.empty(self.shape, storage(self.dtype))
        return next(self.split([0, self.height])).reshape(self.shape)


class MemoryTensor(Tensor):
    def __init__(self, file: object, dtype: str, array: Array) -> None:
        super().__init__(file, dtype, array.shape)
        self._rows = np.atleast_1d(array)

    def split(self, bounds: Sequence[int]) -> Iterator[Array]:
        return (np.ascontiguousarray(self._rows[start:end]) for start, end in pairwise(bounds))


class FileTensor(Tensor):
    """Bare numbers at an offset. They are read, not mapped: mapped pages count as memory in use."""

    column_major = False

    def __init__(self, file: object, dtype: str, shape: Sequence[int], offset: int) -> None:
        super().__init__(file, dtype, shape)
        self.offset = offset

    def open(self) -> IO[bytes]:
        return Path(self.file).open("rb", buffering=0)

    def check_size(self, size: int | None = None) -> None:
        size = os.path.getsize(self.file) if size is None else size
        if size < self.offset + self.bytes:
            needed = self.offset + self.bytes
            raise damaged(self.file, f"it is cut short: {size:,} bytes, and needs {needed:,}")

    def split(self, bounds: Sequence[int]) -> Iterator[Array]:
        with self.open() as stream:
            for start, end in pairwise(bounds):
                rows = self._read(stream, start, end - start)
                yield rows.byteswap(inplace=True) if self.big_endian else rows

    def _read(self, stream: IO[bytes], start: int, count: int) -> Array:
        dtype = storage(self.dtype)
        if not self.column_major:
            rows = np.empty((count, *self.shape[1:]), dtype)
            self.fill(stream, start * self.row_bytes, rows)
            return rows
        columns = np.empty((self.width, count), dtype)
        for index, column in enumerate([columns] if count == self.height else columns):
            self.fill(stream, (index * self.height + start) * dtype.itemsize, column)
        return np.ascontiguousarray(columns.reshape(*self.shape[:0:-1], count).T)

    def fill(self, stream: IO[bytes], position: int, out: Array) -> None:
        stream.seek(self.offset + position)
        rest = bytes_of(out)
        while rest:
            if not (count := stream.readinto(rest)):  # type: ignore[attr-defined]
                raise damaged(self.file, "it is cut short")
            rest = rest[count:]


class Assembled(Tensor):
    """A tensor made of pieces that tile it. Each comes with the index of its first element."""

    def __init__(self, shape: Sequence[int], pieces: Sequence[tuple[Shape, Tensor]]) -> None:
        super().__init__(pieces[0][1].file, pieces[0][1].dtype, shape)
        self.caption = pieces[0][1].caption
        self.pieces = [(corner, piece) for corner, piece in pieces if piece.bytes]

    def file_of(self, row: int) -> str:
        for corner, piece in self.pieces:
            if 0 <= row - corner[0] < piece.height:
                return piece.file_of(row - corner[0])
        return self.file

    def split(self, bounds: Sequence[int]) -> Iterator[Array]:
        unfinished: dict[int, Iterator[Array]] = {}  # Only these pieces have their files open.
        for start, end in pairwise(bounds):
            rows = np.empty((end - start, *self.shape[1:]), storage(self.dtype))
            for index, (corner, piece) in enumerate(self.pieces):
                top, bottom = corner[0], corner[0] + piece.height
                if bottom <= start or end <= top:
                    continue
                blocks = unfinished.pop(index, None) or piece.split(
                    [0, *(bound - top for bound in bounds if top < bound < bottom), piece.height]
                )
                across = (slice(a, a + n) for a, n in zip(corner[1:], piece.shape[1:], strict=True))
                rows[(slice(max(top - start, 0), bottom - start), *across)] = next(blocks)
                if end < bottom:
                    unfinished[index] = blocks
            yield rows


def joined(pieces: Sequence[Tensor], axis: int = 0) -> Tensor:
    """Concatenates the pieces along `axis`. Their dtypes and other axes must agree."""
    first = pieces[0]
    if len(pieces) == 1:
        return first

    def with_extent(shape: Shape, extent: int) -> Shape:
        return (*shape[:axis], extent, *shape[axis + 1 :])

    placed, end = [], 0
    for piece in pieces:
        same_shape = with_extent(piece.shape, 0) == with_extent(first.shape, 0)
        if len(piece.shape) <= axis or not same_shape or piece.dtype != first.dtype:
            raise damaged(
                piece.file,
                f"{piece.dtype} {piece.shape} does not go with "
                f"{first.dtype} {first.shape} in {first.file}",
            )
        placed.append((with_extent((0,) * len(piece.shape), end), piece))
        end += piece.shape[axis]
    return Assembled(with_extent(first.shape, end), placed)


def resplit(blocks: Iterator[Array], bounds: Sequence[int], tensor: Tensor) -> Iterator[Array]:
    """`Tensor.split`, for a tensor whose rows come in blocks of any sizes."""
    rest = np.empty((0, *tensor.shape[1:]), storage(tensor.dtype))
    for start, end in pairwise(bounds):
        taken, count = [], end - start
        while count > len(rest):
            taken += [rest] if len(rest) else []
            count -= len(rest)
            if (block := next(blocks, None)) is None:
                raise damaged(tensor.file, f"it has fewer than the {tensor.height:,} rows it says")
            rest = block
        last, rest = rest[:count], rest[count:]
        yield np.concatenate([*taken, last]) if taken else np.ascontiguousarray(last)


def grouped(keys: Array, count: int, arrays: list[Array]) -> Iterator[tuple[int, list[Array]]]:
    """Yields each of the rows' `keys`, which are below `count`, with its rows of each array."""
    if (keys[1:] < keys[:-1]).any():
        order = np.argsort(keys.astype(np.min_scalar_type(count)), kind="stable")
        keys, arrays = keys[order], [array.take(order, axis=0) for array in arrays]
    starts = np.flatnonzero(np.diff(keys, prepend=-1)).tolist()
    for start, end in pairwise([*starts, len(keys)]):
        yield int(keys[start]), [array[start:end] for array in arrays]


def bytes_of(array: Array) -> memoryview:
    """The array's bytes. They are copied only if it is not contiguous."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
