"""TLS for clients, and the guards of the peer port."""

import contextlib
import pickle
import socket
import ssl
import time

import numpy as np
import pytest

import embank
from certificates import Authority
from checks import SLACK, exact_table, noise, ones
from cluster import states
from data_directory import PATIENCE, eventually, settings
from guards import TOKEN, WRONG_TOKEN, assert_no_token_in, with_tokens
from proxy import endpoint
from raw_client import is_closed, part
from support import run_embank


@pytest.fixture
def authority(tmp_path):
    return Authority(tmp_path)


@pytest.fixture
def node(tmp_path, serve_logged, authority):
    return serve_logged(with_tokens(tmp_path) + settings(tls=authority.issue()))


def refusal(address, **options):
    start = time.monotonic()
    with pytest.raises(embank.UnauthorizedError) as caught:
        embank.connect(address, token=TOKEN, timeout=10 * SLACK, **options)
    assert time.monotonic() - start < SLACK
    return str(caught.value)


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_rows_travel_whole(node, authority, host):
    address = node.address.replace("127.0.0.1", host)
    with embank.connect(address, token=TOKEN, ca_file=authority.ca_file, transport="tcp") as store:
        assert store.transport == "tls"
        ids, rows = np.arange(40_000), noise(0, 40_000, 256)  # More than one message.
        store.create_table("t", 256).assign(ids, rows)
        with pickle.loads(pickle.dumps(store)) as copy:
            assert (copy.table("t").pull(ids) == rows).all()


def test_the_network_sees_nothing_in_the_clear(authority):
    with socket.create_server(("127.0.0.1", 0)) as tap:
        address = f"127.0.0.1:{tap.getsockname()[1]}"
        with pytest.raises(embank.TimeoutError):
            embank.connect(address, token=TOKEN, ca_file=authority.ca_file, timeout=0.3)
        with tap.accept()[0] as connection:
            heard = connection.recv(1 << 16)
    assert heard.startswith(b"\x16\x03")
    assert TOKEN.encode() not in heard


def test_each_mismatch_is_named_at_once(node, tmp_path, serve, authority):
    assert "ca_file" in refusal(node.address)
    assert "not trusted" in refusal(node.address, ca_file=Authority(tmp_path, "other").ca_file)
    assert "does not speak TLS" in refusal(serve().address, ca_file=authority.ca_file)
    elsewhere = serve(settings(tls=authority.issue("far", "IP:10.0.0.1,DNS:far.example")))
    for host in "127.0.0.1", "localhost":
        address = elsewhere.address.replace("127.0.0.1", host)
        assert "mismatch" in refusal(address, ca_file=authority.ca_file)
    assert_no_token_in(node.log())


def test_the_command_speaks_tls(node, authority, tmp_path):
    flags = "--token-file", tmp_path / "token", "--ca-file", authority.ca_file
    assert "no tables" in run_embank("status", node.address, *flags).stdout


def test_a_client_outlives_a_restart(tmp_path, serve, connect, authority):
    config = settings(tls=authority.issue(), node={"data_dir": "data"})
    node = serve(config)
    table = exact_table(connect(node, ca_file=authority.ca_file))
    node.kill()
    serve(config, listen=node.address)
    assert table.pull([1]).tolist() == [[0, 0]]
    assert table.push([1], ones(1, 2)) == 2


def test_handshakes_that_stall_or_fail_block_nobody(node, authority, connect):
    with contextlib.ExitStack() as stack:
        for start in b"", b"\x16", b"\x16\x03\x01\x40\x00\x01", b"\x16" + bytes(500):
            stack.enter_context(socket.create_connection(endpoint(node.address))).sendall(start)
        assert connect(node, token=TOKEN, ca_file=authority.ca_file).version == 0


@pytest.fixture
def trusted(monkeypatch, authority):
    monkeypatch.setenv("EMBANK_TOKEN", TOKEN)
    monkeypatch.setenv("EMBANK_CA_FILE", str(authority.ca_file))


def test_a_cluster_under_mutual_tls(tmp_path, new_cluster, connect, authority, trusted):
    cluster = new_cluster(3, with_tokens(tmp_path) + settings(tls=authority.issue()), durable=True)
    store = connect(cluster, timeout=PATIENCE)
    table, ids = exact_table(store), np.arange(1000)
    for node in cluster.nodes:
        table.push(ids, ones(1000, 2))
        node.restart()
    cluster.await_up()
    assert store.checkpoint().version == 4
    assert (table.pull(ids) == -3).all()
    cluster.stop()


