"""Threads and futures that a KeyboardInterrupt cannot leave stuck.

Python raises a signal handler's exception in the main thread between any two calls. The standard
library's Condition, Event and Semaphore are written in Python, so that can happen after one has
taken its lock and before anything is set up to release it. The next thread that wants the lock then
waits for ever. Future, Thread.start and ThreadPoolExecutor all rest on them. So the caller's thread
touches only locks and queues that are written in C, and holds a lock only by `with`.
"""

import _thread
import contextlib
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError, TimeoutError
from typing import Any, TypeVar

_Result = TypeVar("_Result")

_LONGEST_IDLE = 0.1  # Seconds until an idle thread ends. Python's exit may wait that long.


class _FutureLock(_thread.RLock):  # type: ignore[misc]
    """Replaces a Future's Condition. Waiting threads sleep on locks of their own instead."""

    def notify_all(self) -> None:
        pass


class BackgroundFuture(Future[_Result]):
    """The future of work that has started already, and cannot be cancelled.

    `wait` blocks until the work ends, and returns its result or raises its error. `on_error_read`
    is called with the future whenever `result` or `exception` hands that error to a caller.
    """

    def __init__(
        self, wait: Callable[[], _Result], on_error_read: Callable[[Any], None] | None = None
    ) -> None:
        super().__init__()
        self._condition: Any = _FutureLock()
        self._wait: Callable[[], _Result] | None = wait
        self._on_error_read = on_error_read
        self._sleepers: set[_thread.LockType] = set()
        self.set_running_or_notify_cancel()

    def settle(self) -> None:
        """Waits for the work and stores its outcome. More than one thread may call this."""
        if (wait := self._wait) is not None:
            with contextlib.suppress(InvalidStateError):
                try:
                    result = wait()
                except Exception as error:
                    # A traceback would keep the arguments alive, which may be a whole model.
                    self.set_exception(error.with_traceback(None))
                else:
                    self.set_result(result)
            self._wait = None
        self._wake_sleepers()  # Another thread may have been interrupted before it got to that.

    def _invoke_callbacks(self) -> None:
        self._wake_sleepers()  # First, since a callback may be slow, or wait for a sleeper.
        super()._invoke_callbacks()  # type: ignore[misc]

    def _wake_sleepers(self) -> None:
        for sleeper in self._sleepers.copy():
            with contextlib.suppress(RuntimeError):  # It has been woken already.
                sleeper.release()

    def exception(self, timeout: float | None = None) -> BaseException | None:
        sleeper = threading.Lock()
        sleeper.acquire()
        self._sleepers.add(sleeper)
        try:
            if not self.done():
                sleeper.acquire(timeout=-1 if timeout is None else max(timeout, 0))
        finally:
            self._sleepers.discard(sleeper)
        if not self.done():
            raise TimeoutError
        error = super().exception()
        if error is not None and self._on_error_read is not None:
            self._on_error_read(self)
        return error

    def result(self, timeout: float | None = None) -> _Result:
        self.exception(timeout)
        return super().result()


class BackgroundThread:
    """Runs tasks in order, on a thread that ends when it is idle. Python's exit waits for them."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._tasks: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._serving = threading.Lock()

    def submit(self, task: Callable[[], object]) -> None:
        self._tasks.put(task)
        if self._serving.locked():
            return
        started = threading.Lock()
        started.acquire()
        try:
            # Signal handlers run only in the main thread, so another can safely start a Thread.
            _thread.start_new_thread(self._start, (started,))
        except RuntimeError:  # Python is exiting, or the system has no more threads.
            self._serve()
        else:
            started.acquire()

    def wind_down(self) -> None:
        """Lets the thread end after the tasks that it has, without waiting for more."""
        self._tasks.put(None)

    def _start(self, started: _thread.LockType) -> None:
        try:
            threading.Thread(target=self._serve, name=self._name, daemon=False).start()
        except RuntimeError:
            self._serve()
        finally:
            started.release()

    def _serve(self) -> None:
        # A task may come just as the wait ends, and its sender still finds this thread serving.
        while not self._tasks.empty():
            with self._serving, contextlib.suppress(queue.Empty):
                while task := self._tasks.get(timeout=_LONGEST_IDLE):
                    with contextlib.suppress(BaseException):  # A callback may call sys.exit.
                        task()
