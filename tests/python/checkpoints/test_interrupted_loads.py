"""Whatever happens in the middle of a `store.load`, its tables are whole, or as they were."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import embank
import mid_copy
from checks import exact_table, ones, state
from cluster import NO_ANSWER
from data_directory import PATIENCE, eventually
from mid_copy import SMALL_CHANGES, drafted_rows, midway, signal_self

ROWS, DIM = 600, 512
SERVERS = ["node", pytest.param("cluster", marks=pytest.mark.long)]

KILLED_LOAD = """
import signal, sys, embank
from mid_copy import midway, signal_self
source, where, *config = sys.argv[1:]
store = embank.open(where, config=config[0]) if config else embank.connect(where)
with midway(store, "large", signal_self(signal.SIGKILL)):
    store.load(source)
"""


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A load of this is through with "small" by the time that it is in the middle of "large"."""
    with embank.open(tmp_path_factory.mktemp("source")) as store:
        exact_table(store, "small").push([1, 2], ones(2, 2))
        exact_table(store, "large", DIM).push(np.arange(ROWS), ones(ROWS, DIM))
        return store.checkpoint().path


@pytest.fixture(params=SERVERS)
def server(request, served, new_cluster):
    """The address of a durable store, and a function that kills and restarts a node of it."""
    if request.param == "cluster":
        cluster = new_cluster(3, SMALL_CHANGES, durable=True)
        return cluster.address, lambda: [cluster[name].restart() for name in "ba"]
    served.open(SMALL_CHANGES)
    return served.address, lambda: (served.crash(), served.open(SMALL_CHANGES))


def tables_of(store):
    return {part: value for part, value in state(store).items() if part != "version"}


def begun(store):
    """Gives the store one of the source's tables, with other rows, and says what it then holds."""
    exact_table(store, "small").assign([2, 3], 7 * ones(2, 2))
    return tables_of(store)


def assert_loaded(store):
    assert store.table("small").pull([1, 2, 3])[:, 0].tolist() == [-1, -1, 7]
    assert (len(store.table("large")), drafted_rows(store)) == (ROWS, {})
    assert (store.table("large").pull(np.arange(ROWS)) == -1).all()


def memory_used(store):
    status = store.status()
    return sum(node["memory"]["used"] for node in status.get("nodes") or [status])


def kill_a_load(*arguments):
    path = os.pathsep.join([str(Path(mid_copy.__file__).parent), *sys.path])
    command = [sys.executable, "-c", KILLED_LOAD, *arguments]
    child = subprocess.run(command, env={**os.environ, "PYTHONPATH": path}, timeout=PATIENCE)
    assert child.returncode == -signal.SIGKILL


@pytest.mark.parametrize("replace", [False, True])
def test_ctrl_c(new_store, source, replace):
    store = new_store(SMALL_CHANGES)
    before = begun(store)
    with pytest.raises(KeyboardInterrupt), midway(store, "large", signal_self(signal.SIGINT)):
        store.load(source, replace=replace)
    assert (tables_of(store), drafted_rows(store)) == (before, {})


def test_a_killed_client_leaves_nothing_and_its_memory_comes_back(server, source):
    address, _ = server
    with embank.connect(address) as store:
        before, used = begun(store), memory_used(store)
        kill_a_load(source, address)
        assert tables_of(store) == before
        eventually(lambda: not drafted_rows(store) and memory_used(store) <= used)


def test_a_killed_embedded_store_opens_as_it_was(embedded, config_file, source):
    before = begun(embedded.open())
    embedded.stop()
    kill_a_load(source, embedded.path, config_file(SMALL_CHANGES))
    store = embedded.open()
    assert (tables_of(store), drafted_rows(store)) == (before, {})
    store.load(source)
    assert_loaded(store)


def test_a_load_goes_on_across_a_kill_of_the_node(server, source):
    address, restart = server
    with embank.connect(address, timeout=PATIENCE) as store:
        begun(store)
        with midway(store, "large", restart):
            store.load(source)
        assert_loaded(store)
        restart()
        assert_loaded(store)


@pytest.mark.long
def test_a_node_that_stays_away_leaves_no_doubt(served, connect, source):
    before = begun(served.open(SMALL_CHANGES))
    with embank.connect(served.address, timeout=2) as store:
        with pytest.raises(NO_ANSWER) as caught, midway(served.store, "large", served.crash):
            store.load(source)
        assert caught.value.applied is False
    store = served.open()
    assert tables_of(store) == before
    eventually(lambda: not drafted_rows(store))


def test_a_node_that_comes_back_empty_gets_no_half_table(serve, connect, source):
    node = serve(SMALL_CHANGES)
    store = connect(node, timeout=PATIENCE)

    def restart():
        node.kill()
        serve(SMALL_CHANGES, node.address)

    with pytest.raises(embank.RolledBackError), midway(store, "large", restart):
        store.load(source)
    assert store.tables() == []


def test_nobody_sees_half_a_load(embedded, follow, source, tmp_path):
    store = embedded.open(SMALL_CHANGES)
    before, written = begun(store), []

    def look():
        assert tables_of(store) == before
        written.append(store.checkpoint())

    with midway(store, "large", look):
        store.load(source)
    assert_loaded(store)
    with embank.Checkpoint(written[0]) as view:
        assert tables_of(view) == before
    embank.export_checkpoint("npy", written[0].path, tmp_path / "export")
    assert not list(tmp_path.glob("export/**/*large*"))
    follower = follow(embedded.path / "checkpoints")
    assert follower.store.tables() == ["small"]
    follower.assert_reaches(store.checkpoint())
    assert len(follower.store.table("large")) == ROWS
    store.restore(written[0])
    assert tables_of(store) == before


def test_what_is_trained_meanwhile_stays(new_store, source):
    store = new_store(SMALL_CHANGES)
    begun(store)
    with midway(store, "large", lambda: store.table("small").push([9], ones(1, 2))):
        store.load(source)
    assert_loaded(store)
    assert store.table("small").pull([9])[0, 0] == -1


def test_a_table_that_appears_meanwhile_with_another_spec_stops_all(new_store, source):
    store = new_store(SMALL_CHANGES)
    with (
        pytest.raises(embank.InvalidArgumentError, match=r"large.*dim"),
        midway(store, "large", lambda: store.create_table("large", 3)),
    ):
        store.load(source)
    assert (store.tables(), drafted_rows(store)) == (["large"], {})
