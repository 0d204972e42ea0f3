"""`embank serve`, `embank status` and `embank schema`."""

import contextlib
import json
import shutil
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import pytest

import embank
from checks import SLACK, exact_table, let_it_arrive, ones
from proxy import endpoint
from support import Node, run_embank

SIGNALS = pytest.mark.parametrize("signum", [signal.SIGTERM, signal.SIGINT], ids=lambda s: s.name)


@pytest.fixture
def taken_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield f"127.0.0.1:{listener.getsockname()[1]}"


@contextlib.contextmanager
def running(*args):
    node = Node(*args)
    try:
        yield node
    finally:
        node.kill()


def assert_fails(result, *words):
    assert result.returncode > 0
    assert result.stdout == ""
    assert "Traceback" not in result.stderr
    assert result.stderr.strip()
    for word in words:
        assert word in result.stderr


def test_serve_needs_no_file():
    with running("--listen", "127.0.0.1:0") as node, embank.connect(node.address) as store:
        assert (endpoint(node.address)[0], store.version) == ("127.0.0.1", 0)


def test_serve_listens_where_the_file_says(config_file, serve):
    previous = serve()
    previous.kill()
    with running(config_file(f'[[node]]\nlisten = "{previous.address}"\n')) as node:
        assert node.address == previous.address


def test_flags_override_the_file(config_file, taken_address):
    path = config_file(f'[[node]]\nname = "a"\nlisten = "{taken_address}"\nshards = 3\n')
    with (
        running(path, "--node", "a", "--listen", "127.0.0.1:0") as node,
        embank.connect(node.address) as store,
    ):
        assert store.create_table("t", 2).num_shards == 3


def test_a_port_in_use_is_named(taken_address):
    assert_fails(run_embank("serve", "--listen", taken_address), taken_address)


def test_two_nodes_cannot_share_a_port(serve):
    address = serve().address
    assert_fails(run_embank("serve", "--listen", address), address)


def test_serve_refuses_a_bad_file_or_flag(config_file, tmp_path):
    path = config_file('[[node]]\nname = "alpha"\n')
    for args, word in [
        ([config_file("[trainig]\n")], "training"),
        ([tmp_path / "absent.toml"], "absent.toml"),
        ([path, "--node", "omega"], "omega"),
        (["--shads", "2"], "--shads"),
        (["--data", path], path.name),
        (["--restore", tmp_path / "nowhere"], "nowhere"),
        (["--follow", path], path.name),
        (["--follow", ""], "empty"),
        (["--follow", tmp_path, "--data", tmp_path], "--data"),
        (["--follow", tmp_path, "--restore", tmp_path], "--restore"),
    ]:
        assert_fails(run_embank("serve", *args, "--listen", "127.0.0.1:0"), word)


@SIGNALS
def test_a_signal_right_after_ready_ends_the_node_cleanly(serve, signum):
    node = serve()
    node.process.send_signal(signum)
    assert node.process.wait(SLACK) == 0


@pytest.mark.parametrize("keeps", [False, True])
def test_a_node_that_stops_says_if_that_ends_its_tables(serve_logged, tmp_path, keeps):
    node = serve_logged(flags=["--data", tmp_path / "data"] if keeps else [])
    node.process.terminate()
    assert node.process.wait(SLACK) == 0
    assert ("ends its tables" in node.log()) != keeps


@SIGNALS
def test_a_signal_ends_the_node_although_clients_wait(serve, connect, signum):
    node = serve('[training]\nmode = "sync"\ngrads_to_wait = 2\n')
    store = connect(node, rank=0, timeout=1.5)
    exact_table(store)
    patient = connect(node, rank=0, timeout=600)
    with socket.create_connection(endpoint(node.address)) as stalled, ThreadPoolExecutor(1) as pool:
        stalled.sendall(b"\0\0")
        push = store.push({"t": ([1], ones(1, 2))}, wait=False)
        pull = pool.submit(patient.pull, {"t": [1]}, min_version=99)
        let_it_arrive()
        node.process.send_signal(signum)
        try:
            assert node.process.wait(SLACK) == 0
        finally:
            patient.close()
    assert isinstance(pull.exception(), embank.Error)
    assert isinstance(push.exception(), embank.UnavailableError | embank.TimeoutError)
    assert push.exception().applied in (False, None)


def test_a_signal_ends_the_node_under_load(serve, connect):
    node = serve()
    table = exact_table(connect(node, timeout=1), dim=64)

    def work():
        while True:
            table.push(range(5000), table.pull(range(5000)))

    with ThreadPoolExecutor(3) as pool:
        workers = [pool.submit(work) for _ in range(3)]
        let_it_arrive()
        node.process.terminate()
        try:
            assert node.process.wait(SLACK) == 0
        finally:
            node.kill()
    assert all(isinstance(worker.exception(), embank.Error) for worker in workers)


def test_status(serve, connect):
    node = serve()
    store = connect(node)
    exact_table(store, 'users "é"').push(range(321), ones(321, 2))
    store.init_dense({"w": ones(1)}, version=987)

    text = run_embank("status", node.address)
    assert text.returncode == 0
    assert all(word in text.stdout for word in ["users", "321", "987"])

    as_json = run_embank("status", node.address, "--json")
    assert as_json.returncode == 0
    status = json.loads(as_json.stdout)
    assert status.keys() == store.status().keys()
    assert (status["version"], status["tables"]) == (987, store.status()["tables"])


def test_status_of_no_node():
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        assert_fails(run_embank("status", address), address)


@pytest.mark.skipif(not shutil.which("capnp"), reason="needs the capnp compiler")
def test_the_schema_compiles_alone(tmp_path):
    result = run_embank("schema", cwd=tmp_path)
    assert result.returncode == 0
    (tmp_path / "embank.capnp").write_text(result.stdout)
    compiled = subprocess.run(
        ["capnp", "compile", "-ocapnp", "embank.capnp"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
    )
    assert compiled.returncode == 0, compiled.stderr
    assert "interface" in compiled.stdout


def test_help_lists_the_commands():
    result = run_embank("--help")
    assert result.returncode == 0
    commands = ["serve", "check", "status", "checkpoint", "inspect", "verify", "diff", "schema"]
    assert all(command in result.stdout for command in commands)


@pytest.mark.parametrize("args", [["frobnicate"], ["check"]], ids=str)
def test_bad_usage(args):
    assert_fails(run_embank(*args))
