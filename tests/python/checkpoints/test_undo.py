"""A restore keeps what it abandons, so that it can be undone."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import embank
from checks import exact_table, ones, refused, state
from data_directory import PATIENCE, eventually, settings
from history import state_after, train, trained


@pytest.mark.parametrize("durability", ["log", "checkpoint"])
def test_a_restore_is_undone_after_a_crash(directory, durability):
    config = settings(storage={"durability": durability})
    store = trained(directory.open(config))
    first = store.checkpoint()
    before = train(store, 8, 12).version
    store.restore()
    assert not list(directory.path.glob("log-abandoned-*"))
    directory.crash()

    store = directory.open(config)
    assert store.checkpoints() == [first]
    undo, newest = store.checkpoints(abandoned=True)
    assert (undo.version, undo.abandoned, undo.full) == (before, True, False)
    assert newest == store.at() == store.restore() == embank.Checkpoint(directory.path) == first
    assert directory.folders() == [Path(first), Path(undo)]
    assert store.restore(before) == undo
    assert state(store) == state_after(12)
    assert [each.abandoned for each in store.checkpoints()] == [False, False]


def test_the_last_three_stay_and_so_does_what_a_user_wrote(directory):
    store = trained(directory.open())
    first = store.checkpoint()
    own = train(store, 8, 9).checkpoint(full=True)
    store.restore(first)
    assert directory.folders() == [Path(first), Path(own)]
    for end in range(10, 15):
        train(store, 8, end).restore(first)
    _, *undos, _ = store.checkpoints(abandoned=True)
    assert [state(store.at(each)) for each in undos] == [state_after(end) for end in (12, 13, 14)]
    assert store.checkpoints(abandoned=True) == [own, *undos, first]
    assert directory.folders() == list(map(Path, [first, own, *undos]))
    for each, end in zip([*undos, own], [12, 13, 14, 9], strict=True):
        assert state(store.at(store.restore(each.version))) == state(store) == state_after(end)


def test_a_store_without_a_log_remembers_what_was_abandoned(config_file, tmp_path):
    config = config_file(settings(checkpoint={"dir": str(tmp_path / "checkpoints")}))
    with embank.open(config=config) as store:
        first = trained(store).checkpoint()
    for end in range(9, 14):
        with embank.open(config=config) as store:
            train(store, 8, end).restore(first)
            kept = store.checkpoints(abandoned=True)
    assert [each.version - first.version for each in kept] == [3, 4, 5, 0]


def test_the_state_is_written_anew_if_its_checkpoint_is_gone(embedded):
    store = trained(embedded.open())
    first = store.checkpoint()
    gone = train(store, 8, 12).checkpoint()
    shutil.rmtree(gone.path)
    store.restore(first)
    store.restore(gone.version)
    assert state(store) == state_after(12)


def test_no_acknowledged_push_slips_past_the_undo_checkpoint(served, connect):
    store, trainer = served.open(), connect(served)
    table = exact_table(trainer)
    first = store.checkpoint()
    acknowledged, deadline = [], time.monotonic() + PATIENCE

    def push():
        while time.monotonic() < deadline:
            acknowledged.append(table.push([1], ones(1, 2)))

    with ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(push)
        eventually(lambda: acknowledged)
        store.restore(first, force=True)
        assert isinstance(pushing.exception(), embank.RolledBackError)
    undo = store.checkpoints(abandoned=True)[0]
    assert undo.version == acknowledged[-1]
    assert store.at(undo).table("t").pull(1)[0] == -len(acknowledged)


def test_a_cluster_keeps_tags_and_undoes_restores_only_with_all_nodes(new_cluster, connect):
    cluster = new_cluster(3, settings(checkpoint={"dir": "checkpoints"}), durable=True)
    store = trained(connect(cluster.lead))
    store.checkpoint(tag="first")
    before = train(store, 8, 12).version
    store.restore("first")
    assert not list(cluster.folder.glob("*/log-abandoned-*"))
    cluster.lead.restart()
    store.restore(before)
    assert state(store) == state_after(12)

    expected = state(train(store, 12, 14))
    with cluster["c"].dead():
        eventually(lambda: "is down" in cluster.lead.stderr())
        with pytest.raises(embank.UnavailableError, match="force=True"):
            store.restore("first")
    assert state(store) == expected
    with cluster["c"].dead():
        eventually(lambda: cluster.lead.stderr().count("is down") == 2)
        store.restore("first", force=True)
    assert state(store) == state_after(8)
    assert list(cluster.lead.data_dir.glob("log-abandoned-*/*.log"))


def test_a_refused_restore_writes_nothing(embedded):
    store = trained(embedded.open())
    first = store.checkpoint()
    next(Path(first).glob("table*")).unlink()
    with refused(train(store, 8, 10), embank.CorruptCheckpointError):
        store.restore(first)
    assert embedded.folders() == [Path(first)]


def test_the_checkpoint_that_a_restore_goes_on_from_is_not_pruned(embedded):
    store = trained(embedded.open())
    first = store.checkpoint(full=True)
    store.checkpoint(full=True)  # It has the same version, and so is not abandoned.
    embedded.stop()
    config = settings(checkpoint={"keep": 1})
    store = embedded.open(config)
    train(store, 8, 10).restore(first)
    train(store, 8, 12)
    embedded.crash()
    assert state(embedded.open(config)) == state_after(12)
