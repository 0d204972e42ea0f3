"""Keeps a store's native client right across forks and pickling."""

import contextlib
import contextvars
import os
import threading
import warnings
import weakref
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

from embank import _native
from embank._checkpoint_futures import CheckpointWatcher
from embank._futures import PushWatcher
from embank.errors import Error, InvalidArgumentError

_pickles_tokens = contextvars.ContextVar("pickles_tokens", default=True)


@contextlib.contextmanager
def without_tokens() -> Iterator[None]:
    """Stores that are pickled in this block take the token from the environment when they wake."""
    before = _pickles_tokens.set(False)
    try:
        yield
    finally:
        _pickles_tokens.reset(before)


class Source(Protocol):
    """What it takes to make a client again. As a text, it says where the store is."""

    def connect(self) -> _native.Client: ...


@dataclass(frozen=True)
class Remote:
    """The source of a connected store."""

    addresses: tuple[str, ...]
    rank: int | None
    timeout: float
    wire_dtype: str = "float32"
    token: str | None = field(default=None, repr=False)
    ca_file: str | None = None

    def connect(self) -> _native.Client:
        return _native.connect(
            self.addresses, self.rank, self.timeout, self.wire_dtype, self.token, self.ca_file
        )

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) if _pickles_tokens.get() else vars(self) | {"token": None}

    def __str__(self) -> str:
        return "at " + ", ".join(self.addresses)


def _close(client: _native.Client, checkpoints: CheckpointWatcher) -> None:
    try:
        checkpoints.close()
    finally:
        client.close()


def _close_unattended(client: _native.Client, checkpoints: CheckpointWatcher, owner: int) -> None:
    if os.getpid() != owner:
        return
    try:
        _close(client, checkpoints)
    except Error as error:
        warnings.warn(f"a store was dropped with an unread error: {error}", stacklevel=1)


class Handle:
    """A native client in the process that made it. Elsewhere, one with a source is made anew."""

    def __init__(self, client: _native.Client | None, source: Source | None) -> None:
        self.source = source
        self.closed = False
        self.learning_rates: dict[str, float | None] = {}  # From create_table, to carry over.
        self._owner: int | None = None
        self._locks: dict[int, threading.Lock] = {}  # By process: a fork copies a held lock.
        if client is not None:
            self._adopt(client)

    def _adopt(self, client: _native.Client) -> None:
        self._client = client
        self.watcher = PushWatcher()
        self.checkpoints = CheckpointWatcher()
        self._finalizer = weakref.finalize(
            self, _close_unattended, client, self.checkpoints, os.getpid()
        )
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
            client.set_lr(table, lr)
        return client

    def flush(self) -> None:
        client = self.client()
        try:
            client.flush()
        finally:
            self.watcher.settle_finished()
        self.checkpoints.flush()

    def close(self) -> None:
        self.closed = True
        if self._owner == os.getpid() and self._finalizer.detach():
            try:
                _close(self._client, self.checkpoints)
            finally:
                self.watcher.close()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {"closed": self.closed, "learning_rates": self.learning_rates}
        return Handle, (None, self.source), state
