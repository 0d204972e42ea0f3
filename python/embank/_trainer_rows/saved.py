"""What a trainer's checkpoint holds about the tables, and the way back to those rows."""

import contextlib
import json
import os
import warnings
import zipfile
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

import numpy as np

from embank._checkpoint import Checkpoint
from embank._checkpoint_info import CheckpointInfo, checkpoints_in
from embank._drafts import create_draft, publish
from embank._job import describe_tables, pushed_tables, settled_activity
from embank._marks import marks_of, note_loaded
from embank._stated_options import alter_again
from embank._store import Store
from embank._table import Table
from embank._trainer_rows.carrying import Arrays, copy_in, portable_spec
from embank.errors import ConflictError, CorruptCheckpointError, InvalidArgumentError, NotFoundError

FORMAT = 1

_Notes: TypeAlias = dict[str, dict[str, Any]]  # By the table's name.


def by_store(tables: Iterable[Table]) -> dict[Store, dict[str, Table]]:
    """The tables that can change, each under a key: its name, and which one of that name it is."""
    found: dict[Store, dict[str, Table]] = {}
    seen = Counter[str]()
    for table in {(id(each.store), each.name): each for each in tables}.values():
        if isinstance(table.store, Store):
            found.setdefault(table.store, {})[f"{seen[table.name]}:{table.name}"] = table
            seen[table.name] += 1
    return {
        store: own
        for store, own in found.items()
        if not store._handle.client().identities([]).is_read_only
    }


@dataclass(frozen=True)
class SavedRows:
    """`notes` is JSON. It says of each table which checkpoint has it, or which of `arrays`."""

    notes: str
    arrays: Arrays

    @classmethod
    def read(cls, file: str | os.PathLike[str] | IO[bytes]) -> "SavedRows":
        try:
            with np.load(file) as archive:
                arrays = dict(archive)
            return cls(arrays.pop("notes").tobytes().decode(), arrays)
        except (zipfile.BadZipFile, EOFError, KeyError, ValueError) as error:
            raise CorruptCheckpointError(f"{file} is damaged: {error}") from None

    def write(self, file: str | os.PathLike[str] | IO[bytes]) -> None:
        """After a kill, a path has the old file or the new one."""
        if not isinstance(file, str | os.PathLike):
            arrays: dict[str, Any] = {"notes": np.frombuffer(self.notes.encode(), np.uint8)}
            arrays.update(self.arrays)
            np.savez(file, **arrays)
            return
        partial = f"{os.fspath(file)}.partial"
        with open(partial, "wb") as opened:
            self.write(opened)
        os.replace(partial, file)

    @property
    def tables(self) -> dict[str, dict[str, Any]]:
        """The notes on each table, by its key."""
        notes = json.loads(self.notes)
        if notes["format"] != FORMAT:
            raise CorruptCheckpointError("a newer release of embank has written this checkpoint")
        tables: dict[str, dict[str, Any]] = notes["tables"]
        return tables

    def _among(self, tables: Iterable[Table]) -> Iterator[tuple[Store, dict[str, Table], _Notes]]:
        """For each store, those of `tables` that were saved and their notes, by name."""
        saved = self.tables
        for store, own in by_store(tables).items():
            if found := {table.name: table for key, table in own.items() if key in saved}:
                yield store, found, {own[key].name: saved[key] for key in own if key in saved}

    def bring_back(
        self, tables: Iterable[Table], force: bool = False, skip: Iterable[Table] = ()
    ) -> None:
        """Makes these tables what they were, in one change for each store, and touches no other.

        Unless `force`, it raises `ConflictError` if that would undo another job's training.
        """
        skipped = {(id(table.store), table.name) for table in skip}
        with contextlib.ExitStack() as stack:
            plans: list[tuple[Store, _Notes, Checkpoint | None]] = []
            for store, own, notes in self._among(tables):
                marks = marks_of(store, own)
                notes = {
                    name: note
                    for name, note in notes.items()
                    if (id(store), name) not in skipped and _differs(own[name], marks[name], note)
                }
                if notes and not force:
                    _check_no_other_job(store, notes)
                for part in _by_place(notes):
                    place = next(iter(part.values())).get("checkpoint")
                    view = place and stack.enter_context(_open(store, place, part))
                    plans.append((store, part, view))
            # Only now, so that a refusal for one store leaves the others as they are.
            for store, notes, view in plans:
                self._replace(store, notes, view)

    def _replace(self, store: Store, notes: _Notes, view: Checkpoint | None) -> None:
        before = {name: portable_spec(Table(store, name)) for name in notes}
        if view is None:
            self._copy_in(store, notes)
        else:
            store.load(view, list(notes), replace=True)
        client, stated = store._handle.client(), store._handle.job.stated
        for name in notes:
            if warning := alter_again(client, name, stated.get(name, {}), before[name]):
                warnings.warn(warning, stacklevel=1)
                note_loaded(store, {name: None})  # Another dtype has given it another mark.

    def _copy_in(self, store: Store, notes: _Notes) -> None:
        with contextlib.ExitStack() as stack:
            drafts = []
            for name, note in notes.items():
                now = store.table(name).spec
                spec = json.dumps(note["spec"] | {"shards": now.shards, "device": now.device})
                draft = create_draft(store, name, spec, note["provenance"])
                draft.mark = bytes.fromhex(note["mark"])
                drafts.append(stack.enter_context(draft))
                copy_in(draft, self.arrays, note["arrays"], note["steps"])
            publish(store, [(draft, "replace") for draft in drafts])


