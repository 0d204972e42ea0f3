"""Chooses the save that a job resumes from, and takes the store back to it."""

import json
import warnings
from typing import Any

import embank
from embank import _native
from embank._job import leftover_error, settled_activity, unattended_tables
from embank._stated_options import alter_again
from embank.torch._saves.abandoned import Abandoned
from embank.torch._saves.choice import (
    Save,
    as_save,
    candidates,
    newest_of_each_job,
    saved_tables,
    saves_among,
    unclear_error,
    without_ended_jobs,
)
from embank.torch._saves.job_tables import JobTables


class Resumption:
    """One job's view of its store, as that stands when this is made."""

    def __init__(self, store: embank.Store, tables: JobTables) -> None:
        self._store, self._tables = store, tables
        self._job = store._handle.job
        self._activity = self._read_activity()
        used = (each for each in self._activity.values() if each.name in tables.used)
        listed = store.checkpoints(abandoned=True)
        self._abandoned = Abandoned(store, listed)
        self._names = {each.origin: each.name for each in used}
        self._names |= self._abandoned.undone_renames(tables.used, self._activity)
        self._stranded = self._abandoned.stranded_saves(self._names)
        self._saves = saves_among(listed, self._names) + self._stranded

    def choose(self, force: bool = False, advice: str = "") -> embank.CheckpointInfo | None:
        """The job's newest save. If it cannot be told, only `force` takes the likeliest."""
        found = self._candidates()
        if not found:
            return None
        if force or (len(found) == 1 and not self._may_be_of_other_model(found[0])):
            return found[0].info
        raise unclear_error(found, self._tables.used, advice)

    def leftovers(self) -> set[str]:
        """For a job with no save. Raises if its tables hold the work of a run that has ended.

        Gives the other tables of that kind, since the job may yet build or thaw a layer on one.
        """
        tables = self._tables
        if tables.has_lost_pushes:
            raise embank.ConflictError(
                "the store went back and has lost some of this job's pushes, and the job has no "
                "save to resume from. To start over, remove its tables with store.drop_table and "
                "build the model anew. To go on with the rows as they are, pass force=True"
            )
        settled = settled_activity(self._store._handle.client())
        self._activity = {each.name: each for each in settled}
        found = unattended_tables(self._activity.values())
        # A job with a table that no save has is a new one. What other jobs have saved since its
        # last push is then a table that they share with it, and no trace of a crash.
        is_new = not tables.used or tables.used.difference(*(save.tables for save in self._saves))
        for save in self._saves if is_new else ():
            for name in (save.tables & found.keys()) - tables.frozen:
                if found[name] <= save.info.version:
                    del found[name]
        left = found.keys() - tables.pushed_to
        if own := (left & tables.used) - tables.frozen:
            raise leftover_error(own)
        return left

    def go_back_to(self, info: embank.CheckpointInfo, force: bool) -> embank.CheckpointInfo:
        """Restores the save, and then gives the job's layers the tables that they were made for.

        Gives the save that the store stands at in the end.
        """
        store, client = self._store, self._store._handle.client()
        save = as_save(info, self._names)
        if self._stands_stranded(save):
            # Its tables stand there already, and a restore would undo the other job's load.
            return self._save_again(self._extra(info), save)
        asked_for = self._tables.stated.keys() | self._tables.in_layers
        stated = [name for name in self._activity if name in asked_for]
        spare = [] if force else self._spare_tables(info, stated)
        scope, empty = self._scope(save, stated, spare)
        specs = {name: json.loads(client.spec(name)) for name in stated + spare}
        carried = [(other, self._extra(other.info)) for other in self._others_after(save)]

        client.restore(info.id, None, self._job.restore_options(force, scope))

        for other, extra in carried:
            # Its job may have resumed meanwhile, and the state would then not fit the tables.
            if _is_untouched(other, info, self._read_activity()):
                self._save_again(extra, as_save(other.info, {}))
        renamed = self._rename_again(info)
        restored = set(store.tables())
        known = {origin for origin, _, _ in saved_tables(info)}
        added = {n for n in stated if n not in restored and self._activity[n].origin not in known}
        for name in stated:
            if name in added:
                self._create_again(name, specs[name], name in empty)
            elif name in restored:
                stated_options = self._tables.stated.get(name, {})
                if note := alter_again(client, name, stated_options, specs[name]):
                    _warn(note)
        for name in spare:
            if name not in restored:
                client.create_table(name, json.dumps(_without(specs[name], "imported")))
        if not renamed and not added and not self._must_supersede(save):
            return info
        # After a crash, the newest save must be this one, and must name all of the tables.
        save = as_save(info, renamed)
        return self._save_again(self._extra(info), Save(info, save.tables | added, save.trained))

    def _candidates(self) -> list[Save]:
        """The newest save of each job that this one may be, the newest first."""
        saves = [save for save in self._saves if not self._only_reads_from(save)]
        found = candidates(saves, self._tables.used)
        if len(found) > 1:
            # A follower reports no activity.
            return without_ended_jobs(found, self._activity or self._store.tables())
        unnamed = (save for save in reversed(saves) if not save.tables)
        return found or next(([save] for save in unnamed if self._may_take_unnamed(save)), [])

    def _read_activity(self) -> dict[str, _native.TableActivity]:
        return {each.name: each for each in self._store._handle.client().activity()}

    def _only_reads_from(self, save: Save) -> bool:
        """Whether this job has frozen what that save's job trained, and has a table of its own."""
        tables = self._tables
        shared = save.own & tables.used
        is_apart = shared and shared <= tables.frozen and tables.declared - save.tables
        return bool(is_apart) and save.info.id not in self._job.saves

    def _may_be_of_other_model(self, save: Save) -> bool:
        tables = self._tables
        if not save.tables or save.info.id in self._job.saves:
            return False
        further = (tables.used & self._activity.keys()) - save.tables
        if further and save.trained - tables.used:
            return True
        # The saving job may have added a table, or else a new job reads that job's tables.
        return bool(further & tables.declared) and save.own.isdisjoint(tables.trained)

    def _may_take_unnamed(self, save: Save) -> bool:
        """For a save by a client that had used no table, such as one that only gives orders."""
        if save.info.id in self._job.saves:
            return True
        with self._store.at(save.info) as view:
            return not self._tables.used.isdisjoint(view.tables())

    def _scope(
        self, save: Save, stated: list[str], spare: list[str]
    ) -> tuple[_native.RestoreScope, list[str]]:
        """The tables that may go back, and those of them that were made but not filled."""
        info = save.info
        own = {name for _, name, _ in saved_tables(info)} or set(self._tables.used)
        if info.id in self._job.saves:
            own |= self._tables.created
        # To read a table that another job trains gives no right to take that job's steps back.
        for other in self._saves:
            if not other.is_of_same_job(save):
                own -= other.trained - save.own - self._tables.pushed_to
        version = self._store.version
        saved = {name for _, name, _ in saved_tables(info)}
        empty = [name for name in stated + spare if name not in saved and self._is_empty(name)]
        return _native.RestoreScope(sorted(own), empty, version), empty

    def _spare_tables(self, info: embank.CheckpointInfo, stated: list[str]) -> list[str]:
        """Later tables that hold nobody's work, such as one from the node's configuration."""
        known = {origin for origin, _, _ in saved_tables(info)}
        taken = self._tables.created.union(stated, [""], *(save.tables for save in self._saves))
        later = (t for t in self._activity.values() if t.changed_at > info.version)
        names = [t.name for t in later if not (t.pushed_at or t.name in taken or t.origin in known)]
        self._job.inspected |= set(names) - self._tables.used
        return list(filter(self._is_empty, names))

    def _is_empty(self, name: str) -> bool:
        client = self._store._handle.client()
        return client.steps(name) == 0 and client.size(name) == 0

    def _others_after(self, own: Save) -> list[Save]:
        """Other jobs' saves that the restore leaves abandoned, but whose tables it leaves alone."""
        info = own.info
        later = [
            save
            for save in self._saves
            if self._stands_stranded(save)
            or (not save.info.abandoned and save.info.version > info.version)
        ]
        return [
            save
            for save in reversed(newest_of_each_job([] if info.abandoned else later))
            if _is_untouched(save, info, self._activity) and not save.is_of_same_job(own)
        ]

    def _stands_stranded(self, save: Save) -> bool:
        """Whether the save is stranded, and its tables are still as it has them."""
        return save in self._stranded and _is_untouched(
            save, self._abandoned.branch_point(save), self._activity
        )

    def _must_supersede(self, save: Save) -> bool:
        """Whether the job leaves saves of its own behind, which could pass for stranded ones."""
        own = [each.info for each in self._saves if each.is_of_same_job(save)]
        is_shared = any(each.tables and each.info not in own for each in self._saves)
        later = (each.abandoned or each.version > save.info.version for each in own)
        return is_shared and (save.info.abandoned or any(later))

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
        spec = _without(spec, "shards", "imported")
        self._store._handle.client().create_table(
            name, json.dumps(spec | self._tables.stated.get(name, {}))
        )
        if not was_empty:
            _warn(f"the save does not have table {name!r}, which now begins empty again")


def _is_untouched(
    save: Save, since: embank.CheckpointInfo, activity: dict[str, _native.TableActivity]
) -> bool:
    """For the save's own tables. One that its job only reads is another job's to take back."""
    return bool(save.own) and all(
        name in activity and activity[name].changed_at <= since.version for name in save.own
    )


def _without(spec: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in spec.items() if key not in keys}


def _warn(text: str) -> None:
    warnings.warn(f"embank.torch.load: {text}", stacklevel=1)
