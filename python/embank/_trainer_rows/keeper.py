"""Saves the rows that go with each of a trainer's checkpoints, and lets them go with it."""

import json
import os
from collections.abc import Iterable
from typing import Any

from embank._marks import identities_of
from embank._store import Store
from embank._table import Table
from embank._trainer_rows.carrying import check_can_carry, copy_out, portable_spec
from embank._trainer_rows.files import TrainerFile
from embank._trainer_rows.saved import FORMAT, SavedRows, by_store
from embank._trainer_rows.tags import Tags
from embank.errors import InvalidArgumentError


class RowKeeper:
    """A store with a directory keeps the rows in a tagged checkpoint of its own.

    For any other, or with `include_rows`, they are copied for the trainer's checkpoint to carry.
    """

    def __init__(self, include_rows: bool | None = False) -> None:
        if not isinstance(include_rows, bool | None):
            raise InvalidArgumentError(f"include_rows must be True or False, not {include_rows!r}")
        self._include_rows = bool(include_rows)
        self._tags: dict[Store, Tags] = {}
        self._adopted: set[tuple[Store, str]] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy finds the tags again in the store."""
        return RowKeeper, (self._include_rows,)

    def check(self, tables: Iterable[Table]) -> None:
        """Raises before training what `save` would raise after it."""
        for store, own in by_store(tables).items():
            for table in own.values() if self._carries(store) else ():
                check_can_carry(table)

    def watch(self, tables: Iterable[Table], folder: str | os.PathLike[str]) -> None:
        """Takes over from earlier runs the files under `folder`, which the trainer may delete."""
        path = TrainerFile.at(folder).path
        for store, own in by_store(tables).items():
            if (store, path) not in self._adopted and _has_directory(store):
                self._tags_of(store).adopt(path, sorted(own))
            self._adopted.add((store, path))

    def save(
        self,
        tables: Iterable[Table],
        file: str | os.PathLike[str] | None,
        frozen: Iterable[Table] = (),
    ) -> SavedRows:
        """Call it before the trainer writes `file`, so that no file is ever without its rows.

        With no `file`, the rows are kept until `release`. `frozen` are those that the model only
        reads, and that may be another job's to train.
        """
        tables, target = list(tables), None if file is None else TrainerFile.at(file)
        if target is not None:
            self.watch(tables, os.path.dirname(target.path))
        self.prune()
        only_read = {(id(table.store), table.name) for table in frozen}
        notes: dict[str, dict[str, Any]] = {}
        arrays: dict[str, Any] = {}
        for store, own in by_store(tables).items():
            store.flush()
            identities = identities_of(store, (table.name for table in own.values()))
            for key, table in own.items():
                notes[key] = {
                    "spec": portable_spec(table),
                    "steps": table.steps,
                    "mark": identities[table.name].mark.hex(),
                    "provenance": identities[table.name].provenance,
                    "frozen": (id(store), table.name) in only_read,
                }
            if self._carries(store):
                for key, table in own.items():
                    check_can_carry(table)
                    notes[key]["arrays"] = prefix = f"{len(arrays)}/"
                    arrays |= copy_out(table, prefix)
            else:
                info = self._tags_of(store).checkpoint(target, sorted(own))
                for key in own:
                    notes[key]["checkpoint"] = {"id": info.id, "path": info.path, "tags": info.tags}
        return SavedRows(json.dumps({"format": FORMAT, "tables": notes}), arrays)

    def prune(self) -> None:
        """Call it after the trainer has written or deleted a file."""
        for store, tags in self._tags.items():
            if not store._handle.closed:
                tags.prune()

    def release(self, saved: SavedRows) -> None:
        places = (note["checkpoint"] for note in saved.tables.values() if "checkpoint" in note)
        for tag in {tag for place in places for tag in place["tags"]}:
            for tags in self._tags.values():
                tags.untag(tag)

    def _carries(self, store: Store) -> bool:
        return self._include_rows or not _has_directory(store)

    def _tags_of(self, store: Store) -> Tags:
        return self._tags.setdefault(store, Tags(store))


def _has_directory(store: Store) -> bool:
    return store.status()["storage"] is not None
