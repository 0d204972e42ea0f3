"""Checkpoints in the background, as futures."""

import contextlib
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor
from typing import Any, TypeVar

_Result = TypeVar("_Result")


class _CheckpointFuture(Future[_Result]):
    """Remembers whether its error has been read, so that `flush` does not raise it again."""

    def __init__(self, wait: Callable[[], _Result], forget: Callable[[object], object]) -> None:
        super().__init__()
        self._wait: Callable[[], _Result] | None = wait
        self._forget = forget
        self.set_running_or_notify_cancel()  # It is on its way, and cannot be cancelled.

    def settle(self) -> None:
        """Waits for the checkpoint. More than one thread may call this."""
        if (wait := self._wait) is None:
            return
        with contextlib.suppress(InvalidStateError):
            try:
                result = wait()
            except Exception as error:
                # Its frames would hold on to the checkpoint's extra, which may be a whole model.
                self.set_exception(error.with_traceback(None))
            else:
                self.set_result(result)
                self._forget(self)
        self._wait = None

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        self._forget(self)
        return error

    def result(self, timeout: float | None = None) -> _Result:
        self.exception(timeout)
        return super().result()


class CheckpointWatcher:
    """Settles futures on a thread of its own, since a checkpoint would hold up those of pushes."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="embank-checkpoints")
        self._unread: dict[object, _CheckpointFuture[Any]] = {}

    def watch(self, wait: Callable[[], _Result]) -> Future[_Result]:
        future = _CheckpointFuture(wait, lambda done: self._unread.pop(done, None))
        self._unread[future] = future
        try:
            self._thread.submit(future.settle)
        except RuntimeError:  # The store has been closed, or Python is exiting.
            future.settle()
        return future

    def flush(self) -> None:
        """Waits for all, and raises the newest error that nobody read."""
        for future in self._unread.copy().values():
            future.settle()
        unread = [future for future in self._unread.copy().values() if future.done()]
        errors = [error for future in unread if (error := future.exception()) is not None]
        if errors:
            raise errors[-1]

    def close(self) -> None:
        self._thread.shutdown(wait=False)  # A future's callback may be the caller.
        self.flush()
