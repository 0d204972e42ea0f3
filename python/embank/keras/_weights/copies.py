"""Notices when a clone or a copy of a layer is used with rows that another one has changed."""

import uuid
import weakref
from collections.abc import Collection

import embank
from embank._arrays import Owner
from embank._pretrained.objection import Objection


class _Family:
    """An original and all its copies."""

    changes = 0


_by_key: weakref.WeakValueDictionary[str, "Copy"] = weakref.WeakValueDictionary()
# By the id of their store and the key of an original that is not on it, or is gone.
_orphans: weakref.WeakValueDictionary[tuple[int, str], _Family] = weakref.WeakValueDictionary()


class Copy:
    """One layer's claim to a table. Layers that were built apart share rows on purpose.

    A layer that is made from another's config stands for weights of its own, but reads the same
    table. It is right only until one of the two changes the rows.
    """

    def __init__(self, table: embank.Table) -> None:
        self.key = uuid.uuid4().hex
        self.objection: Objection | None = None  # That of `convert`, until it gets weights.
        self._table = table
        self._family = _Family()
        self._is_copy = False
        self._seen = 0
        _by_key[self.key] = self

    def descend_from(self, key: str) -> None:
        """A config that names no original has an empty `key`."""
        self._is_copy = True
        original = _by_key.get(key)
        if original is not None and original._table.store is self._table.store:
            self._family, self._seen = original._family, original._seen
            self.objection = original.objection
        elif key:
            self._family = _orphans.setdefault((id(self._table.store), key), self._family)
            self.catch_up()

    def note_change(self) -> None:
        self._family.changes += 1
        self.catch_up()

    def note_other_rows(self, model: Collection["Copy"]) -> None:
        """A file has replaced the rows, for the layers in `model`.

        A loaded model shares them with no other on purpose, whichever file it came from.
        """
        for other in list(_by_key.values()):
            theirs = other._table
            is_same = theirs.store is self._table.store and theirs.name == self._table.name
            if is_same and other not in model and (self._is_copy or other._is_copy):
                other._seen = -1

    def catch_up(self) -> None:
        self._seen, self.objection = self._family.changes, None

    def check_no_objection(self) -> None:
        if self.objection is not None:
            self.objection.raise_unless_lapsed()
            self.objection = None

    def check(self) -> None:
        if self.objection is not None and not self.objection.allows_reading:
            self.check_no_objection()
        if self._seen != self._family.changes:
            raise Owner(self._table.name).error(
                "this model shares the table with a clone, a copy or a loaded model, which has "
                "changed the rows since. To follow that one, give this one its weights with "
                "set_weights. To keep earlier rows, load the model onto a checkpoint: "
                "embank.keras.load_model(path, store.at(checkpoint))"
            )
