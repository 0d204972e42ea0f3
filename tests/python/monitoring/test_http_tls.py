"""With a certificate, the HTTP port speaks HTTPS, and keeps plain HTTP for probes."""

import contextlib
import re
import ssl

import pytest
import yaml

from certificates import Authority
from data_directory import settings
from support import ROOT
from web import GUARDED, HEALTH, READ_TOKEN, TOKEN, WebNode, basic, bearer, token_settings


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="module")
def node(authority, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    config = token_settings(folder) + settings(tls=authority.issue())
    with contextlib.closing(WebNode(folder / "node", config)) as node:
        yield node.await_ready()


@pytest.fixture
def trust(authority):
    return ssl.create_default_context(cafile=authority.ca_file)


@pytest.mark.parametrize("path", GUARDED)
def test_a_route_needs_tls_and_a_token(node, trust, path):
    offers = [{}, bearer("wrong"), basic(READ_TOKEN), bearer(TOKEN)]
    assert [node.get(path, offer, tls=trust).status for offer in offers] == [401, 401, 200, 200]
    for offer in offers:
        plain = node.get(path, offer)
        assert plain.status == 403
        assert "https://" in plain.text
        assert "WWW-Authenticate" not in plain.headers


def test_the_prometheus_job_of_the_manual_can_scrape_it(node, trust):
    scraping = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/monitoring.md").read_text(), re.DOTALL)
    (job,) = yaml.safe_load(scraping[1])["scrape_configs"]
    speaks_tls = job.get("scheme") == "https" and "ca_file" in job["tls_config"]
    scraped = node.get("/metrics", bearer(READ_TOKEN), tls=trust if speaks_tls else None)
    assert scraped.status == 200
    assert "\nembank_certificate_expiry_timestamp_seconds " in scraped.text


def test_health_is_served_both_ways(node, trust):
    assert node.url.startswith("https://")
    assert {node.get(path, tls=tls).status for path in HEALTH for tls in (None, trust)} == {200}


def test_a_connection_serves_many_requests_and_is_shut_down_cleanly(node, trust):
    options = {"server_hostname": "localhost", "suppress_ragged_eofs": False}
    with trust.wrap_socket(node.dial(), **options) as client:
        client.sendall(b"GET /readyz HTTP/1.1\r\n\r\n" * 3 + b"GET /healthz HTTP/1.0\r\n\r\n")
        assert client.makefile("rb").read().count(b" 200 OK\r\n") == 4


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_old_versions_of_tls_are_refused(node, trust):
    trust.set_ciphers("DEFAULT:@SECLEVEL=0")
    trust.minimum_version, trust.maximum_version = ssl.TLSVersion.TLSv1, ssl.TLSVersion.TLSv1_2
    assert node.get("/healthz", tls=trust).status == 200
    trust.maximum_version = ssl.TLSVersion.TLSv1_1
    with pytest.raises(ssl.SSLError, match="PROTOCOL_VERSION"):
        node.get("/healthz", tls=trust)


def test_handshakes_that_stall_or_fail_do_not_keep_out_a_request(node, trust):
    hello = ssl.MemoryBIO()
    with pytest.raises(ssl.SSLWantReadError):
        trust.wrap_bio(ssl.MemoryBIO(), hello, server_hostname="localhost").do_handshake()
    hello = hello.read()
    with contextlib.ExitStack() as stack:
        for opening in [hello[:1], hello[:20], hello, hello + b"x" * 100, hello[:20] * 50] * 40:
            stack.enter_context(node.dial(source="127.0.0.2")).sendall(opening)
        assert node.get("/metrics", bearer(TOKEN), tls=trust, timeout=6).status == 200
