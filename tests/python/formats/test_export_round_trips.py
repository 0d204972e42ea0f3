"""What was trained here leaves with the same bits, or the export says what it loses."""

import errno
import json
import os
import shutil
import threading

import numpy as np
import pytest

import embank
from checks import DTYPES, OPTIMIZERS, noise
from data_directory import eventually
from formats import ODD_IDS, assert_same, checkpoint_of, contents, exported, imported, refusal
from support import run_python

LOSSLESS = [
    ("npy", "out"),
    ("npy", "out.npz"),
    ("safetensors", "out.safetensors"),
    ("parquet", "out"),
]
WITHOUT_TENSORFLOW = [*LOSSLESS, ("npy", "out.npy"), ("dlrm", "out"), ("elasticdl", "out")]
MATRICES = [("npy", "out.npy"), ("dlrm", "out"), ("tensorflow", "out")]
NAMES = ["../up", "/root", "a//b/", ".hidden", "_x", "50%2F", "kernel", "naïve ü\n", "a/ids", "w"]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("embank.formats._tensors.BLOCK_BYTES", 500)
    monkeypatch.setattr("embank.formats._exporting._stored_table.BLOCK_BYTES", 200)


@pytest.fixture(scope="module")
def everything(tmp_path_factory):
    """An incremental checkpoint with every optimizer and dtype, and with awkward names."""
    with embank.open(tmp_path_factory.mktemp("data"), shards=3) as store:
        optimizers = list(OPTIMIZERS.values())
        for number, name in enumerate(NAMES):
            table = store.create_table(
                name,
                1 + number % 4,
                optimizer=optimizers[number % len(optimizers)],
                dtype=DTYPES[number % 3],
                initializer=embank.Uniform(-1, 1),
                seed=2**64 - 1 - number,
            )
            ids = [ODD_IDS, np.arange(90), np.arange(0, 300, 7), np.arange(0)][number % 4]
            table.push(ids, noise(number, len(ids), table.dim))
        store.init_dense({"w": noise(1, 3, 2), "embedding": noise(2, 9, 2), "scale": 0.5})
        store.checkpoint()
        store.table(NAMES[0]).remove([7])
        store.table(NAMES[1]).push([5], noise(3, 1, 2))
        return store.checkpoint().path


@pytest.mark.parametrize(("format", "dest"), LOSSLESS)
def test_everything_comes_back(format, dest, everything, tmp_path):
    assert exported(format, everything, tmp_path / "to" / dest).warnings == []
    assert os.listdir(tmp_path) == ["to"]
    assert os.listdir(tmp_path / "to") == [dest]
    again = imported(format, tmp_path / "to" / dest, tmp_path / "in")
    assert again.warnings == []
    assert_same(contents(again), contents(everything))
    with embank.Checkpoint(everything) as old, embank.Checkpoint(again) as new:
        assert (new.version, new.tables()) == (old.version, old.tables())
        for name in NAMES:
            before, after = old.table(name), new.table(name)
            assert (after.steps, after.spec.dtype) == (before.steps, before.spec.dtype)
            assert after.spec.optimizer == before.spec.optimizer
            np.testing.assert_array_equal(after.pull([123_456]), before.pull([123_456]))


@pytest.mark.parametrize("seed", range(6))
def test_a_matrix_holds_what_a_pull_gives(seed, tmp_path):
    random = np.random.default_rng(seed)
    ids = random.permutation(400)[: random.choice([1, 30, 399, 400])]
    options = {"optimizer": embank.Adagrad(initial_accumulator=0.5), "dtype": DTYPES[seed % 3]}
    path = checkpoint_of(tmp_path / "data", {"t": ids}, vocabulary_size=400, **options)
    exported("npy", path, tmp_path / "out")
    with embank.Checkpoint(path) as view:
        wanted = view.table("t").retrieve(np.arange(400))
    np.testing.assert_array_equal(np.load(tmp_path / "out/t.npy"), wanted.rows)
    slot = np.load(tmp_path / "out/t/slots/accumulator.npy")
    np.testing.assert_array_equal(slot, wanted.slots["accumulator"])


@pytest.mark.parametrize(("format", "dest"), MATRICES)
@pytest.mark.parametrize("id", [-1, 2**40])
def test_ids_that_a_matrix_cannot_hold_are_refused(id, format, dest, tmp_path):
    path = checkpoint_of(tmp_path / "data", {"users": [0, 1, id]})
    with refusal(tmp_path, "'users'", id, "--rows"):
        exported(format, path, tmp_path / "new" / dest)


