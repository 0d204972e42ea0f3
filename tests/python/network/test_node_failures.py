"""Nodes that die, freeze or restart, and connections that speak nonsense."""

import contextlib
import socket
import struct
import time

import numpy as np
import pytest

import embank
from checks import SLACK, exact_table, let_it_arrive, ones, within
from proxy import endpoint

UPDATE = {"t": ([1], ones(1, 2))}


def test_a_killed_node_is_unavailable_by_the_deadline(serve, connect):
    node = serve()
    store = connect(node, timeout=0.5)
    table = exact_table(store)
    node.kill()
    for call in lambda: table.pull([1]), lambda: list(table.scan()), lambda: store.push(UPDATE):
        with within(SLACK), pytest.raises(embank.UnavailableError, match=node.address) as caught:
            call()
    assert caught.value.applied is False
    with within(SLACK):
        store.close()


def test_pushes_in_flight_all_end_by_their_own_deadlines(serve, connect):
    node = serve()
    store = connect(node, timeout=1)
    exact_table(store)
    with within(1 + SLACK), node.frozen():
        futures = [store.push(UPDATE, wait=False) for _ in range(30)]
        errors = [future.exception() for future in futures]
    assert all(isinstance(error, embank.TimeoutError) for error in errors)


def test_a_frozen_node_times_out_and_serves_again_when_it_thaws(serve, connect):
    node = serve()
    store = connect(node, timeout=1)
    table = exact_table(store)
    with node.frozen():
        with within(1 + SLACK), pytest.raises(embank.TimeoutError, match=node.address):
            table.pull([1])
        with within(1 + SLACK), pytest.raises(embank.TimeoutError) as caught:
            store.push(UPDATE)
    version = None if caught.value.applied is False else caught.value.resolve()
    assert (version, store.push(UPDATE)) in [(None, 2), (2, 3)]
    assert table.pull([1])[0, 0] == -table.steps == 1 - store.version


def test_a_push_that_fills_the_socket_of_a_frozen_node_times_out(serve, connect):
    node = serve()
    store = connect(node, timeout=1)
    table = exact_table(store, dim=1024)
    with node.frozen(), within(1 + SLACK):
        with pytest.raises(embank.TimeoutError):
            table.push(np.arange(6000), ones(6000, 1024))
        store.close()


def test_a_short_freeze_is_only_a_delay(serve, connect):
    node = serve()
    store = connect(node)
    exact_table(store)
    with node.frozen():
        future = store.push(UPDATE, wait=False)
        let_it_arrive()
    assert future.result() == store.version == 2


def test_an_idle_spell_longer_than_the_timeout_costs_nothing(serve, connect):
    store = connect(serve(), timeout=1)
    exact_table(store)
    time.sleep(1.5)
    assert store.push(UPDATE) == 2


@pytest.mark.parametrize(
    "call",
    [lambda store: store.pull({"t": [1]}), lambda store: store.push(UPDATE)],
    ids=["pull", "push"],
)
@pytest.mark.parametrize("versions_since", [0, 5])
def test_a_node_that_restarts_empty_tells_each_client_once(serve, connect, call, versions_since):
    node = serve()
    stores = [connect(node), connect(node)]
    for store in stores:
        exact_table(store).push([1], ones(1, 2))
    node.kill()
    # The client must be told of the loss even after the store has reached that version again.
    newcomer = connect(serve(listen=node.address))
    for _ in range(versions_since):
        exact_table(newcomer).assign([2], ones(1, 2))
    version = newcomer.version

    for store in stores:
        with pytest.raises(embank.RolledBackError) as caught:
            call(store)
        assert caught.value.version == 0
        assert store.version == version
    for store in stores:
        exact_table(store)
        store.push(UPDATE)
    assert newcomer.table("t").pull([1]).tolist() == [[-2, -2]]


def test_a_push_in_flight_is_not_applied_to_the_restarted_node(serve, connect):
    config = '[tables.t]\ndim = 2\ninitializer = "zeros"\n'
    node = serve(config)
    store = connect(node)
    table = store.table("t")
    store.push(UPDATE)
    node.kill()
    future = store.push(UPDATE, wait=False)
    serve(config, listen=node.address)
    assert isinstance(future.exception(), embank.RolledBackError)
    assert (len(table), table.steps) == (0, 0)
    assert table.push([1], ones(1, 2)) == 2


def test_a_worker_can_refill_a_restarted_node_at_the_version_it_saw(serve, connect):
    node = serve()
    store = connect(node)
    store.init_dense({"w": ones(2)}, version=40)
    model = store.pull_dense()
    node.kill()
    serve(listen=node.address)
    with pytest.raises(embank.RolledBackError):
        store.pull_dense()
    assert store.init_dense(model, version=model.version) is True
    assert (store.version, store.pull_dense()["w"].tolist()) == (40, [1, 1])


GARBAGE = {
    "http": b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n",
    "random": np.random.default_rng(0).bytes(100_000),
    "many segments": struct.pack("<II", 100_000, 1) + bytes(1000),
    "huge segment": struct.pack("<II", 0, 2**31) + bytes(1000),
    "wild pointer": struct.pack("<II", 0, 2) + struct.pack("<IHH", 4000, 9, 9) + bytes(8),
}


@pytest.mark.parametrize("kind", GARBAGE)
def test_garbage_closes_only_its_own_connection(serve, proxy_for, connect, kind):
    node = serve()
    proxy = proxy_for(node)
    table = exact_table(connect(proxy, timeout=5))
    proxy.down = True  # The client has to get by on the connection that it has.
    with (
        socket.create_connection(endpoint(node.address), timeout=SLACK) as connection,
        contextlib.suppress(ConnectionError),
    ):
        connection.sendall(GARBAGE[kind])
        while connection.recv(1 << 16):
            pass
    assert table.push([1], ones(1, 2)) == connect(node).version == 2


def test_connections_that_stall_block_nobody(serve, connect):
    node = serve()
    with contextlib.ExitStack() as stack:
        for count in range(24):
            connection = stack.enter_context(socket.create_connection(endpoint(node.address)))
            connection.sendall((struct.pack("<II", 0, 1000) + bytes(16))[:count])
        assert exact_table(connect(node)).push([1], ones(1, 2)) == 2


def test_a_clients_own_lr_outlives_a_restart(serve, connect):
    config = '[tables.t]\ndim = 2\ninitializer = "zeros"\n'
    node = serve(config)
    table = exact_table(connect(node))
    node.kill()
    serve(config, listen=node.address)
    with pytest.raises(embank.RolledBackError):
        table.pull([1])
    table.push([1], ones(1, 2))
    assert table.pull(1).tolist() == [-1, -1]


def test_connect_passes_over_a_node_that_accepts_but_never_answers(serve):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        addresses = [f"127.0.0.1:{silent.getsockname()[1]}", serve().address]
        with embank.connect(addresses, timeout=3) as store:
            assert store.version == 0
