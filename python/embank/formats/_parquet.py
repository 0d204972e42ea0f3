"""Parquet: a file, or a folder of parts, for each table."""

import contextlib
import json
import re
from pathlib import Path
from typing import Any

import numpy as np

from embank.formats._dtypes import Array
from embank.formats._files import (
    NUMBERED_SHARD,
    check_numbered_shards,
    damaged,
    files_below,
    from_file_name,
    missing,
    stem_of,
    to_file_name,
    why,
)
from embank.formats._model import Loose, Model
from embank.formats._notes import apply_notes
from embank.formats._origin import from_bytes, to_bytes
from embank.formats._parquet_columns import opened, pa, pq, tensors_of
from embank.formats._planning import Abilities, Contents, Plan
from embank.formats._report import listed
from embank.formats._source import Layout, Request, Source, is_matrix
from embank.formats._staging import require_free, staged_file, staged_folder
from embank.formats._stored_table import ROWS
from embank.formats._tensors import MemoryTensor, Tensor, joined

IMPORT_OPTIONS = ("ids", "columns")
EXPORT_OPTIONS = ()

# Readers of a folder pass over names that start with an underscore.
_TENSORS = "_tensors.parquet"
_NOTES_FILE = "_embank.json"
_NOTES_KEY = b"embank"
# As Spark, Dask, Arrow, DuckDB and Hive name the parts of one table.
_PART = re.compile(r"part[-._]?\d.*|data_\d+|[0-9a-f]{32}-\d+|[\d_]+")
_NUMBERED_PART = re.compile(r"(?:part[-._]?|data_)([0-9]+).*")
_ABILITIES = Abilities("always", floats=("float32", "float64"))


def read(request: Request) -> Source:
    path, source = request.path, Source({})
    notes, notes_file = b"", path / _NOTES_FILE
    if not path.is_dir():
        groups = {path.stem: [path]}
        with opened(path) as parquet:
            notes = (parquet.schema_arrow.metadata or {}).get(_NOTES_KEY, b"")
    else:
        notes = notes_file.read_bytes() if notes_file.exists() else b""
        groups = _files_by_table(path, one_each=notes_file.exists())
        if (path / _TENSORS).exists():
            source.tensors = _read_tensors(path / _TENSORS)
    source.layers = {key: Layout(key) for key, each in source.tensors.items() if is_matrix(each)}
    if notes and not path.is_dir():
        groups = {_table_in(notes) or path.stem: [path]}
    for name, files in groups.items():
        parts = _joined_parts(files, request)
        if path.is_dir() and not notes:
            _check_folder(files, "ids" in parts, request)
        source.tensors.update({f"{name}/{role}": tensor for role, tensor in parts.items()})
        slots = {role[6:]: f"{name}/{role}" for role in parts if role.startswith("slots/")}
        source.tables[name] = Layout(
            f"{name}/rows", f"{name}/ids" if "ids" in parts else None, slots
        )
    if notes_file.exists():
        apply_notes(source, request, notes, notes_file, file_of=lambda key: _file_of(path, key))
    elif notes:
        apply_notes(source, request, notes, path)
    return source


def _table_in(notes: bytes) -> str | None:
    # apply_notes says what is wrong.
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        (layout,) = json.loads(notes)["tables"].values()
        return str(layout["rows"]).removesuffix("/rows")
    return None


def _file_of(folder: Path, key: str) -> Path:
    table = re.fullmatch(r"(.*)/(ids|rows|slots/\w+)", key, re.DOTALL)
    return folder / (f"{to_file_name(table[1])}.parquet" if table else _TENSORS)


def _files_by_table(folder: Path, *, one_each: bool) -> dict[str, list[Path]]:
    files = [file for file in files_below(folder, ".parquet") if not file.name.startswith("_")]
    groups: dict[str, list[Path]] = {}
    if not one_each:
        check_numbered_shards(files)
    for file in files:
        *parents, stem = file.relative_to(folder).with_suffix("").parts
        if not one_each:
            parents = [parent.removesuffix(".parquet") for parent in parents if "=" not in parent]
            shard = NUMBERED_SHARD.fullmatch(file.name)
            stem = "" if _PART.fullmatch(stem) else shard["stem"] if shard else stem
        name = from_file_name("/".join(filter(None, [*parents, stem])))
        groups.setdefault(name or stem_of(folder), []).append(file)
    return groups


