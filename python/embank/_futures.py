"""Pushes in the background, as futures."""

import contextlib
import functools
from concurrent.futures import Future

from embank import _native
from embank._background import BackgroundFuture, BackgroundThread


class _PushFuture(BackgroundFuture[int]):
    """Tells the client when its error has been read, so that the next push does not raise it."""

    def __init__(self, push: _native.PendingPush) -> None:
        super().__init__(push.peek)
        self.push = push

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if error is not None:
            with contextlib.suppress(Exception):
                self.push.get()
        return error


class PushWatcher:
    """Settles futures on a thread of its own, so that their callbacks never hold up a push."""

    def __init__(self) -> None:
        self._thread = BackgroundThread("embank-pushes")
        self._unsettled: set[_PushFuture] = set()

    def watch(self, push: _native.PendingPush) -> Future[int]:
        future = _PushFuture(push)
        self._unsettled.add(future)
        self._thread.submit(functools.partial(self._settle, future))
        return future

    def close(self) -> None:
        self.settle_finished()
        self._thread.wind_down()

    def settle_finished(self) -> None:
        for future in self._unsettled.copy():
            if future.push.done():
                self._settle(future)

    def _settle(self, future: _PushFuture) -> None:
        future.settle()
        self._unsettled.discard(future)
