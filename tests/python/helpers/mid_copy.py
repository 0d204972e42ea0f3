"""Stops a copy into drafts when it is partly done, so that a test can act at that moment."""

import contextlib
import os
import signal
import threading

from data_directory import settings

# With this, a load of a few MiB takes hundreds of changes.
SMALL_CHANGES = settings(limits={"max_push_bytes": 8192})


def drafted_rows(store):
    """{name: rows} of the drafts."""
    return {draft["name"]: draft["rows"] for draft in store.status()["drafts"]}


def signal_self(number):
    return lambda: os.kill(os.getpid(), number)


@contextlib.contextmanager
def midway(store, name, action):
    """Runs `action` once the draft `name` has rows, while the block's copy stands still.

    It runs in a signal handler, which a copy calls between its changes, as it would for Ctrl-C.
    """
    due, done, acted = threading.Event(), threading.Event(), []

    def look(*_):
        if drafted_rows(store).get(name):
            acted.append(True)
            action()
        else:
            due.set()

    def keep_signalling():
        while not done.wait(0.001):
            if due.is_set():
                due.clear()
                signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    usual = signal.signal(signal.SIGUSR1, look)
    thread = threading.Thread(target=keep_signalling)
    due.set()
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        signal.signal(signal.SIGUSR1, usual)
    assert acted, "the copy ended before it could be stopped"
