"""Seeded `kill -9`s under load: no acknowledged push is lost, and none is applied twice."""

import contextlib
import random
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import embank
import ledger
from data_directory import PATIENCE, settings
from support import BINARY

MOMENTS = ["load", "checkpoint", "recovery"]


def runs(short, long):
    return pytest.mark.parametrize(
        ("durability", "kills"),
        [*short.items(), *(pytest.param(*run, marks=pytest.mark.long) for run in long.items())],
    )


def moments(generator, kills):
    """When to kill. Every kind of moment comes up. The first start has nothing to recover."""
    later = (MOMENTS * kills)[1:kills]
    generator.shuffle(later)
    return ["load", *later]


@pytest.fixture
def prepared(config_file):
    """prepared(durability) gives the config of a directory that holds the ledger's tables."""

    def prepare(durability):
        config = config_file(
            settings(
                node={"data_dir": "data", "shards": 2},
                storage={"durability": durability},
                checkpoint={"every_versions": 300, "keep": 2},
            )
        )
        with embank.open(config=config) as store:
            ledger.prepare(store)
        return config

    return prepare


@contextlib.contextmanager
def killed_at_the_end(*command, last_lines=None):
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process
            assert process.poll() is None, "it ended by itself"
        finally:
            process.kill()
        if last_lines is not None:
            last_lines += process.stdout


class Worker:
    """A client that pushes through every crash, and notes what it was told."""

    def __init__(self, address, number):
        self.store = embank.connect(address, timeout=PATIENCE)
        self.versions = {}  # By mark.
        self.rollbacks = 0
        self._marks = ledger.marks_of(number)

    def push(self):
        mark = next(self._marks)
        try:
            self.versions[mark] = ledger.push(self.store, mark)
        except embank.RolledBackError as error:
            self.rollbacks += 1
            self.versions = {m: v for m, v in self.versions.items() if v <= error.version}

    def run(self, done):
        with self.store:
            while not done.is_set():
                self.push()
            self.push()  # The client may not have noticed the last crash yet.


@runs({"log": 10, "fsync": 3, "checkpoint": 4}, {"log": 200, "fsync": 40, "checkpoint": 40})
def test_a_node_is_killed_under_its_clients(prepared, durability, kills):
    config, generator = prepared(durability), random.Random(f"node {durability} {kills}")
    address, workers, running, done = "127.0.0.1:0", [], [], threading.Event()
    checkpointed = start_up = 0

    with ThreadPoolExecutor(3) as pool, contextlib.ExitStack() as stack:
        stack.callback(lambda: [worker.store.close() for worker in workers])
        for moment in [*moments(generator, kills), "audit"]:
            # With no Python before the node, a kill soon after the start falls into the recovery.
            command, start = (BINARY, "serve", config, "--listen", address), time.monotonic()
            with killed_at_the_end(*command) as node:
                if moment == "recovery":
                    time.sleep(generator.uniform(0, start_up))
                    continue
                line = node.stdout.readline()
                assert line.startswith("ready on "), "the node did not come back"
                address, start_up = line.split()[-1], time.monotonic() - start
                if not workers:
                    workers += [Worker(address, number) for number in range(3)]
                    running = [pool.submit(worker.run, done) for worker in workers]

                with embank.connect(address, timeout=PATIENCE) as store:
                    assert store.version >= checkpointed
                    store.pull({}, min_version=store.version + generator.randint(3, 150))
                    if moment == "audit":
                        done.set()
                        for each in running:
                            each.result()
                        marks, version = ledger.applied(store), store.version
                    elif moment == "checkpoint":
                        start = time.monotonic()
                        checkpointed = store.checkpoint(full=generator.random() < 0.5).version
                        duration = time.monotonic() - start
                        # Closing a store would wait for this checkpoint.
                        client = embank._native.connect(
                            [address], None, PATIENCE, "float32", None, None, False
                        )
                        client.begin_checkpoint(
                            {}, True, None, embank._native.CheckpointPurpose.plain, []
                        )
                        time.sleep(generator.uniform(0, duration / 2))

    noted = {mark: version for worker in workers for mark, version in worker.versions.items()}
    assert marks == noted.keys()
    assert sorted(noted.values()) == list(range(version - len(noted) + 1, version + 1))
    assert any(worker.rollbacks for worker in workers) == (durability == "checkpoint")


@pytest.mark.filterwarnings("ignore:.*a record that is not whole")
@runs({"log": 6, "fsync": 3, "checkpoint": 3}, {"log": 200, "fsync": 40, "checkpoint": 40})
def test_a_trainer_is_killed_with_its_store(prepared, durability, kills):
    config, generator = prepared(durability), random.Random(f"trainer {durability} {kills}")
    lines, start_up = [], 0

    def read_until(trainer, word):
        for line in trainer.stdout:
            lines.append(line)
            if line.startswith(word):
                return
        pytest.fail(f"the trainer ended by itself, after {lines[-1:]}")

    for life, moment in enumerate(moments(generator, kills)):
        command = sys.executable, ledger.__file__, config, str(3 * life), str(moment != "load")
        with killed_at_the_end(*command, last_lines=lines) as trainer:
            read_until(trainer, "opening")
            start = time.monotonic()
            if moment == "recovery":
                time.sleep(generator.uniform(0, start_up))
                continue
            read_until(trainer, "opened")
            start_up = time.monotonic() - start
            for _ in range(generator.randint(3, 400)):
                read_until(trainer, "pushed")

    with embank.open(config=config) as store:
        lines.append(f"opened {store.version}")
        marks = ledger.applied(store)
    kept, in_doubt = audit(lines, may_go_back=durability == "checkpoint")
    assert kept <= marks <= kept | in_doubt


def audit(lines, may_go_back):
    """The marks that must be in the store, and those that may."""
    versions, in_doubt, safe = {}, set(), 0
    for line in lines:
        match line.split():
            case ["sent", mark]:
                in_doubt.add(int(mark))
            case ["pushed", mark, version]:
                in_doubt.remove(int(mark))
                versions[int(mark)] = int(version)
                safe = safe if may_go_back else max(safe, int(version))
            case ["checkpoint", version]:
                safe = max(safe, int(version))
            case ["opened", version]:
                assert int(version) >= safe, "an acknowledged change was lost"
                versions = {mark: v for mark, v in versions.items() if v <= int(version)}
            case _:
                assert line == "opening\n"
    assert len(set(versions.values())) == len(versions)
    return set(versions), in_doubt
