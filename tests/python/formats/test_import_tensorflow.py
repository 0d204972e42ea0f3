"""TensorFlow's checkpoints, written and read back by TensorFlow itself."""

import importlib
import multiprocessing
import os
import shutil
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest

import embank
from checks import OPTIMIZERS, assert_close, noise
from formats import (
    ODD_IDS,
    assert_same,
    case,
    checkpoint_of,
    contents,
    copy_of_case,
    cut,
    expected,
    imported,
    matrix,
    refusal,
)
from support import shared_file

IDS = np.array([1, 4, 4, 7])


def call(name, *args, **options):
    return getattr(importlib.import_module("tensorflow_side"), name)(*args, **options)


@pytest.fixture(scope="module")
def tf():
    """tf(name, ...) calls that function of tensorflow_side.py."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        yield lambda *args, **options: pool.submit(call, *args, **options).result(300)


def step_here(checkpoint, folder, name, ids, grads, lr=None):
    """With the optimizer that the import found. Gives the rows, and the next checkpoint."""
    with embank.open(folder, restore=checkpoint) as store:
        store.table(name).push(ids, grads, lr=lr)
        return store.table(name).pull(ids), store.checkpoint().path


@pytest.mark.parametrize("shards", [None, 1, 7])
def test_tensorflow_reads_an_export_under_a_relative_prefix(shards, tf, tmp_path):
    first = imported("tensorflow", case("tensorflow"), tmp_path / "first")
    (tmp_path / "out").mkdir()
    assert tf("export", first, "ckpt", cwd=tmp_path / "out", shards=shards).warnings == []
    count = shards or 3
    files = [f"ckpt.data-{index:05}-of-{count:05}" for index in range(count)]
    assert sorted(os.listdir(tmp_path / "out")) == [*files, "ckpt.index"]
    assert_same(tf("read", tmp_path / "out/ckpt"), tf("read", case("tensorflow")))
    second = imported("tensorflow", tmp_path / "out/ckpt", tmp_path / "second")
    assert_same(contents(second), expected("tensorflow"))
    with refusal(tmp_path, "ckpt.index", "exists"):
        tf("export", first, tmp_path / "out/ckpt")


@pytest.mark.parametrize(
    "kind", ["adam", "amsgrad", "adamw", "averaged", "scaled", "adagrad", "momentum", "ftrl"]
)
def test_training_goes_on_here_and_then_in_keras_again(kind, tf, tmp_path):
    fourth, fifth = tf("train_unnamed", kind, tmp_path / "tf/ckpt")
    report = imported("tensorflow", tmp_path / "tf", tmp_path / "in")
    assert (report.tables, report.dense, report.warnings) == (["items", "users"], [], [])
    rows, path = step_here(report, tmp_path / "data", "users", IDS, noise(3, 4, 3))
    assert_close(rows, fourth[IDS])
    tf("export", path, tmp_path / "back", shards=2)
    steps, rows = tf("resume_unnamed", kind, tmp_path / "back", 4)
    assert steps == 4
    assert_close(rows[IDS], fifth[IDS])


def test_a_step_count_that_includes_accumulated_batches_is_pointed_out(tf, tmp_path):
    tf("train_unnamed", "accumulating", tmp_path / "ckpt")
    (warning,) = imported("tensorflow", tmp_path / "ckpt", tmp_path / "in").warnings
    assert "--steps" in warning
    report = imported("tensorflow", tmp_path / "ckpt", tmp_path / "told", steps=1)
    assert (report.warnings, "users/slots/v" in contents(report)) == ([], True)


def test_training_goes_on_from_a_saver_and_back(tf, tmp_path):
    fourth, fifth = tf("train_with_a_saver", tmp_path / "tf/model")
    report = imported("tensorflow", tmp_path / "tf", tmp_path / "in")
    assert (report.tables, report.dense) == (["users"], ["out"])
    rows, path = step_here(report, tmp_path / "data", "users", IDS, noise(3, 4, 3), lr=0.05)
    assert_close(rows, fourth[IDS])
    tf("export", path, tmp_path / "back")
    (rows,) = tf("train_with_a_saver", tmp_path / "back", restore=True)
    assert_close(rows[IDS], fifth[IDS])


def test_a_real_keras_2_checkpoint(tf, tmp_path):
    prefix = shared_file("data/tensorflow") / "variables"
    report = imported("tensorflow", prefix, tmp_path / "in")
    movies, users = report.tables
    assert ("movieId" in movies, "userId" in users, len(report.dense)) == (True, True, 6)
    assert tf("export", report, tmp_path / "back").warnings == []
    assert_same(tf("read", tmp_path / "back"), tf("read", prefix))
    ids, grads = np.array([0, 5, 1000]), noise(1, 3, 10)
    rows, _ = step_here(report, tmp_path / "data", movies, ids, grads)
    np.testing.assert_allclose(rows, tf("adam_step", prefix, movies, ids, grads), atol=1e-6)


@pytest.mark.parametrize("slot", [None, 0.5])
def test_the_sgd_of_keras_2_keeps_its_lr_and_no_guess_is_silent(slot, tf, tmp_path):
    tf("save_keras_2_sgd", tmp_path / "ckpt", slot)
    report = imported("tensorflow", tmp_path / "ckpt", tmp_path / "out", tables=["embeddings"])
    assert ("any momentum" in "".join(report.warnings)) == (slot is not None)
    with embank.open(restore=report) as store:
        table = store.table("embeddings")
        assert table.lr == 0.25
        table.alter(optimizer=embank.SGD(lr=0.25))
        assert not table.retrieve([0]).slots


def test_a_keras_model_and_its_saved_model(tf, tmp_path):
    rows, moment = tf("train_keras", tmp_path)
    name = "net/users/embeddings"
    moved = (tmp_path / "managed").rename(tmp_path / "moved")
    trained = imported("tensorflow", moved, tmp_path / "trained")
    np.testing.assert_array_equal(contents(trained)[f"{name}/slots/m"], moment)

    report = imported("tensorflow", tmp_path / "served", tmp_path / "in")
    assert report.tables == trained.tables == [name]
    np.testing.assert_array_equal(contents(report)[f"{name}/rows"], rows)
    changed, path = step_here(report, tmp_path / "data", name, [2], noise(1, 1, 3), lr=1)
    shutil.rmtree(tmp_path / "served/variables")
    tf("export", path, tmp_path / "served/variables/variables")
    kernel = contents(report)[f"dense/{report.dense[0]}"]
    assert_close(tf("serve", tmp_path / "served", [2]), changed @ kernel)


def test_an_optimizer_that_embank_lacks_is_named_and_carried_along(tf, tmp_path):
    tf("train_unnamed", "rmsprop", tmp_path / "ckpt")
    report = imported("tensorflow", tmp_path / "ckpt", tmp_path / "in")
    assert ["rmsprop" in warning for warning in report.warnings] == [True, True]
    assert not any("slots" in name for name in contents(report))
    tf("export", report, tmp_path / "back")
    assert_same(tf("read", tmp_path / "back"), tf("read", tmp_path / "ckpt"))


def test_slices_of_any_cut_and_tensors_of_any_dtype(tf, tmp_path, monkeypatch):
    rows = noise(1, 9000, 4)
    tf(
        "save",
        tmp_path / "ckpt",
        ("grid", "9000 4 8192,808:-", rows[8192:]),
        ("grid", "9000 4 64,8128:1,3", rows[64:8192, 1:]),
        ("grid", "9000 4 64,8128:0,1", rows[64:8192, :1]),
        ("grid", "9000 4 0,64:0,4", rows[:64]),
        ("half_embedding", "", (np.ones((3, 2)), "bfloat16")),
        ("bytes", "4 0,1", np.array([1], np.uint8)),
        ("bytes", "4 1,3", np.array([2, 3, 4], np.uint8)),
        ("global_step", "", np.int64(2**40 + 1)),
        ("words", "", [[b"", b"\xff\0" * 100]]),
        ("flag", "", True),
        ("x", "", np.float64(100) / 3),
        *((f"many/{'n' * 999}{number}", "", np.int32(number)) for number in range(300)),
    )
    monkeypatch.setattr("embank.formats._tensors.BLOCK_BYTES", 10_000)
    monkeypatch.chdir(tmp_path)
    report = imported("tensorflow", "ckpt", "in")
    wanted = matrix("grid", rows) | matrix("half_embedding", np.ones((3, 2)))
    assert_same(contents(report), wanted | {"dense/x": np.array(100 / 3, np.float32)})
    assert report.version == 2**40 + 1
    tf("export", report, tmp_path / "back")
    assert_same(tf("read", tmp_path / "back"), tf("read", tmp_path / "ckpt"))


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_a_table_trained_here_comes_back(optimizer, tf, tmp_path):
    tables = {"kernel": np.arange(10), "one": [0], "none": []}
    dense = {"embedding": noise(1, 4, 2)}
    path = checkpoint_of(tmp_path / "data", tables, dense, optimizer=OPTIMIZERS[optimizer])
    tf("export", path, tmp_path / "ckpt", shards=3)
    np.testing.assert_array_equal(
        tf("read", tmp_path / "ckpt")["kernel"], contents(path)["kernel/rows"]
    )
    again = imported("tensorflow", tmp_path / "ckpt", tmp_path / "in")
    assert_same(contents(again), contents(path))
    with embank.Checkpoint(again) as view:
        assert (view.table("one").steps, view.table("one").spec.optimizer) == (
            2,
            OPTIMIZERS[optimizer],
        )


def test_any_ids_can_be_written_beside_their_rows(tf, tmp_path):
    path = checkpoint_of(tmp_path / "data", {"t": ODD_IDS}, optimizer=embank.Adam())
    tf("export", path, tmp_path / "ckpt", layout="keyed")
    assert sorted(tf("read", tmp_path / "ckpt")["t/ids"]) == ODD_IDS.tolist()
    assert_same(
        contents(imported("tensorflow", tmp_path / "ckpt", tmp_path / "in")), contents(path)
    )


def test_tensorflow_finds_an_export_by_its_folder(tf, tmp_path):
    path = checkpoint_of(tmp_path / "data", {"t": [0]})
    assert tf("export", path, f"{tmp_path}/out/").warnings == []
    assert list(tf("read", tmp_path / "out")) == ["t"]
    (tmp_path / "used").mkdir()
    (tmp_path / "used/checkpoint").write_text('model_checkpoint_path: "older"')
    (warning,) = tf("export", path, tmp_path / "used").warnings
    assert "used/checkpoint" in warning


def test_a_prefix_need_not_be_utf_8(tf, tmp_path):
    path, prefix = checkpoint_of(tmp_path / "data", {"t": [0]}), tmp_path / os.fsdecode(b"\xe9/c")
    tf("export", path, prefix)
    assert_same(contents(imported("tensorflow", prefix, tmp_path / "in")), contents(path))


def test_a_variable_can_be_the_ids(tf, tmp_path):
    tf("save", tmp_path / "ckpt", ("t", "", noise(1, 6, 2)), ("who", "", ODD_IDS))
    report = imported("tensorflow", tmp_path / "ckpt", tmp_path / "in", ids="who")
    assert_same(contents(report), {"t/ids": ODD_IDS, "t/rows": noise(1, 6, 2)})


def test_notes_are_passed_over_once_tensorflow_has_saved_over_them(tf, tmp_path):
    tf("export", checkpoint_of(tmp_path / "data", {"t": [0]}), tmp_path / "ckpt")
    tf("save", tmp_path / "ckpt", ("t", "", noise(1, 2, 3)), ("global_step", "", np.int64(50)))
    report = imported("tensorflow", tmp_path / "ckpt", tmp_path / "in")
    assert embank.Checkpoint(report).table("t").steps == 50


def test_a_shard_that_was_never_merged_in_is_refused(tf, tmp_path):
    tf("save", tmp_path / "ckpt", ("t", "10 2 0,4:-", noise(1, 4, 2)))
    with refusal(tmp_path, "ckpt.index", "'t'", "missing"):
        imported("tensorflow", tmp_path / "ckpt", tmp_path / "in")


@pytest.mark.parametrize("suffix", [".index", *(f".data-0000{n}-of-00003" for n in range(3))])
def test_a_damaged_short_or_missing_file_is_named(suffix, tmp_path):
    prefix = copy_of_case("tensorflow", tmp_path)
    file = prefix.with_name(prefix.name + suffix)
    sound = file.read_bytes()

    def assert_refused():
        with refusal(tmp_path, file):
            imported("tensorflow", prefix, tmp_path / "in")

    for position in range(0, len(sound) - 48, 37):  # The index ends in padding.
        file.write_bytes(sound[:position] + bytes([sound[position] ^ 1]) + sound[position + 1 :])
        assert_refused()
        file.write_bytes(sound)
        cut(file, position)
        assert_refused()
    file.unlink()
    assert_refused()


def test_a_folders_state_file_names_the_checkpoint(tmp_path):
    state = copy_of_case("tensorflow", tmp_path).with_name("checkpoint")
    state.touch()
    with refusal(tmp_path, state, "names no checkpoint"):
        imported("tensorflow", state.parent, tmp_path / "in")
    state.write_bytes(b'model_checkpoint_path: "/elsewhere/model.ckpt-100"\r\nother: 1\r\n')
    report = imported("tensorflow", state.parent, tmp_path / "in")
    assert_same(contents(report), expected("tensorflow"))
