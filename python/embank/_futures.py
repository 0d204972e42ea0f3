"""The futures of the pushes and checkpoints that were started with `wait=False`."""

import contextlib
import functools
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from embank import _native
from embank._background import BackgroundFuture, BackgroundThread

_Result = TypeVar("_Result")


class PendingCalls:
    """Settles the futures of one client, and sees that an error is raised once if nobody reads it.

    Futures are settled on threads of their own, so that a callback never holds up a push.
    Checkpoints have a second thread, because they take much longer than pushes.
    """

    def __init__(self, client: _native.Client) -> None:
        self._client = client
        self._push_thread = BackgroundThread("embank-pushes")
        self._checkpoint_thread = BackgroundThread("embank-checkpoints")
        self._pushes: dict[BackgroundFuture[int], _native.PendingPush] = {}  # Not yet settled.
        # The checkpoints that are running, or failed with an error that nobody read. Oldest first.
        self._checkpoints: dict[BackgroundFuture[Any], None] = {}

    def add_push(self, push: _native.PendingPush) -> Future[int]:
        def mark_read(_: object) -> None:
            with contextlib.suppress(Exception):
                push.get()  # Unlike `peek`, it stops the client from raising the error again.

        future = BackgroundFuture(push.peek, mark_read)
        self._pushes[future] = push
        self._push_thread.submit(functools.partial(self._settle_push, future))
        return future

    def add_checkpoint(self, wait: Callable[[], _Result]) -> Future[_Result]:
        future: BackgroundFuture[_Result] = BackgroundFuture(wait, self._forget_checkpoint)
        self._checkpoints[future] = None
        self._checkpoint_thread.submit(functools.partial(self._settle_checkpoint, future))
        return future

    def flush(self) -> None:
        try:
            self._client.flush()
        finally:
            self._settle_finished_pushes()
        self._flush_checkpoints()

    def close(self) -> None:
        """Flushes and closes the client. Every step runs, even if an earlier one raises."""
        try:
            try:
                self._flush_checkpoints()
            finally:
                self._client.close()
        finally:
            self._settle_finished_pushes()
            self._push_thread.wind_down()

    def _settle_push(self, future: BackgroundFuture[int]) -> None:
        future.settle()
        self._pushes.pop(future, None)

    def _settle_finished_pushes(self) -> None:
        for future, push in self._pushes.copy().items():
            if push.done():
                self._settle_push(future)

    def _forget_checkpoint(self, future: Any) -> None:
        self._checkpoints.pop(future, None)

    def _settle_checkpoint(self, future: BackgroundFuture[Any]) -> None:
        future.settle()
        if Future.exception(future) is None:  # The base class does not mark an error as read.
            self._forget_checkpoint(future)

    def _flush_checkpoints(self) -> None:
        """Waits for all of them, and raises the newest error that nobody read."""
        for future in self._checkpoints.copy():
            self._settle_checkpoint(future)
        unread = [future for future in self._checkpoints.copy() if future.done()]
        if errors := [error for future in unread if (error := future.exception()) is not None]:
            raise errors[-1]
