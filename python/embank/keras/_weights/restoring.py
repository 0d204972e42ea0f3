"""Makes tables agree with the weights that their model is given, or refuses those weights."""

import contextlib
import contextvars
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

import embank
from embank._job import describe_tables
from embank._marks import marks_of, outdated
from embank._trainer_rows.saved import SavedRows, by_store
from embank.keras._training.following import note_loaded_state
from embank.keras._weights.rows import Rows


@dataclass
class Restoration:
    """What a load has found for each table. Nothing changes until `apply`."""

    weights: list[tuple[Rows, Any]] = field(default_factory=list)  # A matrix or a mark.
    saved: list[SavedRows] = field(default_factory=list)
    accumulated: dict[Rows, Any] = field(default_factory=dict)  # For `GradientBuffer.resume`.
    is_of_file: bool = False

    def apply(self, force: bool = False, only_warn: bool = False) -> None:
        matrices, marks = [], {}
        for rows, given in self.weights:
            values = np.asarray(given, np.float32)
            if values.ndim == 2:
                rows.check_matrix(values)
                matrices.append((rows, values))
            elif (mark := rows.read_mark(values)) is not None:
                marks[rows] = mark
            elif rows.is_renumbered:
                raise rows.error(
                    "these weights are from a release in which every collection counted its "
                    "unnamed tables from 'table_0'. Give each TableConfig the name that it had"
                )
        before = {rows: _mark_of(rows) for rows, _ in self.weights}
        try:
            self._bring_back(marks, force, only_warn)
            for rows, values in matrices:
                rows.assign_matrix(values)
        finally:
            for rows in before:
                if before[rows] != _mark_of(rows):
                    rows.buffer.copy.note_change()
                    if self.is_of_file:
                        rows.buffer.copy.note_other_rows([each.buffer.copy for each in before])
        self.accept_tables()
        for rows in marks if self.is_of_file else ():
            note_loaded_state(rows.table)

    def accept_tables(self) -> None:
        """The model goes on with its tables as they are now."""
        for rows, _ in self.weights:
            rows.buffer.copy.catch_up()
        for rows, arrays in self.accumulated.items():
            rows.buffer.resume(arrays)

    def clear(self) -> None:
        self.weights, self.saved, self.accumulated = [], [], {}

    def _bring_back(self, marks: dict[Rows, bytes], force: bool, only_warn: bool) -> None:
        tables = [rows.table for rows in marks]
        keys: dict[Any, str] = {
            (store, t.name): key
            for store, own in by_store(tables).items()
            for key, t in own.items()
        }
        kept: dict[Rows, SavedRows] = {}
        for saved in self.saved:
            notes = saved.tables
            for rows, mark in marks.items():
                key = keys.get((rows.source, rows.table.name), "")
                if key in notes and notes[key]["mark"] == mark.hex():
                    kept[rows] = saved
        _check_marks({rows: marks[rows] for rows in marks if rows not in kept}, only_warn)
        force = force or any(rows.callback and rows.callback.force for rows in marks)
        for saved in self.saved:
            if any(each is saved for each in kept.values()):
                others = [rows.table for rows in marks if kept.get(rows) is not saved]
                saved.bring_back(tables, force, others)


_current: contextvars.ContextVar[Restoration | None] = contextvars.ContextVar("load", default=None)


@contextlib.contextmanager
def gathering() -> Iterator[Restoration]:
    """In this block, `restore` only takes note, so that the tables change last and together."""
    token = _current.set(restoration := Restoration(is_of_file=True))
    try:
        yield restoration
    finally:
        _current.reset(token)


def restore(
    weights: list[tuple[Rows, Any]],
    saved: Sequence[SavedRows] = (),
    accumulated: dict[Rows, Any] | None = None,
) -> None:
    if (current := _current.get()) is None:
        Restoration(weights, list(saved), accumulated or {}).apply()
    else:
        current.weights += weights
        current.saved += saved
        current.accumulated |= accumulated or {}


def _mark_of(rows: Rows) -> bytes:
    return marks_of(rows.source, [rows.table.name])[rows.table.name]


def _check_marks(marks: dict[Rows, bytes], only_warn: bool) -> None:
    names = {
        name for rows in marks for name in outdated(rows.source, {rows.table.name: marks[rows]})
    }
    if not names:
        return
    cause = f"these weights go with other rows than {describe_tables(names)} now has"
    if only_warn:
        warnings.warn(cause, stacklevel=1)
        return
    raise embank.ConflictError(
        f"{cause}. To keep rows with the weights that are saved, give fit the callback "
        "embank.keras.Checkpoints(), which brings them back into tables of the same names. Or "
        "restore the store's checkpoint of that moment first. To take the dense weights alone, use "
        "load_weights(path, skip_mismatch=True) or embank.keras.load_model(path, store, "
        "strict=False)"
    )
