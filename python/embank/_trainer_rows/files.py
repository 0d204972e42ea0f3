"""A trainer's checkpoint file, which is watched to learn when its rows are no longer needed."""

import contextlib
import os
from collections.abc import Hashable
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class TrainerFile:
    """`path` is absolute, or else a URL that the trainer writes to through fsspec."""

    path: str

    @classmethod
    def at(cls, path: str | os.PathLike[str]) -> "TrainerFile":
        text = os.fspath(path).removeprefix("file://")
        return cls(text if "://" in text else os.path.abspath(os.path.expanduser(text)))

    @property
    def is_local(self) -> bool:
        return "://" not in self.path

    def stamp(self) -> Hashable | None:
        """Differs after each write, and is None while there is no such file."""
        try:
            if self.is_local:
                status = os.stat(self.path)
                return status.st_ino, status.st_mtime_ns, status.st_size
            import fsspec

            files, path = fsspec.core.url_to_fs(self.path)
            files.invalidate_cache(path)
            return str(files.ukey(path))
        except (FileNotFoundError, NotADirectoryError):
            return None

    def announce(self, tag: str) -> None:
        """Leaves a note until the file is written, by which a later run knows that it never was.

        Otherwise that run could not tell a kill from a user who has moved the file.
        """
        if self.is_local:
            self._note(tag).parent.mkdir(parents=True, exist_ok=True)
            self._note(tag).touch()

    def is_announced(self, tag: str) -> bool:
        return self.is_local and self._note(tag).exists()

    def settle(self, tag: str) -> None:
        if self.is_local:
            with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                self._note(tag).unlink()

    def _note(self, tag: str) -> Path:
        return Path(self.path).with_name(f".{tag}.pending")
