"""Keeps a node from pruning a checkpoint whose files this process cannot see, and so cannot pin."""

import contextlib
import queue
import threading
import weakref
from typing import Any

from embank._checkpoint_info import Location
from embank.errors import Error

RENEWAL_SECONDS = 180.0  # The node spares a checkpoint for ten minutes after each read.


class Lease:
    """Reads from the checkpoint now and then, until this object is closed or dropped."""

    def __init__(self, location: Location) -> None:
        self._location = location
        ended: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.close = weakref.finalize(self, ended.put, None)
        threading.Thread(
            target=_renew, args=(location, ended), name="embank-lease", daemon=True
        ).start()

    def __reduce__(self) -> tuple[Any, ...]:
        return Lease, (self._location,)


def _renew(location: Location, ended: "queue.SimpleQueue[None]") -> None:
    while True:
        with contextlib.suppress(queue.Empty):
            return ended.get(timeout=RENEWAL_SECONDS)
        # The node may be restarting. If the checkpoint is gone, the next read of its rows says so.
        with contextlib.suppress(Error):
            location.open()
