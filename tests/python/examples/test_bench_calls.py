"""bench/calls.py, at a tiny size."""

import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.long
def test_each_call_gets_a_ratio():
    command = [sys.executable, ROOT / "bench/calls.py", "--tiny"]
    _, *lines = subprocess.check_output(command, text=True).splitlines()
    assert len(lines) > 20
    assert all(float(line.split()[-1]) >= 0 for line in lines)
