"""`embank copy` between folders, and from nodes."""

import json
import os
import pty
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import embank
from certificates import Authority
from checks import state
from copies import (
    assert_newest_is,
    attempt,
    command,
    copy,
    largest_file,
    names,
    names_of,
    refusal,
    running,
    train,
)
from data_directory import contents, eventually, flip_bit, settings
from injected_faults import Fault, faults_fixture  # noqa: F401

KEEP_ONE = settings(checkpoint={"keep": 1})


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "backups" / "dest"


@pytest.fixture
def chain(embedded):
    """A full checkpoint and two increments."""
    store = embedded.open()
    return [train(store, seed) for seed in (1, 2, 3)]


def test_ancestors_come_along_and_what_is_there_is_skipped(chain, embedded, dest):
    assert copy(chain[1].path, dest) == ["copied", "copied"]
    assert_newest_is(dest, chain[1])
    inodes = {path: path.stat().st_ino for path in dest.glob("*/*")}
    assert copy(embedded.path, dest) == ["present", "present", "copied"]
    assert inodes == {path: path.stat().st_ino for path in inodes}
    assert names(dest) == names_of(*chain)
    assert contents(dest, "*/*") == contents(embedded.path / "checkpoints", "*/*")


HARM = {
    "a flipped bit": lambda directory: flip_bit(largest_file(directory), -1),
    "a damaged header": lambda directory: flip_bit(largest_file(directory), 20),
    "a short file": lambda directory: os.truncate(largest_file(directory), 100),
    "a missing file": lambda directory: largest_file(directory).unlink(),
    "a damaged manifest": lambda directory: flip_bit(directory / "manifest.json", 50),
    "no manifest": lambda directory: (directory / "manifest.json").unlink(),
}


@pytest.mark.parametrize("harm", HARM)
def test_damage_is_repaired_in_the_copy_and_an_error_in_the_source(harm, chain, dest, tmp_path):
    name = Path(chain[1].path).name
    copy(chain[2].path, dest)
    whole = contents(dest)
    HARM[harm](dest / name)
    assert f"{dest / name}/" in refusal(dest, tmp_path / "second")
    assert not list(tmp_path.glob("second/00000[23]-v*[0-9]"))
    assert copy(chain[2].path, dest) == ["present", "repaired", "present"]
    assert contents(dest) == whole


def test_a_folder_whose_log_is_ahead_is_refused(chain, embedded, dest):
    embedded.store.table("t").remove([1])
    assert "ahead of the newest checkpoint" in refusal(embedded.path, dest)
    assert not dest.exists()


def test_places_that_are_refused(chain, embedded, dest, tmp_path):
    source, before = chain[2].path, contents(embedded.path)
    assert "store's own folder" in refusal(source, embedded.path / "checkpoints")
    assert "data directory" in refusal(source, embedded.path)
    assert "files of a checkpoint" in refusal(source, chain[0].path)
    for inside in Path(source, "backup"), Path(source).with_name("2027-v1"):
        assert "name of a checkpoint" in refusal(source, inside)
    assert "is an address" in refusal(source, "127.0.0.1:1", cwd=tmp_path)
    assert "there is no checkpoint" in refusal(tmp_path / "typo", dest)
    assert "--full needs a node" in refusal(source, dest, "--full")
    assert attempt(source, dest, "--keep", "0").returncode == 2
    assert contents(embedded.path) == before
    assert not dest.exists()


def test_a_copy_onto_its_source_is_no_backup(chain, dest, tmp_path):
    copy(chain[2].path, dest)
    (link := tmp_path / "link").symlink_to(dest)
    for source in dest, link, dest / names_of(chain[0])[0]:
        assert "no second copy" in refusal(source, dest)
    assert "no second copy" in refusal(dest, link)
    assert "name of a checkpoint" in refusal(chain[2].path, dest / "000009-v9")
    assert names(dest) == names_of(*chain)


def test_a_folder_named_checkpoints_does_not_hide_those_beside_it(chain, dest, tmp_path):
    copy(chain[0].path, dest / "checkpoints")
    copy(chain[2].path, dest)
    copy(dest, tmp_path / "2027-v1")
    assert_newest_is(tmp_path / "2027-v1", chain[2])
    with embank.open(tmp_path / "new", restore=dest) as new:
        assert new.version == chain[2].version


def test_other_checkpoints_in_the_destination_are_never_mixed_or_overwritten(chain, dest, tmp_path):
    copy(chain[1].path, dest)
    before = contents(dest)
    with embank.open(tmp_path / "other") as other:
        assert "another store" in refusal(train(other, 1).path, dest)
    with embank.open(tmp_path / "fork", restore=chain[0].path) as fork:
        twin = train(fork, 9)
        assert names_of(twin) == names_of(chain[1])
        assert "is another checkpoint" in refusal(twin.path, dest)
    assert contents(dest) == before


