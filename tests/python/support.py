"""Real nodes and shared files for the tests."""

import os
import select
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
EMBANK = [sys.executable, "-m", "embank"]


def shared_file(relative):
    """A file of the sample data beside the checkout; skips the test when it is not there."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs {relative} from ../shared, which is absent")
    return path


def run_embank(*args, **options):
    return subprocess.run(
        [*EMBANK, *map(str, args)], capture_output=True, text=True, timeout=60, **options
    )


class Node:
    """An `embank serve` process, ready by the time the constructor returns."""

    def __init__(self, *args, **options):
        self.process = subprocess.Popen(
            [*EMBANK, "serve", *map(os.fspath, args)], stdout=subprocess.PIPE, text=True, **options
        )
        readable, _, _ = select.select([self.process.stdout], [], [], 60)
        line = self.process.stdout.readline() if readable else ""
        if not line.startswith("ready on "):
            self.kill()
            raise RuntimeError(f"the node did not start: {line!r}")
        self.address = line.split()[-1]

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
