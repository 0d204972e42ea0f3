"""Tells whether tables still hold the rows that they held earlier, by their marks.

Two tables with one mark give the same row for every id, in whichever store they are. A push, an
assign, a remove or another dtype gives a table a new mark. It goes with the rows into checkpoints.
"""

import json
from collections.abc import Iterable, Mapping
from typing import NamedTuple, TypeAlias

from embank import _native
from embank._base_store import BaseStore
from embank._checkpoint import Checkpoint

MARK_BYTES = 8

_Source: TypeAlias = BaseStore | Checkpoint


class Identity(NamedTuple):
    mark: bytes
    provenance: str  # From `create_draft` or `set_provenance`, or empty.
    is_untouched: bool  # Whether it has held nothing but initial rows.


def marks_of(source: _Source, names: Iterable[str]) -> dict[str, bytes]:
    """It first waits for this client's pushes. A name that no table has is a `NotFoundError`."""
    wanted = list(dict.fromkeys(names))
    found = _client(source).identities(wanted).tables if wanted else []
    return {table.name: _as_bytes(table.mark) for table in found}


def identities_of(source: _Source, names: Iterable[str]) -> dict[str, Identity]:
    """A name that no table has is left out."""
    wanted = set(names)
    return {
        table.name: Identity(_as_bytes(table.mark), table.provenance, table.is_untouched)
        for table in _client(source).identities(None).tables
        if table.name in wanted
    }


def origins_of(source: _Source) -> dict[str, int]:
    """For each table, a number that is its own within the store, and stays when it is renamed."""
    return {table.name: table.origin for table in _client(source).identities(None).tables}


def set_provenance(store: BaseStore, name: str, text: str) -> None:
    """It takes a version, and changes nothing else of the table."""
    _client(store).alter(name, json.dumps({"provenance": text}))


def outdated(source: _Source, marks: Mapping[str, bytes]) -> list[str]:
    """The tables onto which a model's state with these marks must not be loaded.

    A read-only store is exempt, since its rows are what its user chose to serve. So is a table that
    a load has brought back, since other workers may have trained on. That ends when this client
    changes the table, another takes its name, or the store is restored or started again.
    """
    if isinstance(source, Checkpoint) or not marks:
        return []
    found = _client(source).identities(list(marks))
    differing = [table.name for table in found.tables if _as_bytes(table.mark) != marks[table.name]]
    if found.is_read_only or not differing:
        return []
    now, loaded = _standings(source, found), source._handle.just_loaded

    def was_just_loaded(name: str) -> bool:
        return loaded.get(name) in [(now[name], mark) for mark in (None, marks[name])]

    return [name for name in differing if not was_just_loaded(name)]


def note_loaded(store: BaseStore, marks: Mapping[str, bytes | None]) -> None:
    """Exempts these tables from `outdated`: for the mark that is given, or with None for any."""
    now = _standings(store, _client(store).identities(None))
    store._handle.just_loaded |= {name: (now[name], marks[name]) for name in now.keys() & marks}


def _standings(store: BaseStore, found: _native.Identities) -> dict[str, tuple[int, int, int]]:
    """For each table, what stays the same while only other clients train it."""
    changes = {table.name: table.changes for table in _client(store).usage().tables}
    return {t.name: (found.epoch, t.origin, changes.get(t.name, 0)) for t in found.tables}


def _client(source: _Source) -> _native.Client:
    return (source._reader if isinstance(source, Checkpoint) else source)._handle.client()


def _as_bytes(mark: int) -> bytes:
    return mark.to_bytes(MARK_BYTES, "big")
