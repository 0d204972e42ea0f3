"""bench/copying.py runs, at a tiny size."""

import subprocess
import sys

import pytest

from support import ROOT


@pytest.mark.long
def test_it_compares_with_cp(tmp_path):
    flags = ["--gigabytes", "0.001", "--rounds", "1", "--dir", tmp_path]
    command = [sys.executable, ROOT / "bench/copying.py", *flags]
    assert "speed against cp" in subprocess.check_output(command, text=True)
    assert not list(tmp_path.iterdir())
