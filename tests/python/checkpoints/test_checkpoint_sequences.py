"""Checkpoints and restores in unusual orders, and folders that users have rearranged."""

import shutil
import threading
import warnings
from pathlib import Path

import pytest

import embank


def train(store, steps):
    table = store.create_table("t", 1, optimizer=embank.SGD(lr=1), initializer="zeros")
    for _ in range(steps):
        table.push([0], [[-1]])
    return table


def crashed_copy(store_path, copy):
    """What a kill at this moment would leave."""
    return shutil.copytree(store_path, copy)


def checkpoint_once_a_job_runs(store):
    while not store.status()["storage"]["checkpoint_running"]:
        pass
    store.checkpoint({"of": b"the rows that it knows"})


@pytest.fixture
def node(serve, tmp_path):
    return serve(f'[[node]]\ndata_dir = "{tmp_path / "data"}"')


def test_a_checkpoint_that_a_restore_overtakes_keeps_no_extra_of_the_lost_rows(node, connect):
    restorer = connect(node)
    train(restorer, 1)
    early = restorer.checkpoint({"ballast": bytes(20 << 20)})
    for _ in range(5):
        trainer = connect(node)
        train(trainer, 2)
        restoring = threading.Thread(target=lambda: restorer.restore(early, force=True))
        restoring.start()
        with pytest.raises(embank.RolledBackError):
            checkpoint_once_a_job_runs(trainer)
        restoring.join()
        assert trainer.version == 2
    assert [each for each in restorer.checkpoints(abandoned=True) if each.extra] == [early]


def test_a_client_hears_of_each_rollback_in_a_row(node, connect):
    first, second, bystander = connect(node), connect(node), connect(node)
    saved = [train(first, 2) and first.checkpoint() for _ in range(3)]
    assert bystander.version == saved[2].version
    first.restore(saved[1])
    with pytest.raises(embank.RolledBackError):
        bystander.tables()
    second.restore(saved[0], force=True)
    for client in first, bystander:
        with pytest.raises(embank.RolledBackError) as caught:
            train(client, 1)
        assert caught.value.version == saved[0].version == client.version


@pytest.mark.parametrize("key", ["[[node]]\ndata_dir", "[checkpoint]\ndir"])
def test_a_client_that_lost_nothing_hears_of_nothing(serve, connect, tmp_path, key):
    def restart(node):
        node.process.terminate()
        assert node.process.wait() == 0
        return serve(config, listen=node.address)

    config = f'{key} = "{tmp_path / "kept"}"'
    node = serve(config)
    trainer = connect(node)
    train(trainer, 1)
    node = restart(node)
    reader = connect(node)
    node = restart(node)
    assert reader.version == 2
    train(trainer, 3)
    trainer.restore()
    assert reader.table("t").pull([0]) == 1


def test_the_checkpoint_of_another_store_is_passed_over(tmp_path):
    with embank.open(tmp_path / "other") as other:
        foreign = [train(other, 1) and other.checkpoint(full=True) for _ in range(3)][-1]
    with embank.open(tmp_path / "own") as store:
        own = train(store, 1) and store.checkpoint()
        train(store, 20)
        shutil.copytree(foreign.path, tmp_path / "own/checkpoints/pretrained")
        assert [each.id for each in store.checkpoints()] == [own.id]
        crashed = crashed_copy(tmp_path / "own", tmp_path / "crashed")
    with pytest.warns(UserWarning, match="pretrained.* is of another store"):
        store = embank.open(crashed)
    with store:
        assert store.table("t").pull([0]) == 21


@pytest.mark.parametrize("how", ["added to", "linked"])
def test_pruning_leaves_alone_what_a_user_has_made_theirs(tmp_path, how):
    with embank.open(tmp_path / "data") as store:
        train(store, 1)
        path = Path(store.checkpoint().path)
        if how == "added to":
            (path / "eval").mkdir()
            (path / "eval" / "auc.txt").write_text("0.8")
        else:
            path.symlink_to(shutil.move(path, tmp_path / "archive"))
        later = [train(store, 1) and store.checkpoint(full=True) for _ in range(5)]
    assert not Path(later[0].path).exists()
    with embank.Checkpoint(path) as kept:
        assert kept.table("t").pull([0]) == 1


def test_after_a_restore_a_lost_log_is_told_and_an_earlier_checkpoint_can_serve(tmp_path):
    with embank.open(tmp_path / "data") as store:
        saved = [train(store, 1) and store.checkpoint(full=True) for _ in range(3)]
        store.restore(saved[1])
        train(store, 5)
        crashed = crashed_copy(tmp_path / "data", tmp_path / "crashed")
    shutil.rmtree(crashed / "checkpoints" / Path(saved[1].path).name)
    with pytest.raises(embank.CorruptCheckpointError, match="--accept-loss"):
        embank.open(crashed)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with embank.open(crashed, accept_loss=True) as store:
            assert store.version == saved[0].version
    assert any("set aside" in str(each.message) for each in caught)


def test_a_store_with_only_an_empty_checkpoint_counts_as_empty(tmp_path):
    with embank.open(tmp_path / "source") as source:
        path = (train(source, 2) and source.checkpoint()).path
    with embank.open(tmp_path / "data") as store:
        store.checkpoint()
    with embank.open(tmp_path / "data", restore=path) as store:
        assert store.table("t").pull([0]) == 2
