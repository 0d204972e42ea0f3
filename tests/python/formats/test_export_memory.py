"""Importing and exporting stay in bounded memory, however large the table."""

import shutil
import time

import numpy as np
import pytest

import embank
from support import EMBANK, run_python

DIM = 16
ALL = ["npy", "safetensors", "parquet", "dlrm", "elasticdl", "tensorflow"]


def peak_bytes(*arguments):
    """The command's peak memory. A small parent starts it: a child inherits its parent's peak."""
    script = """
        import resource, subprocess, sys
        subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
        print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
    """
    start = time.monotonic()
    peak = 1024 * int(run_python(script, *EMBANK, *arguments, timeout=1800))
    print(*arguments[:2], f"{peak / 1e6:.0f} MB, {time.monotonic() - start:.0f} s", flush=True)
    return peak


def rows_of(ids):
    return (ids[:, None] % 1_000_003 * DIM + np.arange(DIM)).astype(np.float32)


def write_shuffled(folder, height):
    """A table whose ids are in no order, as training leaves them."""
    folder.mkdir()
    with (folder / "t.ids.npy").open("wb") as ids_file, (folder / "t.rows.npy").open("wb") as file:
        for stream, descr, shape in ((ids_file, "<i8", (height,)), (file, "<f4", (height, DIM))):
            header = {"descr": descr, "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(stream, header)
        for start in range(0, height, 1 << 18):
            ids = np.arange(start, start + (1 << 18)) * 40_503_217 % height
            ids.tofile(ids_file)
            rows_of(ids).tofile(file)


def assert_holds(checkpoint, height):
    seen = np.zeros(height, bool)
    with embank.Checkpoint(checkpoint) as view:
        for page in view.table("t").scan():
            assert np.array_equal(page.rows, rows_of(page.ids))
            seen[page.ids] = True
    assert seen.all()


def check_round_trips(folder, table_bytes, formats, limit):
    height = table_bytes // (4 * DIM)
    write_shuffled(folder / "source", height)
    peaks = {"import keyed npy": peak_bytes("import", "npy", folder / "source", folder / "first")}
    shutil.rmtree(folder / "source")
    for format in formats:
        out, again = folder / "trip" / ("t.npy" if format == "npy" else "t"), folder / "trip/again"
        peaks[f"export {format}"] = peak_bytes("export", format, folder / "first", out)
        peaks[f"import {format}"] = peak_bytes("import", format, out, again)
        assert_holds(again, height)
        shutil.rmtree(folder / "trip")
    shutil.rmtree(folder / "first")
    assert {step: peak for step, peak in peaks.items() if peak >= limit} == {}


def test_a_matrix_takes_less_memory_than_its_size(tmp_path):
    check_round_trips(tmp_path, 256 << 20, ["npy"], limit=256 << 20)


@pytest.mark.long
def test_4_gb_take_under_1_gb_in_every_format(tmp_path):
    check_round_trips(tmp_path, 4 << 30, ALL, limit=10**9)


@pytest.mark.long
def test_an_unsliced_tensorflow_variable_of_4_gb_takes_under_1_gb(tmp_path):
    script = """
        import sys, tensorflow as tf
        tf.train.Checkpoint(t=tf.Variable(tf.ones([1 << 24, 64]))).write(sys.argv[1])
    """
    run_python(script, tmp_path / "ckpt", timeout=1800)
    assert peak_bytes("import", "tensorflow", tmp_path / "ckpt", tmp_path / "in") < 10**9
    assert len(embank.Checkpoint(tmp_path / "in").table("t")) == 1 << 24
    shutil.rmtree(tmp_path)
