"""What the files under deploy/ would start, worked out as Compose and Kubernetes would."""

import dataclasses
import json
import re
import shlex
import shutil
from pathlib import Path

import yaml

from commands import output_of
from support import ROOT

DEPLOY = ROOT / "deploy"
COMPOSE = DEPLOY / "compose" / "compose.yaml"
KUBERNETES = DEPLOY / "kubernetes" / "embank.yaml"
UNIT = DEPLOY / "systemd" / "embank@.service"
DOCKERFILE = DEPLOY / "Dockerfile"
IMAGE_USER = 7400


@dataclasses.dataclass
class Container:
    hosts: list[str]  # The names that resolve to it; the first is its own.
    args: list[str]
    environment: dict[str, str]
    mounts: dict[str, Path]  # What lies at each path inside it.
    liveness: list[tuple[int, str]] = dataclasses.field(default_factory=list)  # Ports and paths.
    readiness: list[tuple[int, str]] = dataclasses.field(default_factory=list)


def make_secrets(folder, *hosts):
    output_of(ROOT / "scripts" / "make-secrets", folder, *hosts)
    return folder / "node"


def hosts_in_the_steps_of(file):
    (words,) = re.findall(r"^# +scripts/make-secrets \S+ (.*)", file.read_text(), re.MULTILINE)
    return shlex.split(words)


def dockerfile_list(instruction):
    """The last such instruction's JSON."""
    return json.loads(re.findall(rf"^{instruction} (\[.*)", DOCKERFILE.read_text(), re.M)[-1])


def new_volume(path):
    path.mkdir(exist_ok=True)
    return path


def compose_containers(folder):
    project = shutil.copytree(COMPOSE.parent, folder / "compose", ignore=lambda *_: ["secrets"])
    for secret in make_secrets(project / "secrets", *hosts_in_the_steps_of(COMPOSE)).iterdir():
        secret.chmod(0o640)
    file = yaml.safe_load(COMPOSE.read_text())
    containers = []
    for name, service in file["services"].items():
        mounts = {}
        for secret in service["secrets"]:
            mounts[f"/run/secrets/{secret}"] = project / file["secrets"][secret]["file"]
        for config in service["configs"]:
            mounts[config["target"]] = project / file["configs"][config["source"]]["file"]
        for volume, target in (entry.split(":") for entry in service["volumes"]):
            mounts[target] = new_volume(folder / volume)
        containers.append(Container([name], service["command"], service["environment"], mounts))
    return containers


def kubernetes_objects():
    return {item["kind"]: item for item in yaml.safe_load_all(KUBERNETES.read_text())}


def kubernetes_containers(folder):
    objects = kubernetes_objects()
    metadata, spec = objects["StatefulSet"]["metadata"], objects["StatefulSet"]["spec"]
    assert spec["serviceName"] == objects["Service"]["metadata"]["name"]
    service = f"{spec['serviceName']}.{metadata['namespace']}.svc"
    (container,) = spec["template"]["spec"]["containers"]
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}

    shared = {}
    for volume in spec["template"]["spec"]["volumes"]:
        path = shared[volume["name"]] = new_volume(folder / volume["name"])
        if "projected" in volume:
            secrets = make_secrets(folder / "secrets", *hosts_in_the_steps_of(KUBERNETES))
            shutil.copytree(secrets, path, dirs_exist_ok=True)
            for name, text in objects["ConfigMap"]["data"].items():
                (path / name).write_text(text)
            for file in path.iterdir():
                file.chmod(volume["projected"]["defaultMode"])

    def probes(*kinds):
        requests = [container[kind]["httpGet"] for kind in kinds]
        return [(ports[request["port"]], request["path"]) for request in requests]

    containers = []
    for pod in (f"{metadata['name']}-{number}" for number in range(spec["replicas"])):
        claims = [claim["metadata"]["name"] for claim in spec["volumeClaimTemplates"]]
        volumes = shared | {claim: new_volume(folder / f"{claim}-{pod}") for claim in claims}
        containers.append(
            Container(
                [f"{pod}.{service}", service],
                [word.replace("$(POD_NAME)", pod) for word in container["args"]],
                {entry["name"]: entry.get("value", pod) for entry in container["env"]},
                {entry["mountPath"]: volumes[entry["name"]] for entry in container["volumeMounts"]},
                probes("startupProbe", "livenessProbe"),
                probes("readinessProbe"),
            )
        )
    return containers