def test_a_node_routes_for_a_stock_client_under_tls(
    tmp_path, new_cluster, connect, authority, trusted, raw
):
    cluster = new_cluster(2, with_tokens(tmp_path) + settings(tls=authority.issue()))
    table = exact_table(connect(cluster))
    client = raw(cluster, ssl.create_default_context(cafile=authority.ca_file))
    client.call("login", token=TOKEN)
    assert client.error("push", tables=[part(range(100), ones(100, 2))]) == "none"
    assert (table.pull(np.arange(100)) == -1).all()


def test_tls_between_the_nodes_alone(new_cluster, connect, authority):
    cluster = new_cluster(2, settings(tls=authority.issue() | {"clients": False}))
    assert exact_table(connect(cluster)).push(np.arange(100), ones(100, 2)) == 2
    context = ssl.create_default_context(cafile=authority.ca_file)
    with (
        socket.create_connection(endpoint(cluster.lead.keys["peer"]), SLACK) as connection,
        context.wrap_socket(connection, server_hostname="localhost") as stranger,
        pytest.raises(ssl.SSLError, match=r"certificate required"),
    ):
        stranger.recv(1)


@pytest.mark.parametrize("fault", ["wrong token", "no token", "foreign certificate", "wrong name"])
def test_a_node_that_is_a_stranger_cannot_join(
    tmp_path, new_cluster, connect, authority, trusted, fault
):
    tokens, tls = with_tokens(tmp_path), authority.issue(hosts="IP:127.0.0.1")
    cluster = new_cluster(2, tokens + settings(tls=tls))
    store = connect(cluster.lead)
    version = exact_table(store).push(np.arange(100), ones(100, 2))
    cluster["b"].kill()
    eventually(lambda: states(store)["b"] == "down")
    (tmp_path / "wrong").write_text(WRONG_TOKEN)
    foreign = Authority(tmp_path, "other").issue("foreign") | {"ca_file": tls["ca_file"]}
    peer = cluster.lead.keys["peer"]
    old, new, words = {
        "wrong token": (f"{tmp_path}/token", f"{tmp_path}/wrong", "token_file"),
        "no token": (tokens, "", "token_file"),
        "foreign certificate": (settings(tls=tls), settings(tls=foreign), "TLS failed"),
        "wrong name": (peer, peer.replace("127.0.0.1", "localhost"), "verify failed"),
    }[fault]
    assert words in cluster["b"].refusal(edit=lambda text: text.replace(old, new))
    assert (store.version, states(store)["b"]) == (version, "down")
    assert_no_token_in(cluster.lead.stderr() + cluster["b"].stderr())


@pytest.mark.parametrize("with_tls", [False, True])
def test_strangers_at_the_peer_port_learn_nothing_and_stop_nobody(
    tmp_path, new_cluster, connect, authority, monkeypatch, with_tls
):
    monkeypatch.setenv("EMBANK_TOKEN", TOKEN)
    tls = settings(tls=authority.issue() | {"clients": False}) if with_tls else ""
    cluster = new_cluster(2, with_tokens(tmp_path) + tls, durable=True)
    table = exact_table(connect(cluster.lead, timeout=PATIENCE))
    greeting = b"embank peer link, version 1\n".ljust(32, b"\0")
    basp = bytes([1, 0, 0, 0]) + b"\xff" * 28  # CAF's handshake, with a payload of 4 GiB.
    with contextlib.ExitStack() as stack:

        def knock(data):
            connection = socket.create_connection(endpoint(cluster.lead.keys["peer"]), SLACK)
            stack.enter_context(connection).sendall(data)
            return connection

        idle = [knock(b"") for _ in range(300)]
        for data in b"", basp * 3, noise(0, 500).tobytes(), greeting + bytes(64):
            heard, connection = b"", knock(data)
            with contextlib.suppress(ConnectionError):
                while more := connection.recv(1 << 16):
                    heard += more
            # A stranger is sent at most a random challenge and zeros, or a TLS alert.
            assert len(heard) <= 64
            assert not any(heard[32:])
        idle += [knock(b"") for _ in range(300)]
        cluster["b"].restart()
        assert table.push(np.arange(100), ones(100, 2)) == 2
        eventually(lambda: all(map(is_closed, idle)))
    assert 1 <= cluster.lead.stderr().count("at the peer port") <= 10
