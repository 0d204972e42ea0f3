"""Writing checkpoints: what the call gives, increments, `keep` and the schedule."""

import gc
import pickle
import shutil
import time
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import pytest

import embank
from checks import exact_table, noise, ones, refused, state
from data_directory import eventually, settings, versions
from history import train, trained


def test_what_a_checkpoint_says_about_itself(directory):
    store = trained(directory.open())
    assert store.checkpoints() == []
    version = store.version
    written = store.checkpoint({"position": b"17"})
    path = Path(written.path)

    assert written.version == store.version == version
    assert (written.full, written.automatic, written.extra) == (True, False, {"position": b"17"})
    assert abs(written.created - datetime.now(timezone.utc)) < timedelta(minutes=10)
    assert path.parent == directory.path / "checkpoints"
    assert written.bytes == sum(file.stat().st_size for file in path.iterdir())
    assert {file.suffix for file in path.iterdir()} == {".json", ".safetensors"}

    (listed,) = store.checkpoints()
    assert {listed} == {written}
    assert (listed.path, listed.bytes, listed.extra) == (written.path, written.bytes, written.extra)
    storage = store.status()["storage"]
    assert (storage["checkpoint_version"], storage["checkpoint_error"]) == (version, None)
    assert (storage["durability"], storage["checkpoint_dir"]) == ("log", str(path.parent))


