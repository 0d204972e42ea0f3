"""Selects the tables of an import: applies the user's options to the guess, and checks them."""

import dataclasses
import re
from collections.abc import Collection, Iterable, Mapping

from embank.errors import InvalidArgumentError
from embank.formats._dtypes import FLOATS, is_integer
from embank.formats._files import damaged
from embank.formats._report import listed
from embank.formats._slots import optimizer_with
from embank.formats._source import ImportRequest, Layout, Source, is_matrix, matches

# Tensors outside tables are held in memory, which the slots of a large table would not fit.
_MAX_STATE_BYTES = 256 << 20
_LIKE_IDS = re.compile(r"(?:^|[^a-z])(?:ids?|keys)$|[a-z]Ids?$")


def choose(source: Source, request: ImportRequest) -> tuple[dict[str, Layout], list[str]]:
    """The tables by name, and the keys of the other tensors that are imported."""
    candidates = [*source.tables.items(), *source.layers.items()]
    known = [*(name for name, _ in candidates), *map(source.name_of, source.tensors)]
    require_matches(
        [*request.dense, *request.skip], [*known, *source.tensors, *request.skipped], request.path
    )
    matrices = [*(name for name, _ in candidates), *(layout.rows for _, layout in candidates)]
    require_matches(request.tables, matrices, request.path, "matrix of floats")

    tables: dict[str, Layout] = {}
    used: set[str] = set()
    for name, layout in candidates:
        names = (name, layout.rows)
        guessed = source.tables.get(name) is layout and not matches(request.dense, *names)
        if matches(request.skip, *names):
            used.update(layout.keys)
        elif guessed or matches(request.tables, *names):
            wanted = _without_skipped(name, layout, source, request)
            table = tables[name] = _checked(name, wanted, source, request)
            used.update(table.keys if request.slots else layout.keys)
    others = [
        key
        for key in source.tensors
        if key not in used and not matches(request.skip, key, source.name_of(key))
    ]
    state = (key for key in others if key in source.state)
    if too_large := [key for key in state if source.tensors[key].bytes > _MAX_STATE_BYTES]:
        request.report.warn(f"left out, as too large to keep outside a table: {listed(too_large)}")
    _warn_of_unused_ids(tables, others, source, request)
    new_names = renamed(tables, request.rename, request.path)
    tables = {new_names[name]: layout for name, layout in tables.items()}
    return tables, [key for key in others if key not in too_large]


def require_matches(
    patterns: Iterable[str], names: Collection[str], where: object, what: str = "tensor"
) -> None:
    for pattern in patterns:
        if not matches([pattern], *names):
            present = listed(list(dict.fromkeys(names))) or "none"
            raise InvalidArgumentError(
                f"{where} has no {what} called {pattern!r}. It has {present}"
            )


def renamed(names: Collection[str], changes: Mapping[str, str], where: object) -> dict[str, str]:
    for name in changes:
        if name not in names:
            present = listed(list(names)) or "none"
            raise InvalidArgumentError(f"{where} has no table {name!r} to rename. It has {present}")
    new_names = {name: changes.get(name, name) for name in names}
    for name in changes.values():
        if list(new_names.values()).count(name) > 1:
            raise InvalidArgumentError(f"two tables would be called {name!r}")
    return new_names


def _without_skipped(name: str, layout: Layout, source: Source, request: ImportRequest) -> Layout:
    def stays(key: str) -> bool:
        return not matches(request.skip, key, source.name_of(key))

    if layout.ids is not None and not stays(layout.ids):
        request.report.warn(f"table {name!r}: {layout.ids!r} is skipped, so row i has id i")
        layout = dataclasses.replace(layout, ids=None)
    if not all(map(stays, layout.slots.values())):
        slots = {slot: key for slot, key in layout.slots.items() if stays(key)}
        options = {option: each for option, each in layout.options.items() if option != "optimizer"}
        layout = dataclasses.replace(layout, slots=slots, options=options)
    return layout


def _warn_of_unused_ids(
    tables: Mapping[str, Layout], others: list[str], source: Source, request: ImportRequest
) -> None:
    """Warns if a tensor looks like a table's ids, since wrong ids would go unnoticed."""
    for key in others if not source.has_notes else ():
        if _LIKE_IDS.search(source.name_of(key)) and (ids := source.tensors[key]).width == 1:
            for name, layout in tables.items():
                if layout.ids is None and source.tensors[layout.rows].shape[:1] == ids.shape[:1]:
                    request.report.warn(
                        f"table {name!r}: row i has id i, although {key!r} may be its ids"
                        + (". See --ids" if is_integer(ids.dtype) else "")
                    )


def _checked(name: str, layout: Layout, source: Source, request: ImportRequest) -> Layout:
    rows = source.tensors[layout.rows]
    if not is_matrix(rows):
        raise damaged(
            rows.file,
            f"table {name!r} needs a matrix of floats with 1 to 16,384 columns, "
            f"not {rows.dtype} {rows.shape}",
        )
    if layout.ids is not None:
        ids = source.tensors[layout.ids]
        if not is_integer(ids.dtype) or ids.width != 1:
            raise damaged(
                ids.file, f"the ids of {name!r} must be integers, not {ids.dtype} {ids.shape}"
            )
    slots = layout.slots if request.slots else {}
    for key in dataclasses.replace(layout, slots=slots).keys:
        if (tensor := source.tensors[key]).height != rows.height:
            raise damaged(
                tensor.file,
                f"{key!r} has {tensor.height:,} rows, and {layout.rows!r} has {rows.height:,}",
            )
    widths = {slot: source.tensors[key].width for slot, key in slots.items()}
    optimizer = optimizer_with(widths, rows.width)
    if optimizer is None or any(source.tensors[key].dtype not in FLOATS for key in slots.values()):
        request.report.warn(
            f"table {name!r}: no optimizer here has the slots {listed(list(slots))} "
            f"as they are, so it starts without any"
        )
        slots, optimizer = {}, {"kind": "sgd"}
    options = {"optimizer": optimizer, **layout.options}
    if slots != layout.slots:
        options["optimizer"] = optimizer
    options["dtype"] = request.dtype or options.get("dtype") or rows.dtype.replace("64", "32")
    steps = layout.steps if request.steps is None else request.steps
    if "m" in slots and steps == 0 and request.steps is None and not source.has_notes:
        request.report.warn(
            f"table {name!r}: the source has no step count, so Adam's t starts again. "
            f"Give it with --steps"
        )
    return Layout(layout.rows, layout.ids, slots, options, steps)
