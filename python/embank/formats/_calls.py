"""The public calls, which check their arguments and call the format's reader or writer."""

import difflib
import importlib
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Literal, TypeAlias

from embank._arrays import as_count, as_name, as_names, as_path, require_mapping
from embank._checkpoint import Checkpoint
from embank._spec import dtype_name
from embank.errors import InvalidArgumentError
from embank.formats._dtypes import ROW_DTYPES, Array, in_numpy
from embank.formats._exporting._model import ExportRequest, Model
from embank.formats._files import system_errors
from embank.formats._importing._checkpoint_writer import write_checkpoint
from embank.formats._report import Report, finished, progress_bar
from embank.formats._source import ImportRequest

_Path: TypeAlias = str | os.PathLike[str]
_Names: TypeAlias = str | Iterable[str]

FORMATS = ("dlrm", "tensorflow", "elasticdl", "npy", "safetensors", "parquet")


def import_checkpoint(
    format: str,
    source: _Path,
    checkpoint_dir: _Path,
    *,
    tables: _Names = (),
    dense: _Names = (),
    skip: _Names = (),
    rename: Mapping[str, str] | None = None,
    slots: bool = True,
    dtype: Any = None,
    steps: int | None = None,
    version: int | None = None,
    ids: _Path | None = None,
    columns: _Names = (),
    fused: str | None = None,
    progress: bool | None = None,
) -> Report:
    """Writes `source` as the first checkpoint in `checkpoint_dir`, whole or not at all.

    It guesses which tensors are tables, slots or dense parameters. The arguments `tables`, `dense`
    and `skip` override that, with names or shell patterns. What is lost or assumed is a warning.
    """
    module = _module(format, "_reader")
    folder = Path(as_path(checkpoint_dir, "the checkpoint folder"))
    request = ImportRequest(
        Path(as_path(source, "the source")),
        tables=as_names(tables, "tables", "tensor"),
        dense=as_names(dense, "dense", "tensor"),
        skip=as_names(skip, "skip", "tensor"),
        rename={old: as_name(new) for old, new in _by_table(rename, "rename").items()},
        slots=slots,
        dtype=_one_of(dtype_name(dtype), "dtype", ROW_DTYPES),
        steps=None if steps is None else as_count(steps, "steps"),
        version=None if version is None else as_count(version, "version"),
        ids=None if ids is None else as_path(ids, "ids"),
        columns=as_names(columns, "columns", "tensor"),
        fused=None if fused is None else as_name(fused),
    )
    _check_options(request, {"ids", "columns", "fused"} - set(module.IMPORT_OPTIONS), format)
    with system_errors(request.path), request.cleanup:
        found = module.read(request)
        return finished(write_checkpoint(format, found, request, folder, progress))


def export_checkpoint(
    format: str,
    checkpoint: _Path,
    dest: _Path,
    *,
    only: _Names = (),
    rename: Mapping[str, str] | None = None,
    slots: bool | None = None,
    layout: Literal["matrix", "keyed"] | None = None,
    rows: Mapping[str, int] | None = None,
    shards: int | None = None,
    chunk_rows: int | None = None,
    fused: str | None = None,
    sizes: Iterable[int] = (),
    progress: bool | None = None,
) -> Report:
    """Writes a checkpoint, or the newest in a folder, to `dest`, whole or not at all.

    It replaces nothing. A folder whose store's log has later changes is an error, and so are ids
    that the format cannot hold. Any other loss is a warning.
    """
    module = _module(format, "_writer")
    path = Path(as_path(dest, "the destination"))
    request = ExportRequest(
        path,
        only=as_names(only, "only", "tensor"),
        rename={old: as_name(new) for old, new in _by_table(rename, "rename").items()},
        slots=slots,
        layout=_one_of(layout, "layout", ("matrix", "keyed")),
        rows={name: as_count(count, "rows") for name, count in _by_table(rows, "rows").items()},
        shards=_positive(shards, "shards"),
        chunk_rows=_positive(chunk_rows, "chunk_rows"),
        fused=None if fused is None else as_name(fused),
        sizes=tuple(as_count(size, "each of sizes") for size in sizes),
        wants_folder=os.fspath(dest).endswith(os.sep) or os.path.isdir(path),
        report=Report(str(path.absolute())),
    )
    own = {"layout", "rows", "shards", "chunk_rows", "fused", "sizes"}
    _check_options(request, own - set(module.EXPORT_OPTIONS), format)
    with system_errors(path), Checkpoint(checkpoint) as view:
        model = Model(view, format, request)
        if not model.tables and not model.tensors:
            raise InvalidArgumentError(f"{view.path} holds nothing to export")
        model.survey(progress)
        total = sum(table.count * table.row_bytes for table in model.tables.values())
        with progress_bar(progress, "export", total) as model.advance:
            module.write(model)
        model.warn_of_omissions()
    return finished(request.report)


def other_tensors(checkpoint: _Path) -> dict[str, Array]:
    """All tensors outside the tables, in their imported dtypes: the dense and the kept ones.

    bfloat16 comes as float32. Other dtypes that numpy lacks are left out.
    """
    with Checkpoint(checkpoint) as view:
        tensors = Model(view, "npy", ExportRequest(Path())).tensors_in(in_numpy)
    return {tensor.name: tensor.values.copy() for tensor in tensors}


def _module(format: str, half: Literal["_reader", "_writer"]) -> Any:
    """Imports a format only when it is used, because each needs other optional libraries."""
    if format not in FORMATS:
        near = difflib.get_close_matches(str(format), FORMATS, 1)
        raise InvalidArgumentError(
            f"the format must be one of {', '.join(FORMATS)}, not {format!r}"
            + (f". Did you mean {near[0]}?" if near else "")
        )
    return importlib.import_module(f"embank.formats.{format}.{half}")


def _check_options(request: ImportRequest | ExportRequest, foreign: set[str], format: str) -> None:
    for option in sorted(foreign):
        if getattr(request, option) not in (None, (), {}):
            raise InvalidArgumentError(f"{option} is no option for {format}")


def _by_table(values: Mapping[str, Any] | None, what: str) -> dict[str, Any]:
    if values is None:
        return {}
    require_mapping(values, what)
    return {as_name(name): value for name, value in values.items()}


def _one_of(value: Any, what: str, choices: tuple[str, ...]) -> Any:
    if value is not None and value not in choices:
        raise InvalidArgumentError(f"{what} must be one of {', '.join(choices)}, not {value!r}")
    return value


def _positive(value: int | None, what: str) -> int | None:
    if value is not None and (value := as_count(value, what)) == 0:
        raise InvalidArgumentError(f"{what} must be at least 1")
    return value
