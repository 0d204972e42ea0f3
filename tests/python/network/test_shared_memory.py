"""A client on the node's host uses shared memory, and can do the node no harm through it."""

import contextlib
import ctypes
import os
import pickle
import re
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import embank
from certificates import Authority
from checks import exact_table, noise, ones
from data_directory import PATIENCE, eventually, settings
from guards import TOKEN, WRONG_TOKEN, with_tokens
from raw_client import RawClient, call_message, part
from shared_socket import READ, RING_BYTES, TO_CLIENT, TO_NODE, WRITTEN, SharedSocket, is_closed
from shared_socket import shared_connections as shared
from support import run_python

DIM = 1024
KERNEL = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))


@pytest.fixture
def raw_shared():
    with contextlib.ExitStack() as stack:
        yield lambda node: stack.enter_context(
            contextlib.closing(RawClient(node.address, link="shared"))
        )


@pytest.mark.parametrize(("transport", "expected"), [("auto", 1), ("tcp", 0)])
def test_the_transport_is_chosen_and_kept_by_a_copy(serve, connect, transport, expected):
    node = serve()
    store = connect(node, transport=transport)
    assert shared(node.process.pid) == expected
    assert store.transport == ["tcp", "shared memory"][expected]
    with pickle.loads(pickle.dumps(store)) as copy:
        assert copy.version == 0
        assert shared(node.process.pid) == 2 * expected
    store.close()
    eventually(lambda: shared(node.process.pid) == 0)


@pytest.mark.parametrize("transport", ["shm", "TCP", None, 1])
def test_an_unknown_transport(transport):
    with pytest.raises(embank.InvalidArgumentError, match='"auto" or "tcp"'):
        embank.connect("127.0.0.1:1", transport=transport)


def test_a_proxy_is_not_bypassed(serve, connect, proxy_for):
    node = serve()
    assert connect(proxy_for(node)).version == 0
    assert shared(node.process.pid) == 0


def test_messages_of_all_sizes_pass_the_end_of_the_ring(serve, connect):
    table = connect(serve()).create_table("t", 3)
    for seed, count in enumerate([1, 700, 52_000, 5, 87_381, 87_382, 400_001, 2]):
        ids, rows = np.arange(count), noise(seed, count, 3)
        table.assign(ids, rows)
        assert (table.pull(ids) == rows).all()


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_a_call_on_more_tables_than_a_message_has_segments(serve, connect, transport):
    store, ids = connect(serve(), transport=transport), np.arange(64)
    gradients = {f"t{i}": noise(i, 64, 32) for i in range(600)}
    for name in gradients:
        exact_table(store, name, dim=32)
    store.push({name: (ids, each) for name, each in gradients.items()})
    pulled = store.pull(dict.fromkeys(gradients, ids))
    assert all(np.array_equal(pulled[name], -each) for name, each in gradients.items())


def test_tokens_and_tls_hold_as_over_tcp(tmp_path, serve, connect, raw_shared):
    node = serve(with_tokens(tmp_path))
    assert raw_shared(node).error("hello") == "unauthorized"
    with pytest.raises(embank.UnauthorizedError, match="does not know this token"):
        connect(node, token=WRONG_TOKEN)

    authority = Authority(tmp_path)
    node = serve(with_tokens(tmp_path) + settings(tls=authority.issue()))
    with pytest.raises(embank.UnauthorizedError, match="ca_file"):
        connect(node, token=TOKEN)
    assert shared(node.process.pid) == 0
    assert connect(node, token=TOKEN, ca_file=authority.ca_file).version == 0
    assert shared(node.process.pid) == 1


def test_clients_beyond_the_limit_use_tcp(serve, connect):
    node = serve(settings(limits={"max_bytes_in_flight": "64MiB"}))
    tables = [exact_table(connect(node)) for _ in range(12)]
    assert shared(node.process.pid) == 8
    for table in tables:
        table.push([1], ones(1, 2))
    assert tables[0].pull([1]).tolist() == [[-12, -12]]


def test_memory_is_given_only_for_an_offer_and_only_once(serve, raw):
    client = raw(serve())
    assert not client.call("greet", **{"from": "127.0.0.1:1"})["localSocket"]
    offer = client.call("greet", **{"from": "{}:{}".format(*client.socket.getsockname())})
    name, connection = offer["localSocket"], offer["connection"]
    with pytest.raises(ConnectionError):
        SharedSocket(name, connection ^ 1, PATIENCE)
    SharedSocket(name, connection, PATIENCE).close()
    with pytest.raises(ConnectionError):
        SharedSocket(name, connection, PATIENCE)


def test_a_client_that_falls_back_to_tcp_is_not_closed_to_make_room(serve, raw):
    node = serve(settings(limits={"max_connections": 2}))
    first = RawClient(node.address)
    offer = first.call("greet", **{"from": "{}:{}".format(*first.socket.getsockname())})
    SharedSocket(offer["localSocket"], offer["connection"], PATIENCE).close()
    eventually(lambda: shared(node.process.pid) == 0)
    with contextlib.closing(first), contextlib.closing(RawClient(node.address)):
        assert first.error("hello") == "none"
        # The second has never made a call, so it is the one that goes.
        assert raw(node).error("hello") == "none"
        assert first.error("hello") == "none"


