"""A limit: how fast the disk of the temporary folder takes plain writes."""

import errno
import functools
import mmap
import os
import tempfile
import time

import numpy as np

WRITE_BYTES = 8 << 20


def _seconds_to_write(path: str, flags: int, block: mmap.mmap, writes: int) -> float:
    descriptor = os.open(path, os.O_WRONLY | flags)
    try:
        start = time.perf_counter()
        for _ in range(writes):
            if os.write(descriptor, block) != len(block):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), path)
        os.fdatasync(descriptor)
        return time.perf_counter() - start
    finally:
        os.close(descriptor)


@functools.cache
def bytes_a_second(tiny: bool) -> float:
    """The best of direct and buffered writes, with one sync at the end.

    Each kind goes over the file twice, so that the best pays for no new blocks or pages.
    """
    writes, times = 1 if tiny else 64, []
    with mmap.mmap(-1, WRITE_BYTES) as block, tempfile.NamedTemporaryFile() as file:
        block.write(np.random.default_rng(0).bytes(WRITE_BYTES))  # A disk may skip zeros.
        for flags in os.O_DIRECT, os.O_DIRECT, 0, 0:
            try:
                times.append(_seconds_to_write(file.name, flags, block, writes))
            except OSError as error:
                if not flags or error.errno != errno.EINVAL:  # Some file systems have no O_DIRECT.
                    raise
    return writes * WRITE_BYTES / min(times)
