"""Pushes in the background, as futures."""

import contextlib
from concurrent.futures import Future, InvalidStateError, ThreadPoolExecutor

from embank import _native


class _PushFuture(Future[int]):
    """Tells the client when its error has been read, so that the next push does not raise it."""

    def __init__(self, push: _native.PendingPush) -> None:
        super().__init__()
        self.push = push
        self.set_running_or_notify_cancel()  # It is on its way, and cannot be cancelled.

    def settle(self) -> None:
        """Waits for the push. More than one thread may call this."""
        with contextlib.suppress(InvalidStateError):
            try:
                version = self.push.peek()
            except Exception as error:
                self.set_exception(error)
            else:
                self.set_result(version)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        error = super().exception(timeout)
        if error is not None:
            with contextlib.suppress(Exception):
                self.push.get()
        return error

    def result(self, timeout: float | None = None) -> int:
        self.exception(timeout)
        return super().result()


class PushWatcher:
    """Settles futures on a thread of its own, so that their callbacks never hold up a push."""

    def __init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="embank-pushes")
        self._unsettled: dict[_PushFuture, None] = {}

    def watch(self, push: _native.PendingPush) -> Future[int]:
        future = _PushFuture(push)
        self._unsettled[future] = None
        future.add_done_callback(lambda _: self._unsettled.pop(future))
        try:
            self._thread.submit(future.settle)
        except RuntimeError:  # The store has been closed, or Python is exiting.
            future.settle()
        return future

    def close(self) -> None:
        self.settle_finished()
        self._thread.shutdown(wait=False)  # A future's callback may be the caller.

    def settle_finished(self) -> None:
        for future in self._unsettled.copy():
            if future.push.done():
                future.settle()
