"""Each file of a chain of checkpoints is damaged in turn: never a wrong row, always its name."""

import contextlib
import json
import re
import shutil
from pathlib import Path

import pytest

import embank
from checks import refused, state
from data_directory import contents, flip_bit
from history import state_after, train, trained

CORRUPT = embank.CorruptCheckpointError


def chain_in(store, first_change=8):
    """A full checkpoint and an increment, as folders."""
    base = trained(store, shards=2).checkpoint({"a": b"base"})
    part = train(store, first_change, first_change + 4).checkpoint({"a": b"part"})
    assert not part.full
    return Path(base), Path(part)


def read_everything(path):
    with embank.Checkpoint(path) as view:
        return state(view), view.extra


@contextlib.contextmanager
def put_back(file):
    data = file.read_bytes()
    yield
    file.write_bytes(data)


def assert_found(store, newest, file):
    match = re.escape(str(file))
    with pytest.raises(CORRUPT, match=match):
        embank.Checkpoint(newest.path).verify()
    with contextlib.suppress(CORRUPT):
        assert read_everything(newest.path) == (state_after(12), {"a": b"part"})
    # The increment has dense parameters and an extra of its own, so its parent's may go unread.
    if file.parent == Path(newest) or file.stem not in ("dense", "extra"):
        with pytest.raises(CORRUPT, match=match):
            embank.open(restore=newest.path)
        with refused(store, CORRUPT, match=match):
            store.restore(newest)


def cut(file, size):
    file.write_bytes(file.read_bytes()[:size])


