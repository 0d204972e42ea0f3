"""Single .npy files, also inside .npz archives."""

import contextlib
import io
import re
import shutil
import tempfile
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO

import numpy as np
from numpy.lib import format as npy_format

from embank.errors import InvalidArgumentError
from embank.formats._dtypes import Array, storage
from embank.formats._files import damaged, missing
from embank.formats._tensors import FileTensor, Tensor, bytes_of, joined

CHUNK = re.compile(r"(.+)_part([0-9]+)", re.DOTALL)


class NotNumbersError(InvalidArgumentError):
    """The array is sound, but holds texts, dates or records."""


class NpyTensor(FileTensor):
    def __init__(self, file: object, stream: IO[bytes], size: int) -> None:
        try:
            major, _ = npy_format.read_magic(stream)
            if major not in (1, 2, 3):
                raise ValueError(f"its format version is {major}")
            header = (
                npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
            )
            shape, fortran_order, dtype = header(stream)
        except (ValueError, TypeError, SyntaxError, tokenize.TokenError) as error:
            raise damaged(file, f"it is no .npy file, or is cut short: {error}") from None
        if dtype.hasobject:
            raise InvalidArgumentError(
                f"{file}: it holds pickled objects, and loading them could run any code. "
                f"Save an array of numbers instead"
            )
        if dtype.kind not in "biufc":
            raise NotNumbersError(f"{file}: it holds {dtype}, not numbers")
        super().__init__(file, dtype.name, shape, stream.tell())
        self.column_major = fortran_order and len(shape) > 1
        self.big_endian = not dtype.isnative
        self.check_size(size)
        if surplus := size - self.offset - self.bytes:
            raise damaged(file, f"{surplus:,} bytes follow its array of the shape {self.shape}")


def read_npy(path: Path) -> Tensor:
    with path.open("rb") as stream:
        return NpyTensor(path, stream, path.stat().st_size)


class ArchivedTensor(NpyTensor):
    def __init__(self, archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> None:
        self._archive, self._member = archive, member
        file = f"{archive.filename}, {member.filename}"
        with zip_errors(file), archive.open(member) as stream:
            super().__init__(file, stream, member.file_size)

    def open(self) -> IO[bytes]:
        with zip_errors(self.file):
            stream = self._archive.open(self._member)
            if not self.column_major:
                stream.read(self.offset)  # A seek would turn the checksum off.
                return stream
            # Its rows are read by jumping back and forth, which a compressed stream cannot.
            copy = tempfile.TemporaryFile()  # noqa: SIM115
            with stream:
                shutil.copyfileobj(stream, copy)
            return copy

    def fill(self, stream: IO[bytes], position: int, out: Array) -> None:
        with zip_errors(self.file):
            super().fill(stream, position, out)


@contextlib.contextmanager
def zip_errors(file: object) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError, UnicodeError) as error:
        raise damaged(file, f"the archive is damaged or cut short: {error}") from None


def join_chunks(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """`NAME_part0`, `NAME_part1` and so on become `NAME`."""
    groups: dict[str, dict[int, Tensor]] = {}
    for key, tensor in tensors.items():
        chunk = CHUNK.fullmatch(key)
        name, number = (chunk[1], int(chunk[2])) if chunk else (key, 0)
        group = groups.setdefault(name, {})
        if number in group or (chunk and name in tensors):
            other = group.get(number) or tensors[name]
            raise damaged(tensor.file, f"{other.file} has the same rows of {name!r}")
        group[number] = tensor
    for name, group in groups.items():
        for number in range(len(group)):
            if number not in group:
                last = Path(group[max(group)].file)
                absent = last.with_name(f"{Path(name).name}_part{number}.npy")
                raise missing(absent, f"{last.name} is there")
    return {name: joined([group[n] for n in sorted(group)]) for name, group in groups.items()}


def npy_header(dtype: str, shape: Sequence[int], big_endian: bool = False) -> bytes:
    descr = npy_format.dtype_to_descr(storage(dtype).newbyteorder(">" if big_endian else "<"))
    header = io.BytesIO()
    npy_format.write_array_header_1_0(
        header, {"descr": descr, "fortran_order": False, "shape": tuple(shape)}
    )
    return header.getvalue()


def start_npy(path: Path, dtype: str, shape: Sequence[int]) -> FileTensor:
    """Writes the header, and gives the tensor that is still to be written after it."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileTensor(path, dtype, shape, path.write_bytes(npy_header(dtype, shape)))


def npy_bytes(values: Array, big_endian: bool = False) -> bytes:
    data = bytes_of(np.asarray(values.byteswap() if big_endian else values))
    return npy_header(values.dtype.name, values.shape, big_endian) + data
