"""Finds an id that occurs twice, in bounded memory."""

import contextlib
import tempfile
from pathlib import Path

import numpy as np

from embank._arrays import Ids
from embank.formats._dtypes import Array
from embank.formats._files import damaged
from embank.formats._tensors import Tensor, bytes_of, grouped

_IDS_IN_MEMORY = 8 << 20
_MIXER = np.uint64(0x9E3779B97F4A7C15)


def as_int64(block: Array) -> Ids:
    """uint64 keeps its bit pattern."""
    return np.ascontiguousarray(block.reshape(-1), np.int64)


def check_distinct(ids: Tensor, table: str, scratch: Path) -> None:
    repeated = _a_repeated_id(ids, scratch)
    if repeated is None:
        return
    rows: list[int] = []
    start = 0
    for block in ids.blocks():
        rows += (start + np.flatnonzero(as_int64(block) == repeated)[:2]).tolist()
        start += len(block)
    first, second = ids.file_of(rows[0]), ids.file_of(rows[1])
    where = "twice" if first == second else f"that is also in {first}"
    raise damaged(second, f"table {table!r} has the id {repeated} {where}")


def _a_repeated_id(ids: Tensor, scratch: Path) -> int | None:
    if ids.height <= _IDS_IN_MEMORY:
        return _repeated_in(as_int64(ids.read()))
    # Equal ids go to the same file, and each file fits in memory.
    count = -(-ids.height // _IDS_IN_MEMORY)
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(tempfile.TemporaryFile(dir=scratch)) for _ in range(count)]
        for block in map(as_int64, ids.blocks()):
            if (repeated := _repeated_in(block)) is not None:
                return repeated
            buckets = ((block.view(np.uint64) * _MIXER) >> np.uint64(32)) % np.uint64(count)
            for bucket, (own,) in grouped(buckets.view(np.int64), count, [block]):
                files[bucket].write(bytes_of(own))
        for file in files:
            file.seek(0)
            if (repeated := _repeated_in(np.frombuffer(file.read(), np.int64))) is not None:
                return repeated
    return None


def _repeated_in(ids: Ids) -> int | None:
    ordered = np.sort(ids)
    repeated = ordered[1:][ordered[1:] == ordered[:-1]]
    return int(repeated[0]) if len(repeated) else None
