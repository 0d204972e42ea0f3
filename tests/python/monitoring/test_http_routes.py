"""What each route answers, and to whom."""

import contextlib
import re
import socket

import pytest

from support import run_embank
from web import (
    GUARDED,
    HEALTH,
    PAGE_FILES,
    READ_TOKEN,
    TOKEN,
    WebNode,
    basic,
    bearer,
    token_settings,
    web_node_fixture,  # noqa: F401
    with_tables,
    write_checkpoint,
)

BROWSER = {"User-Agent": "Mozilla/5.0", "Accept-Language": "en"}


@pytest.fixture(scope="module")
def node(tmp_path_factory):
    with contextlib.closing(WebNode(tmp_path_factory.mktemp("open") / "node")) as node:
        yield node.await_ready()


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    folder = tmp_path_factory.mktemp("guarded")
    config = token_settings(folder) + with_tables(["private-table"])
    with contextlib.closing(WebNode(folder / "node", config)) as node:
        yield node.await_ready()


def statuses(answer):
    return [int(status) for status in re.findall(rb"HTTP/1\.[01] (\d+)", answer)]


@pytest.mark.parametrize("path", HEALTH + GUARDED)
def test_a_route_takes_get_and_head_only(node, path):
    response = node.get(path + "?a=b&c=/d?")
    assert response.status == 200
    assert response.text
    assert response.headers["Cache-Control"] == "no-store"
    assert response.headers["X-Content-Type-Options"] == "nosniff"

    head = node.exchange(f"HEAD {path} HTTP/1.1\r\nConnection: close\r\n\r\n".encode())
    assert re.fullmatch(
        rb"HTTP/1.1 200 OK\r\n(.+\r\n)*Content-Length: [1-9].*\r\n(.+\r\n)*\r\n", head
    )

    for method in "POST", "PUT", "DELETE", "OPTIONS", "TRACE", "BREW":
        refusal = node.get(path, method=method)
        assert (refusal.status, refusal.headers["Allow"]) == (405, "GET, HEAD")


@pytest.mark.parametrize("path", ["/nothing", "/metrics/", "/../node.toml", "//", "/<b>", "*"])
def test_other_paths_are_not_found_and_not_echoed(node, path):
    assert node.get(path)[::2] == (404, node.get("/else").text)


def test_a_target_may_be_a_whole_url(node):
    assert node.get("http://localhost/readyz?x").text == "ready\n"
    assert node.get("http://localhost").text == node.get("/").text


def test_the_page_is_its_files_and_needs_nothing_from_elsewhere(node):
    for file in PAGE_FILES:
        response = node.get("/" + file.name.removesuffix("index.html"))
        assert response.text == file.read_text()
        assert "://" not in response.text.replace("http://www.w3.org/2000/svg", "")
        policy = response.headers["Content-Security-Policy"]
        assert policy.startswith("default-src 'none';")
        assert set(re.findall(r" ('.*?'|\S*[*:.]\S*)", policy)) == {"'none'", "'self'", "'script'"}


def test_requests_on_one_connection_are_answered_in_order(node):
    lines = ["GET /metrics", "HEAD /", "GET /nothing", "GET /readyz"]
    requests = "".join(f"{line} HTTP/1.1\r\n\r\n" for line in lines) + "PUT / HTTP/1.0\r\n\r\n"
    assert statuses(node.exchange(requests.encode())) == [200, 200, 404, 200, 405]


def test_a_client_that_has_finished_sending_is_answered(node):
    with node.dial() as client:
        client.sendall(b"GET /readyz HTTP/1.1\r\n\r\n")
        client.shutdown(socket.SHUT_WR)
        assert statuses(client.makefile("rb").read()) == [200]


# Its base64 starts with AAAA, so an = in place of an A would decode to the same bytes.
ZEROS = basic(TOKEN, user="\0\0\0")["Authorization"]
WRONG = [
    {},
    bearer(""),
    bearer("wrong"),
    bearer(TOKEN[:-1]),
    bearer(TOKEN + "x"),
    bearer(READ_TOKEN.upper()),
    basic(""),
    basic("wrong"),
    basic("", user=READ_TOKEN),
    {"Authorization": READ_TOKEN},
    {"Authorization": f"Basic {READ_TOKEN}"},
    {"Authorization": f"Digest {READ_TOKEN}"},
    {"Authorization": "Basic ===="},
    {"Authorization": ZEROS.replace(b"AAAA", b"AA=A")},
    {"Cookie": f"token={READ_TOKEN}"},
]
RIGHT = [
    bearer(TOKEN),
    bearer(READ_TOKEN),
    basic(TOKEN),
    basic(READ_TOKEN, user=""),
    {"Authorization": ZEROS},
    basic(f" {READ_TOKEN}\r\n"),
    {"authorization": f"bEARER \t {READ_TOKEN}  "},
    {"Authorization": basic(TOKEN, user="é")["Authorization"].replace(b"Basic", b"BASIC ")},
]


