"""Runs `embank copy`, and looks at what it made."""

import contextlib
import subprocess
from pathlib import Path

import numpy as np

import embank
from checks import noise, state
from data_directory import PATIENCE, eventually
from support import EMBANK, INSTALLED


def command(*arguments):
    words = list(map(str, arguments))
    return [*(EMBANK if any("://" in word for word in words) else [INSTALLED]), "copy", *words]


def attempt(*arguments, **options):
    return subprocess.run(
        command(*arguments), capture_output=True, text=True, timeout=120, **options
    )


def copy(*arguments, **options):
    """It must succeed. Gives the first word of each line before the last, which is "ok"."""
    done = attempt(*arguments, **options)
    assert done.returncode == 0, done.stderr
    *verbs, last = [line.split()[0] for line in done.stdout.splitlines()]
    assert last == "ok"
    return verbs


def refusal(*arguments, **options):
    """It must fail. Gives its standard error."""
    done = attempt(*arguments, **options)
    assert done.returncode == 1, done.stdout + done.stderr
    assert not [line for line in done.stdout.splitlines() if line.startswith("ok")]
    return done.stderr


class Running:
    def __init__(self, process, log):
        self.process, self.output = process, log.read_text

    def await_output(self, text):
        eventually(lambda: text in self.output() or self.process.poll() is not None)
        assert text in self.output()

    def await_version(self, version):
        """Waits until the last update ended with that version."""

        def has_reached():
            assert self.process.poll() is None, self.output()
            lines = [line.split() for line in self.output().splitlines() if line.startswith("ok ")]
            return lines and lines[-1][2] == str(version)

        eventually(has_reached)

    def wait(self):
        return self.process.wait(PATIENCE)


@contextlib.contextmanager
def running(log, *arguments, **options):
    with log.open("w") as output:
        process = subprocess.Popen(command(*arguments), stdout=output, stderr=output, **options)
    try:
        yield Running(process, log)
    finally:
        process.kill()
        process.wait()


def train(store, seed, rows=10, **checkpoint):
    """Changes some of a table's 1,000 rows, and gives a checkpoint of that."""
    if "t" not in store.tables():
        store.create_table("t", 8, shards=2).assign(np.arange(1000), noise(0, 1000, 8))
    store.table("t").assign(np.arange(rows), noise(seed, rows, 8))
    return store.checkpoint(**checkpoint)


def names(folder):
    """What a folder holds, but for its lock."""
    return sorted(path.name for path in Path(folder).iterdir() if path.name != ".lock")


def names_of(*checkpoints):
    return sorted(Path(each.path).name for each in checkpoints)


def largest_file(directory):
    return max(Path(directory).glob("*.safetensors"), key=lambda path: path.stat().st_size)


def assert_newest_is(folder, checkpoint):
    with embank.Checkpoint(folder) as copied, embank.Checkpoint(checkpoint.path) as original:
        copied.verify()
        assert copied.id == checkpoint.id
        assert state(copied) == state(original)
