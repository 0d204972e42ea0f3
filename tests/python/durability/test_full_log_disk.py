"""A log on a small disk of its own, which is a real file system in a namespace of the node's."""

import contextlib
import subprocess
from pathlib import Path

import numpy as np
import pytest

import cluster as clusters
import embank
import support
from checks import exact_table, ones
from data_directory import eventually, settings, unmounted

FULL = embank.OutOfCapacityError


class SmallDisk:
    """A tmpfs at `path`, for the nodes alone. A process keeps the namespace while they restart."""

    def __init__(self, path, folder):
        path.mkdir(parents=True)
        script = 'mount -t tmpfs -o size=512k small "$0" && echo mounted && exec cat'
        self._keeper = subprocess.Popen(
            ["unshare", "--map-root-user", "--mount", "sh", "-c", script, path],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.is_mounted = bool(self._keeper.stdout.readline())
        self.junk = Path(f"/proc/{self._keeper.pid}/root{path}/junk")
        self.binary = folder / "embank-on-the-small-disk"
        enter = f"nsenter --target {self._keeper.pid} --user --mount --preserve-credentials"
        self.binary.write_text(f'#!/bin/sh\nexec {enter} "{support.BINARY}" "$@"\n')
        self.binary.chmod(0o700)

    def fill(self):
        with pytest.raises(OSError, match="space"):
            self.junk.write_bytes(bytes(1 << 20))

    def close(self):
        self._keeper.communicate()


class Deployment:
    """One node or two, of which the one called `name` has its log on the small disk."""

    def __init__(self, name, tmp_path, new_cluster, served, connect):
        self.folder = tmp_path / "shared"
        self._config = settings(checkpoint={"dir": str(self.folder)})
        self._name, self._served, self._connect = name, served, connect
        self.cluster = None
        if name != "alone":
            self.cluster = new_cluster(2, self._config, durable=True, start=False)
        self.disk = SmallDisk(
            self.cluster[name].data_dir if self.cluster else served.path, tmp_path
        )

    def start(self):
        if self.cluster:
            return self._connect(self.cluster.start())
        return self._served.open(self._config)

    def restart(self):
        self.cluster[self._name].kill() if self.cluster else self._served.crash()
        return self.start()


@pytest.fixture(params=["alone", "a", "b"])
def deployment(request, tmp_path, new_cluster, served, connect, monkeypatch):
    made = Deployment(request.param, tmp_path, new_cluster, served, connect)
    with contextlib.closing(made.disk):
        if not made.disk.is_mounted:
            pytest.skip("this user cannot mount a tmpfs in a namespace")
        for module in support, clusters:
            monkeypatch.setattr(module, "BINARY", made.disk.binary)
        yield made


IDS = np.arange(40)


def push(table):
    return table.push(IDS, ones(len(IDS), table.dim))


def push_until_refused(table):
    with pytest.raises(FULL):  # noqa: PT012
        for _ in range(2000):
            push(table)


def push_once_there_is_room(table):
    def taken():
        with contextlib.suppress(FULL):
            return push(table)

    eventually(taken)


def assert_has(store, pushes):
    assert (store.table("t").pull(IDS) == -pushes).all()


@pytest.mark.parametrize("first", ["nothing", "failed checkpoints", "a restart"])
def test_a_checkpoint_frees_a_disk_that_the_log_has_filled(deployment, first):
    store = deployment.start()
    table = exact_table(store, dim=16)
    push_until_refused(table)
    deployment.disk.fill()  # To the last byte.
    pushes = table.steps
    if first == "failed checkpoints":
        with unmounted(deployment.folder):
            for _ in range(3):
                with pytest.raises(embank.UnavailableError):
                    store.checkpoint()
    elif first == "a restart":
        store = deployment.restart()
        table = store.table("t")
    assert_has(store, pushes)
    store.checkpoint()
    push_once_there_is_room(table)
    assert_has(deployment.restart(), pushes + 1)


def test_a_node_that_is_killed_between_that_checkpoint_and_its_next_segment_starts(deployment):
    store = deployment.start()
    table = exact_table(store, dim=16)
    push(table)
    assert_has(store, 1)
    deployment.disk.fill()
    for _ in range(2):
        store.checkpoint()
        with contextlib.suppress(OSError), deployment.disk.junk.open("ab", buffering=0) as junk:
            junk.write(bytes(1 << 20))
    store = deployment.restart()
    assert_has(store, 1)
    deployment.disk.junk.unlink()
    push_once_there_is_room(store.table("t"))
    assert_has(deployment.restart(), 2)


def test_a_restore_on_a_full_disk_changes_nothing_or_all(deployment):
    store = deployment.start()
    table = exact_table(store, dim=16)
    push(table)
    store.checkpoint()
    push(table)
    assert_has(store, 2)
    deployment.disk.fill()
    pushes = 2
    if deployment.cluster and not deployment.disk.junk.match("*/a/junk"):
        store.restore()  # The lead has room, and the member's log waits for some.
        pushes = 1
    else:
        with pytest.raises(FULL, match="nothing was restored"):
            store.restore()
    assert_has(store, pushes)
    deployment.disk.junk.unlink()
    push_once_there_is_room(table)
    assert_has(deployment.restart(), pushes + 1)
