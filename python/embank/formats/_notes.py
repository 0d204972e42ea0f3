"""What an export writes beside its tensors, so that an import need not guess.

These notes say which tensors make a table, with its optimizer, initializer and step count.
"""

import dataclasses
import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from embank._initializers import initializer_from
from embank._optimizers import optimizer_from
from embank.formats._dtypes import ROW_DTYPES
from embank.formats._files import damaged, missing, reason
from embank.formats._source import ImportRequest, Layout, Source, is_matrix

_FORMAT_VERSION = 1
OPTIONS = ("optimizer", "initializer", "seed", "combiner", "dtype")


def notes_text(
    version: int, tables: Mapping[str, Layout], names: Mapping[str, str], state: Iterable[str]
) -> str:
    return json.dumps(
        {
            "format": "embank-notes",
            "format_version": _FORMAT_VERSION,
            "version": version,
            "tables": {name: dataclasses.asdict(layout) for name, layout in tables.items()},
            "names": dict(names),
            "state": sorted(state),
        }
    )


def apply_notes(
    source: Source,
    request: ImportRequest,
    text: str | bytes,
    file: object,
    *,
    file_of: Callable[[str], object] | None = None,
) -> bool:
    """Sets the tables of `source` from the notes. Gives False if a tensor they name is missing.

    Where each tensor has its own file, `file_of` gives it, and a missing one is an error instead.
    """
    try:
        notes = json.loads(text)
        if (notes["format"], notes["format_version"]) != ("embank-notes", _FORMAT_VERSION):
            raise ValueError(f"this release reads only format_version {_FORMAT_VERSION}")
        tables = {name: _layout(fields) for name, fields in notes["tables"].items()}
        names = {key: _typed(name, str) for key, name in notes["names"].items()}
        state, version = set(notes["state"]), _typed(notes["version"], int)
        wanted = [*(key for layout in tables.values() for key in layout.keys), *names]
        absent = [key for key in wanted if key not in source.tensors]
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise damaged(file, f"embank's notes cannot be read: {reason(error)}") from None
    if absent and file_of:
        raise missing(file_of(absent[0]), f"{file} lists it. Remove that file to do without")
    if absent:
        request.report.warn(f"{file}: embank's notes are ignored, since {absent[0]!r} is gone")
        return False
    source.tables, source.version, source.has_notes = tables, version, True
    source.names, source.state = {**source.names, **names}, state
    source.layers = {
        source.name_of(key): Layout(key)
        for key, tensor in source.tensors.items()
        if is_matrix(tensor) and not any(key in layout.keys for layout in tables.values())
    }
    return True


def _layout(fields: dict[str, Any]) -> Layout:
    layout = Layout(**fields)
    layout.options = {key: value for key, value in layout.options.items() if key in OPTIONS}
    if "optimizer" in layout.options:
        optimizer_from(_typed(layout.options["optimizer"], dict))
    if "initializer" in layout.options:
        initializer_from(_typed(layout.options["initializer"], dict))
    if layout.options.get("dtype", ROW_DTYPES[0]) not in ROW_DTYPES:
        raise ValueError(f"{layout.options['dtype']!r} is no dtype of a table")
    _typed(layout.steps, int)
    return layout


def _typed(value: Any, kind: type) -> Any:
    if type(value) is not kind or (isinstance(value, int) and not 0 <= value < 2**63):
        raise TypeError(f"{value!r} is no valid {kind.__name__}")
    return value
