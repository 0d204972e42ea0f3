"""Seeded faults under load, held against the ledgers of client processes.

No acknowledged push is lost, doubled or half applied, and no call outlives its deadline.
"""

import contextlib
import itertools
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import embank
import ledger
import ledger_client
from checks import SLACK
from cluster import NO_ANSWER, frozen
from data_directory import PATIENCE, eventually, settings


class Client:
    """A process of ledger_client.py, and what its notes say so far."""

    def __init__(self, node, worker, window, folder):
        self.window = window
        self.versions = {}  # By mark.
        self.in_doubt = set()
        self.pushes = self.rollbacks = 0
        self.last_call = 0  # When the latest call that has ended began.
        self._pauses = []
        self._unfinished = ""
        self._notes = (folder / f"client{worker}.notes").open("w+")
        arguments = node.address, str(worker), str(window), self._notes.name
        command = sys.executable, ledger_client.__file__, *arguments
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE)

    def read_notes(self):
        assert self.process.poll() is None or self.process.stdin.closed, "a client failed"
        *lines, self._unfinished = (self._unfinished + self._notes.read()).split("\n")
        for line in lines:
            self._take(line.split())
        return self

    def _take(self, words):
        match words:
            case ["sent", mark]:
                self.in_doubt.add(int(mark))
            case ["refused", mark]:
                self.in_doubt.remove(int(mark))
            case ["pushed", mark, version]:
                self.in_doubt.remove(int(mark))
                self.versions[int(mark)] = int(version)
                self.pushes += 1
            case ["back", version]:
                self.versions = {m: v for m, v in self.versions.items() if v <= int(version)}
                self.rollbacks += 1
            case ["call", start, end]:
                self.last_call = float(start)
                if not any(float(start) < pause < float(end) for pause in self._pauses):
                    assert float(end) - float(start) < ledger_client.TIMEOUT + SLACK

    @contextlib.contextmanager
    def frozen(self):
        with frozen(self.process):
            self._pauses.append(time.monotonic())
            yield

    def finish(self):
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0

    def kill(self):
        self.process.kill()
        self.process.communicate()
        self.read_notes()

    def close(self):
        with self.process, self._notes:
            self.process.kill()


class Run:
    """Clients at work on a cluster. Each fault is mended by the time its method returns."""

    def __init__(self, cluster, windows, generator, stack):
        self.cluster, self.random, self._stack = cluster, generator, stack
        self.everyone = []
        self.clients = [self._new_client(window) for window in windows]

    def _new_client(self, window):
        node = self.random.choice(self.cluster.nodes)
        self.everyone.append(Client(node, len(self.everyone), window, self.cluster.folder))
        self._stack.callback(self.everyone[-1].close)
        return self.everyone[-1]

    def await_progress(self, clients=None):
        goals = [(client, client.read_notes().pushes + 5) for client in clients or self.clients]
        eventually(lambda: all(client.read_notes().pushes >= goal for client, goal in goals))

    def await_calls(self):
        now = time.monotonic()
        eventually(lambda: all(client.read_notes().last_call > now for client in self.clients))

    def hold(self):
        """Keeps a fault up briefly, or until each client has begun and ended calls under it."""
        time.sleep(self.random.uniform(0, 0.2))
        if self.random.random() < 0.5:
            self.await_calls()
            self.await_calls()

    def kill_lead(self):
        with self.cluster.lead.dead():
            self.hold()

    def kill_member(self):
        with self.random.choice(self.cluster.nodes[1:]).dead():
            self.hold()

    def kill_several(self):
        nodes = self.random.sample(self.cluster.nodes, self.random.randint(2, 3))
        for node in nodes:
            node.kill()
        for node in self.random.sample(nodes, len(nodes)):
            node.start()

    def kill_during_recovery(self):
        first, second = self.random.choices(self.cluster.nodes, k=2)
        first.kill()
        first.launch()
        time.sleep(self.random.uniform(0, 0.1))
        second.restart()
        if second is not first:
            first.await_ready()

    def wipe_node(self):
        node = self.random.choice(self.cluster.nodes)
        node.wipe()
        self.hold()
        node.start()

    def kill_client(self):
        victim = self.clients.pop(self.random.randrange(len(self.clients)))
        victim.kill()
        self.clients.append(self._new_client(victim.window))

    def freeze_lead(self):
        with self.cluster.lead.frozen():
            self.hold()

    def freeze_member(self):
        with self.random.choice(self.cluster.nodes[1:]).frozen():
            self.hold()

    def freeze_client(self):
        victim, *others = self.random.sample(self.clients, len(self.clients))
        with victim.frozen():
            self.await_progress(others)
            time.sleep(self.random.uniform(0, 1.5 * ledger_client.TIMEOUT))

    def part_clients_from_node(self):
        self._partition(self.random.choice(self.cluster.nodes).front)

    def part_member_from_lead(self):
        self._partition(self.random.choice(self.cluster.nodes[1:]).uplink)

    def isolate_member(self):
        node = self.random.choice(self.cluster.nodes[1:])
        self._partition(node.front, node.uplink)

    def kill_lead_behind_a_partition(self):
        uplink = self.random.choice(self.cluster.nodes[1:]).uplink
        uplink.stall()
        time.sleep(self.random.uniform(0, 0.2))
        self.cluster.lead.restart()
        self._partition(uplink)

    def _partition(self, *proxies):
        for proxy in proxies:
            self.random.choice(
                [proxy.stall, proxy.sever, proxy.abandon, lambda p=proxy: p.stall(["reply"])]
            )()
        self.hold()
        for proxy in proxies:
            proxy.heal()


