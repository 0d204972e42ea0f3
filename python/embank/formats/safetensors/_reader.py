"""Reads the headers of one safetensors file, or of a model's shards."""

import json
from pathlib import Path
from typing import Any

from embank.errors import InvalidArgumentError
from embank.formats._files import check_numbered_shards, damaged, import_optional, missing, reason
from embank.formats._importing._guessing import attach_ids, guess_tables
from embank.formats._notes import apply_notes
from embank.formats._source import ImportRequest, Source
from embank.formats._tensors import FileTensor, Tensor
from embank.formats.safetensors import DTYPES, METADATA, NOTES_KEY

IMPORT_OPTIONS = ("ids",)


def read(request: ImportRequest) -> Source:
    tensors: dict[str, Tensor] = {}
    metadata: dict[str, str] = {}
    for file in _files(request.path):
        header, start = _header(file)
        metadata.update(header.pop(METADATA, None) or {})
        for key, entry in header.items():
            if key in tensors:
                raise damaged(file, f"{key!r} is also in {tensors[key].file}")
            if entry["dtype"] not in DTYPES:
                raise InvalidArgumentError(
                    f"{file}: {key!r} has the dtype {entry['dtype']}, which embank cannot read"
                )
            offset = start + entry["data_offsets"][0]
            tensors[key] = FileTensor(file, DTYPES[entry["dtype"]], entry["shape"], offset)
    notes = metadata.pop(NOTES_KEY, None)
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
        names = json.loads(path.read_bytes())["weight_map"].values()
        files = [path.parent / name for name in names]
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(path, f"it is no index of safetensors files: {reason(error)}") from None
    for file in files:
        if not file.exists():
            raise missing(file, f"{path.name} lists it")
    return sorted(set(files))


def _header(file: Path) -> tuple[dict[str, Any], int]:
    """The file's parsed header, and the offset at which its data starts."""
    safetensors = import_optional("safetensors", "safetensors")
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