def test_ids_can_be_cut_off_on_request(tmp_path):
    path = checkpoint_of(tmp_path / "data", {"t": ODD_IDS})
    with pytest.warns(UserWarning, match=r"4 ids outside \[0, 10\) are left out"):
        embank.export_checkpoint("npy", path, tmp_path / "t.npy", rows={"t": 10})
    with embank.Checkpoint(path) as view:
        np.testing.assert_array_equal(np.load(tmp_path / "t.npy"), view.table("t").pull(range(10)))


@pytest.mark.parametrize(("format", "dest"), WITHOUT_TENSORFLOW[len(LOSSLESS) :])
def test_slots_that_a_format_lacks_are_named(format, dest, tmp_path):
    path = checkpoint_of(tmp_path / "data", {"feature_0_4": range(4)}, optimizer=embank.Adam())
    (warning,) = exported(format, path, tmp_path / dest).warnings
    assert "'feature_0_4': its slots 'm', 'v' are left out" in warning
    assert exported(format, path, tmp_path / "quiet" / dest, slots=False).warnings == []
    (rows,) = (
        v
        for k, v in contents(imported(format, tmp_path / dest, tmp_path / "in")).items()
        if "rows" in k
    )
    np.testing.assert_array_equal(rows, contents(path)["feature_0_4/rows"])


def test_what_no_format_holds_is_named(tmp_path):
    with embank.open(tmp_path / "data") as store:
        store.init_dense({"w": [1.0]}, optimizer=embank.Adagrad())
        store.push(dense={"w": [1.0]})
        report = exported("npy", store.checkpoint({"position": b"7"}), tmp_path / "out")
    assert report.warnings == [
        "left out: the checkpoint's extra 'position'",
        "left out: the slots 'accumulator' of the dense parameters",
    ]


def test_one_npy_file_holds_one_table(tmp_path):
    path = checkpoint_of(tmp_path / "data", {"a": range(3), "b": range(2)}, {"w": [1.0]})
    with refusal(tmp_path, "'a', 'b'", "--only"):
        exported("npy", path, tmp_path / "out.npy")
    assert "'w'" in exported("npy", path, tmp_path / "out.npy", only=["b", "w"]).warnings[0]
    np.testing.assert_array_equal(np.load(tmp_path / "out.npy"), contents(path)["b/rows"])


def test_layout_and_names_can_be_chosen(tmp_path):
    path = checkpoint_of(tmp_path / "data", {"a": range(3), "b": [5]})
    exported("npy", path, tmp_path / "keyed.npz", layout="keyed", rename={"a": "c"})
    assert sorted(np.load(tmp_path / "keyed.npz")) == ["b/ids", "b/rows", "c/ids", "c/rows"]
    exported("npy", path, tmp_path / "plain.npz", layout="matrix")
    assert {k: v.shape for k, v in np.load(tmp_path / "plain.npz").items()} == {
        "a": (3, 3),
        "b": (6, 3),
    }


@pytest.mark.parametrize(("format", "dest"), WITHOUT_TENSORFLOW)
def test_an_export_is_whole_or_absent_and_replaces_nothing(format, dest, tmp_path, monkeypatch):
    path = checkpoint_of(tmp_path / "data", {"t": range(50)}, {"w": [1.0]})

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        with refusal(tmp_path, dest, "No space"):
            exported(format, path, tmp_path / "new" / dest)
    exported(format, path, tmp_path / dest)
    with refusal(tmp_path, dest):
        exported(format, path, tmp_path / dest)


def test_a_damaged_checkpoint_is_not_exported(tmp_path):
    path = shutil.copytree(checkpoint_of(tmp_path / "data", {"t": range(500)}), tmp_path / "copy")
    file = max(path.glob("table*"), key=os.path.getsize)
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    with refusal(tmp_path, file.name):
        exported("npy", path, tmp_path / "out")


@pytest.mark.parametrize(("format", "dest"), [*LOSSLESS, ("npy", "out.npy")])
def test_only_what_is_exported_is_read(format, dest, tmp_path):
    made = checkpoint_of(tmp_path / "data", {"t": range(500)}, optimizer=embank.Adagrad())
    path = shutil.copytree(made, tmp_path / "copy")
    file = max(path.glob("table*"))  # The last, which is read while the first is being written.

    def damage(tensor):
        data = bytearray(file.read_bytes())
        start = 8 + int.from_bytes(data[:8], "little")
        data[start + json.loads(data[8:start])[tensor]["data_offsets"][0]] ^= 1
        file.write_bytes(data)

    damage("0.slots.accumulator")
    exported(format, path, tmp_path / "rows" / dest, slots=False)
    if dest != "out.npy":
        with refusal(tmp_path, file.name, "accumulator"):
            exported(format, path, tmp_path / dest)
    damage("0.rows")
    with refusal(tmp_path, file.name, "0.rows"):
        exported(format, path, tmp_path / dest, slots=False)
    eventually(lambda: all(each.name != "embank-export" for each in threading.enumerate()))


