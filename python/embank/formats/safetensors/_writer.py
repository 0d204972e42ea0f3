"""Writes one safetensors file: its header first, and then each tensor at its offset."""

import json
from pathlib import Path
from typing import Any

from embank.errors import InvalidArgumentError
from embank.formats._dtypes import storage
from embank.formats._exporting._model import Model
from embank.formats._exporting._plans import Capabilities, ExportPlan, Part
from embank.formats._exporting._row_files import Target
from embank.formats._exporting._staging import staged_file
from embank.formats.safetensors import DTYPES, METADATA, NOTES_KEY

EXPORT_OPTIONS = ("layout", "rows")
_CODES = {dtype: code for code, dtype in DTYPES.items()}


def write(model: Model) -> None:
    path = model.request.path
    if model.request.wants_folder:
        path = path / "model.safetensors"
        model.report.path = str(path.absolute())
    contents = ExportPlan(model, Capabilities("when needed"), _CODES.__contains__)
    metadata = dict(model.details.get("metadata", {"format": "pt"}))
    if contents.needs_notes:
        metadata[NOTES_KEY] = contents.notes
    with staged_file(path) as file:
        targets = _start_file(file, contents.parts, metadata)
        for plan in contents.plans:
            plan.write(targets, file.parent)
        for tensor in contents.tensors:
            targets[tensor.key].write(0, tensor.values)


def _start_file(file: Path, parts: list[Part], metadata: dict[str, str]) -> dict[str, Target]:
    header: dict[str, Any] = {METADATA: metadata} if metadata else {}
    end = 0
    # The widest elements come first, so that all are aligned.
    for part in sorted(parts, key=lambda part: (-storage(part.dtype).itemsize, part.key)):
        if part.key == METADATA:
            raise InvalidArgumentError(f"safetensors reserves the name {METADATA!r}: use --rename")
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
