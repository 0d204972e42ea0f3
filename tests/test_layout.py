"""The C++ sources include each other only in the directions that docs/architecture.md draws."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[1]

# Each folder, and the folders that it may include from besides itself.
MAY_USE = {
    "base": set(),
    "core": {"base"},
    "storage": {"base", "core"},
    "gpu": {"base", "core", "storage"},
    "schemas": {"base", "core"},
    "net": {"base", "core", "schemas"},
    # The client reads checkpoints through storage.
    "client": {"base", "core", "schemas", "net", "storage"},
    # Actors encode the messages between nodes with the schemas.
    "actors": {"base", "core", "storage", "gpu", "schemas"},
    "node": {"base", "core", "storage", "gpu", "schemas", "net", "actors"},
}

# All that a node sees of the client: its API, and the interface that an embedded store implements.
CLIENT_INTERFACE = {"client/include/embank/client.h", "client/transport/transport.h"}

SUFFIXES = {".h", ".cpp", ".cu", ".cuh"}
INCLUDE = re.compile(r'^\s*#\s*include\s*["<]([^">]+)[">]', re.MULTILINE)


def resolve(name, source):
    """The path from the root of the header that `source` includes. A library's stays as it is."""
    # A schema's header is generated, and named after the schema.
    name = name.replace(".capnp.h", ".capnp")
    for folder in source.parent, ROOT, ROOT / "schemas", *ROOT.glob("*/include"):
        if (folder / name).is_file():
            return (folder / name).resolve().relative_to(ROOT).as_posix()
    return name


def is_allowed(source, header):
    user, used = source.split("/")[0], header.split("/")[0]
    if used == "caf":
        return source.startswith("actors/caf/")
    if not (ROOT / header).is_file():
        return True
    return used == user or used in MAY_USE[user] or (user == "node" and header in CLIENT_INTERFACE)


@pytest.mark.parametrize("folder", MAY_USE)
def test_includes_follow_the_layers(folder):
    includes = [
        (source.relative_to(ROOT).as_posix(), resolve(name, source))
        for source in sorted((ROOT / folder).rglob("*"))
        if source.suffix in SUFFIXES
        for name in INCLUDE.findall(source.read_text())
    ]
    assert any(header.startswith(f"{folder}/") for _, header in includes)
    wrong = [" includes ".join(pair) for pair in includes if not is_allowed(*pair)]
    assert not wrong, "\n".join(wrong)


def test_the_dispatcher_knows_no_transport():
    unread = list((ROOT / "node/dispatch").iterdir())
    reached = set()
    while unread:
        source = unread.pop()
        headers = {resolve(name, source) for name in INCLUDE.findall(source.read_text())} - reached
        reached |= headers
        unread += [ROOT / header for header in headers if (ROOT / header).is_file()]
    assert "core/requests/requests.h" in reached
    assert not [header for header in reached if re.match(r"kj/|capnp/|boost/|.*\.capnp$", header)]
