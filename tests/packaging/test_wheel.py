"""The wheel that carries its libraries, made here from the installed package's files."""

import email
import importlib.metadata
import os
import shutil
import subprocess
import sys

import pytest
from elftools.elf.elffile import ELFFile

from commands import output_of
from support import ROOT, run_embank

pytestmark = pytest.mark.long

# All that a machine must have. Every manylinux policy lists these.
SYSTEM = {"ld-linux-x86-64", "libc", "libdl", "libgcc_s", "libm", "libpthread", "libstdc++"}


@pytest.fixture(scope="module")
def unpacked(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    for file in importlib.metadata.files("embank"):
        if file.parts[0] != ".." and file.suffix != ".pyc":
            (folder / "plain" / file.parent).mkdir(parents=True, exist_ok=True)
            shutil.copy(file.locate(), folder / "plain" / file)
    output_of(sys.executable, "-m", "wheel", "pack", folder / "plain", "--dest-dir", folder)
    (plain,) = folder.glob("*.whl")
    bundler = ROOT / "python" / "bundle_libraries.py"
    wheel = output_of(sys.executable, bundler, plain, folder / "dist").strip()
    assert "manylinux" in os.path.basename(wheel)
    output_of(sys.executable, "-m", "wheel", "unpack", wheel, "--dest", folder / "unpacked")
    (tree,) = (folder / "unpacked").iterdir()
    return tree


@pytest.fixture(scope="module")
def secrets(tmp_path_factory):
    folder = tmp_path_factory.mktemp("secrets")
    output_of(ROOT / "scripts" / "make-secrets", folder, "127.0.0.1")
    return folder / "node"


@pytest.fixture(scope="module")
def address(unpacked, secrets):
    """The address of the wheel's own node, which speaks TLS."""
    config = secrets / "embank.toml"
    config.write_text('[tls]\ncert_file = "node.pem"\nkey_file = "node.key"\n')
    serve = [unpacked / "embank" / "bin" / "embank", "serve", config, "--listen", "127.0.0.1:0"]
    with subprocess.Popen(serve, stdout=subprocess.PIPE, text=True) as node:
        try:
            yield node.stdout.readline().removeprefix("ready on ").strip()
        finally:
            node.kill()


@pytest.mark.parametrize("pattern", ["bin/embank", "_native.*.so"])
def test_every_library_is_in_the_wheel_or_part_of_any_system(unpacked, pattern):
    (binary,) = (unpacked / "embank").glob(pattern)
    lines = [line.split() for line in output_of("ldd", binary).splitlines() if " => " in line]
    outside = {name for name, _, path, *_ in lines if not path.startswith(str(unpacked))}
    assert {name.split(".")[0] for name in outside} <= SYSTEM
    assert len(outside) < len(lines)


def test_no_library_is_bundled_twice(unpacked):
    assert len(list(unpacked.rglob("libkj-async*"))) == 1


def test_no_bundled_library_has_a_symbol_that_is_unique_in_the_process(unpacked):
    for library in (unpacked / "embank.libs").iterdir():
        with library.open("rb") as file:
            symbols = ELFFile(file).get_section_by_name(".dynsym").iter_symbols()
            # That is pyelftools' name for STB_GNU_UNIQUE.
            assert "STB_LOOS" not in {symbol["st_info"]["bind"] for symbol in symbols}, library


def test_the_licences_are_bundled_and_listed(unpacked):
    (info,) = unpacked.glob("*.dist-info")
    listed = email.message_from_bytes((info / "METADATA").read_bytes()).get_all("License-File")
    folder = info / "licenses"
    texts = {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}
    assert sorted(listed) == sorted(texts)
    for part in ["caf", "capnp", "cli11", "fmt", "hwy", "json", "nanobind", "spdlog", "ssl"]:
        assert any(part in name and "Copyright" in text for name, text in texts.items()), part


# Each of these brings its own Cap'n Proto, OpenSSL or BoringSSL.
@pytest.mark.parametrize(
    "imports",
    [
        "ssl, capnp, embank",
        "embank, capnp, ssl",
        "ssl, capnp, torch, tensorflow, embank",
        "embank, torch, tensorflow, capnp, ssl",
    ],
)
def test_the_module_speaks_tls_beside_other_libraries(
    imports, unpacked, address, secrets, tmp_path
):
    (tmp_path / "embank.capnp").write_text(run_embank("schema").stdout)
    script = f"""
import {imports}
import socket
assert embank.__file__.startswith({str(unpacked)!r})
authority = {str(secrets / "ca.pem")!r}
store = embank.connect({address!r}, ca_file=authority)
table = store.create_table({imports!r}, 1, optimizer=embank.SGD(lr=1), initializer="zeros")
table.push([7], [[2.0]])

host, port = {address!r}.split(":")
context = ssl.create_default_context(cafile=authority)
context.wrap_socket(socket.create_connection((host, port)), server_hostname=host).close()
assert "Store" in dir(capnp.load("embank.capnp"))
print(table.pull(7))
"""
    environment = {**os.environ, "PYTHONPATH": str(unpacked)}
    assert output_of(sys.executable, "-c", script, cwd=tmp_path, env=environment) == "[-2.]\n"
