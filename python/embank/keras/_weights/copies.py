"""Notices when a clone or a copy of a layer is used with rows that another one has changed."""

import uuid
import weakref

import embank
from embank._arrays import Owner

_by_key: weakref.WeakValueDictionary[str, "Copy"] = weakref.WeakValueDictionary()


class Copy:
    """One layer's claim to a table. Layers that were built apart share rows on purpose.

    A layer that is made from another's config stands for weights of its own, but reads the same
    table. It is right only until one of the two changes the rows.
    """

    def __init__(self, table: embank.Table) -> None:
        self.key = uuid.uuid4().hex
        self._table = table
        self._changes = [0]  # Shared by an original and all its copies.
        self._seen = 0
        _by_key[self.key] = self

    def descend_from(self, key: str) -> None:
        """Does nothing if the original is gone, or in another process or store."""
        original = _by_key.get(key)
        if original is not None and original._table.store is self._table.store:
            self._changes, self._seen = original._changes, original._seen

    def note_change(self) -> None:
        self._changes[0] += 1
        self.catch_up()

    def catch_up(self) -> None:
        self._seen = self._changes[0]

    def check(self) -> None:
        if self._seen != self._changes[0]:
            raise Owner(self._table.name).error(
                "this model shares the table with a clone, a copy or a loaded model, which has "
                "changed the rows since. To follow that one, give this one its weights with "
                "set_weights. To keep earlier rows, load the model onto a checkpoint: "
                "embank.keras.load_model(path, store.at(checkpoint))"
            )
