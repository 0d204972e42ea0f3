"""An actor that dies ends its store, and a shard that is broken shows."""

import contextlib
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embank
from checks import exact_table, ones
from cluster import sync
from data_directory import PATIENCE, eventually
from injected_faults import Fault, faults_fixture  # noqa: F401
from support import run_embank, run_python
from web import start_with_fronts, web_node_fixture  # noqa: F401

pytestmark = pytest.mark.footprint

MIB = 1 << 20


@contextlib.contextmanager
def memory_left(process, more):
    """Limits its address space, as ulimit -v does."""
    size = int(Path(f"/proc/{process.pid}/statm").read_text().split()[0]) * resource.getpagesize()
    limits = resource.prlimit(process.pid, resource.RLIMIT_AS)
    resource.prlimit(process.pid, resource.RLIMIT_AS, (size + more, limits[1]))
    yield
    if process.poll() is None:
        resource.prlimit(process.pid, resource.RLIMIT_AS, limits)


def test_a_node_whose_memory_ends_exits_and_has_lost_nothing(serve_logged, connect, tmp_path):
    node = serve_logged(flags=["--data", tmp_path / "data"])
    store = connect(node, timeout=3)
    exact_table(store).push([1], ones(1, 2))
    # The little that is left serves the connection, so that it is an actor that runs out.
    with memory_left(node.process, MIB), pytest.raises(embank.Error):  # noqa: PT012
        for number in range(250):
            exact_table(store, f"more{number}", shards=1024)
    assert node.process.wait(PATIENCE) == 1
    assert "out of memory" in node.log()
    again = connect(serve_logged(flags=["--data", tmp_path / "data"]))
    assert again.table("t").pull([1]).tolist() == [[-1, -1]]


def test_a_node_says_so_if_its_memory_ends_inside_a_destructor(faults, serve_logged, connect):
    node = serve_logged()
    store = connect(node, timeout=0.5)
    faults.begin(Fault.NO_MEMORY_IN_DESTRUCTOR)
    with pytest.raises(embank.Error):
        exact_table(store)
    assert node.process.wait(PATIENCE) == 1
    assert "out of memory" in node.log()


@pytest.mark.parametrize(("folder", "actor"), [("log", "log"), ("checkpoints", "checkpointer")])
def test_a_node_exits_if_an_actor_of_its_disk_dies(
    faults, serve_logged, connect, tmp_path, folder, actor
):
    node = serve_logged(flags=["--data", tmp_path / "data"])
    store = connect(node, timeout=1)
    faults.begin(Fault.EXCEPTION, tmp_path / "data" / folder)
    with pytest.raises(embank.Error):  # noqa: PT012
        exact_table(store)
        store.checkpoint()
    assert node.process.wait(PATIENCE) == 1
    assert f"the {actor} failed" in node.log()


def test_an_embedded_store_fails_every_call_once_an_actor_has_died(faults, tmp_path):
    script = """
        import sys, time
        from concurrent.futures import ThreadPoolExecutor
        import embank, pytest
        from injected_faults import Fault, Faults

        store = embank.open(sys.argv[1], timeout=20)
        table = store.create_table("t", 1, optimizer=embank.SGD(lr=1), initializer="zeros")
        table.push([1], [[1]])
        waiting = ThreadPoolExecutor().submit(store.pull, {"t": [1]}, min_version=99)
        time.sleep(0.15)
        with Faults().during(Fault.EXCEPTION, sys.argv[1]):
            with pytest.raises(embank.UnavailableError, match="the log failed") as caught:
                table.push([1], [[1]])
        assert caught.value.applied is None
        for call in waiting.result, lambda: table.pull([1]), store.status, store.close:
            with pytest.raises(embank.UnavailableError, match="the log failed"):
                call()
        with embank.open(sys.argv[1]) as store:
            print(store.table("t").pull([1]))
    """
    assert run_python(script, tmp_path / "data") == "[[-1.]]"


@pytest.mark.parametrize("stride", [7, pytest.param(1, marks=pytest.mark.long)])
def test_no_call_is_left_waiting_whichever_allocation_fails(faults, tmp_path, stride):
    """It creates and drops no table, because destructors in CAF and JSON would then allocate."""
    script = """
        import contextlib, itertools, sys
        import embank, numpy as np
        from injected_faults import Fault, Faults

        faults, ids, reasons = Faults(), np.arange(20_000), set()
        for number in itertools.count(1, int(sys.argv[2])):
            store = embank.open(f"{sys.argv[1]}/{number}", shards=2, timeout=10)
            table = store.create_table("t", 1)
            store.init_dense({"w": np.zeros(2, "f")}, optimizer=embank.SGD())
            step = {"t": (ids, np.ones((len(ids), 1), "f"))}
            calls = [
                lambda: store.push(step, dense={"w": np.ones(2, "f")}),
                lambda: table.remove(ids[:9]),
                lambda: len(table),
            ]
            with faults.during(Fault.NO_MEMORY, number=number):
                for call in calls:
                    try:
                        call()
                    except embank.Error as error:
                        assert "memory" in str(error), (number, error)
                        reasons.add(str(error).split(",")[0])
            with contextlib.suppress(embank.Error):
                store.close()
            if faults.number() > 0:
                break
        print(reasons)
    """
    assert "the coordinator failed" in run_python(script, tmp_path, stride, timeout=600)


def test_a_push_that_the_node_has_no_memory_for_is_refused(serve, connect):
    node = serve()
    table = exact_table(connect(node, timeout=10), dim=1024)
    with memory_left(node.process, 64 * MIB):
        with pytest.raises(embank.OutOfCapacityError, match="no memory"):
            table.push(np.arange(40_000), np.zeros((40_000, 1024), np.float32))
        assert table.push([1], ones(1, 1024)) == 2


@pytest.mark.parametrize("size", [1, 2])
def test_a_broken_shard_shows(web_node, new_cluster, connect, size):
    if size == 1:
        node = front = web_node(sync(2))
        ids = np.arange(8000)
    else:
        cluster = new_cluster(size, sync(2), start=False)
        node, front = cluster["b"], start_with_fronts(cluster)[1]
        ids = node.ids(8000)
    store, other = (connect(node, rank=rank, timeout=PATIENCE) for rank in (0, 1))
    broken, intact = exact_table(store, dim=2048, shards=1), exact_table(store, "intact")
    late = other.table("t")
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(broken.push, ids, ones(len(ids), 2048))
        eventually(lambda: store.status()["waiting_pushes"] == 1)
        # Too little to merge the two ranks' gradients, which happens after the commit.
        with memory_left(node.process, 40 * MIB):
            late.push(ids[:1], ones(1, 2048))
            first.result()
            with pytest.raises(embank.UnavailableError, match="missed a committed change"):
                broken.pull(ids[:1])

    *others, own = store.status()["nodes"]
    assert [each["state"] for each in [*others, own]] == ["up"] * (size - 1) + ["broken"]
    assert "table 't' missed a committed change" in own["problem"]
    assert "BROKEN, table 't' missed" in run_embank("status", node.address).stdout
    assert front.get("/readyz").status == 503
    assert "\nembank_ready 0" in front.get("/metrics").text
    assert not intact.pull(ids[:1]).any()

    store.drop_table("t")
    eventually(lambda: front.get("/readyz").status == 200)
    assert store.status()["nodes"][-1]["state"] == "up"