def _by_place(notes: _Notes) -> Iterable[_Notes]:
    """There are several if the tables were spread over several stores when they were saved."""
    parts: dict[str | None, _Notes] = {}
    for name, note in notes.items():
        parts.setdefault(note.get("checkpoint", {}).get("id"), {})[name] = note
    return parts.values()


def _differs(table: Table, mark: bytes, note: dict[str, Any]) -> bool:
    """It refuses a table of another shape, as loading a plain weight would."""
    spec = portable_spec(table)
    for option in ("dim", "vocabulary_size"):
        if spec[option] != note["spec"][option]:
            raise InvalidArgumentError(
                f"table {table.name!r}: its {option} is {spec[option]}, but was "
                f"{note['spec'][option]} when the checkpoint was written. Build the model as it was"
            )
    return (mark.hex(), table.steps, spec) != (note["mark"], note["steps"], note["spec"])


def _check_no_other_job(store: Store, notes: _Notes) -> None:
    client = store._handle.client()
    others = notes.keys() - pushed_tables(client)
    pushed_to = [each for each in settled_activity(client, others) if each.pushed_at]
    if live := [each.name for each in pushed_to if each.is_in_training]:
        raise ConflictError(
            f"another client is training {describe_tables(live)}, and loading this checkpoint "
            "would undo its work. Stop that client, or load into a store of your own, such as "
            "embank.open(). To go back all the same, give the callback force=True"
        )
    if read := [each.name for each in pushed_to if notes[each.name]["frozen"]]:
        raise ConflictError(
            f"this checkpoint's model had frozen {describe_tables(read)}, which another run has "
            "trained since. To undo that training, give the callback force=True"
        )


def _open(store: Store, place: dict[str, str], notes: _Notes) -> Checkpoint:
    """The checkpoint may also be another store's, whose files this process can read."""
    with contextlib.suppress(NotFoundError, InvalidArgumentError):
        return store.at(place["id"])
    elsewhere: list[CheckpointInfo] = []
    if os.path.isdir(place["path"]):
        elsewhere = [each for each in checkpoints_in(place["path"]) if each.id == place["id"]]
    if not elsewhere:
        raise NotFoundError(
            f"the trainer's checkpoint needs {describe_tables(notes)} from the store's checkpoint "
            f"{place['id']}, which was at {place['path']}, but this store does not have it. Use "
            "the store that it was saved with. That store lets a checkpoint go once the trainer "
            "has deleted or overwritten the original file: for files that can be copied anywhere, "
            "give the callback include_rows=True"
        )
    return Checkpoint(elsewhere[0])
