"""Lets one process fill a new table while others wait, and detects an interrupted copy.

A claim is an empty table, made before the real one and dropped after its last row. So it shares
the copy's fate in any crash or checkpoint. Whoever finds a copy that makes no progress takes over
with a claim of the next number, and the older claims stay until the table is whole.
"""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator

import embank
from embank._arrays import as_name
from embank.torch._inputs import table_error
from embank.torch._ranks import is_embedded, is_first_rank

POLL_SECONDS = 0.05
IDLE_POLLS = 200  # A copy that makes no progress for this many polls is taken for dead.
FIRST_RANK_POLLS = 600  # How long other ranks leave the copy to rank 0.

# Only this process can copy into an embedded store, so a claim found under this lock is dead.
_EMBEDDED_COPIES = threading.RLock()


def is_whole(names: list[str], name: str) -> bool:
    return name in names and not _claims(names, name)


def wait_for_first_rank(store: embank.Store, name: str) -> bool:
    """Gives whether rank 0 began the copy in time. It polls, as rank 0 may never make the call."""
    for _ in range(FIRST_RANK_POLLS):
        names = store.tables()
        if name in names or _claims(names, name):
            return True
        time.sleep(POLL_SECONDS)
    return False


def copy_once(
    store: embank.Store, name: str, rows: int, copy: Callable[[], Iterator[None]]
) -> None:
    """Returns when the table is whole. `copy` creates and fills it, and yields before each part."""
    with _copy_lock(store):
        while not is_whole(names := _tables_once_quiet(store, name), name):
            dead = _claims(names, name)
            number = _number(dead[-1]) + 1 if dead else 0
            claim = _Claim(store, name, f"{_prefix(name)}{number}")
            if claim.take():
                claim.use(rows, copy)


class _Claim:
    def __init__(self, store: embank.Store, name: str, claim: str) -> None:
        self._store, self._name, self._claim = store, name, claim

    def take(self) -> bool:
        """Gives whether this process won. Of rival creations with different specs, one succeeds."""
        unique = secrets.randbits(62) + 1
        try:
            self._store.create_table(self._claim, 1, vocabulary_size=unique, shards=1, device="cpu")
        except embank.InvalidArgumentError as error:
            if "vocabulary_size" not in str(error):
                raise
            return False
        return True

    def use(self, rows: int, copy: Callable[[], Iterator[None]]) -> None:
        names = self._store.tables()
        claims = _claims(names, self._name)
        if claims[-1:] != [self._claim]:
            return
        # With no older claim, a table that exists was finished just before this one was taken.
        if self._name in names and (len(claims) == 1 or self._must_stay(rows, claims[:-1])):
            self._release()
            return
        try:
            self._drop(self._name)
            if all(self._is_held() for _ in copy()) and self._is_held():
                self._release()
        except BaseException as error:
            with contextlib.suppress(embank.Error):
                if self._is_held():
                    self._drop(self._name)
                    self._release()
                elif isinstance(error, embank.NotFoundError):
                    return  # The one who took over dropped the table.
            raise

    def _must_stay(self, rows: int, dead: list[str]) -> bool:
        """Whether the table holds more than the dead copy's work."""
        table = self._store.table(self._name)
        if table.steps and len(table) < rows:
            self._drop(self._claim)
            raise _cut_short(self._name, dead, "It has been trained since. To start again, drop")
        return table.steps > 0 or table.spec.imported

    def _is_held(self) -> bool:
        return _claims(self._store.tables(), self._name)[-1:] == [self._claim]

    def _release(self) -> None:
        for claim in _claims(self._store.tables(), self._name):
            if _number(claim) <= _number(self._claim):
                self._drop(claim)

    def _drop(self, name: str) -> None:
        with contextlib.suppress(embank.NotFoundError):
            self._store.drop_table(name)


def _copy_lock(store: embank.Store) -> contextlib.AbstractContextManager[object]:
    return _EMBEDDED_COPIES if is_embedded(store) else contextlib.nullcontext()


def _tables_once_quiet(store: embank.Store, name: str) -> list[str]:
    """Waits while a copy makes progress. Any claim in the result is dead."""
    seen, idle = None, 0
    patience = IDLE_POLLS if is_first_rank() else 2 * IDLE_POLLS
    while claims := _claims(names := store.tables(), name):
        progress = claims, _size(store, name)
        seen, idle = progress, (idle + 1 if progress == seen else 0)
        if is_embedded(store) or idle >= patience:
            break
        time.sleep(POLL_SECONDS)
    return names


def _size(store: embank.Store, name: str) -> int | None:
    try:
        return len(store.table(name))
    except embank.NotFoundError:
        return None


def _prefix(name: str) -> str:
    """The start of a claim's name. It abridges `name`, which may have the maximum length."""
    digest = int(embank.hash_ids(as_name(name))) % 2**64
    return f"{name[:40]}.copying.{digest:016x}."


def _claims(names: list[str], name: str) -> list[str]:
    prefix = _prefix(name)
    claims = [each for each in names if each.startswith(prefix) and each[len(prefix) :].isdecimal()]
    return sorted(claims, key=_number)


def _number(claim: str) -> int:
    return int(claim.rpartition(".")[2])


def _cut_short(name: str, claims: list[str], advice: str) -> Exception:
    tables = ", ".join(map(repr, [name, *claims]))
    return table_error(name, f"the copy of its weights was cut short. {advice} the tables {tables}")
