"""`embank bench`, at a tiny size."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from certificates import Authority
from checks import exact_table, ones, state
from data_directory import eventually, settings
from guards import with_tokens
from process_tree import children_of, is_running
from support import EMBANK, run_embank

SIZES = "--tables=2 --rows=300 --dim=4 --batch=32 --lookup-rows=500 --lookup-ids=100"
WORKS = ["step", "lookup of 100", "lookup of 16"]
TRANSPORTS = {"embedded": "embedded", "same host": "shared memory", "TCP": "tcp"}


def bench(*arguments):
    return run_embank("bench", *SIZES.split(), "--seconds=0.01", *arguments)


def assert_refused(result, text, status=1):
    assert (result.returncode, result.stdout) == (status, "")
    assert text in result.stderr
    assert "Traceback" not in result.stderr
    assert "may be left" not in result.stderr


@pytest.fixture
def endless(tmp_path, monkeypatch):
    """endless(*arguments) starts a bench that only a signal or an error ends."""
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    started = []

    def start(*arguments):
        command = [*EMBANK, "bench", *SIZES.split(), "--seconds=1000", *arguments]
        started.append(subprocess.Popen(command, stderr=subprocess.PIPE, text=True))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def await_steps(store):
    eventually(lambda: any(one["steps"] for one in store.status()["tables"].values()))


def test_with_no_address_it_measures_its_own_stores(monkeypatch, tmp_path):
    monkeypatch.setenv("EMBANK_CA_FILE", "for-another-node.pem")
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    report = json.loads(bench("--json").stdout)
    found = [(one["store"], one["transport"], one["work"]) for one in report["results"]]
    assert found == [
        *((store, transport, work) for store, transport in TRANSPORTS.items() for work in WORKS),
        ("torch.nn", None, "layers"),
        ("embedded", "embedded", "layers"),
        ("same host, log", "shared memory", "layers"),
        ("TCP, log", "tcp", "layers"),
    ]
    assert report["results"][-1]["speed_against_torch"] > 0
    assert report["sizes"]["batch"] == 32
    assert list(tmp_path.glob("embank-bench-*")) == []


def test_without_pytorch_it_measures_the_rest():
    script = "import sys; sys.modules['torch'] = None; import embank._command as c; c.main()"
    command = [sys.executable, "-c", script, "bench", *SIZES.split(), "--seconds=0.01"]
    result = subprocess.run([*command, "--json"], capture_output=True, text=True, check=True)
    assert "the layers are left out: PyTorch is not installed" in result.stderr
    assert [one["work"] for one in json.loads(result.stdout)["results"]] == WORKS * 3
    result = subprocess.run([*command, "--only=layers"], capture_output=True, text=True)
    assert_refused(result, "PyTorch is not installed")


@pytest.mark.parametrize(
    ("size", "choice", "transport"), [(1, "auto", "shared memory"), (3, "tcp", "tcp")]
)
def test_it_leaves_a_store_as_it_was(size, choice, transport, new_cluster, connect):
    cluster = new_cluster(size)
    store = connect(cluster)
    exact_table(store).push([1], ones(1, 2))
    version, rows = store.version, state(store)["rows"]
    result = bench(cluster.address, "--transport", choice)
    assert result.returncode == 0, result.stderr
    assert all(text in result.stdout for text in [*WORKS, "x the speed of torch.nn"])
    assert f"transport: {transport};" in result.stdout
    assert store.version > version
    assert (store.tables(), store.table("t").steps, state(store)["rows"]) == (["t"], 1, rows)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_drops_its_tables(number, serve, connect, endless):
    node = serve()
    store, process = connect(node), endless(node.address)
    await_steps(store)
    process.send_signal(number)
    assert process.wait(30) == 128 + number
    assert (process.stderr.read(), store.tables()) == ("", [])


def test_an_error_drops_its_tables(serve, connect):
    node = serve(settings(limits={"max_tables": 1}))
    assert_refused(bench(node.address), "max_tables")
    assert connect(node).tables() == []


def test_it_names_the_tables_that_it_cannot_drop(serve, connect, endless):
    node = serve()
    store, process = connect(node), endless(node.address, "--timeout=1")
    await_steps(store)
    prefix = store.tables()[0].removesuffix("0")
    with node.frozen():
        assert process.wait(30) == 1
    assert f"{prefix}* may be left" in process.stderr.read()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
def test_its_own_node_ends_with_it(number, endless):
    process = endless("--only=step")
    eventually(lambda: children_of(process.pid))
    (node,) = children_of(process.pid)
    process.send_signal(number)
    process.wait(30)
    eventually(lambda: not is_running(node))


def test_its_own_node_does_not_start_if_it_was_killed_meanwhile():
    script = """
        import contextlib, os, signal, time
        from embank._bench import start_node

        report = os.dup(1)

        def kill_parent():
            os.write(report, b"%d" % os.getpid())
            os.close(report)
            os.kill(os.getppid(), signal.SIGKILL)
            time.sleep(0.2)

        os.register_at_fork(after_in_child=kill_parent)
        start_node(contextlib.ExitStack(), "--listen", "127.0.0.1:0")
    """
    command = [sys.executable, "-c", textwrap.dedent(script)]
    node = int(subprocess.run(command, stdout=subprocess.PIPE, timeout=60).stdout)
    try:
        eventually(lambda: not is_running(node))
    finally:
        if is_running(node):
            os.kill(node, signal.SIGKILL)


def test_it_needs_the_token_that_writes(tmp_path, serve):
    tls = Authority(tmp_path).issue()
    flags = ["--ca-file", tls.pop("ca_file"), "--only=step", "--token-file"]
    node = serve(with_tokens(tmp_path) + settings(tls=tls))
    assert bench(node.address, *flags, tmp_path / "token").returncode == 0
    assert_refused(bench(node.address, *flags, tmp_path / "read-token"), "read")
    assert_refused(bench(node.address, *flags, tmp_path / "absent"), "cannot use --token-file")


@pytest.mark.parametrize(
    ("config", "flags", "text"),
    [
        ('[training]\nmode = "sync"', [], "sync mode"),
        ('[[node]]\nmemory = "100MiB"', ["--lookup-rows=1000000"], "lower --rows"),
    ],
    ids=["sync", "memory"],
)
def test_it_changes_nothing_where_it_could_harm_a_job(config, flags, text, serve, connect):
    node = serve(config)
    assert_refused(bench(node.address, *flags), text)
    assert connect(node).version == 0


def test_it_refuses_a_follower(embedded, follow):
    follower = follow(embedded.open().checkpoint().path)
    assert_refused(bench(follower.address), "read-only follower")


def test_a_node_that_does_not_answer_is_named(serve):
    node = serve()
    with node.frozen():
        assert_refused(bench(node.address, "--timeout=0.2"), node.address)


@pytest.mark.parametrize(
    "flag", ["--rows=0", "--dim=x", "--seconds=nan", "--token-file=token", "--transport=tcp"]
)
def test_a_wrong_command_line(flag):
    assert_refused(bench(flag), flag.split("=")[0], status=2)
