"""Going back to a checkpoint, starting from one, and who is told."""

import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embank
from checks import contents, exact_table, let_it_arrive, ones, refused, state
from data_directory import settings, versions
from history import begin, state_after, train, trained

UPDATE = {"t": ([1], ones(1, 2))}


def test_every_way_to_name_a_checkpoint(directory):
    store = trained(directory.open())
    first, expected = store.checkpoint({"a": b"1"}), state(store)
    for which in first, first.version, np.int64(first.version), first.id, first.path, Path(first):
        train(store, 8, 10).checkpoint()
        restored = store.restore(which)
        assert (restored, restored.extra, state(store)) == (first, {"a": b"1"}, expected)
    second = train(store, 8, 10).checkpoint()
    assert train(store, 10, 12).restore() == second
    assert state(store) == state_after(10)


def test_a_checkpoint_that_is_not_there(directory):
    store = trained(directory.open())
    for call in store.restore, store.at:
        with refused(store, embank.NotFoundError):
            call()
    store.checkpoint()
    for call in store.restore, store.at:
        for which in 3, 10**6, "no-such-id":
            with refused(store, embank.NotFoundError, match=str(which)):
                call(which)
        for which in -1, True, 1.5, [1]:
            with refused(store):
                call(which)


def test_a_restore_undoes_creations_and_drops(directory):
    store = trained(directory.open())
    tags, expected = store.table("tags"), state(store)
    store.checkpoint()
    store.drop_table("tags")
    exact_table(store, "tags", dim=7).push([1], ones(1, 7))
    later = exact_table(store, "later")
    store.restore()
    assert state(store) == expected
    assert tags.pull([1]).shape == (1, 3)
    with pytest.raises(embank.NotFoundError):
        later.pull([1])


@pytest.mark.parametrize("end", ["crash", "stop"])
def test_newest_means_on_the_current_history(directory, end):
    store = trained(directory.open())
    first = store.checkpoint()
    abandoned = train(store, 8, 30).checkpoint()
    store.restore(first)
    assert store.checkpoints() == [first]
    expected = state(train(store, 100, 102))
    getattr(directory, end)()

    store = directory.open()
    assert state(store) == expected
    assert abandoned not in store.checkpoints()
    assert store.restore(abandoned) == store.checkpoints()[-1] == abandoned
    assert state(store) == state_after(30)
    directory.crash()
    assert state(directory.open()) == state_after(30)


def test_a_crash_right_after_a_restore_does_not_undo_it(directory):
    store = trained(directory.open())
    store.checkpoint()
    train(store, 8, 20).restore()
    directory.crash()
    assert state(directory.open()) == state_after(8)


def test_a_restore_waits_its_turn_behind_a_checkpoint(directory):
    store = trained(directory.open())
    first = store.checkpoint()
    running = train(store, 8, 12).checkpoint(wait=False)
    store.restore(first)
    assert state(store) == state_after(8)
    assert state(store.at(running.result())) == state_after(12)


@pytest.mark.parametrize("call", ["pull", "push", "background push"])
def test_exactly_the_clients_that_saw_the_lost_part_are_told_once(served, connect, call):
    store = served.open()
    early, writer, reader = (connect(served) for _ in range(3))
    exact_table(early).push([1], ones(1, 2))
    store.checkpoint()
    writer.push(UPDATE)
    reader.pull({"t": [1]})
    store.restore(force=True)
    for _ in range(3):  # The loss must be reported even once the store has passed that version.
        store.push(UPDATE)

    calls = {
        "pull": lambda client: client.pull({"t": [1]}),
        "push": lambda client: client.push(UPDATE),
        "background push": lambda client: client.push(UPDATE, wait=False).result(),
    }
    for client in writer, reader:
        with pytest.raises(embank.RolledBackError) as caught:
            calls[call](client)
        assert (caught.value.version, store.version) == (2, 5)
    assert [client.push(UPDATE) for client in (early, writer, reader)] == [6, 7, 8]
    assert store.table("t").pull(1)[0] == -7


def test_restoring_where_the_store_stands_tells_nobody(served, connect):
    store, other = served.open(), connect(served)
    exact_table(other).push([1], ones(1, 2))
    written = store.checkpoint()
    other.pull({"t": [1]})
    assert store.restore() == other.restore() == written
    assert other.push(UPDATE) == 3


def test_a_client_that_slept_through_two_restores_hears_of_the_deeper(served, connect):
    store, sleeper = served.open(), connect(served)
    exact_table(store)
    first = store.checkpoint()
    store.push(UPDATE)
    second = store.checkpoint()
    sleeper.push(UPDATE)
    store.restore(second, force=True)
    store.restore(first, force=True)
    served.crash()
    served.open()
    with pytest.raises(embank.RolledBackError) as caught:
        sleeper.push(UPDATE)
    assert caught.value.version == first.version


