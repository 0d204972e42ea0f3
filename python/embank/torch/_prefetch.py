"""Pulls that run in the background, until a forward pass asks for the same rows.

A step waits for them before it pushes, so what they read never depends on timing.
"""

import contextlib
import functools
import itertools
import os
import threading
import weakref
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

import embank
from embank._background import BackgroundFuture, BackgroundThread
from embank._base_store import BaseStore
from embank.torch._reads import Answers, Read, pull_reads

MAX_WAITING = 16  # Unused prefetches of the same tables. Beyond that, the oldest is dropped.
_THREADS = 4


@dataclass(eq=False)
class _Prefetch:
    tables: list[str]
    reads: list[Read]
    pulled: Future[Answers]
    outlived_a_step: bool = False


class Prefetches:
    """The prefetches of one store in one process that no forward pass has taken, oldest first."""

    def __init__(self) -> None:
        self._may_be_stale: bool | None = None  # The store is asked at the first prefetch.
        self._threads = itertools.cycle(
            [BackgroundThread("embank-prefetch") for _ in range(_THREADS)]
        )
        self._lock = threading.RLock()
        self._waiting: list[_Prefetch] = []

    def start(self, store: BaseStore, reads: list[Read]) -> None:
        """`reads` must be on the host: another thread cannot use the caller's CUDA stream."""
        if self._may_be_stale is None:
            self._may_be_stale = store.status()["training"]["max_staleness"] != 0
        tables = [read.table for read in reads]
        with self._lock:
            alike = self._of(tables)
            if len(alike) >= MAX_WAITING:
                self.settle(alike[:1])
                self._waiting.remove(alike[0])
            pulled = self._pull(store, reads)
            self._waiting.append(_Prefetch(tables, reads, pulled))

    def has(self, table: str) -> bool:
        """Whether one waits for a layer on just this table."""
        return bool(self._waiting and self._of([table]))

    def take(self, reads: list[Read]) -> Answers | None:
        if not self._waiting:
            return None
        with self._lock:
            alike = self._of([read.table for read in reads])
            found = next((each for each in alike if _are_the_same(reads, each.reads)), None)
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

    @contextlib.contextmanager
    def across_step(self, store: BaseStore, stepped: set[str]) -> Iterator[None]:
        """Wraps a step's push. A prefetch of the `stepped` tables survives one step that succeeds.

        If the store would refuse a gradient that is one step old, the rows are read again.
        """
        self.settle()
        try:
            yield
        except embank.Error:
            self.drop()
            raise
        with self._lock:
            for prefetch in [each for each in self._waiting if not stepped.isdisjoint(each.tables)]:
                if prefetch.outlived_a_step:
                    self.settle([prefetch])
                    self._waiting.remove(prefetch)
                elif not self._may_be_stale:
                    self.settle([prefetch])
                    prefetch.pulled = self._pull(store, prefetch.reads)
                prefetch.outlived_a_step = True

    def _pull(self, store: BaseStore, reads: list[Read]) -> Future[Answers]:
        future = BackgroundFuture(functools.partial(pull_reads, store, reads, trains=True))
        next(self._threads).submit(future.settle)
        return future

    def _of(self, tables: list[str]) -> list[_Prefetch]:
        return [prefetch for prefetch in self._waiting if prefetch.tables == tables]


_BY_STORE: weakref.WeakKeyDictionary[BaseStore, Prefetches] = weakref.WeakKeyDictionary()
os.register_at_fork(after_in_child=_BY_STORE.clear)  # A fork copies none of the threads.


def prefetches_of(store: BaseStore) -> Prefetches:
    return _BY_STORE.get(store) or _BY_STORE.setdefault(store, Prefetches())


def _are_the_same(reads: list[Read], prefetched: list[Read]) -> bool:
    return all(map(Read.asks_for_the_same, reads, prefetched))
