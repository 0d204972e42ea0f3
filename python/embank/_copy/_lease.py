"""A lock on a folder in an object store, which has no locks of its own."""

import contextlib
import hashlib
import itertools
import os
import posixpath
import random
import secrets
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

_RENEW_SECONDS = 5
_EXPIRE_SECONDS = 60


def _process_space() -> str:
    """Equal in two processes if a process id means the same to both."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text()
    return hashlib.sha256((boot + os.readlink("/proc/self/ns/pid")).encode()).hexdigest()[:16]


class Lease:
    """Each taker writes an object of its own, and has the lock if it then finds no other.

    The holder rewrites its object now and then. Another's object is removed once it has not changed
    for a minute, or at once if its process was on this machine and has ended.
    """

    def __init__(self, fs: Any, path: str, entries: Callable[[str], set[str]]) -> None:
        self._fs, self._entries = fs, entries
        self._folder, stem = posixpath.split(path)
        self._any = f"{stem}-"
        self._local = f"{self._any}{_process_space()}-"
        self._name = f"{self._local}{os.getpid()}-{secrets.token_hex(4)}"
        self._renewals = itertools.count()
        self._seen: dict[str, tuple[bytes, float]] = {}  # Each other object, and since when.
        self._released = threading.Event()

    def try_to_take(self) -> bool:
        if self._has_rival():
            return False
        self._write()
        if self._has_rival():
            self._remove(self._name)
            time.sleep(random.random())  # So that two takers do not meet again.
            return False
        self._released.clear()
        self._renewer = threading.Thread(target=self._renew, daemon=True)
        self._renewer.start()
        return True

    def close(self) -> None:
        self._released.set()
        self._renewer.join()
        self._remove(self._name)

    def _write(self) -> None:
        self._fs.pipe_file(f"{self._folder}/{self._name}", b"%d\n" % next(self._renewals))

    def _remove(self, name: str) -> None:
        with contextlib.suppress(FileNotFoundError):
            self._fs.rm_file(f"{self._folder}/{name}")

    def _renew(self) -> None:
        while not self._released.wait(_RENEW_SECONDS):
            # The copy meets the same failure, and reports it.
            with contextlib.suppress(Exception):
                self._write()

    def _has_rival(self) -> bool:
        others = {name for name in self._entries(self._folder) if name.startswith(self._any)}
        others.discard(self._name)
        expired = set(filter(self._has_expired, others))
        for name in expired:
            self._remove(name)
        return others != expired

    def _has_expired(self, name: str) -> bool:
        if name.startswith(self._local):
            try:
                os.kill(int(name.removeprefix(self._local).split("-")[0]), 0)
            except ProcessLookupError:
                return True
            except PermissionError:
                pass  # It is another user's process.
        try:
            content = self._fs.cat_file(f"{self._folder}/{name}")
        except FileNotFoundError:
            return True
        if name not in self._seen or self._seen[name][0] != content:
            self._seen[name] = content, time.monotonic()
        return time.monotonic() - self._seen[name][1] > _EXPIRE_SECONDS
