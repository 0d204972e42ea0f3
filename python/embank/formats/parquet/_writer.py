"""Writes a Parquet file for each table, and one for all other tensors."""

from pathlib import Path
from typing import Any

import numpy as np

from embank.formats._dtypes import Array
from embank.formats._exporting._model import Model, OtherTensor
from embank.formats._exporting._plans import Capabilities, ExportPlan, TablePlan
from embank.formats._exporting._staging import (
    require_free,
    staged_file,
    staged_folder,
    start_writeback,
)
from embank.formats._exporting._stored_table import ROWS
from embank.formats._files import to_file_name
from embank.formats._origin import to_bytes
from embank.formats.parquet import NOTES_FILE, NOTES_KEY, TENSORS_FILE
from embank.formats.parquet._columns import pa, pq

EXPORT_OPTIONS = ()
_CAPABILITIES = Capabilities("always", floats=("float32", "float64"))


def write(model: Model) -> None:
    path = model.request.path
    contents = ExportPlan(model, _CAPABILITIES, lambda dtype: True)
    model.report.items = [item._replace(remark="") for item in model.report.items]
    named_as_file = path.suffix.lower() in (".parquet", ".pq") and not model.request.wants_folder
    if named_as_file and len(contents.plans) == 1 and not contents.tensors:
        with staged_file(path) as file:
            _write_table(contents.plans[0], file, {NOTES_KEY: contents.notes})
        return
    with staged_folder(path, ".parquet") as folder:
        require_free(path / NOTES_FILE)
        for plan in contents.plans:
            _write_table(plan, folder / f"{to_file_name(plan.stem)}.parquet", None)
        if contents.tensors:
            _write_tensors(contents.tensors, folder / TENSORS_FILE)
        (folder / NOTES_FILE).write_text(contents.notes)


def _write_table(plan: TablePlan, file: Path, metadata: dict[bytes, str] | None) -> None:
    assert plan.ids is not None
    columns = [pa.field("id", pa.from_numpy_dtype(np.dtype(plan.ids.dtype)))]
    for name, part in plan.values.items():
        # Lists of any length, so that tables of different widths read as one dataset.
        kind = pa.list_(pa.from_numpy_dtype(np.dtype(part.dtype)))
        label = "row" if name == ROWS else f"slots/{name}"
        columns.append(pa.field(label, kind, metadata={"width": str(part.at("").width)}))
    schema = pa.schema(columns, metadata)
    file.parent.mkdir(parents=True, exist_ok=True)
    options = {
        "compression": "none",
        "use_dictionary": False,
        "write_page_checksum": True,
        "write_statistics": ["id"],  # Nobody filters by the least number of a row.
        "write_batch_size": 16384,
    }
    id_type = plan.ids.dtype
    with file.open("wb") as stream, pq.ParquetWriter(stream, schema, **options) as writer:
        for pages in plan.batches():
            start = stream.tell()
            group = [
                pa.record_batch([ids.astype(id_type), *map(_as_lists, arrays)], schema=schema)
                for ids, arrays in pages
            ]
            writer.write_table(pa.Table.from_batches(group))
            start_writeback(stream.fileno(), start, stream.tell())


def _as_lists(rows: Array) -> Any:
    offsets = np.arange(0, rows.size + 1, rows.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, rows.reshape(-1))


def _write_tensors(tensors: list[OtherTensor], file: Path) -> None:
    columns = {
        "name": [tensor.key for tensor in tensors],
        "dtype": [tensor.dtype for tensor in tensors],
        "shape": pa.array([list(t.values.shape) for t in tensors], pa.list_(pa.int64())),
        "data": pa.array([bytes(to_bytes(t.values, t.dtype)) for t in tensors], pa.large_binary()),
    }
    with file.open("wb") as stream:
        pq.write_table(pa.table(columns), stream, row_group_size=1, write_page_checksum=True)
