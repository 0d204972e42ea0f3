"""Lets one of the processes that want to create a table copy it, while the others wait.

Drafts make any number of copies right, since the first to be published stays. Taking turns only
spares the node from holding them all at once. The drafts of a name are the queue, oldest first.
"""

import time
from collections.abc import Collection

from embank._store import Store

POLL_SECONDS = 0.1
IDLE_POLLS = 100  # A draft that gets no rows for this many polls is passed over.
FIRST_RANK_POLLS = 300  # How long other ranks leave the copy to a rank 0 that makes no progress.


class Turns:
    """Watches tables of these names, and their drafts. An `empty` one counts once it has rows."""

    def __init__(self, store: Store, names: Collection[str], empty: Collection[str]) -> None:
        self._store, self._names, self._empty = store, set(names), empty
        self._published: set[str] = set()
        self._drafts: dict[int, tuple[str, int]] = {}  # By id: the name, and the number of rows.
        self._stalled: dict[int, tuple[str, int]] = {}
        self._idle_polls = 0

    def is_published(self, name: str) -> bool:
        """Whether the table was there when a wait last looked."""
        return name in self._published

    def wait_for_first_rank(self) -> None:
        """Returns when all tables are there, or rank 0 seems not to be copying them.

        This polls, and is no barrier, because rank 0 may never make the call.
        """
        while self._look() < FIRST_RANK_POLLS and self._published != self._names:
            time.sleep(POLL_SECONDS)
        self._stalled = self._drafts

    def wait_for_turn(self, name: str, draft: int) -> bool:
        """Gives True when this draft is to be filled, and False when the table is there."""
        while True:
            idle_polls = self._look()
            if name in self._published:
                return False
            ahead = sum(
                other < draft and state[0] == name and state != self._stalled.get(other)
                for other, state in self._drafts.items()
            )
            # The next in the queue loses patience first, and its progress keeps the rest waiting.
            if idle_polls >= ahead * IDLE_POLLS:
                self._stalled = self._drafts if ahead else self._stalled
                return True
            time.sleep(POLL_SECONDS)

    def _look(self) -> int:
        """Gives for how many polls no draft has come, gone or grown."""
        status = self._store.status()
        drafts = {
            draft["id"]: (draft["name"], draft["rows"])
            for draft in status["drafts"]
            if draft["name"] in self._names
        }
        self._idle_polls = self._idle_polls + 1 if drafts == self._drafts else 0
        there = (
            n for n, table in status["tables"].items() if table["rows"] or n not in self._empty
        )
        self._published, self._drafts = self._names.intersection(there), drafts
        return self._idle_polls
