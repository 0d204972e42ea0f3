"""What is known about a checkpoint without reading its tables."""

import builtins
import os
import weakref
from dataclasses import dataclass
from datetime import datetime
from typing import Any

from embank import _native
from embank._handle import Handle, Source
from embank.errors import NotFoundError


@dataclass(frozen=True)
class Location:
    """What it takes to open a checkpoint again: its files, or else the node that has them."""

    id: str
    path: str
    node: Source | None

    def open(self) -> _native.Checkpoint:
        if self.node is not None and not os.path.isdir(self.path):
            return self.node.connect().at(self.id, None)
        opened = _native.open_checkpoint(self.path)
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
    `automatic` is false if somebody asked for it.
    """

    def __init__(
        self,
        info: "_native._Info",
        store: Handle | None,
        extra: dict[str, builtins.bytes] | None = None,
    ) -> None:
        self.id, self.version, self.path, self.bytes, self.full, self.automatic, created = info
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
        return f"<embank.{type(self).__name__} of version {self.version}, {kind}, at {self.path}>"
