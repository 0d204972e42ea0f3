"""Large records and checkpoints, which are written in slices and leave the page cache."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np
import pytest

import embank
from checks import exact_table, noise, ones, state
from data_directory import eventually, flip_bit, settings, used

MIB = 1 << 20


def cached_bytes(path):
    pages = np.zeros(-(-path.stat().st_size // mmap.PAGESIZE), np.uint8)
    mapped = np.memmap(path, mode="r")
    assert ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(mapped.size), pages.ctypes) == 0
    return int((pages & 1).sum()) * mmap.PAGESIZE


@pytest.fixture
def real_disk(tmp_path):
    probe = tmp_path / "probe"
    with probe.open("wb") as file:
        file.write(bytes(MIB))
        os.fsync(file)
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    if cached_bytes(probe) > 0:
        pytest.skip("this file system keeps its files in memory")


@pytest.mark.parametrize("durability", ["log", "fsync"])
def test_records_of_any_size_survive_a_crash(directory, durability):
    config = settings(storage={"durability": durability})
    store = directory.open(config)
    table = exact_table(store)
    # A row takes 16 bytes of a record, and one of more than 65,536 rows is written in slices.
    for rows in *range(65_515, 65_535), 1, 262_144, 600_001, 3:
        table.push(np.arange(rows), noise(rows, rows, 2))
    expected = state(store)
    directory.crash()
    assert state(directory.open(config)) == expected


def test_a_large_record_without_its_header_is_torn_at_the_end_and_damage_before(embedded):
    store = embedded.open()
    table = exact_table(store, dim=64)
    (log,) = embedded.logs()
    start = -(-used(log) // 8) * 8
    table.push(range(8000), ones(8000, 64))
    embedded.crash()
    data = log.read_bytes()
    header, decision = data.index(b"EMBR", start), data.rindex(b"EMBR")
    flip_bit(log, header)
    with pytest.raises(embank.Error, match=f"damaged at byte {header}"):
        embedded.open()
    log.write_bytes(data[:header] + bytes(40) + data[header + 40 : decision])
    with pytest.warns(UserWarning, match="not whole"):
        assert embedded.open().version == 1


@pytest.mark.usefixtures("real_disk")
def test_the_log_and_large_checkpoints_leave_the_page_cache(embedded):
    store = embedded.open(settings(node={"shards": 1}))
    table = exact_table(store, dim=256)
    for first in range(0, 24_000, 1000):
        table.push(range(first, first + 1000), ones(1000, 256))
    (log,) = embedded.logs()
    eventually(lambda: cached_bytes(log) < 6 * MIB)
    (rows,) = Path(store.checkpoint()).glob("table*")
    assert cached_bytes(rows) < rows.stat().st_size / 4
