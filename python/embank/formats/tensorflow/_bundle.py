"""Reads a TensorFlow checkpoint (a tensor bundle) a block at a time, with its checksums.

TensorFlow itself can only read a stored tensor whole, even to give a slice of it.
"""

import io
import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from embank.errors import InvalidArgumentError
from embank.formats._dtypes import STRING, Array
from embank.formats._files import damaged, import_optional, missing
from embank.formats._protobuf import DTYPES, parse, read_varint, shape_of, text_of
from embank.formats._report import Report
from embank.formats._tensors import Assembled, FileTensor, MemoryTensor, Shape, Tensor

_MAGIC = struct.pack("<Q", 0xDB4775248B80FB57)
_FOOTER_BYTES = 48


def checksum(data: bytes, so_far: int = 0) -> int:
    return int(import_optional("google_crc32c", "tensorflow").extend(so_far, data))


def _masked(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


class _CheckedTensor(FileTensor):
    def __init__(self, file: Path, name: str, entry: Any) -> None:
        super().__init__(file, DTYPES[entry.dtype], shape_of(entry), entry.offset)
        self._name, self._expected = name, entry.crc32c

    def split(self, bounds: Sequence[int]) -> Iterator[Array]:
        crc = 0
        for end, rows in zip(bounds[1:], super().split(bounds), strict=True):
            crc = checksum(rows.tobytes(), crc)
            if end == self.height and _masked(crc) != self._expected:
                raise damaged(self.file, f"{self._name!r} does not match its checksum")
            yield rows


class Bundle:
    """The tensors of a checkpoint by key. `sliced` has the keys of those saved in slices."""

    def __init__(self, prefix: Path, report: Report) -> None:
        self.prefix, self.index = prefix, Path(f"{prefix}.index")
        self.tensors: dict[str, Tensor] = {}
        self.sliced: set[str] = set()
        self._entries = dict(_table_entries(self.index.read_bytes(), self.index))
        header = parse("Header", self._entries.pop(b"", b""), self.index)
        if header.endianness:
            raise InvalidArgumentError(f"{self.index}: it was written on a big-endian machine")
        self.shards = header.num_shards
        for raw_key, value in self._entries.items():
            if raw_key.startswith(b"\0"):
                continue
            key, entry = text_of(raw_key, self.index), parse("Entry", value, self.index)
            if entry.dtype not in DTYPES:
                report.warn(f"left out: {key!r}, whose dtype {entry.dtype} is no number or text")
            elif entry.slices:
                self.tensors[key] = self._assembled(key, entry)
                self.sliced.add(key)
            else:
                self.tensors[key] = self._stored(key, entry)

    def _stored(self, key: str, entry: Any) -> Tensor:
        file = Path(f"{self.prefix}.data-{entry.shard_id:05}-of-{self.shards:05}")
        if not file.exists():
            raise missing(file, f"it has {key!r}")
        FileTensor(file, "uint8", [entry.size], entry.offset).check_size()
        if DTYPES[entry.dtype] == STRING:
            return MemoryTensor(file, STRING, _strings(file, key, entry))
        tensor = _CheckedTensor(file, key, entry)
        if tensor.bytes != entry.size:
            raise damaged(self.index, f"{key!r} has {entry.size:,} bytes for {tensor.shape}")
        return tensor

    def _assembled(self, key: str, entry: Any) -> Tensor:
        shape = shape_of(entry)
        pieces = []
        for part in entry.slices:
            extents = [(e.start, e.length if e.HasField("length") else -1) for e in part.extent]
            value = self._entries.get(_slice_key(key, extents))
            if value is None or len(extents) != len(shape):
                raise damaged(self.index, f"a slice of {key!r} is missing")
            piece = self._stored(key, parse("Entry", value, self.index))
            pieces.append((tuple(start for start, _ in extents), piece))
        if not _covers(shape, pieces):
            raise damaged(
                self.index, f"the slices of {key!r} do not cover {shape}: a shard is missing"
            )
        return Assembled(shape, pieces)


def _covers(shape: Shape, pieces: list[tuple[Shape, Tensor]]) -> bool:
    if any(
        len(piece.shape) != len(shape) or piece.dtype != pieces[0][1].dtype for _, piece in pieces
    ):
        return False
    starts = np.array([corner for corner, _ in pieces])
    ends = starts + [piece.shape for _, piece in pieces]
    overlap = any(
        (np.maximum(starts[:i], starts[i]) < np.minimum(ends[:i], ends[i])).all(axis=1).any()
        for i in range(len(pieces))
    )
    full = sum(math.prod(piece.shape) for _, piece in pieces) == math.prod(shape)
    return full and not overlap and bool((starts >= 0).all() and (ends <= shape).all())


def _slice_key(name: str, extents: list[tuple[int, int]]) -> bytes:
    head = b"\0" + name.encode().replace(b"\0", b"\0\xff") + bytes([0, 1, 1, len(extents)])
    return head + b"".join(map(_ordered, itertools.chain.from_iterable(extents)))


def _ordered(number: int) -> bytes:
    """TensorFlow's OrderedCode: n bytes start with n set bits, so they sort as the numbers do."""
    if number < 0:
        return b"\x7f"
    size = number.bit_length() // 7 + 1
    return (((1 << size) - 1) << (7 * size) | number).to_bytes(size, "big")


def _strings(file: Path, key: str, entry: Any) -> Array:
    """Reads a tensor of strings: their lengths, a checksum of those, and then their bytes."""
    shape = shape_of(entry)
    stream = io.BytesIO(FileTensor(file, "uint8", [entry.size], entry.offset).read().tobytes())
    lengths = [min(read_varint(stream, file), entry.size) for _ in range(math.prod(shape))]
    start = stream.tell()
    crc = checksum(stream.read(), checksum(np.array(lengths, "<u4").tobytes()))
    if _masked(crc) != entry.crc32c:
        raise damaged(file, f"{key!r} does not match its checksum")
    stream.seek(start + 4)
    return np.array([stream.read(length) for length in lengths], object).reshape(shape)


def _table_entries(data: bytes, file: Path) -> Iterator[tuple[bytes, bytes]]:
    """Yields the keys and values of the index file, which is in LevelDB's table format."""
    if len(data) < _FOOTER_BYTES or not data.endswith(_MAGIC):
        raise damaged(file, "it is cut short, or not the index of a TensorFlow V2 checkpoint")
    footer = io.BytesIO(data[-_FOOTER_BYTES:])
    _block(data, footer, file)  # The meta-index, which is empty.
    for _, handle in _block_entries(_block(data, footer, file), file):
        yield from _block_entries(_block(data, io.BytesIO(handle), file), file)


def _block(data: bytes, handle: io.BytesIO, file: Path) -> bytes:
    start = read_varint(handle, file)
    end = start + read_varint(handle, file)
    if data[end + 1 : end + 5] != struct.pack("<I", _masked(checksum(data[start : end + 1]))):
        raise damaged(file, "a block does not match its checksum")
    if data[end]:
        raise InvalidArgumentError(f"{file}: it is compressed, which embank cannot read")
    return data[start:end]


def _block_entries(block: bytes, file: Path) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 * (int.from_bytes(block[-4:], "little") + 1)  # Restart points follow.
    stream, key = io.BytesIO(block), b""
    while stream.tell() < end:
        shared, own, size = (min(read_varint(stream, file), len(block)) for _ in range(3))
        key = key[:shared] + stream.read(own)
        yield key, stream.read(size)
