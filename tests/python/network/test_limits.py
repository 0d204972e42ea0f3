"""Past a limit, a refusal names it. Broken and greedy clients do not keep good ones out."""

import contextlib
import resource
import socket
import struct
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import embank
from checks import SLACK, exact_table, noise, ones
from data_directory import PATIENCE, eventually, settings
from raw_client import RawClient, call_message, header, is_closed, message, open_link, part
from web import web_node_fixture  # noqa: F401

MIB = 1 << 20
DIM = 1024
IDS = np.arange(4096)  # Their rows have 16 MiB.


def limits(**keys):
    return settings(limits=keys)


def capped(kind, amount):
    return lambda: resource.setrlimit(kind, (amount, amount))


def peak_memory(node):
    status = Path(f"/proc/{node.process.pid}/status").read_text()
    return int(status.split("VmHWM:")[1].split()[0]) << 10


@pytest.fixture(params=["tcp", "shared"])
def link(request):
    return request.param


@pytest.fixture
def knock(link):
    """knock(node, data) opens a connection, sends what the node takes of `data`, and leaves it."""
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    with contextlib.ExitStack() as stack:

        def open_one(node, data=b""):
            connection = stack.enter_context(open_link(node.address, link))
            connection.settimeout(0.02)
            with contextlib.suppress(OSError):
                connection.sendall(data)
            return connection

        yield open_one


def greedy(pulls, ids=IDS):
    calls = (call_message(1 + number, "pull", tables=[part(ids)]) for number in range(pulls))
    return message(bootstrap={"questionId": 0}) + b"".join(calls)


def await_reply(connection):
    """Waits until the socket holds more than the answer to the bootstrap message."""
    connection.settimeout(PATIENCE)
    eventually(lambda: len(connection.recv(1000, socket.MSG_PEEK)) == 1000)


def assert_serves(table, ids=IDS):
    before = table.pull(ids)
    table.push(ids, ones(len(ids), DIM))
    assert (table.pull(ids) == before - 1).all()


def test_too_many_tables(new_store):
    store = new_store(limits(max_tables=3))
    for name in "abc":
        exact_table(store, name)
    with pytest.raises(embank.OutOfCapacityError, match="max_tables is 3"):
        exact_table(store, "d")
    exact_table(store, "a")
    store.drop_table("a")
    with pytest.raises(embank.OutOfCapacityError, match="shards, and max_tables"):
        exact_table(store, "d", shards=1024)
    exact_table(store, "d")
    assert (store.tables(), store.version) == (["b", "c", "d"], 5)


def test_a_store_with_more_tables_than_the_limit_still_opens(directory):
    store = directory.open()
    for name in "abc":
        exact_table(store, name).push([1], ones(1, 2))
    directory.crash()
    store = directory.open(limits(max_tables=1))
    assert [exact_table(store, name).pull(1).tolist() for name in "abc"] == [[-1, -1]] * 3


