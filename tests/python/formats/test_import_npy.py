"""NumPy's files in their ordinary variety, and broken."""

import itertools
import zipfile

import numpy as np
import pytest

import embank
from checks import noise
from formats import ODD_IDS, assert_same, contents, cut, exported, imported, matrix, refusal
from support import shared_file

SAMPLE_TABLES = [
    "65x65-float16",
    *(f"data_float{n}order" for n in ("32_2x3_c", "32_2x3_f", "64_2x3_c")),
]
SAMPLE_OTHERS = [
    *("array", "data_float32_scalar_corder", "data_uint64_6x1_corder"),
    *("example_f64_big_endian_fortran", "linspace", "nans_inf"),
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("embank.formats._tensors.BLOCK_BYTES", 200)
    monkeypatch.setattr("embank.formats._importing._duplicate_ids._IDS_IN_MEMORY", 16)


@pytest.mark.parametrize("name", SAMPLE_TABLES + SAMPLE_OTHERS)
def test_a_real_file_comes_in_and_goes_out_unchanged(name, tmp_path):
    file = shared_file(f"data/npy/{name}.npy")
    report = imported("npy", file, tmp_path / "in")
    if name in SAMPLE_TABLES:
        assert_same(contents(report), matrix(name, np.load(file)))
    else:
        assert report.tables == []
        np.testing.assert_array_equal(embank.formats.other_tensors(report)[name], np.load(file))
    exported("npy", report, tmp_path / "out.npy")
    assert_same({name: np.load(tmp_path / "out.npy")}, {name: np.load(file)})


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_any_order_and_float_is_read(save, tmp_path):
    rows = noise(1, 37, 5).astype(np.float16)
    dtypes = ["<f2", ">f2", "<f4", ">f4", "<f8", ">f8"]
    for number, (order, dtype) in enumerate(itertools.product("CF", dtypes)):
        with (tmp_path / "arr_0").open("wb") as file:
            save(file, np.array(rows, dtype, order=order))
        report = imported("npy", tmp_path / "arr_0", tmp_path / str(number))
        assert_same(contents(report), matrix("arr_0", rows))
        assert report.warnings == []


def test_other_tensors_are_exported_unchanged(tmp_path):
    arrays = {
        "counts": np.array([[2**62 + 1, -1]]),
        "flags": np.array([True, False]),
        "cube": np.asfortranarray(noise(1, 2, 3, 4).astype(">f8") / 3),
        "half": noise(2, 3).astype(np.float16),
        "odd": np.array([np.nan, -np.inf, -0.0], np.float32),
        "huge": np.array(1e300),
        "mask": np.triu(np.full((3, 3), -np.inf, np.float32)),
        "none": np.zeros((2, 0, 3), np.float32),
        "wave": np.array([1 + 2j]),
        "users": noise(3, 4, 2).astype(np.float64) / 3,
        "n" * 300: noise(4, 2),
    }
    np.savez(tmp_path / "all.npz", **arrays)
    report = imported("npy", tmp_path / "all.npz", tmp_path / "in")
    assert (report.tables, report.dense) == (["users"], ["cube", "half"])
    assert report.warnings == ["table 'users': its float64 values are rounded to float32"]
    exported("npy", report, tmp_path / "out.npz")
    assert_same(dict(np.load(tmp_path / "out.npz")), arrays)


@pytest.mark.parametrize(
    "names",
    [("t/ids", "t/rows"), ("t_ids", "t_embeddings"), ("t.keys", "t.values"), ("ids", "rows")],
)
def test_ids_beside_rows_key_them(names, tmp_path):
    rows = noise(1, 6, 2)
    ids = ODD_IDS.view(np.uint64).reshape(-1, 1)
    np.savez(tmp_path / "t.npz", **dict(zip(names, (ids[::-1], rows[::-1]), strict=True)))
    report = imported("npy", tmp_path / "t.npz", tmp_path / "in")
    assert_same(contents(report), {"t/ids": ODD_IDS, "t/rows": rows})
    exported("npy", report, tmp_path / "out.npz")
    assert_same(dict(np.load(tmp_path / "out.npz")), dict(np.load(tmp_path / "t.npz")))


@pytest.mark.parametrize("source", ["t.npy", "."])
def test_ids_can_come_from_any_file(source, tmp_path):
    np.save(tmp_path / "t.npy", noise(1, 6, 2))
    np.save(tmp_path / "who.npy", ODD_IDS)
    report = imported("npy", tmp_path / source, tmp_path / "in", ids=tmp_path / "who.npy")
    assert_same(contents(report), {"t/ids": ODD_IDS, "t/rows": noise(1, 6, 2)})
    assert report.kept == []


@pytest.mark.parametrize("count", [6, 100])
def test_a_repeated_id_is_refused(count, tmp_path):
    ids = np.random.default_rng(1).permutation(count) * 1000
    np.savez(tmp_path / "t.npz", ids=ids, rows=noise(1, count, 2))
    assert len(contents(imported("npy", tmp_path / "t.npz", tmp_path / "good"))["t/ids"]) == count
    ids[-1] = ids[0]
    np.savez(tmp_path / "t.npz", ids=ids, rows=noise(1, count, 2))
    with refusal(tmp_path, "t.npz", f"id {ids[0]} twice"):
        imported("npy", tmp_path / "t.npz", tmp_path / "in")


@pytest.mark.parametrize(
    ("ids", "words"),
    [
        (np.arange(5), "5 rows"),
        (np.arange(6.0), "integers"),
        (np.array([*"abcdef"]), "not numbers"),
    ],
)
def test_ids_that_do_not_fit_are_refused(ids, words, tmp_path):
    np.savez(tmp_path / "t.npz", ids=ids, rows=noise(1, 6, 2))
    with refusal(tmp_path, "t.npz", words):
        imported("npy", tmp_path / "t.npz", tmp_path / "in")


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("format", ["npy", "dlrm"])
def test_a_pickle_is_refused_and_not_run(format, tmp_path):
    np.save(tmp_path / "feature_0_2_part0.npy", noise(1, 2, 2))
    np.save(tmp_path / "trap_part0.npy", np.array([Trap(tmp_path / "sprung")]))
    with refusal(tmp_path, "trap_part0.npy", "pickled"):
        imported(format, tmp_path, tmp_path / "in")


def test_texts_are_left_out_and_a_pickle_can_be_skipped(tmp_path):
    np.savez(tmp_path / "t.npz", t=noise(1, 2, 2), words=["a", "b"], config={"a": 1})
    report = imported("npy", tmp_path / "t.npz", tmp_path / "in", skip="config")
    assert report.tables == ["t"]
    assert ["words.npy" in warning for warning in report.warnings] == [True]


@pytest.mark.parametrize("save", [np.save, np.savez_compressed])
def test_a_file_cut_anywhere_is_refused(save, tmp_path):
    file = tmp_path / "users.bin"
    with file.open("wb") as stream:
        save(stream, noise(1, 3, 2))
    for size in reversed(range(file.stat().st_size)):
        cut(file, size)
        with refusal(tmp_path, file):
            imported("npy", file, tmp_path / "in")


def test_a_second_array_in_a_file_is_not_dropped_in_silence(tmp_path):
    with (tmp_path / "t.npy").open("wb") as stream:
        np.save(stream, noise(1, 3, 2))
        np.save(stream, noise(2, 3, 2))
    with refusal(tmp_path, "t.npy", "bytes follow"):
        imported("npy", tmp_path / "t.npy", tmp_path / "in")


def test_damage_inside_an_archive_is_found(tmp_path):
    file = tmp_path / "t.npz"
    np.savez(file, t=np.ones((3000, 4), np.float32), emb=np.ones((3000, 4), np.float32))
    with zipfile.ZipFile(file) as archive:
        position = archive.getinfo("emb.npy").header_offset + 30_000
    data = bytearray(file.read_bytes())
    data[position] ^= 1
    file.write_bytes(data)
    with refusal(tmp_path, "t.npz", "emb.npy"):
        imported("npy", file, tmp_path / "in")


@pytest.mark.parametrize(("value", "dtype"), [(np.nan, None), (1e300, None), (1e6, "float16")])
def test_a_value_that_no_table_holds_is_refused(value, dtype, tmp_path):
    rows = np.ones((40, 2))
    rows[33, 1] = value
    np.save(tmp_path / "t.npy", rows)
    with refusal(tmp_path, "t.npy", "33"):
        imported("npy", tmp_path / "t.npy", tmp_path / "new" / "in", dtype=dtype)


def test_ids_that_no_table_takes_are_pointed_out(tmp_path):
    np.savez(tmp_path / "t.npz", item_ids=ODD_IDS, factors=noise(1, 6, 2))
    (warning,) = imported("npy", tmp_path / "t.npz", tmp_path / "in").warnings
    assert "'item_ids'" in warning
    assert imported("npy", tmp_path / "t.npz", tmp_path / "keyed", ids="item_ids").warnings == []


def test_one_of_two_matrices_beside_ids_can_be_skipped(tmp_path):
    np.savez(tmp_path / "t.npz", ids=ODD_IDS, embeddings=noise(1, 6, 2), weights=noise(2, 6, 2))
    with refusal(tmp_path, "'embeddings' and 'weights'", "--skip"):
        imported("npy", tmp_path / "t.npz", tmp_path / "in")
    for seed, skip in enumerate(["weights", "embeddings"], 1):
        report = imported("npy", tmp_path / "t.npz", tmp_path / skip, skip=skip)
        assert_same(contents(report), {"t/ids": ODD_IDS, "t/rows": noise(seed, 6, 2)})


def test_a_tables_ids_and_slots_can_be_skipped(tmp_path):
    rows = noise(1, 6, 2)
    np.savez(tmp_path / "t.npz", **{"t/ids": [5], "t/rows": rows, "t/slots/momentum": rows})
    report = imported("npy", tmp_path / "t.npz", tmp_path / "in", skip=["t/ids", "*/slots/*"])
    assert_same(contents(report), matrix("t", rows))
    assert (report.kept, len(report.warnings)) == ([], 1)


def test_the_file_of_the_ids_is_found_in_the_source(tmp_path):
    np.save(tmp_path / "t.npy", noise(1, 6, 2))
    np.save(tmp_path / "who.npy", ODD_IDS)
    report = imported("npy", tmp_path, tmp_path / "in", ids="who.npy")
    assert_same(contents(report), {"t/ids": ODD_IDS, "t/rows": noise(1, 6, 2)})


@pytest.mark.parametrize("first", [0, 1])
def test_numbered_shards_are_joined_and_a_missing_one_is_named(first, tmp_path):
    rows = noise(1, 12, 2)
    for number, row in enumerate(rows, first):
        np.save(tmp_path / f"t-{number}-of-12.npy", [row])
    assert_same(contents(imported("npy", tmp_path, tmp_path / "all")), matrix("t", rows))
    (tmp_path / "t-11-of-12.npy").unlink()
    with refusal(tmp_path, "t-11-of-12.npy"):
        imported("npy", tmp_path, tmp_path / "in")


def test_a_table_is_named_by_a_link_and_not_by_its_target(tmp_path):
    np.savez(tmp_path / "3f9a.npz", ids=ODD_IDS, rows=noise(1, 6, 2))
    (tmp_path / "users.npz").symlink_to("3f9a.npz")
    assert imported("npy", tmp_path / "users.npz", tmp_path / "in").tables == ["users"]


def test_ids_given_for_one_table_do_not_replace_anothers(tmp_path):
    rows = noise(1, 6, 2)
    np.savez(tmp_path / "t.npz", a_ids=np.arange(6), a_rows=rows, who=ODD_IDS, t=rows)
    report = imported("npy", tmp_path / "t.npz", tmp_path / "in", ids="who")
    assert_same(contents(report), matrix("a", rows) | {"t/ids": ODD_IDS, "t/rows": rows})
