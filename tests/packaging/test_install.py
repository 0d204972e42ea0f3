"""What users install, used from outside the checkout."""

import os
import shlex
import subprocess
import sys

import pytest

from support import ROOT, Node

BUILD = ROOT / "build" / "release"


def output_of(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.skipif(not BUILD.exists(), reason="needs the build that scripts/setup makes")
def test_a_cpp_program_builds_with_pkg_config_and_trains(tmp_path):
    meson = [sys.executable, "-m", "mesonbuild.mesonmain"]
    install = ["install", "-C", BUILD, "--no-rebuild", "--tags", "runtime,devel"]
    output_of(*meson, *install, "--destdir", tmp_path)
    (description,) = tmp_path.rglob("embank.pc")
    libraries = description.parent.parent
    environment = {
        **os.environ,
        "PKG_CONFIG_PATH": str(description.parent),
        "PKG_CONFIG_SYSROOT_DIR": str(tmp_path),
        "LD_LIBRARY_PATH": str(libraries),
    }
    flags = shlex.split(output_of("pkg-config", "--cflags", "--libs", "embank", env=environment))
    program = tmp_path / "train"
    source = ROOT / "examples" / "cpp" / "train.cpp"
    output_of("g++", "-std=c++20", "-Wall", "-Werror", source, *flags, "-o", program)
    assert "libcaf" not in output_of("ldd", program, env=environment)

    node = Node("--listen", "127.0.0.1:0")
    try:
        printed = output_of(program, node.address, env=environment, timeout=60)
    finally:
        node.kill()
    assert printed == "3 rows, the first starts with 1\n"


@pytest.mark.long
@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_pip_installs_from_git_into_a_fresh_environment(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment["PATH"] = os.defpath
    outside = {"cwd": tmp_path, "env": environment}
    output_of(sys.executable, "-m", "venv", "fresh", **outside)
    tools = tmp_path / "fresh" / "bin"
    output_of(tools / "pip", "install", f"git+{ROOT.as_uri()}", **outside)

    script = "import embank; print(embank.open().create_table('t', 2, initializer='ones').pull(7))"
    assert output_of(tools / "python", "-c", script, **outside) == "[1. 1.]\n"
    assert "interface Store" in output_of(tools / "embank", "schema", **outside)
