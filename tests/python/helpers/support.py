"""Real nodes and shared files for the tests."""

import contextlib
import json
import os
import select
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import embank

ROOT = Path(__file__).resolve().parents[3]
EMBANK = [sys.executable, "-m", "embank"]
# The program that `embank` executes for all but PYTHON_COMMANDS. Tests start it directly, which
# spares each run the start of a Python.
INSTALLED = Path(embank.__file__).parent / "bin" / "embank"
PYTHON_COMMANDS = {"import", "export", "bench"}
# What nodes run. scripts/test --long names a sanitized build here.
BINARY = Path(os.environ.get("EMBANK_BINARY") or INSTALLED)


def on_devices(*devices):
    """The configuration of a node whose tables go to these devices."""
    return f"[[node]]\ndevices = {json.dumps(devices)}\n"


def shared_file(relative):
    """A file of the sample data beside the checkout; skips the test when it is not there."""
    path = ROOT.parent / "shared" / relative
    if not path.exists():
        pytest.skip(f"needs {relative} from ../shared, which is absent")
    return path


def reference_cases(name):
    """The cases of tests/cases/NAME.json, by name."""
    cases = json.loads((ROOT / "tests" / "cases" / f"{name}.json").read_text())["cases"]
    return {case["name"]: case for case in cases}


def run_python(script, *args, timeout=60, **options):
    """Runs a script in a fresh interpreter. It must succeed; gives what it printed."""
    result = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(script), *map(str, args)],
        capture_output=True,
        text=True,
        timeout=timeout,
        **options,
    )
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stderr}"
    return result.stdout.strip()


def run_embank(*args, **options):
    # An option such as --help takes the user's whole way, through Python.
    is_native = args and args[0] not in PYTHON_COMMANDS and not args[0].startswith("-")
    program = [INSTALLED] if is_native else EMBANK
    return subprocess.run(
        [*program, *map(str, args)], capture_output=True, text=True, timeout=60, **options
    )


class Node:
    """An `embank serve` process, ready by the time the constructor returns."""

    def __init__(self, *args, **options):
        self.process = subprocess.Popen(
            [BINARY, "serve", *map(os.fspath, args)], stdout=subprocess.PIPE, text=True, **options
        )
        readable, _, _ = select.select([self.process.stdout], [], [], 60)
        line = self.process.stdout.readline() if readable else ""
        if not line.startswith("ready on "):
            self.kill()
            raise RuntimeError(f"the node did not start: {line!r}")
        self.address = line.split()[-1]

    @contextlib.contextmanager
    def frozen(self):
        """Inside the block the process is stopped: its sockets stay open and nothing answers."""
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
