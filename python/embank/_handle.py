"""Keeps a store's native client right across forks and pickling."""

import os
import threading
import warnings
import weakref
from typing import Any, Protocol

from embank import _native
from embank._futures import PendingCalls
from embank._job import Job
from embank._remote import Remote as Remote  # Models that were saved earlier name it here.
from embank.errors import Error, InvalidArgumentError


class Source(Protocol):
    """Makes a client again after a fork or pickling. Its `str` says where the store is."""

    def connect(self) -> _native.Client: ...


def _close_dropped(pending: PendingCalls, owner: int) -> None:
    if os.getpid() != owner:
        return
    try:
        pending.close()
    except Error as error:
        warnings.warn(f"a store was dropped with an unread error: {error}", stacklevel=1)


class Handle:
    """Owns a native client, which works only in the process that made it.

    Another process gets a new client from `source`. An embedded store has none, and raises there.
    """

    def __init__(self, client: _native.Client | None, source: Source | None) -> None:
        self.source = source
        self.closed = False
        self.job = Job()
        self.own_lrs: list[_native._OwnLr] = []  # For a new client: see `copy_own_lrs`.
        # For `_marks`: by table, how it stood at a load, and the loaded mark.
        self.just_loaded: dict[str, tuple[tuple[int, ...], bytes | None]] = {}
        # For `_provenance`: the ids that each live layer reads as zeros, by table.
        self.paddings: weakref.WeakKeyDictionary[object, dict[str, set[int | None]]]
        self.paddings = weakref.WeakKeyDictionary()
        self._owner: int | None = None
        self._locks: dict[int, threading.Lock] = {}  # By pid, as a fork may copy a held lock.
        if client is not None:
            self._adopt(client)

    def _adopt(self, client: _native.Client) -> None:
        self.job.introduce(client)
        self._client = client
        self.pending = PendingCalls(client)
        weakref.finalize(self, _close_dropped, self.pending, os.getpid())
        self._owner = os.getpid()

    def client(self) -> _native.Client:
        if self._owner != os.getpid():
            with self._locks.setdefault(os.getpid(), threading.Lock()):
                if self._owner != os.getpid():
                    self._adopt(self._reconnect())
        return self._client

    def is_open_here(self) -> bool:
        return self._owner == os.getpid() and not self.closed

    def _reconnect(self) -> _native.Client:
        if self.closed:
            raise InvalidArgumentError("the store is closed")
        if self.source is None:
            raise InvalidArgumentError(
                "a store from embank.open() lives in the process that opened it, and cannot be "
                "used after a fork or pickling: run `embank serve` and use embank.connect()"
            )
        client = self.source.connect()
        self.just_loaded = {}  # The new client does not know what the old one has changed since.
        client.adopt_lrs(self.own_lrs)
        return client

    def create_table(self, name: str, spec: str) -> None:
        """`spec` is JSON. Warnings are attributed to the caller of `Store.create_table`."""
        client = self.client()
        self.job.introduce(client)  # The process group may have been made since `connect`.
        notes = client.create_table(name, spec)
        self.job.note_options(name, spec)
        self.copy_own_lrs()
        for note in notes:
            warnings.warn(note, stacklevel=3)

    def copy_own_lrs(self) -> None:
        """Call it when they may have changed, since a forked child cannot ask this client."""
        self.own_lrs = self.client().own_lrs()

    def close(self) -> None:
        """If this is interrupted, a second call or the finalizer does the rest."""
        self.closed = True
        if self._owner == os.getpid():
            self.pending.close()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {key: vars(self)[key] for key in ("closed", "job", "own_lrs")}
        return Handle, (None, self.source), state

    def __setstate__(self, state: dict[str, Any]) -> None:
        by_name = state.pop("learning_rates", {})  # In models that were saved earlier.
        self.own_lrs = [(name, lr, 0, 0, "", 0) for name, lr in by_name.items() if lr is not None]
        vars(self).update(state)