def test_a_restore_ends_the_open_round(served, connect):
    store = served.open(settings(training={"mode": "sync", "grads_to_wait": 2}))
    table = exact_table(store)
    store.checkpoint()
    a, b = connect(served, rank=0), connect(served, rank=1)
    a.table("t").assign([5], ones(1, 2))
    waiting = a.push({"t": ([1], 100 * ones(1, 2))}, wait=False)
    let_it_arrive()
    store.restore(force=True)
    assert isinstance(waiting.exception(), embank.RolledBackError)
    waiting = a.push(UPDATE, wait=False)
    assert b.push(UPDATE) == waiting.result() == 2
    assert table.pull([1, 5])[:, 0].tolist() == [-2, 0]


def test_a_pull_from_before_a_restore_is_no_base_for_a_push(directory):
    store = directory.open(settings(training={"max_staleness": 0}))
    table = exact_table(store)
    store.checkpoint()
    for _ in range(5):
        table.push([1], table.pull([1]))
    store.restore()
    assert store.push(UPDATE) == 2


def test_pulls_during_restores_see_one_version(served, connect):
    store = served.open()
    tables = [exact_table(store, name, shards=3) for name in "ab"]
    update = {table.name: (range(300), ones(300, 2)) for table in tables}
    store.checkpoint()

    def read(client):
        while not restoring.done():
            try:
                got = client.pull({"a": range(300), "b": range(300)})
            except embank.RolledBackError:
                continue
            assert {*got["a"].flat, *got["b"].flat} == {2 - got.version}

    with ThreadPoolExecutor(3) as pool:
        restoring = pool.submit(lambda: [(store.push(update), store.restore()) for _ in range(15)])
        list(pool.map(read, [connect(served), store]))
    restoring.result()


def test_a_restore_beats_the_initializer(directory, tmp_path):
    with embank.open(tmp_path / "source") as source:
        source.create_table("table", 4, combiner="sum").assign([0, 1], ones(2, 4))
        written = source.checkpoint()
    store = directory.open(restore=written.path)
    with pytest.warns(UserWarning, match="initializer"):
        table = store.create_table("table", 4, combiner="sum", initializer=embank.Zeros())
    assert store.version == written.version
    assert table.pull([0, 1]).tolist() == [[1] * 4] * 2
    with pytest.raises(embank.InvalidArgumentError, match="dim"):
        store.create_table("table", 5, combiner="sum")


def test_a_table_declared_in_the_config_takes_the_restored_rows(directory, tmp_path):
    with embank.open(tmp_path / "source") as source:
        source.create_table("table", 4, shards=1).assign([0, 1], ones(2, 4))
        written, expected = source.checkpoint(), contents(source.table("table"))
    config = '[tables.table]\ndim = 4\ninitializer = "zeros"\nshards = 3\n[tables.new]\ndim = 1\n'
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        store = directory.open(config, restore=written.path)
    assert store.tables() == ["table", "new"]
    assert (contents(store.table("table")), store.table("table").num_shards) == (expected, 3)


@pytest.mark.parametrize("durability", ["log", "checkpoint"])
@pytest.mark.filterwarnings("ignore:.* is not restored")
def test_restore_at_the_start_applies_once_and_then_needs_no_source(
    directory, tmp_path, durability
):
    config = settings(storage={"durability": durability})
    with embank.open(tmp_path / "source") as source:
        written = trained(source).checkpoint({"a": b"1"})
    store = directory.open(config, restore=written.path)
    assert versions(store) == [written.version]
    assert store.checkpoints()[0].extra == {"a": b"1"}
    directory.crash()
    (tmp_path / "source").rename(tmp_path / "away")

    store = directory.open(config)
    begin(store)
    train(store, 8, 12)
    directory.stop()
    (tmp_path / "away").rename(tmp_path / "source")
    assert state(directory.open(config, restore=written.path)) == state_after(12)


def test_a_start_from_nothing_is_refused_and_can_be_tried_again(tmp_path):
    with pytest.raises(embank.NotFoundError, match="absent"):
        embank.open(tmp_path / "data", restore=tmp_path / "absent")
    with embank.open(tmp_path / "source") as source:
        trained(source)
    with embank.open(tmp_path / "data", restore=tmp_path / "source/checkpoints") as store:
        assert state(store) == state_after(8)


def test_shards_on_a_restart(embedded):
    store = embedded.open(settings(node={"shards": 2}))
    exact_table(store, "own", shards=5)
    exact_table(store, "default")
    embedded.stop()
    store = embedded.open(settings(node={"shards": 3}))
    assert [store.table(name).num_shards for name in store.tables()] == [5, 3]
    with embank.open(restore=store.checkpoint(), shards=4) as other:
        assert [other.table(name).num_shards for name in other.tables()] == [4, 4]
