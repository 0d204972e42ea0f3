"""One node's disk is full: changes are refused whole, reads go on, and nothing is lost."""

import contextlib
import resource

import numpy as np
import pytest

import embank
from checks import exact_table, ones, state
from data_directory import eventually, settings
from history import state_after, train, trained

IDS = np.arange(1500)
NO_LOG = settings(storage={"durability": "checkpoint"})


@contextlib.contextmanager
def files_limited(node, size):
    """To the node, a file that may not grow looks like a full disk."""
    limits = resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE)
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, (size, limits[1]))
    yield
    resource.prlimit(node.process.pid, resource.RLIMIT_FSIZE, limits)


def push_until_refused(table, ids):
    for _ in range(20_000):
        table.push(ids, ones(len(ids), table.dim))


@pytest.mark.parametrize("name", "ab")
def test_a_push_that_one_node_cannot_log_is_refused_whole(new_cluster, connect, name):
    cluster = new_cluster(durable=True)
    store = connect(cluster)
    table, other = exact_table(store, dim=16), exact_table(store, "other")
    table.push(IDS, ones(len(IDS), 16))
    with files_limited(cluster[name], cluster[name].log_bytes()):
        with pytest.raises(embank.OutOfCapacityError):
            push_until_refused(table, IDS)
        # Every node logs every version, also of pushes that pass it by.
        with contextlib.suppress(embank.OutOfCapacityError):
            for _ in range(1500):
                other.push(cluster["c"].ids(1), ones(1, 2))
        assert (table.pull(IDS) == -table.steps).all()

    def taken():
        with contextlib.suppress(embank.OutOfCapacityError):
            return table.push(IDS, ones(len(IDS), 16))

    eventually(taken)
    expected = state(store)
    assert (table.pull(IDS) == -table.steps).all()
    cluster.kill()
    cluster.start()
    assert state(store) == expected


@pytest.mark.parametrize("name", "ab")
def test_the_rows_of_a_checkpoint_that_one_node_failed_go_into_the_next(new_cluster, connect, name):
    cluster = new_cluster(config=NO_LOG, durable=True)
    store = trained(connect(cluster))
    base = store.checkpoint()
    with files_limited(cluster[name], 600), pytest.raises(embank.OutOfCapacityError):
        train(store, 8, 12).checkpoint()
    assert store.checkpoints() == [base]
    with embank.Checkpoint(train(store, 12, 13).checkpoint()) as written:
        assert state(written) == state_after(13)


def test_a_node_whose_last_checkpoint_fails_says_so_in_its_exit_status(new_cluster, connect):
    cluster = new_cluster(config=NO_LOG, durable=True)
    trained(connect(cluster))
    resource.prlimit(cluster["b"].process.pid, resource.RLIMIT_FSIZE, (600, 600))
    cluster["b"].process.terminate()
    assert cluster["b"].exit_status() == 1
