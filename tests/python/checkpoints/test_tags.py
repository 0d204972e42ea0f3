"""Tags name checkpoints, and keep them from being pruned."""

import json
import shutil
from pathlib import Path

import pytest

import embank
from checks import refused, state
from data_directory import flip_bit, settings
from history import state_after, train, trained
from support import run_embank

KEEP_ONE = settings(checkpoint={"keep": 1})


def tags_of(store):
    return {tag: each.version for each in store.checkpoints() for tag in each.tags}


def churn(store, first, count=3):
    for number in range(first, first + count):
        train(store, number, number + 1).checkpoint(full=True)


def test_a_tagged_increment_outlives_keep_a_crash_and_a_restore(directory):
    store = trained(directory.open(KEEP_ONE))
    first = store.checkpoint(tag="first")
    best = train(store, 8, 10).checkpoint(tag="best", wait=False).result()
    assert (best.full, best.tags) == (False, ["best"])
    store.restore("first")
    store.untag("first")
    for number in range(5):  # Enough restores for the abandoned branch to grow old.
        churn(store, 20 + number, 2)
        train(store, 30, 31).restore()
    directory.crash()

    store = directory.open(KEEP_ONE)
    assert tags_of(store) == {"best": best.version}
    assert first not in store.checkpoints()
    assert (store.at("best").tags, store.at("best").abandoned) == (["best"], True)
    assert store.restore("best") == store.checkpoints()[-1] == best
    assert state(store) == state_after(10)


def test_a_tag_moves_and_goes(directory):
    store = trained(directory.open(KEEP_ONE))
    first = store.checkpoint(tag="best", full=True)
    second = train(store, 8, 9).checkpoint(tag="best", full=True)
    assert store.checkpoints() == [second]
    assert not Path(first).exists()
    churn(store, 9)
    assert store.at("best") == second
    store.untag("best")
    for call in store.untag, store.at, store.restore:
        with refused(store, embank.NotFoundError, match="best"):
            call("best")
    churn(store, 12, 1)
    assert not Path(second).exists()


def test_any_text_is_a_tag(directory, tmp_path):
    store = trained(directory.open())
    plain = store.checkpoint()
    texts = ["最好 ✓", "a/../b", "10", "0123456789abcdef", "s3://a/b", 'a"\n\0b', ".", plain.path]
    written = {text: train(store, 8, 9).checkpoint(tag=text) for text in texts}
    for text, checkpoint in written.items():
        assert store.at(text) == embank.Checkpoint(directory.path, text) == checkpoint
        assert embank.Checkpoint(checkpoint.path).tags == [text]
    assert tags_of(store) == {text: each.version for text, each in written.items()}
    assert store.at(Path(plain.path)) == store.at(plain.id) == store.at(plain.version) == plain
    names = {path.name for path in (directory.path / "checkpoints").iterdir()}
    assert {name for name in names if not name.startswith((".", "0000"))} == {"tags.json"}
    with pytest.raises(embank.NotFoundError, match="未知"):
        store.at("未知")
    with pytest.raises(embank.NotFoundError, match="give their folder"):
        embank.Checkpoint(plain.path, "10")


def test_what_is_no_tag(directory):
    store = trained(directory.open())
    first = store.checkpoint()
    for tag in "", 7, b"best", "\ud800", "x" * 100_000, first.id:
        with refused(store, match="tag"):
            store.checkpoint(tag=tag)
    assert directory.folders() == [Path(first)]
    assert not store.status()["storage"]["checkpoint_error"]
    assert not train(store, 8, 9).checkpoint().full


@pytest.mark.filterwarnings("ignore:.*tags.json")
def test_nothing_is_pruned_while_the_tags_are_damaged(embedded):
    store = trained(embedded.open(KEEP_ONE))
    best = store.checkpoint(tag="best")
    embedded.stop()
    file = embedded.path / "checkpoints" / "tags.json"
    good = file.read_bytes()
    flip_bit(file, good.index(b"best"))
    store = embedded.open(KEEP_ONE)
    churn(store, 8)
    for call in store.checkpoints, lambda: store.at("best"), lambda: store.checkpoint(tag="new"):
        with pytest.raises(embank.CorruptCheckpointError, match=r"tags\.json"):
            call()
    file.write_bytes(good)
    assert store.restore("best") == best


def test_a_tag_whose_checkpoint_was_deleted_names_no_other(embedded):
    store = trained(embedded.open())
    store.checkpoint(tag="best")
    gone = train(store, 8, 9).checkpoint(tag="best", full=True)
    churn(store, 9, 1)
    shutil.rmtree(gone.path)
    with refused(store, embank.NotFoundError, match=gone.id):
        store.restore("best")
    store.untag("best")


def test_the_commands_write_and_show_tags(served):
    store = trained(served.open())
    assert run_embank("checkpoint", served.address, "--tag", "día\n1").returncode == 0
    tagged = store.at("día\n1")
    train(store, 8, 9).checkpoint()
    assert json.loads(run_embank("inspect", "--json", tagged.path).stdout)["tags"] == ["día\n1"]
    for path in tagged.path, served.path:
        assert "día\\" in run_embank("inspect", path).stdout
    assert run_embank("checkpoint", served.address, "--tag", "").returncode == 1
