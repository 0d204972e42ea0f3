"""Steers tests/support/injected_faults.cpp, which is preloaded into the processes of a test."""

import contextlib
import enum
import mmap
import os
import struct
import subprocess
from pathlib import Path

import pytest

from support import ROOT

_PLAN = struct.Struct("ii1024sQ")


class Fault(enum.IntEnum):
    HUNG_WRITES = 1
    HUNG_SYNCS = 2
    HUNG_READS = 3
    SLOW = 4  # Each write, sync and read takes `number` milliseconds.
    EXCEPTION = 5  # Each write, sync and read throws an exception of an unexpected type.
    NO_MEMORY = 6  # The `number`th allocation on the actors' threads fails.
    NO_MEMORY_IN_DESTRUCTOR = 7  # The next one fails, where no exception may be thrown.


class Faults:
    def __init__(self):
        with open(os.environ["INJECTED_FAULTS"], "r+b") as file:
            self._plan = mmap.mmap(file.fileno(), _PLAN.size)

    def begin(self, fault, directory="", number=0):
        self._plan[:] = _PLAN.pack(0, number, os.fsencode(directory), 0)
        self._plan[0] = fault

    def end(self):
        self._plan[0] = 0

    @staticmethod
    def apart(plan):
        """The environment for a script whose faults are not those of any other process."""
        plan.write_bytes(bytes(_PLAN.size))
        return os.environ | {"INJECTED_FAULTS": str(plan)}

    def number(self):
        return _PLAN.unpack(self._plan)[1]

    def allocated_bytes(self):
        """A count of work that, unlike time, does not depend on the machine."""
        return _PLAN.unpack(self._plan)[3]

    @contextlib.contextmanager
    def during(self, fault, directory="", number=0):
        self.begin(fault, directory, number)
        try:
            yield
        finally:
            self.end()


@pytest.fixture(name="faults")
def faults_fixture(tmp_path_factory, tmp_path, monkeypatch):
    """Faults for the processes that the test starts. A script among them can make its own."""
    library = tmp_path_factory.getbasetemp() / "injected_faults.so"
    if not library.exists():
        source = ROOT / "tests/support/injected_faults.cpp"
        subprocess.run(["c++", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    monkeypatch.setenv("INJECTED_FAULTS", Faults.apart(tmp_path / "faults")["INJECTED_FAULTS"])
    monkeypatch.setenv("LD_PRELOAD", str(library))
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent), prepend=os.pathsep)
    return Faults()
