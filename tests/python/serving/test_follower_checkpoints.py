"""What a follower tells of checkpoints, also to a client that cannot see their files."""

import shutil
import time
from pathlib import Path

import pytest

import embank
from checks import state
from data_directory import eventually
from guards import READ_TOKEN, with_tokens
from history import train, trained


def test_it_lists_what_led_to_the_checkpoint_that_it_serves(embedded, follow):
    trainer = trained(embedded.open())
    saved = trainer._checkpoint({"state": b"1"}, tag="best", purpose="save")
    served = train(trainer, 8, 10).checkpoint()
    later = train(trainer, 10, 12).checkpoint(tag="later")
    store = follow(served.path).store
    assert store.checkpoints() == [saved, served]
    assert [(each.tags, each._is_save) for each in store.checkpoints()] == [
        (["best"], True),
        ([], False),
    ]
    assert store.at() == served
    assert store.at("best").extra == store.at(saved.version).extra == {"state": b"1"}
    for which in later, later.version, "later":
        with pytest.raises(embank.NotFoundError, match="follower serves"):
            store.at(which)
    for call in store.checkpoint, store.restore, lambda: store.untag("best"):
        with pytest.raises(embank.InvalidArgumentError, match="read-only"):
            call()


def test_a_reader_on_another_machine_gets_the_extra(embedded, follow, tmp_path, monkeypatch):
    trainer = trained(embedded.open())
    trainer.checkpoint()
    saved = train(trainer, 8, 10).checkpoint({"state": b"1"})
    config = with_tokens(tmp_path)
    monkeypatch.setenv("EMBANK_TOKEN", READ_TOKEN)
    # This path leads to the checkpoints only in the follower's process.
    monkeypatch.chdir(embedded.path)
    store = follow("/proc/self/cwd/checkpoints", config).store
    monkeypatch.chdir(tmp_path)
    with store.at() as view:
        assert not Path(view.path).exists()
        assert (view, view.extra, state(view)) == (saved, {"state": b"1"}, state(trainer))
        # Reading through a follower keeps nothing from being pruned.
        eventually(lambda: trainer.checkpoint(full=True) and not Path(saved).exists())


def test_it_hands_out_nothing_else_from_the_folder(embedded, follow, dial):
    served = trained(embedded.open()).checkpoint()
    other = embedded.path / "checkpoints" / "private"
    other.mkdir()
    (other / "model.safetensors").write_bytes(b"weights")
    client = dial(follow(served.path))
    client.refused("readCheckpoint", "notFound", directory="private", file="model.safetensors")
    name = Path(served).name
    client.refused("readCheckpoint", directory=name, file="../private/model.safetensors")
    assert (
        client.ok("readCheckpoint", directory=name, file="manifest.json", size=1)["bytes"] == b"{"
    )


def test_it_does_not_serve_what_a_restore_is_about_to_abandon(embedded, follow, tmp_path):
    trainer = trained(embedded.open())
    first = trainer.checkpoint()
    train(trainer, 8, 10).restore()
    # This is the folder in the moment before the restore is recorded.
    folder = shutil.copytree(
        embedded.path / "checkpoints", tmp_path / "copy", ignore=lambda *_: ["history.json"]
    )
    began = time.monotonic()
    served = follow(folder).store.version
    is_young = time.monotonic() - began < 9
    assert served == first.version or not is_young
    assert follow(embedded.path).store.checkpoints() == [first]


def test_read_state_gives_the_newest_save_up_to_the_served_checkpoint(embedded, follow):
    saving = pytest.importorskip("embank.torch")
    trainer = trained(embedded.open())
    saving.save(trainer, {"step": 8}, tag="first")
    saving.save(train(trainer, 8, 10), {"step": 10})
    served = train(trainer, 10, 12).checkpoint()
    saving.save(train(trainer, 12, 14), {"step": 14})
    store = follow(served.path).store
    assert saving.read_state(store) == {"step": 10}
    assert saving.read_state(store, "first") == {"step": 8}