@pytest.mark.skipif(KERNEL < (6, 16), reason="this Linux cannot refuse descriptors")
def test_the_socket_takes_no_descriptors(serve, raw_shared):
    link = (client := raw_shared(serve())).socket
    with pytest.raises(PermissionError):
        socket.send_fds(link.socket, [b"\0"], [link.descriptor])
    assert client.error("hello") == "none"


def test_the_memory_cannot_be_resized(serve, raw_shared):
    client = raw_shared(serve())
    for size in 0, 1 << 30:
        with pytest.raises(PermissionError):
            os.ftruncate(client.socket.descriptor, size)
    assert client.error("hello") == "none"


@pytest.mark.parametrize("position", [TO_NODE + WRITTEN, TO_CLIENT + READ])
@pytest.mark.parametrize("value", [5 * RING_BYTES + 8, 2**63, 2**64 - 2 * RING_BYTES])
def test_a_position_that_cannot_be_closes_the_connection(serve_logged, connect, position, value):
    node = serve_logged()
    table = exact_table(connect(node), dim=DIM)
    with contextlib.closing(RawClient(node.address, link="shared")) as client:
        client.send("pull", tables=[part(np.arange(4096))])  # Its reply fills the ring.
        eventually(lambda: client.socket.positions[(TO_CLIENT + WRITTEN) // 8] >= RING_BYTES)
        client.socket.positions[position // 8] = value
        client.socket.wake_node()
        eventually(lambda: "shared memory has been overwritten" in node.log())
        eventually(lambda: is_closed(client.socket))
    assert table.push([1], ones(1, DIM)) == 2


def test_a_client_that_scribbles_while_the_node_works(serve, connect, raw_shared):
    """Its pushes may be of any ids and numbers, or be refused. The other table stays right."""
    node = serve()
    store = connect(node)
    store.create_table("t", 64, vocabulary_size=1000)
    good, random = exact_table(store, "good"), np.random.default_rng(0)
    push = part(np.arange(1000), ones(1000, 64))
    punch_hole = 3  # FALLOC_FL_KEEP_SIZE and FALLOC_FL_PUNCH_HOLE
    for turn in range(40):
        link = (client := raw_shared(node)).socket
        link.sendall(b"".join(call_message(1 + n, "push", tables=[push]) for n in range(3)))
        if turn % 4 == 0:
            size = ctypes.c_long(len(link.memory))
            assert (
                ctypes.CDLL(None).fallocate(link.descriptor, punch_hole, ctypes.c_long(), size) == 0
            )
        for word in random.integers(0, 64 if turn % 2 else 100_000, 500):
            link.positions[word] = int(random.integers(2**63))
        link.wake_node()
        good.push([1], ones(1, 2))
        client.close()
    assert good.pull([1]).tolist() == [[-40, -40]]
    eventually(lambda: shared(node.process.pid) == 1)


def test_a_client_that_leaves_in_the_middle_of_a_message(serve, raw_shared):
    node = serve()
    client = raw_shared(node)
    client.socket.sendall(call_message(1, "push", tables=[part([1], ones(1, 1 << 16))])[:-100])
    assert not is_closed(client.socket)
    client.close()
    eventually(lambda: shared(node.process.pid) == 0)


TRAINER = """
import sys, numpy as np, embank
table, ids = embank.connect(sys.argv[1]).table("t"), np.arange(2000)
while True:
    table.pull(ids)
    print(table.push(ids, np.ones((len(ids), table.dim))), flush=True)
"""


def test_trainers_that_are_killed_leave_whole_pushes(serve, connect):
    node = serve()
    table = exact_table(connect(node), dim=DIM)
    command = [sys.executable, "-c", TRAINER, node.address]
    with contextlib.ExitStack() as stack:
        trainers = [
            stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE)) for _ in range(3)
        ]
        for trainer in trainers:
            stack.callback(trainer.kill)
        for trainer in trainers:
            assert trainer.stdout.readline()
            trainer.send_signal(signal.SIGKILL)
    eventually(lambda: shared(node.process.pid) == 1)
    eventually(lambda: (table.pull(np.arange(2000)) == -table.steps).all())
    assert table.steps >= 3


FORKING = """
import os, sys, numpy as np, embank
from pathlib import Path
table = embank.connect(sys.argv[1]).table("t")
rows = table.pull([1])
if os.fork() == 0:
    assert "memfd:embank" not in Path("/proc/self/maps").read_text()
    table.push([1], np.ones((1, 2)))
    os._exit(int(rows.any()))
assert os.wait()[1] == 0
print(table.pull([1]).tolist())
"""


def test_a_forked_child_gets_memory_of_its_own(serve, connect):
    node = serve()
    exact_table(connect(node))
    assert run_python(FORKING, node.address).strip() == "[[-1.0, -1.0]]"


@pytest.mark.parametrize("transport", ["auto", "tcp"])
def test_many_clients_on_the_nodes_threads_share_a_small_budget(serve, connect, transport):
    node = serve(settings(limits={"max_bytes_in_flight": "8MiB"}))
    ids = np.arange(600)

    def train(store):
        table = exact_table(store, dim=DIM)
        for _ in range(10):
            rows = table.pull(ids)
            assert (rows == rows[0, 0]).all()
            table.push(ids, ones(len(ids), DIM))

    stores = [connect(node, transport=transport) for _ in range(6)]
    with ThreadPoolExecutor(len(stores)) as threads:
        list(threads.map(train, stores))
    assert (stores[0].table("t").pull(ids) == -60).all()
