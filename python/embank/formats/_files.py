"""Errors that name a file, and file names that stand for any text."""

import contextlib
import errno
import importlib
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from embank.errors import (
    CorruptCheckpointError,
    Error,
    InvalidArgumentError,
    NotFoundError,
    OutOfCapacityError,
)

NUMBERED_SHARD = re.compile(r"(?P<stem>.*)-(?P<index>\d+)-of-(?P<count>\d+)(?P<suffix>\.\w+)")

# The characters that would leave the folder, hide a file, or be lost from a path.
_UNSAFE = re.compile(r"[%\\\x00-\x1f\x7f]|^[/._]|(?<=/)[/._]|/\Z")


def damaged(file: object, problem: str) -> CorruptCheckpointError:
    return CorruptCheckpointError(f"{file}: {problem}")


def missing(file: object, reason: str = "") -> NotFoundError:
    return NotFoundError(f"{file} is missing" + (f": {reason}" if reason else ""))


def reason(error: Exception) -> str:
    """What went wrong in reading a structure, such as parsed JSON."""
    return f"{error} is missing" if isinstance(error, KeyError) else str(error)


@contextlib.contextmanager
def system_errors(path: object) -> Iterator[None]:
    """Turns the operating system's errors into embank's. `path` is named if they name no file."""
    try:
        yield
    except Error:
        raise
    except OSError as error:
        kind: type[Error] = InvalidArgumentError
        if error.errno == errno.ENOENT:
            kind = NotFoundError
        elif error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            kind = OutOfCapacityError
        raise kind(f"{error.filename or path}: {error.strerror or error}") from None


def import_optional(module: str, extra: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise InvalidArgumentError(
            f"this needs {module} ({error}): pip install 'embank[{extra}]'"
        ) from None


def to_file_name(name: str) -> str:
    """A path that stays inside its folder. Slashes make subfolders. `unquote` undoes it."""
    return _UNSAFE.sub(lambda unsafe: f"%{ord(unsafe[0]):02X}", name)


def stem_of(path: Path) -> str:
    """Also works for ".". Links are not followed, since a target's name may be only a hash."""
    return Path(os.path.abspath(path)).stem


def files_below(folder: Path, suffix: str) -> list[Path]:
    """The files with this suffix at any depth, in natural order. Hidden ones are left out."""
    found = []
    for parent, folders, files in os.walk(folder, onerror=_raise, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "_"))]
        found += [Path(parent, name) for name in files if not name.startswith(".")]
    return sorted((path for path in found if path.suffix.lower() == suffix), key=natural_order)


def _raise(error: OSError) -> None:
    raise error


def natural_order(name: object) -> list[Any]:
    pieces = re.split(r"([0-9]+)", str(name))
    return [int(piece) if index % 2 else piece for index, piece in enumerate(pieces)]


def check_numbered_shards(files: Iterable[Path]) -> None:
    """Raises if a series like `NAME-00001-of-00003.SUFFIX` has a gap. It may start at 0 or 1."""
    groups: dict[tuple[Path, str, str, str], list[str]] = {}
    for file in files:
        if match := NUMBERED_SHARD.fullmatch(file.name):
            group = (file.parent, match["stem"], match["count"], match["suffix"])
            groups.setdefault(group, []).append(match["index"])
    for (folder, stem, count, suffix), indexes in groups.items():
        present, digits = set(map(int, indexes)), min(map(len, indexes))
        first = 0 if 0 in present or (suffix != ".safetensors" and int(count) not in present) else 1
        for index in range(first, first + int(count)):
            if index not in present:
                raise missing(folder / f"{stem}-{index:0{digits}}-of-{count}{suffix}")
