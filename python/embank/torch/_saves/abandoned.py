"""Finds what a `load` still had to put back, if it was killed or overtaken after its restore.

A restore keeps the state before it among the abandoned checkpoints, so all of it can be read there.
"""

import contextlib
import json
from collections.abc import Iterator, Mapping
from typing import Any

import embank
from embank import _native
from embank._marks import marks_of, origins_of
from embank.torch._saves.choice import Save, as_save, newest_of_each_job, saved_tables, saves_among


class Abandoned:
    """The checkpoints that were left behind when a store went back to a save."""

    def __init__(self, store: embank.Store, listed: list[embank.CheckpointInfo]) -> None:
        self._store = store
        self._current = [each for each in listed if not each.abandoned]
        # For each, newest first, the saves at the version that the store went back to.
        self._bases: dict[embank.CheckpointInfo, list[embank.CheckpointInfo]] = {}
        for info in (each for each in reversed(listed) if each.abandoned):
            earlier = [each for each in self._current if each._serial < info._serial]
            last = (each for each in earlier if each.version == earlier[-1].version)
            self._bases[info] = [each for each in last if each._is_save]

    def branch_point(self, stranded: Save) -> embank.CheckpointInfo:
        return self._bases[stranded.info][0]

    def stranded_saves(self, names: Mapping[int, str]) -> list[Save]:
        """Each job's newest save, if another job has gone back past it but undone none of its work.

        `names` is as for `as_save`.
        """
        current, found = saves_among(self._current, names), list[Save]()
        for info, bases in self._bases.items():
            save, targets = as_save(info, names), saves_among(bases, names)
            is_passed = any(each.tables and not each.is_of_same_job(save) for each in targets)
            if not (info._is_save and save.tables and is_passed):
                continue
            later = (each for each in current if each.info._serial > info._serial)
            if any(map(save.is_of_same_job, [*found, *later])):
                continue
            with self._views(info, bases[0]) as (left, kept):
                if all(_is_same(left, kept, name) for name in as_save(info, {}).own):
                    found.append(save)
        return found[::-1]

    def undone_renames(
        self, used: set[str], activity: Mapping[str, _native.TableActivity]
    ) -> dict[int, str]:
        """The new names, by origin, under which a program has since created tables afresh."""
        saves = saves_among(self._current, {})
        fresh = {name for name in used & activity.keys() if not activity[name].pushed_at}
        fresh = fresh.difference(*(save.tables for save in saves))
        newest = {save.info for save in newest_of_each_job(saves)}
        idle, found = activity.keys() - used, dict[int, str]()
        for info, bases in self._bases.items() if fresh else ():
            unused = {
                name: origin
                for base in newest.intersection(bases)
                for origin, name, _ in saved_tables(base)
                if name in idle and activity[name].changed_at <= base.version
            }
            if not unused:
                continue
            with self._views(info, bases[0]) as (left, kept):
                for old, new in _renames(kept, left):
                    if old in unused and new in fresh:
                        found.setdefault(unused[old], new)
        return found

    @contextlib.contextmanager
    def _views(self, *infos: embank.CheckpointInfo) -> Iterator[list[embank.Checkpoint]]:
        with contextlib.ExitStack() as stack:
            yield [stack.enter_context(self._store.at(info)) for info in infos]


def _spec(view: embank.Checkpoint, name: str) -> Any:
    return json.loads(view._reader._handle.client().spec(name))


def _renames(before: embank.Checkpoint, after: embank.Checkpoint) -> Iterator[tuple[str, str]]:
    earlier, later = origins_of(before), origins_of(after)
    came = {origin: name for name, origin in later.items() if name not in earlier}
    for old, origin in earlier.items():
        if old not in later and origin in came:
            yield old, came[origin]


def _is_same(one: embank.Checkpoint, other: embank.Checkpoint, name: str) -> bool:
    if not name:
        try:
            return _bits(one.pull_dense() or {}) == _bits(other.pull_dense() or {})
        except embank.NotFoundError:
            return False
    if name not in other.tables() or _spec(one, name) != _spec(other, name):
        return False
    has_same_rows = marks_of(one, [name]) == marks_of(other, [name])
    return has_same_rows and one.table(name).steps == other.table(name).steps


def _bits(arrays: Mapping[str, Any]) -> dict[str, bytes]:
    return {name: values.tobytes() for name, values in arrays.items()}