def test_dense_parameters_larger_than_the_memory(serve, connect):
    store = connect(serve(settings(node={"memory": "4MiB"})))
    store.init_dense({"a": ones(MIB // 2)})
    with pytest.raises(embank.OutOfCapacityError, match="memory of 4"):
        store.assign_dense({"b": ones(MIB)})
    assert store.assign_dense({"a": ones(MIB // 2)}) == 2


def test_messages_that_close_their_connection_say_why(serve_logged, raw):
    node = serve_logged()
    for data, words in [
        (header(65 * MIB), "64 MiB"),
        (struct.pack("<II", 512, 1), "512 segments"),
        (message(provide={"questionId": 1}), "only bootstrap, call"),
        (call_message(1, "hello") + call_message(2, "hello", on_answer=1), "bootstrap capability"),
        (b"".join(message(bootstrap={"questionId": n}) for n in range(1, 99)), "64 bootstraps"),
    ]:
        client = raw(node)
        client.socket.sendall(data)
        assert words in client.abort_reason()
    assert node.log().count("closed the connection of 127.0.0.1:") == 1


@pytest.mark.footprint
def test_small_requests_for_huge_replies(serve, connect, raw):
    node = serve()
    exact_table(connect(node), dim=DIM, shards=1024)
    client, start = raw(node), peak_memory(node)
    for method, arguments, words in [
        ("pull", {"tables": [part(range(10_000))]}, "32 MiB"),
        ("describe", {"tables": ["t"] * 50_000, "usage": True}, "each name once"),
        ("createTable", {"table": "u", "spec": '{"dim": 1000000}'}, "16384"),
        ("createTable", {"table": "u", "spec": "[" * 1000}, "nested"),
        ("beginSplit", {"bytes": 1 << 60}, "max_push_bytes"),
    ]:
        assert words in client.call(method, **arguments)["status"]["message"]
    assert client.error("contains", tables=[part([1])] * 10_000) == "none"
    assert peak_memory(node) - start < 100 * MIB


def test_a_split_change_cannot_hold_more_than_it_declared(serve, connect, raw):
    node = serve()
    client = raw(node)
    client.call("beginSplit", bytes=8)
    padding = {"tables": [{"table": "x" * (30 * MIB)}]}
    errors = [client.error("addParts", **padding) for _ in range(6)]
    assert (errors[0], errors[-1]) == ("none", "invalidArgument")


def test_connections_in_use_turn_the_next_away(serve, connect, raw):
    node = serve(
        limits(max_connections=2) + settings(training={"mode": "sync", "grads_to_wait": 3})
    )
    # A move to shared memory takes a free place, so the last connection stays on TCP.
    clients = [raw(node), RawClient(node.address)]
    clients[0].call("createTable", table="t", spec='{"dim": 2}')
    for rank, client in enumerate(clients):
        client.send("push", tables=[part([1], [1, 1])], rank=rank)
        client.call("hello")
    status = raw(node).call("hello")["status"]
    assert (status["error"], "max_connections is 2" in status["message"]) == ("busy", True)
    with pytest.raises(embank.UnavailableError, match="max_connections"):
        embank.connect(node.address, timeout=2)
    clients[1].close()
    assert connect(node).version == 1
    assert not is_closed(clients[0].socket)


def test_an_idle_connection_makes_room_and_its_client_goes_on(serve, connect):
    node = serve(limits(max_connections=1))
    first = exact_table(connect(node))
    assert exact_table(connect(node)).push([1], ones(1, 2)) == 2
    assert first.pull([1]).tolist() == [[-1, -1]]


@pytest.mark.footprint
def test_idle_connections_leave_descriptors_for_files(tmp_path, serve_logged, connect, knock):
    node = serve_logged(
        flags=["--data", tmp_path / "data"], preexec_fn=capped(resource.RLIMIT_NOFILE, 128)
    )
    store = connect(node, timeout=SLACK)
    table = exact_table(store)
    for _ in range(400):
        knock(node)
    assert table.push([1], ones(1, 2)) == connect(node, timeout=SLACK).checkpoint().version == 2
    assert "limit on open files" in node.log()
    assert len(node.log().splitlines()) < 10


def test_a_read_past_the_bytes_in_flight_is_refused_before_it_is_begun(serve, connect, raw, knock):
    node = serve(limits(max_bytes_in_flight="8MiB"))
    table = exact_table(connect(node), dim=DIM)
    client = raw(node)
    for _ in range(2):
        await_reply(knock(node, greedy(1)))
    status = client.call("pull", tables=[part(IDS)])["status"]
    assert (status["error"], "max_bytes_in_flight is 8" in status["message"]) == ("busy", True)
    assert client.error("pull", tables=[part([1])]) == "none"
    assert_serves(table)


@pytest.mark.parametrize("size", [1, 2])
def test_clients_take_turns_within_a_small_budget(new_cluster, connect, raw, size):
    cluster = new_cluster(size, limits(max_bytes_in_flight="1MiB"))
    tables = [exact_table(connect(cluster, timeout=PATIENCE), f"t{n}", DIM) for n in range(5)]
    client = raw(cluster)
    with ThreadPoolExecutor(len(tables)) as pool:
        sizes = [10_000, 10_000, 2000, 500, 1]  # The largest are split.
        work = pool.map(assert_serves, tables, map(np.arange, sizes))
        assert (
            client.error("assign", tables=[part(IDS + 10**6, ones(len(IDS), DIM), "t4")]) == "none"
        )
        list(work)


def test_split_reads_keep_their_pieces_while_they_take_turns(web_node, connect):
    node = web_node(limits(max_bytes_in_flight="8MiB"))
    tables = [exact_table(connect(node, timeout=PATIENCE), dim=DIM) for _ in range(6)]
    with ThreadPoolExecutor(len(tables)) as pool:
        assert not any(pool.map(lambda table: table.pull(np.arange(40_000)).any(), tables))
    written = node.metrics()("embank_sent_bytes_total")
    assert 0.9 < written / (len(tables) * 40_000 * DIM * 4) < 1.05


def test_reads_that_wait_for_a_version_leave_room_for_it(serve, connect, raw):
    node = serve(limits(max_bytes_in_flight="8MiB"))
    store = connect(node)
    table = exact_table(store, dim=DIM)
    store.init_dense({"w": ones(MIB)})
    waiting = [raw(node) for _ in range(8)]
    for client in waiting:
        client.send("pull", tables=[part(IDS)], minVersion=99)
        client.send("pullDense", minVersion=99)
        assert client.error("hello") == "none"
    assert_serves(table)
    assert not any(is_closed(client.socket) for client in waiting)


def test_a_connection_with_a_small_call_open_does_not_keep_its_turn(serve, connect, raw, knock):
    node = serve(limits(max_bytes_in_flight="8MiB"))
    table = exact_table(connect(node, timeout=SLACK), dim=DIM)
    await_reply(hog := knock(node, greedy(1)))
    poller = raw(node)
    poller.send("pull", tables=[part([1])], minVersion=99)
    assert poller.error("scan", table="t") == "none"
    hog.close()
    assert_serves(table, np.arange(20_000))


@pytest.mark.parametrize("method", ["pullDense", "describe"])
@pytest.mark.footprint
def test_replies_to_tiny_calls_are_reckoned_at_their_size(serve, connect, knock, method):
    node = serve(limits(max_bytes_in_flight="16MiB"))
    store = connect(node)
    if method == "describe":
        arguments = {"everything": True, "usage": True}
        for number in range(400):
            exact_table(store, f"{number:0200}", shards=1)
    else:
        arguments = {}
        store.init_dense({"w": ones(10 * MIB)})
    start = peak_memory(node)
    calls = b"".join(call_message(1 + number, method, **arguments) for number in range(200))
    connections = [knock(node, message(bootstrap={"questionId": 0}) + calls) for _ in range(12)]
    await_reply(connections[0])
    assert exact_table(store).push([1], ones(1, 2)) > 0
    time.sleep(0.5)
    assert peak_memory(node) - start < 200 * MIB


def test_a_round_is_larger_than_the_budget(serve, connect):
    ranks = 6
    node = serve(
        limits(max_bytes_in_flight="8MiB")
        + settings(training={"mode": "sync", "grads_to_wait": ranks})
    )
    tables = [exact_table(connect(node, rank=rank), dim=DIM) for rank in range(ranks)]
    with ThreadPoolExecutor(ranks) as pool:
        assert set(pool.map(lambda table: table.push(IDS, ones(len(IDS), DIM)), tables)) == {2}


def test_a_client_that_never_pauses_gives_way(serve, connect, raw):
    node = serve()
    table = exact_table(connect(node, timeout=SLACK))
    client, done = raw(node), threading.Event()
    # A release message gets no answer, so its sender never has to wait.
    flood = message(release={"id": 0, "referenceCount": 0}) * 100_000

    def send_flood():
        while not done.is_set():
            client.socket.sendall(flood)

    with ThreadPoolExecutor(1) as pool:
        sender = pool.submit(send_flood)
        try:
            time.sleep(0.2)
            for version in range(2, 50):
                assert table.push([1], ones(1, 2)) == version
        finally:
            done.set()
        sender.result()


@pytest.mark.footprint
def test_under_a_memory_cap_a_good_client_is_served_throughout(serve_logged, connect, knock):
    cap = 1536 * MIB
    node = serve_logged(
        settings(node={"devices": ["cpu"], "shards": 2}),
        preexec_fn=capped(resource.RLIMIT_DATA, cap),
    )
    table = exact_table(connect(node, timeout=2 * SLACK), dim=DIM)
    assert_serves(table)
    large, small = greedy(30), greedy(3000, [1])
    for count, data in [
        (1000, b""),
        (50, noise(0, 5000).tobytes()),
        (20, header(1 << 34)),
        (300, header(60 * MIB)),
        (40, header(60 * MIB) + bytes(20 * MIB)),
        (40, large),
        (40, small),
    ]:
        for _ in range(count):
            knock(node, data)
        assert_serves(table, IDS[:10])
        assert_serves(table)
    assert_serves(exact_table(connect(node, timeout=2 * SLACK), dim=DIM))
    assert peak_memory(node) < 800 * MIB  # They asked for more than 30 GiB.
    assert "max_bytes_in_flight" in node.log()
    assert len(node.log().splitlines()) < 50
