"""Clusters of real nodes on loopback, whose processes and links a test can break."""

import contextlib
import itertools
import os
import select
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import numpy as np

import embank
from data_directory import PATIENCE, eventually, settings
from proxy import Proxy
from support import BINARY

NAMES = "abcdefgh"
NO_ANSWER = (embank.UnavailableError, embank.TimeoutError)


def _own_ports():
    """Cycles through a block of ports that no other run of the tests on this machine has."""
    # Below the ports that the kernel hands out, so that a node that restarts finds its own free.
    for first in range(10_000, 32_000, 1000):
        with socket.socket(socket.AF_UNIX) as claim, contextlib.suppress(OSError):
            claim.bind(f"\0embank-test-ports-{first}")
            yield from itertools.cycle(range(first, first + 1000))
    raise AssertionError("other runs of the tests have all the ports")


_next_ports = _own_ports()


def free_address():
    for port in _next_ports:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return f"127.0.0.1:{port}"


def owners(ids, nodes):
    """The number of the node that holds each id, in a table with 4,096 partitions."""
    bits = np.asarray(ids, np.int64).view(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB):
        bits = (bits ^ (bits >> np.uint64(shift))) * np.uint64(factor)
    return (bits >> np.uint64(52)).astype(np.int64) * nodes // 4096


def states(store):
    """{name: "up", "waiting" or "down"}"""
    return {node["name"]: node["state"] for node in store.status()["nodes"]}


def answered(call):
    """Repeats a call with a short deadline, which a busy machine may miss, and gives its result."""

    def attempt():
        with contextlib.suppress(*NO_ANSWER):
            return [call()]

    return eventually(attempt)[0]


def sync(ranks):
    return settings(training={"mode": "sync", "grads_to_wait": ranks})


class ClusterNode:
    """One `[[node]]`, and the processes that play it in turn."""

    def __init__(self, cluster, name):
        self.name = name
        self.address = free_address()  # What others dial.
        self.keys = {"name": name, "listen": self.address, "peer": free_address(), "shards": 2}
        self.data_dir = cluster.folder / name
        self.front = None  # A Proxy for all who dial it.
        self.uplink = None  # A Proxy for its connection to the lead.
        self.process = None
        self.accepts_loss = False  # At its next start.
        self._cluster = cluster
        self._stderr = cluster.folder / f"{name}.stderr"

    def ids(self, count):
        """The first ids that live here."""
        nodes = self._cluster.nodes
        ids = np.arange(2 * len(nodes) * count + 100)
        return ids[owners(ids, len(nodes)) == nodes.index(self)][:count]

    def launch(self, *flags, edit=lambda text: text):
        """Starts a process, on its own copy of the file, and does not wait for it."""
        path = self._cluster.folder / f"{self.name}.toml"
        path.write_text(edit(self._cluster.config_for(self)))
        command = [BINARY, "serve", path, "--node", self.name, *flags]
        if self.accepts_loss:
            command.append("--accept-loss")
        self.accepts_loss = False
        with self._stderr.open("a") as log:
            self.process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=log, text=True)

    def await_ready(self):
        assert self._is_ready(), f"node {self.name} did not start:\n{self.stderr()}"

    def start(self, *flags):
        self.launch(*flags)
        self.await_ready()

    def refusal(self, *flags, **options):
        """Launches a process that must fail, and gives what it wrote to standard error."""
        before = len(self.stderr())
        self.launch(*flags, **options)
        assert not self._is_ready(), f"node {self.name} was not refused"
        assert self.exit_status() > 0
        return self.stderr()[before:]

    def stop(self):
        self.process.terminate()
        assert self.exit_status() == 0

    def kill(self):
        if self.process is not None:
            self.process.kill()
            assert self.exit_status() == -signal.SIGKILL, f"node {self.name} had ended by itself"

    def exit_status(self):
        status = self.process.wait(PATIENCE)
        self.process.stdout.close()
        self.process = None
        return status

    def restart(self):
        self.kill()
        self.start()

    def wipe(self):
        """Its directory is lost, and its next start accepts that."""
        self.kill()
        shutil.rmtree(self.data_dir)
        self.accepts_loss = True

    @contextlib.contextmanager
    def dead(self):
        self.kill()
        yield
        self.start()

    def frozen(self):
        return frozen(self.process)

    def peak_memory(self):
        lines = Path(f"/proc/{self.process.pid}/status").read_text().splitlines()
        return next(int(line.split()[1]) << 10 for line in lines if line.startswith("VmHWM"))

    def log_bytes(self):
        return sum(path.stat().st_size for path in self.data_dir.glob("log/*.log"))

    def stderr(self):
        return self._stderr.read_text() if self._stderr.exists() else ""

    def _is_ready(self):
        readable, _, _ = select.select([self.process.stdout], [], [], PATIENCE)
        return readable and self.process.stdout.readline().startswith("ready on ")


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    os.waitid(os.P_PID, process.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
    try:
        yield
    finally:
        process.send_signal(signal.SIGCONT)


class Cluster:
    """Nodes "a", "b" and so on, of which "a" leads. `config` is the rest of their file.

    With `durable` each has a data directory. With `proxies` each has a `front`, and each but the
    lead an `uplink`.
    """

    def __init__(self, folder, size, config="", durable=False, proxies=False):
        folder.mkdir(exist_ok=True)
        self.folder, self.config = folder, config
        self.nodes = [ClusterNode(self, name) for name in NAMES[:size]]
        self.lead = self.nodes[0]
        for node in self.nodes:
            if durable:
                node.keys["data_dir"] = node.name
            if proxies:
                node.front = Proxy(node.address)
                node.address = node.keys["advertise"] = node.front.address
                node.uplink = None if node is self.lead else Proxy(self.lead.keys["peer"])
        self.address = self.nodes[-1].address

    def __getitem__(self, name):
        return self.nodes[NAMES.index(name)]

    def config_for(self, reader):
        sections = [dict(node.keys) for node in self.nodes]
        if reader.uplink:
            sections[0]["peer"] = reader.uplink.address
        return "".join(settings(node=keys) for keys in sections) + self.config

    def proxies(self):
        return [proxy for node in self.nodes for proxy in (node.front, node.uplink) if proxy]

    def start(self, *lead_flags):
        """Starts the nodes that are not running, and waits until all are up."""
        missing = [node for node in self.nodes if node.process is None]
        for node in missing:
            node.launch(*(lead_flags if node is self.lead else ()))
        for node in missing:
            node.await_ready()
        self.await_up()
        return self

    def await_up(self):
        def all_up():
            with (
                contextlib.suppress(embank.RolledBackError, *NO_ANSWER),
                embank.connect(self.lead.address) as store,
            ):
                return set(states(store).values()) == {"up"}

        eventually(all_up)

    def stop(self):
        for node in self.nodes:
            node.stop()

    def kill(self):
        for node in self.nodes:
            if node.process is not None:
                node.process.kill()
        with contextlib.ExitStack() as stack:
            for node in self.nodes:
                stack.callback(node.kill)

    def close(self):
        try:
            self.kill()
        finally:
            for proxy in self.proxies():
                proxy.close()
            for node in self.nodes:  # pytest shows this if the test failed.
                print(f"--- {self.folder.name}, node {node.name}\n{node.stderr()}")
