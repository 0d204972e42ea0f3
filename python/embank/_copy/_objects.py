"""An fsspec file system, behind the calls of storage/fs/file_system.h.

A copy writes under names that end in ".partial", and renames them when they are whole. An object
store cannot rename, so everything is written at its final name:

- A file appears only when its upload ends, so its rename has nothing left to do.
- A directory is partial while an object with the directory's name and ".partial" lies beside it.
  Listings then show only that name. The manifest is the last file to come and the first to go, so
  a reader that knows nothing of this marker still finds no half of a checkpoint.
"""

import contextlib
import posixpath
import re
from typing import Any

from fsspec.spec import AbstractBufferedFile

from embank._copy._lease import Lease

_PARTIAL = ".partial"
_MANIFEST = "manifest.json"
_PARTIAL_DIRECTORY = re.compile(r"\d+-v\d+\.partial")
_UPLOAD_BYTES = 16 << 20  # Each upload holds this much, and sends it as one part.


def _is_partial_directory(path: str) -> bool:
    return bool(_PARTIAL_DIRECTORY.fullmatch(posixpath.basename(path)))


def _stored(path: str) -> str:
    """Where a file or a directory really lies."""
    directory, name = posixpath.split(path)
    if _is_partial_directory(directory):
        return f"{directory.removesuffix(_PARTIAL)}/{name.removesuffix(_PARTIAL)}"
    return path.removesuffix(_PARTIAL)


class Upload:
    """One file that is being written. If it is closed before `finish`, it is given up."""

    def __init__(self, file: Any) -> None:
        self._file = file

    def write(self, piece: bytes) -> None:
        self._file.write(piece)

    def finish(self) -> None:
        if self._file is not None:
            self._file.close()
            self._file = None

    def close(self) -> None:
        if isinstance(self._file, AbstractBufferedFile):
            self._file.discard()
            self._file.closed = True  # Or the file's finalizer would upload what it holds.


class ObjectFiles:
    """The files at `url`, and beside it. Safe for many threads."""

    def __init__(self, fs: Any, root: str) -> None:
        self._fs = fs
        self.url: str = fs.unstrip_protocol(root.rstrip("/"))  # Without any password.
        self._lease: Lease | None = None

    def size(self, path: str) -> int:
        return int(self._fs.size(_stored(path)))

    def read(self, path: str, offset: int, size: int) -> bytes:
        return bytes(self._fs.cat_file(_stored(path), start=offset, end=offset + size))

    def names(self, directory: str) -> list[str]:
        names = self._entries(_stored(directory) if _is_partial_directory(directory) else directory)
        return sorted(name for name in names if name + _PARTIAL not in names)

    def create(self, path: str) -> Upload:
        return Upload(self._fs.open(_stored(path), "wb", block_size=_UPLOAD_BYTES))

    def make_directory(self, path: str) -> None:
        if _is_partial_directory(path):
            self._fs.pipe_file(path, b"This checkpoint is being copied or deleted.\n")
            path = _stored(path)
            self._abort_uploads(path)
        self._fs.makedirs(path, exist_ok=True)

    def rename(self, old: str, new: str) -> None:
        if _is_partial_directory(old):
            self._fs.rm_file(old)
        elif _is_partial_directory(new):
            self.make_directory(new)
            self._fs.rm_file(f"{old}/{_MANIFEST}")

    def remove(self, path: str) -> None:
        if _is_partial_directory(path):
            self._abort_uploads(_stored(path))
            self._remove_empty(_stored(path))
            self._fs.rm_file(path)
        elif not path.endswith(_PARTIAL):  # Such a name stands for the file that it would replace.
            self._fs.rm_file(_stored(path))

    def lock(self, path: str) -> Lease | None:
        """Gives None if another copy has the lock. Call it again until it gives one."""
        self._lease = self._lease or Lease(self._fs, path, self._entries)
        return self._lease if self._lease.try_to_take() else None

    def _entries(self, directory: str) -> set[str]:
        self._fs.invalidate_cache()
        own = self._fs._strip_protocol(directory).strip("/")
        with contextlib.suppress(FileNotFoundError, NotADirectoryError):
            paths = (path.strip("/") for path in self._fs.ls(directory, detail=False))
            return {posixpath.basename(path) for path in paths if path != own}
        return set()

    def _remove_empty(self, directory: str) -> None:
        """Most object stores have no directories. Where one stays, it would look like damage."""
        if posixpath.basename(directory) not in self._entries(posixpath.dirname(directory)):
            return
        if "s3" in self._fs.protocol:  # There, rmdir is for buckets.
            bucket, key, _ = self._fs.split_path(directory)
            self._fs.call_s3("delete_object", Bucket=bucket, Key=f"{key}/")
        else:
            self._fs.rmdir(directory)

    def _abort_uploads(self, directory: str) -> None:
        """S3 keeps the parts of an upload that was killed, unseen and billed, until it is told."""
        if "s3" not in self._fs.protocol:
            return
        bucket, prefix, _ = self._fs.split_path(directory)
        # These calls need rights of their own, which a copy can do without.
        with contextlib.suppress(PermissionError, FileNotFoundError):
            found = self._fs.call_s3("list_multipart_uploads", Bucket=bucket, Prefix=f"{prefix}/")
            for upload in found.get("Uploads", []):
                self._fs.abort_mpu(bucket, upload["Key"], upload["UploadId"])
