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


def read_parts(tmp_path, frames):
    """`frames` is by the number of the part."""
    (tmp_path / "t").mkdir(exist_ok=True)
    for number, frame in frames.items():
        frame.to_parquet(tmp_path / f"t/part-{number}.parquet")
    return lambda **options: imported("parquet", tmp_path / "t", tmp_path / "in", **options)


def frame(index=None, **columns):
    return pd.DataFrame(ROWS, index, columns=[*"xyz"]).assign(**columns)


def test_the_columns_of_parts_are_matched_by_name(tmp_path):
    whole = frame(id=ODD_IDS)
    for change in ({"z": "w"}, {"id": "item_id"}):
        read = read_parts(tmp_path, {0: whole[:4], 1: whole[4:].rename(columns=change)})
        with refusal(tmp_path, "part-1.parquet", *map(repr, change.values())):
            read()
    read = read_parts(tmp_path, {0: whole[:4], 1: whole[4:][[*"zyx", "id"]]})
    assert_same(contents(read()), KEYED)


@pytest.mark.parametrize("restarts", [False, True])
def test_a_data_frame_can_be_cut_into_parts(restarts, tmp_path):
    rest = frame()[4:].reset_index(drop=True) if restarts else frame()[4:]
    assert_same(contents(read_parts(tmp_path, {0: frame()[:4], 1: rest})()), matrix("t", ROWS))


@pytest.mark.parametrize("start", [0, 1])
@pytest.mark.parametrize("ids", [None, "user"])
def test_a_named_range_index_beats_a_column_of_counts(start, ids, tmp_path):
    index = pd.RangeIndex(start, start + 6, name="user")
    report = read_parts(tmp_path, {0: frame(index, count=ODD_IDS)})(ids=ids)
    assert_same(contents(report), {"t/ids": index.to_numpy(), "t/rows": ROWS})


def test_an_unnamed_index_beside_integers_is_ambiguous(tmp_path):
    read = read_parts(tmp_path, {0: frame(ODD_IDS, count=np.arange(6))})
    with refusal(tmp_path, "--ids", "'count', '__index_level_0__'"):
        read()
    assert_same(contents(read(ids="__index_level_0__")), KEYED)


def test_a_gap_among_the_parts_is_named(tmp_path):
    with_ids, bare = frame(id=ODD_IDS), frame()[:3]
    read = read_parts(tmp_path, {0: bare, 2: bare})
    with refusal(tmp_path, "part 1,", "part-2.parquet"):
        read()
    (warning,) = read_parts(tmp_path, {0: with_ids[:3], 2: with_ids[3:]})().warnings
    assert "part 1" in warning


def test_partition_columns_are_not_dropped_in_silence(tmp_path):
    frame(user=ODD_IDS).to_parquet(tmp_path / "t", partition_cols=["user"])
    (warning,) = imported("parquet", tmp_path / "t", tmp_path / "in").warnings
    assert "partition columns 'user'" in warning


def test_ten_or_more_shards_need_no_padding(tmp_path):
    rows = noise(1, 12, 3)
    for number, row in enumerate(rows):
        pq.write_table(pa.table({"row": [row]}), tmp_path / f"t-{number}-of-12.parquet")
    assert_same(contents(imported("parquet", tmp_path, tmp_path / "in")), matrix("t", rows))


@pytest.mark.parametrize(
    "index", [pd.RangeIndex(4, 10), pd.Index([3] * 6, name="__null_dask_index__")]
)
def test_an_index_left_by_slicing_or_by_dask_is_passed_over(index, tmp_path):
    column = "user_id" if index.name else "who"
    assert_same(contents(read_parts(tmp_path, {0: frame(index, **{column: ODD_IDS})})()), KEYED)
