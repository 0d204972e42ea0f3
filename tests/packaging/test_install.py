"""What users install, used from outside the checkout."""

import json
import os
import shutil
import subprocess
import sys

import pytest

from commands import PATH, output_of
from support import ROOT

pytestmark = pytest.mark.long

BUILD = ROOT / "build" / "release"
MESON = [sys.executable, "-m", "mesonbuild.mesonmain"]
PLAIN = ["--prefix", "/usr/local", "--libdir", "lib", "-Db_ndebug=true", "-Dcuda=disabled"]


def build_and_run_the_example(installed, folder):
    """`installed` is the --destdir of `meson install`."""
    (description,) = installed.rglob("embank.pc")
    (command,) = installed.rglob("bin/embank")
    environment = {
        **os.environ,
        "PATH": PATH,
        "PKG_CONFIG_LIBDIR": str(description.parent),
        "PKG_CONFIG_SYSROOT_DIR": str(installed),
        "LD_LIBRARY_PATH": str(description.parent.parent),
    }
    project = shutil.copytree(ROOT / "examples" / "cpp", folder / "project")
    inside = {"cwd": project, "env": environment}
    output_of(*MESON, "setup", "build", "--buildtype=plain", "--werror", **inside)
    output_of("ninja", "-C", "build", **inside)
    assert "libcaf" not in output_of("ldd", "build/train", **inside)

    serve = [command, "serve", "--listen", "127.0.0.1:0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as node:
        try:
            address = node.stdout.readline().removeprefix("ready on ").strip()
            printed = output_of("build/train", address, timeout=60, **inside)
        finally:
            node.kill()
    assert printed == "3 rows, the first starts with 1\n"


@pytest.mark.skipif(not BUILD.exists(), reason="needs the build that scripts/setup makes")
def test_an_outside_project_builds_against_the_install_and_trains(tmp_path):
    # This build has Python on, which puts the node inside the package.
    output_of(*MESON, "install", "-C", BUILD, "--no-rebuild", "--destdir", tmp_path / "installed")
    build_and_run_the_example(tmp_path / "installed", tmp_path)


def test_an_install_without_python_lists_the_node_and_the_client(tmp_path):
    output_of(*MESON, "setup", tmp_path, ROOT, *PLAIN)
    listed = json.loads((tmp_path / "meson-info" / "intro-installed.json").read_text())
    places = {os.path.relpath(place, "/usr/local") for place in listed.values()}
    assert {place for place in places if not place.startswith("lib/libembank.so.")} == {
        "bin/embank",
        "include/embank",
        "include/embank/embank.capnp",
        "lib/libembank.so",
        "lib/pkgconfig/embank.pc",
    }


def test_an_install_without_python_serves_an_outside_project(tmp_path):
    build = ROOT / "build" / "plain"
    if not (build / "build.ninja").exists():
        output_of(*MESON, "setup", build, ROOT, *PLAIN)
    output_of(*MESON, "install", "-C", build, "--destdir", tmp_path / "installed")
    build_and_run_the_example(tmp_path / "installed", tmp_path)
    assert "interface Store" in output_of(tmp_path / "installed/usr/local/bin/embank", "schema")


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
