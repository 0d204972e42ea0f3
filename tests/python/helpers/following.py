"""Followers, and what they must serve."""

import select
import subprocess

import embank
from checks import state
from cluster import frozen
from data_directory import PATIENCE, eventually
from support import BINARY


def without_slots(store):
    """What a follower has of a store, or of a checkpoint, in a form that == compares."""
    whole = state(store)
    for rows in whole["rows"].values():
        rows.update({id_: (row, {}) for id_, (row, _) in rows.items()})
    return whole


class Follower:
    """An `embank serve --follow` process. `store` is a client of it, once it is ready."""

    def __init__(self, path, config, listen, log):
        self._log = log
        with log.open("w") as stderr:
            command = [BINARY, "serve", config, "--listen", listen, "--follow", path]
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=stderr, text=True
            )
        self.address = self.store = None

    def has_spoken(self, patience=0):
        return bool(select.select([self.process.stdout], [], [], patience)[0])

    def await_ready(self):
        line = self.process.stdout.readline() if self.has_spoken(PATIENCE) else ""
        assert line.startswith("ready on "), self.log()
        self.address = line.split()[-1]
        self.store = embank.connect(self.address)
        return self

    def log(self):
        return self._log.read_text()

    def status(self):
        return self.store.status()["follower"]

    def problem(self, naming):
        """Waits until the status and the log have a problem that names this."""
        eventually(lambda: naming in (self.status()["problem"] or "") and naming in self.log())

    def assert_reaches(self, checkpoint):
        """The client must get no error meanwhile."""
        name = checkpoint.path.rsplit("/", 1)[1]
        eventually(lambda: self.status()["checkpoint"] == name)
        assert state(self.store) == without_slots(embank.Checkpoint(checkpoint))

    def frozen(self):
        return frozen(self.process)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(PATIENCE) == 0, self.log()

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
