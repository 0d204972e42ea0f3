"""The wheel and the deployments run on a Debian that has Python and none of the build packages."""

import contextlib
import json
import os
import re
import shutil
import sys

import pytest

from commands import output_of, program, run, wait_until_it_succeeds
from deployments import (
    DOCKERFILE,
    Container,
    compose_containers,
    dockerfile_list,
    kubernetes_containers,
    make_secrets,
    new_volume,
)
from sandbox import Host, Network
from support import ROOT

pytestmark = [
    pytest.mark.long,
    pytest.mark.skipif(os.geteuid() != 0, reason="needs root, for chroot and namespaces"),
]

TRAIN = """
import sys, embank
store = embank.connect(sys.argv[1])
users = store.create_table("users", 4, optimizer=embank.SGD(lr=1), initializer="zeros")
users.push(list(range(300)), [[-1.0] * 4] * 300)
print(users.pull(list(range(300))).mean())
"""

GET = """
import sys, urllib.request
urllib.request.urlopen(sys.argv[1], timeout=5)
"""


@pytest.fixture(scope="module")
def debian(tmp_path_factory):
    program("ip")
    root = tmp_path_factory.mktemp("debian")
    root.chmod(0o755)
    packages = ["--variant=minbase", "--include=python3-venv"]
    output_of("unshare", "--mount", program("debootstrap"), *packages, "bookworm", root)
    assert not re.search("capnp|libcaf|hwy|spdlog|g\\+\\+", output_of("chroot", root, "dpkg", "-l"))

    wheel = output_of(ROOT / "scripts" / "wheel", root / "wheels").strip()
    output_of(sys.executable, "-m", "pip", "download", "--dest", root / "wheels", wheel)
    output_of("chroot", root, "/usr/bin/python3", "-m", "venv", "/opt/embank")
    install = ["/opt/embank/bin/pip", "install", "--no-index", "--find-links=/wheels", "embank"]
    output_of("chroot", root, *install)
    yield root
    shutil.rmtree(root)


@pytest.fixture
def network(tmp_path):
    with contextlib.ExitStack() as cleanup:
        yield Network(tmp_path, cleanup)


def wait_until_healthy(host):
    (check,) = re.findall(r"HEALTHCHECK.*\\\n +CMD (.*)", DOCKERFILE.read_text())
    wait_until_it_succeeds(*host.prefix, *json.loads(check))


def client_of(debian, network, secrets, tls=True):
    variables = {"EMBANK_TOKEN_FILE": "/secrets/token"}
    if tls:
        variables["EMBANK_CA_FILE"] = "/secrets/ca.pem"
    return Host(debian, network, Container(["client"], [], variables, {"/secrets": secrets}))


def assert_it_is_guarded(client, address):
    done = run(*client.prefix, "env", "-u", "EMBANK_TOKEN_FILE", "embank", "status", address)
    assert done.returncode == 1
    assert "token" in done.stderr


def test_the_default_command_of_the_image_serves_with_a_token(debian, network, tmp_path):
    secrets = make_secrets(tmp_path / "secrets", "node")
    mounts = {"/run/secrets": secrets, "/var/lib/embank": new_volume(tmp_path / "data")}
    node = Host(debian, network, Container(["node"], [], {}, mounts))
    client = client_of(debian, network, secrets, tls=False)
    with node.running(*dockerfile_list("ENTRYPOINT"), *dockerfile_list("CMD")):
        wait_until_healthy(node)
        assert client.output_of("python", "-c", TRAIN, "node:7400") == "1.0\n"
        assert_it_is_guarded(client, "node:7400")
    assert "users" in node.output_of("embank", "inspect", "/var/lib/embank")


@pytest.mark.parametrize("containers_in", [compose_containers, kubernetes_containers])
def test_the_cluster_trains_and_survives_a_restart(containers_in, debian, network, tmp_path):
    containers = containers_in(tmp_path)
    nodes = [Host(debian, network, container) for container in containers]
    (authority,) = tmp_path.rglob("node/ca.pem")
    client = client_of(debian, network, authority.parent)
    address = f"{containers[-1].hosts[-1]}:7400"

    def probe(container, requests):
        for port, path in requests:
            url = f"http://{container.hosts[0]}:{port}{path}"
            wait_until_it_succeeds(*client.prefix, "python", "-c", GET, url)

    for mean in ["1.0\n", "2.0\n"]:
        with contextlib.ExitStack() as running:
            # The lead comes last, and a node that waits for it must count as alive.
            for node, container in reversed(list(zip(nodes, containers, strict=True))):
                running.enter_context(node.running(*dockerfile_list("ENTRYPOINT"), *container.args))
                probe(container, container.liveness)
            for node, container in zip(nodes, containers, strict=True):
                wait_until_healthy(node)
                probe(container, container.readiness)
            assert client.output_of("python", "-c", TRAIN, address) == mean
            assert_it_is_guarded(client, address)
            assert "users" in nodes[0].output_of("embank", "status", address)
            checkpoint = client.output_of("embank", "checkpoint", address).splitlines()[-1]
            nodes[1].output_of("embank", "verify", checkpoint)
