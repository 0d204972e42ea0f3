"""Nodes with an HTTP front, and clients of it."""

import base64
import contextlib
import http.client
import itertools
import json
import re
import select
import socket
import subprocess
from typing import NamedTuple

import pytest

import embank
from cluster import free_address
from data_directory import PATIENCE, eventually
from exposition import parse_metrics
from guards import with_tokens
from support import BINARY, ROOT

HEALTH = ["/healthz", "/readyz"]
PAGE_FILES = sorted((ROOT / "node/http/page").iterdir())
GUARDED = ["/metrics", "/store.json", "/traffic.json"]
GUARDED += ["/" + file.name.removesuffix("index.html") for file in PAGE_FILES]
HOSTILE_NAMES = ['<script>"x"</script>/../é', "back\\slash\\n\\", "new\nline\r\t\0", "__proto__"]
TOKEN, READ_TOKEN = "write:secret-é", "read-secret"


def bearer(token):
    return {"Authorization": f"Bearer {token}".encode()}


def basic(token, user="anybody"):
    return {"Authorization": b"Basic " + base64.b64encode(f"{user}:{token}".encode())}


def token_settings(folder):
    return with_tokens(folder, TOKEN, READ_TOKEN)


class Response(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    text: str


class Front:
    """A node's HTTP port. Each request has a connection of its own."""

    def __init__(self, address):
        self.http = address
        host, port = address.rsplit(":", 1)
        self.endpoint = (host.strip("[]"), int(port))

    def get(self, path, headers=None, method="GET", body=None, tls=None, timeout=PATIENCE):
        connection = (
            http.client.HTTPSConnection(*self.endpoint, timeout=timeout, context=tls)
            if tls
            else http.client.HTTPConnection(*self.endpoint, timeout=timeout)
        )
        with contextlib.closing(connection):
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return Response(response.status, response.headers, response.read().decode())

    def metrics(self):
        response = self.get("/metrics")
        assert response.status == 200
        return parse_metrics(response.text)

    def store_json(self):
        return json.loads(self.get("/store.json").text)

    def dial(self, source="127.0.0.1"):
        return socket.create_connection(self.endpoint, PATIENCE, (source, 0))

    def exchange(self, request):
        """Sends bytes, and gives all that comes until the node ends the connection."""
        with self.dial() as client:
            client.sendall(request)
            return client.makefile("rb").read()


class WebNode(Front):
    """An `embank serve --http` process. It may not be ready yet."""

    def __init__(self, folder, config="", flags=(), http="127.0.0.1:0"):
        folder.mkdir()
        (folder / "node.toml").write_text(config)
        self._log = folder / "stderr"
        command = [BINARY, "serve", folder / "node.toml", "--listen", "127.0.0.1:0", "--http", http]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                [*command, *flags], stdout=subprocess.PIPE, stderr=log, text=True
            )

        def announced():
            assert self.process.poll() is None, self.log()
            return re.search(r"status page on (https?://(\S+)/)", self.log())

        found = eventually(announced)
        super().__init__(found[2])
        self.url, self.address = found[1], None

    def await_ready(self):
        readable, _, _ = select.select([self.process.stdout], [], [], PATIENCE)
        line = self.process.stdout.readline() if readable else ""
        assert line.startswith("ready on "), self.log()
        self.address = line.split()[-1]
        return self

    def log(self):
        return self._log.read_text()

    def close(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()


def start_with_fronts(cluster):
    """Starts a Cluster, and gives the Front of each node."""
    for node in cluster.nodes:
        node.keys["http"] = free_address()
    cluster.start()
    return [Front(node.keys["http"]) for node in cluster.nodes]


def with_tables(names):
    """A configuration with small tables of these names."""
    return "".join(f"[tables.{json.dumps(name)}]\ndim = 1\nshards = 1\n" for name in names)


def write_checkpoint(folder):
    with embank.open(folder) as store:
        store.create_table("t", 2).assign([1, 2, 3], [[1, 1]] * 3)
        return store.checkpoint()


@pytest.fixture(name="web_node")
def web_node_fixture(tmp_path):
    """web_node(config="", flags=()) gives a WebNode, by default a ready one."""
    numbers = itertools.count()
    with contextlib.ExitStack() as stack:

        def start(config="", ready=True, **options):
            node = WebNode(tmp_path / f"web{next(numbers)}", config, **options)
            stack.callback(node.close)
            return node.await_ready() if ready else node

        yield start
