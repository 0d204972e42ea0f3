"""Folders that are deleted, or whose mount drops away, under a running store."""

import contextlib
import shutil

import pytest

import embank
from checks import exact_table, ones, state
from cluster import NO_ANSWER
from data_directory import PATIENCE, contents, eventually, settings, unmounted, versions
from history import change, state_after, train, trained

UNAVAILABLE = embank.UnavailableError


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "shared"


@pytest.fixture
def apart(folder):
    """The settings of a store whose checkpoints lie outside its data directory."""
    return settings(checkpoint={"dir": str(folder)})


@pytest.mark.parametrize("name", ["alone", "a", "b"])
@pytest.mark.parametrize("full", [False, True], ids=["refused", "insisted on"])
def test_a_checkpoint_on_a_bare_mount_point_does_not_cut_the_log(
    served, new_cluster, connect, apart, folder, name, full
):
    cluster = None if name == "alone" else new_cluster(2, apart, durable=True)
    store = trained(connect(cluster) if cluster else served.open(apart), 4)
    store.checkpoint()
    train(store, 4, 6)
    with unmounted(folder):
        with pytest.raises(UNAVAILABLE, match=r"shared is no longer the folder.*mount"):
            store.checkpoint()
        eventually(lambda: not any(folder.iterdir()))
        if full:
            store.checkpoint(full=True)
            train(store, 6, 7).checkpoint()
        train(store, 7 if full else 6, 8)
    train(store, 8, 10)
    if cluster:
        cluster[name].restart()
    else:
        served.crash()
        served.open(apart)
    assert state(store) == state_after(10)
    assert state(store.at(store.checkpoint())) == state_after(10)


def test_a_folder_that_was_replaced_by_its_copy_is_watched_like_the_first(embedded, apart, folder):
    store = trained(embedded.open(apart))
    copy = shutil.copytree(folder, folder.with_name("copy"))
    shutil.rmtree(folder)
    copy.rename(folder)
    store.checkpoint()
    with unmounted(folder), pytest.raises(UNAVAILABLE, match="mount"):
        train(store, 8, 10).checkpoint()


def test_the_log_is_cut_again_once_the_mount_is_back(embedded, apart, folder, capfd):
    store = trained(embedded.open(apart))
    with unmounted(folder):
        store.checkpoint(full=True)
    assert "the log is kept" in capfd.readouterr().err
    assert len(embedded.logs()) == 2
    train(store, 8, 10).checkpoint()
    assert len(embedded.logs()) == 1


@pytest.mark.parametrize("checkpoints", [0, 1])
def test_a_store_does_not_start_on_a_bare_mount_point(
    served, config_file, apart, folder, checkpoints
):
    store = trained(served.open(apart))
    for _ in range(checkpoints):
        store.checkpoint()
    served.crash()
    with unmounted(folder), pytest.raises(embank.CorruptCheckpointError, match="mount"):
        embank.open(served.path, config=config_file(apart))
    assert state(served.open(apart)) == state_after(8)


def test_a_folder_that_another_store_has_taken_is_left_to_it(
    embedded, config_file, apart, folder, tmp_path
):
    store = trained(embedded.open(apart))
    shutil.rmtree(folder)
    with embank.open(tmp_path / "other", config=config_file(apart)) as other:
        exact_table(other)
    theirs = contents(folder)
    with pytest.raises(UNAVAILABLE, match=r"another store's"):
        store.checkpoint(full=True)
    assert contents(folder) == theirs


@pytest.mark.parametrize("how", ["deleted", "moved away"])
@pytest.mark.parametrize("fault", ["a restarts", "b restarts", "a is lost", "b is lost", "restore"])
def test_a_folder_that_was_made_anew_works_for_every_node(new_cluster, connect, how, fault):
    cluster = new_cluster(2, durable=True)
    store, folder = trained(connect(cluster), 4), cluster.folder / "checkpoints"
    store.checkpoint()
    train(store, 4, 8)
    shutil.rmtree(folder) if how == "deleted" else folder.rename(cluster.folder / "old")
    folder.mkdir()
    store.checkpoint(full=True)
    state(train(store, 8, 10))
    if fault == "restore":
        store.restore()
    else:
        cluster[fault[0]].wipe() if "lost" in fault else cluster[fault[0]].kill()
        cluster.start()
    assert state(connect(cluster)) == state_after(10 if "restarts" in fault else 8)


@pytest.mark.filterwarnings("ignore:.*(there is no log|is a full one)")
@pytest.mark.parametrize("lost", ["checkpoints", "."])
def test_a_stop_saves_a_store_whose_checkpoints_were_deleted(directory, lost):
    trained(directory.open()).checkpoint()
    shutil.rmtree(directory.path / lost)
    directory.stop()
    assert state(directory.open()) == state_after(8)


LOSSES = {
    "data_dir": shutil.rmtree,
    "log": lambda data: shutil.rmtree(data / "log"),
    "segment": lambda data: max(data.glob("log/*.log")).unlink(),
}


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("lies_apart", [False, True], ids=["inside", "apart"])
def test_a_node_without_its_log_refuses_changes_and_saves_what_it_holds(
    served, apart, loss, lies_apart
):
    config = apart if lies_apart else ""
    store = trained(served.open(config), 4)
    store.checkpoint()
    train(store, 4, 8)
    LOSSES[loss](served.path)
    for _ in range(2):
        with pytest.raises(UNAVAILABLE, match=r"log.* was deleted") as caught:
            change(store, 8)
        assert not getattr(caught.value, "applied", False)
        assert state(store) == state_after(8)
        eventually(lambda: store.status()["storage"]["checkpoint_version"] == store.version)
    served.crash()
    served.open(config)
    assert state(train(store, 8, 10)) == state_after(10)


def test_a_node_that_could_save_nothing_says_so_in_its_exit_status(served, apart, folder):
    trained(served.open(apart))
    shutil.rmtree(served.path)
    with unmounted(folder):
        served.node.process.terminate()
        assert served.node.process.wait(PATIENCE) == 1


def test_a_store_leaves_alone_the_one_that_was_opened_in_its_place(embedded, tmp_path):
    old = trained(embedded.open())
    shutil.rmtree(embedded.path)
    new = trained(embedded.open(), 4)
    before = contents(embedded.path)
    with pytest.raises(embank.Error, match="another store's"):
        old.close()
    assert contents(embedded.path) == before
    assert state(train(new, 4, 6)) == state_after(6)


@pytest.mark.parametrize("name", "ab")
@pytest.mark.parametrize("owner", "ab")
def test_a_cluster_keeps_all_that_it_acknowledged_as_a_data_dir_goes(
    new_cluster, connect, name, owner
):
    cluster = new_cluster(2, durable=True)
    store, ids = connect(cluster, timeout=PATIENCE), cluster[owner].ids(1)
    table = exact_table(store)
    table.push(range(20), ones(20, 2))
    table.pull(range(20))
    shutil.rmtree(cluster[name].data_dir)
    acknowledged = 1
    with contextlib.suppress(*NO_ANSWER):
        while acknowledged < 4:
            table.push(ids, ones(1, 2))
            acknowledged += 1
    # A member's loss stops only the changes that touch it.
    assert (acknowledged == 4) == ((name, owner) == ("b", "a"))
    eventually(lambda: versions(store) and not store.status()["storage"]["checkpoint_running"])
    cluster[name].restart()
    cluster.await_up()
    rows = connect(cluster).table("t").pull(range(20))[:, 0]
    assert (rows[ids[0]], rows.sum()) == (-acknowledged, -19 - acknowledged)
