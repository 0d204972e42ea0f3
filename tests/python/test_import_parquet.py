"""Parquet as Arrow, pandas and Spark write it."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import embank
from checks import noise
from formats import (
    ODD_IDS,
    assert_same,
    checkpoint_of,
    contents,
    cut,
    exported,
    imported,
    matrix,
    refusal,
)

ROWS = noise(1, 6, 3).astype(np.float16).astype(np.float32)
KEYED = {"t/ids": ODD_IDS, "t/rows": ROWS}


def lists(kind=None):
    return pa.array(ROWS.tolist()).cast(kind or pa.list_(pa.float32()))


def read(tmp_path, columns, /, **options):
    pq.write_table(pa.table(columns), tmp_path / "t.parquet", row_group_size=4)
    return imported("parquet", tmp_path / "t.parquet", tmp_path / "in", **options)


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("embank.formats._tensors.BLOCK_BYTES", 60)


@pytest.mark.parametrize(
    "columns",
    [
        {"id": ODD_IDS, "embedding": lists()},
        {"features": lists(pa.list_(pa.float64())), "user_id": ODD_IDS.view(np.uint64)},
        {"who": ODD_IDS, "v": lists(pa.list_(pa.float16(), 3))},
        {"KEY": pa.array(ODD_IDS).dictionary_encode(), "x": lists(pa.large_list(pa.float32()))},
        {"movieId": ODD_IDS, **{str(number): ROWS[:, number] for number in range(3)}},
    ],
    ids=["list", "float64", "fixed float16", "large", "wide"],
)
def test_id_keyed_rows_in_any_spelling(columns, tmp_path):
    report = read(tmp_path, columns)
    assert_same(contents(report), KEYED)
    assert report.warnings == []


def test_without_ids_row_i_has_id_i(tmp_path):
    assert_same(contents(read(tmp_path, {"vector": lists()})), matrix("t", ROWS))


@pytest.mark.parametrize("index", [pd.Index(ODD_IDS), pd.RangeIndex(10, 22, 2), pd.RangeIndex(6)])
def test_the_index_of_a_data_frame_is_the_ids(index, tmp_path):
    pd.DataFrame(ROWS, index, columns=[*"xyz"]).to_parquet(tmp_path / "t.parquet")
    report = imported("parquet", tmp_path / "t.parquet", tmp_path / "in")
    assert_same(contents(report), {"t/ids": index.to_numpy(), "t/rows": ROWS})


def test_ambiguous_columns_must_be_chosen(tmp_path):
    columns = {
        "a": np.arange(6),
        "b": ODD_IDS,
        "x": lists(),
        "y": [[1.0]] * 6,
        "title": [*"abcdef"],
    }
    pq.write_table(pa.table(columns), tmp_path / "t.parquet")
    with refusal(tmp_path, "--ids", "'a', 'b'"):
        read(tmp_path, columns)
    with refusal(tmp_path, "--column", "'x', 'y'"):
        read(tmp_path, columns, ids="b")
    report = read(tmp_path, columns, ids="b", columns="x", skip="y")
    assert_same(contents(report), KEYED)
    assert "ids from the column b" in str(report)
    assert ["'a', 'title'" in warning for warning in report.warnings] == [True]


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"id": [1, None], "row": [[1.0], [2.0]]}, "row 1 of the column 'id' is null"),
        ({"id": [1, 2], "row": [[1.0], None]}, "row 1 of the column 'row' is null"),
        (
            {"id": [1, 2], "row": [[1.0, 2.0], [2.0, None]]},
            "row 1 of the column 'row' holds a null",
        ),
        ({"id": [1, 2, 3], "row": [[1.0, 2.0], [1.0], [1.0, 2.0, 3.0]]}, "row 1 of the column"),
        ({"id": ["a", "b"], "row": [[1.0], [2.0]]}, "hash_ids"),
        ({"id": [1.0, 2.0], "x": [1.0, 2.0]}, "must be integers"),
        ({"id": [5, 5], "row": [[1.0], [2.0]]}, "id 5 twice"),
        ({"id": [1, 2], "row": ["[1.0]", "[2.0]"]}, "no floats"),
    ],
)
def test_bad_columns_are_refused(columns, words, tmp_path):
    (tmp_path / "t.parquet").touch()
    with refusal(tmp_path, "t.parquet", words):
        read(tmp_path, columns)


@pytest.mark.parametrize("pattern", ["part-{:05}-c0de.snappy.parquet", "t-{:05}-of-00003.parquet"])
def test_the_parts_in_a_folder_are_one_table(pattern, tmp_path):
    folder = tmp_path / "t.parquet"
    folder.mkdir()
    (folder / "_SUCCESS").touch()
    table = pa.table({"id": ODD_IDS, "features": lists()})
    for number, part in enumerate([table[:0], table[:4], table[4:]]):
        pq.write_table(part, folder / pattern.format(number))
    assert_same(contents(imported("parquet", folder, tmp_path / "all")), KEYED)
    cut(folder / pattern.format(1), -5)
    with refusal(tmp_path, pattern.format(1)):
        imported("parquet", folder, tmp_path / "in")
    if "-of-" in pattern:
        (folder / pattern.format(1)).unlink()
        with refusal(tmp_path, pattern.format(1), "missing"):
            imported("parquet", folder, tmp_path / "in")


@pytest.mark.parametrize("dense", [None, {"bias": [1.0]}])
def test_arrow_reads_an_export(dense, tmp_path):
    path = checkpoint_of(tmp_path / "data", {"t": ODD_IDS}, dense, optimizer=embank.Adam())
    exported("parquet", path, tmp_path / "out.parquet")
    assert (tmp_path / "out.parquet").is_file() == (dense is None)
    got, wanted = pq.read_table(tmp_path / "out.parquet").sort_by("id").to_pydict(), contents(path)
    names = {"id": "t/ids", "row": "t/rows", "slots/m": "t/slots/m", "slots/v": "t/slots/v"}
    assert got == {column: wanted[name].tolist() for column, name in names.items()}


def test_damage_to_an_export_is_found(tmp_path):
    path = checkpoint_of(tmp_path / "data", {"t": np.arange(1000)})
    file = tmp_path / "out.parquet"
    exported("parquet", path, file)
    data = bytearray(file.read_bytes())
    data[15_000] ^= 1
    file.write_bytes(data)
    with refusal(tmp_path, file):
        imported("parquet", file, tmp_path / "in")
