"""Finds the tensors in one file of an ElasticDL checkpoint, without reading their values."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from embank.formats._dtypes import STRING, Array
from embank.formats._files import damaged
from embank.formats._protobuf import (
    DTYPES,
    MAX_VARINT_BYTES,
    Span,
    field_head,
    fields,
    parse,
    shape_of,
    text_of,
)
from embank.formats._tensors import FileTensor, Tensor, resplit

_PACKED_BYTES = 1 << 20


class PackedIds(Tensor):
    def __init__(self, file: Path, runs: list[Span]) -> None:
        self._path, self._runs = file, runs
        ends = (np.frombuffer(data, np.uint8) < 0x80 for data in self._pieces())
        super().__init__(file, "int64", [sum(map(np.count_nonzero, ends))])

    def split(self, bounds: Sequence[int]) -> Iterator[Array]:
        parsed = (parse("Ids", field_head(2, len(d)) + d, self._path) for d in self._pieces())
        return resplit((np.array(each.ids, np.int64) for each in parsed), bounds, self)

    def _pieces(self) -> Iterator[bytes]:
        """Yields the packed ids in pieces, each cut between two varints."""
        for start, end in self._runs:
            while start < end:
                with self._path.open("rb") as stream:
                    data = Span(start, min(end, start + _PACKED_BYTES)).read(stream)
                tail = data[-MAX_VARINT_BYTES:][::-1]
                unfinished = next((i for i, byte in enumerate(tail) if byte < 0x80), None)
                if unfinished is None:
                    raise damaged(self._path, "it is damaged: an id does not end")
                start += len(data) - unfinished
                yield data[: len(data) - unfinished]


class Shard:
    """One file. `infos` has each table's dim and initializer, and `tables` its ids and rows."""

    def __init__(self, file: Path) -> None:
        self.file = file
        self.version = 0
        self.infos: dict[str, tuple[int, str]] = {}
        self.dense: dict[str, Tensor] = {}
        self.tables: dict[str, tuple[Tensor, Tensor]] = {}
        if (size := file.stat().st_size) == 0:
            raise damaged(file, "it is empty")
        with file.open("rb") as self._stream:
            self._read_model(Span(0, size))

    def _read_model(self, span: Span) -> None:
        for number, value in fields(self._stream, span, self.file):
            if number == 1 and isinstance(value, int) and value < 2**31:
                self.version = value
            elif number == 2:
                info = parse("TableInfo", self._span(value).read(self._stream), self.file)
                initializer = info.initializer.decode(errors="replace")
                self.infos[text_of(info.name, self.file)] = (info.dim, initializer)
            elif number in (3, 4):
                entry = self._fields(value)
                name = text_of(self._one(entry, 1).read(self._stream), self.file)
                if number == 3:
                    self.dense[name] = self._tensor(name, self._one(entry, 2))
                else:
                    self.tables[name] = self._rows(name, self._one(entry, 2))
            else:
                raise self._foreign()

    def _rows(self, name: str, span: Span) -> tuple[Tensor, Tensor]:
        found = self._fields(span)
        ids = PackedIds(self.file, [self._span(run) for run in found.get(2, [])])
        if self._one(found, 1).size == 0 and ids.height == 0:
            return ids, FileTensor(self.file, "float32", [0], 0)
        rows = self._tensor(name, self._one(found, 1))
        if rows.height != ids.height:
            raise damaged(self.file, f"{name!r} has {ids.height:,} ids for {rows.height:,} rows")
        return ids, rows

    def _tensor(self, name: str, span: Span) -> Tensor:
        found = self._fields(span)
        code: Any = found.get(1, [0])[-1]
        if (dtype := DTYPES.get(code, STRING)) == STRING:
            raise damaged(self.file, f"{name!r} has the dtype {code}, which is no number")
        shape = self._one(found, 2).read(self._stream)
        head = parse("TensorHead", field_head(2, len(shape)) + shape, self.file)
        # TensorFlow puts a single float into a packed field, whose bytes are the same.
        data = self._one(found, 4 if 4 in found else {"float32": 5, "float64": 6}.get(dtype, 4))
        tensor = FileTensor(self.file, dtype, shape_of(head), data.start)
        if tensor.bytes != data.size:
            raise damaged(
                self.file,
                f"{name!r} has {data.size:,} bytes, which is no {dtype} {tensor.shape}",
            )
        return tensor

    def _fields(self, value: int | Span) -> dict[int, list[int | Span]]:
        found: dict[int, list[int | Span]] = {}
        for number, each in fields(self._stream, self._span(value), self.file):
            found.setdefault(number, []).append(each)
        return found

    def _one(self, found: dict[int, list[int | Span]], number: int) -> Span:
        return self._span(found[number][-1]) if number in found else Span(0, 0)

    def _span(self, value: int | Span) -> Span:
        if not isinstance(value, Span):
            raise self._foreign()
        return value

    def _foreign(self) -> Exception:
        return damaged(self.file, "it is damaged, or not a Model of ElasticDL's final layout")
