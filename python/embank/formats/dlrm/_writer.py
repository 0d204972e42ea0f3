"""Writes NVIDIA's TF2 DLRM checkpoint, with the file names that its loader expects."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from embank.errors import InvalidArgumentError
from embank.formats._dtypes import Array, in_numpy
from embank.formats._exporting._model import Model
from embank.formats._exporting._plans import Capabilities, TablePlan, check_distinct_keys
from embank.formats._exporting._row_files import Target
from embank.formats._exporting._staging import staged_folder
from embank.formats._report import Report, listed
from embank.formats._tensors import FileTensor
from embank.formats.dlrm._reader import FEATURE, LAYER
from embank.formats.npy._file import npy_bytes, start_npy

EXPORT_OPTIONS = ("rows", "chunk_rows", "fused", "sizes")

CHUNK_ROWS = 1_048_576  # NVIDIA's loader needs exactly this.
_CAPABILITIES = Capabilities("never", slots=False, floats=("float16", "float32"))


def feature_names(sizes: Sequence[int]) -> dict[str, int]:
    return {f"feature_{index}_{size}": size for index, size in enumerate(sizes)}


def variables_of(model: Model) -> list[tuple[TablePlan, dict[str, int]]]:
    """For each table, its plan and the heights of the DLRM variables that it is cut into."""
    request, origin = model.request, model.origin
    fused, sizes = request.fused, request.sizes
    if sizes and fused is None and len(model.tables) == 1:
        (fused,) = model.tables
    if bool(sizes) != (fused is not None) or (fused is not None and fused not in model.tables):
        raise InvalidArgumentError(
            f"fused must name one of the tables {listed(list(model.tables))}, and sizes must give "
            f"the rows of its features"
        )
    found = []
    for name, table in model.tables.items():
        layout = model.imported_layout(table)
        if name == fused:
            heights = feature_names(sizes)
        elif origin.format == "dlrm" and layout and layout.rows == origin.details.get("fused"):
            heights = feature_names(origin.details["sizes"])
        else:
            key = layout.rows if layout and model.same_format and name == table.name else name
            heights = {key: int(feature[2])} if (feature := FEATURE.fullmatch(key)) else {}
        plan = TablePlan(model, name, _CAPABILITIES, sum(heights.values()) if heights else None)
        if heights and plan.height != sum(heights.values()):
            raise InvalidArgumentError(
                f"table {name!r} must have {sum(heights.values()):,} rows, as its features say"
            )
        found.append((plan, heights or {name: plan.height}))
    return found


def write(model: Model) -> None:
    variables = variables_of(model)
    tensors = model.tensors_in(in_numpy)
    names = [name for _, heights in variables for name in heights]
    if odd := [name for name in names if not FEATURE.fullmatch(name)]:
        model.report.warn(
            f"NVIDIA's loader finds only tables called feature_<index>_<rows>, so use --rename if "
            f"it is to read {listed(odd)}"
        )
    check_file_names([*names, *(tensor.name for tensor in tensors)], model.report)
    with staged_folder(model.request.path, ".npy") as folder:
        for plan, heights in variables:
            key, dtype, (_, width) = plan.rows
            chunks = start_chunks(folder, heights, dtype, width, model.request.chunk_rows)
            plan.write({key: Target(*chunks)}, folder)
            model.report.items += plan.items()
        for tensor in tensors:
            write_variable(folder, tensor.name, tensor.values)
            model.report.items.append(tensor.item()._replace(remark=""))


def file_stem(name: str) -> str:
    pieces = [p for p in name.split("/") if "model_parallel" not in p and "data_parallel" not in p]
    return re.sub(r"[:\x00]|^\.", "_", "_".join(pieces))


def check_file_names(names: Sequence[str], report: Report) -> None:
    check_distinct_keys([file_stem(name) for name in names])
    stems = {name: file_stem(name) for name in names}
    if changed := [name for name, s in stems.items() if s != name and not LAYER.fullmatch(s)]:
        report.warn(f"a file's name has _ for / and :, so these names change: {listed(changed)}")


def start_chunks(
    folder: Path, heights: Mapping[str, int], dtype: str, width: int, chunk_rows: int | None
) -> list[FileTensor]:
    step = chunk_rows or CHUNK_ROWS
    return [
        start_npy(
            folder / f"{file_stem(name)}_part{start // step}.npy",
            dtype,
            (min(step, height - start), width),
        )
        for name, height in heights.items()
        for start in range(0, max(height, 1), step)
    ]


def write_variable(folder: Path, name: str, values: Array) -> None:
    (folder / f"{file_stem(name)}_part0.npy").write_bytes(npy_bytes(values))