def test_a_relative_directory_stays_put_when_the_process_moves(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with embank.open("my dàta/run 1") as store:
        monkeypatch.chdir("/")
        assert Path(trained(store).checkpoint()).parent == tmp_path / "my dàta/run 1/checkpoints"


def test_an_empty_store_has_checkpoints_too(directory):
    store = directory.open()
    empty, written = state(store), store.checkpoint()
    assert (written.version, written.extra) == (0, {})
    trained(store).restore(written)
    assert state(store) == empty


def test_two_checkpoints_of_one_version_are_distinct(directory):
    store = trained(directory.open())
    first, second = store.checkpoint({"n": b"1"}), store.checkpoint({"n": b"2"})
    assert first != second
    assert [each.extra["n"] for each in store.checkpoints()] == [b"1", b"2"]
    assert store.at(first.version).extra == {"n": b"2"}


def test_without_waiting_the_version_is_fixed_at_the_call(directory):
    store = trained(directory.open())
    table, data = exact_table(store), bytearray(b"before")
    pushes = [table.push([1], ones(1, 2), wait=False) for _ in range(20)]
    future = store.checkpoint({"data": data}, wait=False)
    data[:] = b"after!"
    table.push([1], ones(1, 2))
    assert isinstance(future, Future)
    store.flush()
    assert future.done()
    assert future.result().version == pushes[-1].result()
    with store.at(future.result()) as view:
        assert (view.table("t").pull(1)[0], view.extra) == (-20, {"data": b"before"})


def test_close_waits_for_a_checkpoint(directory):
    store = trained(directory.open())
    future = store.checkpoint(wait=False)
    store.close()
    assert future.done()
    embank.Checkpoint(future.result()).verify()


def test_checkpoints_asked_for_at_once_take_turns(directory):
    store = trained(directory.open(settings(checkpoint={"keep": 8})))
    with ThreadPoolExecutor(4) as pool:
        written = list(pool.map(lambda n: store.checkpoint({"n": bytes([n])}), range(8)))
    assert set(store.checkpoints()) == set(written)
    assert [store.at(each).extra["n"][0] for each in written] == list(range(8))


def test_a_callback_may_use_the_store(directory):
    store, seen = trained(directory.open()), Future()

    def callback(_):
        store.flush()
        seen.set_result(store.checkpoint(wait=False))

    store.checkpoint(wait=False).add_done_callback(callback)
    assert seen.result(60).result(60).version == store.version


def test_extra_outlives_its_store_and_its_process(directory):
    store = trained(directory.open())
    store.checkpoint({"a": b"1"})
    first, second = store.checkpoints()[0], store.checkpoints()[0]
    copy = pickle.loads(pickle.dumps(first))
    store.close()
    assert copy == first
    assert copy.extra == second.extra == {"a": b"1"}


def test_a_dropped_store_frees_its_directory_although_its_results_live(tmp_path):
    store = trained(embank.open(tmp_path))
    kept = [store.checkpoint(wait=False).result(), *store.checkpoints()]
    del store
    gc.collect()
    with embank.open(tmp_path) as store:
        assert store.version == kept[0].version


ODD_NAMES = ["../up", "a/b", ".", "A", "a", "nul\0", 'é"\\\n', "__metadata__", "x" * 255, "rows"]


def test_any_name_will_do_for_a_table_a_parameter_or_an_extra(directory):
    store = directory.open()
    for number, name in enumerate(ODD_NAMES):
        exact_table(store, name).push([number], ones(1, 2))
    store.init_dense({name: noise(n, 2) for n, name in enumerate(ODD_NAMES)}, optimizer="adam")
    extra = {name: bytes(range(n)) for n, name in enumerate(ODD_NAMES)}
    expected = state(store)
    directory.crash()
    written = directory.open().checkpoint(extra)
    directory.crash()
    store = directory.open()
    assert (state(store), store.tables()) == (expected, ODD_NAMES)
    assert store.at(written).extra == extra
    assert sorted(each.name for each in directory.path.iterdir()) == ["checkpoints", "lock", "log"]


def test_an_extra_larger_than_a_message(directory):
    store = directory.open()
    extra = {"small": b"s", "model": np.random.default_rng(0).bytes((33 << 20) + 1)}
    store.checkpoint(extra)
    same = store.checkpoints()[0].extra == extra
    assert same


@pytest.mark.parametrize(
    ("extra", "word"),
    [
        ([b"a"], "dict"),
        ({1: b"a"}, "name"),
        ({"": b"a"}, "name"),
        ({"a": "text"}, "'a'.*bytes"),
        ({"a": 5}, "bytes"),
    ],
)
def test_a_bad_extra_is_refused(tmp_path, extra, word):
    with embank.open(tmp_path) as store:
        with refused(store, match=word):
            store.checkpoint(extra)
        assert store.checkpoints() == []


def test_an_increment_holds_only_what_changed(directory):
    store = directory.open()
    table = store.create_table("t", 64, optimizer="adagrad")
    table.push(range(10_000), noise(0, 10_000, 64))
    base = store.checkpoint()
    table.push(range(0, 10_000, 100), noise(1, 100, 64))
    table.remove(range(1, 10_000, 100))
    part, whole = store.checkpoint(), store.checkpoint(full=True)
    assert (part.full, whole.full) == (False, True)
    assert part.bytes < 0.02 * base.bytes
    assert state(store.at(part)) == state(store.at(whole)) == state(store)


def test_increments_follow_rows_and_tables_that_come_and_go(directory):
    store = directory.open(settings(checkpoint={"keep": 10}))
    exact_table(store, "ballast").push(range(1000), ones(1000, 2))
    table, expected = exact_table(store), {}
    for act in [
        lambda: table.push([1, 2, 3], ones(3, 2)),
        lambda: table.remove([1, 2, 99]),
        lambda: table.push([1], 5 * ones(1, 2)),
        lambda: (table.remove([3]), table.push([3, 4], ones(2, 2)), table.remove([4])),
        lambda: (store.drop_table("t"), exact_table(store).push([7], ones(1, 2))),
        lambda: store.drop_table("t"),
        lambda: exact_table(store, dim=3),
    ]:
        act()
        expected[store.checkpoint()] = state(store)
    assert [each.full for each in expected] == [True] + [False] * 6
    for checkpoint, held in expected.items():
        assert state(store.at(checkpoint)) == held
        store.restore(checkpoint)
        assert state(store) == held


def test_a_long_chain_ends_in_a_full_checkpoint_which_frees_it(embedded):
    store = embedded.open(settings(checkpoint={"keep": 1}))
    table = exact_table(store)
    table.push(range(1000), ones(1000, 2))
    store.checkpoint()
    for length in range(1, 20):
        assert len(embedded.folders()) == length
        table.push([length], ones(1, 2))
        if (newest := store.checkpoint()).full:
            break
        assert state(embank.Checkpoint(newest)) == state(store)
    assert newest.full
    eventually(lambda: embedded.folders() == [Path(newest)])


def test_increments_as_large_as_their_base_end_the_chain(embedded):
    store = embedded.open()
    table, kinds = exact_table(store), []
    for _ in range(4):
        table.push(range(1000), ones(1000, 2))
        kinds.append(store.checkpoint().full)
    assert any(kinds[1:])


def test_small_increments_of_a_large_store_go_on_until_their_bytes_end_the_chain(embedded):
    store = embedded.open(settings(node={"shards": 1}))
    wide, narrow = exact_table(store, "wide", dim=1024), exact_table(store, "narrow", dim=1)
    wide.push(range(2000), ones(2000, 1024))
    store.checkpoint()
    for _ in range(20):
        narrow.push(range(1000), ones(1000, 1))
        assert not store.checkpoint().full
    wide.push(range(2000), ones(2000, 1024))
    assert [store.checkpoint().full for _ in range(2)] == [False, True]


def test_a_full_checkpoint_soon_frees_a_dropped_table(embedded):
    store = embedded.open()
    exact_table(store, "gone").push(range(1000), ones(1000, 2))
    table = exact_table(store)
    store.checkpoint()
    store.drop_table("gone")
    table.push([1], ones(1, 2))
    assert [store.checkpoint().full for _ in range(2)] == [False, True]


def test_every_5_versions_keeping_3(directory):
    store = directory.open(settings(checkpoint={"every_versions": 5, "keep": 3}))
    table = exact_table(store)
    while store.version < 100:
        version = table.push([1], ones(1, 2))
        if version % 5 == 0:
            eventually(lambda due=version: versions(store)[-1:] == [due])
    assert versions(store) == [90, 95, 100]
    assert all(each.automatic for each in store.checkpoints())
    assert store.at(95).table("t").pull(1)[0] == -94
    with pytest.raises(embank.NotFoundError, match="99"):
        store.at(99)


def test_requested_and_automatic_checkpoints_are_kept_apart(embedded):
    store = embedded.open(settings(checkpoint={"every_versions": 4, "keep": 1}))
    table = exact_table(store)
    store.checkpoint()
    requested = store.checkpoint({"mine": b"!"})
    for _ in range(20):
        table.push([1], ones(1, 2))
    eventually(lambda: versions(store)[-1] > 17)
    assert [each.automatic for each in store.checkpoints()] == [False, True]
    assert store.restore(requested).extra == {"mine": b"!"}


def test_the_timer_writes_only_after_a_change(directory):
    store = trained(directory.open(settings(checkpoint={"every": "50ms"})))
    eventually(lambda: versions(store)[-1:] == [store.version])
    newest = store.checkpoints()[-1]
    time.sleep(0.3)
    assert (store.checkpoints()[-1], newest.automatic) == (newest, True)


def test_a_clean_stop_writes_a_checkpoint_if_anything_changed(directory):
    config = settings(storage={"durability": "checkpoint"}, checkpoint={"every": "never"})
    expected = state(trained(directory.open(config)))
    directory.stop()
    written = directory.folders()
    assert state(embank.Checkpoint(*written)) == state(directory.open(config)) == expected
    directory.stop()
    assert directory.folders() == written


@pytest.mark.parametrize("reader", ["the store", "its path"])
def test_keep_spares_a_checkpoint_that_is_being_read(directory, reader):
    store = trained(directory.open(settings(checkpoint={"keep": 1})))
    store.checkpoint()
    pinned, expected = train(store, 8, 9).checkpoint(), state(store)
    with store.at(pinned) if reader == "the store" else embank.Checkpoint(pinned.path) as view:
        for number in 9, 10:
            train(store, number, number + 1).checkpoint(full=True)
        assert Path(pinned).exists()
        assert state(view) == expected
        view.verify()
    eventually(lambda: [Path(store.checkpoint(full=True))] == directory.folders())


@pytest.mark.filterwarnings("ignore:.*(there is no log|As asked)")
def test_checkpoints_can_lie_apart_from_the_data(directory, tmp_path):
    config = settings(checkpoint={"dir": "elsewhere"})
    store = trained(directory.open(config))
    assert Path(store.checkpoint()).parent == tmp_path / "elsewhere"
    expected = state(store)
    directory.crash()
    shutil.rmtree(directory.path)
    assert state(directory.open(config, accept_loss=True)) == expected


def test_calls_about_checkpoints_end_by_their_deadline_on_a_frozen_node(served, connect):
    trained(served.open()).checkpoint()
    store = connect(served, timeout=0.3)
    with served.node.frozen():
        for call in store.checkpoint, store.checkpoints, store.at, store.restore:
            with pytest.raises(embank.TimeoutError):
                call()


def test_a_checkpoint_that_a_crash_cuts_short_is_either_listed_or_an_error(served):
    store = served.open()
    exact_table(store, dim=256).push(range(20_000), ones(20_000, 256))
    future = store.checkpoint(wait=False)
    served.crash()
    served.open()
    if future.exception() is None:
        assert store.checkpoints() == [future.result()]
    else:
        assert isinstance(future.exception(), embank.UnavailableError)
    assert store.checkpoint().version == 2
    assert not list(served.path.glob("checkpoints/*.partial"))


def test_a_manifest_may_be_long(directory):
    store = directory.open()
    for number in range(300):
        exact_table(store, '[{"\\' * 20 + str(number), shards=1)
    store.table(store.tables()[0]).push([1], ones(1, 2))
    written, before = store.checkpoint(), state(store)
    assert (Path(written) / "manifest.json").stat().st_size > 200_000
    assert state(store.at(written)) == before
    directory.stop()
    assert state(directory.open()) == before
