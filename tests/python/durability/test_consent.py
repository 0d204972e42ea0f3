"""A store with a log goes back only with --accept-loss, and keeps what it gives up."""

import re
import shutil
from pathlib import Path

import pytest

import embank
from checks import state
from data_directory import contents, flip_bit, settings, used
from history import state_after, train, trained

CORRUPT = embank.CorruptCheckpointError
SETUP = 3  # The versions that the tables and the dense parameters take before the first change.

pytestmark = pytest.mark.filterwarnings("ignore:.*(As asked|there is no log)")


def segments(data_dir):
    return contents(data_dir, "log/*.log")


def set_aside(data_dir):
    return set(contents(data_dir, "log-abandoned-*/*.log").values())


def assert_told(client, version):
    with pytest.raises(embank.RolledBackError) as caught:
        client.tables()
    assert caught.value.version == version


@pytest.fixture
def apart(tmp_path):
    """The settings of a store whose checkpoints lie outside its data directory."""
    return settings(checkpoint={"dir": str(tmp_path / "shared")})


HARM = {
    "damaged": lambda logs: flip_bit(logs[0], used(logs[0]) // 2),
    "damaged in its start": lambda logs: flip_bit(logs[0], 30),
    "cut short": lambda logs: logs[0].write_bytes(logs[0].read_bytes()[: used(logs[0]) // 2]),
    "first segment lost": lambda logs: logs[0].unlink(),
    "last segment lost": lambda logs: logs[1].unlink(),
    "all lost": lambda logs: shutil.rmtree(logs[0].parent),
}


@pytest.mark.parametrize("harm", HARM)
def test_a_harmed_log_is_given_up_only_with_consent(served, harm):
    witness = trained(served.open())
    witness.checkpoint()
    for first, end in (8, 20), (20, 22):
        train(witness, first, end)
        served.crash()
        if end == 20:
            served.open()
    HARM[harm](served.logs())
    harmed = segments(served.path)
    with pytest.raises(CORRUPT, match="--accept-loss") as caught:
        embank.open(served.path)
    assert segments(served.path) == harmed
    version = int(re.search(r"go back to version (\d+) and give up", str(caught.value))[1])
    if harm not in ("last segment lost", "all lost"):
        assert f"versions {version + 1} to {SETUP + 22}," in str(caught.value)
    assert (version > SETUP + 8) == (harm in ("damaged", "cut short", "last segment lost"))

    assert state(served.open(accept_loss=True)) == state_after(version - SETUP)
    assert_told(witness, version)
    train(witness, version - SETUP, 24)
    served.crash()
    assert state(served.open()) == state_after(24)
    served.store.checkpoint()
    assert set_aside(served.path) == set(harmed.values())


def test_what_is_set_aside_twice_under_one_number_is_kept_twice(embedded):
    trained(embedded.open())
    kept = set()
    for _ in range(2):
        train(embedded.store, 8, 12)
        embedded.crash()
        log = embedded.logs()[0]
        flip_bit(log, used(log) * 3 // 4)
        kept |= set(segments(embedded.path).values())
        embedded.open(accept_loss=True)
    assert set_aside(embedded.path) == kept


def test_consent_takes_nothing_from_a_store_that_has_lost_nothing(embedded):
    trained(embedded.open()).checkpoint()
    train(embedded.store, 8, 12)
    embedded.crash()
    assert state(embedded.open(accept_loss=True)) == state_after(12)
    assert not set_aside(embedded.path)


def test_a_restore_keeps_the_later_changes_without_their_log(embedded):
    store = trained(embedded.open())
    first = store.checkpoint()
    train(store, 8, 12).checkpoint()
    store.restore(first)
    assert not set_aside(embedded.path)  # The later changes are all in a checkpoint.
    before = train(store, 8, 10).version
    store.restore()
    train(store, 8, 9).checkpoint()
    assert not set_aside(embedded.path)
    assert state(store.at(before)) == state_after(10)


@pytest.mark.parametrize("checkpoints", [0, 1])
@pytest.mark.parametrize("other_has_a_log", [True, False])
def test_the_folder_of_a_killed_store_is_not_taken_by_another(
    served, apart, config_file, tmp_path, checkpoints, other_has_a_log
):
    store = trained(served.open(apart))
    for _ in range(checkpoints):
        store.checkpoint()
    train(store, 8, 12)
    served.crash()
    before = contents(tmp_path / "shared")
    with pytest.raises(CORRUPT, match=rf"{re.escape(str(served.path))}.*dir of its own.*--accept"):
        embank.open(tmp_path / "other" if other_has_a_log else None, config=config_file(apart))
    assert contents(tmp_path / "shared") == before
    assert state(served.open(apart)) == state_after(12)


def test_the_folder_of_a_store_that_stopped_cleanly_can_change_hands(
    embedded, apart, config_file, tmp_path
):
    trained(embedded.open(apart))
    embedded.stop()
    with embank.open(tmp_path / "other", config=config_file(apart)) as other:
        train(other, 8, 10).checkpoint()
        train(other, 10, 12)
    train(embedded.open(apart), 12, 14)
    embedded.stop()
    with embank.open(tmp_path / "other", config=config_file(apart)) as other:
        assert state(other) == state_after(14)


@pytest.mark.parametrize("checkpoints", [0, 1, 3])
def test_a_log_is_not_deleted_for_the_checkpoints_of_another_history(
    served, apart, config_file, tmp_path, checkpoints
):
    store = trained(served.open(apart))
    store.checkpoint()
    train(store, 8, 20)
    served.crash()
    log = segments(served.path)
    with embank.open(tmp_path / "other", config=config_file(apart), accept_loss=True) as other:
        for number in range(checkpoints):
            train(other, 100 + number, 101 + number).checkpoint()
        train(other, 8, 9)
        theirs = state(other)
    with pytest.raises(CORRUPT, match=rf"version {SETUP + 20}.*another store.*--accept-loss"):
        embank.open(served.path, config=config_file(apart))
    assert segments(served.path) == log
    assert state(served.open(apart, accept_loss=True)) == theirs
    train(served.store, 9, 10).checkpoint()
    assert set_aside(served.path) == set(log.values())


def test_an_old_copy_of_the_data_directory_is_refused(served, apart, config_file, tmp_path):
    store = trained(served.open(apart))
    old = shutil.copytree(served.path, tmp_path / "old")
    train(store, 8, 10).checkpoint()
    train(store, 10, 12)
    served.crash()
    with pytest.raises(CORRUPT, match=rf"ends at version {SETUP + 8}.*--accept-loss"):
        embank.open(old, config=config_file(apart))
    assert state(served.open(apart)) == state_after(12)


@pytest.mark.parametrize("checkpoints", [0, 1])
def test_of_two_copies_of_a_data_directory_only_the_last_used_starts(
    served, serve, connect, apart, config_file, tmp_path, checkpoints
):
    trained(served.open(apart)).checkpoint()
    served.crash()
    twin = shutil.copytree(served.path, tmp_path / "twin")
    train(served.open(apart), 8, 12)
    served.crash()
    log = segments(served.path)
    with pytest.raises(CORRUPT, match=r"another copy.*--accept-loss"):
        embank.open(twin, config=config_file(apart))
    node = serve(apart, flags=["--data", twin, "--accept-loss"])
    store = train(connect(node), 100, 104)  # The copy reaches the original's version.
    for _ in range(checkpoints):
        store.checkpoint()
    node.kill()
    with pytest.raises(CORRUPT, match="--accept-loss"):
        embank.open(served.path, config=config_file(apart))
    assert segments(served.path) == log


def test_consent_spares_a_checkpoint_whose_damage_a_start_does_not_meet(embedded):
    extra = Path(trained(embedded.open()).checkpoint({"a": b"note"})) / "extra.safetensors"
    embedded.crash()
    flip_bit(extra, -3)
    assert state(embedded.open(accept_loss=True)) == state_after(8)


@pytest.mark.filterwarnings("ignore:.*which is not there")
@pytest.mark.parametrize("name", ["manifest.json", "table*"])
def test_consent_passes_a_restored_checkpoint_that_is_damaged(embedded, name):
    store = trained(embedded.open(), 4)
    store.checkpoint()
    restored = train(store, 4, 8).checkpoint(full=True)
    train(store, 8, 10).restore(restored)
    embedded.stop()
    flip_bit(max(Path(restored).glob(name)), -3)
    with pytest.raises(CORRUPT, match="--accept-loss"):
        embedded.open()
    assert state(embedded.open(accept_loss=True)) == state_after(4)


def test_a_start_that_found_nothing_to_restore_does_not_count_as_a_crash(embedded, apart, tmp_path):
    with pytest.raises(embank.NotFoundError):
        embedded.open(apart, restore=tmp_path / "typo")
    shutil.rmtree(embedded.path)
    assert embedded.open(apart).version == 0


def test_a_restore_that_does_not_apply_is_told(embedded, serve_logged, tmp_path):
    trained(embedded.open())
    embedded.stop()
    told = rf"none is not restored: .* version {SETUP + 8}"
    with pytest.warns(UserWarning, match=told):
        embedded.open(restore=tmp_path / "none").close()
    node = serve_logged(flags=["--data", embedded.path, "--restore", tmp_path / "none"])
    assert re.search(told, node.log())


@pytest.mark.parametrize("name", "ac")
@pytest.mark.parametrize("checkpoints", [0, 1])
def test_a_node_on_an_empty_directory_is_refused_and_waited_for(
    new_cluster, connect, name, checkpoints
):
    cluster = new_cluster(durable=True)
    store = trained(connect(cluster["b"]), 4)
    kept = max((store.checkpoint().version for _ in range(checkpoints)), default=0)
    train(store, 4, 8)
    cluster[name].kill()
    for _ in range(2):  # The first start leaves that directory no longer quite empty.
        refusal = cluster[name].refusal("--data", cluster.folder / "typo").splitlines()[-1]
        assert re.search(rf"go back to version {kept} and give up .*--accept-loss", refusal)
    if name == "c":
        assert f"versions {kept + 1} to {SETUP + 8}" in refusal
        assert "--accept-loss" in store.status()["nodes"][2]["problem"]
    cluster.start()
    assert state(train(store, 8, 10)) == state_after(10)
    assert not any(set_aside(node.data_dir) for node in cluster.nodes)


def test_a_cluster_does_not_take_the_folder_of_one_that_was_killed(new_cluster, connect):
    ours = new_cluster(2, durable=True)
    trained(connect(ours)).checkpoint()
    train(connect(ours), 8, 12)
    ours.kill()
    folder = settings(checkpoint={"dir": str(ours.folder / "checkpoints")})
    theirs = new_cluster(2, folder, durable=True, start=False)
    assert "dir of its own" in theirs.lead.refusal().splitlines()[-1]
    assert state(connect(ours.start())) == state_after(12)


@pytest.mark.parametrize("name", "ac")
@pytest.mark.parametrize("consents", [False, True], ids=["put back", "accepted"])
def test_a_node_on_an_older_copy_of_its_directory_is_refused(new_cluster, connect, name, consents):
    cluster = new_cluster(durable=True)
    store, node = trained(connect(cluster["b"])), cluster[name]
    kept = store.checkpoint().version
    train(store, 8, 10)
    with node.dead():
        backup = shutil.copytree(node.data_dir, cluster.folder / "backup")
    train(store, 10, 20)
    state(store)  # Every node has heard of the last version.
    node.kill()
    node.launch("--data", backup)
    assert node.exit_status() == 1
    told = rf"go back to version {kept} and give up versions {kept + 1} to {SETUP + 20}.*--accept"
    assert re.search(told, node.stderr().splitlines()[-1])
    if not consents:
        assert state(connect(cluster.start())) == state_after(20)
        return
    log = segments(cluster["b"].data_dir)
    node.start("--data", backup, "--accept-loss")
    cluster.await_up()
    assert_told(store, kept)
    train(store, 8, 10).checkpoint()
    assert state(store) == state_after(10)
    assert log[max(log)] in set_aside(cluster["b"].data_dir)


def test_a_lead_that_has_not_met_its_members_does_not_vouch_for_the_checkpoints(
    new_cluster, connect
):
    cluster = new_cluster(2, durable=True)
    store = trained(connect(cluster))
    store.checkpoint()
    old = shutil.copytree(cluster.lead.data_dir, cluster.folder / "old")
    train(store, 8, 10)
    cluster.kill()
    cluster.lead.start("--data", old)
    cluster.lead.stop()
    assert "--accept-loss" in cluster.lead.refusal("--data", cluster.folder / "new")


def test_what_was_logged_takes_consent_even_after_the_log_is_turned_off(new_cluster, connect):
    cluster = new_cluster(2, durable=True)
    state(trained(connect(cluster)))
    cluster.kill()
    cluster.config = settings(storage={"durability": "checkpoint"})
    cluster.lead.start()
    assert "--accept-loss" in cluster["b"].refusal("--data", cluster.folder / "typo")
    assert state(connect(cluster.start())) == state_after(8)


def test_with_consent_the_lead_gives_up_a_checkpoint_that_a_member_cannot_load(
    new_cluster, connect
):
    cluster = new_cluster(2, durable=True)
    store = trained(connect(cluster), 4)
    store.checkpoint()
    newest = Path(train(store, 4, 8).checkpoint(full=True))
    cluster.kill()
    flip_bit(max(newest.glob("node1-table*"), key=lambda file: file.stat().st_size), -3)
    assert "start the lead once with --accept-loss" in cluster["b"].refusal()
    cluster.lead.start("--accept-loss")
    assert state(connect(cluster.start())) == state_after(4)


def test_the_consent_of_one_node_is_none_for_another(new_cluster, connect):
    cluster = new_cluster(durable=True, start=False)
    cluster["b"].accepts_loss = True
    store = trained(connect(cluster.start("--accept-loss")["b"]))
    cluster["c"].kill()
    assert "--accept-loss" in cluster["c"].refusal("--data", cluster.folder / "typo")
    cluster.start()
    assert state(store) == state_after(8)


def test_a_member_whose_log_is_damaged_takes_consent_too(new_cluster, connect):
    cluster = new_cluster(durable=True)
    store = trained(connect(cluster))
    kept = store.checkpoint().version
    state(train(store, 8, 20))
    cluster["b"].kill()
    log = max((cluster["b"].data_dir / "log").glob("*.log"))
    flip_bit(log, used(log) // 2)
    damaged = log.read_bytes()
    assert re.search(rf"{log.name}.*--accept-loss", cluster["b"].refusal())
    cluster["b"].start("--accept-loss")
    cluster.await_up()
    assert_told(store, kept)
    assert damaged in set_aside(cluster["b"].data_dir)


@pytest.mark.parametrize("name", "ac")
def test_a_node_that_stopped_cleanly_may_have_a_new_directory(new_cluster, connect, name):
    cluster = new_cluster(durable=True)
    trained(connect(cluster["b"]))
    for _ in range(2):  # Nothing changes in the lead's second epoch, and no checkpoint names it.
        cluster[name].stop()
        cluster.start()
    cluster[name].stop()
    shutil.rmtree(cluster[name].data_dir)
    cluster.start()
    assert state(connect(cluster)) == state_after(8)