DAMAGE = {
    "a bit of the first byte": lambda file: flip_bit(file, 0),
    "a bit of the header": lambda file: flip_bit(file, 40),
    "a bit in the middle": lambda file: flip_bit(file, file.stat().st_size // 2),
    "a bit near the end": lambda file: flip_bit(file, -3),
    "short": lambda file: cut(file, -3),
    "empty": lambda file: cut(file, 0),
    "long": lambda file: file.write_bytes(file.read_bytes() + b"tail"),
    "missing": lambda file: file.unlink(),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_each_file_damaged_in_turn(directory, damage):
    store = directory.open()
    folders = chain_in(store)
    newest = store.checkpoints()[-1]
    train(store, 12, 14)
    for file in [file for folder in folders for file in sorted(folder.iterdir())]:
        with put_back(file):
            DAMAGE[damage](file)
            assert_found(store, newest, file)
    store.restore()
    assert state(store) == state_after(12)


@pytest.mark.parametrize("origin", ["another store", "another version"])
def test_each_file_replaced_in_turn(embedded, tmp_path, origin):
    store = embedded.open()
    folders = chain_in(store)
    newest = store.checkpoints()[-1]
    train(store, 12, 14)
    with embank.open(tmp_path / "twin") as twin:  # The same rows: only its identity differs.
        others = chain_in(twin) if origin == "another store" else folders[::-1]
    for folder, other in zip(folders, others, strict=True):
        shared = {file.name for file in folder.iterdir()} & {file.name for file in other.iterdir()}
        assert len(shared) > 2
        for name in sorted(shared - {"manifest.json"}):
            with put_back(folder / name):
                shutil.copyfile(other / name, folder / name)
                assert_found(store, newest, folder / name)
        with put_back(folder / "manifest.json"):
            shutil.copyfile(other / "manifest.json", folder / "manifest.json")
            with pytest.raises(CORRUPT):
                embank.Checkpoint(newest.path).verify()


@pytest.mark.parametrize("stride", [97, pytest.param(1, marks=pytest.mark.long)])
def test_no_byte_goes_unchecked(embedded, stride):
    _, part = chain_in(embedded.open())
    expected = read_everything(part)
    for file in part.iterdir():
        for offset in range(0, file.stat().st_size, stride):
            flip_bit(file, offset)
            with pytest.raises(CORRUPT, match=re.escape(file.name)):
                embank.Checkpoint(part).verify()
            with contextlib.suppress(CORRUPT):
                assert read_everything(part) == expected
            flip_bit(file, offset)


def test_a_gap_in_a_chain(directory, tmp_path):
    store = directory.open()
    _, middle = chain_in(store)
    newest, lost = train(store, 12, 13).checkpoint(), store.checkpoints()[1]
    train(store, 13, 14)
    middle.rename(tmp_path / "away")
    with pytest.raises(CORRUPT, match=f"{lost.id}|{middle.name}"):
        embank.Checkpoint(newest.path)
    with refused(store, CORRUPT, match=f"{lost.id}|{middle.name}"):
        store.restore(newest)


def test_the_next_checkpoint_does_not_build_on_one_that_was_deleted(embedded):
    store = embedded.open()
    for folder in chain_in(store):
        shutil.rmtree(folder)
    assert state(embank.Checkpoint(train(store, 12, 14).checkpoint().path)) == state_after(14)


def test_a_newer_format_is_told_from_damage(embedded):
    base, _ = chain_in(embedded.open())
    manifest = json.loads((base / "manifest.json").read_text())
    assert manifest["format_version"] == 2
    (base / "manifest.json").write_text(json.dumps({**manifest, "format_version": 3}))
    with pytest.raises(CORRUPT, match=r"manifest\.json.*(newer|format)"):
        embank.Checkpoint(base)


@pytest.mark.parametrize("name", ["manifest.json", "*.safetensors"])
def test_a_start_does_not_pass_over_a_damaged_checkpoint_in_silence(embedded, name):
    _, part = chain_in(embedded.open())
    embedded.stop()
    file = max(part.glob(name), key=lambda file: file.stat().st_size)
    with put_back(file):
        flip_bit(file, -3)
        with pytest.raises(CORRUPT, match=re.escape(file.name)):
            embedded.open()
        with pytest.raises(CORRUPT, match=re.escape(file.name)):
            embank.Checkpoint(part.parent).verify()
    assert state(embedded.open()) == state_after(12)


@pytest.mark.filterwarnings("ignore:.*(As asked|there is no log)")
@pytest.mark.parametrize("name", ["manifest.json", "*.safetensors"])
def test_with_consent_the_checkpoint_before_a_damaged_one_serves(embedded, name):
    _, part = chain_in(embedded.open())
    train(embedded.store, 12, 14)
    embedded.crash()
    flip_bit(max(part.glob(name), key=lambda file: file.stat().st_size), -3)
    damaged, log = contents(part), embedded.logs()[0].read_bytes()
    with pytest.raises(CORRUPT, match=f"give up {part.name} .* --accept-loss"):
        embedded.open()
    assert state(embedded.open(accept_loss=True)) == state_after(8)
    train(embedded.store, 8, 10).checkpoint(full=True)
    embedded.crash()
    assert state(embedded.open()) == state_after(10)
    assert [contents(each) for each in part.parent.glob("damaged-*/*")] == [damaged]
    assert list(contents(embedded.path, "log-abandoned-*/*").values()) == [log]


def test_a_damaged_record_of_a_restore_stops_the_start(embedded):
    store = embedded.open()
    base, _ = chain_in(store)
    store.restore(base)
    embedded.stop()
    file = base.parent / "history.json"
    with put_back(file):
        flip_bit(file, file.stat().st_size // 2)
        with pytest.raises(CORRUPT, match=r"history\.json"):
            embedded.open()
    assert state(embedded.open()) == state_after(8)


def test_stray_files_among_the_checkpoints_are_left_alone(embedded):
    base, _ = chain_in(embedded.open("[checkpoint]\nkeep = 1\n"))
    strays = [base.parent / ".DS_Store", base.parent / "notes" / "todo.txt"]
    for stray in strays:
        stray.parent.mkdir(exist_ok=True)
        stray.write_text("mine")
    embedded.stop()
    store = embedded.open("[checkpoint]\nkeep = 1\n")
    store.checkpoint(full=True)
    assert state(store) == state_after(12)
    assert [stray.read_text() for stray in strays] == ["mine", "mine"]
