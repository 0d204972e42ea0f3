"""Broken and greedy clients of the HTTP port cost a node little, and keep nobody out."""

import contextlib
import os
import random
import resource
import select
import socket
import struct
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from data_directory import eventually
from web import (
    start_with_fronts,
    web_node_fixture,  # noqa: F401
)

MOST_CONNECTIONS = 64
MANY_TABLES = 2000


@pytest.fixture
def sockets():
    """sockets(socket) keeps it open until the test ends."""
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (limits[1], limits[1]))
    with contextlib.ExitStack() as stack:
        yield stack.enter_context
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.fixture
def wordy(web_node, connect):
    """A node whose /metrics has 7 MB."""
    node = web_node()
    with connect(node) as store:
        for number in range(MANY_TABLES):
            store.create_table(str(number).ljust(255, '"'), 1, shards=1, ttl_steps=1)
    eventually(lambda: "\nembank_connections 0\n" in node.get("/metrics").text)
    return node


def descriptors(node):
    return len(os.listdir(f"/proc/{node.process.pid}/fd"))


def idle_descriptors(node):
    """The node may not yet have closed the connection that asked whether it is ready."""
    return min(time.sleep(0.02) or descriptors(node) for _ in range(10))


def cpu_seconds(node):
    fields = Path(f"/proc/{node.process.pid}/stat").read_text().rsplit(")", 1)[1].split()
    return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")


def was_closed(client):
    poll = select.poll()
    poll.register(client, select.POLLRDHUP)
    return bool(poll.poll(0))


def ask_without_reading(node):
    client = socket.socket()
    client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    client.connect(node.endpoint)
    client.sendall(b"GET /metrics HTTP/1.1\r\n\r\n")
    assert client.recv(12) == b"HTTP/1.1 200"
    return client


def test_bad_requests_are_refused_and_end_their_connection(web_node):
    node = web_node()
    start, smuggled = b"GET /healthz HTTP/1.1\r\n", b"GET / HTTP/1.1\r\n\r\n"
    for status, request in [
        (431, start + b"Cookie: " + b"x" * 1_000_000 + b"\r\n\r\n"),
        (431, start + b"A: b\r\n" * 10_000 + b"\r\n"),
        (431, b"GET /" + b"x" * 100_000),
        (413, start + b"Content-Length: 18\r\n\r\n" + smuggled),
        (413, start + b"Content-Length: 999999999999999\r\n\r\n"),
        (413, start + b"Transfer-Encoding: chunked\r\n\r\n" + smuggled),
        (405, b"POST / HTTP/1.1\r\nContent-Length: 1000000\r\n\r\n" + b"x" * 1_000_000),
        (400, start + b"Content-Length: -1\r\n\r\n"),
        (400, start + b"no colon\r\n\r\n"),
        (400, b"GET / HTTP/9.9\r\n\r\n"),
        (400, b"\x16\x03\x01\x02\x00\x01"),
    ]:
        answer = node.exchange(request)
        assert answer.startswith(b"HTTP/1.1 %d " % status), request[:60]
        assert answer.count(b"HTTP/1.1 ") == 1
    assert node.get("/healthz", {"Cookie": "x" * 30_000}).status == 200


def test_damaged_requests_and_resets_leave_nothing_behind(web_node):
    node = web_node()
    before, log = idle_descriptors(node), node.log()
    rng = random.Random(1)
    for _ in range(500):
        request = bytearray(b"GET /metrics?a HTTP/1.1\r\nAuthorization: Basic YTpi\r\n\r\n" * 2)
        for _ in range(rng.randrange(4)):
            request[rng.randrange(len(request))] = rng.randrange(256)
        with node.dial() as client:
            client.setsockopt(
                socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", rng.randrange(2), 0)
            )
            client.sendall(request[: rng.randrange(2 * len(request))])
    assert node.get("/metrics").status == 200
    eventually(lambda: descriptors(node) == before)
    assert node.log() == log


@pytest.mark.parametrize("opening", [b"", b"GET / HTTP/1.1\r\nX: "], ids=["idle", "dripping"])
def test_a_thousand_connections_do_not_keep_out_a_request(web_node, sockets, opening):
    node = web_node()
    before = descriptors(node)
    crowd = [sockets(node.dial()) for _ in range(1000)]
    for client in crowd:
        with contextlib.suppress(OSError):
            client.send(opening)
    with ThreadPoolExecutor() as pool:
        # The answer must come well before the node drops the idle clients at their deadline.
        answer = pool.submit(node.get, "/metrics", timeout=6)
        while not answer.done():
            assert descriptors(node) <= before + MOST_CONNECTIONS + 1  # One for reading /proc.
            for client in crowd:
                with contextlib.suppress(OSError):
                    client.send(opening[-1:])
    assert answer.result().status == 200
    assert was_closed(crowd[0])
    assert not was_closed(crowd[-1])


