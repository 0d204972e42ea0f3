"""Keeps a deep copy of a model from reading rows that its original has trained on, and the reverse.

The rows are not copied. Whichever side changes them keeps them, and the others become stale.
"""

import copy
import pickle
import weakref
from collections.abc import Iterable
from typing import Any

import torch

import embank
from embank._layer_tables import Source
from embank._marks import marks_of, outdated
from embank._pretrained.objection import Objection
from embank.torch._inputs import table_error
from embank.torch._ranks.group import is_embedded
from embank.torch._state.mark_tensors import NO_MARK, as_mark, as_tensor

# By the id of the source, which a view keeps alive, and then by the table's name.
_VIEWS: dict[int, dict[str, weakref.WeakSet["RowsView"]]] = {}

_MOST_LENT = 4  # Tied modules each have an entry.

_FOR_A_SNAPSHOT = (
    "For a model with rows of its own, use embank.torch.to_torch(model), or build it on a "
    "checkpoint. To go back later, use embank.torch.save with a tag, and embank.torch.load"
)


class EmbeddedModelError(embank.InvalidArgumentError, pickle.PicklingError):
    """Tools that try whether an object can be pickled expect the second base."""


class _Side:
    """What the layers that were built directly have in common, or those of one deep copy."""


_ORIGINALS = _Side()


class RowsView:
    """Whether a handle's table still has the rows that go with the rest of its model."""

    def __init__(self, source: Source, table: str) -> None:
        self.source, self.table = source, table
        self.side = _ORIGINALS
        self.stale_at: bytes | None = None  # The mark of its rows, once another side changes them.
        self.has_rival = False  # Whether `convert` has put two models on its table.
        self.objection: Objection | None = None
        self.lent: list[torch.Tensor] = []  # Its entries in the latest `state_dict`s.
        if id(source) not in _VIEWS:
            weakref.finalize(source, _VIEWS.pop, id(source))
        _VIEWS.setdefault(id(source), {}).setdefault(table, weakref.WeakSet()).add(self)

    def __deepcopy__(self, memo: dict[int, Any]) -> "RowsView":
        view = RowsView(self.source, self.table)
        view.side, view.stale_at = copy.deepcopy(self.side, memo), self.stale_at
        view.objection = self.objection
        return view

    def await_state(self, objection: Objection) -> None:
        """Refuses its use until a state is loaded, or something else replaces the rows."""
        self.objection = objection
        if not objection.allows_reading:
            self.stale_at = NO_MARK

    def accept_rows(self) -> None:
        self.objection = None
        if self.stale_at == NO_MARK:
            self.stale_at = None

    def check_no_objection(self) -> None:
        if self.objection is not None:
            self.objection.raise_unless_lapsed()
            self.accept_rows()

    def check(self) -> None:
        """Before any use of the rows. A restore or a load may have brought them back."""
        if self.lent:
            self._check_lent()
        if self.stale_at == NO_MARK:
            self.check_no_objection()
        if self.stale_at is None:
            return
        if marks_of(self.source, [self.table])[self.table] != self.stale_at:
            if self.has_rival:
                raise _rivalry(self.table)
            other = (
                "a deep copy of it" if self.side is _ORIGINALS else "its original or another copy"
            )
            cause = f"this model shares its rows with {other}, and they have changed since the copy"
            raise table_error(self.table, f"{cause}. {_FOR_A_SNAPSHOT}")
        self.stale_at = None

    def lend(self, mark: bytes) -> torch.Tensor:
        """In torch, an edit of a `state_dict`'s tensor edits the weight, so this one is watched."""
        self._check_lent()
        self.lent = [*self.lent[1 - _MOST_LENT :], as_tensor(mark)]
        return self.lent[-1]

    def _check_lent(self) -> None:
        if edited := [each for each in self.lent if each._version]:
            self.lent = []
            if any(outdated(self.source, {self.table: as_mark(each) or b""}) for each in edited):
                raise table_error(
                    self.table,
                    "its entry in a state_dict was edited in place, but is only a mark, so the "
                    f"rows are unchanged. Use load_state_dict or layer.weight. {_FOR_A_SNAPSHOT}",
                )

    def check_picklable(self) -> None:
        if isinstance(self.source, embank.Store) and is_embedded(self.source):
            raise EmbeddedModelError(
                f"table {self.table!r}: its rows are in this process's embedded store, so a pickle "
                "of its model would not have them. Use embank.torch.save with the model's "
                "state_dict, pickle embank.torch.to_torch(model), or use embank.connect"
            )
        self.check()


def set_apart(earlier: RowsView, later: RowsView) -> None:
    """For two models that `convert` could not tell from one. They share rows until one trains."""
    if earlier.side is _ORIGINALS:
        earlier.side = _Side()
    earlier.has_rival = later.has_rival = True


def before_change(views: Iterable[RowsView]) -> None:
    """The handles with these views, all of one store, are about to change their tables' rows."""
    sides: dict[str, RowsView] = {}
    for view in views:
        view.check()
        view.check_no_objection()
        view.lent.clear()
        if sides.setdefault(view.table, view).side is not view.side:
            if view.has_rival:
                raise _rivalry(view.table)
            raise table_error(
                view.table,
                "a layer and its deep copy share their rows, and so cannot both be trained. Build "
                "each with a table name of its own, or make the copies before convert",
            )
    _leave_to(sides.values())


def before_overwrite(view: RowsView) -> None:
    """Unlike a step, an edit of a copy's weight is meant to leave the original as it is."""
    view.check()
    if view.side is not _ORIGINALS and _others_in_use(view):
        cause = "a deep copy shares its rows with its original, so its weight cannot be edited"
        raise table_error(view.table, f"{cause}. {_FOR_A_SNAPSHOT}")
    _leave_to([view])


def before_load(store: embank.Store) -> None:
    """A load changes the rows for the original, or for the only side that is still in use."""
    keepers = []
    for table, views in _VIEWS.get(id(store), {}).items():
        for view in views:
            view.accept_rows()
        fresh = [view for view in views if view.stale_at is None]
        if len({view.side for view in fresh}) > 1 and table in store.tables():
            keepers.append(next((view for view in fresh if view.side is _ORIGINALS), fresh[0]))
    _leave_to(keepers)


def _rivalry(table: str) -> Exception:
    return embank.ConflictError(
        f"table {table!r}: two models were converted onto it, and the other one trains its rows. "
        "Give each a table of its own with convert's prefix=, or pass reuse=True to share them"
    )


def _others_in_use(view: RowsView) -> list[RowsView]:
    views = _VIEWS[id(view.source)][view.table]
    if len(views) == 1:
        return []
    return [each for each in views if each.side is not view.side and each.stale_at is None]


def _leave_to(keepers: Iterable[RowsView]) -> None:
    others = [each for keeper in keepers for each in _others_in_use(keeper)]
    if others:
        marks = marks_of(others[0].source, (view.table for view in others))
        for view in others:
            view.stale_at = marks[view.table]
