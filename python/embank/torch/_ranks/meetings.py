"""A barrier for the ranks of a job that carries two bits, and ends by a deadline.

A collective that one rank calls alone is paired with the others' next one, which is DDP's, and so
hangs or corrupts it. A meeting goes through the process group's key-value store instead. Once it
has ended, all ranks are in embank's code, and can safely make a collective call.
"""

import json
import os
import secrets
import time
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed

import embank
from embank._job import id_of_launch

# A meeting is one counter with three fields: the arrivals, and how many set each bit.
_FIELD = 1 << 21
_USUAL_TIMEOUT = 30.0


class Heard(NamedTuple):
    """Whether any rank has said so."""

    reads: bool
    has_news: bool


class Team:
    """This process's side of the meetings of one default process group."""

    def __init__(self) -> None:
        self.rank: int = torch.distributed.get_rank()
        self.size: int = torch.distributed.get_world_size()
        # torch's backend for tests has no other ranks to reach, and no store that keeps a value.
        self.is_fake = torch.distributed.get_backend() == "fake"
        self._nonce = secrets.token_hex(8)
        self._answered: set[bytes] = set()
        self._held = 0
        self._swaps = 0
        # The same on all ranks, and known after the first meeting.
        self.job: int | None = secrets.randbits(64) if self.rank == 0 else None
        if self.is_fake:
            self.job = id_of_launch(self.size, os.getppid())

    def meet(self, timeout: float, reads: bool = False, has_news: bool = False) -> Heard | None:
        """Waits for all ranks. Gives None if they do not come, and has then changed nothing."""
        if self.is_fake:
            return Heard(reads, False)
        values, deadline = key_value_store(), time.monotonic() + timeout
        if self.job is None and not self._learn_job(values, deadline):
            return None
        key, own = self._key(self._held), 1 + _FIELD * (reads + _FIELD * has_news)
        total = values.add(key, own)

        def is_full() -> bool:
            nonlocal total
            if total % _FIELD < self.size:
                if self.rank == 0 and self._held == 0:
                    self._tell_job(values)
                total = values.add(key, 0)
            return bool(total % _FIELD >= self.size)

        try:
            self.poll(is_full, deadline)
        finally:
            if total % _FIELD < self.size:
                total = values.add(key, -own) + own
                if total % _FIELD >= self.size:  # The last rank has come at this very moment.
                    values.add(key, own)
        if total % _FIELD < self.size:
            return None
        if self._held % self.size == self.rank and self._held:
            values.delete_key(self._key(self._held - 1))  # Every rank has left that one.
        self._held += 1
        return Heard(total // _FIELD % _FIELD > 0, total >= _FIELD * _FIELD)

    def swap_notes(self, note: Any) -> list[Any]:
        """Each rank's `note`, which is small and fits JSON. All call this right after a meeting.

        A collective would do, but NCCL's needs a current GPU, which a program may not have set.
        """
        values, prefix = key_value_store(), f"embank/{self.job}/notes"
        values.set(f"{prefix}/{self._swaps}/{self.rank}", json.dumps(note))
        notes = values.multi_get([f"{prefix}/{self._swaps}/{rank}" for rank in range(self.size)])
        if self._swaps:
            values.delete_key(f"{prefix}/{self._swaps - 1}/{self.rank}")  # All have read it.
        self._swaps += 1
        return [json.loads(each) for each in notes]

    def poll(self, is_done: Callable[[], bool], deadline: float) -> bool:
        """Unlike the store's own wait, this can be interrupted, and ends without a log line."""
        start = time.monotonic()
        while not is_done():
            if (now := time.monotonic()) >= deadline:
                return False
            # In a long wait, all ranks together ask about a thousand times a second.
            time.sleep(min((now - start) / 8, self.size / 1000))
        return True

    def _key(self, meeting: int) -> str:
        return f"embank/{self.job}/{meeting}"

    def _learn_job(self, values: Any, deadline: float) -> bool:
        """The store can outlive a restart or a process group, so only a fresh key is trusted."""
        values.set(f"embank/rank/{self.rank}", self._nonce)
        if not self.poll(lambda: values.check([f"embank/job/{self._nonce}"]), deadline):
            return False
        self.job = int(values.get(f"embank/job/{self._nonce}"))
        return True

    def _tell_job(self, values: Any) -> None:
        for key in (f"embank/rank/{rank}" for rank in range(1, self.size)):
            if values.check([key]) and (nonce := values.get(key)) not in self._answered:
                values.set(f"embank/job/{nonce.decode()}", str(self.job))
                self._answered.add(nonce)


_TEAMS: weakref.WeakKeyDictionary[Any, Team] = weakref.WeakKeyDictionary()


def team() -> Team:
    """A process group that is made again has a new team, and so is a new job."""
    group = torch.distributed.group.WORLD
    if group not in _TEAMS:
        _TEAMS[group] = Team()
    return _TEAMS[group]


def key_value_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def timeout_of(source: object) -> float:
    """How long a rank waits for the others: as long as for its node."""
    remote = source._handle.source if isinstance(source, embank.Store) else None
    return getattr(remote, "timeout", _USUAL_TIMEOUT)