@pytest.mark.parametrize("path", GUARDED)
def test_a_route_needs_either_token(guarded, path):
    for headers in WRONG:
        for method in "GET", "HEAD", "POST":
            response = guarded.get(f"{path}?token={READ_TOKEN}", headers, method)
            assert response.status == 401, headers
            assert response.headers["WWW-Authenticate"].startswith("Basic realm=")
            assert not re.search("private|secret", response.text)
    assert [guarded.get(path, headers).status for headers in RIGHT] == [200] * len(RIGHT)
    assert "secret" not in guarded.get(path, bearer(TOKEN)).text + guarded.log()


@pytest.mark.parametrize("path", ["/nothing", "/healthz/../metrics", "/metrics?/healthz"])
def test_a_stranger_does_not_learn_which_paths_exist(guarded, path):
    assert guarded.get(path).status == 401


def test_health_needs_no_token(guarded):
    for headers in {}, bearer("wrong"):
        assert [guarded.get(path, headers)[::2] for path in HEALTH] == [
            (200, "ok\n"),
            (200, "ready\n"),
        ]


def test_a_token_counts_for_one_request(guarded):
    first = f"HEAD / HTTP/1.1\r\nAuthorization: Bearer {READ_TOKEN}\r\n\r\n"
    assert statuses(guarded.exchange(f"{first}GET / HTTP/1.0\r\n\r\n".encode())) == [200, 401]


@pytest.mark.parametrize(
    ("host", "headers", "status"),
    [
        ("rebound.example:80", BROWSER, 403),
        ("127.0.0.1.example", BROWSER, 403),
        ("localhost.example.", {"Accept-Language": ""}, 403),
        ("rebound.example", BROWSER | {"X-Forwarded-For": "127.0.0.1"}, 403),
        ("LocalHost.:9000", BROWSER, 200),
        ("store.localhost", BROWSER, 200),
        ("[::ffff:127.0.0.1]:9000", BROWSER, 200),
        ("192.0.2.1:9000", BROWSER, 200),
        ("gateway:9000", BROWSER, 200),
        ("proxy.example", BROWSER | {"Via": "1.1 proxy"}, 200),
        ("proxy.example", BROWSER | {"Sec-Fetch-Mode": "navigate"}, 200),
        ("tunnel.example", {"User-Agent": "Prometheus/2.42.0"}, 200),
    ],
)
def test_without_a_token_a_browser_cannot_come_under_a_foreign_name(
    node, guarded, host, headers, status
):
    headers = {"Host": host, **headers}
    assert node.get("/store.json", headers).status == status
    assert node.get("/healthz", headers).status == 200
    assert guarded.get("/store.json", headers | bearer(TOKEN)).status == 200


def test_a_node_is_alive_before_it_is_ready(web_node, tmp_path):
    follower = web_node(flags=["--follow", tmp_path / "data/checkpoints"], ready=False)
    assert follower.get("/healthz").status == 200
    assert follower.get("/readyz")[::2] == (503, "not ready\n")
    metrics = follower.metrics()
    assert (metrics("embank_ready"), metrics("embank_version")) == (0, None)
    assert metrics("process_resident_memory_bytes") > 0
    answer = follower.store_json()
    assert answer["store"] is None
    assert answer["problem"]

    write_checkpoint(tmp_path / "data")
    assert follower.await_ready().get("/readyz").status == 200


def test_a_port_in_use_is_an_error(node):
    result = run_embank("serve", "--listen", "127.0.0.1:0", "--http", node.http)
    assert result.returncode == 1
    assert f"cannot listen for HTTP on {node.http}: Address already in use" in result.stderr


def test_a_node_stops_with_clients_connected_and_its_port_is_free_at_once(web_node):
    node = web_node(http="localhost:0")
    with node.dial(), node.dial() as asking:
        asking.sendall(b"GET /metrics HTTP/1.1\r\n\r\n" * 1000)
        assert asking.recv(12) == b"HTTP/1.1 200"
        node.process.terminate()
        assert node.process.wait(10) == 0
    assert web_node(http=node.http).get("/readyz").status == 200
