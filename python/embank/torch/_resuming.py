"""Chooses the save that a job resumes from, and takes the store back to it."""

import json
import warnings
from typing import Any

import embank
from embank import _native
from embank._job import describe_tables, leftover_error, unattended_tables
from embank.torch._job_tables import JobTables
from embank.torch._save_choice import (
    Save,
    as_save,
    candidates,
    newest_of_each_job,
    saved_tables,
    saves_among,
)

_LIMITS = ("vocabulary_size", "admit_after", "max_pending", "ttl_steps", "max_rows")
_ALTERABLE = ("optimizer", "dtype", "combiner", *_LIMITS)


class Resumption:
    """One job's view of its store, as that stands when this is made."""

    def __init__(self, store: embank.Store, tables: JobTables) -> None:
        self._store, self._tables = store, tables
        self._job = store._handle.job
        self._activity = {each.name: each for each in store._handle.client().activity()}
        used = (each for each in self._activity.values() if each.name in tables.used)
        self._names = {each.origin: each.name for each in used}
        self._saves = saves_among(store.checkpoints(), self._names)

    def candidates(self) -> list[Save]:
        """The newest save of each job that this one may be, the newest first."""
        found = candidates(self._saves, self._tables.used)
        if found:
            # A job whose tables have all been dropped is over.
            return [found[0], *(save for save in found[1:] if save.tables & self._activity.keys())]
        unnamed = (save for save in reversed(self._saves) if not save.tables)
        return next(([save] for save in unnamed if self._may_take_unnamed(save)), [])

    def choose(self, force: bool) -> embank.CheckpointInfo | None:
        """The job's newest save. If it cannot be told, only `force` takes the likeliest."""
        found, used = self.candidates(), self._tables.used
        if not found:
            return None
        newest = found[0]
        is_other_model = newest.trained - used and (used & self._activity.keys()) - newest.tables
        if force or (len(found) == 1 and not is_other_model):
            return newest.info
        listed = "; ".join(
            f"version {save.info.version} ({save.info.id}) with "
            + (describe_tables(save.tables) or "no table")
            for save in found
        )
        raise embank.ConflictError(
            f"it is not clear which save is this job's, since it uses "
            f"{describe_tables(used) or 'no table yet'}. There is {listed}. Build the model before "
            "you call load, or name a save as `which`. A new job can begin with a save of its own. "
            "To take a save's state or tables without going back, use embank.torch.read_state and "
            "store.load. force=True goes back to the first that is listed"
        )

    def leftovers(self) -> set[str]:
        """For a job with no save. Raises if its tables hold the work of a run that has ended.

        Gives the other tables of that kind, since the job may not have built its model yet.
        """
        tables = self._tables
        if tables.has_lost_pushes:
            raise embank.ConflictError(
                "the store went back and has lost some of this job's pushes, and the job has no "
                "save to resume from. To start over, remove its tables with store.drop_table and "
                "build the model anew. To go on with the rows as they are, pass force=True"
            )
        found = unattended_tables(self._activity.values())
        # A job with a table that no save has is a new one. What other jobs have saved since its
        # last push is then a table that they share with it, and no trace of a crash.
        is_new = not tables.used or tables.used.difference(*(save.tables for save in self._saves))
        for save in self._saves if is_new else ():
            for name in save.tables & found.keys():
                if found[name] <= save.info.version:
                    del found[name]
        left = found.keys() - tables.pushed_to
        if left & tables.used:
            raise leftover_error(left & tables.used)
        return left

    def go_back_to(self, info: embank.CheckpointInfo, force: bool) -> embank.CheckpointInfo:
        """Restores the save, and then gives the job's layers the tables that they were made for.

        Gives the save that the store stands at in the end.
        """
        store, client = self._store, self._store._handle.client()
        stated = [name for name in self._tables.stated if name in self._activity]
        specs = {name: json.loads(client.spec(name)) for name in stated}
        scope, empty = self._scope(info, stated)
        carried = [(save.info, self._extra(save.info)) for save in self._others_after(info)]

        client.restore(info.id, None, self._job.restore_options(force, scope))

        for other, extra in carried:
            self._save_again(extra, as_save(other, {}))
        renamed = self._rename_again(info)
        restored = set(store.tables())
        known = {origin for origin, _, _ in saved_tables(info)}
        added = {n for n in stated if n not in restored and self._activity[n].origin not in known}
        for name in stated:
            if name in added:
                self._create_again(name, specs[name], name in empty)
            elif name in restored:
                self._alter_again(name, specs[name])
        if not renamed and not added:
            return info
        # Otherwise a crash before the next save would find tables that no save of the job names.
        save = as_save(info, renamed)
        return self._save_again(self._extra(info), Save(info, save.tables | added, save.trained))

    def _may_take_unnamed(self, save: Save) -> bool:
        """For a save by a client that had used no table, such as one that only gives orders."""
        if save.info.id in self._job.saves:
            return True
        with self._store.at(save.info) as view:
            return not self._tables.used.isdisjoint(view.tables())

    def _scope(
        self, info: embank.CheckpointInfo, stated: list[str]
    ) -> tuple[_native.RestoreScope, list[str]]:
        """The tables that may go back, and those of them that the job has made but not filled."""
        own = {name for _, name, _ in saved_tables(info)} or set(self._tables.used)
        if info.id in self._job.saves:
            own |= self._tables.created
        version = self._store.version
        saved = as_save(info, self._names).tables
        new = (self._store.table(name) for name in stated if name not in saved)
        empty = [table.name for table in new if table.steps == 0 and len(table) == 0]
        return _native.RestoreScope(sorted(own), empty, version), empty

    def _others_after(self, info: embank.CheckpointInfo) -> list[Save]:
        """Other jobs' saves that the restore would abandon, though it leaves their tables alone."""
        own = as_save(info, self._names)

        def is_untouched(name: str) -> bool:
            return name in self._activity and self._activity[name].changed_at <= info.version

        later = [save for save in self._saves if save.info.version > info.version]
        return [
            save
            for save in reversed(newest_of_each_job([] if info.abandoned else later))
            if save.tables and all(map(is_untouched, save.tables)) and not save.is_of_same_job(own)
        ]

    def _extra(self, info: embank.CheckpointInfo) -> dict[str, bytes]:
        with self._store.at(info) as view:
            return view.extra

    def _save_again(self, extra: dict[str, bytes], save: Save) -> embank.CheckpointInfo:
        tables = [(name, name in save.trained) for name in sorted(save.tables)]
        written = self._store._checkpoint(extra, purpose="save", tables=tables)
        written._extra = None
        return written

    def _rename_again(self, info: embank.CheckpointInfo) -> dict[int, str]:
        """For tables that the program knows only by their new names. Gives those, by origin."""
        restored, opened = set(self._store.tables()), self._tables.opened
        renamed = {}
        for origin, old, _ in saved_tables(info):
            new = self._names.get(origin, old)
            if new in opened - restored and old in restored - opened:
                self._store.rename_table(old, new)
                renamed[origin] = new
        return renamed

    def _create_again(self, name: str, spec: dict[str, Any], was_empty: bool) -> None:
        spec = {key: value for key, value in spec.items() if key not in ("shards", "imported")}
        self._store._handle.client().create_table(
            name, json.dumps(spec | self._tables.stated[name])
        )
        if not was_empty:
            _warn(f"the save does not have table {name!r}, which now begins empty again")

    def _alter_again(self, name: str, before: dict[str, Any]) -> None:
        """For options that the program asks for, and that the table was given after the save."""
        client, stated = self._store._handle.client(), self._tables.stated[name]
        now = json.loads(client.spec(name))
        options = {
            key: before[key]
            for key in _ALTERABLE
            if key in stated
            and _agrees(stated[key], before[key])
            and not _agrees(stated[key], now[key])
        }
        if options:
            client.alter(name, json.dumps(options))
            _warn(
                f"table {name!r} was saved with another {', '.join(options)}, and is altered again"
            )


def _agrees(stated: Any, stored: Any) -> bool:
    if not isinstance(stored, dict):
        return bool(stated == stored)
    # An optimizer is stated by its kind or by all of its options. Each client may have its own lr.
    options = {"kind": stated.lower()} if isinstance(stated, str) else stated
    return all(stored.get(key) == value for key, value in options.items() if key != "lr")


def _warn(text: str) -> None:
    warnings.warn(f"embank.torch.load: {text}", stacklevel=1)
