"""NVIDIA's TF2 DLRM checkpoint: a flat folder with chunks of .npy for each variable."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from embank.errors import InvalidArgumentError
from embank.formats._dtypes import Array, in_numpy
from embank.formats._files import damaged, missing, natural_order
from embank.formats._guessing import guess_tables
from embank.formats._model import Model
from embank.formats._npy_file import join_chunks, npy_bytes, read_npy, start_npy
from embank.formats._placing import Target
from embank.formats._planning import Abilities, Plan, check_distinct_keys
from embank.formats._report import Report, listed
from embank.formats._source import Layout, Request, Source, is_matrix
from embank.formats._staging import staged_folder
from embank.formats._stored_table import ROWS
from embank.formats._tensors import Assembled, FileTensor, Tensor, joined

IMPORT_OPTIONS = ("fused",)
EXPORT_OPTIONS = ("rows", "chunk_rows", "fused", "sizes")

CHUNK_ROWS = 1_048_576  # NVIDIA's loader needs exactly this.
FEATURE = re.compile(r"feature_([0-9]+)_([0-9]+)")
_LAYER = re.compile(r"((?:bottom|top)_mlp)_(layer_[0-9]+)_(kernel|bias)")
_ABILITIES = Abilities("never", slots=False, floats=("float16", "float32"))


def read(request: Request) -> Source:
    folder = request.path
    if not folder.is_dir():
        raise InvalidArgumentError(f"{folder}: a DLRM checkpoint is a folder of .npy files")
    files = sorted((f for f in folder.glob("*.npy") if f.name[0] != "."), key=natural_order)
    if not files:
        raise InvalidArgumentError(f"{folder} holds no .npy files")
    tensors = join_chunks({file.stem: read_npy(file) for file in files})
    for key, tensor in tensors.items():
        if feature := FEATURE.fullmatch(key):
            _check_rows(key, tensor, int(feature[2]), folder)
    return source_of(tensors, request)


def source_of(tensors: dict[str, Tensor], request: Request) -> Source:
    source = Source(tensors)
    source.names = {key: "/".join(m.groups()) for key in tensors if (m := _LAYER.fullmatch(key))}
    features = sorted(filter(FEATURE.fullmatch, tensors), key=natural_order)
    if not features:
        guess_tables(source, request)
    else:
        source.tables = {key: Layout(key) for key in features}
        others = (key for key in tensors if key not in source.tables and is_matrix(tensors[key]))
        source.layers = {source.name_of(key): Layout(key) for key in others}
    _check_complete(source, features, request)
    if request.fused is not None:
        _fuse(source, features, request.fused)
    return source


def _check_rows(key: str, tensor: Tensor, rows: int, folder: Path) -> None:
    chunks = [piece for _, piece in tensor.pieces] if isinstance(tensor, Assembled) else [tensor]
    if tensor.height == rows:
        return
    problem = f"{key} has {tensor.height:,} rows, not {rows:,}"
    odd = [chunk for chunk in chunks if chunk.height != max(c.height for c in chunks)]
    if tensor.height < rows and not odd and "_part" in Path(tensor.file).name:
        raise missing(folder / f"{key}_part{len(chunks)}.npy", problem)
    raise damaged((odd or chunks[-1:] or [tensor])[0].file, problem)


def _check_complete(source: Source, features: list[str], request: Request) -> None:
    """A variable whose only file is lost shows as a gap among the others."""
    numbered = {int(key.split("_")[1]): key for key in features}
    for key in features:
        if numbered[index := int(key.split("_")[1])] != key:
            other = source.tensors[numbered[index]].file
            raise damaged(source.tensors[key].file, f"{other} is also feature {index}")
    gap = next((index for index in range(len(numbered)) if index not in numbered), None)
    if gap is not None:
        absent = request.path / f"feature_{gap}_*_part0.npy"
        if request.fused is not None or (source.names and not request.tables):
            raise missing(absent, "later features are there. If that is meant: --table 'feature_*'")
        request.report.warn(f"there is no {absent}")
    for key in source.names:
        layer, _, leaf = key.rpartition("_")
        if (other := f"{layer}_{'bias' if leaf == 'kernel' else 'kernel'}") not in source.tensors:
            request.report.warn(f"there is no {request.path / other}_part0.npy")


def _fuse(source: Source, features: list[str], name: str) -> None:
    if not features:
        raise InvalidArgumentError("there are no tables called feature_<index>_<rows> to fuse")
    pieces = [source.tensors.pop(key) for key in features]
    source.tensors[name] = joined(pieces)
    source.tables = {name: Layout(name)}
    source.details = {"fused": name, "sizes": [piece.height for piece in pieces]}


def feature_names(sizes: Sequence[int]) -> dict[str, int]:
    return {f"feature_{index}_{size}": size for index, size in enumerate(sizes)}


def variables_of(model: Model) -> list[tuple[Plan, dict[str, int]]]:
    """Each table, and the variables that its rows become, with their heights."""
    order, origin = model.order, model.origin
    fused, sizes = order.fused, order.sizes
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
            key = layout.rows if layout and model.returning and name == table.name else name
            heights = {key: int(feature[2])} if (feature := FEATURE.fullmatch(key)) else {}
        plan = Plan(model, name, _ABILITIES, sum(heights.values()) if heights else None)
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
    with staged_folder(model.order.path, ".npy") as folder:
        for plan, heights in variables:
            part = plan.values[ROWS]
            chunks = start_chunks(
                folder, heights, part.dtype, part.shape[1], model.order.chunk_rows
            )
            plan.write({part.key: Target(*chunks)}, folder)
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
    if changed := [name for name, s in stems.items() if s != name and not _LAYER.fullmatch(s)]:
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
