"""Output appears complete or not at all, and never replaces anything."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from embank.errors import InvalidArgumentError, OutOfCapacityError
from embank.formats._files import files_below

_WRITEBACK_BYTES = 4 << 20
_WRITEBACKS_IN_FLIGHT = 8


def require_free(path: Path) -> None:
    """Raises if `path` exists. An empty file or folder counts as free, as mktemp makes those."""
    if path.is_dir():
        taken = any(path.iterdir())
    else:  # A device or a pipe has no size either.
        taken = path.is_symlink() or (
            path.exists() and (not path.is_file() or path.stat().st_size > 0)
        )
    if taken:
        raise InvalidArgumentError(f"{path} exists: remove it, or export to another place")


def require_room(folder: Path, needed: int) -> None:
    if needed > (free := shutil.disk_usage(folder).free):
        raise OutOfCapacityError(
            f"the export needs {needed:,} bytes in {folder.parent}, which has {free:,} free"
        )


@contextlib.contextmanager
def staged_in(folder: Path) -> Iterator[Path]:
    """A hidden folder, whose entries move into `folder` at the end, in the order of their names."""
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(".partial", ".embank-", folder) as stage:
            yield Path(stage)
            _publish(Path(stage), folder)
    except BaseException:
        for path in created:
            with contextlib.suppress(OSError):
                path.rmdir()
        raise


@contextlib.contextmanager
def staged_file(path: Path) -> Iterator[Path]:
    if path.is_dir():
        raise InvalidArgumentError(f"{path} is a folder: give the name of a file")
    require_free(path)
    with staged_in(path.parent) as stage:
        yield stage / path.name


@contextlib.contextmanager
def staged_folder(path: Path, suffix: str) -> Iterator[Path]:
    """Refuses a folder that has files with `suffix`, since a reader would mix old and new."""
    if path.is_dir():
        if present := files_below(path, suffix):
            raise InvalidArgumentError(f"{path} already holds {present[0].name}: use a new folder")
        with staged_in(path) as stage:
            yield stage
    elif path.exists():
        raise InvalidArgumentError(f"{path} is a file, and this export needs a folder")
    else:
        with staged_in(path.parent) as stage:
            (stage / path.name).mkdir()
            yield stage / path.name


def start_writeback(descriptor: int, start: int, end: int) -> None:
    """Tells that a file which is written in order has grown from `start` to `end`.

    The disk then works meanwhile, and not only in the last fsync. Pages that it has taken leave
    the cache, so that an export uses the same few again, and pushes nothing else out.
    """
    if start // _WRITEBACK_BYTES != (whole := end // _WRITEBACK_BYTES):
        first = max(start // _WRITEBACK_BYTES - _WRITEBACKS_IN_FLIGHT, 0)
        span = (first * _WRITEBACK_BYTES, (whole - first) * _WRITEBACK_BYTES)
        with contextlib.suppress(OSError):  # It is only advice.
            os.posix_fadvise(descriptor, *span, os.POSIX_FADV_DONTNEED)


def _publish(stage: Path, folder: Path) -> None:
    for path in stage.rglob("*"):
        _sync(path)
    entries = sorted(path.name for path in stage.iterdir())
    for name in entries:
        require_free(folder / name)
    with contextlib.ExitStack() as undo:
        for name in entries:
            os.rename(stage / name, folder / name)
            undo.callback(os.rename, folder / name, stage / name)
        _sync(folder)
        undo.pop_all()


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