def test_a_flood_does_not_push_out_a_slow_client_of_another_host(web_node, sockets):
    node = web_node()
    slow = sockets(node.dial(source="127.0.0.2"))
    crowd = [sockets(node.dial()) for _ in range(200)]
    eventually(lambda: was_closed(crowd[100]))
    slow.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
    assert slow.recv(12) == b"HTTP/1.1 200"


def test_more_scrapers_than_places_are_all_answered(web_node, sockets):
    node = web_node()
    clients = []
    for _ in range(200):
        clients.append(sockets(node.dial()))
        clients[-1].sendall(b"HEAD /metrics HTTP/1.1\r\n\r\n")
    assert {client.recv(12) for client in clients} == {b"HTTP/1.1 200"}


@pytest.mark.footprint
def test_clients_that_do_not_read_hold_bounded_memory(wordy, sockets):
    size, before = len(wordy.get("/metrics").text), descriptors(wordy)
    fitting = (64 << 20) // size + 1
    for _ in range(fitting + 3):
        sockets(ask_without_reading(wordy))
    assert descriptors(wordy) - before <= fitting + 1  # The node may not have closed the last yet.
    assert wordy.get("/metrics").text.count("\nembank_table_rows{") == MANY_TABLES


@pytest.mark.footprint
def test_running_out_of_descriptors_is_survived_without_spinning(web_node, sockets):
    node = web_node()
    limits = resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE)
    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (0, limits[1]))
    waiting = sockets(node.dial())
    waiting.sendall(b"GET /healthz HTTP/1.1\r\n\r\n")
    start = cpu_seconds(node)
    assert not select.select([waiting], [], [], 0.5)[0]
    assert cpu_seconds(node) - start < 0.1

    resource.prlimit(node.process.pid, resource.RLIMIT_NOFILE, (descriptors(node) + 8, limits[1]))
    assert waiting.recv(12) == b"HTTP/1.1 200"
    for _ in range(30):
        sockets(node.dial())
    assert node.get("/metrics", timeout=6).status == 200


def test_health_is_answered_while_the_page_waits_for_another_node(new_cluster, sockets):
    cluster = new_cluster(2, start=False)
    lead, _ = start_with_fronts(cluster)
    with cluster["b"].frozen():
        pages = [sockets(lead.dial()) for _ in range(20)]
        for page in pages:
            page.sendall(b"GET /store.json HTTP/1.1\r\n\r\n")
        for path in "/healthz", "/readyz", "/metrics", "/traffic.json":
            assert lead.get(path).status == 200
        assert not select.select(pages, [], [], 0)[0]
        # If the node answered these pages in turn, they would take half a minute.
        start = time.monotonic()
        assert {page.recv(12) for page in pages} == {b"HTTP/1.1 200"}
        assert time.monotonic() - start < 10


@pytest.mark.footprint
def test_the_front_sleeps_when_nobody_asks(web_node):
    node = web_node()
    assert {node.get(path).status for path in ("/readyz", "/metrics", "/store.json")} == {200}
    tasks = Path(f"/proc/{node.process.pid}/task").iterdir()
    threads = [task for task in tasks if (task / "comm").read_text().startswith("http")]
    assert len(threads) == 4

    def sleeps():
        before = [(thread / "status").read_text().split("voluntary", 1)[1] for thread in threads]
        time.sleep(1.1)
        return before == [
            (thread / "status").read_text().split("voluntary", 1)[1] for thread in threads
        ]

    assert any(sleeps() for _ in range(3))


@pytest.mark.long
def test_every_wait_for_a_client_has_a_deadline(wordy, sockets):
    before, start = idle_descriptors(wordy), time.monotonic()
    sockets(ask_without_reading(wordy))
    idle, dripping, lingering = (sockets(wordy.dial()) for _ in range(3))
    lingering.sendall(b"GET /healthz HTTP/1.0\r\n\r\n")
    dripping.sendall(b"GET /")
    while not was_closed(dripping):
        assert time.monotonic() - start < 15
        dripping.send(b"x")
        time.sleep(0.2)
    assert time.monotonic() - start >= 10
    assert idle.recv(1) == b""
    assert descriptors(wordy) == before + 1
    eventually(lambda: descriptors(wordy) == before)
    assert time.monotonic() - start >= 30
