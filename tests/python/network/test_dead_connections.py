"""Addresses and connections that lead nowhere cost a moment, and slow ones are not given up."""

import contextlib
import socket
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from checks import SLACK, exact_table, let_it_arrive, ones, within
from client_shim import shimmed_fixture  # noqa: F401
from cluster import free_address, sync
from data_directory import PATIENCE, eventually
from proxy import Proxy, endpoint
from support import run_python

UPDATE = {"t": ([1], ones(1, 2))}
# A call that took its whole deadline would be far beyond SLACK.
LONG = 4 * SLACK


@contextlib.contextmanager
def dead_address(host, port, accepts):
    """It never answers. Unless it `accepts`, its queue is full, and so it drops every packet."""
    with contextlib.ExitStack() as stack:
        listener = socket.create_server((host, port), backlog=100 if accepts else 0)
        stack.enter_context(listener)
        for _ in range(0 if accepts else 3):
            filler = stack.enter_context(socket.socket())
            filler.setblocking(False)
            filler.connect_ex(listener.getsockname())
        yield f"{host}:{listener.getsockname()[1]}"


def fill_pool(store, connections):
    """Each call in flight has a connection of its own, which is then kept."""
    version = store.version + 1
    with ThreadPoolExecutor(connections) as pool:
        pulls = [pool.submit(store.pull, {"t": [1]}, version) for _ in range(connections)]
        let_it_arrive()
        store.push(UPDATE)
        for pull in pulls:
            pull.result()


@pytest.mark.parametrize("accepts", [False, True], ids=["drops packets", "accepts"])
def test_a_name_with_a_dead_address(serve, shimmed, tmp_path, accepts):
    port = endpoint(serve(listen=free_address()).address)[1]
    (addresses := tmp_path / "addresses").write_text("127.0.0.2 127.0.0.3 127.0.0.1")
    script = f"import embank; print(embank.connect('node.test:{port}', timeout={LONG}).version)"
    with dead_address("127.0.0.2", port, accepts), dead_address("127.0.0.3", port, accepts):  # noqa: SIM117
        with within(SLACK):
            assert run_python(script, env=shimmed(NODE_ADDRESSES=str(addresses))) == "0"


def test_a_name_that_moves_while_its_old_address_is_dialled(serve, shimmed, tmp_path):
    port = endpoint(serve(listen=free_address()).address)[1]
    (addresses := tmp_path / "addresses").write_text("127.0.0.2")
    script = f"""
        import embank, pathlib, sys, threading
        threading.Timer(0.5, pathlib.Path(sys.argv[1]).write_text, ["127.0.0.1"]).start()
        print(embank.connect("node.test:{port}", timeout={LONG}).version)
    """
    with dead_address("127.0.0.2", port, accepts=False), within(SLACK):
        assert run_python(script, addresses, env=shimmed(NODE_ADDRESSES=str(addresses))) == "0"


@pytest.mark.parametrize("accepts", [False, True], ids=["drops packets", "accepts"])
def test_a_list_with_a_dead_address(serve, accepts):
    node = serve()
    with dead_address("127.0.0.1", 0, accepts) as dead, within(SLACK):
        embank.connect([dead, node.address], timeout=LONG).close()


@pytest.mark.parametrize("restarts", [False, True], ids=["node stays", "node restarts"])
def test_all_pooled_connections_lead_nowhere(served, proxy_for, connect, restarts):
    exact_table(served.open())
    proxy = proxy_for(served.node)
    store = connect(proxy, timeout=LONG)
    fill_pool(store, 12)
    proxy.vanish()
    if restarts:
        served.crash()
        served.open()
    with within(SLACK):
        assert store.push(UPDATE) == 3
        assert store.pull({"t": [1]})["t"].tolist() == [[-2, -2]]


def test_a_connection_dies_while_its_push_waits_for_a_round(serve, proxy_for, connect):
    node = serve(sync(2))
    proxy = proxy_for(node)
    first, second = connect(proxy, rank=0, timeout=LONG), connect(node, rank=1, timeout=LONG)
    table = exact_table(second)
    waiting = first.push(UPDATE, wait=False)
    eventually(lambda: second.status()["waiting_pushes"] == 1)
    proxy.vanish()
    with within(SLACK):
        assert second.push(UPDATE) == waiting.result() == 2
    assert (table.steps, table.pull([1]).tolist()) == (1, [[-2, -2]])


def test_a_clusters_connections_lead_nowhere(new_cluster, connect):
    cluster = new_cluster(2, proxies=True)
    table, ids = exact_table(connect(cluster, timeout=LONG)), np.arange(100)
    table.push(ids, ones(100, 2))
    for node in cluster.nodes:
        node.front.vanish()
    with within(SLACK):
        assert table.push(ids, ones(100, 2)) == 3
        assert (table.pull(ids) == -2).all()


def test_a_slow_node_or_link_is_not_given_up(serve, proxy_for, connect):
    """Each call gets no reply for three seconds, each for another reason."""
    size = 600_000

    def waits_for_a_version(node, proxy, store):
        pull = pool.submit(store.pull, {"t": [1]}, 2)
        time.sleep(3)
        connect(node).table("t").push([1], ones(1, 1000))
        pull.result()

    def meets_a_frozen_node(node, proxy, store):
        with node.frozen():
            push = store.push({"t": ([1], ones(1, 1000))}, wait=False)
            time.sleep(3)
        push.result()

    def sends_slowly(node, proxy, store):
        proxy.rate = size // 3
        store.table("t").push(np.arange(size // 4000), ones(size // 4000, 1000))

    def receives_slowly(node, proxy, store):
        proxy.rate = size // 3
        store.table("t").pull(np.arange(size // 4000))

    def run(call, node, proxy):
        store = connect(proxy, timeout=PATIENCE)
        exact_table(store, dim=1000)
        (first,) = proxy.clients()
        call(node, proxy, store)
        assert first in proxy.clients(), call.__name__

    calls = waits_for_a_version, meets_a_frozen_node, sends_slowly, receives_slowly
    nodes = [serve() for _ in calls]
    with ThreadPoolExecutor(len(calls) + 1) as pool:
        list(pool.map(run, calls, nodes, [proxy_for(node) for node in nodes]))


def test_behind_a_load_balancer_a_slow_call_is_not_given_up(serve, connect):
    nodes, ids = [serve() for _ in range(3)], np.arange(120_000)
    for node in nodes:
        exact_table(connect(node), dim=1)
    with contextlib.closing(Proxy(*(node.address for node in nodes))) as balancer:
        table = connect(balancer, timeout=LONG).table("t")
        (first,) = balancer.clients()
        balancer.rate = 400_000
        assert not table.pull(ids).any()
        assert first in balancer.clients()
