"""A full disk fails the checkpoint or refuses the push, and all works again once there is room."""

import contextlib
import re
import resource
import subprocess
from concurrent.futures import wait

import pytest

import embank
from checks import exact_table, ones, state
from data_directory import eventually, settings
from history import state_after, train, trained
from support import run_python

FULL = embank.OutOfCapacityError
NO_LOG = settings(storage={"durability": "checkpoint"})
# The limit on the size of files would also hit a file that holds the node's standard error.
QUIET = {"stderr": subprocess.DEVNULL}


@contextlib.contextmanager
def files_limited(served, size):
    """To the node, a file that may not grow looks like a full disk."""
    pid = served.node.process.pid
    limits = resource.prlimit(pid, resource.RLIMIT_FSIZE)
    resource.prlimit(pid, resource.RLIMIT_FSIZE, (size, limits[1]))
    yield
    resource.prlimit(pid, resource.RLIMIT_FSIZE, limits)


def push_until_refused(table):
    for _ in range(2000):
        table.push(range(1000), ones(1000, table.dim))


@pytest.mark.parametrize("size", [0, 1000])
def test_the_rows_of_a_failed_checkpoint_go_into_the_next(served, size):
    store = trained(served.open(NO_LOG, **QUIET))
    base = store.checkpoint()
    before = sorted((served.path / "checkpoints").iterdir())
    with files_limited(served, size):
        with pytest.raises(FULL, match=re.escape(str(served.path))):
            train(store, 8, 12).checkpoint()
        assert store.status()["storage"]["checkpoint_error"]
        assert store.checkpoints() == [base]
        assert sorted((served.path / "checkpoints").iterdir()) == before
        train(store, 12, 13)
    assert state(store.at(store.checkpoint())) == state_after(13)
    assert store.status()["storage"]["checkpoint_error"] is None


def test_an_error_that_nobody_read_is_raised_once(served):
    store = trained(served.open(NO_LOG, **QUIET))
    with files_limited(served, 1000):
        assert isinstance(store.checkpoint(wait=False).exception(), FULL)
        store.flush()
        wait([store.checkpoint(wait=False)])
        with pytest.raises(FULL):
            store.flush()
        store.flush()
        store.checkpoint(wait=False)
        with pytest.raises(FULL):
            store.close()


@pytest.mark.parametrize("durability", ["log", "fsync"])
@pytest.mark.parametrize("room_before_the_crash", [True, False])
def test_a_push_that_cannot_be_logged_is_refused_whole(served, durability, room_before_the_crash):
    store = served.open(settings(storage={"durability": durability}), **QUIET)
    table = exact_table(store, dim=64)
    with files_limited(served, 1 << 20):
        with pytest.raises(FULL, match="log"):
            push_until_refused(table)
        assert (table.pull(range(1000)) == -table.steps).all()
        assert store.version == 1 + table.steps
    if room_before_the_crash:
        assert table.push([1], ones(1, 64)) == 1 + table.steps
    expected = state(store)
    served.crash()
    assert state(served.open()) == expected


def test_a_log_at_twice_its_limit_refuses_pushes_until_a_checkpoint_succeeds(served):
    store = served.open(settings(storage={"max_log_bytes": "1MiB"}))
    table, folder = exact_table(store, dim=64), served.path / "checkpoints"
    away = folder.rename(served.path / "away")
    folder.write_text("A file where the folder should be.")
    with pytest.raises(FULL, match="checkpoint"):
        push_until_refused(table)
    folder.unlink()
    away.rename(folder)

    def pushed():
        with contextlib.suppress(FULL):
            return table.push(range(1000), ones(1000, 64))

    assert eventually(pushed) == 1 + table.steps
    assert (table.pull(range(1000)) == -table.steps).all()


def test_a_restore_that_cannot_be_recorded_changes_nothing(served):
    store = trained(served.open(**QUIET))
    store.checkpoint()
    train(store, 8, 12)
    with files_limited(served, 0), pytest.raises(FULL):
        store.restore()
    assert state(train(store, 12, 14)) == state_after(14)
    served.crash()
    assert state(served.open()) == state_after(14)


@pytest.mark.parametrize(("durability", "outcome"), [("checkpoint", "full 0"), ("log", "2")])
def test_close_raises_only_if_changes_are_lost(tmp_path, durability, outcome):
    script = """
        import resource, sys, embank
        store = embank.open(sys.argv[1], durability=sys.argv[2])
        store.create_table("t", 2).push([1], [[1, 1]])
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            store.close()
        except embank.OutOfCapacityError:
            print("full", end=" ")
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        print(embank.open(sys.argv[1]).version)
    """
    assert run_python(script, tmp_path, durability) == outcome
