"""What a node writes to standard error, and tells its service manager."""

import json
import os
import socket
import subprocess

import pytest

from checks import exact_table, ones
from data_directory import PATIENCE, settings
from support import on_devices, run_embank

ON_CPU = on_devices("cpu")  # Or a machine with no GPU would be warned of.
NAME = '<script>"x"</script>/../é'
FORGERY = 'a\n2026-01-01 00:00:00.000 error: forged\x1b[2J\\{}%n"'


def test_json_lines(serve_logged, connect):
    node = serve_logged(ON_CPU + settings(log={"format": "JSON"}, training={"mode": "sync"}))
    store = connect(node)
    for name in NAME, FORGERY:
        exact_table(store, name)
    node.process.terminate()
    assert node.process.wait(PATIENCE) == 0
    lines = [json.loads(line) for line in node.log().splitlines()]
    assert [line["level"] for line in lines] == ["warning", *["info"] * 4]
    assert all(list(line) == ["time", "level", "message"] for line in lines)
    assert f"created table '{NAME}'" in lines[2]["message"]


def test_a_name_is_just_a_name_in_the_log_and_on_disk(tmp_path, serve_logged, connect):
    node = serve_logged(ON_CPU, flags=["--data", data := tmp_path / "deep" / "data"])
    store = connect(node)
    for name in NAME, FORGERY, "../../../x":
        exact_table(store, name).push([1], ones(1, 2))
    path = store.checkpoint().path
    store.drop_table(FORGERY)
    lines = node.log().splitlines()
    assert (len(lines), "\x1b" in node.log()) == (5, False)
    assert "dropped table" in lines[-1]
    assert list(data.parent.iterdir()) == [data]
    assert all(
        each.name.replace(".", "").replace("-", "").isalnum() and each.name.isascii()
        for each in data.rglob("*")
    )
    assert NAME in run_embank("inspect", path).stdout
    assert NAME in run_embank("status", node.address).stdout


def test_flags_choose_the_format_and_the_level(serve_logged):
    flags = "--log-format", "json", "--log-level", "Warning"
    node = serve_logged(
        ON_CPU + settings(log={"format": "text"}, training={"mode": "sync"}), flags=flags
    )
    assert json.loads(node.log())["level"] == "warning"
    assert run_embank("serve", "--log-format", "xml").returncode == 2


def test_the_last_error_is_json_too(tmp_path):
    result = run_embank("serve", tmp_path / "absent.toml", "--log-format", "json")
    assert (result.returncode, json.loads(result.stderr)["level"]) == (1, "error")


def test_a_log_that_nobody_reads_stops_nothing(serve, connect):
    node = serve(stderr=subprocess.PIPE)
    with node.process.stderr as log:
        store = connect(node)
        for number in range(400):
            exact_table(store, f"{number:0200}", shards=1)
        os.read(log.fileno(), 1 << 20)
        exact_table(store)
        assert b"lines of this log were dropped" in os.read(log.fileno(), 1 << 20)


def test_systemd_is_told(serve, tmp_path):
    name = f"embank-test-{os.getpid()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind("\0" + name)
        manager.settimeout(PATIENCE)
        node = serve(env=os.environ | {"NOTIFY_SOCKET": "@" + name})
        assert manager.recv(100) == b"READY=1"
        node.process.terminate()
        assert manager.recv(100) == b"STOPPING=1"


@pytest.mark.parametrize(
    "command", ["", "serve", "check", "status", "checkpoint", "inspect", "verify", "diff", "schema"]
)
def test_help_has_an_example(command):
    result = run_embank(*command.split(), "--help")
    assert (result.returncode, f"  embank {command}" in result.stdout.split("Example")[1]) == (
        0,
        True,
    )
