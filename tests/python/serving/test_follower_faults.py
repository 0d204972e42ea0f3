"""A follower through damage, gaps, rollbacks, restarts and a lack of memory."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embank
from checks import exact_table, let_it_arrive, ones, state
from cluster import free_address
from data_directory import PATIENCE, eventually, flip_bit, settings
from following import without_slots
from history import train, trained
from support import run_embank


def largest_file(checkpoint):
    return max(Path(checkpoint.path).glob("table*"), key=lambda path: path.stat().st_size)


def held_by(checkpoint):
    return without_slots(embank.Checkpoint(checkpoint))


def flip_last_bit(path):
    flip_bit(path, path.stat().st_size - 1)


DAMAGE = {
    "rows": (largest_file, flip_last_bit),
    "header": (largest_file, lambda path: flip_bit(path, 20)),
    "short": (largest_file, lambda path: path.write_bytes(path.read_bytes()[:-8])),
    "missing": (largest_file, Path.unlink),
    "dense": (lambda each: Path(each.path) / "dense.safetensors", flip_last_bit),
    "manifest": (lambda each: Path(each.path) / "manifest.json", lambda path: flip_bit(path, 99)),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_it_serves_on_through_damage_until_the_next_full_checkpoint(embedded, follow, kind):
    trainer = trained(embedded.open(), 24)
    good = trainer.checkpoint()
    before = held_by(good)
    follower = follow(embedded.path)
    choose, damage = DAMAGE[kind]
    with follower.frozen():
        bad = train(trainer, 24, 25).checkpoint()
        path = choose(bad)
        damage(path)
    follower.problem(str(path))
    status = follower.status()
    assert status["newest_version"] == bad.version
    assert status["lag_seconds"] > 0
    assert state(follower.store) == before

    follower.assert_reaches(train(trainer, 25, 30).checkpoint(full=True))
    status = follower.status()
    assert (status["problem"], status["lag_seconds"]) == (None, 0)
    assert follower.log().count(f"version {good.version}: {path}") == 1


def test_it_goes_as_far_as_it_can_and_on_once_a_file_is_put_back(embedded, follow):
    trainer = trained(embedded.open(), 40)
    trainer.checkpoint()
    running = follow(embedded.path)
    with running.frozen():
        good, bad, last = (train(trainer, n, n + 1).checkpoint() for n in (43, 45, 48))
        assert not any(each.full for each in (good, bad, last))
        path = largest_file(bad)
        flip_last_bit(path)
    followers = [running, follow(embedded.path)]
    for follower in followers:
        follower.problem(str(path))
        follower.assert_reaches(good)
        assert follower.status()["newest_version"] == last.version
    assert str(path) in run_embank("status", running.address).stdout
    flip_last_bit(path)
    for follower in followers:
        follower.assert_reaches(last)
        assert follower.log().count(str(path)) == 1


def test_a_gap_is_reported_and_a_lost_ancestor_is_none(embedded, follow, tmp_path):
    trainer = trained(embedded.open(), 40)
    base = trainer.checkpoint()
    folder = tmp_path / "copy"

    def deliver(checkpoint):
        copy = shutil.copytree(checkpoint.path, tmp_path / "on-its-way")
        return copy.rename(folder / Path(checkpoint.path).name)

    folder.mkdir()
    delivered = deliver(base)
    follower = follow(folder)
    first, second = (train(trainer, n, n + 1).checkpoint() for n in (43, 45))
    shutil.rmtree(delivered)
    deliver(second)
    follower.problem("needs its parent")
    assert state(follower.store) == held_by(base)
    deliver(first)
    follower.assert_reaches(second)


def test_it_catches_up_after_the_trainer_pruned_what_it_missed(embedded, follow):
    trainer = trained(embedded.open(settings(checkpoint={"keep": 1})))
    trainer.checkpoint()
    follower = follow(embedded.path)
    with follower.frozen():
        train(trainer, 8, 12).checkpoint()
        train(trainer, 12, 20).checkpoint(full=True)
        newest = train(trainer, 20, 28).checkpoint()
    follower.assert_reaches(newest)
    newest = trainer.checkpoint(full=True)
    follower.assert_reaches(newest)
    assert embedded.folders() == [Path(newest.path)]
    assert "goes on serving" not in follower.log()


def test_losing_the_newest_checkpoint_does_not_take_it_back(embedded, follow):
    trainer = trained(embedded.open())
    trainer.checkpoint()
    embedded.stop()
    newest = train(embedded.open(), 8, 12).checkpoint(full=True)
    expected = held_by(newest)
    embedded.stop()
    follower = follow(embedded.path)
    shutil.rmtree(newest.path)
    let_it_arrive()
    assert state(follower.store) == expected
    shutil.rmtree(embedded.path)
    follower.problem("there is no checkpoint")
    assert state(follower.store) == expected


def test_a_restart_of_the_trainer_fails_no_call(served, follow):
    trained(served.open()).checkpoint()
    follower = follow(served.path)
    epoch = follower.store.status()["epoch"]
    train(served.store, 8, 12)
    served.crash()
    follower.assert_reaches(train(served.open(), 12, 16).checkpoint())
    assert follower.store.status()["epoch"] != epoch


@pytest.mark.parametrize("sees_restore", [True, False], ids=["at once", "with the next checkpoint"])
def test_a_rollback_is_told_once_to_clients_that_saw_what_is_lost(
    embedded, follow, connect, sees_restore
):
    trainer = trained(embedded.open())
    target = trainer.checkpoint()
    follower = follow(embedded.path)
    early = connect(follower)
    exact_table(trainer, "lost")
    lost = train(trainer, 8, 12).checkpoint()
    follower.assert_reaches(lost)

    with follower.frozen():
        trainer.restore(target)
        exact_table(trainer, "lost", dim=7)  # It gets a table id that was used before.
        if not sees_restore:
            newest = train(trainer, 20, 30).checkpoint()
    eventually(lambda: "serves the newest" in follower.log())
    with pytest.raises(embank.RolledBackError) as caught:
        follower.store.pull({"users": [1]})
    assert caught.value.version == target.version
    if sees_restore:
        follower.assert_reaches(target)
        with pytest.raises(embank.TimeoutError):
            connect(follower, timeout=0.3).pull({"users": [1]}, min_version=lost.version)
        newest = train(trainer, 20, 30).checkpoint()
    follower.assert_reaches(newest)
    assert early.pull({"users": [1]}).version == newest.version
    assert follower.log().count("rolled back") == 1


def test_a_follower_that_starts_after_a_restore_skips_what_was_abandoned(embedded, follow):
    trainer = trained(embedded.open())
    target = trainer.checkpoint()
    train(trainer, 8, 12).checkpoint()
    trainer.restore(target)
    assert state(follow(embedded.path).store) == held_by(target)


def test_clients_outlast_a_restart_of_the_follower(embedded, follow):
    trainer = trained(embedded.open())
    first = trainer.checkpoint()
    follower = follow(embedded.path, listen=free_address())
    client = follower.store
    follower.kill()
    newest = train(trainer, 8, 12).checkpoint()
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(client.pull, {"users": [1]})
        follower = follow(embedded.path, listen=follower.address)
        assert pull.result().version == newest.version

    follower.stop()
    flip_last_bit(largest_file(newest))
    follow(embedded.path, listen=follower.address)
    with pytest.raises(embank.RolledBackError):
        client.pull({"users": [1]})
    assert state(client) == held_by(first)


def test_a_scan_outlasts_new_versions_but_not_a_restart(embedded, follow):
    trainer = embedded.open()
    table, ids = exact_table(trainer, dim=1024), np.arange(1000)
    table.assign(ids, ones(1000, 1024))
    trainer.checkpoint()
    config = settings(node={"shards": 1})
    follower = follow(embedded.path, config, listen=free_address())
    scan, broken = follower.store.table("t").scan(), follower.store.table("t").scan()
    seen = next(scan).ids.tolist()
    assert len(next(broken).ids) < 1000
    table.remove(ids[::2])
    table.assign(ids + 1000, ones(1000, 1024))
    follower.store.pull({"t": [1]}, min_version=trainer.checkpoint(full=True).version)
    seen += [id_ for part in scan for id_ in part.ids.tolist()]
    assert sorted(id_ for id_ in seen if id_ % 2 and id_ < 1000) == ids[1::2].tolist()
    follower.kill()
    follow(embedded.path, config, listen=follower.address)
    with pytest.raises(embank.UnavailableError, match="scan again"):
        next(broken)


def test_another_store_is_passed_over_until_it_is_the_only_one(embedded, follow, tmp_path):
    own = trained(embedded.open()).checkpoint()
    embedded.stop()
    follower = follow(embedded.path)
    with embank.open(tmp_path / "other") as other:
        exact_table(other).push([1], ones(1, 2))
        other.checkpoint()
        foreign = other.checkpoint(full=True)
    with follower.frozen():
        shutil.copytree(foreign.path, Path(own.path).with_name(Path(foreign.path).name))
    follower.problem("another store")
    assert state(follower.store) == held_by(own)
    shutil.rmtree(own.path)
    eventually(lambda: "serves the newest" in follower.log())
    with pytest.raises(embank.RolledBackError):
        follower.store.tables()
    follower.assert_reaches(foreign)


def test_a_checkpoint_that_does_not_fit_is_a_problem(embedded, follow):
    trainer = embedded.open()
    table, ids = exact_table(trainer, dim=1024), np.arange(3000)
    table.assign(ids, ones(3000, 1024))
    trainer.checkpoint()
    waiting = follow(embedded.path, settings(node={"memory": "8MiB", "shards": 2}), ready=False)
    follower = follow(embedded.path, settings(node={"memory": "16MiB", "shards": 2}))
    eventually(lambda: "memory limit of 8 MiB" in waiting.log())
    assert not waiting.has_spoken()

    # It has no room for a second copy, and needs none.
    table.push(ids[:100], ones(100, 1024))
    fits = trainer.checkpoint(full=True)
    follower.assert_reaches(fits)
    expected = held_by(fits)
    table.assign(ids + 3000, ones(3000, 1024))
    trainer.checkpoint()
    follower.problem("memory limit of 16 MiB")
    assert state(follower.store) == expected
    memory = follower.store.status()["nodes"][0]["memory"]
    assert 3000 * 4096 < memory["used"] < memory["limit"] == 16 << 20

    table.remove(np.arange(1000, 6000))
    newest = trainer.checkpoint(full=True)
    for each in follower, waiting.await_ready():
        each.assert_reaches(newest)


@pytest.mark.parametrize("name", ["embedded", "embedded/checkpoints"])
def test_it_waits_for_the_first_checkpoint(embedded, follow, tmp_path, name):
    address = free_address()
    follower = follow(tmp_path / name, listen=address, ready=False)
    eventually(lambda: "there is no checkpoint in" in follower.log())
    with pytest.raises(embank.UnavailableError, match="no checkpoint yet"):
        embank.connect(address, timeout=0.5)
    assert not follower.has_spoken()
    assert not embedded.path.exists()
    newest = trained(embedded.open()).checkpoint()
    assert state(follower.await_ready().store) == held_by(newest)


@pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_a_signal_ends_it_while_it_waits(follow, tmp_path, signum):
    follower = follow(tmp_path / "nothing", ready=False)
    eventually(lambda: "waits for a checkpoint" in follower.log())
    follower.process.send_signal(signum)
    assert follower.process.wait(PATIENCE) == 0
    assert follower.process.stdout.read() == ""


def test_a_signal_ends_it_while_it_loads_and_a_client_waits(embedded, follow, connect):
    trainer = embedded.open(settings(storage={"durability": "checkpoint"}))
    table = exact_table(trainer, dim=64)
    trainer.checkpoint()
    follower = follow(embedded.path)
    with ThreadPoolExecutor() as pool:
        pull = pool.submit(connect(follower, timeout=1).pull, {"t": [1]}, min_version=99)
        table.assign(np.arange(200_000), ones(200_000, 64))
        trainer.checkpoint()
        eventually(lambda: follower.status()["newest_version"] == trainer.version)
        follower.stop()
        assert isinstance(pull.exception(), embank.UnavailableError | embank.TimeoutError)
    assert "goes on serving" not in follower.log()


def test_min_version_waits_for_a_table_that_is_still_to_come(embedded, follow):
    trainer = embedded.open()
    trainer.checkpoint()
    follower = follow(embedded.path)
    version = exact_table(trainer).push([1], ones(1, 2))
    with ThreadPoolExecutor() as pool:
        pulled = pool.submit(follower.store.pull, {"t": [1]}, min_version=version)
        let_it_arrive()
        trainer.checkpoint()
        assert pulled.result()["t"].tolist() == [[-1, -1]]
    with pytest.raises(embank.NotFoundError):
        follower.store.pull({"never": [1]}, min_version=version)


@pytest.mark.parametrize("place", [".", "checkpoints"])
def test_other_peoples_files_are_passed_over(embedded, follow, place):
    trainer = trained(embedded.open())
    trainer.checkpoint()
    (embedded.path / place / "model.safetensors").write_text("not ours")
    (embedded.path / place / "unlistable").symlink_to("unlistable")
    follower = follow(embedded.path)
    written = train(trainer, 8, 10).checkpoint()
    follower.assert_reaches(written)
    assert embank.Checkpoint(embedded.path).version == written.version