@pytest.mark.parametrize("by_address", [False, True])
def test_the_newest_follows_a_restore_but_not_an_older_copy(by_address, served, dest, tmp_path):
    store = served.open()
    source = served.address if by_address else served.path
    first, second = train(store, 1), train(store, 2, tag="late")
    copy(source, dest)
    older = shutil.copytree(dest, tmp_path / "older")
    store.restore(first)
    for folder in dest, tmp_path / "fresh":
        copy(source, folder)
        assert state(embank.Checkpoint(folder)) == state(store)
        assert embank.Checkpoint(folder, "late").id == second.id
    copy(older, dest)
    copy(second.path, dest)
    assert state(embank.Checkpoint(dest)) == state(store)
    if not by_address:
        flip_bit(dest / "history.json", 40)
        copy(source, dest)
        assert_newest_is(dest, first)
    third = train(store, 3)
    copy(served.path, dest)
    assert_newest_is(dest, third)


@pytest.mark.parametrize("by_address", [False, True])
def test_a_new_store_gets_the_saves_and_tags_of_a_backup(by_address, served, dest, tmp_path):
    store = served.open(KEEP_ONE)
    best = train(store, 1, tag="best", full=True)
    save = train(store, 2, extra={"torch_state": b"dense"}, full=True)
    newest = train(store, 3, full=True)
    copy(served.address if by_address else served.path, dest)
    assert set(names_of(best, save, newest)) <= set(names_of(*store.checkpoints())) & set(
        names(dest)
    )
    with embank.open(tmp_path / "new", restore=dest) as new:
        assert state(new) == state(store)
        assert new.at(save).extra["torch_state"] == b"dense"
        assert save.id in [each.id for each in new.checkpoints()]
        assert state(new.at("best")) == state(store.at("best"))


def test_a_damaged_tagged_checkpoint_fails_the_copy_but_not_the_newest(embedded, dest):
    store = embedded.open()
    best, newest = train(store, 1, tag="best"), train(store, 2, full=True)
    flip_bit(largest_file(best.path), -1)
    assert str(largest_file(best.path)) in refusal(embedded.path, dest)
    assert_newest_is(dest, newest)
    assert not (dest / "tags.json").exists()


def test_only_keep_deletes(embedded, dest):
    store = embedded.open(KEEP_ONE)
    written = []
    for seed, tag in enumerate(["best", "worst", None, None]):
        written.append(train(store, seed, full=True, tag=tag))
        copy(embedded.path, dest)
    store.untag("worst")
    copy(embedded.path, dest)
    assert names(dest) == [*names_of(*written), "tags.json"]
    copy(embedded.path, dest, "--keep", 1)
    assert names(dest) == [*names_of(written[0], written[3]), "tags.json"]


def test_keep_spares_an_older_checkpoint_that_was_asked_for(embedded, dest):
    store = embedded.open()
    older, newer = train(store, 1), train(store, 2, full=True)
    copy(newer.path, dest)
    copy(older.path, dest, "--keep", 1)
    assert names(dest) == names_of(older, newer)


def test_a_store_that_was_started_from_a_backup_is_backed_up_there(chain, embedded, dest, tmp_path):
    copy(embedded.path, dest)
    embedded.store.restore(chain[1])
    copy(embedded.path, dest)
    with embank.open(tmp_path / "new", restore=dest) as new:
        later = train(new, 9)
        copy(tmp_path / "new", dest)
    assert_newest_is(dest, later)


def test_a_cluster_is_backed_up_through_any_node_and_starts_another(new_cluster, connect, dest):
    config = settings(checkpoint={"dir": "checkpoints", "keep": 1})
    cluster = new_cluster(3, config, durable=True)
    store = connect(cluster)
    requested = train(store, 1)
    store.table("t").remove([5])
    copy(cluster.address, dest, "--full")
    assert Path(requested.path).exists()
    assert len(names(dest)) == 1
    other = new_cluster(2, config, durable=True, start=False).start("--restore", dest)
    assert state(connect(other)) == state(store)


def test_a_guarded_node_whose_files_cannot_be_seen(serve, dest, tmp_path):
    authority = Authority(tmp_path)
    (token := tmp_path / "token").write_text("a made-up token for this test")
    # This path means the node's directory only to the node.
    (home := tmp_path / "home").mkdir()
    flags = ["--data", "/proc/self/cwd/data", "--token-file", token]
    node = serve(settings(tls=authority.issue()), flags=flags, cwd=home)
    access = {"token": token.read_text(), "ca_file": authority.ca_file}
    with embank.connect(node.address, **access) as store:
        assert not Path(train(store, 1).path).exists()
        store.table("t").remove([5])
        assert "token" in refusal(node.address, dest, "--ca-file", authority.ca_file)
        copy(node.address, dest, "--ca-file", authority.ca_file, "--token-file", token)
        assert state(embank.Checkpoint(dest)) == state(store)