def _joined_parts(files: list[Path], request: Request) -> dict[str, Tensor]:
    parts = [tensors_of(file, request) for file in files]
    parts = [part for part in parts if part["rows"].height] or parts[:1]
    # pandas's default index starts again in each part, unless they were cut from one frame.
    if all("ids" not in part or part["ids"].is_row_number for part in parts):
        parts = [{role: part[role] for role in part if role != "ids"} for part in parts]
    first = parts[0]
    for part in parts:
        own, wanted = (sorted(n for c in each.values() for n in c.names) for each in (part, first))
        if own != wanted or set(part) != set(first):
            raise damaged(
                part["rows"].file,
                f"its columns differ from those of {first['rows'].file} in "
                f"{listed(sorted(set(own) ^ set(wanted)) or own)}",
            )
        part["rows"].names = first["rows"].names  # Their order may differ.
    return {role: joined([part[role] for part in parts]) for role in first}


def _check_folder(files: list[Path], has_ids: bool, request: Request) -> None:
    """Of one table's files, for what only their paths show."""
    folders = {name for file in files for name in file.relative_to(request.path).parent.parts}
    if columns := sorted({name.partition("=")[0] for name in folders if "=" in name}):
        request.report.warn(f"left out: the partition columns {listed(columns)} of {request.path}")
    numbered = {int(m[1]): file for file in files if (m := _NUMBERED_PART.fullmatch(file.stem))}
    for expected, number in enumerate(sorted(numbered), 0 if 0 in numbered else 1):
        if number != expected:
            absent = f"part {expected}, before {numbered[number]},"
            if not has_ids:
                raise missing(absent, "the later rows would get the wrong ids")
            # Spark writes no file for an empty partition.
            request.report.warn(f"{absent} is missing, unless it had no rows")
            break


def _read_tensors(file: Path) -> dict[str, Tensor]:
    with opened(file) as parquet:
        try:
            return {
                row["name"]: MemoryTensor(
                    file, row["dtype"], from_bytes(row["data"], row["dtype"]).reshape(row["shape"])
                )
                for row in parquet.read().to_pylist()
            }
        except (KeyError, TypeError, AttributeError) as error:
            raise damaged(file, f"it is no list of tensors: {why(error)}") from None


def write(model: Model) -> None:
    path = model.order.path
    contents = Contents(model, _ABILITIES, lambda dtype: True)
    model.report.items = [item._replace(remark="") for item in model.report.items]
    named_as_file = path.suffix.lower() in (".parquet", ".pq") and not model.order.wants_folder
    if named_as_file and len(contents.plans) == 1 and not contents.tensors:
        with staged_file(path) as file:
            _write_table(contents.plans[0], file, {_NOTES_KEY: contents.notes})
        return
    with staged_folder(path, ".parquet") as folder:
        require_free(path / _NOTES_FILE)
        for plan in contents.plans:
            _write_table(plan, folder / f"{to_file_name(plan.stem)}.parquet", None)
        if contents.tensors:
            _write_tensors(contents.tensors, folder / _TENSORS)
        (folder / _NOTES_FILE).write_text(contents.notes)


def _write_table(plan: Plan, file: Path, metadata: dict[bytes, str] | None) -> None:
    assert plan.ids is not None
    columns = [pa.field("id", pa.from_numpy_dtype(np.dtype(plan.ids.dtype)))]
    for name, part in plan.values.items():
        # Lists of any length, so that tables of different widths read as one dataset.
        kind = pa.list_(pa.from_numpy_dtype(np.dtype(part.dtype)))
        label = "row" if name == ROWS else f"slots/{name}"
        columns.append(pa.field(label, kind, metadata={"width": str(part.at("").width)}))
    schema = pa.schema(columns, metadata)
    file.parent.mkdir(parents=True, exist_ok=True)
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    with file.open("wb") as stream, pq.ParquetWriter(stream, schema, **options) as writer:
        for ids, arrays in plan.pages():
            batch = [pa.array(ids.astype(plan.ids.dtype)), *map(_as_lists, arrays)]
            writer.write_batch(pa.record_batch(batch, schema=schema))


def _as_lists(rows: Array) -> Any:
    offsets = np.arange(0, rows.size + 1, rows.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, rows.reshape(-1))


def _write_tensors(tensors: list[Loose], file: Path) -> None:
    columns = {
        "name": [tensor.key for tensor in tensors],
        "dtype": [tensor.dtype for tensor in tensors],
        "shape": pa.array([list(t.values.shape) for t in tensors], pa.list_(pa.int64())),
        "data": pa.array([bytes(to_bytes(t.values, t.dtype)) for t in tensors], pa.large_binary()),
    }
    with file.open("wb") as stream:
        pq.write_table(pa.table(columns), stream, row_group_size=1, write_page_checksum=True)
