"""Reads NVIDIA's TF2 DLRM checkpoint: a flat folder with .npy chunks for each variable."""

import re
from pathlib import Path

from embank.errors import InvalidArgumentError
from embank.formats._files import damaged, missing, natural_order
from embank.formats._importing._guessing import guess_tables
from embank.formats._source import ImportRequest, Layout, Source, is_matrix
from embank.formats._tensors import Assembled, Tensor, joined
from embank.formats.npy._file import join_chunks, read_npy

IMPORT_OPTIONS = ("fused",)

# The names of the variables in NVIDIA's DLRM.
FEATURE = re.compile(r"feature_([0-9]+)_([0-9]+)")
LAYER = re.compile(r"((?:bottom|top)_mlp)_(layer_[0-9]+)_(kernel|bias)")


def read(request: ImportRequest) -> Source:
    folder = request.path
    if not folder.is_dir():
        raise InvalidArgumentError(f"{folder}: a DLRM checkpoint is a folder of .npy files")
    files = sorted((f for f in folder.glob("*.npy") if f.name[0] != "."), key=natural_order)
    if not files:
        raise InvalidArgumentError(f"{folder} holds no .npy files")
    tensors = join_chunks({file.stem: read_npy(file) for file in files})
    for key, tensor in tensors.items():
        if (feature := FEATURE.fullmatch(key)) and tensor.height != int(feature[2]):
            raise _wrong_height(key, tensor, int(feature[2]), folder)
    return source_of(tensors, request)


def source_of(tensors: dict[str, Tensor], request: ImportRequest) -> Source:
    source = Source(tensors)
    source.names = {key: "/".join(m.groups()) for key in tensors if (m := LAYER.fullmatch(key))}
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


def _wrong_height(key: str, tensor: Tensor, rows: int, folder: Path) -> Exception:
    chunks = [piece for _, piece in tensor.pieces] if isinstance(tensor, Assembled) else [tensor]
    problem = f"{key} has {tensor.height:,} rows, not {rows:,}"
    odd = [chunk for chunk in chunks if chunk.height != max(c.height for c in chunks)]
    if tensor.height < rows and not odd and "_part" in Path(tensor.file).name:
        return missing(folder / f"{key}_part{len(chunks)}.npy", problem)
    return damaged((odd or chunks[-1:] or [tensor])[0].file, problem)


def _check_complete(source: Source, features: list[str], request: ImportRequest) -> None:
    """Looks for gaps among the features and layers, which are the only sign of a lost file."""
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
