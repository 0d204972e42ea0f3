"""A read-only view that reads rows straight from a checkpoint's files."""

import os
import weakref
from collections.abc import Mapping
from typing import Any

from embank import _native
from embank._arrays import as_path
from embank._batches import DenseParameters, Pulled
from embank._checkpoint_info import CheckpointInfo, Location, Which, id_or_version
from embank._handle import Handle
from embank._lease import Lease
from embank._table import Table
from embank._table_store import TableStore
from embank.errors import InvalidArgumentError


class Checkpoint(CheckpointInfo):
    """A read-only view of the checkpoint at `path`, or of one in a folder of them.

    `which` names that one as for `Store.restore`, and is by default the newest. Without it, a
    folder is refused while its store's log has later changes, since the rows would be old.
    Rows are read, and checked, as they are asked for. `keep` spares a checkpoint while it is open.
    After a fork or pickling, the view and its tables open it again.

    The layers of `embank.torch` and `embank.keras` take it in place of a store, and are frozen.
    """

    _is_for_layers = False
    _for_layers: "weakref.ref[Checkpoint] | None" = None
    _lease: Lease | None = None

    def __init__(self, path: str | os.PathLike[str], which: Which = None) -> None:
        if isinstance(path, CheckpointInfo) and which is None:
            self._adopt(path._open(), None, path._location)
            return
        location = as_path(path, "the checkpoint")
        named = id_or_version(which, lambda tag: _native.open_checkpoint(location, tag, None))
        self._adopt(_native.open_checkpoint(location, *named), None)

    @classmethod
    def _from_store(cls, opened: _native.Checkpoint, store: Handle) -> "Checkpoint":
        view = cls.__new__(cls)
        view._adopt(opened, store)
        return view

    def _adopt(
        self, opened: _native.Checkpoint, store: Handle | None, location: Location | None = None
    ) -> None:
        super().__init__(opened.info(), store)
        self._location = location or self._location
        self._opened_by_process = {os.getpid(): opened}
        self._reader = TableStore(Handle(opened.client(), self._location))

    def tables(self) -> list[str]:
        """The names of the tables, oldest first."""
        return self._reader.tables()

    def table(self, name: str) -> Table:
        """A table that answers every reading call, and refuses changes."""
        return self._reader.table(name)

    def pull(self, tables: Mapping[str, Any]) -> Pulled:
        """Rows of many tables, as from `Store.pull`."""
        return self._reader.pull(tables)

    def pull_dense(self, since: int | None = None) -> DenseParameters | None:
        """The dense parameters, as from `Store.pull_dense`."""
        return self._reader.pull_dense(since)

    def verify(self) -> None:
        """Reads every byte, its parents' too. Damage is a `CorruptCheckpointError`."""
        self._open().verify()

    def close(self) -> None:
        """Ends all calls, its tables' too. `keep` may prune it once no layer reads it either."""
        self._reader.close()
        if self._lease is not None:
            self._lease.close()
        self._opened_by_process.pop(os.getpid(), None)

    def _view_for_layers(self) -> "Checkpoint":
        """A view that the layers on this one share, and that stays open when this one is closed."""
        opened = self._open()
        if self._is_for_layers:
            return self
        view = None if self._for_layers is None else self._for_layers()
        if view is None or view._reader._handle.closed:
            view = Checkpoint.__new__(Checkpoint)
            location = self._location
            if location.node is not None and not os.path.isdir(location.path):
                opened = location.open()  # On a connection of its own, as the store may be closed.
                view._lease = Lease(location)
            view._adopt(opened, None, location)
            view._is_for_layers = True
            self._for_layers = weakref.ref(view)
        return view

    def _open(self) -> _native.Checkpoint:
        if self._reader._handle.closed:
            raise InvalidArgumentError(f"the checkpoint {self.path} is closed")
        if os.getpid() not in self._opened_by_process:
            self._opened_by_process[os.getpid()] = self._location.open()
        return self._opened_by_process[os.getpid()]

    def __enter__(self) -> "Checkpoint":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_opened_by_process": {}, "_for_layers": None}

    def __deepcopy__(self, memo: dict[int, Any]) -> "Checkpoint":
        return self
