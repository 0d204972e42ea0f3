"""The reference checkpoints import to the right values, and imported tables train on."""

import numpy as np
import pytest

import embank
from checks import assert_close, noise
from formats import (
    CASES,
    SOURCES,
    assert_same,
    case,
    contents,
    expected,
    exported,
    imported,
    matrix,
    refusal,
    train,
)
from support import run_embank


@pytest.mark.parametrize("format", SOURCES)
def test_a_fixture_has_the_expected_bits(format, tmp_path):
    report = embank.import_checkpoint(format, case(format), tmp_path / "in")
    assert_same(contents(tmp_path / "in"), expected(format))
    assert report.warnings == []
    with embank.Checkpoint(report) as view:
        view.verify()
        assert view.version == report.version == (1 if format == "dlrm" else 100)
        assert view.tables() == report.tables


@pytest.mark.parametrize("format", SOURCES)
def test_the_expected_arrays_import_as_what_they_describe(format, tmp_path):
    report = imported("npy", CASES / format / "expected.npz", tmp_path / "in")
    assert_same(contents(report), expected(format))


@pytest.mark.parametrize("source", SOURCES)
@pytest.mark.parametrize("through", ["npy", "safetensors", "parquet"])
def test_a_fixture_survives_another_format(source, through, tmp_path):
    first = imported(source, case(source), tmp_path / "first")
    assert exported(through, first, tmp_path / "out").warnings == []
    second = imported(through, tmp_path / "out", tmp_path / "second")
    assert_same(contents(second), expected(source))
    assert second.version == first.version


def test_a_table_without_slots_takes_the_optimizer_that_is_asked_for(tmp_path):
    rows, grads = noise(1, 5, 4), noise(2, 2, 4)
    np.save(tmp_path / "users.npy", rows)
    first = imported("npy", tmp_path / "users.npy", tmp_path / "in")
    after = train(
        first, tmp_path / "data", "users", [1, 3], grads, optimizer=embank.Adagrad(lr=0.5)
    )
    rows[[1, 3]] -= 0.5 * np.sign(grads)
    assert_close(contents(after)["users/rows"], rows)
    assert_close(contents(after)["users/slots/accumulator"][[1, 3]], grads**2)


def test_a_node_serves_and_a_store_loads_an_import(tmp_path, serve, connect):
    report = imported("tensorflow", case("tensorflow"), tmp_path / "in")
    wanted = expected("tensorflow")
    assert run_embank("verify", tmp_path / "in").returncode == 0
    with embank.open() as loading:
        loading.load(report)
        for store in (loading, connect(serve(flags=["--restore", tmp_path / "in"]))):
            got = store.table("item_embedding").retrieve(np.arange(100))
            np.testing.assert_array_equal(got.rows, wanted["item_embedding/rows"])
            np.testing.assert_array_equal(got.slots["v"], wanted["item_embedding/slots/v"])
            assert store.table("item_embedding").steps == 100


def test_options_override_the_reading(tmp_path):
    wanted = expected("tensorflow")
    report = imported(
        "tensorflow",
        case("tensorflow"),
        tmp_path / "in",
        tables="mlp/*",
        rename={"item_embedding": "items"},
        slots=False,
        steps=7,
        version=9,
    )
    tables = matrix("items", wanted["item_embedding/rows"])
    assert_same(contents(report), tables | matrix("mlp/kernel", wanted["dense/mlp/kernel"]))
    with embank.Checkpoint(report) as view:
        assert (view.version, view.table("items").steps) == (9, 7)


def test_a_table_can_be_dense_or_be_skipped(tmp_path):
    report = imported(
        "dlrm", case("dlrm"), tmp_path / "in", dense="feature_1_3", skip=["*_8", "top*"]
    )
    assert report.tables == ["feature_0_10"]
    assert [name for name in report.dense if "bottom" not in name] == ["feature_1_3"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"tables": "nothing"}, ["'nothing'", "feature_0_10"]),
        ({"tables": "top_mlp/layer_0/bias"}, ["no matrix"]),
        ({"skip": "nothing"}, ["'nothing'"]),
        ({"skip": "*"}, ["nothing to import"]),
        ({"rename": {"nothing": "a"}}, ["'nothing'"]),
        ({"rename": {"feature_1_3": "feature_2_8"}}, ["two tables"]),
        ({"rename": {"feature_1_3": "x" * 256}}, ["255"]),
        ({"dtype": "int8"}, ["dtype"]),
        ({"steps": -1}, ["steps"]),
        ({"columns": "a"}, ["columns", "dlrm"]),
    ],
)
def test_a_wrong_option_is_refused(options, words, tmp_path):
    with refusal(tmp_path, *words):
        imported("dlrm", case("dlrm"), tmp_path / "in", **options)


@pytest.mark.parametrize("format", embank.formats.FORMATS)
def test_an_absent_or_empty_source_is_refused(format, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "file").touch()
    for name in ("absent", "folder", "file"):
        with refusal(tmp_path, tmp_path / name):
            imported(format, tmp_path / name, tmp_path / "new" / "in")


def test_an_import_does_not_join_other_checkpoints(tmp_path):
    imported("dlrm", case("dlrm"), tmp_path / "in")
    with refusal(tmp_path, tmp_path / "in"):
        imported("elasticdl", case("elasticdl"), tmp_path / "in")
    assert_same(contents(tmp_path / "in"), expected("dlrm"))
