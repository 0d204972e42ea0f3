"""Running other people's programs in tests."""

import os
import shutil
import subprocess
import sysconfig
import time

import pytest

# Where pip put patchelf and ninja, whether or not the environment is active.
PATH = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])


def run(*command, timeout=1800, **options):
    options.setdefault("env", {**os.environ, "PATH": PATH})
    words = list(map(str, command))
    return subprocess.run(words, capture_output=True, text=True, timeout=timeout, **options)


def output_of(*command, **options):
    done = run(*command, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def program(name):
    """The program's path. Skips the test if it is absent."""
    return shutil.which(name, path=PATH) or pytest.skip(f"needs {name}, which is not installed")


def wait_until_it_succeeds(*command, seconds=60):
    deadline = time.monotonic() + seconds
    while (done := run(*command, timeout=seconds)).returncode != 0:
        assert time.monotonic() < deadline, done.stdout + done.stderr
        time.sleep(0.5)
