"""A layer's entries in a file of weights.

Entry "0" and those after it are the tables' marks. One of a model's layers also has "rows", if a
`Checkpoints` callback has kept them. "accumulated_0" and so on hold the row gradients that an
optimizer has accumulated for its next step.
"""

import contextlib
import contextvars
import io
import json
from collections.abc import Iterator, Sequence
from typing import IO, Any

import h5py
import numpy as np

import embank
from embank._trainer_rows.saved import SavedRows
from embank.keras._weights.restoring import restore
from embank.keras._weights.rows import Rows

_ROWS, _CONFIG, _ACCUMULATED = "rows", "embank_config", "accumulated_{}"

_unwritten: contextvars.ContextVar[list[SavedRows]] = contextvars.ContextVar("unwritten")
_errors: contextvars.ContextVar[list[embank.Error]] = contextvars.ContextVar("errors")


@contextlib.contextmanager
def writing(saved: SavedRows) -> Iterator[None]:
    """The first layer that is saved in this block takes `saved` into the file."""
    token = _unwritten.set([saved])
    try:
        yield
    finally:
        _unwritten.reset(token)


@contextlib.contextmanager
def unburying() -> Iterator[None]:
    """Raises the first error that `reading` met, and not Keras's summary of what did not load."""
    token = _errors.set(errors := list[embank.Error]())
    try:
        yield
    except ValueError:
        if errors:
            raise errors[0] from None
        raise
    finally:
        _errors.reset(token)


@contextlib.contextmanager
def reading() -> Iterator[None]:
    try:
        yield
    except embank.Error as error:
        _errors.get([]).append(error)
        raise


def write_entries(entries: Any, tables: Sequence[Rows]) -> None:
    for number, rows in enumerate(tables):
        entries[str(number)] = rows.mark()
        if arrays := rows.buffer.accumulated():
            np.savez(file := io.BytesIO(), **arrays)
            entries[_ACCUMULATED.format(number)] = np.frombuffer(file.getbuffer(), np.uint8)
    if unwritten := _unwritten.get(None):
        unwritten.pop().write(file := io.BytesIO())
        entries[_ROWS] = np.frombuffer(file.getbuffer(), np.uint8)


@reading()
def read_entries(entries: Any, tables: Sequence[Rows]) -> None:
    """A file that `keras.layers.Embedding` wrote has its matrix in place of a mark."""
    found = sorted((key for key in entries.keys() if key.isdecimal()), key=int)  # noqa: SIM118
    if len(found) != len(tables):
        raise embank.InvalidArgumentError(
            f"the layer has {len(tables)} tables, but the file has {len(found)} weights for it"
        )
    saved = [SavedRows.read(io.BytesIO(entries[_ROWS].tobytes()))] if _ROWS in entries else []
    accumulated = {
        rows: dict(np.load(io.BytesIO(entries[key].tobytes())))
        for number, rows in enumerate(tables)
        if (key := _ACCUMULATED.format(number)) in entries
    }
    weights = [(rows, entries[key]) for rows, key in zip(tables, found, strict=True)]
    restore(weights, saved, accumulated)


def rows_in(weights: IO[bytes]) -> SavedRows | None:
    """What a file of weights has kept, for whoever has no model yet to load it into."""
    with h5py.File(weights) as file:
        path = file.visit(lambda path: path if path.endswith(f"vars/{_ROWS}") else None)
        return None if path is None else SavedRows.read(io.BytesIO(file[path][()].tobytes()))


def write_config(entries: Any, config: dict[str, Any]) -> None:
    """For a converted layer, whose owner may make a `keras.layers.Embedding` when it is loaded."""
    entries[_CONFIG] = np.frombuffer(json.dumps(config).encode(), np.uint8)


def read_config(entries: Any) -> dict[str, Any] | None:
    return json.loads(entries[_CONFIG].tobytes()) if _CONFIG in entries else None
