"""Pulls that run in the background, until a forward pass asks for the same rows.

A step waits for them before it pushes, so what they read never depends on timing.
"""

import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

import embank
from embank._background import BackgroundFuture, BackgroundThread
from embank.torch._reads import Read, as_request

MAX_WAITING = 16  # Unused prefetches of the same tables. Beyond that, the oldest is dropped.
_THREADS = 4


@dataclass(eq=False)
class _Prefetch:
    tables: list[str]
    content: list[Any]
    request: dict[str, Any]
    pulled: Future[embank.Pulled]
    outlived_a_step: bool = False


class _Prefetches:
    """The prefetches of one store in one process that no forward pass has taken, oldest first."""

    def __init__(self, may_be_stale: bool) -> None:
        self.process = os.getpid()
        self._may_be_stale = may_be_stale
        self._threads = itertools.cycle(
            [BackgroundThread("embank-prefetch") for _ in range(_THREADS)]
        )
        self._lock = threading.RLock()
        self._waiting: list[_Prefetch] = []

    def start(self, store: embank.Store, reads: list[Read]) -> None:
        tables, request = [read.table for read in reads], as_request(reads)
        with self._lock:
            alike = self._of(tables)
            if len(alike) >= MAX_WAITING:
                self.settle(alike[:1])
                self._waiting.remove(alike[0])
            pulled = self._pull(store, request)
            self._waiting.append(_Prefetch(tables, _content(reads), request, pulled))

    def take(self, reads: list[Read]) -> embank.Pulled | None:
        with self._lock:
            alike = self._of([read.table for read in reads])
            content = _content(reads) if alike else None
            found = next((each for each in alike if each.content == content), None)
            if found is None:
                return None
            self.settle([found])
            self._waiting.remove(found)
        return found.pulled.result()

    def settle(self, prefetches: list[_Prefetch] | None = None) -> None:
        """Waits for these, or for all. Raises a rollback, of which a client is told only once."""
        with self._lock:
            for prefetch in self._waiting if prefetches is None else prefetches:
                if isinstance(error := prefetch.pulled.exception(), embank.RolledBackError):
                    self.drop()
                    raise error

    def drop(self) -> None:
        with self._lock:
            for prefetch in self._waiting:
                prefetch.pulled.exception()
            self._waiting = []

    def age(self, store: embank.Store, stepped: set[str]) -> None:
        with self._lock:
            for prefetch in [each for each in self._waiting if not stepped.isdisjoint(each.tables)]:
                if prefetch.outlived_a_step:
                    self.settle([prefetch])
                    self._waiting.remove(prefetch)
                elif not self._may_be_stale:
                    self.settle([prefetch])
                    prefetch.pulled = self._pull(store, prefetch.request)
                prefetch.outlived_a_step = True

    def _pull(self, store: embank.Store, request: dict[str, Any]) -> Future[embank.Pulled]:
        future = BackgroundFuture(functools.partial(store.pull, request))
        next(self._threads).submit(future.settle)
        return future

    def _of(self, tables: list[str]) -> list[_Prefetch]:
        return [prefetch for prefetch in self._waiting if prefetch.tables == tables]


_BY_STORE: weakref.WeakKeyDictionary[embank.Store, _Prefetches] = weakref.WeakKeyDictionary()


def start_prefetch(store: embank.Store, reads: list[Read]) -> None:
    """`reads` must be on the host: another thread cannot use the caller's CUDA stream."""
    if (prefetches := _of(store)) is None:
        may_be_stale = store.status()["training"]["max_staleness"] != 0
        prefetches = _BY_STORE[store] = _Prefetches(may_be_stale)
    prefetches.start(store, reads)


def take_prefetched(store: embank.Store, reads: list[Read]) -> embank.Pulled | None:
    prefetches = _of(store)
    return None if prefetches is None else prefetches.take(reads)


def settle_prefetches(store: embank.Store) -> None:
    if prefetches := _of(store):
        prefetches.settle()


def drop_prefetches(store: embank.Store) -> None:
    if prefetches := _of(store):
        prefetches.drop()


@contextlib.contextmanager
def prefetches_across_step(store: embank.Store, tables: Iterable[str]) -> Iterator[None]:
    """Wraps a step's push. A prefetch of `tables` survives one step, unless that step fails.

    If the store would refuse a gradient that is one step old, the rows are read again.
    """
    settle_prefetches(store)
    try:
        yield
    except embank.Error:
        drop_prefetches(store)
        raise
    if prefetches := _of(store):
        prefetches.age(store, set(tables))


def _of(store: embank.Store) -> _Prefetches | None:
    prefetches = _BY_STORE.get(store)
    # A fork copies none of the threads.
    return prefetches if prefetches is not None and prefetches.process == os.getpid() else None


def _content(reads: list[Read]) -> list[Any]:
    return [read.lookup.content() for read in reads]
