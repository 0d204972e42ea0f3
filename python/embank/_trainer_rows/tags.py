"""The tags that keep a store's checkpoints for as long as a trainer's files need them."""

import contextlib
import json
import os
import secrets
from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any

from embank._checkpoint_info import CheckpointInfo
from embank._store import Store
from embank._trainer_rows.files import TrainerFile
from embank.errors import CorruptCheckpointError, NotFoundError

_PREFIX = "trainer-"
_PURPOSE = (
    "trainer"  # The name of the file's path and the model's tables in the checkpoint's extra.
)


@dataclass(eq=False)
class _Tie:
    tag: str
    file: TrainerFile
    is_written: bool = True
    stamp_before: Hashable | None = None


class Tags:
    """One store's tags. A tag goes only when this run has seen its file overwritten or deleted.

    A file that was missing when the run began may have been moved, and so it keeps its tag.
    """

    def __init__(self, store: Store) -> None:
        self._store = store
        self._ties: list[_Tie] = []  # Oldest first.
        self._purposes: dict[str, Any] = {}  # By tag, so that each extra is read once.

    def adopt(self, folder: str, tables: list[str]) -> None:
        """Takes over the tags that earlier runs on these tables made for files under `folder`."""
        found: list[_Tie] = []
        explained: set[TrainerFile] = set()
        for info in sorted(self._store.checkpoints(), key=lambda each: each.created)[::-1]:
            tag = next((each for each in info.tags if each.startswith(_PREFIX)), None)
            if tag is None or (purpose := self._purpose_of(tag, info)) is None:
                continue
            file = TrainerFile(purpose["file"])
            # An older tag with the same path belongs to a file that was moved out of the way.
            if file in explained or not file.path.startswith(os.path.join(folder, "")):
                continue
            if not file.is_announced(tag):
                explained.add(file)
            if purpose["tables"] != tables or any(tie.tag == tag for tie in self._ties):
                continue
            if file.stamp() is not None:
                found.append(_Tie(tag, file))
            elif file not in explained:
                self._release(_Tie(tag, file))
        self._ties[:0] = reversed(found)

    def checkpoint(self, file: TrainerFile | None, tables: list[str]) -> CheckpointInfo:
        """Writes the checkpoint for a file that the trainer is about to write."""
        tag, extra = _PREFIX + secrets.token_hex(8), {}
        if file is not None:
            file.announce(tag)
            self._ties.append(_Tie(tag, file, False, file.stamp()))
            self._purposes[tag] = {"file": file.path, "tables": tables}
            extra[_PURPOSE] = json.dumps(self._purposes[tag]).encode()
        # As a backup, it pushes out neither the user's own checkpoints nor a job's saves.
        return self._store._checkpoint(extra, tag=tag, purpose="backup")

    def prune(self) -> None:
        stamps = {file: file.stamp() for file in {tie.file for tie in self._ties}}
        overwritten: set[TrainerFile] = set()
        for tie in self._ties[::-1]:
            stamp = stamps[tie.file]
            if tie.file in overwritten or (tie.is_written and stamp is None):
                self._release(tie)
                self._ties.remove(tie)
            elif not tie.is_written and stamp not in (None, tie.stamp_before):
                tie.is_written = True
                tie.file.settle(tie.tag)
                overwritten.add(tie.file)

    def untag(self, tag: str) -> None:
        with contextlib.suppress(NotFoundError):
            self._store.untag(tag)

    def _release(self, tie: _Tie) -> None:
        self.untag(tie.tag)
        tie.file.settle(tie.tag)

    def _purpose_of(self, tag: str, info: CheckpointInfo) -> Any:
        if tag not in self._purposes:
            try:
                self._purposes[tag] = json.loads(info.extra.get(_PURPOSE, b"null"))
            except (NotFoundError, CorruptCheckpointError):
                return None  # Another run has let it go since it was listed, or it is of no use.
        return self._purposes[tag]
