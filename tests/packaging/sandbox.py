"""Hosts on one machine: a Debian in a folder, and a network that reaches nothing else."""

import contextlib
import os
import shlex
import signal
import subprocess
from pathlib import Path

from commands import output_of
from deployments import IMAGE_USER


class Network:
    def __init__(self, folder, cleanup):
        self.hosts_file = folder / "hosts"
        self.hosts_file.write_text("127.0.0.1 localhost\n")
        self._cleanup = cleanup
        self._namespaces = []
        self._hub = self._new_namespace()
        output_of("ip", "-n", self._hub, "link", "add", "switch", "up", "type", "bridge")

    def add_host(self, *names):
        """Gives the network namespace of the new host."""
        number, host = len(self._namespaces), self._new_namespace()
        cable = ["type", "veth", "peer", "name", "eth0", "netns", host]
        output_of("ip", "-n", self._hub, "link", "add", f"port{number}", "master", "switch", *cable)
        output_of("ip", "-n", self._hub, "link", "set", f"port{number}", "up")
        output_of("ip", "-n", host, "address", "add", f"192.0.2.{number}/24", "dev", "eth0")
        for link in ["lo", "eth0"]:
            output_of("ip", "-n", host, "link", "set", link, "up")
        with self.hosts_file.open("a") as file:
            file.writelines(f"192.0.2.{number} {name}\n" for name in names)
        return host

    def _new_namespace(self):
        name = f"embank-test-{os.getpid()}-{len(self._namespaces)}"
        output_of("ip", "netns", "add", name)
        self._cleanup.callback(output_of, "ip", "netns", "delete", name)
        self._namespaces.append(name)
        return name


class Host:
    """Runs commands as a container would: as process 1, unprivileged, on a read-only root."""

    def __init__(self, debian, network, container):
        namespace = network.add_host(*container.hosts)
        steps = [["mount", "--bind", "-o", "ro", debian, debian]]
        steps.append(["mount", "-t", "proc", "proc", debian / "proc"])
        for target, source in {**container.mounts, "/etc/hosts": network.hosts_file}.items():
            inside = debian / target.lstrip("/")
            inside.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir():
                inside.mkdir(exist_ok=True)
                for path in [source, *source.iterdir()]:
                    os.chown(path, IMAGE_USER, IMAGE_USER)
            else:
                inside.touch()
                os.chown(source, -1, IMAGE_USER)
            steps.append(["mount", "--bind", source, inside])
        user = [f"--reuid={IMAGE_USER}", f"--regid={IMAGE_USER}", "--clear-groups"]
        variables = {"PATH": "/opt/embank/bin:/usr/bin", **container.environment}
        enter = ["exec", "chroot", debian, "setpriv", *user, "--no-new-privs", "--pdeathsig=KILL"]
        steps.append([*enter, "env", "-i", *map("=".join, variables.items())])
        script = " && ".join(shlex.join(map(str, step)) for step in steps) + ' "$@"'
        alone = ["unshare", "--mount", "--pid", "--kill-child"]
        self.prefix = ["ip", "netns", "exec", namespace, *alone, "sh", "-c", script, "sh"]

    def output_of(self, *command):
        return output_of(*self.prefix, *command, timeout=120)

    @contextlib.contextmanager
    def running(self, *command):
        """After the block the command gets SIGTERM, and must end well."""
        with subprocess.Popen([*self.prefix, *command]) as unshare:
            try:
                yield
                child = Path(f"/proc/{unshare.pid}/task/{unshare.pid}/children").read_text()
                os.kill(int(child), signal.SIGTERM)
                assert unshare.wait(60) == 0
            finally:
                unshare.kill()
