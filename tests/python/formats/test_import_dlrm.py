"""NVIDIA's DLRM layout: as files, as one fused table, and as the column slices of ranks."""

import numpy as np
import pytest

import embank
from checks import noise
from embank.formats import dlrm
from formats import (
    assert_same,
    case,
    checkpoint_of,
    contents,
    copy_of_case,
    cut,
    expected,
    exported,
    imported,
    matrix,
    refusal,
    train,
)

WANTED = expected("dlrm")
FUSED = np.concatenate([WANTED[f"feature_{name}/rows"] for name in ("0_10", "1_3", "2_8")])
DENSE = {name.removeprefix("dense/"): WANTED[name] for name in WANTED if "dense/" in name}


def files_in(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("fused", [None, "all"])
def test_an_export_gives_the_files_back(fused, tmp_path):
    report = imported("dlrm", case("dlrm"), tmp_path / "in", fused=fused)
    if fused:
        assert_same(
            {k: v for k, v in contents(report).items() if "dense/" not in k}, matrix("all", FUSED)
        )
    assert exported("dlrm", report, tmp_path / "out", chunk_rows=4).warnings == []
    assert files_in(tmp_path / "out") == files_in(case("dlrm"))


def test_chunks_have_nvidias_size_by_default(tmp_path):
    np.save(tmp_path / "feature_0_1048577.npy", noise(1, 2**20 + 1, 1).astype(np.float16))
    exported("dlrm", imported("dlrm", tmp_path, tmp_path / "in"), tmp_path / "out")
    chunks = [np.load(file) for file in sorted((tmp_path / "out").iterdir())]
    assert [(len(chunk), chunk.dtype) for chunk in chunks] == [(2**20, "<f2"), (1, "<f2")]


@pytest.mark.parametrize("format", ["dlrm", "npy"])
def test_many_chunks_are_in_the_order_of_their_numbers(format, tmp_path):
    rows = noise(1, 25, 2)
    for number in range(13):
        chunk = np.array(rows[2 * number :][:2], ">f8", order="F")
        np.save(tmp_path / f"feature_0_25_part{number}.npy", chunk)
    assert_same(contents(imported(format, tmp_path, tmp_path / "in")), matrix("feature_0_25", rows))


@pytest.mark.parametrize(
    "name", ["0_10_part0", "0_10_part1", "0_10_part2", "2_8_part1", "1_3_part0"]
)
def test_a_missing_chunk_is_named(name, tmp_path):
    folder = copy_of_case("dlrm", tmp_path)
    (folder / f"feature_{name}.npy").unlink()
    with refusal(tmp_path, f"feature_{name.replace('1_3', '1_*')}.npy"):
        imported("dlrm", folder, tmp_path / "in")


@pytest.mark.parametrize(
    "damage",
    [
        lambda file: cut(file, -1),
        lambda file: np.save(file, noise(1, 3, 4)),
        lambda file: np.save(file, noise(1, 4, 5)),
        lambda file: np.save(file, np.full((4, 4), np.inf, np.float32)),
    ],
    ids=["short", "fewer rows", "wider", "infinite"],
)
def test_a_bad_chunk_is_named(damage, tmp_path):
    folder = copy_of_case("dlrm", tmp_path)
    damage(folder / "feature_0_10_part1.npy")
    with refusal(tmp_path, "feature_0_10_part1.npy"):
        imported("dlrm", folder, tmp_path / "in")


@pytest.mark.parametrize("world_size", [1, 2, 4])
@pytest.mark.parametrize("source", ["files", "tables", "fused"])
def test_each_rank_loads_its_columns(source, world_size, tmp_path):
    path = case("dlrm")
    if source != "files":
        path = imported("dlrm", path, tmp_path / "in", fused="all" if source == "fused" else None)
    for rank, columns in enumerate(np.split(FUSED, world_size, axis=1)):
        weights = dlrm.load(path, rank, world_size)
        assert weights.offsets.tolist() == [0, 10, 13, 21]
        assert_same({"": weights.fused}, {"": columns})
        np.testing.assert_array_equal(weights.features["feature_1_3"], columns[10:13])
        assert_same(weights.dense, DENSE)


@pytest.mark.parametrize(
    "arguments",
    [
        lambda: ([dlrm.load(case("dlrm"), rank, 2) for rank in range(2)],),
        lambda: (np.split(FUSED, 4, axis=1), [0, 10, 13, 21], DENSE),
        lambda: (FUSED, [0, 10, 13], DENSE),
        lambda: (dlrm.load(case("dlrm")).features, None, DENSE),
    ],
    ids=["weights", "fused slices", "fused", "features"],
)
def test_slices_save_to_the_same_files_and_the_same_checkpoint(arguments, tmp_path):
    dlrm.save(tmp_path / "out", *arguments(), chunk_rows=4)
    assert files_in(tmp_path / "out") == files_in(case("dlrm"))
    assert_same(contents(dlrm.to_checkpoint(tmp_path / "in", *arguments())), WANTED)
    one = contents(dlrm.to_checkpoint(tmp_path / "one", *arguments(), fused="all"))
    np.testing.assert_array_equal(one["all/rows"], FUSED)


def test_slices_that_do_not_fit_are_refused(tmp_path):
    with refusal(tmp_path, "4 columns", "3 ranks"):
        dlrm.load(case("dlrm"), 0, 3)
    with refusal(tmp_path, "rank"):
        dlrm.load(case("dlrm"), 2, 2)
    with refusal(tmp_path, "rank 1"):
        dlrm.save(tmp_path / "out", [FUSED[:, :1], FUSED[:, 1:]], [0, 10])
    for offsets in (None, [], [1, 10], [0, 10, 5], [0, 22]):
        with refusal(tmp_path, "offsets"):
            dlrm.save(tmp_path / "out", FUSED, offsets)


def test_a_table_trained_here_is_cut_into_features(tmp_path):
    path = checkpoint_of(tmp_path / "data", {"all": [8, 0, 3]}, optimizer=embank.Adagrad())
    report = exported("dlrm", path, tmp_path / "out", sizes=[4, 6], chunk_rows=3)
    assert ["'accumulator'" in warning for warning in report.warnings] == [True]
    weights = dlrm.load(tmp_path / "out")
    assert list(weights.features) == ["feature_0_4", "feature_1_6"]
    with embank.Checkpoint(path) as view:
        np.testing.assert_array_equal(weights.fused, view.table("all").pull(np.arange(10)))
        np.testing.assert_array_equal(dlrm.load(view, 1, 3).fused, weights.fused[:9, 1:2])


def test_an_id_beyond_a_feature_is_not_dropped_in_silence(tmp_path):
    first = imported("dlrm", case("dlrm"), tmp_path / "in")
    path = train(first, tmp_path / "data", "feature_1_3", [3], noise(1, 1, 4))
    with refusal(tmp_path, "feature_1_3", "3 rows", "--rows"):
        exported("dlrm", path, tmp_path / "out")
    report = exported("dlrm", path, tmp_path / "out", rows={"feature_1_3": 3})
    assert report.warnings == ["table 'feature_1_3': 1 ids outside [0, 3) are left out"]
