"""Stops a copy into drafts when it is partly done, so that a test can act at that moment."""

import contextlib
import os
import signal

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
    acted, ended = [], []

    def look(*_):
        if ended:
            return
        if drafted_rows(store).get(name):
            acted.append(True)
            action()
        else:
            # The kernel's timer is on time on a busy machine too, which a thread would not be.
            signal.setitimer(signal.ITIMER_REAL, 0.0002)

    usual = signal.signal(signal.SIGALRM, look)
    try:
        look()
        yield
    finally:
        ended.append(True)
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, usual)
    assert acted, "the copy ended before it could be stopped"