def test_a_checkpoint_that_fails_is_no_backup(serve, dest):
    assert "directory" in refusal(serve().address, dest)
    assert not dest.exists()


@pytest.mark.parametrize(("mode", "group"), [(0o660, 0o070), (0o640, 0o050), (0o600, 0o000)])
def test_permissions_are_no_wider_than_the_sources(mode, group, chain, dest):
    source = Path(chain[0].path)
    for path in source.iterdir():
        path.chmod(mode)
    source.chmod(0o700 | group)
    copy(source, dest, umask=0)
    assert {path.stat().st_mode & 0o777 for path in dest.glob("*/*")} == {mode}
    assert (dest / source.name).stat().st_mode & 0o777 == 0o700 | group


@pytest.mark.parametrize("fault", [Fault.HUNG_WRITES, Fault.HUNG_READS, Fault.HUNG_SYNCS])
def test_a_second_copy_waits_and_goes_on_after_a_kill(fault, faults, chain, dest, tmp_path):
    partial = dest / f"{Path(chain[1].path).name}.partial"
    faults.begin(fault, partial)
    with running(tmp_path / "first", chain[2].path, dest) as first:
        eventually(lambda: list(partial.glob("*")))
        assert_newest_is(dest, chain[0])
        with running(tmp_path / "second", chain[2].path, dest) as second:
            second.await_output("waiting for another copy")
            first.process.send_signal(signal.SIGSTOP)
            faults.end()
            first.process.kill()
            assert second.wait() == 0
    assert contents(dest, "*/*") == contents(Path(chain[0].path).parent, "*/*")
    assert names(dest) == names_of(*chain)


def test_the_source_is_not_pruned_while_it_is_copied(faults, embedded, dest, tmp_path):
    store = embedded.open(KEEP_ONE)
    first = train(store, 1)
    faults.begin(Fault.HUNG_WRITES, dest)
    with running(tmp_path / "log", embedded.path, dest) as copying:
        eventually(lambda: list(dest.glob("*.partial/*")))
        later = train(store, 2, full=True)
        faults.end()
        assert copying.wait() == 0
    assert_newest_is(dest, first)
    (dest / "000009-v9.partial").mkdir()
    copy(embedded.path, dest)
    assert names(dest) == names_of(first, later)


def test_a_terminal_shows_progress_and_ctrl_c_is_a_failure(faults, chain, dest):
    ours, theirs = pty.openpty()
    faults.begin(Fault.SLOW, dest, 400)
    with subprocess.Popen(command(chain[2].path, dest), stderr=theirs) as process:
        os.close(theirs)
        shown = b""
        while b"%)" not in shown:
            shown += os.read(ours, 1000)
        process.send_signal(signal.SIGINT)
        faults.end()
        assert process.wait() == 1
    os.close(ours)
    copy(chain[2].path, dest)
    assert names(dest) == names_of(*chain)


def test_a_watch_feeds_a_follower_through_restarts_and_restores(served, follow, dest, tmp_path):
    store = served.open()
    first = train(store, 1, tag="first")
    with running(tmp_path / "log", served.address, dest, "--watch", "--keep", 1) as watch:
        follower = follow(dest)
        watch.await_version(first.version)
        served.crash()
        store = served.open()
        second = train(store, 2, full=True)
        follower.assert_reaches(second)
        third = train(store, 3, full=True)
        follower.assert_reaches(third)
        eventually(lambda: names_of(second)[0] not in names(dest))
        store.restore(first)
        watch.await_version(first.version)
        assert state(embank.Checkpoint(dest)) == state(store)
        eventually(lambda: "no longer on its history" in follower.log())
        watch.process.terminate()
        assert watch.wait() == 0
    manifests = contents(served.path, "checkpoints/*/manifest.json").values()
    assert [json.loads(each)["purpose"] for each in manifests].count("backup") == 1


def test_a_watch_waits_for_its_source_and_outlives_damage(embedded, dest, tmp_path):
    source = tmp_path / "source"
    store = embedded.open()
    first, second = train(store, 1), train(store, 2)
    with running(tmp_path / "log", source, dest, "--watch") as watch:
        watch.await_output("there is no checkpoint")
        assert "--keep N bounds it" in watch.output()
        copy(first.path, source)
        watch.await_version(first.version)
        damaged = shutil.copytree(second.path, tmp_path / names_of(second)[0])
        flip_bit(largest_file(damaged), -1)
        damaged.rename(source / damaged.name)
        watch.await_output("does not match its checksum")
        assert_newest_is(dest, first)
        shutil.rmtree(dest)
        third = train(store, 3)
        copy(third.path, source)
        watch.await_version(third.version)
        assert_newest_is(dest, third)
        watch.process.send_signal(signal.SIGINT)
        assert watch.wait() == 0
