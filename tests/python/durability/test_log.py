"""A store comes back from its directory: the log, and its damage."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import embank
from checks import exact_table, let_it_arrive, noise, ones, state
from data_directory import eventually, flip_bit, settings, used, versions
from history import change, state_after, train, trained
from support import run_python

UPDATE = {"t": ([1], ones(1, 2))}
CORRUPT = embank.CorruptCheckpointError


@pytest.mark.parametrize("durability", ["log", "fsync"])
def test_every_kind_of_change_survives_crashes(directory, durability):
    config = settings(storage={"durability": durability})
    store = trained(directory.open(config))
    exact_table(store, "gone").push([1], ones(1, 2))
    store.drop_table("gone")
    store.table("users").assign([1], ones(1, 5), {"m": ones(1, 5)}, steps=1000)
    for first in 8, 16, 24:
        expected = state(train(store, first, first + 8))
        directory.crash()
        store = directory.open(config)
        assert state(store) == expected
    assert store.status()["storage"]["durability"] == durability


def test_a_version_that_was_jumped_to_survives(directory):
    directory.open().init_dense({"w": ones(2)}, version=10**12)
    directory.crash()
    store = directory.open()
    assert store.init_dense({"w": ones(2)}) is False
    assert store.checkpoint().version == store.version == 10**12


def test_refused_changes_are_not_replayed(directory):
    config = settings(training={"max_staleness": 0})
    store = directory.open(config)
    table = exact_table(store, dtype="float16", vocabulary_size=5)
    store.push(UPDATE)
    for call in [
        lambda: store.push(UPDATE, base_version=1),
        lambda: table.push([7], ones(1, 2)),
        lambda: table.assign([1], 1e9 * ones(1, 2)),
        lambda: store.push({**UPDATE, "absent": ([1], ones(1, 2))}),
    ]:
        with pytest.raises(embank.Error):
            call()
    expected = state(store)
    directory.crash()
    assert state(directory.open()) == expected


def test_the_argument_beats_the_config_which_beats_the_default(tmp_path, config_file):
    config = config_file(settings(node={"data_dir": "data"}, storage={"durability": "fsync"}))
    for given, expected in (None, "fsync"), ("log", "log"):
        with embank.open(config=config, durability=given) as store:
            assert store.status()["storage"]["durability"] == expected
            assert store.checkpoint().path.startswith(str(tmp_path / "data"))


def test_the_log_is_replayed_whatever_the_new_durability(embedded):
    trained(embedded.open())
    for first, durability in (8, "checkpoint"), (8, "log"), (12, "fsync"):
        embedded.crash()
        store = embedded.open(settings(storage={"durability": durability}))
        assert state(store) == state_after(first)
        if durability != "checkpoint":
            train(store, first, first + 4)


def test_replay_keeps_the_lr_that_staleness_gave(directory):
    store = directory.open(settings(training={"staleness_modulation": True}))
    exact_table(store)
    for _ in range(5):
        store.push({"t": ([1], 12 * ones(1, 2))}, base_version=1)
    directory.crash()
    assert directory.open().table("t").pull(1)[0] == -(12 + 12 + 6 + 4 + 3)


@pytest.mark.parametrize("end", ["crash", "stop"])
def test_staleness_is_counted_across_a_restart(served, end):
    config = settings(training={"staleness_modulation": True})
    store = served.open(config)
    exact_table(store)
    exact_table(store, "other")
    for _ in range(6):
        store.push({"t": ([2], ones(1, 2))})
        store.push({"other": ([2], ones(1, 2))})
    getattr(served, end)()
    served.open(config)
    store.push({"t": ([1], 12 * ones(1, 2))}, base_version=6)
    assert store.table("t").pull(1)[0] == -3


def test_sync_rounds_replay_to_the_same_bits(served, connect):
    store = served.open(settings(training={"mode": "sync", "grads_to_wait": 3}))
    store.create_table("t", 4, optimizer="adam")
    store.init_dense({"w": noise(0, 3)}, optimizer="adam")
    ranks = [connect(served, rank=rank) for rank in range(3)]
    for step in range(5):
        for rank in 2, 0, 1:
            grads = noise(3 * step + rank, 3, 4) * 100**rank
            ranks[rank].push({"t": ([1, 2, rank], grads)}, {"w": grads[0, :3]}, wait=False)
        for rank in ranks:
            rank.flush()
    expected = state(store)
    served.crash()
    assert state(served.open()) == expected  # In async mode, too.


def test_an_open_round_is_filled_again_after_a_crash(served, connect):
    config = settings(training={"mode": "sync", "grads_to_wait": 2})
    table = exact_table(served.open(config))
    a, b = connect(served, rank=0), connect(served, rank=1)
    waiting = a.push(UPDATE, wait=False)
    let_it_arrive()
    assert served.store.checkpoint().version == 1
    served.crash()
    served.open(config)
    assert b.push({"t": ([1], 10 * ones(1, 2))}) == waiting.result() == 2
    assert table.pull(1)[0] == -11


@pytest.mark.parametrize("end", ["crash", "checkpoint and crash", "stop"])
def test_a_retry_across_a_restart_is_applied_once(served, connect, proxy_for, end):
    store = served.open()
    proxy = proxy_for(served)
    table = exact_table(connect(proxy))
    proxy.cut_reply(stay_down=True)
    with ThreadPoolExecutor(1) as pool:
        pushing = pool.submit(table.push, [1], ones(1, 2))
        store.pull({"t": [1]}, min_version=2)
        eventually(lambda: proxy.down)
        if "checkpoint" in end:
            store.checkpoint()
        served.stop() if end == "stop" else served.crash()
        served.open()
        proxy.down = False
        assert pushing.result() == 2
    assert (table.pull(1)[0], store.version) == (-1, 2)


def test_a_push_that_was_resolved_as_lost_stays_lost_after_a_restart(served, connect, proxy_for):
    served.open()
    proxy = proxy_for(served)
    table = exact_table(connect(proxy, timeout=0.5))
    proxy.cut_request(stay_down=True)
    with pytest.raises((embank.UnavailableError, embank.TimeoutError)) as caught:
        table.push([1], ones(1, 2))
    served.crash()
    served.open()
    proxy.down = False
    assert caught.value.resolve() is None
    assert table.push([1], ones(1, 2)) == 2


def test_without_a_log_only_clients_that_saw_lost_versions_are_told(served, connect):
    config = settings(storage={"durability": "checkpoint"})
    early, late = served.open(config), connect(served)
    exact_table(early).push([1], ones(1, 2))
    early.checkpoint()
    late.push(UPDATE)
    served.crash()
    served.open(config)
    assert early.push(UPDATE) == 3
    with pytest.raises(embank.RolledBackError) as caught:
        late.push(UPDATE)
    assert (caught.value.version, late.push(UPDATE)) == (2, 4)


def test_the_log_stays_near_its_limit(directory):
    config = settings(storage={"max_log_bytes": "256KiB"}, checkpoint={"every": "never"})
    store = directory.open(config)
    table = exact_table(store, dim=64)
    for _ in range(100):
        table.push(range(100), ones(100, 64))
        assert store.status()["storage"]["log_bytes"] < (512 + 64) << 10
    assert versions(store)
    store.checkpoint()
    eventually(lambda: len(directory.logs()) == 1)


def test_a_change_larger_than_the_logs_limit_is_taken(directory):
    config = settings(storage={"max_log_bytes": "64KiB"})
    table = exact_table(directory.open(config), dim=64)
    assert [table.push(range(2000), ones(2000, 64)) for _ in range(3)] == [2, 3, 4]


@pytest.mark.parametrize("rest", ["cut off", "zeros"])
def test_a_torn_last_record_is_cut_off(embedded, tmp_path, rest):
    store = trained(embedded.open())
    (log,) = embedded.logs()
    start = used(log)
    change(store, 8)
    end = used(log)
    embedded.crash()
    data, whole = log.read_bytes(), embedded.path.rename(tmp_path / "whole")
    start = data.index(b"EMBR", start)  # The record before it ends in a random number of zeros.
    for size in start + 9, start + 30, (start + end) // 2, end - 1:
        shutil.copytree(whole, embedded.path)
        log.write_bytes(data[:size] + bytes(len(data) - size if rest == "zeros" else 0))
        with pytest.warns(UserWarning, match=re.escape(log.name)):
            store = embedded.open()
        assert state(store) == state_after(8)
        train(store, 8, 10)
        embedded.crash()
        assert state(embedded.open()) == state_after(10)
        embedded.stop()
        shutil.rmtree(embedded.path)


def test_a_client_whose_push_was_torn_off_is_told(served):
    store = served.open()
    exact_table(store).push(range(100), ones(100, 2))
    served.crash()
    (log,) = served.logs()
    log.write_bytes(log.read_bytes()[: used(log) - 50])
    served.open()
    with pytest.raises(embank.RolledBackError) as caught:
        store.push(UPDATE)
    assert caught.value.version == 1


@pytest.mark.parametrize("stride", [211, pytest.param(3, marks=pytest.mark.long)])
def test_damage_before_the_end_stops_the_start(embedded, stride):
    store = trained(embedded.open(), 4)
    (log,) = embedded.logs()
    last_record = used(log)
    change(store, 4)
    embedded.crash()
    for offset in range(0, last_record, stride):
        flip_bit(log, offset)
        with pytest.raises(CORRUPT, match=re.escape(log.name)):
            embedded.open()
        flip_bit(log, offset)
    assert state(embedded.open()) == state_after(5)


def test_a_missing_or_foreign_log_stops_the_start(embedded, tmp_path):
    trained(embedded.open()).checkpoint()
    for first in 8, 10:
        train(embedded.store, first, first + 2)
        embedded.crash()
        embedded.open()
    embedded.crash()
    with embank.open(tmp_path / "other") as other:
        trained(other)
        foreign = next((tmp_path / "other/log").glob("*.log")).read_bytes()
    for log in embedded.logs():
        data = log.read_bytes()
        log.unlink()
        with pytest.raises(CORRUPT, match=log.stem):
            embedded.open()
        log.write_bytes(foreign)
        with pytest.raises(CORRUPT, match=log.stem):
            embedded.open()
        log.write_bytes(data)
    assert state(embedded.open()) == state_after(12)


def test_a_log_whose_checkpoint_is_gone_stops_the_start(embedded):
    trained(embedded.open()).checkpoint()
    train(embedded.store, 8, 10)
    embedded.crash()
    shutil.rmtree(embedded.path / "checkpoints")
    with pytest.raises(CORRUPT, match="checkpoint"):
        embedded.open()


def test_a_data_directory_can_be_moved(embedded, tmp_path):
    trained(embedded.open()).checkpoint()
    train(embedded.store, 8, 10).checkpoint()
    train(embedded.store, 10, 12)
    embedded.crash()
    with embank.open(embedded.path.rename(tmp_path / "moved")) as store:
        assert state(store) == state_after(12)
        assert all(each.path.startswith(str(tmp_path / "moved")) for each in store.checkpoints())


def test_a_script_that_just_ends_loses_nothing(tmp_path):
    script = """
        import sys, embank
        store = embank.open(sys.argv[1], durability="checkpoint")
        table = store.create_table("t", 2)
        store.checkpoint(wait=False)
        table.push([1], [[1, 1]], wait=False)
    """
    run_python(script, tmp_path)
    with embank.open(tmp_path) as store:
        assert versions(store) == [1, 2]


def test_a_path_that_is_no_directory(tmp_path):
    (tmp_path / "file").write_text("mine")
    for path in tmp_path / "file", tmp_path / "file/below":
        with pytest.raises(embank.Error, match="file"):
            embank.open(path)
    for path in "", 5, b"data":
        with pytest.raises(embank.InvalidArgumentError, match="path"):
            embank.open(path)
    assert (tmp_path / "file").read_text() == "mine"
