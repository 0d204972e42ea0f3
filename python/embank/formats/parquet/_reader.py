"""Groups Parquet files into tables, and joins the parts of each."""

import contextlib
import json
import re
from pathlib import Path
from urllib.parse import unquote

from embank.formats._files import (
    NUMBERED_SHARD,
    check_numbered_shards,
    damaged,
    files_below,
    missing,
    reason,
    stem_of,
    to_file_name,
)
from embank.formats._notes import apply_notes
from embank.formats._origin import from_bytes
from embank.formats._report import listed
from embank.formats._source import ImportRequest, Layout, Source, is_matrix
from embank.formats._tensors import MemoryTensor, Tensor, joined
from embank.formats.parquet import NOTES_FILE, NOTES_KEY, TENSORS_FILE
from embank.formats.parquet._columns import opened, tensors_of

IMPORT_OPTIONS = ("ids", "columns")
# As Spark, Dask, Arrow, DuckDB and Hive name the parts of one table.
_PART = re.compile(r"part[-._]?\d.*|data_\d+|[0-9a-f]{32}-\d+|[\d_]+")
_NUMBERED_PART = re.compile(r"(?:part[-._]?|data_)([0-9]+).*")


def read(request: ImportRequest) -> Source:
    path, source = request.path, Source({})
    notes_file = path / NOTES_FILE
    if not path.is_dir():
        with opened(path) as parquet:
            notes = (parquet.schema_arrow.metadata or {}).get(NOTES_KEY, b"")
        groups = {_table_in(notes) or path.stem: [path]}
    else:
        notes = notes_file.read_bytes() if notes_file.exists() else b""
        groups = _files_by_table(path, one_each=notes_file.exists())
        if (path / TENSORS_FILE).exists():
            source.tensors = _read_tensors(path / TENSORS_FILE)
    source.layers = {key: Layout(key) for key, each in source.tensors.items() if is_matrix(each)}
    for name, files in groups.items():
        parts = _joined_parts(files, request)
        if path.is_dir() and not notes:
            _check_folder(files, "ids" in parts, request)
        source.tensors.update({f"{name}/{role}": tensor for role, tensor in parts.items()})
        slots = {role[6:]: f"{name}/{role}" for role in parts if role.startswith("slots/")}
        ids = f"{name}/ids" if "ids" in parts else None
        source.tables[name] = Layout(f"{name}/rows", ids, slots)
    if notes_file.exists():
        apply_notes(source, request, notes, notes_file, file_of=lambda key: _file_of(path, key))
    elif notes:
        apply_notes(source, request, notes, path)
    return source


def _table_in(notes: bytes) -> str | None:
    # There may be no notes. If they are damaged, apply_notes says so.
    with contextlib.suppress(ValueError, KeyError, TypeError, AttributeError):
        (layout,) = json.loads(notes)["tables"].values()
        return str(layout["rows"]).removesuffix("/rows")
    return None


def _file_of(folder: Path, key: str) -> Path:
    table = re.fullmatch(r"(.*)/(ids|rows|slots/\w+)", key, re.DOTALL)
    return folder / (f"{to_file_name(table[1])}.parquet" if table else TENSORS_FILE)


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
        name = unquote("/".join(filter(None, [*parents, stem])))
        groups.setdefault(name or stem_of(folder), []).append(file)
    return groups


def _joined_parts(files: list[Path], request: ImportRequest) -> dict[str, Tensor]:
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


def _check_folder(files: list[Path], has_ids: bool, request: ImportRequest) -> None:
    """Checks the paths of one table's files for partition columns and for missing parts."""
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
            raise damaged(file, f"it is no list of tensors: {reason(error)}") from None
