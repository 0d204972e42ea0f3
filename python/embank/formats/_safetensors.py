"""safetensors files, such as a PyTorch `state_dict`, whole or in shards.

The library checks every file. Rows are read and written by offset, because it maps what it reads
and needs all that it writes in memory.
"""

import json
from pathlib import Path
from typing import Any

from embank.errors import InvalidArgumentError
from embank.formats._dtypes import storage
from embank.formats._files import check_numbered_shards, damaged, library, missing, why
from embank.formats._guessing import attach_ids, guess_tables
from embank.formats._model import Model
from embank.formats._notes import apply_notes
from embank.formats._placing import Target
from embank.formats._planning import Abilities, Contents, Part
from embank.formats._source import Request, Source
from embank.formats._staging import staged_file
from embank.formats._tensors import FileTensor, Tensor

IMPORT_OPTIONS = ("ids",)
EXPORT_OPTIONS = ("layout", "rows")

_METADATA = "__metadata__"
_NOTES = "embank"
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
_CODES = {dtype: code for code, dtype in _DTYPES.items()}


def read(request: Request) -> Source:
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for file in _files(request.path):
        header, start = _header(file)
        metadata.update(header.pop(_METADATA, None) or {})
        for key, entry in header.items():
            if key in tensors:
                raise damaged(file, f"{key!r} is also in {tensors[key].file}")
            if entry["dtype"] not in _DTYPES:
                raise InvalidArgumentError(
                    f"{file}: {key!r} has the dtype {entry['dtype']}, which embank cannot read"
                )
            offset = start + entry["data_offsets"][0]
            tensors[key] = FileTensor(file, _DTYPES[entry["dtype"]], entry["shape"], offset)
    notes = metadata.pop(_NOTES, None)
    source = Source(dict(sorted(tensors.items())), details={"metadata": metadata})
    if not (notes and apply_notes(source, request, notes, request.path)):
        guess_tables(source, request)
    if request.ids is not None:
        attach_ids(source, request, request.ids)
    return source


def _files(path: Path) -> list[Path]:
    if path.is_dir():
        manifest = path / "manifest.json"
        if manifest.is_file() and b'"embank-checkpoint"' in manifest.read_bytes():
            raise InvalidArgumentError(f"{path} is a checkpoint already: give it to --restore")
        indexes = sorted(path.glob("*.safetensors.index.json"))
        if len(indexes) != 1:
            files = sorted(file for file in path.glob("*.safetensors") if file.name[0] != ".")
            check_numbered_shards(files)
            return files
        path = indexes[0]
    if path.suffix != ".json":
        return [path]
    try:
        files = [
            path.parent / name for name in json.loads(path.read_bytes())["weight_map"].values()
        ]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(path, f"it is no index of safetensors files: {why(error)}") from None
    for file in files:
        if not file.exists():
            raise missing(file, f"{path.name} lists it")
    return sorted(set(files))


def _header(file: Path) -> tuple[dict[str, Any], int]:
    """And where the data starts."""
    safetensors = library("safetensors", "safetensors")
    with file.open("rb") as stream:
        start = stream.read(8)
        try:
            with safetensors.safe_open(str(file), framework="numpy"):
                pass
        except safetensors.SafetensorError as error:
            pickle = start.startswith((b"PK\3\4", b"\x80\2"))
            problem = "it looks like a pickle from torch.save" if pickle else str(error)
            raise damaged(file, f"it is no safetensors file, or is cut short: {problem}") from None
        size = int.from_bytes(start, "little")
        return json.loads(stream.read(size)), 8 + size


def write(model: Model) -> None:
    path = model.order.path
    if model.order.wants_folder:
        path = path / "model.safetensors"
        model.report.path = str(path.absolute())
    contents = Contents(model, Abilities("when needed"), _CODES.__contains__)
    metadata = dict(model.details.get("metadata", {"format": "pt"}))
    if contents.needs_notes:
        metadata[_NOTES] = contents.notes
    with staged_file(path) as file:
        targets = _start_file(file, contents.parts, metadata)
        for plan in contents.plans:
            plan.write(targets, file.parent)
        for tensor in contents.tensors:
            targets[tensor.key].write(0, tensor.values)


def _start_file(file: Path, parts: list[Part], metadata: dict[str, str]) -> dict[str, Target]:
    header: dict[str, Any] = {_METADATA: metadata} if metadata else {}
    end = 0
    # The widest elements come first, so that all are aligned.
    for part in sorted(parts, key=lambda part: (-storage(part.dtype).itemsize, part.key)):
        if part.key == _METADATA:
            raise InvalidArgumentError(f"safetensors reserves the name {_METADATA!r}: use --rename")
        offsets = [end, end := end + part.bytes]
        header[part.key] = {
            "dtype": _CODES[part.dtype],
            "shape": part.shape,
            "data_offsets": offsets,
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    start = file.write_bytes(len(text).to_bytes(8, "little") + text)
    return {p.key: Target(p.at(file, start + header[p.key]["data_offsets"][0])) for p in parts}
