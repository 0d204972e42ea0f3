"""Checkpoints in the background, as futures."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

from embank._background import BackgroundFuture, BackgroundThread

_Result = TypeVar("_Result")


class _CheckpointFuture(BackgroundFuture[_Result]):
    """Remembers whether its error has been read, so that `flush` does not raise it again."""

    def __init__(self, wait: Callable[[], _Result], forget: Callable[[object], object]) -> None:
        super().__init__(wait)
        self._forget = forget

    def set_result(self, result: _Result) -> None:
        super().set_result(result)
        self._forget(self)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._forget(self)
        return error


class CheckpointWatcher:
    """Settles futures on a thread of its own, since a checkpoint would hold up those of pushes."""

    def __init__(self) -> None:
        self._thread = BackgroundThread("embank-checkpoints")
        self._unread: dict[object, _CheckpointFuture[Any]] = {}

    def watch(self, wait: Callable[[], _Result]) -> Future[_Result]:
        future = _CheckpointFuture(wait, lambda done: self._unread.pop(done, None))
        self._unread[future] = future
        self._thread.submit(future.settle)
        return future

    def flush(self) -> None:
        """Waits for all, and raises the newest error that nobody read."""
        for future in self._unread.copy().values():
            future.settle()
        unread = [future for future in self._unread.copy().values() if future.done()]
        errors = [error for future in unread if (error := future.exception()) is not None]
        if errors:
            raise errors[-1]
