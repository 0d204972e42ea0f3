"""Reads the columns of one Parquet file as ids, rows and slots."""

import contextlib
from collections.abc import Iterator, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from embank.errors import Error, InvalidArgumentError
from embank.formats._dtypes import Array, storage
from embank.formats._files import damaged, import_optional
from embank.formats._report import listed
from embank.formats._slots import SLOT_NAMES
from embank.formats._source import ImportRequest, matches
from embank.formats._tensors import Tensor, resplit, rows_per_block

pa = import_optional("pyarrow", "parquet")
pq = import_optional("pyarrow.parquet", "parquet")

_ID_NAMES = ("id", "ids", "key", "keys")
_ROW_NAMES = ("row", "rows", "embedding", "embeddings", "vector", "values", "features", "weights")
_UNNAMED_INDEX = "__index_level_0__"


@contextlib.contextmanager
def opened(file: Path) -> Iterator[Any]:
    """Opens it with a small buffer, so that a large row group is read a page at a time."""
    try:
        with (
            file.open("rb") as stream,
            pq.ParquetFile(
                stream, buffer_size=1 << 16, pre_buffer=False, page_checksum_verification=True
            ) as parquet,
        ):
            yield parquet
    except (pa.ArrowException, OSError, ValueError) as error:
        if isinstance(error, Error) or getattr(error, "errno", None):
            raise
        raise damaged(file, f"it is no Parquet file, or is damaged or cut short: {error}") from None


class Columns(Tensor):
    """A column of numbers, a column of lists of them, or several columns side by side."""

    is_row_number = False

    def __init__(self, file: Path, names: Sequence[str], dtype: str, shape: Sequence[int]) -> None:
        super().__init__(file, dtype, shape)
        self.names = list(names)
        self.caption = f"the column {names[0]}"

    def split(self, bounds: Sequence[int]) -> Iterator[Array]:
        return resplit(self._batches(), bounds, self)

    def _batches(self) -> Iterator[Array]:
        start, size = 0, min(rows_per_block(self.row_bytes), 1 << 16)
        with opened(Path(self.file)) as parquet:
            for batch in parquet.iter_batches(size, columns=self.names, use_threads=False):
                arrays = [self._numbers(batch.column(name), name, start) for name in self.names]
                rows = arrays[0] if len(arrays) == 1 else np.stack(arrays, axis=1)
                yield rows.astype(storage(self.dtype), copy=False).reshape(-1, *self.shape[1:])
                start += len(batch)

    def _numbers(self, column: Any, name: str, start: int) -> Array:
        def check(bad: Array, problem: str, per_row: int = 1) -> None:
            if bad.any():
                row = start + int(bad.argmax()) // per_row
                raise damaged(self.file, f"row {row:,} of the column {name!r} {problem}")

        check(_to_numpy(column.is_null()), "is null")
        if _is_list(column.type):
            if not pa.types.is_fixed_size_list(column.type):
                lengths = _to_numpy(column.value_lengths())
                check(
                    lengths != self.width, f"does not have {self.width} numbers, as the first has"
                )
            column = column.flatten()
            if column.null_count:
                check(_to_numpy(column.is_null()), "holds a null", self.width)
        return _to_numpy(column)


class IdRange(Columns):
    """pandas stores an index that is a range only in the metadata."""

    def __init__(self, file: Path, name: str, ids: range) -> None:
        super().__init__(file, [name], "int64", [len(ids)])
        self._ids = ids
        self.is_row_number = name == _UNNAMED_INDEX and ids == range(len(ids))
        self.caption = "the index"

    def split(self, bounds: Sequence[int]) -> Iterator[Array]:
        parts = (self._ids[start:end] for start, end in pairwise(bounds))
        return (np.arange(each.start, each.stop, each.step) for each in parts)


def tensors_of(file: Path, request: ImportRequest) -> dict[str, Columns]:
    """The file's columns by their role: "rows", and perhaps "ids" and "slots/NAME"."""
    with opened(file) as parquet:
        schema, height = parquet.schema_arrow, parquet.metadata.num_rows
        if len(set(schema.names)) < len(schema.names):
            raise damaged(file, "two of its columns have the same name")
        types = {column.name: _plain(column.type) for column in schema}
        index = (schema.pandas_metadata or {}).get("index_columns", [])
        ranged = _index_range(file, index, height, schema.names)
        unnamed = ranged is not None and ranged.names == [_UNNAMED_INDEX]
        if ranged and not unnamed:
            index, types[ranged.names[0]] = ranged.names, pa.int64()
        for name in [name for name in types if matches(request.skip, name)]:
            request.skipped.append(name)
            del types[name]
        roles = _roles(file, types, index, request)
        tensors: dict[str, Columns] = {}
        for role, names in roles.items():
            kinds = [types[name] for name in names]
            shape = [height] if role == "ids" else [height, len(names)]
            if _is_list(kinds[0]):
                shape[1], kinds = _width(parquet, names[0], kinds[0]), [kinds[0].value_type]
            dtype = np.result_type(*(_to_numpy(pa.array([], kind)) for kind in kinds)).name
            tensors[role] = Columns(file, names, dtype, shape)
    if ranged and (roles["ids"] == ranged.names if "ids" in roles else unnamed):
        tensors["ids"] = ranged
    used = {name for names in roles.values() for name in names}
    if unused := [name for name in types if name not in used and not name.startswith("__")]:
        request.report.warn(f"left out: the columns {listed(unused)} of {request.path}")
    return tensors


