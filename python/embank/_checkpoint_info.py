"""What is known about a checkpoint without reading its tables."""

import builtins
import os
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime
from numbers import Integral
from typing import Any, TypeAlias

from embank import _native
from embank._arrays import as_count, as_name, as_path
from embank._handle import Handle, Source
from embank.errors import CorruptCheckpointError, InvalidArgumentError, NotFoundError


@dataclass(frozen=True)
class Location:
    """What it takes to open a checkpoint again: its files, or else the node that has them."""

    id: str
    path: str
    node: Source | None

    def open(self) -> _native.Checkpoint:
        if self.node is not None and not os.path.isdir(self.path):
            return self.node.connect().at(self.id, None)
        opened = _native.open_checkpoint(self.path, None, None)
        if opened.info()[0] == self.id:
            return opened
        if self.node is None:
            raise NotFoundError(f"{self.path} no longer holds the checkpoint {self.id}")
        return self.node.connect().at(self.id, None)

    def connect(self) -> _native.Client:
        return self.open().client()

    def __str__(self) -> str:
        return f"in the checkpoint {self.path}"


class CheckpointInfo:
    """One checkpoint of a store. It serves wherever a checkpoint's path does, and can be pickled.

    `path` is absolute, on the node's machine. `bytes` counts its own files, not its parents'.
    `automatic` is false if somebody asked for it. `tags` lists its tags, and `abandoned` says that
    a restore has left it behind, both as of when this object was made.
    """

    # An object that an earlier release pickled lacks these.
    tags: list[str] = []  # noqa: RUF012
    abandoned = False

    def __init__(
        self,
        info: "_native._Info",
        store: Handle | None,
        extra: dict[str, builtins.bytes] | None = None,
    ) -> None:
        self.id, self.version, self.path, self.bytes, self.full, self.automatic = info[:6]
        created, self.tags, self.abandoned, self._is_save, self._saved_tables = info[6:11]
        self._serial = info[11]
        self.created = datetime.fromisoformat(created.replace("Z", "+00:00"))
        self._location = Location(self.id, self.path, None if store is None else store.source)
        # A strong reference would keep a dropped store's memory and directory in use.
        self._origin = None if store is None else weakref.ref(store)
        self._extra = extra

    @property
    def extra(self) -> dict[str, builtins.bytes]:
        """What was given to `Store.checkpoint`. It is read at the first use."""
        if self._extra is None:
            self._extra = self._open().extra()
        return self._extra

    def _open(self) -> _native.Checkpoint:
        store = None if self._origin is None else self._origin()
        if store is not None and store.is_open_here():
            return store.client().at(self.id, None)
        return self._location.open()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_origin": None}

    def __fspath__(self) -> str:
        return self.path

    def __eq__(self, other: object) -> bool:
        return self.id == other.id if isinstance(other, CheckpointInfo) else NotImplemented

    def __hash__(self) -> int:
        return hash(self.id)

    def __repr__(self) -> str:
        kind = "full" if self.full else "incremental"
        if self.abandoned:
            kind += ", abandoned"
        if self.tags:
            kind += ", tagged " + " and ".join(map(repr, self.tags))
        return f"<embank.{type(self).__name__} of version {self.version}, {kind}, at {self.path}>"


Which: TypeAlias = CheckpointInfo | int | str | os.PathLike[str] | None


def checkpoints_in(path: str | os.PathLike[str]) -> list[CheckpointInfo]:
    """What a folder lists, in the order of `Store.checkpoints`, or the one at `path`."""
    found = _native.checkpoints_at(as_path(path, "the checkpoint"))
    return [CheckpointInfo(info, None) for info in found]


def id_or_version(which: Which, look_up: Callable[[str], object]) -> tuple[str | None, int | None]:
    """The checkpoint's id or tag, or else its version. Both are None if `which` means the newest.

    A text that could be a path is one only if it is no tag, for which `look_up` raises.
    """
    if which is None:
        return None, None
    if isinstance(which, CheckpointInfo):
        return which.id, None
    if isinstance(which, Integral):
        return None, as_count(which, "a checkpoint's version")
    if isinstance(which, os.PathLike):
        return _id_at(which), None
    if not isinstance(which, str) or not which:
        raise InvalidArgumentError(
            f"a checkpoint is named by an item of checkpoints(), or by its tag, version, id or "
            f"path, not by {which!r}"
        )
    if which.isascii() and os.sep not in which:
        return which, None
    try:
        look_up(as_name(which, "tag"))
    except (NotFoundError, CorruptCheckpointError, InvalidArgumentError):
        if os.sep in which or os.path.exists(which):
            return _id_at(which), None
        raise
    return which, None


def _id_at(path: str | os.PathLike[str]) -> str:
    return _native.checkpoint_id(as_path(path, "the checkpoint"))
