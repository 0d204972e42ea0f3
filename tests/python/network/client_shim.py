"""Builds tests/support/client_shim.cpp, which slows a process's locks and gives it a DNS name."""

import os
import subprocess

import pytest

from support import ROOT


@pytest.fixture(name="shimmed", scope="session")
def shimmed_fixture(tmp_path_factory):
    """shimmed(**variables) gives the environment for a process that has the shim."""
    library = tmp_path_factory.getbasetemp() / "client_shim.so"
    if not library.exists():
        source = ROOT / "tests/support/client_shim.cpp"
        subprocess.run(["c++", "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    return lambda **variables: os.environ | {"LD_PRELOAD": str(library)} | variables
