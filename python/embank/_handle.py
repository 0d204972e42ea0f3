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
        # A new client is given these rates, each with the table and optimizer that it is for.
        self.learning_rates: dict[str, float | None] = {}
        self.lr_scopes: dict[str, tuple[int, int, str]] = {}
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
        for table, lr in self.learning_rates.items():
            if lr is not None:
                client.adopt_lr(table, lr, self.lr_scopes.get(table, (0, 0, "")))
        return client

    def create_table(self, name: str, spec: str) -> None:
        """`spec` is JSON. Warnings are attributed to the caller of `Store.create_table`."""
        client = self.client()
        self.job.introduce(client)  # The process group may have been made since `connect`.
        own, notes = client.create_table(name, spec)
        self.job.note_options(name, spec)
        if own is None:
            self.forget_lr(name)
        else:
            self.learning_rates[name], self.lr_scopes[name] = own
        for note in notes:
            warnings.warn(note, stacklevel=3)

    def forget_lr(self, name: str) -> None:
        self.learning_rates.pop(name, None)
        self.lr_scopes.pop(name, None)

    def move_lr(self, old: str, new: str) -> None:
        self.learning_rates[new] = self.learning_rates.pop(old, None)
        self.lr_scopes[new] = self.lr_scopes.pop(old, (0, 0, ""))

    def close(self) -> None:
        """If this is interrupted, a second call or the finalizer does the rest."""
        self.closed = True
        if self._owner == os.getpid():
            self.pending.close()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {key: vars(self)[key] for key in ("closed", "job", "learning_rates", "lr_scopes")}
        return Handle, (None, self.source), state
