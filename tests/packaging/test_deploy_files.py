"""The files under deploy/ fit the command and each other, and pass their validators."""

import os
import re
import shutil

import pytest
import tomllib

import embank
from commands import output_of, program, run
from deployments import (
    COMPOSE,
    DOCKERFILE,
    KUBERNETES,
    UNIT,
    compose_containers,
    kubernetes_containers,
    kubernetes_objects,
    make_secrets,
)
from support import BINARY, ROOT


def checked(config):
    """The settings in force. There must be no warning."""
    done = run(BINARY, "check", config)
    assert (done.returncode, done.stderr) == (0, "")
    return tomllib.loads(done.stdout)


@pytest.mark.parametrize("containers_in", [compose_containers, kubernetes_containers])
def test_each_container_is_the_node_that_its_configuration_describes(containers_in, tmp_path):
    containers = containers_in(tmp_path)
    data_volumes, checkpoint_volumes = set(), set()
    for number, container in enumerate(containers):

        def outside(path, mounts=container.mounts):
            (mount,) = (mount for mount in mounts if f"{path}/".startswith(f"{mount}/"))
            return mounts[mount] / path.removeprefix(mount).lstrip("/")

        original = outside(container.args[1])
        config = original.with_name(f"outside{number}.toml")
        config.write_text(re.sub('"(/.*)"', lambda m: f'"{outside(m[1])}"', original.read_text()))
        settings = checked(config)

        assert len(settings["node"]) == len(containers)
        node = settings["node"][number]
        assert node["name"] == container.args[container.args.index("--node") + 1]
        assert node["advertise"] == f"{container.hosts[0]}:7400"
        certificate = ["openssl", "x509", "-noout", "-in", settings["tls"]["cert_file"]]
        for host in container.hosts:
            assert "does match" in output_of(*certificate, "-checkhost", host)
        for port, _ in container.liveness + container.readiness:
            assert node["http"] == f"0.0.0.0:{port}"
        data_volumes.add(node["data_dir"])
        checkpoint_volumes.add(settings["checkpoint"]["dir"])
    assert (len(data_volumes), len(checkpoint_volumes)) == (3, 1)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root, to act as other users")
def test_a_pod_can_write_to_a_shared_volume_that_ignores_its_fs_group(tmp_path):
    pod = kubernetes_objects()["StatefulSet"]["spec"]["template"]["spec"]
    volume = tmp_path / "volume"
    volume.mkdir(mode=0o755)

    def run_in(container, *command):
        context = pod["securityContext"] | container["securityContext"]
        assert context["capabilities"] == {"drop": ["ALL"]}
        user = [f"--reuid={context['runAsUser']}", f"--regid={context['runAsGroup']}"]
        unprivileged = ["--clear-groups", "--bounding-set=-all", "--inh-caps=-all"]
        output_of("env", "-C", volume, "setpriv", *user, *unprivileged, *command)

    for container in pod.get("initContainers", []):
        (inside,) = (
            m["mountPath"] for m in container["volumeMounts"] if m["name"] == "checkpoints"
        )
        run_in(container, *(word.replace(inside, ".") for word in container["command"]))
    run_in(pod["containers"][0], "mkdir", "checkpoints")


def test_the_unit_passes_on_all_that_its_configuration_reads(tmp_path):
    etc = make_secrets(tmp_path, "a.example.com")
    shutil.copy(UNIT.with_name("embank.toml"), etc)
    credentials = tmp_path / "credentials"
    credentials.mkdir()
    for name, file in re.findall("^LoadCredential=(.*):/etc/embank/(.*)", UNIT.read_text(), re.M):
        shutil.copy(etc / file, credentials / name)
    for node in checked(credentials / "embank.toml")["node"]:
        assert node["data_dir"] == f"/var/lib/embank/{node['name']}"


@pytest.mark.parametrize("file", [DOCKERFILE, COMPOSE, KUBERNETES], ids=lambda file: file.name)
def test_the_image_is_tagged_with_this_version(file):
    assert set(re.findall(r"embank:(\d+\.[\d.]+)", file.read_text())) == {embank.__version__}


def test_the_image_is_given_every_folder_that_it_builds():
    folders = set(re.findall(r"subdir\('(.*)'\)", (ROOT / "meson.build").read_text()))
    given = set(re.findall("^!(.*)", (ROOT / ".dockerignore").read_text(), re.M))
    assert folders - given == {"tests", "bench"}


@pytest.mark.long
def test_systemd_finds_the_unit_valid_and_confined(tmp_path):
    analyze = program("systemd-analyze")
    unit = tmp_path / "embank@a.service"
    unit.write_text(UNIT.read_text().replace("/usr/local/bin/embank", str(BINARY)))
    done = run(analyze, "verify", unit)
    assert (done.returncode, done.stderr) == (0, "")
    # Tenths of its score of exposure, which runs from 0 to 10.
    output_of(analyze, "security", "--offline=true", "--threshold=20", unit)


@pytest.mark.long
def test_hadolint_accepts_the_dockerfile():
    assert output_of(program("hadolint"), DOCKERFILE) == ""


@pytest.mark.long
def test_compose_accepts_its_file():
    plugin = shutil.which("docker") and run("docker", "compose", "version").returncode == 0
    compose = ["docker", "compose"] if plugin else [program("docker-compose")]
    done = run(*compose, "--file", COMPOSE, "config", "--services")
    assert (done.returncode, done.stderr) == (0, "")
    assert sorted(done.stdout.split()) == ["embank-a", "embank-b", "embank-c"]


@pytest.mark.long
def test_the_kubernetes_objects_fit_their_schemas():
    printed = output_of(program("kubernetes-validate"), "--strict", KUBERNETES)
    assert printed.count(" passed ") == len(kubernetes_objects())


@pytest.mark.long
def test_shellcheck_accepts_the_scripts():
    scripts = [ROOT / "scripts" / name for name in ["make-secrets", "wheel"]]
    assert output_of(program("shellcheck"), *scripts) == ""