FAULTS = [
    Run.kill_lead,
    Run.kill_member,
    Run.kill_several,
    Run.kill_during_recovery,
    Run.kill_client,
    Run.freeze_lead,
    Run.freeze_member,
    Run.freeze_client,
    Run.part_clients_from_node,
    Run.part_member_from_lead,
    Run.isolate_member,
    Run.kill_lead_behind_a_partition,
]


def write_checkpoints(store, base, done):
    """Checkpoints until `done`. Each must hold every push up to its version, whole."""
    for number in itertools.count():
        with (
            contextlib.suppress(*NO_ANSWER, embank.RolledBackError),
            embank.Checkpoint(store.checkpoint(full=number % 4 == 0)) as view,
        ):
            assert len(ledger.applied(view)) == view.version - base
        if done.wait(0.2):
            return


def audit(store, base, clients):
    marks = ledger.applied(store)
    assert len(marks) == store.version - base
    noted = {mark: version for client in clients for mark, version in client.versions.items()}
    in_doubt = {mark for client in clients for mark in client.in_doubt}
    assert noted.keys() - marks == set(), "acknowledged pushes were lost"
    assert marks - noted.keys() - in_doubt == set(), "refused pushes were applied"
    assert len(set(noted.values())) == len(noted)
    for client in clients:
        in_order = [client.versions[mark] for mark in sorted(client.versions)]
        assert in_order == sorted(in_order)
    return marks


def long(*values):
    return pytest.param(*values, marks=pytest.mark.long)


@pytest.mark.parametrize(
    ("durability", "wipes", "count"),
    [
        ("log", False, 12),
        ("checkpoint", False, 4),
        long("log", False, 100),
        long("fsync", False, 24),
        long("checkpoint", False, 44),
        long("log", True, 42),
    ],
)
def test_no_fault_breaks_the_ledger(new_cluster, connect, durability, wipes, count):
    config = settings(storage={"durability": durability}, checkpoint={"every_versions": 500})
    cluster = new_cluster(config=config, durable=True, proxies=True)
    store = connect(cluster, timeout=PATIENCE)
    ledger.prepare(store)
    base = store.checkpoint().version

    generator = random.Random(f"{durability} {count}")
    goes_back = wipes or durability == "checkpoint"
    # A dead client is not told of a rollback, and so its ledger would be wrong.
    kinds = [fault for fault in FAULTS if not (goes_back and fault is Run.kill_client)]
    kinds += [Run.wipe_node] * 3 * wipes
    faults = generator.sample((kinds * count)[:count], count)
    done = threading.Event()
    with contextlib.ExitStack() as stack:
        run = Run(cluster, [1, 1, 1 if goes_back else 6], generator, stack)
        pool = stack.enter_context(ThreadPoolExecutor(1))
        checkpoints = pool.submit(write_checkpoints, connect(cluster, timeout=10), base, done)
        stack.callback(done.set)
        run.await_progress()
        for fault in faults:
            print(f"{time.strftime('%T')} {fault.__name__}")
            fault(run)
            run.await_progress()
        cluster.await_up()
        run.await_progress()
        observer = connect(cluster, timeout=PATIENCE)
        eventually(lambda: observer.checkpoints()[-1].version > base or checkpoints.done())
        done.set()
        checkpoints.result()
        for client in run.clients:
            client.finish()
            assert client.read_notes().in_doubt == set()

    assert goes_back or not any(client.rollbacks for client in run.everyone)
    marks = audit(connect(cluster), base, run.everyone)
    cluster.stop() if goes_back else cluster.kill()
    assert audit(connect(cluster.start()), base, run.everyone) == marks
