"""The store as users see it: its rows, and the calls about tables and checkpoints."""

import os
from collections.abc import Iterable, Mapping
from concurrent.futures import Future
from numbers import Integral
from typing import Any, Literal, TypeAlias, overload

from embank import _native
from embank._arrays import Owner, as_count, as_name, as_path, require_mapping
from embank._base_store import BaseStore
from embank._checkpoint import Checkpoint
from embank._checkpoint_info import CheckpointInfo
from embank._initializers import Initializer
from embank._loading import load_tables
from embank._optimizers import Optimizer
from embank._options import to_json
from embank._spec import dtype_name
from embank._table import Table, open_table
from embank.errors import InvalidArgumentError

Extra: TypeAlias = Mapping[str, bytes | bytearray | memoryview] | None
Which: TypeAlias = CheckpointInfo | int | str | os.PathLike[str] | None

_EXTRA = "checkpoint extra"


class Store(BaseStore):
    """Tables and dense parameters, from `embank.open()` or `embank.connect()`.

    Safe to share between threads. After a fork or pickling, a connected store goes on as a new
    client. Every call ends within the timeout, and Ctrl-C interrupts one that waits.
    """

    def create_table(
        self,
        name: str,
        dim: int,
        *,
        optimizer: Optimizer | str | None = None,
        initializer: Initializer | str | float | None = None,
        seed: int | None = None,
        dtype: Any = "float32",
        combiner: str = "mean",
        vocabulary_size: int | None = None,
        shards: int | None = None,
        device: str = "auto",
        admit_after: int = 1,
        max_pending: int = 1_048_576,
        ttl_steps: int | None = None,
        max_rows: int | None = None,
    ) -> Table:
        """Creates a table, or returns the one that has this spec already and takes no version.

        Another initializer or seed gives a warning, and the stored ones stay. Another lr is used
        for this client's pushes. `shards` and `device` are not compared. Any other difference is
        an error. The default optimizer is SGD(lr=0.01).

        An id gets a row once it has been pushed `admit_after` times, and up to `max_pending` ids
        are counted meanwhile. A row goes when `ttl_steps` steps have not touched it, or when it is
        the oldest beyond `max_rows`.

        The first call for an imported table sets its spec, and keeps its rows, slots and steps.
        """
        options = {
            "dim": dim,
            "optimizer": optimizer,
            "initializer": initializer,
            "seed": seed,
            "dtype": dtype_name(dtype),
            "combiner": combiner,
            "vocabulary_size": vocabulary_size,
            "shards": shards,
            "device": str(device),
            "admit_after": admit_after,
            "max_pending": max_pending,
            "ttl_steps": ttl_steps,
            "max_rows": max_rows,
        }
        owner = Owner(as_name(name))
        try:
            spec = to_json(options)
        except InvalidArgumentError as error:
            raise owner.error(str(error)) from None
        self._handle.create_table(name, spec)
        return Table(self, name)

    def table(self, name: str) -> Table:
        return open_table(self, name)

    @overload
    def checkpoint(
        self, extra: Extra = None, full: bool = False, wait: Literal[True] = True
    ) -> CheckpointInfo: ...

    @overload
    def checkpoint(
        self, extra: Extra = None, full: bool = False, *, wait: Literal[False]
    ) -> Future[CheckpointInfo]: ...

    def checkpoint(
        self, extra: Extra = None, full: bool = False, wait: bool = True
    ) -> CheckpointInfo | Future[CheckpointInfo]:
        """Writes the whole store at one version, while pulls and pushes go on.

        `extra` is `{name: bytes}` to keep with it. Unless `full`, it may hold only what changed.
        It first waits for this client's pushes in flight, and for a checkpoint that is running.

        With `wait=False` the result is a future, and the version is fixed already. An error that
        nobody read is raised by `flush` or `close`.
        """
        kept = _as_extra(extra)
        handle = self._handle
        writing = handle.client().begin_checkpoint(kept, bool(full))

        def written() -> CheckpointInfo:
            return CheckpointInfo(writing.wait(), handle, kept)

        return written() if wait else handle.pending.add_checkpoint(written)

    def checkpoints(self) -> list[CheckpointInfo]:
        """The checkpoints that are kept on the store's current history, oldest first."""
        return [CheckpointInfo(info, self._handle) for info in self._handle.client().checkpoints()]

    def restore(self, which: Which = None) -> CheckpointInfo:
        """Goes back to one of `checkpoints()`, by default the newest, and gives it.

        `which` may also be its version, id or path. Other clients that saw a later version get a
        `RolledBackError`. After a `CorruptCheckpointError` the store is as it was.
        """
        return CheckpointInfo(self._handle.client().restore(*_id_or_version(which)), self._handle)

    def at(self, which: Which = None) -> Checkpoint:
        """A read-only view of a checkpoint, which is named as for `restore`."""
        opened = self._handle.client().at(*_id_or_version(which))
        return Checkpoint._from_store(opened, self._handle)

    def load(self, path: str | os.PathLike[str], tables: str | Iterable[str] | None = None) -> int:
        """Copies tables, with slots and steps, from a checkpoint that this process can read.

        A table that exists must have the same spec, and keeps its other rows. Damage or a spec
        that differs changes nothing. The copy takes many versions, and gives the newest.
        """
        with Checkpoint(path) as checkpoint:
            load_tables(self, checkpoint, tables)
        return self.version

    def __enter__(self) -> "Store":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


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


def _id_or_version(which: Which) -> tuple[str | None, int | None]:
    """The checkpoint's id or its version. Both are None if `which` means the newest."""
    if which is None:
        return None, None
    if isinstance(which, CheckpointInfo):
        return which.id, None
    if isinstance(which, str) and which.isascii() and os.sep not in which:
        return which, None
    if isinstance(which, str | os.PathLike):
        return _native.checkpoint_id(as_path(which, "the checkpoint")), None
    if isinstance(which, Integral):
        return None, as_count(which, "a checkpoint's version")
    raise InvalidArgumentError(
        f"a checkpoint is named by an item of checkpoints(), or by its version, id or path, "
        f"not by {which!r}"
    )