def test_a_matrix_larger_than_the_disk_is_refused_at_once(tmp_path):
    path = checkpoint_of(tmp_path / "data", {"t": [1]}, vocabulary_size=2**55)
    with refusal(tmp_path, "free"):
        exported("npy", path, tmp_path / "t.npy")


@pytest.mark.parametrize(("format", "lost"), [("npy", "b/slots/v.npy"), ("parquet", "b.parquet")])
def test_a_file_lost_from_an_exported_folder_is_named(format, lost, tmp_path):
    path = checkpoint_of(tmp_path / "data", {"a": [1], "b": [2]}, optimizer=embank.Adam())
    exported(format, path, tmp_path / "out")
    (tmp_path / "out" / lost).unlink()
    with refusal(tmp_path, tmp_path / "out" / lost):
        imported(format, tmp_path / "out", tmp_path / "in")


@pytest.mark.parametrize("change", [None, {"format_version": 2}, {"tables": [1]}, {"version": -1}])
def test_notes_that_cannot_be_read_are_refused(change, tmp_path):
    exported("npy", checkpoint_of(tmp_path / "data", {"t": [1]}), tmp_path / "out")
    notes = tmp_path / "out" / "embank.json"
    notes.write_text(json.dumps(json.loads(notes.read_text()) | change) if change else "")
    with refusal(tmp_path, notes):
        imported("npy", tmp_path / "out", tmp_path / "in")


@pytest.mark.parametrize("make", [os.mkfifo, lambda path: path.symlink_to("elsewhere")])
def test_a_pipe_or_a_link_is_not_replaced(make, tmp_path):
    path = checkpoint_of(tmp_path / "data", {"t": [1]})
    make(tmp_path / "out")
    with refusal(tmp_path, tmp_path / "out", "exists"):
        exported("safetensors", path, tmp_path / "out")


def test_old_notes_are_not_left_to_describe_new_files(tmp_path):
    exported("npy", checkpoint_of(tmp_path / "data", {"t": [0]}), tmp_path / "out")
    (tmp_path / "out/t.npy").rename(tmp_path / "t.npy")
    untouched = imported("npy", tmp_path / "t.npy", tmp_path / "in")
    with refusal(tmp_path, "embank.json"):
        exported("npy", untouched, tmp_path / "out")


@pytest.mark.parametrize(
    ("format", "dest"), [*LOSSLESS, ("parquet", "out.parquet"), ("elasticdl", "out")]
)
def test_a_table_renamed_by_its_import_goes_back_under_its_old_name(format, dest, tmp_path):
    path = checkpoint_of(tmp_path / "data", {"old": ODD_IDS})
    exported(format, path, tmp_path / "first" / dest)
    renamed = imported(format, tmp_path / "first" / dest, tmp_path / "in", rename={"old": "new"})
    exported(format, renamed, tmp_path / dest)
    again = imported(format, tmp_path / dest, tmp_path / "again")
    name = "old" if format == "elasticdl" else "new"  # Notes know the new one.
    assert (again.tables, again.warnings) == ([name], [])
    np.testing.assert_array_equal(contents(again)[f"{name}/rows"], contents(path)["old/rows"])


def test_rows_are_not_ignored_beside_ids(tmp_path):
    path = checkpoint_of(tmp_path / "data", {"t": ODD_IDS})
    with refusal(tmp_path, "--rows", "keyed"):
        exported("npy", path, tmp_path / "out", rows={"t": 3}, layout="keyed")


def test_a_checkpoint_is_not_taken_for_a_model_in_safetensors(tmp_path):
    np.save(tmp_path / "t.npy", noise(1, 2, 2))
    report = imported("npy", tmp_path / "t.npy", tmp_path / "in")
    with refusal(tmp_path, report.path, "--restore"):
        imported("safetensors", report, tmp_path / "again")


EXPORT_AT_EXIT = """
import atexit, sys, embank
with embank.open(sys.argv[1] + "/store") as store:
    store.create_table("t", 1).assign([7], [[3.0]])
    checkpoint = store.checkpoint()
target = sys.argv[1] + "/rows.npz"
atexit.register(embank.export_checkpoint, "npy", checkpoint, target, layout="matrix")
"""


def test_an_export_works_while_python_exits(tmp_path):
    run_python(EXPORT_AT_EXIT, str(tmp_path))
    (matrix,) = np.load(tmp_path / "rows.npz").values()
    assert matrix[7].tolist() == [3]
