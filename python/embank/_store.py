"""The store as users see it: its rows, and the calls about tables and checkpoints."""

import os
import warnings
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future
from typing import Literal, TypeAlias, overload

from embank import _native
from embank._arrays import Owner, as_name, as_names, require_mapping
from embank._checkpoint import Checkpoint
from embank._checkpoint_info import CheckpointInfo, Which, id_or_version
from embank._marks import marks_of, note_loaded
from embank._provenance import write_paddings
from embank._table_store import TableStore

Extra: TypeAlias = Mapping[str, bytes | bytearray | memoryview] | None

_EXTRA = "checkpoint extra"


class Store(TableStore):
    """Tables and dense parameters, from `embank.open()` or `embank.connect()`.

    Safe to share between threads. After a fork or pickling, a connected store goes on as a new
    client. Every call ends within the timeout, and Ctrl-C interrupts one that waits.
    """

    @property
    def transport(self) -> str:
        """How it reaches the given address: "shared memory", "tcp", "tls" or "embedded"."""
        return self._handle.client().transport()

    @overload
    def checkpoint(
        self,
        extra: Extra = None,
        full: bool = False,
        wait: Literal[True] = True,
        *,
        tag: str | None = None,
    ) -> CheckpointInfo: ...

    @overload
    def checkpoint(
        self,
        extra: Extra = None,
        full: bool = False,
        *,
        wait: Literal[False],
        tag: str | None = None,
    ) -> Future[CheckpointInfo]: ...

    def checkpoint(
        self, extra: Extra = None, full: bool = False, wait: bool = True, *, tag: str | None = None
    ) -> CheckpointInfo | Future[CheckpointInfo]:
        """Writes the whole store at one version, while pulls and pushes go on.

        `extra` is `{name: bytes}` to keep with it. Unless `full`, it may hold only what changed.
        It first waits for this client's pushes in flight, and for a checkpoint that is running.

        `tag` is a name for it, which serves as `which`. A checkpoint with a tag is never pruned.
        A tag that is in use moves here, once this checkpoint is whole.

        With `wait=False` the result is a future, and the version is fixed already. An error that
        nobody read is raised by `flush` or `close`.
        """
        written = self._begin_checkpoint(extra, full, tag)
        return written() if wait else self._handle.pending.add_checkpoint(written)

    def _checkpoint(
        self,
        extra: Extra = None,
        *,
        full: bool = False,
        tag: str | None = None,
        purpose: Literal["save", "backup"],
        tables: Iterable[tuple[str, bool]] = (),
    ) -> CheckpointInfo:
        """Writes a backup, or a job's save. `keep` counts both apart from other checkpoints.

        `tables` names those that the job uses, each with whether the job has pushed to it.
        """
        return self._begin_checkpoint(extra, full, tag, purpose, tables)()

    def _begin_checkpoint(
        self,
        extra: Extra,
        full: bool,
        tag: str | None,
        purpose: str = "plain",
        tables: Iterable[tuple[str, bool]] = (),
    ) -> Callable[[], CheckpointInfo]:
        kept = _as_extra(extra)
        write_paddings(self)
        handle = self._handle
        writing = handle.client().begin_checkpoint(
            kept,
            bool(full),
            None if tag is None else as_name(tag, "tag"),
            _native.CheckpointPurpose[purpose],
            list(tables),
        )
        return lambda: CheckpointInfo(writing.wait(), handle, kept)

    def untag(self, tag: str) -> None:
        """Removes a tag, so that `keep` counts for its checkpoint again."""
        self._handle.client().untag(as_name(tag, "tag"))

    def checkpoints(self, *, abandoned: bool = False) -> list[CheckpointInfo]:
        """The checkpoints that are kept, oldest first, so that the last is the newest.

        Before them come the tagged ones that a restore has `abandoned`. `abandoned=True` lists all
        abandoned ones, among them those by which the last three restores can be undone.
        """
        found = self._handle.client().checkpoints(bool(abandoned))
        return [CheckpointInfo(info, self._handle) for info in found]

    def _which(self, which: Which) -> tuple[str | None, int | None]:
        return id_or_version(which, lambda tag: self._handle.client().find_checkpoint(tag, None))

    def _find(self, which: Which) -> CheckpointInfo:
        """The checkpoint that `which` names, without opening it."""
        found = self._handle.client().find_checkpoint(*self._which(which))
        return CheckpointInfo(found, self._handle)

    def restore(self, which: Which = None, *, force: bool = False) -> CheckpointInfo:
        """Goes back to one of `checkpoints()`, by default the newest, and gives it.

        `which` may also be its tag, version, id or path. Other clients that saw a later version
        get a `RolledBackError`. After a `CorruptCheckpointError` the store is as it was.

        Unless `force`, it raises `ConflictError` while a client of another job is connected that
        has changed the store since. Forks, pickles and the ranks of a job are one job.
        """
        handle = self._handle
        options = handle.job.restore_options(force)
        return CheckpointInfo(handle.client().restore(*self._which(which), options), handle)

    def at(self, which: Which = None) -> Checkpoint:
        """A read-only view of a checkpoint, which is named as for `restore`."""
        opened = self._handle.client().at(*self._which(which))
        return Checkpoint._from_store(opened, self._handle)

    def load(
        self,
        path: str | os.PathLike[str],
        tables: str | Iterable[str] | Mapping[str, str] | None = None,
        *,
        slots: bool = True,
        replace: bool = False,
    ) -> int:
        """Copies tables from a checkpoint. All change at the version that it gives, or none does.

        `tables` may be a dict from the checkpoint's names to new ones. A table that exists keeps
        its other rows, and must have the same dim, dtype, combiner and optimizer. With `replace`
        it becomes the checkpoint's table instead, spec included.

        Without `slots` only the rows are copied. A new table then starts at step 0, and one that
        exists keeps its steps and may have any optimizer.
        """
        names = _names_to_load(tables)
        with Checkpoint(path) as checkpoint:
            client = self._handle.client()
            version, notes = client.load(checkpoint._open(), names, bool(slots), bool(replace))
            pairs = [(name, name) for name in checkpoint.tables()] if names is None else names
            # A save's state goes with it, even if other workers pushed between the two.
            marks = {} if checkpoint._is_save else marks_of(checkpoint, (old for old, _ in pairs))
            note_loaded(self, {new: marks.get(old) for old, new in pairs})
        for note in notes:
            warnings.warn(note, stacklevel=2)
        return version

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _names_to_load(tables: object) -> list[tuple[str, str]] | None:
    """Pairs of a name in the checkpoint and a name in the store."""
    if tables is None:
        return None
    if isinstance(tables, Mapping):
        return [(as_name(old), as_name(new)) for old, new in tables.items()]
    return [(name, name) for name in dict.fromkeys(as_names(tables, "tables"))]


def _as_extra(extra: Extra) -> dict[str, bytes]:
    """A copy, so that the caller's buffers may change while the checkpoint is written."""
    if extra is None:
        return {}
    require_mapping(extra, "extra")
    for name, value in extra.items():
        owner = Owner(as_name(name, _EXTRA), _EXTRA)
        if not isinstance(value, bytes | bytearray | memoryview):
            raise owner.error(f"it must be bytes, not {type(value).__name__}: serialize it first")
    return {name: bytes(value) for name, value in extra.items()}