def _roles(
    file: Path, types: dict[str, Any], index: list[Any], request: ImportRequest
) -> dict[str, list[str]]:
    id_column = _id_column(file, types, index, request)
    roles = {} if id_column is None else {"ids": [id_column]}
    lists = [name for name in types if _is_list(types[name])]
    for name in lists if len(lists) > 1 else ():  # A lone "v" is a vector, and no slot.
        if (slot := name.removeprefix("slots/")) in SLOT_NAMES:
            roles[f"slots/{slot}"] = [name]
    rest = {name: kind for name, kind in types.items() if [name] not in roles.values()}
    return {**roles, "rows": _row_columns(file, rest, request)}


def _id_column(
    file: Path, types: dict[str, Any], index: list[Any], request: ImportRequest
) -> str | None:
    if request.ids is not None and request.ids not in types:
        raise InvalidArgumentError(f"{file} has no column {request.ids!r}, only {listed([*types])}")
    free = [name for name in types if not matches(request.columns, name)]
    for candidates in (
        [request.ids] if request.ids is not None else [],
        [name for name in free if name.strip().lower() in _ID_NAMES],
        [name for name in free if name in index and not name.startswith("__")],
        [name for name in free if name.endswith(("_id", "_ids", "Id", "ID", "_key"))],
        [name for name in free if pa.types.is_integer(types[name]) or name in index],
    ):
        if len(candidates) > 1:
            raise InvalidArgumentError(
                f"{file}: say with --ids which of {listed(candidates)} has the ids"
            )
        if candidates and not pa.types.is_integer(kind := types[candidates[0]]):
            raise InvalidArgumentError(
                f"{file}: the ids in {candidates[0]!r} must be integers, not {kind}. Make ids of "
                f"texts with embank.hash_ids, or number the rows with --skip {candidates[0]}"
            )
        if candidates:
            return candidates[0]
    return None


def _row_columns(file: Path, types: dict[str, Any], request: ImportRequest) -> list[str]:
    def floats(kind: Any) -> bool:
        return bool(pa.types.is_floating(kind.value_type if _is_list(kind) else kind))

    names = [name for name in types if floats(types[name])]
    if request.columns:
        for pattern in request.columns:
            if not matches([pattern], *names):
                raise InvalidArgumentError(f"{file} has no column of floats called {pattern!r}")
        names = [n for pattern in request.columns for n in names if matches([pattern], n)]
    lists = [name for name in names if _is_list(types[name])]
    if lists and not request.columns:
        names = [name for name in lists if name.lower() in _ROW_NAMES] or lists
    if not names:
        described = listed([f"{name}: {kind}" for name, kind in types.items()]) or "nothing else"
        raise InvalidArgumentError(f"{file} has no floats or lists of floats, but {described}")
    if lists and len(names) > 1:
        raise InvalidArgumentError(
            f"{file}: say with --column which of {listed(names)} has the rows"
        )
    return list(dict.fromkeys(names))


def _width(parquet: Any, name: str, kind: Any) -> int:
    """The length of the column's lists, or 0 if the file is empty and does not record it."""
    if pa.types.is_fixed_size_list(kind):
        return int(kind.list_size)
    for batch in parquet.iter_batches(1, columns=[name]):
        return len(batch.column(0)[0].as_py() or ()) or 1  # Reading it tells what is wrong.
    return int((parquet.schema_arrow.field(name).metadata or {}).get(b"width", 0))


def _index_range(file: Path, index: list[Any], height: int, columns: list[str]) -> IdRange | None:
    if len(index) == 1 and isinstance(index[0], dict) and index[0].get("kind") == "range":
        ids = range(index[0]["start"], index[0]["stop"], index[0]["step"])
        name = _UNNAMED_INDEX if index[0].get("name") is None else str(index[0]["name"])
        if len(ids) == height and name not in columns:
            return IdRange(file, name, ids)
    return None


def _plain(kind: Any) -> Any:
    return kind.value_type if pa.types.is_dictionary(kind) else kind


def _is_list(kind: Any) -> bool:
    return isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType)


def _to_numpy(column: Any) -> Array:
    return np.asarray(column.to_numpy(zero_copy_only=False))
